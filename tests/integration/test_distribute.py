"""Training under `tf.distribute` must match training with a single replica."""

import concurrent.futures
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from examples.cluster import find_free_addresses
from tests.testing import processes
from tests.testing.base import TestCase
from tests.testing.padded_model import make_padded_model
from tests.testing.parameters import ALL_CASES
from tests.testing.programs import distributed_training
from tests.testing.strategies import get_mirrored_strategy
from tests.testing.tensors import make_indexed_slices


class RegularizedAdagrad(tso.optimizers.Adagrad):
    def build(self, variables):
        self.regularize(variables[:1], keras.regularizers.L1L2(0.01, 0.1))
        super().build(variables)


class HalfRateSGD(tso.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


OPTIMIZER_FACTORIES = {
    "lazy_adam": distributed_training.make_lazy_adam,
    "regularized": lambda: RegularizedAdagrad(0.1, gradient_accumulation_steps=2),
    "custom_update_step": lambda: HalfRateSGD(0.1, 0.5, weight_decay=0.1),
    "adafactor": lambda: tso.optimizers.Adafactor(0.1, clipnorm=0.5),
    "rowwise_adagrad": lambda: tso.optimizers.RowwiseAdagrad(
        0.1, clipvalue=0.05, gradient_accumulation_steps=2
    ),
    "ema": lambda: tso.optimizers.SGD(0.1, 0.9, use_ema=True, ema_overwrite_frequency=2),
    "loss_scale": lambda: tso.optimizers.LossScaleOptimizer(tso.optimizers.Adagrad(0.1)),
}
# Without ALL_CASES, each optimizer runs either in `fit` or in the custom loop.
FIT_OPTIMIZERS = ["regularized", "adafactor", "ema"]
CUSTOM_LOOP_OPTIMIZERS = [name for name in OPTIMIZER_FACTORIES if name not in FIT_OPTIMIZERS]
if ALL_CASES:
    FIT_OPTIMIZERS = [name for name in OPTIMIZER_FACTORIES if name != "loss_scale"]
    CUSTOM_LOOP_OPTIMIZERS = list(OPTIMIZER_FACTORIES)


def fit_padded_model(strategy, make_optimizer):
    """Returns the weights after one epoch, with a constraint on the last kernel."""
    with strategy.scope():
        model = make_padded_model()
        for weight in model.weights:
            weight.assign(np.cos(np.arange(np.prod(weight.shape))).reshape(weight.shape))
        model.layers[-1].kernel.constraint = keras.constraints.MaxNorm(0.5)
        model.compile(make_optimizer(), "mse")
    ids = distributed_training.ID_BATCHES.reshape(-1, 4) % 9
    model.fit(ids, ids[:, 0] / 9, batch_size=8, shuffle=False, verbose=0)
    return model.weights


class DistributeTest(TestCase):
    def assertMatchesSingleReplica(self, weights, make_optimizer):
        default_strategy = tf.distribute.get_strategy()
        expected_weights = distributed_training.train_replicas(default_strategy, make_optimizer)
        for actual, expected in zip(weights, expected_weights, strict=True):
            self.assertWithinRoundingError(actual, expected, "float32")

    @parameterized.parameters(CUSTOM_LOOP_OPTIMIZERS)
    @pytest.mark.slow
    def test_mirrored_custom_loop_matches_single_replica(self, optimizer_name):
        make_optimizer = OPTIMIZER_FACTORIES[optimizer_name]
        weights = distributed_training.train_replicas(get_mirrored_strategy(), make_optimizer)
        self.assertMatchesSingleReplica(weights, make_optimizer)

    @parameterized.parameters(FIT_OPTIMIZERS)
    @pytest.mark.slow
    def test_mirrored_fit_matches_single_replica(self, optimizer_name):
        make_optimizer = OPTIMIZER_FACTORIES[optimizer_name]
        weights = fit_padded_model(get_mirrored_strategy(), make_optimizer)
        expected_weights = fit_padded_model(tf.distribute.get_strategy(), make_optimizer)
        for actual, expected in zip(weights, expected_weights, strict=True):
            self.assertWithinRoundingError(actual, expected, "float32", operation_count=64)

    def test_overflow_on_one_replica_skips_step_on_all_replicas(self):
        strategy = get_mirrored_strategy()
        with strategy.scope():
            table = tf.Variable([1.0])
            optimizer = tso.optimizers.LossScaleOptimizer(tso.optimizers.SGD())
            optimizer.build([table])

        def run_replica_step():
            replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
            gradient = make_indexed_slices([tf.gather([1.0, np.inf], replica_id)], [0], [1])
            optimizer.apply([gradient], [table])

        tf.function(lambda: strategy.run(run_replica_step))()
        self.assertAllEqual(strategy.experimental_local_results(table), [[1], [1]])

    @pytest.mark.slow
    def test_two_worker_processes_match_single_replica(self):
        cluster = {"worker": find_free_addresses(2)}

        def run_worker(index):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            output = processes.run_module(
                distributed_training.__name__, TF_CONFIG=config, timeout=240
            )
            return json.loads(output)

        with concurrent.futures.ThreadPoolExecutor(2) as executor:
            first_weights, second_weights = executor.map(run_worker, range(2))
        self.assertEqual(first_weights, second_weights)
        self.assertMatchesSingleReplica(first_weights, distributed_training.make_lazy_adam)
        unused_row = first_weights[0][-1]
        self.assertAllEqual(unused_row, distributed_training.INITIAL_TABLE[-1])

    @pytest.mark.slow
    def test_parameter_server_training_resumes_after_restart_and_resharding(self):
        output = processes.run_module(
            distributed_training.__name__, self.make_temp_path(""), timeout=300
        )
        result = json.loads(output)

        table = tf.Variable(distributed_training.INITIAL_TABLE)
        optimizer = distributed_training.make_lazy_adam()
        for ids in distributed_training.ID_BATCHES:
            distributed_training.run_train_step(table, [table], optimizer, tf.constant(ids))
        self.assertWithinRoundingError(result["table"], table, "float32", operation_count=64)

        # Two lookups in each of three shards, and a gradient op for each lookup.
        op_types, devices = zip(*result["op_devices"], strict=True)
        self.assertEqual(op_types.count("SparseOps>EmbeddingBags"), 6)
        self.assertLen(op_types, 12)
        for device in devices:
            self.assertIn("/job:ps", device)
