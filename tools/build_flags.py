"""Prints, as make variables, how to compile against this Python's TensorFlow and pybind11."""

import shlex
import sysconfig

import pybind11
import tensorflow as tf

HEADERS = [pybind11.get_include(), sysconfig.get_path("include")]
# Recipes give these to a shell, so paths are quoted for one.
VARIABLES = {
    "TF_VERSION": tf.__version__,
    "TF_INCLUDE": shlex.quote(tf.sysconfig.get_include()),
    "TF_DEFINES": " ".join(f for f in tf.sysconfig.get_compile_flags() if f.startswith("-D")),
    "TF_LIBS": shlex.join(tf.sysconfig.get_link_flags()),
    "PYTHON_INCLUDES": " ".join(f"-isystem {shlex.quote(path)}" for path in HEADERS),
    "PYTHON_SUFFIX": sysconfig.get_config_var("EXT_SUFFIX"),
}

for name, value in VARIABLES.items():
    print(f"{name} := {value}".replace("$", "$$").replace("#", r"\#"))
