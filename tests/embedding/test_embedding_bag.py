"""The values, shapes and input validation of `tso.embedding_bag`."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing import reference
from tests.testing.bags import COMBINERS, INPUT_FORMATS, make_bag_tensor
from tests.testing.base import TestCase
from tests.testing.execution_modes import EXECUTION_MODES, wrap_for_mode
from tests.testing.parameters import FLOAT_DTYPES, ROW_WIDTHS, parameterize_sampled_product
from tests.testing.tensors import to_float64

TABLE = np.float32([[1], [10], [100]])
NON_XLA_MODES = [mode for mode in EXECUTION_MODES if mode != "xla"]
InvalidArgumentError = tf.errors.InvalidArgumentError


class ValuesTest(TestCase):
    def check_against_reference(
        self,
        bag_lengths,
        input_format,
        combiner,
        is_weighted,
        table_shape=(20, 5),
        dtype="float32",
        mode="eager",
    ):
        """Checks the result and the table gradient for random bags, on each SIMD target."""
        row_count, width = table_shape
        bags = [self.rng.integers(0, row_count, length) for length in bag_lengths]
        weight_lists = weights = None
        if is_weighted:
            weight_lists = [self.rng.integers(1, 9, length) / 4 for length in bag_lengths]
            weights = make_bag_tensor(input_format, weight_lists, dtype, 7)
        ids = make_bag_tensor(input_format, bags, tf.int32 if width % 2 else tf.int64, -1)
        padding_id = -1 if input_format == "padded" else None
        table = tf.Variable(self.make_random_array(table_shape, dtype))
        cotangent = self.make_random_array((len(bags), width), dtype)

        def pool_and_differentiate(ids, weights):
            with tf.GradientTape() as tape:
                pooled = tso.embedding_bag(table, ids, weights, combiner, padding_id)
            return pooled, tape.gradient(pooled, table, tf.constant(cotangent))

        def multiply_with_magnitude(matrix, operand):
            return matrix @ to_float64(operand), matrix @ np.abs(to_float64(operand))

        matrix = reference.make_pooling_matrix(bags, weight_lists, row_count, combiner)
        expected_pooled, pooled_magnitude = multiply_with_magnitude(matrix, table)
        expected_gradient, gradient_magnitude = multiply_with_magnitude(matrix.T, cotangent)
        expected_indices = np.unique(np.concatenate(bags))
        function = wrap_for_mode(mode, pool_and_differentiate)
        for _ in self.iterate_simd_targets():
            pooled, gradient = function(ids, weights)
            self.assertEqual(pooled.dtype, dtype)
            self.assertSumClose(pooled, expected_pooled, pooled_magnitude, dtype)
            self.assertSumClose(gradient, expected_gradient, gradient_magnitude, dtype)
            indices = np.sort(gradient.indices) if mode == "stock" else gradient.indices
            self.assertAllEqual(indices, expected_indices)

    @parameterize_sampled_product(
        input_format=INPUT_FORMATS,
        combiner=COMBINERS,
        is_weighted=[False, True],
        mode=EXECUTION_MODES,
    )
    def test_input_formats_and_combiners_match_reference(
        self, input_format, combiner, is_weighted, mode
    ):
        bag_lengths = [0, 3, 1, 0, 9, 0]
        self.check_against_reference(bag_lengths, input_format, combiner, is_weighted, mode=mode)

    @parameterized.product(dtype=FLOAT_DTYPES, is_weighted=[False, True])
    def test_all_row_widths_match_reference(self, dtype, is_weighted):
        for width, combiner in zip(ROW_WIDTHS, itertools.cycle(COMBINERS)):
            self.check_against_reference(
                [2, 0, 40, 7], "ragged", combiner, is_weighted, (20, width), dtype
            )

    @parameterize_sampled_product(input_format=INPUT_FORMATS, dtype=["bfloat16", "float32"])
    @pytest.mark.slow
    def test_large_and_skewed_batches_match_reference(self, input_format, dtype):
        for bag_lengths, combiner, is_weighted, table_shape in [
            ([9000, 0, 4096, 4097, *[2] * 50], "mean", True, (700, 9)),
            ([2] * 9000, "sum", True, (3, 9)),
            (self.rng.integers(0, 20, 5000), "sqrtn", False, (900, 33)),
        ]:
            self.check_against_reference(
                bag_lengths, input_format, combiner, is_weighted, table_shape, dtype
            )

    @parameterized.parameters(1, 130, 3000)
    def test_adjacent_long_bags_sum_every_id(self, width):
        lengths = self.rng.choice([0, 1, 3, 4095, 4096, 4097, 4100, 8192, 8193, 13000], 40)
        ids = tf.RaggedTensor.from_row_lengths(self.rng.integers(0, 9, lengths.sum()), lengths)
        table = self.rng.integers(1, 8, (9, width)).astype(np.float32)  # Integer sums are exact.
        id_counts = [np.bincount(bag, minlength=9) for bag in ids.numpy()]
        self.assertAllEqual(tso.embedding_bag(table, ids), id_counts @ table)

    @parameterized.parameters(*COMBINERS)
    def test_result_matches_embedding_lookup_sparse(self, combiner):
        ids = make_bag_tensor("sparse", [[1, 2, 2], [0], [5, 3]], tf.int64, 0)
        weights = ids.with_values(self.make_random_array(6))
        table = self.make_random_array((6, 4))
        expected = tf.nn.embedding_lookup_sparse(table, ids, weights, combiner=combiner)
        actual = tso.embedding_bag(table, ids, weights, combiner)
        self.assertWithinRoundingError(actual, expected, "float32")

    @parameterized.parameters(*FLOAT_DTYPES)
    def test_infinity_and_nan_propagate(self, dtype):
        table = tf.cast([[np.inf, -np.inf, np.nan, 65280]], dtype)
        for _ in self.iterate_simd_targets():
            pooled = tso.embedding_bag(table, [0], [0.25])
            self.assertAllEqual(to_float64(pooled), to_float64(table) / 4)

    @parameterize_sampled_product(
        combiner=["mean", "sqrtn"], mode=EXECUTION_MODES, dtype=["float16", "float32"]
    )
    def test_zero_divisor_gives_zero_result_and_gradients(self, combiner, mode, dtype):
        table = tf.Variable(tf.cast(TABLE, dtype))
        ids = [[-1, -1], [1, 2], [1, 2]]
        last_weights = [1, -1] if combiner == "mean" else [0, 0]
        weights = tf.Variable([[1, 1], [0, 0], last_weights], dtype=dtype)

        def pool_and_differentiate():
            with tf.GradientTape() as tape:
                pooled = tso.embedding_bag(table, ids, weights, combiner, padding_id=-1)
            return pooled, *tape.gradient(pooled, [table, weights])

        for result in map(to_float64, wrap_for_mode(mode, pool_and_differentiate)()):
            self.assertAllEqual(result, np.zeros_like(result))


class ShapesTest(TestCase):
    def pool_to_list(self, mode, ids, **options):
        """Returns the pooled values of `TABLE` as nested lists, without the axis of width 1."""
        pooled = wrap_for_mode(mode, lambda ids: tso.embedding_bag(TABLE, ids, **options))(ids)
        if isinstance(pooled, tf.RaggedTensor):
            return pooled[..., 0].to_list()
        return pooled.numpy()[..., 0].tolist()

    @parameterized.parameters(*NON_XLA_MODES)
    def test_scalar_and_vector_ids_are_single_id_bags(self, mode):
        self.assertEqual(self.pool_to_list(mode, tf.constant(1)), 10)
        self.assertEqual(self.pool_to_list(mode, tf.constant([2, 0, 2], tf.uint8)), [100, 1, 100])
        self.assertEqual(self.pool_to_list(mode, tf.SparseTensor([[1]], [2], [3])), [0, 100, 0])

    @parameterized.parameters(*NON_XLA_MODES)
    def test_ids_with_an_empty_axis_are_accepted(self, mode):
        self.assertEqual(self.pool_to_list(mode, tf.zeros([2, 0], tf.int32)), [0, 0])
        self.assertEqual(self.pool_to_list(mode, tf.zeros([0, 2], tf.int32)), [])

    @parameterized.parameters(*NON_XLA_MODES)
    def test_rank_3_ids_keep_their_leading_axes(self, mode):
        dense = tf.constant([[[1, 2], [0, 0], [2, 2]]] * 2)
        sparse = tf.sparse.from_dense(dense + 1).with_values(tf.reshape(dense, [-1]))
        uniform_outer_axis = tf.RaggedTensor.from_uniform_row_length(
            tf.RaggedTensor.from_tensor(tf.reshape(dense, [6, 2])), 3
        )
        dense_inner_axis = tf.RaggedTensor.from_tensor(dense)
        for ids in (dense, sparse, uniform_outer_axis, dense_inner_axis):
            self.assertEqual(self.pool_to_list(mode, ids), [[110, 2, 200]] * 2)
        self.assertIsInstance(tso.embedding_bag(TABLE, uniform_outer_axis), tf.Tensor)
        nested = tf.ragged.constant([[[1, 2], []], [], [[0]]])
        self.assertEqual(self.pool_to_list(mode, nested), [[110, 0], [], [1]])

    @parameterized.parameters(*NON_XLA_MODES)
    def test_combiner_none_keeps_the_last_axis(self, mode):
        for ids, padding_id, expected in [
            (tf.ragged.constant([[[1, 2], []], [], [[0]]]), None, [[[10, 100], []], [], [[1]]]),
            (tf.constant([[1, 0]]), 0, [[10, 0]]),
            (tf.SparseTensor([[0, 1]], [2], [1, 2]), None, [[0, 100]]),
        ]:
            actual = self.pool_to_list(mode, ids, combiner=None, padding_id=padding_id)
            self.assertEqual(actual, expected)

    def test_static_output_shape_is_inferred(self):
        def infer_shape(ids_spec, table_shape=(9, 4)):
            table_spec = tf.TensorSpec(table_shape)
            function = tf.function(tso.embedding_bag).get_concrete_function(table_spec, ids_spec)
            return function.structured_outputs.shape.as_list()

        self.assertEqual(infer_shape(tf.TensorSpec([None, 3], tf.int32)), [None, 4])
        self.assertEqual(infer_shape(tf.TensorSpec([None, 2, None], tf.int32)), [None, 2, 4])
        self.assertEqual(infer_shape(tf.TensorSpec([5], tf.int32), table_shape=None), [5, None])
        self.assertEqual(infer_shape(tf.RaggedTensorSpec([6, None], tf.int64)), [6, 4])
        self.assertEqual(infer_shape(tf.SparseTensorSpec([None, 2, None], tf.int64)), [None, 2, 4])
        with self.assertRaisesRegex(ValueError, "rank 2"):
            infer_shape(tf.TensorSpec([5], tf.int32), table_shape=[9])


class ValidationTest(TestCase):
    @parameterize_sampled_product(
        input_format=INPUT_FORMATS, invalid_id=[-1, 3, 2**40], mode=EXECUTION_MODES
    )
    def test_out_of_range_id_is_skipped_or_raises(self, input_format, invalid_id, mode):
        ids = make_bag_tensor(input_format, [[1, invalid_id], [invalid_id] * 2], tf.int64, 0)

        def pool_ids(out_of_range):
            options = {"combiner": "mean", "out_of_range": out_of_range, "name": "user id"}
            return wrap_for_mode(mode, lambda ids: tso.embedding_bag(TABLE, ids, **options))(ids)

        if mode == "xla":  # XLA cannot raise an error, so it always skips the id.
            self.assertAllEqual(pool_ids("error"), [[10], [0]])
            return
        self.assertAllEqual(pool_ids("skip"), [[10], [0]])
        message = f"(?s)feature .{{1,2}}user id.*{invalid_id}"
        with self.assertRaisesRegex(InvalidArgumentError, message):
            pool_ids("error")

    @parameterized.product(dtype=["float32", "bfloat16"], width=[0, 1, 70], bag_length=[3, 9000])
    def test_out_of_range_id_is_located_in_a_large_batch(self, dtype, width, bag_length):
        table = tf.ones([5, width], dtype)
        for invalid_id, position in [(-1, 0), (5, 20_000), (2**62, 44_999), (-(2**63), 44_999)]:
            ids = np.zeros(45_000, np.int64)
            ids[position] = invalid_id
            bag_index, index_in_bag = divmod(position, bag_length)
            message = rf"ids\[{bag_index},{index_in_bag}\] = {invalid_id} is not in"
            with self.assertRaisesRegex(InvalidArgumentError, message):
                tso.embedding_bag(table, ids.reshape(-1, bag_length))

    def assert_feature_is_rejected(self, mode, ids, weights, error_type, message):
        """Also asserts that the error message includes the name of the feature."""

        def pool_ids(ids, weights):
            return tso.embedding_bag(TABLE, ids, weights, padding_id=-1, name="tags")

        # An assertion op escapes the quotes around the name.
        with self.assertRaisesRegex(error_type, f"feature .{{1,2}}tags.*{message}"):
            wrap_for_mode(mode, pool_ids)(ids, weights)

    @parameterized.parameters("eager", "stock")
    def test_invalid_ids_raise_with_the_feature_name(self, mode):
        for ids, error_type, message in [
            (tf.constant([[1.5]]), InvalidArgumentError, "must be whole numbers.*1.5"),
            (tf.constant([[2.0**24]]), InvalidArgumentError, "below 16,777,216"),
            (tf.constant([["1"]]), TypeError, "must be integers; got dtype string"),
            (tf.constant([[2**64 - 1]], tf.uint64), InvalidArgumentError, f"ids.*{2**63 - 1}"),
            (tf.SparseTensor([[2, 0]], [1], [2, 1]), InvalidArgumentError, "indices.*2"),
            (tf.SparseTensor([[0, 2, 0]], [1], [2, 2, 1]), InvalidArgumentError, "indices.*2"),
        ]:
            self.assert_feature_is_rejected(mode, ids, None, error_type, message)

    @parameterized.parameters("eager", "stock")
    def test_mismatched_weights_raise_with_the_feature_name(self, mode):
        ragged_ids = tf.ragged.constant([[1, 2], [0]])
        sparse_weights = tf.SparseTensor([[0, 0], [1, 0], [1, 1]], tf.ones(3), [2, 2])
        for ids, weights, message in [
            (ragged_ids, tf.ragged.constant([[1.0], [1.0, 1.0]]), "the row_splits of ids"),
            (ragged_ids, tf.ragged.constant([[1.0, 1.0], [1.0, 1.0]]), "the row_splits of ids"),
            (ragged_ids.to_sparse(), sparse_weights, "the indices of ids"),
        ]:
            self.assert_feature_is_rejected(mode, ids, weights, InvalidArgumentError, message)
        for ids, weights, message in [
            (ragged_ids, tf.ones([2, 2]), "RaggedTensor.*got a dense tensor"),
            (tf.constant([[1, 2]]), tf.ones([2, 1]), r"shape \(1, 2\); got.*shape \(2, 1\)"),
        ]:
            self.assert_feature_is_rejected(mode, ids, weights, ValueError, message)

    def test_invalid_row_splits_raise_invalid_argument_error(self):
        for row_splits in ([0, 2, 1, 3], [1, 3], [0, 2], [0, 4]):
            ids = tf.RaggedTensor.from_row_splits([0, 1, 2], row_splits, validate=False)
            with self.assertRaisesRegex(InvalidArgumentError, "row_splits"):
                tso.embedding_bag(TABLE, ids)

    def test_invalid_option_raises_value_error(self):
        for name, value in [("combiner", "min"), ("out_of_range", "clip"), ("padding_id", 0.5)]:
            with self.assertRaisesRegex(ValueError, f"{name} must be .*; got {value!r}"):
                tso.embedding_bag(TABLE, [0], **{name: value})

    def test_output_size_overflow_raises_value_error(self):
        def make_sparse_matrix(value):
            return tf.SparseTensor([[0, 0]], [value], [2**62, 3])

        for function in (
            lambda table: tso.embedding_bag(table, make_sparse_matrix(1)) + 1,
            lambda table: tso.sparse_dense_matmul(make_sparse_matrix(1.0), table) + 1,
        ):
            with self.assertRaisesRegex(ValueError, "too many elements"):
                wrap_for_mode("function", function)(tf.ones([3, 3]))
