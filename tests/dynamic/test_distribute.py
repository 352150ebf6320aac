"""Dynamic tables under distribution strategies."""

import concurrent.futures
import functools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from examples.cluster import find_free_addresses
from tests.testing.base import TestCase
from tests.testing.dynamic_tables import (
    DynamicEmbeddingBag,
    get_rows_by_key,
    make_sequential_model,
)
from tests.testing.processes import run_dynamic_scenario
from tests.testing.programs import dynamic_scenarios
from tests.testing.strategies import get_mirrored_strategy

# The dynamic table admits only key 5 and updates it once, but counts all five steps.
EMPTY_BATCHES_RESULT = {"dynamic": {"5": [-4.0]}, "fixed": [1, 1, 1, -0.5, 1, -3.5], "step": 5}


@functools.cache
def compute_undistributed_rows():
    return dynamic_scenarios.train_replicas(tf.distribute.get_strategy(), "eager")


class DistributionStrategyTest(TestCase):
    def assertMatchesUndistributedTraining(self, tables):
        for actual, expected in zip(tables, compute_undistributed_rows(), strict=True):
            self.assertWithinRoundingError(actual, expected, "float32", operation_count=64)

    @pytest.mark.slow
    def test_mirrored_custom_loop_matches_undistributed_training(self):
        rows = dynamic_scenarios.train_replicas(get_mirrored_strategy())
        self.assertMatchesUndistributedTraining(rows)

    @pytest.mark.slow
    def test_mirrored_fit_admits_same_keys_and_model_reloads(self):
        keys = dynamic_scenarios.KEY_BATCHES.reshape(-1, 3)[:-3]  # The last batch has 5 examples.

        def fit_and_reload(strategy):
            with strategy.scope():
                layer = DynamicEmbeddingBag(1, min_count=2, seed=1)
                model = make_sequential_model(layer, key_shape=(3,))
                model.compile(tso.optimizers.Adagrad(0.1), keras.losses.MeanSquaredError("sum"))
                layer.table.assign([0], [[5.0]])
            model.fit(keys, keys[:, 0] >> 40, batch_size=8, shuffle=False, verbose=0)
            path = self.make_temp_path("model.keras")
            model.save(path)
            with strategy.scope():
                loaded = keras.models.load_model(path)
                self.assertBitwiseEqual(loaded.predict(keys, len(keys), verbose=0), model(keys))
            return layer

        mirrored_layer = fit_and_reload(get_mirrored_strategy())
        default_layer = fit_and_reload(tf.distribute.get_strategy())
        self.assertAllEqual(mirrored_layer.table.items()[0], default_layer.table.items()[0])
        self.assertGreater(np.abs(mirrored_layer(keys)).min(), 0)

    def test_mirrored_gradient_of_lookup_traced_without_tape_raises(self):
        strategy = get_mirrored_strategy()
        with strategy.scope():
            layer = DynamicEmbeddingBag(1)
            layer.table.assign([1], [[2.0]])
            optimizer = tso.optimizers.SGD()
            optimizer.build(layer.trainable_weights)
        look_up_keys = tf.function(lambda keys: layer(keys))

        def train_replica():
            with tf.GradientTape() as tape:
                pooled = look_up_keys(tf.constant([1, 2]))
            optimizer.apply(tape.gradient(pooled, layer.trainable_weights))

        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "training=True"):
            strategy.run(train_replica)

    def test_mirrored_gradient_is_remapped_after_key_removal(self):
        strategy = get_mirrored_strategy()
        with strategy.scope():
            layer = DynamicEmbeddingBag(1)
            layer.table.assign([1, 2, 3], np.zeros((3, 1)))
            optimizer = tso.optimizers.SGD(1.0)
            optimizer.build(layer.trainable_weights)

        def compute_gradients():
            with tf.GradientTape() as tape:
                pooled = layer(tf.constant([2]))
            return tape.gradient(pooled, layer.trainable_weights)

        gradients = strategy.run(compute_gradients)
        layer.table.remove([1])
        strategy.run(optimizer.apply, (gradients,))
        self.assertEqual(get_rows_by_key(layer.table), {2: [-2], 3: [0]})

    @parameterized.parameters("dynamic", "fixed")
    @pytest.mark.slow
    def test_mirrored_table_can_be_quantized_outside_strategy_scope(self, table_type):
        with get_mirrored_strategy().scope():
            is_dynamic = table_type == "dynamic"
            layer = DynamicEmbeddingBag(16) if is_dynamic else tso.layers.EmbeddingBag(8, 16)
            model = make_sequential_model(layer, key_shape=(1,))
            model.compile(tso.optimizers.SGD(), "mse")
        keys = np.arange(8)[:, None]
        model.fit(keys, np.ones((8, 16)), verbose=0)
        expected = model.predict(keys, verbose=0)
        model.quantize("int8", verbose=False)
        self.assertWithinBound(model.predict(keys, verbose=0), expected, 0.1 / 255)

    @pytest.mark.slow
    def test_central_storage_counts_each_occurrence_once(self):
        strategy = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"], "CPU:0")
        with strategy.scope():
            layer = DynamicEmbeddingBag(1, min_count=2, embeddings_initializer="zeros")
            model = make_sequential_model(layer)
            model.compile(tso.optimizers.SGD(1.0), keras.losses.MeanSquaredError("sum"))
        model.fit(np.array([1, 2, 1, 3]), np.ones(4), shuffle=False, verbose=0)
        rows = get_rows_by_key(layer.table)
        self.assertEqual(list(rows), [1])
        self.assertGreater(rows[1][0], 0)

    @pytest.mark.slow
    def test_local_strategies_train_on_empty_batches(self):
        results = run_dynamic_scenario("train_local_strategies_on_empty_batches")
        for name in ("default", "one_device", "mirrored", "central_storage"):
            self.assertEqual(results[name], EMPTY_BATCHES_RESULT, name)
        self.assertEqual(results["keras_optimizer"], [[1], [1]])

    @pytest.mark.slow
    def test_multi_worker_training_matches_undistributed_training(self):
        cluster = {"worker": find_free_addresses(2)}

        def run_worker(index):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            return run_dynamic_scenario("run_worker", TF_CONFIG=config, timeout=240)

        with concurrent.futures.ThreadPoolExecutor(2) as executor:
            first_result, second_result = executor.map(run_worker, range(2))
        self.assertEqual(first_result, second_result)
        self.assertMatchesUndistributedTraining(first_result["rows"])
        self.assertEqual(first_result["empty_batches"], EMPTY_BATCHES_RESULT)

    @pytest.mark.slow
    def test_parameter_server_training_matches_undistributed_training(self):
        directory = self.make_temp_path("")
        result = run_dynamic_scenario("train_on_parameter_servers", directory, timeout=150)
        self.assertMatchesUndistributedTraining(result["rows"])
        self.assertEqual(result["empty_batches"], EMPTY_BATCHES_RESULT)
        self.assertEqual(result["keys"], list(range(101, 4001)))
        (first_device,), (second_device,) = result["shard_devices"]
        self.assertNotEqual(first_device, second_device)
        self.assertIn("/job:ps", first_device)
        self.assertIn("/job:ps", second_device)
        self.assertEqual(result["shard_sizes"], [1950, 1950])
