"""Lookups in dynamic tables: results, key types, new rows and argument validation."""

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.dynamic_tables import (
    EDGE_CASE_KEYS,
    DynamicEmbeddingBag,
    compute_fingerprints,
    get_rows_by_key,
    make_train_step,
)
from tests.testing.execution_modes import EXECUTION_MODES, wrap_for_mode
from tests.testing.parameters import FLOAT_DTYPES, select_pairwise_cases


def convert_to_format(input_format, values, mask):
    """Returns all `values` as a dense tensor, or those in `mask` as a ragged or sparse tensor."""
    if input_format == "dense":
        return tf.constant(values)
    ragged = tf.ragged.boolean_mask(values, mask)
    return ragged if input_format == "ragged" else ragged.to_sparse()


def get_flat_values(tensor):
    return tensor.flat_values if isinstance(tensor, tf.RaggedTensor) else tensor


def is_supported_case(mode, input_format, key_dtype, shard_count, *_):
    return mode != "xla" or (input_format, key_dtype, shard_count) == ("dense", "int64", 1)


class LookupTest(TestCase):
    @parameterized.parameters(
        select_pairwise_cases(
            [
                EXECUTION_MODES,
                ["dense", "ragged", "sparse"],
                ["int64", "string"],
                [1, 3],
                ["sum", "mean", "sqrtn", None],
                [(5, 4), (3, 2, 4)],
                [False, True],
                FLOAT_DTYPES,
            ],
            is_supported_case,
        )
    )
    @pytest.mark.slow
    def test_result_and_mask_match_a_fixed_size_table(
        self, mode, input_format, key_dtype, shard_count, combiner, shape, is_weighted, dtype
    ):
        # keys[0] is the padding key, and keys[7] and keys[8] have no row.
        keys = np.array(EDGE_CASE_KEYS if key_dtype == "int64" else [f"k{i}" for i in range(9)])
        rows = self.make_random_array((7, 3), dtype)
        layer = DynamicEmbeddingBag(3, combiner, keys[0].item(), shards=shard_count, dtype=dtype)
        layer.table.assign(keys[:7], rows)
        fixed_size_layer = tso.layers.EmbeddingBag(
            7, 3, combiner, 0, "skip", weights=[rows], dtype=dtype
        )
        ids = self.rng.integers(0, 9, shape)
        is_present = self.rng.random(shape) < 0.8
        weights = None
        if is_weighted:
            weights = convert_to_format(input_format, self.rng.random(shape) + 0.5, is_present)

        def compute_result_and_mask(layer, values):
            function = wrap_for_mode(
                mode, lambda inputs: (layer(inputs, weights), layer.compute_mask(inputs))
            )
            outputs = function(convert_to_format(input_format, values, is_present))
            return map(get_flat_values, outputs)

        pooled, mask = compute_result_and_mask(layer, keys[ids])
        expected_pooled, expected_mask = compute_result_and_mask(fixed_size_layer, ids)
        self.assertEqual(pooled.dtype, expected_pooled.dtype)
        self.assertWithinRoundingError(pooled, expected_pooled, dtype)
        self.assertAllEqual(mask, expected_mask)
        self.assertLen(layer.table, 7)

    @parameterized.parameters(EXECUTION_MODES)
    @pytest.mark.slow
    def test_call_traced_on_an_empty_table_reads_later_changes(self, mode):
        layer = DynamicEmbeddingBag(1)
        layer.build()
        function = wrap_for_mode(mode, layer)
        keys = tf.constant([[5, 2**63 - 1]])
        self.assertAllEqual(function(keys), [[0]])
        layer.table.assign([2**63 - 1, 5], [[1], [10]])
        self.assertAllEqual(function(keys), [[11]])
        layer.table.remove([2**63 - 1, 99])
        self.assertAllEqual(function(keys), [[10]])

    @pytest.mark.slow
    def test_narrow_rows_ending_at_a_page_boundary_are_accessed_in_bounds(self):
        for _ in self.iterate_simd_targets():
            layers = [DynamicEmbeddingBag(1, embeddings_initializer="ones") for _ in range(9)]
            for layer in layers:
                # 1024 float32 rows of width 1 fill one page.
                make_train_step(layer, tso.optimizers.Adagrad(0))(tf.range(1024))
                self.assertAllEqual(layer.table.items()[1], np.ones((1024, 1)))


class KeyTest(TestCase):
    @parameterized.parameters(1, 2)
    def test_assign_and_remove_accept_keys_of_any_rank(self, shard_count):
        table = DynamicEmbeddingBag(1, shards=shard_count).table
        table.assign(7, [1.0])
        table.assign([[1, 2], [3, 4]], [[[1], [2]], [[3], [4]]])
        table.assign("word", [9.0])
        table.remove(2)
        table.remove([[3], [4]])
        (word_key,) = compute_fingerprints(["word"])
        self.assertEqual(get_rows_by_key(table), {7: [1], 1: [1], word_key: [9]})

    def test_distinct_integers_of_any_dtype_are_distinct_keys(self):
        layer = DynamicEmbeddingBag(1)
        layer(tf.constant(EDGE_CASE_KEYS), training=True)
        layer(tf.constant([2**63 + 5, 2**63 + 6], tf.uint64), training=True)
        layer(tf.constant([7, 200], tf.uint8), training=True)
        layer(tf.constant([-7, 201], tf.int32), training=True)
        uint64_keys_as_int64 = [5 - 2**63, 6 - 2**63]
        expected_keys = [*EDGE_CASE_KEYS, *uint64_keys_as_int64, 200, 201]
        self.assertAllEqual(layer.table.items()[0], expected_keys)

    def test_string_key_is_stored_as_its_fingerprint(self):
        strings = ["", "a", "é" * 100]
        layer = DynamicEmbeddingBag(2, padding_id="<pad>")
        pooled = layer(tf.constant([*strings, "<pad>"]), training=True)
        self.assertAllEqual(layer.table.items()[0], compute_fingerprints(strings))
        self.assertAllEqual(layer(compute_fingerprints(strings)), pooled[:3])


class InitializerTest(TestCase):
    @parameterized.parameters(
        (keras.initializers.RandomUniform(-1, 3), scipy.stats.uniform(-1, 4)),
        (keras.initializers.RandomNormal(1, 2), scipy.stats.norm(1, 2)),
        (keras.initializers.TruncatedNormal(1, 2), scipy.stats.truncnorm(-2, 2, 1, 2)),
    )
    def test_random_row_depends_only_on_seed_and_key(self, initializer, distribution):
        def create_rows(keys, seed):
            layer = DynamicEmbeddingBag(67, embeddings_initializer=initializer, seed=seed)
            return layer(keys, training=True).numpy()

        keys = np.arange(2000) << 32
        rows = create_rows(keys, seed=1)
        self.assertBitwiseEqual(create_rows(keys[::-3], seed=1), rows[::-3])
        self.assertLess(np.mean(create_rows(keys, seed=2) == rows), 1e-3)
        for sample in (rows.ravel(), rows[:, 66]):
            self.assertGreater(scipy.stats.kstest(sample, distribution.cdf).pvalue, 1e-3)

    @parameterized.parameters(("zeros", 0), ("ones", 1), (keras.initializers.Constant(0.1), 0.1))
    def test_constant_initializer_fills_new_rows(self, initializer, value):
        layer = DynamicEmbeddingBag(2, embeddings_initializer=initializer, dtype="float64")
        self.assertAllEqual(layer(tf.constant([3]), training=True), [[value, value]])


class ValidationTest(TestCase):
    @parameterized.parameters(
        ("output_dim", 0),
        ("min_count", 0),
        ("min_count", 1.5),
        ("shards", 0),
        ("seed", "a"),
        ("embeddings_initializer", "glorot_uniform"),
        ("combiner", "min"),
    )
    def test_invalid_constructor_argument_raises_value_error(self, name, value):
        with self.assertRaisesRegex(ValueError, name):
            DynamicEmbeddingBag(**{"output_dim": 2, name: value})

    def test_integer_dtype_raises_value_error(self):
        with self.assertRaisesRegex(ValueError, "dtype.*int32"):
            DynamicEmbeddingBag(2, dtype="int32")

    def test_table_config_without_input_dim_raises_value_error(self):
        with self.assertRaisesRegex(ValueError, "'t'.*input_dim"):
            tso.layers.EmbeddingBagCollection({"t": {"output_dim": 2}}, {"f": {"table": "t"}})

    def test_float_keras_input_raises_type_error(self):
        with self.assertRaisesRegex(TypeError, "dtype='int64'"):
            DynamicEmbeddingBag(2)(keras.Input((3,)))

    def test_integer_padding_id_with_string_keys_raises_type_error(self):
        with self.assertRaisesRegex(TypeError, "padding_id=0"):
            DynamicEmbeddingBag(2, padding_id=0)(tf.constant(["a", ""]))

    def test_invalid_table_method_call_raises_and_leaves_the_table_empty(self):
        table = DynamicEmbeddingBag(2).table
        with self.assertRaisesRegex(ValueError, r"\(1, 2\)"):
            table.assign([1], [[1.0]])
        with self.assertRaisesRegex(ValueError, r"\(1, 1, 2\)"):
            table.assign([[1]], [[1.0, 2.0]])
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "must be whole numbers"):
            table.remove([1.5])
        with self.assertRaisesRegex(ValueError, "unused_for.*keep"):
            table.evict()
        with self.assertRaisesRegex(ValueError, "keep.*-1"):
            table.evict(keep=-1)
        with self.assertRaisesRegex(RuntimeError, "tf.function"):
            tf.function(table.evict)(1)
        self.assertLen(table, 0)
