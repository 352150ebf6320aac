"""Trains a table that is sharded over two parameter servers, in a cluster of local processes.

Compares `tso.embedding_bag` with `tf.nn.embedding_lookup_sparse`.
"""

import argparse
import functools
import time

import keras
import numpy as np
import tensorflow as tf
from cluster import LocalCluster

import tf_sparse_ops as tso

BATCH_SIZE = 4096
BAG_SIZE = 50
WIDTH = 64


def train_table(
    coordinator: tf.distribute.coordinator.ClusterCoordinator,
    use_tso: bool,
    row_count: int,
    step_count: int,
) -> str:
    """Returns one line of the report."""
    strategy = coordinator.strategy
    with strategy.scope():
        # Given a shape, a dtype and an initializer, each server initializes only its own shard.
        initializer = functools.partial(tf.zeros_initializer(), (row_count, WIDTH), tf.float32)
        table = tf.Variable(initializer, shape=(row_count, WIDTH), dtype=tf.float32)
        optimizer = tso.optimizers.SGD(5.0) if use_tso else keras.optimizers.SGD(5.0)
        optimizer.build(table.variables)

    def run_replica_step(seed: tf.Tensor) -> tf.Tensor:
        """Trains the table to predict the fraction of odd ids in a bag."""
        ranks = tf.exp(
            tf.random.stateless_uniform([BATCH_SIZE, BAG_SIZE], [seed, 0]) * np.log(row_count)
        )
        ids = tf.cast(ranks, tf.int64) * 2654435761 % row_count
        target = tf.reduce_mean(tf.cast(ids % 2, tf.float32), 1, keepdims=True)
        with tf.GradientTape() as tape:
            if use_tso:
                pooled = tso.embedding_bag(table, ids)
            else:
                bags = tf.RaggedTensor.from_tensor(ids).to_sparse()
                pooled = tf.nn.embedding_lookup_sparse(table, bags, None, combiner="sum")
            loss = tf.reduce_mean((pooled - target) ** 2) / 4
        optimizer.apply(tape.gradient(loss, table.variables), table.variables)
        return loss

    train_step = tf.function(lambda seed: strategy.run(run_replica_step, (seed,)))
    first_loss = coordinator.schedule(train_step, (tf.constant(-1),)).fetch()
    start_time = time.perf_counter()
    losses = [coordinator.schedule(train_step, (tf.constant(i),)) for i in range(step_count)]
    coordinator.join()
    examples_per_second = step_count * BATCH_SIZE / (time.perf_counter() - start_time)
    return f"{first_loss:>12.5f}{losses[-1].fetch():>11.5f}{examples_per_second:>12,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()
    with LocalCluster(workers=1, parameter_servers=2) as cluster:
        partitioner = tf.distribute.experimental.partitioners.FixedShardsPartitioner(2)
        coordinator = tf.distribute.coordinator.ClusterCoordinator(
            cluster.make_strategy(partitioner)
        )
        print(f"{'':24}{'first loss':>12}{'last loss':>11}{'examples/s':>12}")
        for title, use_tso in [("tso.embedding_bag", True), ("embedding_lookup_sparse", False)]:
            result = train_table(coordinator, use_tso, args.rows, args.steps)
            print(f"{title:<24}{result}", flush=True)


if __name__ == "__main__":
    main()
