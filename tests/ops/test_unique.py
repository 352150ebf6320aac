"""`unique` and `unique_with_counts`, for vectors and with batch dimensions."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing import reference
from tests.testing.base import TestCase
from tests.testing.execution_modes import EXECUTION_MODES, wrap_for_mode
from tests.testing.parameters import FLOAT_DTYPES, parameterize_sampled_product

GRAPH_MODES = [mode for mode in EXECUTION_MODES if mode != "eager"]
INTEGER_DTYPES = [f"{prefix}int{bits}" for prefix in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [*INTEGER_DTYPES, "bool", *FLOAT_DTYPES, "string"]


class UniqueTest(TestCase):
    def draw_values(self, size, candidate_count, dtype):
        """Samples from `candidate_count` random values and the edge cases of `dtype`."""
        if dtype in INTEGER_DTYPES:
            info = np.iinfo(dtype)
            candidates = self.rng.integers(
                info.min, info.max, candidate_count, dtype, endpoint=True
            )
            edge_cases = np.array([info.min, info.max, 0, -1 if info.min else 1], dtype)
        elif dtype == "string":
            max_length = 39
            lengths = self.rng.integers(0, max_length + 1, candidate_count)
            byte_rows = self.rng.integers(0, 256, (candidate_count, max_length), np.uint8)
            strings = [row[:end].tobytes() for row, end in zip(byte_rows, lengths, strict=True)]
            candidates = np.array(strings, object)
            edge_cases = np.array([b"", b"a", b"a\0", b"\xff"], object)
        elif dtype == "bool":
            candidates = edge_cases = np.array([True, False])
        else:
            candidates = self.make_random_array(candidate_count, dtype)
            edge_cases = np.array([np.nan, -np.nan, -0.0, 0.0, np.inf, -np.inf])
            edge_cases = edge_cases.astype(candidates.dtype)
        return self.rng.choice(np.concatenate([candidates, edge_cases]), size)

    def assert_matches_reference(self, x, mode="eager", out_idx=tf.int32):
        """Checks both functions, with and without `sorted`."""
        is_string = x.dtype == object
        tensor = tf.constant(x, tf.string if is_string else None)
        sortable_x = x.astype(np.float32) if x.dtype.name == "bfloat16" else x
        for ascending in (False, True):
            _, idx, count = reference.compute_unique(sortable_x, ascending)
            _, first_indices = np.unique(idx, return_index=True)
            options = {"out_idx": out_idx, "sorted": ascending}
            actual = wrap_for_mode(mode, tso.unique_with_counts)(tensor, **options)
            if is_string:
                self.assertEqual(list(actual.y.numpy()), list(x[first_indices]))
            else:
                self.assertBitwiseEqual(actual.y, x[first_indices])
            self.assertBitwiseEqual(actual.idx, idx.astype(out_idx.as_numpy_dtype))
            self.assertBitwiseEqual(actual.count, count.astype(out_idx.as_numpy_dtype))
            self.assertBitwiseEqual(tso.unique(tensor, **options).idx, actual.idx)

    @parameterized.product(dtype=DTYPES, out_idx=[tf.int32, tf.int64])
    def test_all_dtypes_match_reference(self, dtype, out_idx):
        for size, candidate_count in [(0, 1), (1, 1), (60, 8), (9000, 2000)]:
            x = self.draw_values(size, candidate_count, dtype)
            self.assert_matches_reference(x, out_idx=out_idx)

    @parameterize_sampled_product(dtype=DTYPES, mode=GRAPH_MODES)
    @pytest.mark.slow
    def test_graph_modes_match_reference(self, dtype, mode):
        if (dtype, mode) == ("string", "xla"):
            self.skipTest("XLA does not support strings.")
        self.assert_matches_reference(self.draw_values(60, 8, dtype), mode)

    def assert_matches_reference_and_tensorflow(self, size, candidate_count, dtype):
        x = self.draw_values(size, candidate_count, dtype)
        self.assert_matches_reference(x, out_idx=tf.int64 if size % 3 else tf.int32)
        self.assertBitwiseEqual(tso.unique(x).idx, tf.unique(x).idx)

    @parameterized.parameters(127, 300, 1023, 1025, 4096, 4097, 8193, 40_000)
    def test_sizes_around_small_thresholds_match_reference(self, size):
        self.assert_matches_reference_and_tensorflow(size, size, "int64")

    @parameterized.named_parameters(
        ("chunks_with_few_new_values", 600_000, 500, "int64"),
        ("below_single_table_limit", 600_000, 120_000, "int32"),
        ("above_limit_with_mostly_seen_values", 900_000, 200_000, "int64"),
        ("above_extended_limit", 3_000_000, 290_000, "int64"),
        ("single_table_finishes_above_limit", 250_000, 10**6, "int64"),
        ("switch_to_buckets", 300_000, 10**6, "int64"),
        ("float32", 700_000, 300_000, "float32"),
        ("string", 400_000, 300_000, "string"),
    )
    @pytest.mark.slow
    def test_hash_strategies_match_reference(self, size, candidate_count, dtype):
        self.assert_matches_reference_and_tensorflow(size, candidate_count, dtype)

    @parameterize_sampled_product(
        dtype=["int8", "uint16", "int32", "int64", "float16"],
        value_range=[1, 200, 2**16, 2**16 + 1, 2**21, 2**22 + 1],
        min_value=[0, -100, 2**40 - 7],
    )
    def test_narrow_dtypes_and_ranges_match_tensorflow(self, dtype, value_range, min_value):
        self.assert_range_matches_tensorflow(dtype, value_range, min_value)

    @parameterized.product(
        dtype=["int32", "int64"], value_range=[2**16, 2**16 + 1, 2**21, 2**22 + 1]
    )
    def test_ranges_around_direct_table_limits_match_tensorflow(self, dtype, value_range):
        self.assert_range_matches_tensorflow(dtype, value_range, min_value=-100)

    def assert_range_matches_tensorflow(self, dtype, value_range, min_value):
        with np.errstate(over="ignore"):
            x = (min_value + self.rng.integers(0, value_range, 300_000)).astype(dtype)
            x[-1] = np.int64(min_value + value_range).astype(dtype)  # Above all earlier values.
        for size in (4096, len(x)):
            self.assertBitwiseEqual(list(tso.unique(x[-size:])), list(tf.unique(x[-size:])))

    @parameterized.parameters(False, True)
    @pytest.mark.slow
    def test_data_dependent_size_under_xla_matches_kernel(self, ascending):
        def compute_masked_unique(x):
            return tso.unique_with_counts(tf.boolean_mask(x, x % 3 > 0), sorted=ascending)

        x = tf.constant([0, 8, 3, 1, 8, 9, 2, 6])
        actual = wrap_for_mode("xla", compute_masked_unique)(x)
        self.assertBitwiseEqual(actual, compute_masked_unique(x))

    def test_strings_with_colliding_hashes_stay_distinct(self):
        suffix = (0x79D5F9E0DE1E8CF5).to_bytes(8, "little")  # Zeroes a factor in Abseil's hash.
        strings = [letter * 8 + suffix for letter in (b"b", b"a", b"b")]
        self.assert_matches_reference(np.array(strings, object))

    @pytest.mark.slow
    def test_structured_distributions_match_reference(self):
        ids = np.arange(400_000)
        distributions = {
            "ascending": ids,
            "descending": -ids,
            "zero low bits": ids << 32,
            "runs": ids // 3,
            "constant": ids * 0,
            "late burst of new values": np.concatenate(
                [ids % 10, self.rng.permutation(ids)[:150_000], ids % 1000]
            ),
            "99% one value": np.where(self.rng.random(len(ids)) < 0.01, ids, 3),
            "50% one value": np.where(self.rng.random(len(ids)) < 0.5, ids, 3),
        }
        for name, x in distributions.items():
            with self.subTest(name):
                self.assert_matches_reference(x)

    def test_sorted_idx_refers_to_sorted_values(self):
        self.assertAllEqual(tso.unique([7, 3, 7, 1], sorted=True).idx, [2, 1, 2, 0])

    def test_nans_are_distinct_and_signed_zeros_are_equal(self):
        y, idx = tso.unique([2, np.nan, -0.0, 0.0, np.nan, 2])
        self.assertBitwiseEqual(y, np.float32([2, np.nan, -0.0, np.nan]))
        self.assertAllEqual(idx, [0, 1, 2, 2, 3, 0])

    def test_nan_sorts_last(self):
        self.assertAllEqual(tso.unique([2, np.nan, 1, 2], sorted=True).y, [1, 2, np.nan])

    @parameterized.parameters("eager", "stock")
    def test_batch_dims_returns_ragged_values_and_row_relative_idx(self, mode):
        x = tf.constant([[5, 5, 6], [7, 8, 9]])
        y, idx = wrap_for_mode(mode, tso.unique)(x, batch_dims=1)
        self.assertEqual(y.to_list(), [[5, 6], [7, 8, 9]])
        self.assertAllEqual(idx, [[0, 0, 1], [0, 1, 2]])

    @parameterize_sampled_product(
        shape=[(3, 7), (2, 3, 5), (0, 4), (4, 0), (2, 0, 3), (900, 40), (2, 300_000)],
        dtype=["int64", "float32", "string"],
        mode=["eager", "stock"],
    )
    @pytest.mark.slow
    def test_batch_dims_matches_unique_of_each_row(self, shape, dtype, mode):
        size = int(np.prod(shape))
        *batch_shape, row_length = shape
        candidate_count = min(row_length, 9 if dtype == "string" else size) + 1
        x = tf.constant(self.draw_values(size, candidate_count, dtype), dtype, shape)
        row_indices = list(np.ndindex(*batch_shape))
        sampled_row_indices = row_indices[:: max(1, shape[0] // 7)]
        for ascending in (False, True):
            outputs = wrap_for_mode(mode, tso.unique_with_counts)(
                x, sorted=ascending, batch_dims=len(batch_shape)
            )
            self.assertEqual(outputs.y.shape.as_list(), [*batch_shape, None])
            self.assertEqual(outputs.idx.shape, shape)
            for row_index in sampled_row_indices:
                expected_outputs = tso.unique_with_counts(x[row_index], sorted=ascending)
                for actual, expected in zip(outputs, expected_outputs, strict=True):
                    self.assertAllEqual(actual[row_index], expected)

    @parameterized.parameters(
        ([9], 0, [[None], [9], [None]]),
        (None, 0, [[None]] * 3),
        ([4, None], 1, [[4, None]] * 3),
    )
    def test_shape_function_infers_output_shapes(self, x_shape, batch_dims, expected):
        function = tf.function(tso.unique_with_counts).get_concrete_function(
            tf.TensorSpec(x_shape), batch_dims=batch_dims
        )
        actual = [output.shape.as_list() for output in function.structured_outputs]
        self.assertEqual(actual, expected)


class InvalidArgumentTest(TestCase):
    @parameterized.parameters(
        ([[1]], 0, tf.errors.InvalidArgumentError, r"x must have rank .*\[1,1\]"),
        (1, 0, tf.errors.InvalidArgumentError, r"x must have rank .*\[\]"),
        ([1], 1, ValueError, r"rank .*; got batch_dims=1 and x of shape \(1,\)"),
        (1, -1, ValueError, "batch_dims must be >= 0 .*; got batch_dims=-1"),
    )
    def test_wrong_rank_is_rejected(self, x, batch_dims, error_type, pattern):
        with self.assertRaisesRegex(error_type, pattern):
            tso.unique(x, batch_dims=batch_dims)

    def test_shape_function_rejects_wrong_rank(self):
        with self.assertRaisesRegex(ValueError, "must be rank 1 but is rank 2"):
            tf.function(tso.unique_with_counts).get_concrete_function(tf.TensorSpec([4, None]))

    def test_unsupported_dtypes_are_rejected(self):
        with self.assertRaisesRegex(
            tf.errors.InvalidArgumentError, "'out_idx' of float is not in the list"
        ):
            tso.unique([1], tf.float32)
        with self.assertRaisesRegex(
            tf.errors.InvalidArgumentError, "'T' of complex128 is not in the list"
        ):
            tso.unique([1j])

    def test_row_too_long_for_int32_idx_is_rejected(self):
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "2147483648.*int64"):
            tso.unique(tf.zeros([0, 2**31], tf.int8), batch_dims=1)

    def test_strings_under_xla_raise_value_error(self):
        with self.assertRaisesRegex(ValueError, "dtype string.*outside"):
            wrap_for_mode("xla", lambda: tso.unique(["a"]))()

    def test_batch_dims_under_xla_raises_value_error(self):
        with self.assertRaisesRegex(ValueError, "ragged.*batch_dims=1.*outside"):
            wrap_for_mode("xla", functools.partial(tso.unique, batch_dims=1))(tf.ones([2, 2]))
