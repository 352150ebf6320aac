"""The sum of duplicate slices, and the sum of squares."""

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.execution_modes import EXECUTION_MODES, wrap_for_mode
from tests.testing.parameters import FLOAT_DTYPES, parameterize_sampled_product
from tests.testing.tensors import make_indexed_slices, to_float64
from tf_sparse_ops._src.ops.indexed_slices import compute_sum_of_squares

NON_XLA_MODES = [mode for mode in EXECUTION_MODES if mode != "xla"]


class SumDuplicatesTest(TestCase):
    def assert_matches_reference(self, ids, values, mode="eager"):
        rows, inverse_indices = np.unique(ids, return_inverse=True)
        output_shape = (len(rows), *values.shape[1:])
        expected, magnitude = np.zeros(output_shape, complex), np.zeros(output_shape)
        np.add.at(expected, inverse_indices, to_float64(values))
        np.add.at(magnitude, inverse_indices, np.abs(to_float64(values)))
        sum_duplicates = wrap_for_mode(mode, tso.sum_duplicates)
        for _ in self.iterate_simd_targets():
            actual = sum_duplicates(make_indexed_slices(values, ids))
            self.assertBitwiseEqual(actual.indices, rows)
            self.assertSumClose(actual.values, expected, magnitude, values.dtype)

    @parameterize_sampled_product(mode=EXECUTION_MODES, dtype=[*FLOAT_DTYPES, "int32", "complex64"])
    @pytest.mark.slow
    def test_dtypes_and_ranks_match_reference(self, mode, dtype):
        for slice_shape, index_dtype in [((), np.int32), ((2, 9), np.int64)]:
            ids = self.rng.integers(0, 20, 50).astype(index_dtype)
            values = self.make_random_array((50, *slice_shape), dtype)
            self.assert_matches_reference(ids, values, mode)

    @parameterized.product(
        id_count=[0, 1, 24, 25, 3000, 16383, 16384, 150_000], id_bits=[0, 3, 17, 30, 46, 62]
    )
    @pytest.mark.slow
    def test_sizes_around_sort_thresholds_match_reference(self, id_count, id_bits):
        candidate_ids = self.rng.integers(0, 2**id_bits, id_count // 2 + 1)
        ids = self.rng.choice(candidate_ids, id_count)
        self.assert_matches_reference(ids, self.make_random_array((id_count, 2)))
        self.assert_matches_reference(np.sort(ids), self.make_random_array(id_count))

    @parameterized.parameters(8, 9, 20, 32, 33)
    def test_log_uniform_ids_match_reference(self, id_bits):
        ids = (2 ** self.rng.uniform(0, id_bits, 70_000)).astype(np.int64) - 1
        ids = np.append(ids, 2**id_bits - 1)
        self.assert_matches_reference(ids, self.make_random_array((len(ids), 2)))

    def test_dense_shape_is_preserved(self):
        self.assertAllEqual(
            tso.sum_duplicates(make_indexed_slices([1.0], [2], [3])).dense_shape, [3]
        )

    @parameterized.product(
        [{"index": 3, "dense_shape": [3]}, {"index": -1, "dense_shape": None}], mode=NON_XLA_MODES
    )
    def test_out_of_range_index_raises_invalid_argument(self, mode, index, dense_shape):
        pattern = rf"indices .*\[0\] \[{index}\]" if mode == "stock" else rf"indices\[0\] = {index}"
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, pattern):
            wrap_for_mode(mode, tso.sum_duplicates)(
                make_indexed_slices([1.0], [index], dense_shape)
            )

    def test_wrong_slice_count_raises_invalid_argument(self):
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, r"values must .*\b2\b.*\[1\]"):
            tso.sum_duplicates(make_indexed_slices([1.0], [0, 1]))

    def test_dense_input_raises_type_error(self):
        with self.assertRaisesRegex(TypeError, "must be a tf.IndexedSlices; got EagerTensor"):
            tso.sum_duplicates(tf.ones(3))

    def test_shape_function_preserves_slice_shape(self):
        @tf.function(autograph=False)
        def sum_slices(values, indices):
            return tso.sum_duplicates(tf.IndexedSlices(values, indices)).values

        specs = tf.TensorSpec([9, None, 3]), tf.TensorSpec([None], tf.int32)
        self.assertEqual(sum_slices.get_concrete_function(*specs).output_shapes, [None, None, 3])

    def test_gradient_matches_finite_differences(self):
        def sum_slices(values):
            return tso.sum_duplicates(make_indexed_slices(values, [5, 1, 5, 0])).values

        self.assertGradientsMatchNumeric(sum_slices, self.make_random_array((4, 2), "float64"))


class SumOfSquaresTest(TestCase):
    @parameterized.parameters(*FLOAT_DTYPES)
    def test_result_matches_float64_reference(self, dtype):
        for size in (0, 1, 7, 300_001):
            values = self.make_random_array(size, dtype)
            expected = np.sum(to_float64(values) ** 2)
            for _ in self.iterate_simd_targets():
                self.assertAllClose(compute_sum_of_squares(tf.constant(values)), expected, 1e-12)
