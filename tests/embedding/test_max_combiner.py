"""The combiner "max", for every layout of ids and every kind of table."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.bags import INPUT_FORMATS, make_bag_tensor, make_quantized_bag
from tests.testing.base import TestCase
from tests.testing.execution_modes import EXECUTION_MODES, KERNEL_MODES, wrap_for_mode
from tests.testing.parameters import (
    ALL_CASES,
    FLOAT_DTYPES,
    ROW_WIDTHS,
    parameterize_sampled_product,
)
from tests.testing.tensors import to_float64
from tf_sparse_ops._src.common.dispatch import FallbackMode, fallback_scope
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops.layers import (
    DynamicEmbeddingBag,
    DynamicTable,
    EmbeddingBag,
    EmbeddingBagCollection,
    Feature,
    Table,
)

ROW_COUNT = 9
# -1 is padding, and 50 is out of range or unknown. Row 7 is in no bag.
BAGS = [[1, 2, 2, 2], [], [8, -1, 0, 50, 3], [-1, 50], [4], [6, 5, 1, 0], []]
MODES = [*EXECUTION_MODES, "serving"]


def wrap_for_mode_or_serving(mode, function):
    if mode == "serving":
        return tf.function(fallback_scope(FallbackMode.SERVING)(function), autograph=False)
    return wrap_for_mode(mode, function)


def compute_max(table, ids):
    return tso.embedding_bag(table, ids, combiner="max", padding_id=-1, out_of_range="skip")


def compute_reference(table, bags, cotangent):
    """Returns the maxima, the gradient, and the sum of the magnitudes of the gradient's terms."""
    table, cotangent = to_float64(table), to_float64(cotangent)
    maxima = np.zeros_like(cotangent)
    gradient, magnitude = np.zeros_like(table), np.zeros_like(table)
    for index, bag in enumerate(bags):
        if ids := [row_index for row_index in bag if 0 <= row_index < len(table)]:
            maxima[index] = table[ids].max(0)
            is_tied = ~(table[ids] < maxima[index])
            terms = is_tied * cotangent[index] / is_tied.sum(0)
            np.add.at(gradient, ids, terms)
            np.add.at(magnitude, ids, np.abs(terms))
    return maxima, gradient, magnitude


def run_with_gradients(mode, lookup, variables, cotangent):
    def compute_outputs():
        with tf.GradientTape() as tape:
            maxima = lookup()
        return maxima, tape.gradient(maxima, variables, tf.constant(cotangent))

    return wrap_for_mode_or_serving(mode, compute_outputs)()


class MaxCombinerTest(TestCase):
    def make_tied_values(self, width=5, dtype="float32"):
        """Returns a negative table with many ties, so that a row of zeros would be the maximum."""
        values = self.rng.integers(-4, 0, (ROW_COUNT, width))
        return values.astype(tf.as_dtype(dtype).as_numpy_dtype)

    def check_lookup(self, mode, values, bags, input_format):
        table = tf.Variable(values)
        ids = make_bag_tensor(input_format, bags, tf.int64, -1)
        cotangent = self.make_random_array((len(bags), values.shape[1]), table.dtype)
        maxima, gradient = run_with_gradients(
            mode, lambda: compute_max(table, ids), table, cotangent
        )
        expected_maxima, expected_gradient, magnitude = compute_reference(values, bags, cotangent)
        self.assertEqual(maxima.dtype, table.dtype)
        self.assertAllEqual(to_float64(maxima), expected_maxima)
        self.assertSumClose(gradient, expected_gradient, magnitude, table.dtype)
        return gradient

    @parameterize_sampled_product(
        mode=EXECUTION_MODES, input_format=INPUT_FORMATS, dtype=FLOAT_DTYPES
    )
    def test_maxima_and_sparse_gradient_match_reference(self, mode, input_format, dtype):
        gradient = self.check_lookup(mode, self.make_tied_values(dtype=dtype), BAGS, input_format)
        self.assertCountEqual(gradient.indices.numpy(), [0, 1, 2, 3, 4, 5, 6, 8])

    @parameterized.parameters("float32", "float64")
    def test_all_widths_match_reference_on_all_simd_targets(self, dtype):
        for _ in self.iterate_simd_targets():
            for width, input_format in zip(ROW_WIDTHS, INPUT_FORMATS * 3, strict=True):
                values = self.make_tied_values(width, dtype)
                values[self.rng.integers(ROW_COUNT, size=width), range(width)] = np.nan
                self.check_lookup("eager", values, BAGS, input_format)

    def test_batch_of_several_tasks_matches_reference(self):
        bags = [self.rng.integers(-1, 500, length) for length in self.rng.integers(0, 30, 300)]
        self.check_lookup("eager", self.make_random_array((500, 33)), bags, "shuffled")

    @parameterize_sampled_product(mode=MODES, input_format=["padded", "ragged"])
    @pytest.mark.slow
    def test_non_finite_rows_match_reference(self, mode, input_format):
        lowest = np.finfo(np.float32).min
        values = np.float32([[np.nan], [-np.inf], [np.inf], [lowest], [-1]])
        bags = [[0, 2, 4], [4, 0], [1, 1], [1, 4, -1], [1, 2], [3, 1, 3], [-1], []]
        if (mode, input_format) == ("serving", "padded"):
            # The gradient of `tf.reduce_max` is undefined for NaN, so compare the maxima only.
            ids = make_bag_tensor(input_format, bags, tf.int64, -1)
            maxima = wrap_for_mode_or_serving(mode, lambda: compute_max(values, ids))()
            self.assertAllEqual(maxima, compute_reference(values, bags, np.ones((8, 1)))[0])
        else:
            self.check_lookup(mode, values, bags, input_format)

    @parameterized.parameters(*MODES)
    def test_batches_without_ids_give_zeros(self, mode):
        table = tf.Variable(self.make_tied_values())
        inputs = [tf.zeros(shape, tf.int32) for shape in [(2, 0), (0, 3)]]
        inputs += [make_bag_tensor(name, [[], []], tf.int32, -1) for name in ("ragged", "sparse")]
        results = wrap_for_mode_or_serving(
            mode, lambda: [tso.embedding_bag(table, ids, combiner="max") for ids in inputs]
        )()
        for ids, maxima in zip(inputs, results, strict=True):
            self.assertAllEqual(maxima, np.zeros((ids.shape[0], 5)))

    @parameterized.parameters("eager", "serving")
    def test_leading_axes_are_kept(self, mode):
        table = tf.constant([[-1.0], [-2.0], [-3.0]])
        dense = tf.constant([[[1, 2], [-1, -1]], [[2, -1], [0, 1]]])
        nested = tf.ragged.constant([[[1, 2], []], [[2]]])
        inputs = [dense, nested, nested.to_sparse(), tf.constant([2, -1]), tf.constant(1)]
        results = wrap_for_mode_or_serving(
            mode, lambda: [compute_max(table, ids) for ids in inputs]
        )()
        self.assertAllEqual(results[0], [[[-2], [0]], [[-3], [-1]]])
        self.assertEqual(results[1].to_list(), [[[-2], [0]], [[-3]]])
        self.assertAllEqual(results[2], [[[-2], [0]], [[-3], [0]]])
        self.assertAllEqual(results[3], [[-3], [0]])
        self.assertAllEqual(results[4], [-2])

    def test_repeated_id_gets_full_gradient_in_half_precision(self):
        table = tf.Variable([[1.0], [0.0]], dtype=tf.bfloat16)
        with tf.GradientTape() as tape:
            maxima = tso.embedding_bag(table, [[0] * 41 + [1]], combiner="max")
        self.assertAllEqual(to_float64(tape.gradient(maxima, table)), [[1], [0]])

    def test_ties_match_keras_max_pooling(self):
        values, ids = self.make_tied_values(), self.rng.integers(0, ROW_COUNT, (6, 4))
        layer = EmbeddingBag(ROW_COUNT, 5, "max", weights=[values])
        embedding = keras.layers.Embedding(ROW_COUNT, 5, weights=[values])
        with tf.GradientTape() as tape:
            outputs = [layer(ids), keras.layers.GlobalMaxPooling1D()(embedding(ids))]
        self.assertBitwiseEqual(*outputs)
        gradients = tape.gradient(outputs, [layer.embeddings, embedding.embeddings])
        self.assertWithinRoundingError(*gradients, "float32")

    def test_mixed_precision_creates_no_ties(self):
        layer = EmbeddingBag(
            2, 1, "max", weights=[np.float32([[1], [1.001]])], dtype="mixed_bfloat16"
        )
        with tf.GradientTape() as tape:
            maxima = layer(tf.constant([[0, 1]]))
        self.assertEqual(maxima.dtype, tf.bfloat16)
        self.assertAllEqual(to_float64(tape.gradient(maxima, layer.embeddings)), [[0], [1]])

    def test_gradient_ignores_update_after_lookup(self):
        table = tf.Variable([[1.0], [2.0]])
        with tf.GradientTape() as tape:
            maxima = compute_max(table, [[0, 1]])
        table.assign([[3.0], [2.0]])
        self.assertAllEqual(to_float64(tape.gradient(maxima, table)), [[0], [1]])

    @parameterize_sampled_product(mode=[*KERNEL_MODES, "stock"], input_format=INPUT_FORMATS[:3])
    @pytest.mark.slow
    def test_second_order_and_forward_mode_match_reference(self, mode, input_format):
        table = tf.constant(self.make_tied_values(dtype="float64"))
        tangent = tf.constant(self.make_random_array(table.shape, "float64"))
        ids = make_bag_tensor(input_format, BAGS, tf.int64, -1)

        def compute_reference_max(table, _):
            rows = [
                tf.gather(table, tf.constant([i for i in bag if 0 <= i < ROW_COUNT], tf.int32))
                for bag in BAGS
            ]
            zeros = tf.zeros(5, tf.float64)
            return tf.stack([tf.reduce_max(x, 0) if x.shape[0] else zeros for x in rows])

        def compute_derivatives(lookup):
            with tf.GradientTape() as outer_tape:
                outer_tape.watch(table)
                with tf.GradientTape() as tape:
                    tape.watch(table)
                    loss = tf.sin(lookup(tf.identity(table), ids))
                product = tf.convert_to_tensor(tape.gradient(loss, table)) * tangent
            return outer_tape.gradient(product, table)

        def compute_jvp(lookup):
            with tf.autodiff.ForwardAccumulator(table, tangent) as accumulator:
                maxima = lookup(table, ids)
            return accumulator.jvp(maxima)

        actual = wrap_for_mode(mode, lambda: compute_derivatives(compute_max))()
        self.assertWithinRoundingError(
            actual, compute_derivatives(compute_reference_max), "float64"
        )
        if mode in KERNEL_MODES:
            actual = wrap_for_mode(mode, lambda: compute_jvp(compute_max))()
            self.assertWithinRoundingError(actual, compute_jvp(compute_reference_max), "float64")

    @parameterize_sampled_product(mode=MODES, bits=[4, 8], input_format=INPUT_FORMATS)
    def test_quantized_table_matches_reference(self, mode, bits, input_format):
        options = {"combiner": "max", "padding_id": -1, "out_of_range": "skip"}
        layer, values = make_quantized_bag(self.make_random_array((9, 7)) - 3, bits, **options)
        ids = make_bag_tensor(input_format, BAGS, tf.int32, -1)
        expected, _, _ = compute_reference(values, BAGS, np.ones((len(BAGS), 7)))
        actual = wrap_for_mode_or_serving(mode, lambda: layer(ids))()
        self.assertWithinRoundingError(actual, expected, "float32")

    @parameterize_sampled_product(
        mode=EXECUTION_MODES if ALL_CASES else KERNEL_MODES, input_format=INPUT_FORMATS
    )
    def test_partitioned_table_matches_reference(self, mode, input_format):
        values = self.make_tied_values()
        shards = [tf.Variable(part) for part in np.split(values, [2, 7, 8])]
        table = tf.__internal__.distribute.ShardedVariable(shards)
        ids = make_bag_tensor(input_format, BAGS, tf.int64, -1)
        cotangent = self.make_random_array((len(BAGS), 5))
        maxima, gradients = run_with_gradients(
            mode, lambda: compute_max(table, ids), shards, cotangent
        )
        expected_maxima, expected_gradient, magnitude = compute_reference(values, BAGS, cotangent)
        self.assertAllEqual(maxima, expected_maxima)
        gradient = np.concatenate(list(map(to_float64, gradients)))
        self.assertSumClose(gradient, expected_gradient, magnitude, "float32")

    def make_dynamic_layer(self, values, shards):
        layer = DynamicEmbeddingBag(5, "max", padding_id=-1, min_count=1000, shards=shards)
        layer.table.assign(np.arange(ROW_COUNT)[::-1], values[::-1])
        return layer

    @parameterize_sampled_product(mode=KERNEL_MODES, input_format=INPUT_FORMATS, shards=[1, 3])
    def test_dynamic_table_update_matches_reference(self, mode, input_format, shards):
        values = self.make_tied_values()
        layer = self.make_dynamic_layer(values, shards)
        keys = make_bag_tensor(input_format, BAGS, tf.int64, -1)
        cotangent = self.make_random_array((len(BAGS), 5))
        maxima, gradients = run_with_gradients(
            mode, lambda: layer(keys, training=True), layer.trainable_weights, cotangent
        )
        tso.optimizers.SGD(1.0).apply(gradients, layer.trainable_weights)
        expected_maxima, gradient, magnitude = compute_reference(values, BAGS, cotangent)
        self.assertAllEqual(maxima, expected_maxima)
        updated_values = layer(tf.range(ROW_COUNT))
        self.assertSumClose(updated_values, values - gradient, magnitude - values, "float32")

    @parameterize_sampled_product(
        mode=MODES, input_format=INPUT_FORMATS, shards=[1, 3], is_quantized=[False, True]
    )
    @pytest.mark.slow
    def test_dynamic_inference_matches_reference(self, mode, input_format, shards, is_quantized):
        layer = self.make_dynamic_layer(self.make_tied_values(), shards)
        if is_quantized:
            layer.quantize("int8")
        keys = make_bag_tensor(input_format, BAGS, tf.int64, -1)
        rows = np.zeros((ROW_COUNT, 5))
        rows[:] = layer(tf.range(ROW_COUNT))
        expected, _, _ = compute_reference(rows, BAGS, np.ones((len(BAGS), 5)))
        actual = wrap_for_mode_or_serving(mode, lambda: layer(keys, training=False))()
        self.assertWithinRoundingError(actual, expected, "float32")

    @pytest.mark.slow
    def test_weighted_mean_of_shards_under_xla_matches_kernels(self):
        values = self.make_random_array((ROW_COUNT, 5))
        table = tf.__internal__.distribute.ShardedVariable(
            list(map(tf.Variable, np.split(values, 3)))
        )
        layer = DynamicEmbeddingBag(5, "mean", padding_id=-1, shards=2)
        layer.table.assign(np.arange(ROW_COUNT), values)
        ids = make_bag_tensor("shuffled", BAGS, tf.int64, -1)
        weights = ids.with_values(self.rng.uniform(1, 2, len(ids.values)).astype(np.float32))
        expected = tso.embedding_bag(values, ids, weights, "mean", -1, "skip")

        def pool_shards():
            return layer(ids, weights), tso.embedding_bag(table, ids, weights, "mean", -1, "skip")

        for actual in wrap_for_mode("xla", pool_shards)():
            self.assertWithinRoundingError(actual, expected, "float32")

    def test_string_keys_are_counted_once(self):
        initializer = keras.initializers.Constant(-1)
        layer = DynamicEmbeddingBag(1, "max", "", min_count=2, embeddings_initializer=initializer)
        maxima = layer(tf.ragged.constant([["a", "b", ""], ["c", ""], ["a"]]), training=True)
        self.assertAllEqual(maxima, [[-1], [0], [-1]])
        self.assertLen(layer.table, 1)

    @parameterized.parameters(*KERNEL_MODES)
    def test_invalid_partition_admits_no_key(self, mode):
        layer = DynamicEmbeddingBag(2, "max")
        layer.build()
        keys = tf.RaggedTensor.from_row_splits([1, 2, 3], [0, 3, 2, 3], validate=False)
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, r"row_splits\[2\] = 2"):
            wrap_for_mode(mode, lambda: layer(keys, training=True))()
        self.assertEmpty(layer.table)

    @parameterize_sampled_product(mode=KERNEL_MODES, shards=[None, 1, 2])
    def test_collection_mixes_max_with_other_combiners(self, mode, shards):
        values = self.make_tied_values()
        features = {
            "mean": Feature("other", "mean", -1, "skip"),
            "fixed": Feature("fixed", "max", -1, "skip"),
            "other": Feature("other", "max", -1, "skip"),
        }
        other = DynamicTable(5, min_count=1000, shards=shards) if shards else Table(ROW_COUNT, 5)
        tables = {"fixed": Table(ROW_COUNT, 5), "other": other}
        layer = EmbeddingBagCollection(tables, features, concatenate=True)
        layer.build()
        layer.tables["fixed"].assign(2 * values)
        layer.tables["other"].assign(*([np.arange(ROW_COUNT)] if shards else []), values)
        ids = make_bag_tensor("ragged", BAGS, tf.int64, -1)
        inputs = dict.fromkeys(features, ids)
        actual = wrap_for_mode(mode, lambda: layer(inputs, training=True))()
        means = tso.embedding_bag(values, ids, None, "mean", -1, "skip")
        maxima = compute_max(values, ids)
        expected = tf.concat([means, 2 * maxima, maxima], 1)
        self.assertWithinRoundingError(actual, expected, "float32")

    @parameterized.parameters(*KERNEL_MODES)
    def test_unused_feature_adds_no_rows_to_gradient(self, mode):
        features = {"used": Feature("items", "max"), "unused": Feature("items", "max")}
        layer = EmbeddingBagCollection({"items": Table(ROW_COUNT, 1)}, features)
        layer.build()
        ids = {"used": tf.constant([[1, 2]]), "unused": tf.constant([[3, 4]])}
        _, gradient = run_with_gradients(
            mode, lambda: layer(ids)["used"], layer.tables["items"], [[1.0]]
        )
        self.assertAllEqual(gradient.indices, [1, 2])

    def test_weights_raise_value_error(self):
        with self.assertRaisesRegex(ValueError, "weights must be None with combiner='max'"):
            tso.embedding_bag([[1.0]], [[0]], [[2.0]], combiner="max")

    def test_out_of_range_id_raises_error_that_names_feature(self):
        with self.assertRaisesRegex(
            tf.errors.InvalidArgumentError, r"feature 'tags': ids\[1\] = 5 is not in \[0, 1\)"
        ):
            tso.embedding_bag([[1.0]], [[0, 5]], combiner="max", name="tags")

    def test_shape_function_infers_bag_count_and_rejects_long_partition(self):
        @tf.function(autograph=False)
        def run_op(rows, mask, partition):
            return kernels.sparse_ops_bag_max(rows, mask, partition, "x")

        rows, mask = tf.TensorSpec([None, 3]), tf.TensorSpec([None], tf.bool)
        row_splits = tf.TensorSpec([5], tf.int32)
        self.assertEqual(
            run_op.get_concrete_function(rows, mask, [row_splits]).output_shapes, [4, 3]
        )
        with self.assertRaisesRegex(ValueError, "partition must have at most 2 tensors, got 3"):
            run_op.get_concrete_function(rows, mask, [row_splits] * 3)
