"""Which calls admit keys to a dynamic table."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.dynamic_tables import (
    DynamicEmbeddingBag,
    DynamicTable,
    get_rows_by_key,
    make_train_step,
)
from tests.testing.execution_modes import KERNEL_MODES, wrap_for_mode
from tests.testing.parameters import parameterize_sampled_product

KEYS = np.array([1, 2, 3])


def make_layer(**options):
    """Returns a layer in which key 1 has the row `[5]`, and a new key gets the row `[1]`."""
    layer = DynamicEmbeddingBag(1, embeddings_initializer="ones", **options)
    layer.table.assign([1], [[5.0]])
    return layer


class MinCountTest(TestCase):
    def test_key_counts_accumulate_across_features_and_batches(self):
        features = {"a": tso.layers.Feature("t", padding_id=9), "b": tso.layers.Feature("t")}
        layer = tso.layers.EmbeddingBagCollection({"t": DynamicTable(1, 3, "ones")}, features)

        def count_keys_with_rows(keys_a, keys_b, training=True):
            inputs = {"a": tf.constant([keys_a]), "b": tf.constant([keys_b])}
            pooled = layer(inputs, training=training)
            return [int(pooled[name][0, 0]) for name in "ab"]

        self.assertEqual(count_keys_with_rows([1, 1, 2, 9, 9, 9], [1, 2]), [2, 1])
        self.assertEqual(count_keys_with_rows([2, 3, 3, 3], [2], training=False), [0, 0])
        self.assertEqual(count_keys_with_rows([3, 4], [2]), [0, 1])
        layer.tables["t"].evict(keep=10)
        self.assertEqual(count_keys_with_rows([3, 3], [1]), [2, 1])
        self.assertCountEqual(get_rows_by_key(layer.tables["t"]), [1, 2, 3])

    def test_call_with_an_out_of_range_id_admits_no_keys(self):
        tables = {"dynamic": DynamicTable(1), "fixed": tso.layers.Table(5, 1)}
        features = {name: {"table": name} for name in tables}
        layer = tso.layers.EmbeddingBagCollection(tables, features)
        with self.assertRaisesRegex(
            tf.errors.InvalidArgumentError, "feature 'fixed'.* 9 is not in"
        ):
            layer(dict.fromkeys(features, tf.constant([1, 9])), training=True)
        self.assertLen(layer.tables["dynamic"], 0)

    @parameterized.product(mode=KERNEL_MODES, training=[None, True])
    def test_recompute_grad_counts_keys_once(self, mode, training):
        layer = make_layer(min_count=2)
        optimizer = tso.optimizers.SGD(1.0)
        optimizer.build(layer.trainable_weights)
        keys = tf.constant([7, 7, 8])

        def compute_scaled_rows(scale):
            return scale * layer(keys, training=training)

        def train_step():
            with tf.GradientTape() as tape:
                pooled = tf.recompute_grad(compute_scaled_rows)(tf.ones(1))
            optimizer.apply(tape.gradient(pooled, layer.trainable_weights))

        wrap_for_mode(mode, train_step)()
        self.assertEqual(get_rows_by_key(layer.table), {1: [5], 7: [-1]})

    @parameterized.parameters("layer", "model")
    @pytest.mark.slow
    def test_remat_scope_counts_keys_once(self, rematerialized):
        with keras.RematScope("full"):
            layer = make_layer(min_count=2)
        with keras.RematScope("full" if rematerialized == "model" else None):
            model = keras.Sequential([keras.Input((), dtype="int64"), layer])
        # Keras can rematerialize an entire model only in eager mode.
        model.compile(tso.optimizers.SGD(0.1), "mse", run_eagerly=rematerialized == "model")
        model.fit(np.array([7, 7, 8]), np.zeros(3), verbose=0)
        rows_by_key = get_rows_by_key(layer.table)
        self.assertCountEqual(rows_by_key, [1, 7])
        self.assertLess(rows_by_key[7][0], 1)


class TrainingArgumentTest(TestCase):
    """Unless a test says otherwise, it calls the layer with `training=None`."""

    @parameterized.product(mode=KERNEL_MODES, shard_count=[1, 2], is_watched=[False, True])
    def test_keys_are_admitted_only_under_a_tape_that_watches_the_table(
        self, mode, shard_count, is_watched
    ):
        layer = make_layer(shards=shard_count)

        def call_inside_and_outside_tape(keys):
            with tf.GradientTape(watch_accessed_variables=is_watched) as tape:
                pooled = layer(keys)
            return pooled, tape.gradient(pooled, layer.trainable_weights), layer(keys + 10)

        function = wrap_for_mode(mode, call_inside_and_outside_tape)
        pooled_inside, _, pooled_outside = function(tf.constant(KEYS))
        self.assertAllEqual(pooled_inside[:, 0], [5, 1, 1] if is_watched else [5, 0, 0])
        self.assertAllEqual(pooled_outside[:, 0], [0, 0, 0])
        self.assertLen(layer.table, 3 if is_watched else 1)

    @parameterized.product(
        function_kind=["function", "single-threaded", "loaded export"], is_watched=[False, True]
    )
    @pytest.mark.slow
    def test_function_under_an_outer_tape_admits_no_keys(self, function_kind, is_watched):
        layer = make_layer()
        model = keras.Sequential([keras.Input((), dtype="int64"), layer])
        call_model = tf.function(lambda keys: model(keys))
        rows = layer.weights[0]
        if function_kind == "loaded export":
            path = self.make_temp_path("model")
            model.export(path, verbose=False)
            loaded = tf.saved_model.load(path)
            call_model, rows = loaded.serve, loaded.variables[0]
        elif function_kind == "single-threaded":
            self.enter_context(tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"))
        call_and_scale = tf.function(lambda keys, scale: scale * call_model(keys))
        scale = tf.constant(1.0)
        with tf.GradientTape(watch_accessed_variables=is_watched) as tape:
            tape.watch(scale)
            pooled = call_and_scale(tf.constant(KEYS), scale)
        self.assertEqual(tape.gradient(pooled, scale), 5)
        # This call has no tape, and reuses the graph that was traced under one.
        self.assertAllEqual(call_and_scale(tf.constant(KEYS), scale)[:, 0], [5, 0, 0])
        self.assertAllEqual(rows.numpy(), [[5]])

    @parameterize_sampled_product(
        mode=KERNEL_MODES, shard_count=[1, 2], has_second_lookup=[False, True]
    )
    @pytest.mark.slow
    def test_applying_the_gradient_from_an_outer_tape_requires_training_true(
        self, mode, shard_count, has_second_lookup
    ):
        layer = make_layer(shards=shard_count)
        optimizer = tso.optimizers.SGD(1.0)
        optimizer.build(layer.trainable_weights)
        call_layer = tf.function(lambda keys, training: layer(keys, training=training))

        def train_step(training):
            with tf.GradientTape() as tape:
                pooled = call_layer(tf.constant(KEYS), training)
                if has_second_lookup:
                    pooled += layer(tf.constant([1]), training=False)
            optimizer.apply(tape.gradient(pooled, layer.trainable_weights))

        function = wrap_for_mode(mode, train_step)
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "training=None"):
            function(training=None)
        self.assertEqual(get_rows_by_key(layer.table), {1: [5]})
        self.assertEqual(layer.table.step, 0)
        function(training=True)
        # The second lookup is broadcast over three rows, and so adds 3 to the gradient of key 1.
        expected_rows = {1: [1 if has_second_lookup else 4], 2: [0], 3: [0]}
        self.assertEqual(get_rows_by_key(layer.table), expected_rows)

    @pytest.mark.slow
    def test_fit_admits_keys_when_call_has_no_training_parameter(self):
        class SubclassedModel(keras.Model):
            def __init__(self):
                super().__init__()
                self.layer = make_layer()

            def call(self, keys):
                return self.layer(keys)

        model = SubclassedModel()
        model.compile(tso.optimizers.SGD(), "mse")
        model.fit(KEYS, np.ones(3), validation_data=(KEYS + 10, np.ones(3)), verbose=0)
        model.predict(KEYS + 20, verbose=0)
        self.assertCountEqual(get_rows_by_key(model.layer.table), KEYS)

    def test_cond_under_a_tape_admits_the_keys_of_the_taken_branch(self):
        layer = make_layer()

        @tf.function
        def differentiate_cond(keys, condition):
            with tf.GradientTape() as tape:
                pooled = tf.cond(condition, lambda: layer(keys), lambda: layer(keys + 1))
            return tape.gradient(pooled, layer.trainable_weights), layer(keys + 2)

        differentiate_cond(tf.constant([10]), tf.constant(True))
        differentiate_cond(tf.constant([20]), tf.constant(False))
        self.assertCountEqual(get_rows_by_key(layer.table), [1, 10, 21])

    @parameterized.parameters(1, 2)
    def test_updating_an_empty_table_with_training_false_raises(self, shard_count):
        keys = tf.constant([1])
        layer = DynamicEmbeddingBag(1, trainable=False, shards=shard_count)
        layer(keys, training=True)
        self.assertLen(layer.table, 0)
        layer.trainable = True
        train_step = make_train_step(layer, tso.optimizers.SGD(), training=False)
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "training=True"):
            train_step(keys)
        layer(keys, training=True)
        train_step(keys)
        self.assertLen(layer.table, 1)
        self.assertEqual(layer.table.step, 1)
