"""Building and loading the op library, and the selection of its SIMD target."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

import tf_sparse_ops as tso
from tests.testing import processes
from tests.testing.base import TestCase
from tests.testing.paths import REPOSITORY_ROOT
from tests.testing.programs import library_loading
from tf_sparse_ops import _bindings


class SimdTargetTest(TestCase):
    def test_build_info_reports_best_or_forced_target(self):
        info = tso.build_info()
        self.assertEqual(info["simd_target"], info["simd_targets"][0])
        for target in self.iterate_simd_targets():
            self.assertEqual(tso.build_info()["simd_target"], target)

    def test_unknown_target_raises_value_error(self):
        with self.assertRaisesRegex(ValueError, "MMX"):
            _bindings.force_target("MMX")

    def test_kernels_use_forced_target(self):
        # Only a fused multiply-add, which SSE2 lacks, keeps the last bit of x * x.
        x = 1 + 2.0**-12
        a = tf.SparseTensor([[0, 0], [0, 1]], [-1.0, x], [1, 2])
        for target in self.iterate_simd_targets():
            product = float(tso.sparse_dense_matmul(a, [[1 + 2.0**-11], [x]])[0, 0])
            self.assertEqual(product, 0 if target == "SSE2" else 2.0**-24)


class BuildTest(TestCase):
    def test_build_info_reports_tensorflow_version(self):
        self.assertStartsWith(tso.build_info()["tensorflow"], "2.22.")

    @pytest.mark.slow
    def test_library_contains_no_masked_extract_to_memory(self):
        # Unlike a masked move, this instruction faults on masked lanes beyond the end of a row.
        disassembly = subprocess.check_output(["objdump", "-d", tso.library_path()])
        self.assertIn(b"ret", disassembly)
        self.assertEmpty(re.findall(rb"vextract[^\n]*\)\{%k", disassembly))

    @pytest.mark.slow
    def test_incremental_build_supports_space_in_python_path(self):
        python_prefix = Path(self.make_temp_path("my python"))
        python_prefix.symlink_to(sys.prefix)
        build_directory = Path(self.make_temp_path("build"))
        source = Path("cc/core/base/parallel_executor.cc")

        def compile_source():
            variables = [f"PYTHON={python_prefix}/bin/python", f"BUILD={build_directory}"]
            target = build_directory / source.with_suffix(".o")
            command = ["make", "-f", "compile.mk", *variables, target]
            return subprocess.check_output(command, cwd=REPOSITORY_ROOT, text=True)

        self.assertIn(source.name, compile_source())
        self.assertIn("my python", (build_directory / "environment.mk").read_text())
        self.assertNotIn(source.name, compile_source())


class LoadingTest(TestCase):
    def test_library_is_in_package_directory(self):
        self.assertEqual(Path(tso.library_path()).parent, Path(tso.__file__).parent)

    def test_other_tensorflow_minor_version_raises_import_error(self):
        stderr = processes.run_module(
            library_loading.__name__, "import_with_older_tensorflow", check=False
        )
        self.assertRegex(stderr, r"ImportError: .*2\.22.*2\.21\.0.*pip install")

    def test_op_runs_in_graph_without_python_package(self):
        output = processes.run_module(
            library_loading.__name__, "run_op_in_graph", tso.library_path()
        )
        self.assertEqual(output, "[4 2]\n")
