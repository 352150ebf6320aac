"""Training loops for the tests of `tf.distribute`.

As a program, it trains as the worker that TF_CONFIG describes or, without TF_CONFIG, on parameter
servers with checkpoints in the directory `sys.argv[1]`. It prints the result as JSON.
"""

import functools
import json
import os
import sys

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from examples.cluster import LocalCluster

ROW_COUNT = 12
BATCH_SIZE = 8
STEP_COUNT = 4
INITIAL_TABLE = np.random.default_rng(0).normal(size=(ROW_COUNT, 3)).astype(np.float32)
# -1 is padding. No batch contains the last two rows.
ID_BATCHES = np.random.default_rng(1).integers(-1, ROW_COUNT - 2, (STEP_COUNT, BATCH_SIZE, 4))


class RegularizedAdam(tso.optimizers.LazyAdam):
    def build(self, variables):
        self.regularize(variables, keras.regularizers.L2(0.01))
        super().build(variables)


def make_lazy_adam():
    """Returns an optimizer that would change the unused rows if a gradient became dense."""
    return RegularizedAdam(0.1, global_clipnorm=0.1, weight_decay=0.5, lazy_weight_decay=True)


def compute_loss(pooled):
    return tf.reduce_sum(tf.sin(pooled)) / BATCH_SIZE


def train_replicas(strategy, make_optimizer):
    """Splits each batch among the replicas of `strategy`. Returns the final weights as lists."""
    with strategy.scope():
        bag = tso.layers.EmbeddingBag(ROW_COUNT, 3, "mean", weights=[INITIAL_TABLE])
        linear = tso.layers.SparseDense(3, kernel_initializer="ones")
        linear.build((None, 4))
        weights = bag.weights + linear.weights
        optimizer = make_optimizer()
        optimizer.build(weights)

    def run_replica_step(batch):
        replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
        ids = tf.reshape(batch, [strategy.num_replicas_in_sync, -1, 4])[replica_id]
        with tf.GradientTape() as tape:
            pooled = bag(tf.ragged.boolean_mask(ids, ids >= 0)) + linear(tf.sparse.from_dense(ids))
            loss = optimizer.scale_loss(compute_loss(pooled))
        optimizer.apply(tape.gradient(loss, weights), weights)

    run_step = tf.function(lambda batch: strategy.run(run_replica_step, (batch,)))
    for batch in ID_BATCHES:
        run_step(tf.constant(batch))
    for weight in weights:
        replica_values = strategy.experimental_local_results(weight.value)
        assert np.array_equal(replica_values[0], replica_values[-1])
    return [weight.numpy().tolist() for weight in weights]


def run_train_step(table, variables, optimizer, ids):
    """Runs two lookups in `table`, whose shards are `variables`."""
    weights = tf.cast(ids + 2, tf.float32)
    with tf.GradientTape() as tape:
        pooled = tso.embedding_bag(table, ids, weights, "sqrtn", padding_id=-1)
        pooled += tso.embedding_bag(table, tf.sparse.from_dense(ids // 2 + 1))
        loss = compute_loss(pooled)
    optimizer.apply(tape.gradient(loss, variables), variables)


def train_on_parameter_servers(directory):
    """Restarts the worker after step 1. After step 2, restores 2 shards as 3 from a checkpoint.

    Returns:
        The final table, and the type and device of each lookup op and gradient op.
    """
    checkpoint_path = f"{directory}/checkpoint"
    with LocalCluster(workers=1, parameter_servers=2) as cluster:
        strategy = cluster.make_strategy(
            lambda shape, dtype: [shard_count] + [1] * (len(shape) - 1)
        )
        coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        for shard_count, steps in [(2, [1, 2]), (3, [3, 4])]:
            with strategy.scope():
                table = tf.Variable(INITIAL_TABLE)
                optimizer = make_lazy_adam()
                optimizer.build(table.variables)
            checkpoint = tf.train.Checkpoint(table=table, optimizer=optimizer)
            if shard_count == 3:
                checkpoint.read(checkpoint_path).assert_consumed()
            replica_step = functools.partial(run_train_step, table, table.variables, optimizer)
            run_step = tf.function(lambda ids, step=replica_step: strategy.run(step, (ids,)))
            for step in steps:
                coordinator.schedule(run_step, (tf.constant(ID_BATCHES[step - 1]),))
                coordinator.join()
                if step == 1:
                    cluster.kill_server("worker", 0)
                    cluster.start_server("worker", 0)
            checkpoint.write(checkpoint_path)
        graph = tf.function(replica_step).get_concrete_function(ID_BATCHES[-1]).graph
        bag_ops = [op for op in graph.get_operations() if "Bags" in op.type]
        return {
            "table": np.concatenate([shard.numpy() for shard in table.variables]).tolist(),
            "op_devices": [(op.type, op.device) for op in bag_ops],
        }


if __name__ == "__main__":
    if "TF_CONFIG" in os.environ:
        result = train_replicas(tf.distribute.MultiWorkerMirroredStrategy(), make_lazy_adam)
    else:
        result = train_on_parameter_servers(sys.argv[1])
    print(json.dumps(result), flush=True)
