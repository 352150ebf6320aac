"""The sparse-dense matrix products, their input checks and their gradients."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing import reference
from tests.testing.base import TestCase
from tests.testing.execution_modes import EXECUTION_MODES, wrap_for_mode
from tests.testing.graphs import get_op_types
from tests.testing.parameters import FLOAT_DTYPES, ROW_WIDTHS, parameterize_sampled_product
from tests.testing.tensors import to_float64
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.common.sparse_gradients import get_values

NON_XLA_MODES = [mode for mode in EXECUTION_MODES if mode != "xla"]
GRAPH_MODES = [mode for mode in EXECUTION_MODES if mode != "eager"]
DIFFERENTIABLE_DTYPES = [*FLOAT_DTYPES, "complex64", "complex128"]
DTYPES = [*DIFFERENTIABLE_DTYPES, "int32"]
# Values of adjoint_a and adjoint_b.
ADJOINT_PAIRS = list(itertools.product([False, True], repeat=2))


def get_matmul(binary):
    return tso.binary_sparse_dense_matmul if binary else tso.sparse_dense_matmul


class MatMulTestCase(TestCase):
    def make_sparse_matrix(self, shape, entry_count, dtype="float32", sort_by_row=False):
        indices = np.stack([self.rng.integers(0, size, entry_count) for size in shape], 1)
        if sort_by_row:
            indices = indices[np.argsort(indices[:, 0])]
        return tf.SparseTensor(indices, self.make_random_array(entry_count, dtype), shape)


class ProductTest(MatMulTestCase):
    def assert_matches_reference(
        self, a, width, binary, adjoint_a=False, adjoint_b=False, mode="eager"
    ):
        """Multiplies `a` by a random matrix, as a tensor and as a variable."""
        inner_size = a.shape[0 if adjoint_a else 1]
        b_shape = (width, inner_size) if adjoint_b else (inner_size, width)
        b = self.make_random_array(b_shape, a.dtype)

        def make_left_operand(values):
            dense_a = reference.make_dense_matrix(a.indices, values, a.shape)
            return reference.apply_adjoint(dense_a, adjoint_a)

        values = np.ones(len(a.values)) if binary else to_float64(a.values)
        right_operand = reference.apply_adjoint(to_float64(b), adjoint_b)
        expected = make_left_operand(values) @ right_operand
        magnitude = make_left_operand(np.abs(values)) @ np.abs(right_operand)
        for table in (tf.constant(b), tf.Variable(b)):
            multiply = wrap_for_mode(
                mode, lambda a, table=table: get_matmul(binary)(a, table, adjoint_a, adjoint_b)
            )
            for _ in self.iterate_simd_targets():
                product = multiply(a)
                self.assertEqual(product.dtype, a.dtype)
                self.assertSumClose(product, expected, magnitude, a.dtype)

    @parameterized.product(dtype=DTYPES, binary=[False, True])
    @pytest.mark.slow
    def test_all_widths_and_adjoints_match_reference(self, dtype, binary):
        for width, adjoints in itertools.product(ROW_WIDTHS, ADJOINT_PAIRS):
            a = self.make_sparse_matrix([13, 31], 90, dtype, sort_by_row=width % 2 == 1)
            self.assert_matches_reference(a, width, binary, *adjoints)

    @parameterize_sampled_product(
        mode=GRAPH_MODES, dtype=["bfloat16", "float32", "complex64", "int32"]
    )
    @pytest.mark.slow
    def test_graph_modes_match_reference(self, mode, dtype):
        for binary, adjoints in zip([False, False, True, False], ADJOINT_PAIRS, strict=True):
            a = self.make_sparse_matrix([6, 9], 20, dtype)
            self.assert_matches_reference(a, 5, binary, *adjoints, mode=mode)

    @parameterize_sampled_product(
        dtype=["float16", "float32", "complex128"], sort_by_row=[False, True]
    )
    @pytest.mark.slow
    def test_large_inputs_and_long_rows_match_reference(self, dtype, sort_by_row):
        for shape in ([3000, 700], [5, 4000], [200_000, 9]):
            a = self.make_sparse_matrix(shape, 40_000, dtype, sort_by_row)
            self.assert_matches_reference(a, 19, binary=False)
            self.assert_matches_reference(a, 3, binary=True, adjoint_a=True, adjoint_b=True)

    @parameterized.product(dtype=DTYPES, index_dtype=[tf.int32, tf.int64])
    def test_raw_binary_op_ignores_values(self, dtype, index_dtype):
        b = self.make_random_array((3, 4), dtype)
        indices = tf.constant([[1, 0], [0, 2], [1, 0]], index_dtype)
        product = kernels.BinarySparseTensorDenseMatMul(
            a_indices=indices, a_values=self.make_random_array(3, dtype), a_shape=[2, 3], b=b
        )
        self.assertAllEqual(to_float64(product), to_float64(b)[[2, 0]] * [[1], [2]])

    def test_complex_adjoint_product_matches_tensorflow(self):
        a = self.make_sparse_matrix([20, 30], 100, "complex128")
        b = self.make_random_array((7, 20), "complex128")
        expected = tf.sparse.sparse_dense_matmul(a, b, adjoint_a=True, adjoint_b=True)
        actual = tso.sparse_dense_matmul(a, b, adjoint_a=True, adjoint_b=True)
        self.assertAllClose(actual, expected, rtol=1e-12, atol=1e-12)

    def test_adjoint_b_conjugates_b(self):
        a = tf.SparseTensor([[0, 0]], [True], [1, 1])
        self.assertAllEqual(tso.binary_sparse_dense_matmul(a, [[1j]], adjoint_b=True), [[-1j]])

    @parameterized.parameters("float16", "bfloat16")
    def test_half_precision_accumulates_in_float32(self, dtype):
        a = tf.SparseTensor([[0, column] for column in range(4096)], tf.ones(4096), [1, 4096])
        product = tso.binary_sparse_dense_matmul(a, tf.ones([4096, 3], dtype))
        self.assertAllEqual(to_float64(product), [[4096] * 3])

    @parameterized.parameters(*NON_XLA_MODES)
    def test_empty_operands_produce_zeros(self, mode):
        for row_count, inner_size, width in [(3, 0, 4), (0, 3, 4), (3, 4, 0), (3, 2, 4)]:
            a = tf.SparseTensor(np.zeros((0, 2), int), tf.zeros([0]), [row_count, inner_size])
            product = wrap_for_mode(mode, tso.sparse_dense_matmul)(a, tf.ones([inner_size, width]))
            self.assertAllEqual(product, np.zeros((row_count, width)))

    @parameterized.parameters(
        ([None, 5], [5, 3], False, [None, 3]),
        ([4, None], None, False, [4, None]),
        ([5, 4], [3, None], True, [4, 3]),
    )
    def test_shape_function_infers_product_shape(self, a_shape, b_shape, adjoint, expected):
        function = tf.function(tso.sparse_dense_matmul).get_concrete_function(
            tf.SparseTensorSpec(a_shape), tf.TensorSpec(b_shape), adjoint, adjoint
        )
        self.assertEqual(function.output_shapes.as_list(), expected)

    def test_variable_is_read_in_place_and_in_program_order(self):
        a, table = tf.SparseTensor([[0, 0]], [1.0], [1, 1]), tf.Variable([[1.0]])

        @tf.function
        def multiply_before_and_after_write():
            product_before = tso.sparse_dense_matmul(a, table)
            table.assign_add([[1.0]])
            return product_before, tso.binary_sparse_dense_matmul(a, table)

        for value in range(1, 20):
            self.assertAllEqual(multiply_before_and_after_write(), [[[value]], [[value + 1]]])
        op_types = get_op_types(multiply_before_and_after_write.get_concrete_function())
        self.assertNotIn("ReadVariableOp", op_types)


class InvalidArgumentTest(MatMulTestCase):
    @parameterized.product(dtype=DTYPES, adjoints=ADJOINT_PAIRS)
    def test_index_error_reports_position_value_and_bound(self, dtype, adjoints):
        adjoint_a, adjoint_b = adjoints
        b_shape = [3 if adjoint_a else 10, 4]
        b = tf.ones(b_shape[::-1] if adjoint_b else b_shape, dtype)
        for entry, pattern in [
            ([0, 10], r"a_indices\[1,1\] = 10 is not in \[0, 10\)"),
            ([0, -1], r"a_indices\[1,1\] = -1 is not in \[0, 10\)"),
            ([3, 0], r"a_indices\[1,0\] = 3 is not in \[0, 3\)"),
        ]:
            a = tf.SparseTensor([[0, 0], entry], tf.ones(2, dtype), [3, 10])
            for binary in (False, True):
                with self.assertRaisesRegex(tf.errors.InvalidArgumentError, pattern):
                    get_matmul(binary)(a, b, adjoint_a, adjoint_b)

    @parameterized.parameters(0, 1, 16384, 16385, 49_998, 49_999)
    def test_out_of_range_index_is_detected_at_any_position(self, position):
        for value in (7, -1, -(2**63), 2**63 - 1):
            indices = np.zeros((50_000, 2), np.int64)
            indices[position, position % 2] = value
            a = tf.SparseTensor(indices, tf.ones(50_000), [7, 7])
            pattern = rf"a_indices\[{position},{position % 2}\] = {value} "
            for _ in self.iterate_simd_targets():
                with self.assertRaisesRegex(tf.errors.InvalidArgumentError, pattern):
                    tso.binary_sparse_dense_matmul(a, tf.ones([7, 1]))

    @parameterized.parameters(
        ([-1, 5], (5, 3), 0, tf.errors.InvalidArgumentError, r"a_shape\[0\] = -1 .*negative"),
        ([2**63 - 2, 5], (5, 3), 0, tf.errors.ResourceExhaustedError, "memory"),
        ([2**44, 5], (5, 3), 1, tf.errors.ResourceExhaustedError, "memory"),
        ([3, 0], (0, 4), 1, tf.errors.InvalidArgumentError, r"not in \[0, 0\)"),
        ([3, 4], (5, 3), 1, tf.errors.InvalidArgumentError, r"a_shape\[1\] = 4 .*\[5,3\]"),
        ([3, 5], (5,), 1, tf.errors.InvalidArgumentError, r"b must be a matrix.*\[5\]"),
    )
    def test_kernel_rejects_invalid_shapes(
        self, a_shape, b_shape, entry_count, error_type, pattern
    ):
        indices, values = tf.zeros([entry_count, 2], tf.int64), tf.ones(entry_count)
        with self.assertRaisesRegex(error_type, pattern):
            kernels.binary_sparse_tensor_dense_mat_mul(indices, values, a_shape, tf.ones(b_shape))

    def test_shape_function_rejects_invalid_shapes(self):
        multiply = tf.function(
            lambda b: tso.sparse_dense_matmul(self.make_sparse_matrix([4, 5], 3), b),
            autograph=False,
        )
        with self.assertRaisesRegex(ValueError, "must be equal, but are 5 and 6"):
            multiply.get_concrete_function(tf.TensorSpec([6, None]))
        with self.assertRaisesRegex(ValueError, "must be rank 2 but is rank 1"):
            tf.function(tso.sparse_dense_matmul).get_concrete_function(
                tf.SparseTensorSpec([4, 5]), tf.TensorSpec([5])
            )

    def test_invalid_operand_types_raise_type_error(self):
        a = self.make_sparse_matrix([2, 2], 2)
        with self.assertRaisesRegex(TypeError, "sp_a must be a tf.SparseTensor; got EagerTensor"):
            tso.sparse_dense_matmul(tf.eye(2), tf.eye(2))
        with self.assertRaisesRegex(TypeError, "same dtype; got float32 and float64"):
            tso.sparse_dense_matmul(a, tf.eye(2, dtype=tf.float64))
        with self.assertRaisesRegex(TypeError, "dtype of b must be one of .*; got int64"):
            tso.binary_sparse_dense_matmul(a, tf.eye(2, dtype=tf.int64))

    def test_fallback_rejects_out_of_range_index_and_xla_skips_it(self):
        a, b = tf.SparseTensor([[0, 1], [0, 3], [1, -1]], [1.0] * 3, [2, 3]), tf.eye(3)
        with self.assertRaisesRegex(
            tf.errors.InvalidArgumentError, r"a_indices .*\[3\] \[3\].*\[2 3\]"
        ):
            wrap_for_mode("stock", tso.sparse_dense_matmul)(a, b)
        product = wrap_for_mode("xla", tso.sparse_dense_matmul)(a, b)
        self.assertAllEqual(product, [[0, 1, 0], [0, 0, 0]])


class GradientTest(MatMulTestCase):
    @parameterized.product(mode=EXECUTION_MODES, binary=[False, True])
    @pytest.mark.slow
    def test_table_gradient_is_sparse(self, mode, binary):
        table = keras.Variable(self.make_random_array((1000, 4)))

        def compute_gradient(a):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(get_matmul(binary)(a, table))
            return tape.gradient(loss, table)

        a = tf.SparseTensor([[0, 2], [0, 5]], [1.0, 1.0], [1, 1000])
        gradient = wrap_for_mode(mode, compute_gradient)(a)
        self.assertAllEqual(gradient.indices, [2, 5])
        self.assertAllEqual(gradient.values, np.ones((2, 4)))
        self.assertAllEqual(gradient.dense_shape, [1000, 4])

    @parameterized.product(dtype=DIFFERENTIABLE_DTYPES, adjoints=ADJOINT_PAIRS)
    def test_gradients_match_dense_matmul(self, dtype, adjoints):
        adjoint_a, adjoint_b = adjoints
        a = self.make_sparse_matrix([5, 5], 12, dtype)
        cotangent = self.make_random_array((5, 5), dtype)
        b = tf.Variable(self.make_random_array((5, 5), dtype))
        exact_values, exact_b = tf.constant(to_float64(a.values)), tf.constant(to_float64(b))
        with tf.GradientTape(persistent=True) as tape:
            tape.watch([a.values, exact_values, exact_b])
            product = tso.sparse_dense_matmul(a, b, adjoint_a, adjoint_b)
            exact_a = tf.scatter_nd(a.indices, exact_values, [5, 5])
            exact_product = tf.matmul(exact_a, exact_b, adjoint_a=adjoint_a, adjoint_b=adjoint_b)
        expected_values_gradient, expected_b_gradient = tape.gradient(
            exact_product, [exact_values, exact_b], tf.constant(to_float64(cotangent))
        )
        for _ in self.iterate_simd_targets():
            values_gradient, b_gradient = tape.gradient(
                product, [a.values, b], tf.constant(cotangent)
            )
            self.assertEqual(isinstance(b_gradient, tf.IndexedSlices), not adjoint_b)
            self.assertWithinRoundingError(values_gradient, expected_values_gradient, dtype)
            self.assertWithinRoundingError(b_gradient, expected_b_gradient, dtype)

    @parameterized.product(adjoints=ADJOINT_PAIRS, binary=[False, True])
    @pytest.mark.slow
    def test_first_and_second_order_gradients_match_finite_differences(self, adjoints, binary):
        adjoint_a, adjoint_b = adjoints
        a = self.make_sparse_matrix([4, 7], 6, "float64")
        b_shape = [4 if adjoint_a else 7, 3]
        b = self.make_random_array(b_shape[::-1] if adjoint_b else b_shape, "float64")

        def compute_product(values, b):
            return get_matmul(binary)(a.with_values(values), b, adjoint_a, adjoint_b)

        def compute_squared_gradient_norm(values, b):
            with tf.GradientTape() as tape:
                tape.watch([values, b])
                loss = tf.reduce_sum(tf.sin(compute_product(values, b)))
            values_gradient, b_gradient = tape.gradient(loss, [values, b])
            self.assertEqual(values_gradient is None, binary)
            squared_norm = tf.reduce_sum(get_values(b_gradient) ** 2)
            return squared_norm if binary else squared_norm + tf.reduce_sum(values_gradient**2)

        self.assertGradientsMatchNumeric(compute_product, a.values, b)
        self.assertGradientsMatchNumeric(compute_squared_gradient_norm, a.values, b)

    def test_second_order_gradient_reaches_variable(self):
        a, table = tf.SparseTensor([[0, 1]], [3.0], [1, 3]), tf.Variable([[1.0], [2.0], [3.0]])
        with tf.GradientTape() as outer_tape:
            with tf.GradientTape() as inner_tape:
                loss = tso.sparse_dense_matmul(a, table) ** 3
            first_order = inner_tape.gradient(loss, table).values
        second_order = outer_tape.gradient(first_order, table)
        # The second derivative of (3 * w)**3 is 27 * 6 * w.
        self.assertAllEqual(to_float64(second_order), [[0], [27 * 6 * 2], [0]])
