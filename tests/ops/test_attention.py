"""The raw ops of target attention."""

import itertools

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests.testing.base import TestCase
from tests.testing.parameters import FLOAT_DTYPES, ROW_WIDTHS
from tests.testing.raw_calls import attention
from tests.testing.tensors import get_epsilon
from tf_sparse_ops._src.common.library import kernels

DTYPES = ["float32", "float64"]
STEP_OPS = [name for name in attention.OP_SPECS if "Attention" in name]


def run_op(op_name, arguments):
    return tf.nest.flatten(getattr(kernels, op_name)(**arguments))


def activate(inputs, activation):
    """Applies the kernel's `activation` to a vector."""
    outputs = kernels.sparse_ops_attention_activation(
        inputs[None], np.zeros_like(inputs), [0, 1], activation
    )
    return outputs.numpy()[0]


class AttentionOpsTest(TestCase):
    @parameterized.product(op_name=STEP_OPS, dtype=DTYPES)
    def test_op_matches_reference_on_all_targets(self, op_name, dtype):
        spec = attention.OP_SPECS[op_name]
        for width, lengths in itertools.product(ROW_WIDTHS, [[0, 1, 37, 0, 8, 3, 0], [0], []]):
            arguments = spec.draw_arguments(self.rng, dtype=dtype, lengths=lengths, width=width)
            expected_outputs = spec.compute_expected(**arguments)
            for _ in self.iterate_simd_targets():
                outputs = run_op(op_name, arguments)
                for actual, expected in zip(outputs, expected_outputs, strict=True):
                    # A sum over a row, and then one over all rows.
                    self.assertWithinRoundingError(actual, expected, dtype, width + sum(lengths))

    @parameterized.parameters(STEP_OPS)
    def test_op_matches_reference_across_tasks(self, op_name):
        spec = attention.OP_SPECS[op_name]
        lengths = self.rng.integers(0, 20, 500)
        arguments = spec.draw_arguments(self.rng, dtype="float64", lengths=lengths, width=33)
        expected_outputs = spec.compute_expected(**arguments)
        for actual, expected in zip(run_op(op_name, arguments), expected_outputs, strict=True):
            self.assertWithinRoundingError(actual, expected, "float64", sum(lengths))

    @parameterized.product(activation=list(attention.ACTIVATIONS), dtype=DTYPES)
    def test_activation_has_small_relative_error(self, activation, dtype):
        magnitudes = np.concatenate([np.geomspace(1e-30, 1e30, 999), np.linspace(0, 800, 9999)])
        inputs = np.concatenate([magnitudes, -magnitudes]).astype(dtype)
        with np.errstate(over="ignore"):
            expected = attention.ACTIVATIONS[activation][0](inputs.astype(np.longdouble))
        # The exponential, a sum and a quotient are each within 1 ulp. Subnormals are flushed.
        bound = 3 * get_epsilon(dtype) * np.abs(expected) + np.finfo(dtype).tiny
        for _ in self.iterate_simd_targets():
            self.assertWithinBound(activate(inputs, activation), expected, bound)

    @parameterized.product(activation=list(attention.ACTIVATIONS), dtype=DTYPES)
    def test_activation_handles_non_finite_inputs(self, activation, dtype):
        inputs = np.array([np.nan, -np.inf, np.inf], dtype)
        for _ in self.iterate_simd_targets():
            expected = attention.ACTIVATIONS[activation][0](inputs)
            self.assertAllEqual(activate(inputs, activation), expected)

    def test_activation_does_not_overwrite_live_input(self):
        inputs = tf.ones((2, 3))
        kernels.sparse_ops_attention_activation(inputs, tf.ones(3), [0, 2], "linear")
        self.assertAllEqual(inputs, np.ones((2, 3)))

    @parameterized.parameters(DTYPES)
    def test_softmax_is_finite_for_large_scores_and_propagates_nan(self, dtype):
        keys = np.array([[1e30], [-1e30], [-1e30], [-1e30], [0], [np.nan]], dtype)
        values = np.arange(6, dtype=dtype)[:, None]
        one = np.ones(1, dtype)
        for _ in self.iterate_simd_targets():
            output = kernels.sparse_ops_attention_pool(keys, one, one, values, [0, 2, 4, 6], True)
            self.assertAllEqual(output[:, 0], [0, 2.5, np.nan])

    @parameterized.product(dtype=FLOAT_DTYPES, density=[0, 0.3, 1])
    def test_compact_and_expand_rows_match_boolean_indexing(self, dtype, density):
        values = self.make_random_array((300, 50, 9), dtype)
        mask = self.rng.random((300, 50)) < density
        rows, row_splits = kernels.sparse_ops_compact_rows(values, mask, np.arange(301) * 50)
        self.assertBitwiseEqual(rows, values[mask])
        self.assertAllEqual(np.diff(row_splits), mask.sum(1))
        values[~mask] = 0
        self.assertBitwiseEqual(kernels.sparse_ops_expand_rows(rows, mask), values)

    @parameterized.parameters(
        ({"row_splits": [1, 2, 3]}, r"row_splits\[0\] = 1 must be 0"),
        ({"row_splits": [0, 4, 3]}, r"row_splits\[2\] = 3 must be at least row_splits\[1\] = 4"),
        ({"row_splits": [0, 1, 2]}, r"row_splits\[2\] = 2 must equal the number of rows, 3"),
        ({"keys": np.ones((2, 5))}, r"keys must have shape \[3,5\], got float64 \[2,5\]"),
        ({"vectors": np.ones(4)}, r"vectors must have shape \[5\] or \[2,5\], got float64 \[4\]"),
    )
    def test_invalid_input_raises(self, overrides, message):
        arguments = attention.draw_operands(self.rng, "Pool", "float64", [1, 2], 4)
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, message):
            run_op("SparseOps_AttentionPool", arguments | overrides)

    @parameterized.parameters(list(attention.OP_SPECS))
    def test_shape_function_matches_output(self, op_name):
        arguments = attention.OP_SPECS[op_name].draw_arguments(self.rng)
        function = tf.function(lambda: run_op(op_name, arguments), autograph=False)
        static_outputs = function.get_concrete_function().structured_outputs
        for static, actual in zip(static_outputs, run_op(op_name, arguments), strict=True):
            first_axis = 1 if op_name == "SparseOps_CompactRows" else 0
            self.assertEqual(static.shape[first_axis:], actual.shape[first_axis:])
