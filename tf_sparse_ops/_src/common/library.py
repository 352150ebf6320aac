"""Checks the TensorFlow version, and loads the op library."""

import ctypes
from pathlib import Path
from typing import TypedDict

import tensorflow as tf

TENSORFLOW_MINOR_VERSION = "2.22"

if not tf.__version__.startswith(f"{TENSORFLOW_MINOR_VERSION}."):
    raise ImportError(
        f"tf_sparse_ops is built for TensorFlow {TENSORFLOW_MINOR_VERSION}, but TensorFlow "
        f"{tf.__version__} is installed. "
        f"Run: pip install 'tensorflow=={TENSORFLOW_MINOR_VERSION}.*'"
    )


class BuildInfo(TypedDict):
    """The dictionary that `build_info` returns."""

    tensorflow: str
    compiler: str
    simd_target: str
    simd_targets: list[str]
    accelerated_ops: list[str]


def library_path() -> str:
    """Locates the shared library that contains the ops.

    >>> tso.library_path().endswith("libtf_sparse_ops.so")
    True

    Returns:
        A path for `tf.load_op_library`.
    """
    return str(Path(__file__).parents[2] / "libtf_sparse_ops.so")


def call_library_function(name: str) -> str:
    """Calls an exported C function of cc/accelerate, and returns its string, or "" for null."""
    function = ctypes.CDLL(library_path())[name]
    function.restype = ctypes.c_char_p
    return (function() or b"").decode()


def list_accelerated_ops() -> list[str]:
    """Returns the sorted types of the ops whose kernels `accelerate` has overridden."""
    return sorted(call_library_function("TsoAcceleratedOps").split())


def build_info() -> BuildInfo:
    """Describes how the op library was built, and which kernels it runs.

    >>> sorted(tso.build_info())
    ['accelerated_ops', 'compiler', 'simd_target', 'simd_targets', 'tensorflow']

    Returns:
        A dictionary. `tensorflow` and `compiler` are the versions that built the library.
            `simd_targets` lists the SIMD targets of this CPU, best first, and `simd_target` is the
            one in use. `accelerated_ops` lists the ops that `accelerate` has overridden.
    """
    # The module links against TensorFlow, so it must be imported after the version check.
    from tf_sparse_ops import _bindings

    return {
        "tensorflow": _bindings.tensorflow_version,
        "compiler": _bindings.compiler,
        "simd_target": _bindings.current_target(),
        "simd_targets": _bindings.available_targets(),
        "accelerated_ops": list_accelerated_ops(),
    }


# The generated Python function of each raw op.
kernels = tf.load_op_library(library_path())
