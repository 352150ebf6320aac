"""Dynamic tables: files with a different shard count, and checkpoint options."""

import copy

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
)
from tests.testing.parameters import ALL_CASES, parameterize_sampled_product

KEYS = np.arange(100) * 7919
SHARD_COUNT_PAIRS = [(4, 2), (3, 2), (2, 3), (1, 2), (2, 1)]  # In the file, and in the model.


def make_model(shards, model_type="layer"):
    """Returns a model and its tables. `model_type` is "layer", "collection" or "mixed" for both."""
    keys = keras.Input((), dtype="int64")
    tables, pooled = [], []
    if model_type != "collection":
        layer = DynamicEmbeddingBag(2, min_count=2, seed=1, shards=shards)
        pooled.append(layer(keys))
        tables.append(layer.table)
    if model_type != "layer":
        specs = {
            "a": DynamicTable(2, min_count=2, seed=2, shards=shards),
            "b": DynamicTable(2, seed=3),
        }
        features = {name: {"table": name} for name in specs}
        collection = tso.layers.EmbeddingBagCollection(specs, features, concatenate=True)
        pooled.append(collection(dict.fromkeys(specs, keys)))
        tables += collection.tables.values()
    outputs = keras.ops.sum(keras.ops.concatenate(pooled, 1), 1, keepdims=True)
    if model_type != "layer":  # In a "layer" model, the table is the optimizer's only variable.
        outputs = keras.layers.Dense(1, kernel_initializer="ones")(outputs)
    model = keras.Model(keys, outputs)
    optimizer = tso.optimizers.LazyAdam(
        0.1, amsgrad=True, per_row_steps=True, gradient_accumulation_steps=2, use_ema=True
    )
    optimizer.regularize(tables, keras.regularizers.L2(0.01))
    model.compile(optimizer, "mse", run_eagerly=not ALL_CASES)
    optimizer.build(model.trainable_weights)
    return model, tables


def train_on_batches(model, batches):
    for keys in batches:
        model.train_on_batch(keys, np.sin(keys))


def make_sharding_policy():
    return tf.train.experimental.MaxShardSizePolicy(2000)


class ShardCountTest(TestCase):
    @parameterize_sampled_product(
        shard_counts=SHARD_COUNT_PAIRS,
        model_type=["layer", "collection", "mixed"],
        suffix=[".weights.h5", ".keras"],
    )
    @pytest.mark.slow
    def test_training_resumes_after_resharding_keras_file(self, shard_counts, model_type, suffix):
        source, source_tables = make_model(shard_counts[0], model_type)
        target, target_tables = make_model(shard_counts[1], model_type)
        # The third batch only accumulates its gradient, and its keys remain candidates.
        train_on_batches(source, [KEYS, KEYS, KEYS + 1])
        train_on_batches(target, [KEYS + 2] * 2)
        path = self.make_temp_path("model" + suffix)
        save_model = source.save if suffix == ".keras" else source.save_weights
        save_model(path)
        target.load_weights(path)
        self.assertLen(target_tables[0], 100)
        for model in (source, target):
            train_on_batches(model, [KEYS + 1, KEYS, KEYS])
            model.optimizer.finalize_variable_values(model.trainable_weights)
        for source_table, target_table in zip(source_tables, target_tables, strict=True):
            self.assertEqual((len(target_table), target_table.step), (200, 3))
            expected, actual = get_rows_by_key(source_table), get_rows_by_key(target_table)
            self.assertEqual(actual.keys(), expected.keys())
            self.assertAllClose([actual[key] for key in expected], list(expected.values()))

    @parameterized.product(
        shard_counts=SHARD_COUNT_PAIRS, root_type=["layer", "table", "unbuilt", "model"]
    )
    @pytest.mark.slow
    def test_checkpoint_with_different_shard_count_raises(self, shard_counts, root_type):
        def make_checkpoint(layer):
            if root_type == "model":
                return tf.train.Checkpoint(root=make_sequential_model(layer))
            return tf.train.Checkpoint(root=layer.table if root_type == "table" else layer)

        source, target = (DynamicEmbeddingBag(1, shards=shards) for shards in shard_counts)
        source.table.assign(KEYS, np.ones((100, 1)))
        if root_type != "unbuilt":
            target.table.assign(KEYS + 1, np.ones((100, 1)))
        path = make_checkpoint(source).write(self.make_temp_path("checkpoint"))
        checkpoint = make_checkpoint(target)
        with self.assertRaisesRegex(ValueError, f"shards={shard_counts[1]}.*load_weights"):
            checkpoint.read(path).expect_partial()
            target.build()  # An unbuilt layer defers the restore until here.
        if root_type != "unbuilt":
            self.assertCountEqual(get_rows_by_key(target.table), KEYS + 1)


class CheckpointTest(TestCase):
    @parameterized.parameters(1, 3)
    def test_table_can_be_checkpointed_without_its_layer(self, shards):
        source = DynamicEmbeddingBag(1, shards=shards).table
        target = DynamicEmbeddingBag(1, shards=shards).table
        source.assign(KEYS, KEYS[:, None])
        path = tf.train.Checkpoint(table=source).write(self.make_temp_path("checkpoint"))
        tf.train.Checkpoint(table=target).read(path).assert_consumed()
        self.assertEqual(get_rows_by_key(target), get_rows_by_key(source))

    @parameterized.parameters(0, 1, 100)
    @pytest.mark.slow
    def test_max_shard_size_policy_keeps_empty_variables_in_checkpoint(self, key_count):
        source, source_tables = make_model(2, "mixed")
        target, target_tables = make_model(2, "mixed")
        if key_count > 0:
            train_on_batches(source, [KEYS[:key_count]] * 2)
        options = tf.train.CheckpointOptions(experimental_sharding_callback=make_sharding_policy())
        path = tf.train.Checkpoint(source).write(self.make_temp_path("checkpoint"), options)
        train_on_batches(target, [KEYS + 1] * 2)
        tf.train.Checkpoint(target).read(path).assert_consumed()
        for source_table, target_table in zip(source_tables, target_tables, strict=True):
            self.assertEqual(get_rows_by_key(target_table), get_rows_by_key(source_table))

    # With one key, one shard is empty and the other is not.
    @parameterized.parameters([0, 1, 100] if ALL_CASES else [1])
    @pytest.mark.slow
    def test_max_shard_size_policy_keeps_empty_variables_in_saved_model(self, key_count):
        model, _ = make_model(2, "mixed" if ALL_CASES else "layer")
        if key_count > 0:
            train_on_batches(model, [KEYS[:key_count]] * 2)
        options = tf.saved_model.SaveOptions(experimental_sharding_callback=make_sharding_policy())
        path = self.make_temp_path("model")
        tf.saved_model.save(model, path, options=options)
        loaded = tf.saved_model.load(path)
        outputs = loaded.signatures["serving_default"](tf.constant(KEYS))
        self.assertAllClose(outputs["output_0"], model(KEYS))

    def test_max_shard_size_policy_keeps_empty_adafactor_slots(self):
        optimizer = tso.optimizers.Adafactor()
        variable = tf.Variable([1.0])
        optimizer.build([variable])
        options = tf.train.CheckpointOptions(experimental_sharding_callback=make_sharding_policy())
        checkpoint = tf.train.Checkpoint(optimizer=optimizer)
        path = checkpoint.write(self.make_temp_path("checkpoint"), options)
        checkpoint.read(path).assert_consumed()
        self.assertEqual([slot.numpy().size for slot in optimizer.variables[2:]], [0, 0, 1])

    @pytest.mark.slow
    def test_checkpoint_can_be_written_inside_tf_function(self):
        source, (source_table,) = make_model(2)
        target, (target_table,) = make_model(2)
        checkpoint = tf.train.Checkpoint(source)
        path = self.make_temp_path("checkpoint")
        write_checkpoint = tf.function(lambda: checkpoint.write(path))
        for keys in (KEYS, KEYS + 1):
            train_on_batches(source, [keys] * 2)
            write_checkpoint()
            tf.train.Checkpoint(target).read(path).assert_consumed()
            self.assertEqual(get_rows_by_key(target_table), get_rows_by_key(source_table))


class FrozenTableTest(TestCase):
    @parameterize_sampled_product(model_type=["layer", "collection"], method=[".keras", "deepcopy"])
    @pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")
    def test_frozen_table_stays_frozen_in_copied_model(self, model_type, method):
        model, tables = make_model(1, model_type)
        tables[0].trainable = False
        model.compile(tso.optimizers.SGD(), "mse")
        if method == ".keras":
            path = self.make_temp_path("model.keras")
            model.save(path)
            copied_model = keras.saving.load_model(path)
        else:
            copied_model = copy.deepcopy(model)
        layer = copied_model.layers[1]
        table = layer.table if model_type == "layer" else layer.tables["a"]
        copied_model(np.array([1, 1]), training=True)
        self.assertEqual((table.trainable, len(table)), (False, 0))
        table.trainable = True
        copied_model(np.array([1, 1]), training=True)
        self.assertLen(table, 1)
