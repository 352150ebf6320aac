"""Calls every raw op with small random arguments, of which up to three are corrupted.

A call must either match the reference implementation, or raise an error and leave all variables
unchanged. FUZZ_CALLS sets the number of calls for each op.
"""

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from tests.testing.base import TestCase
from tests.testing.parameters import FUZZ_CALL_COUNT
from tests.testing.raw_calls import OP_SPECS
from tests.testing.raw_calls.values import DeferredGradient, RawVariable, get_accumulator_dtype
from tests.testing.tensors import to_float64
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.ops.update import apply_update
from tf_sparse_ops._src.ops.update_options import UpdateOptions

QUICK_CALL_COUNT = 16
# Larger expected values may overflow float16, and are not compared.
MAX_COMPARED_MAGNITUDE = 6e4
# Valid arguments have much smaller sizes, so an allocation can only fail for a size above this.
MIN_HUGE_SIZE = 2**22

OP_CASES = [(f"_{op_name}", op_name) for op_name in OP_SPECS]


def change_rank(rng, array):
    if rng.integers(2):
        return array[None]
    return array.reshape(-1)[:1].reshape(()) if array.size else array


def resize_axis(rng, array):
    shape = list(array.shape)
    shape[rng.integers(array.ndim)] = rng.integers(4)
    return np.resize(array, shape) if array.size else np.zeros(shape, array.dtype)


def make_huge_empty_array(rng, array):
    shape = [1] * array.ndim
    shape[-1], shape[-2] = rng.permutation([0, 2 ** rng.choice([33, 40, 58])])
    return np.zeros(shape, array.dtype)


def change_dtype(rng, array):
    with np.errstate(all="ignore"):
        return array.real.astype(rng.choice(["float16", "float32", "float64", "int32", "int64"]))


def replace_element(rng, array):
    """Writes a boundary value into an integer array, or into a float64 hyperparameter."""
    array = array.copy()
    if array.size and array.dtype.kind == "i":
        limits = np.iinfo(array.dtype)
        values = [-1, 0, 1, 4, limits.min, limits.max, limits.max >> 8]
        array.flat[rng.integers(array.size)] = rng.choice(values)
    elif 0 < array.size <= 2 and array.dtype == np.float64:
        array.flat[rng.integers(array.size)] = rng.choice([-1, 0, 2, np.nan, np.inf])
    return array


def corrupt_array(rng, array):
    choice = rng.integers(6)
    if choice == 0:
        return change_rank(rng, array)
    if choice == 1 and array.ndim and max(array.shape) < 100:
        return resize_axis(rng, array)
    if choice == 2 and array.ndim >= 2:
        return make_huge_empty_array(rng, array)
    if choice == 3:
        return change_dtype(rng, array)
    return replace_element(rng, array)


def corrupt_arguments(rng, arguments):
    """Changes one input. A variable may also become uninitialized, or an alias of another."""
    leaves = tf.nest.flatten(arguments)
    index = rng.choice(
        [i for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray | RawVariable)]
    )
    leaf = leaves[index]
    if isinstance(leaf, np.ndarray):
        leaves[index] = corrupt_array(rng, leaf)
    elif rng.integers(3) == 0 or leaf.value is None:
        replacements = [RawVariable(None), *get_variables(arguments)]
        leaves[index] = replacements[rng.integers(len(replacements))]
    else:
        leaves[index] = RawVariable(corrupt_array(rng, leaf.value))
    return tf.nest.pack_sequence_as(arguments, leaves)


def get_variables(arguments):
    return [leaf for leaf in tf.nest.flatten(arguments) if isinstance(leaf, RawVariable)]


def get_input_dtypes(arguments):
    return [leaf.dtype for leaf in tf.nest.flatten(arguments) if isinstance(leaf, np.ndarray)]


def has_huge_size(argument):
    """Returns whether a dimension or an integer element of `argument` is a huge size."""
    if isinstance(argument, RawVariable):
        return has_huge_size(argument.value)
    if not isinstance(argument, np.ndarray):
        return False
    if argument.size == 0:
        return max(argument.shape) >= MIN_HUGE_SIZE
    return argument.dtype.kind == "i" and argument.max() >= MIN_HUGE_SIZE


def get_expected_error_type(op_name, valid_arguments, arguments, error):
    """Returns InvalidArgumentError, unless `arguments` have the defect that `error` reports."""
    is_justified = {
        tf.errors.FailedPreconditionError: any(v.value is None for v in get_variables(arguments)),
        tf.errors.ResourceExhaustedError: any(map(has_huge_size, tf.nest.flatten(arguments))),
        # The op reports that `marks` does not match the table.
        tf.errors.AbortedError: op_name == "SparseOps_ConfirmRows",
        # TensorFlow's generated wrapper rejects a dtype before the kernel runs.
        ValueError: get_input_dtypes(arguments) != get_input_dtypes(valid_arguments),
    }
    return type(error) if is_justified.get(type(error)) else tf.errors.InvalidArgumentError


def to_op_input(argument):
    if isinstance(argument, RawVariable):
        return argument.handle
    return tf.constant(argument) if isinstance(argument, np.ndarray) else argument


class RawOpFuzzTest(TestCase):
    def test_every_raw_op_has_a_spec(self):
        op_names = {name for name in dir(kernels) if name.startswith(("Sparse", "Binary", "Fused"))}
        self.assertEqual(op_names, set(OP_SPECS))

    @parameterized.named_parameters(OP_CASES)
    def test_first_seeds_match_reference_or_raise(self, op_name):
        self.check_random_calls(op_name, range(QUICK_CALL_COUNT))

    @parameterized.named_parameters(OP_CASES)
    @pytest.mark.slow
    def test_remaining_seeds_match_reference_or_raise(self, op_name):
        self.check_random_calls(op_name, range(QUICK_CALL_COUNT, FUZZ_CALL_COUNT))

    def check_random_calls(self, op_name, seeds):
        for seed in seeds:
            try:
                self.check_random_call(op_name, seed)
            except Exception as error:
                error.add_note(f"Failed for op_name={op_name!r}, seed={seed}.")
                raise

    def check_random_call(self, op_name, seed):
        rng = np.random.default_rng([seed, *op_name.encode()])
        spec = OP_SPECS[op_name]
        arguments = valid_arguments = spec.draw_arguments(rng)
        corruption_count = rng.choice([0, 1, 1, 1, 2, 3])
        for _ in range(corruption_count):
            arguments = corrupt_arguments(rng, arguments)

        inputs = tf.nest.map_structure(to_op_input, arguments)
        try:
            outputs = getattr(kernels, op_name)(**inputs)
        except (tf.errors.OpError, ValueError) as error:
            if corruption_count == 0:
                raise
            expected_type = get_expected_error_type(op_name, valid_arguments, arguments, error)
            self.assertIs(type(error), expected_type)
            for variable in get_variables(arguments):
                if variable.value is not None:
                    self.assertBitwiseEqual(variable.read_value(), variable.value)
            return

        with np.errstate(all="ignore"):
            # Raises if the op has accepted invalid arguments.
            expected_outputs = spec.compute_expected(**arguments)
        if isinstance(expected_outputs, dict):
            outputs = [variable.read_value() for variable in expected_outputs]
            expected_outputs = list(expected_outputs.values())
        for actual, expected in zip(tf.nest.flatten(outputs), expected_outputs, strict=True):
            if callable(expected):
                expected(actual)
            elif isinstance(expected, DeferredGradient):
                dtype = arguments.get("T") or arguments["b"].dtype
                self.check_deferred_gradient(actual, expected, dtype)
            else:
                self.check_output(actual, expected)

    def check_output(self, actual, expected):
        self.assertEqual(actual.shape, np.shape(expected))
        if np.size(expected):
            is_compared = np.abs(expected) < MAX_COMPARED_MAGNITUDE
            self.assertWithinRoundingError(
                to_float64(actual)[is_compared],
                to_float64(expected)[is_compared],
                actual.dtype,
                operation_count=256,
            )

    def check_deferred_gradient(self, variant, expected, dtype):
        """Reads the gradient in `variant` through an SGD step on a table of zeros."""
        row_count, width = 8, expected.sums.shape[1]
        if width > 100:
            return
        table = tf.Variable(np.zeros((row_count, width), get_accumulator_dtype(dtype)))
        if np.any(expected.indices >= row_count):
            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, rf"\[0, {row_count}\)"):
                apply_update("sgd", [table], variant, [], UpdateOptions(1.0))
            return
        apply_update("sgd", [table], variant, [], UpdateOptions(1.0))
        expected_table = np.zeros((row_count, width))
        expected_table[expected.indices.astype(int)] = -expected.sums
        self.check_output(table, expected_table)
