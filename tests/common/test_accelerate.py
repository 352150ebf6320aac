"""Compares subprocesses with and without `accelerate`. The test process never calls it."""

import pickle
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import tf_sparse_ops as tso
from tests.testing import processes
from tests.testing.base import TestCase
from tests.testing.parameters import ALL_CASES
from tests.testing.programs import (
    accelerate_activation,
    accelerate_calls,
    accelerate_programs,
    library_loading,
)
from tests.testing.tensors import get_epsilon, to_float64

# With these variables, each fallback to TensorFlow's kernel logs FALLBACK_MESSAGE. TensorFlow reads
# them on import, so they need `run_python` instead of `run_module`.
LOGGING_ENVIRONMENT = {"TF_CPP_VMODULE": "kernel_override=1", "TF_CPP_MIN_LOG_LEVEL": "0"}
FALLBACK_MESSAGE = "TensorFlow's kernel"
THREAD_COUNTS = (2, 3, 16) if ALL_CASES else (3, 16)


class SubprocessResultsTestCase(TestCase):
    @classmethod
    def make_output_directory(cls):
        return Path(cls.enter_context(tempfile.TemporaryDirectory()))


def load_results(path):
    return pickle.loads(path.read_bytes())


def serialize_array(array):
    """Returns a value that compares equal only for bitwise equal elements."""
    return array.tolist() if array.dtype == object else array.tobytes()


@pytest.mark.slow
class RandomCallsTest(SubprocessResultsTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        program = accelerate_calls.__name__
        # The comparison uses one thread: TensorFlow's own kernels have data races on duplicate ids.
        cls.stock_directory = cls.make_output_directory()
        processes.run_module(program, cls.stock_directory, "stock", 1)
        cls.accelerated_directory = cls.make_output_directory()
        log = processes.run_python(
            "-m", program, cls.accelerated_directory, "accelerated", 1, **LOGGING_ENVIRONMENT
        )
        call_logs = re.findall(r"^call (\w+) (\d+)$(.*?)(?=^call |\Z)", log, re.M | re.S)
        cls.used_fallback = {
            (op_type, int(seed)): FALLBACK_MESSAGE in text for op_type, seed, text in call_logs
        }
        cls.multithreaded_directories = {}
        for thread_count in THREAD_COUNTS:
            directory = cls.multithreaded_directories[thread_count] = cls.make_output_directory()
            processes.run_module(program, directory, "accelerated", thread_count)

    @parameterized.parameters(*accelerate_calls.CALL_GENERATORS)
    def test_results_and_errors_match_tensorflow(self, op_type):
        expected_results = load_results(self.stock_directory / op_type)
        actual_results = load_results(self.accelerated_directory / op_type)
        self.assertEqual(actual_results.keys(), expected_results.keys())
        fallback_error_count = override_count = 0
        for seed, expected in expected_results.items():
            actual, used_fallback = actual_results[seed], self.used_fallback[op_type, seed]
            message = f"{seed=}"
            self.assertEqual(actual["error_name"], expected["error_name"], message)
            if expected["uses_kernel_override"]:
                self.assertIsNone(expected["error_name"], message)
                self.assertFalse(used_fallback, message)
                override_count += 1
            if expected["error_name"] and used_fallback:
                fallback_error_count += 1
            max_term_count = 0 if used_fallback else expected["max_term_count"]
            for arrays in zip(actual["arrays"], expected["arrays"], strict=True):
                if op_type.endswith(("Add", "Sub", "Sum")):
                    for array in arrays:  # Addition does not define the payload of a NaN.
                        array[np.isnan(array)] = np.nan
                self.assert_arrays_match(*arrays, max_term_count, message)
        self.assertGreater(fallback_error_count, 0)
        self.assertGreater(override_count, 0)

    @parameterized.parameters(*accelerate_calls.CALL_GENERATORS)
    def test_overridden_results_do_not_depend_on_thread_count(self, op_type):
        expected_results = load_results(self.accelerated_directory / op_type)
        for thread_count, directory in self.multithreaded_directories.items():
            actual_results = load_results(directory / op_type)
            seeds = [seed for seed in actual_results if not self.used_fallback[op_type, seed]]
            self.assertNotEmpty(seeds)
            for seed in seeds:
                actual, expected = actual_results[seed]["arrays"], expected_results[seed]["arrays"]
                for arrays in zip(actual, expected, strict=True):
                    self.assert_arrays_match(*arrays, 0, f"{seed=}, {thread_count=}")

    def assert_arrays_match(self, actual, expected, max_term_count, message):
        """Requires bitwise equality for integers, and if `max_term_count` is 0."""
        self.assertEqual((actual.dtype, actual.shape), (expected.dtype, expected.shape), message)
        if max_term_count == 0 or actual.dtype.kind == "i":
            self.assertTrue(serialize_array(actual) == serialize_array(expected), message)
            return
        # Each term is rounded a few times, at no more than the magnitude of the largest result.
        epsilon = get_epsilon(actual.dtype)
        actual, expected = to_float64(actual), to_float64(expected)
        max_magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        bound = 2 * (max_term_count + 1) * epsilon * max_magnitude
        np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, err_msg=message)


@pytest.mark.slow
class ProgramsTest(SubprocessResultsTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.stock_directory = cls.make_output_directory()
        processes.run_module(accelerate_programs.__name__, cls.stock_directory, "stock")
        cls.accelerated_directory = cls.make_output_directory()
        processes.run_module(accelerate_programs.__name__, cls.accelerated_directory, "accelerated")

    @parameterized.parameters(*accelerate_programs.PROGRAMS)
    def test_results_match_tensorflow_without_table_copies(self, program_name):
        expected = load_results(self.stock_directory / "results")[program_name]
        actual = load_results(self.accelerated_directory / "results")[program_name]
        self.assertWithinRoundingError(actual["values"], expected["values"], "float32")
        if "copies_table" in expected:
            max_change = np.abs(expected["values"] - accelerate_programs.INITIAL_TABLE).max()
            self.assertGreater(max_change, 0.01)
            self.assertTrue(expected["copies_table"])
            self.assertFalse(actual["copies_table"])

    @parameterized.parameters("keras_export", "tso_export")
    def test_saved_model_contains_no_custom_ops(self, program_name):
        def read_op_types(output_directory):
            serialized = (output_directory / program_name / "saved_model.pb").read_bytes()
            (meta_graph,) = SavedModel.FromString(serialized).meta_graphs
            return {op.name for op in meta_graph.meta_info_def.stripped_op_list.op}

        op_types = read_op_types(self.accelerated_directory)
        self.assertEqual(op_types, read_op_types(self.stock_directory))
        self.assertNotEmpty(op_types & set(accelerate_calls.CALL_GENERATORS))
        self.assertEmpty([op_type for op_type in op_types if not hasattr(tf.raw_ops, op_type)])


class ActivationTest(TestCase):
    def test_import_overrides_no_kernels(self):
        self.assertEqual(tso.build_info()["accelerated_ops"], [])

    @pytest.mark.slow
    def test_accelerate_replaces_cached_kernels_and_is_idempotent(self):
        log = processes.run_python(
            "-m", accelerate_activation.__name__, "accelerate_repeatedly", **LOGGING_ENVIRONMENT
        )
        _, *stage_logs, summary = log.split("stage")
        self.assertEqual([text.count(FALLBACK_MESSAGE) for text in stage_logs], [0, 2, 2])
        accelerated_ops = summary.splitlines()[0].split()
        self.assertEqual(accelerated_ops, sorted(accelerate_calls.CALL_GENERATORS))

    @pytest.mark.slow
    def test_tuned_allocator_avoids_page_faults_with_bounded_memory(self):
        def measure_allocator(tune_allocator):
            arguments = (accelerate_activation.__name__, "measure_allocator", tune_allocator)
            return map(float, processes.run_module(*arguments, TF_NUM_INTEROP_THREADS="1").split())

        default_fault_count, _ = measure_allocator(False)
        fault_count, retained_mebibytes = measure_allocator(True)
        self.assertLess(fault_count, default_fault_count / 10)
        self.assertLess(retained_mebibytes, 96)  # The tensors of one step.

    def test_inputs_that_abort_tensorflow_raise_invalid_argument(self):
        processes.run_module(accelerate_activation.__name__, "pass_inputs_that_abort_tensorflow")

    def test_c_function_accelerates_without_python_package(self):
        output = processes.run_module(
            library_loading.__name__, "accelerate_through_c_function", tso.library_path()
        )
        self.assertEqual(output, "[1. 6.] True\n")
