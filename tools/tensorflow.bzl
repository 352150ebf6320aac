"""Makes a repository of the TensorFlow that $PYTHON, or else python3, has installed."""

_BUILD = """
package(default_visibility = ["//visibility:public"])

cc_library(
    name = "headers",
    hdrs = glob(["include/**"], exclude = ["include/external/**"]) + glob([
        "include/external/farmhash_archive/src/*",
        "include/external/highway/hwy/**",
    ]),
    defines = {defines},
    includes = ["include", "include/external/highway"],
)

cc_import(name = "framework", shared_library = "libtensorflow_framework.so.2")
"""

def _installed_tensorflow(context):
    python = context.os.environ.get("PYTHON", "python3")
    result = context.execute([python, context.path(Label("//:tools/build_flags.py"))])
    if result.return_code != 0:
        fail("%s must have TensorFlow and pybind11:\n%s" % (python, result.stderr))
    flags = dict([line.split(" := ") for line in result.stdout.splitlines()])
    include = context.path(flags["TF_INCLUDE"].strip("'"))
    context.symlink(include, "include")
    context.symlink(include.dirname.get_child("libtensorflow_framework.so.2"), "libtensorflow_framework.so.2")
    context.file("BUILD", _BUILD.format(defines = [flag[2:] for flag in flags["TF_DEFINES"].split(" ")]))

installed_tensorflow = repository_rule(_installed_tensorflow, environ = ["PYTHON"], local = True)
