"""Builds the native libraries with compile.mk. The package metadata is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

STAGE = f"build/pip-{sys.implementation.cache_tag}"


class BuildWithMake(build_ext):
    def build_extension(self, ext: Extension) -> None:
        # Make cannot name a file whose path has a space, so it builds in the project directory.
        variables = [f"PYTHON={sys.executable}", f"OUT={STAGE}", f"BUILD={STAGE}/objects"]
        jobs = len(os.sched_getaffinity(0))
        subprocess.run(["make", f"-j{jobs}", "-f", "compile.mk", *variables], check=True)
        package = Path(self.get_ext_fullpath(ext.name)).parent
        package.mkdir(parents=True, exist_ok=True)
        for library in Path(STAGE).glob("*.so"):
            shutil.copy(library, package)

    def copy_extensions_to_source(self) -> None:
        """An editable install needs both libraries in the source directory."""
        for library in Path(self.build_lib, "tf_sparse_ops").glob("*.so"):
            self.copy_file(str(library), "tf_sparse_ops")


setup(
    ext_modules=[Extension("tf_sparse_ops._bindings", sources=[])],
    cmdclass={"build_ext": BuildWithMake},
)
