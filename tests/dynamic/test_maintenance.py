"""Dynamic tables: eviction, change tracking and assignment."""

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
    make_sequential_model,
    make_train_step,
)
from tests.testing.execution_modes import KERNEL_MODES
from tests.testing.parameters import ALL_CASES, parameterize_sampled_product


def make_trained_layer(batches, shards=1, **optimizer_options):
    """Returns the layer, its optimizer and its training step, after one step for each batch."""
    layer = DynamicEmbeddingBag(2, seed=1, shards=shards)
    optimizer = tso.optimizers.Adagrad(0.5, **optimizer_options)
    train_step = make_train_step(layer, optimizer)
    for batch in batches:
        train_step(tf.constant(batch))
    return layer, optimizer, train_step


def make_compiled_model(**layer_options):
    layer = DynamicEmbeddingBag(1, **layer_options)
    model = make_sequential_model(layer)
    model.compile(tso.optimizers.SGD(), "mse")
    return model, layer.table


def fit_with_eviction(model, keys, batch_size, **evict_options):
    callbacks = [tso.callbacks.Evict(**evict_options)]
    model.fit(keys, np.ones(len(keys)), batch_size, shuffle=False, callbacks=callbacks, verbose=0)


class MaintenanceTest(TestCase):
    @parameterized.parameters(1, 3)
    def test_evict_removes_keys_by_age_and_by_count(self, shards):
        layer, _, _ = make_trained_layer([[1, 2], [5, 3, 4], [6], [1]], shards)
        table = layer.table
        original_rows = get_rows_by_key(table)
        self.assertEmpty(table.evict(unused_for=4))
        self.assertAllEqual(table.evict(unused_for=3), [2])
        self.assertCountEqual(table.evict(keep=3).numpy(), [3, 4])
        self.assertEqual(get_rows_by_key(table), {key: original_rows[key] for key in (1, 5, 6)})
        self.assertLen(table.evict(keep=0), 3)

    def test_eviction_resets_only_slots_of_evicted_keys(self):
        layer, optimizer, train_step = make_trained_layer([[1, 2], [2]])
        layer.table.evict(keep=1)
        self.assertEqual(optimizer.variables[2].numpy().shape, (1, 2))
        train_step(tf.constant([1, 2]))
        reference_layer, _, _ = make_trained_layer([[2], [2], [1, 2]])
        self.assertEqual(get_rows_by_key(layer.table), get_rows_by_key(reference_layer.table))

    @parameterized.parameters(
        ({}, 1),
        ({"gradient_accumulation_steps": 3}, 1),
        ({"weight_decay": 0.1}, 2),
        ({"use_ema": True, "ema_overwrite_frequency": 2}, 1),
    )
    @pytest.mark.slow
    def test_items_since_keeps_replica_synchronized(self, optimizer_options, shards):
        layer, _, train_step = make_trained_layer([], shards, **optimizer_options)
        replica = DynamicEmbeddingBag(2).table
        synchronized_step = 0
        changed_key_counts = []
        for key in range(8):
            train_step(tf.constant([key, key + 1]))
            keys, rows = layer.table.items(since=synchronized_step)
            synchronized_step = layer.table.step
            replica.assign(keys, rows)
            replica.remove(layer.table.evict(keep=6))
            self.assertEqual(get_rows_by_key(replica), get_rows_by_key(layer.table))
            changed_key_counts.append(len(keys))
        if not optimizer_options:
            self.assertEqual(changed_key_counts, [2] * 8)

    @parameterize_sampled_product(mode=KERNEL_MODES, shards=[1, 3])
    @pytest.mark.slow
    def test_update_with_training_false_marks_rows_as_changed(self, mode, shards):
        layer = DynamicEmbeddingBag(2, shards=shards)
        layer.table.assign(range(100), np.ones((100, 2)))
        train_step = make_train_step(layer, tso.optimizers.SGD(), mode, training=False)
        for _ in range(5):
            train_step(tf.range(101))
        self.assertEmpty(layer.table.evict(unused_for=3))
        train_step(tf.constant([4, 9]))
        self.assertCountEqual(get_rows_by_key(layer.table, since=5), [4, 9])

    def test_items_since_ignores_lookups_without_update(self):
        layer, optimizer, _ = make_trained_layer([[1, 2, 3]])
        train_step = make_train_step(layer, optimizer, training=False)
        for _ in range(2):
            layer(tf.constant([3]), training=True)
        train_step(tf.constant([1, 2]))
        self.assertCountEqual(get_rows_by_key(layer.table, since=1), [1, 2])

    def test_items_since_rolled_back_step_raises_or_returns_all_rows(self):
        layer, _, train_step = make_trained_layer([[1], [2]])
        weights = layer.get_weights()
        for key in (3, 4, 1, 2):
            train_step(tf.constant([key]))
        layer.set_weights(weights)
        with self.assertRaisesRegex(ValueError, "since = 6 must not exceed step = 2"):
            layer.table.items(since=6)
        self.assertEmpty(get_rows_by_key(layer.table, since=2))
        for key in range(10, 16):
            train_step(tf.constant([key]))
        self.assertLen(get_rows_by_key(layer.table, since=6), 8)
        self.assertCountEqual(get_rows_by_key(layer.table, since=7), [15])

    def test_items_since_includes_rows_from_variable_assign(self):
        layer, _, _ = make_trained_layer([[1], [2]])
        layer.weights[0].assign(np.ones((2, 2)))
        self.assertEqual(get_rows_by_key(layer.table, since=2), {1: [1, 1], 2: [1, 1]})

    def test_training_and_removal_do_not_modify_previously_read_tensors(self):
        layer, optimizer, train_step = make_trained_layer([[1, 2]])
        variables = layer.weights + optimizer.variables
        for modify_table, keys in ((train_step, [2, 3]), (layer.table.remove, [1])):
            tensors = [variable.value.read_value() for variable in variables]
            expected = [np.array(tensor) for tensor in tensors]
            modify_table(tf.constant(keys))
            self.assertBitwiseEqual(tensors, expected)


class EvictCallbackTest(TestCase):
    @pytest.mark.slow
    def test_evicts_nested_tables_and_skips_frozen_tables(self):
        tables = {"trainable": DynamicTable(1), "frozen": DynamicTable(1, trainable=False)}
        features = {name: tso.layers.Feature(name) for name in tables}
        layer = tso.layers.EmbeddingBagCollection(tables, features, concatenate=True)
        keys = keras.Input((), dtype="int64")
        inner_model = keras.Model(keys, layer(dict.fromkeys(tables, keys)))
        model = make_sequential_model(inner_model, keras.layers.Dense(1))
        layer.tables["frozen"].assign(range(50), np.ones((50, 1)))
        model.compile(tso.optimizers.SGD(), "mse", steps_per_execution=2)
        fit_with_eviction(model, np.arange(16), 2, unused_for=1, every=3)
        self.assertCountEqual(get_rows_by_key(layer.tables["trainable"]), range(10, 16))
        self.assertLen(layer.tables["frozen"], 50)

    @pytest.mark.slow
    def test_candidate_counts_persist_within_age_limit(self):
        model, table = make_compiled_model(min_count=2)
        fit_with_eviction(model, np.tile(np.arange(8), 10), 4, unused_for=10**9, every=2)
        self.assertLen(table, 8)

    def test_candidate_counts_expire_at_age_limit(self):
        model, table = make_compiled_model(min_count=2)
        fit_with_eviction(model, np.array([1, 2, 3, 4, 3, 1]), 1, unused_for=3, every=1)
        self.assertCountEqual(get_rows_by_key(table), [3])

    @pytest.mark.slow
    def test_keep_limits_number_of_candidates(self):
        model, table = make_compiled_model(min_count=2)
        fit_with_eviction(model, np.arange(8000), 1000, keep=10, every=1)
        self.assertEqual(table.shards[0].candidates.shape[0], 1024)

    @pytest.mark.slow
    def test_on_evict_keeps_replica_synchronized(self):
        model, table = make_compiled_model()
        replica = DynamicEmbeddingBag(1).table
        synchronized_step = 0

        def remove_from_replica(_, evicted_keys):
            replica.remove(evicted_keys)

        for first_key in (0, 10, 20):
            keys = first_key + np.arange(40) % 25
            fit_with_eviction(model, keys, 4, keep=9, every=2, on_evict=remove_from_replica)
            replica.assign(*table.items(since=synchronized_step))
            synchronized_step = table.step
            self.assertEqual(get_rows_by_key(replica), get_rows_by_key(table))

    @parameterized.parameters({"keep": 10}, {"unused_for": 1})
    @pytest.mark.slow
    @pytest.mark.filterwarnings("ignore:Gradients do not exist for variables")
    def test_evicts_table_with_unused_output(self, **limit):
        tables = {name: DynamicTable(1) for name in ("used", "unused")}
        features = {name: {"table": name} for name in tables}
        layer = tso.layers.EmbeddingBagCollection(tables, features)
        keys = keras.Input((), dtype="int64")
        model = keras.Model(keys, layer(dict.fromkeys(tables, keys))["used"])
        model.compile(tso.optimizers.SGD(), "mse")
        fit_with_eviction(model, np.arange(1024 if ALL_CASES else 128), 8, every=2, **limit)
        self.assertBetween(len(layer.tables["unused"]), 8, 10)

    @pytest.mark.slow
    def test_eviction_interval_counts_updates_instead_of_batches(self):
        class DoubleUpdateModel(keras.Sequential):
            def train_step(self, data):
                super().train_step(data)
                return super().train_step(data)

        model = DoubleUpdateModel([keras.Input((), dtype="int64"), DynamicEmbeddingBag(1)])
        model.compile(tso.optimizers.SGD(), "mse")
        eviction_steps = []

        def record_step(table, _):
            eviction_steps.append(table.step)

        fit_with_eviction(model, np.arange(6), 1, keep=1, every=4, on_evict=record_step)
        self.assertEqual(eviction_steps, [4, 8, 12])
