"""Training steps on dynamic tables."""

import itertools
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks.runner.harness import BenchmarkCase, get_no_output
from benchmarks.workloads import LookupWorkload, convert_ids_to_keys


def make_dynamic_step_case(
    workload: LookupWorkload, key_pattern: str = "random", new_key_fraction: float = 0.0
) -> BenchmarkCase:
    """Times Adagrad on tables that already hold `workload.vocabulary_size` keys."""
    names = workload.table_names
    layer = tso.layers.EmbeddingBagCollection(
        dict.fromkeys(names, tso.layers.DynamicTable(workload.width)),
        {name: tso.layers.Feature(name) for name in names},
        concatenate=True,
    )
    layer.build()
    known_keys = convert_ids_to_keys(np.arange(workload.vocabulary_size), key_pattern)
    optimizer = tso.optimizers.Adagrad(0.01)
    for table in layer.tables.values():
        table.assign(known_keys, workload.make_table())
    optimizer.build(layer.trainable_weights)
    output_gradient = tf.constant(workload.make_output_gradient())

    @tf.function
    def run_step(*keys: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            pooled = layer(dict(zip(names, keys, strict=True)), training=True)
        # As in a model, the backward pass starts after the forward pass.
        with tf.control_dependencies([pooled]):
            pooled_gradient = tf.identity(output_gradient)
        optimizer.apply(tape.gradient(pooled, layer.trainable_weights, pooled_gradient))
        return pooled

    batches = [
        [known_keys[bags.dense_ids] for bags in batch.values()]
        for batch in workload.make_multi_table_batches()
    ]
    if new_key_fraction:
        return _make_insertion_case(workload, run_step, batches, new_key_fraction)
    inputs = [list(map(tf.constant, batch)) for batch in batches]
    last_table = layer.tables[names[-1]]
    return BenchmarkCase(
        lambda index: run_step(*inputs[index]),
        lambda: last_table.items()[1] - workload.make_table(),
    )


def make_tracing_case(workload: LookupWorkload, is_dynamic: bool) -> BenchmarkCase:
    """Times the tracing of an Adagrad step, and reports it for each table."""
    names = workload.table_names
    if is_dynamic:
        table_spec = tso.layers.DynamicTable(workload.width)
    else:
        table_spec = tso.layers.Table(workload.row_count, workload.width)
    features = {name: tso.layers.Feature(name) for name in names}
    layer = tso.layers.EmbeddingBagCollection(
        dict.fromkeys(names, table_spec), features, concatenate=True
    )
    layer.build()
    optimizer = tso.optimizers.Adagrad(0.01)
    optimizer.build(layer.trainable_weights)
    key_specs = dict.fromkeys(names, tf.TensorSpec([None, workload.bag_size], tf.int64))

    def run_step(keys: dict[str, tf.Tensor]) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(keys, training=True))
        optimizer.apply(tape.gradient(loss, layer.trainable_weights))

    return BenchmarkCase(
        lambda _: tf.function(run_step).get_concrete_function(key_specs),
        get_no_output,
        steps_per_run=workload.table_count,
    )


def _make_insertion_case(
    workload: LookupWorkload,
    run_step: Callable[..., tf.Tensor],
    batches: list[list[np.ndarray]],
    new_key_fraction: float,
) -> BenchmarkCase:
    """Writes unseen keys into the batch before each run, outside the timed interval."""
    shape = (workload.batch_size, workload.bag_size)
    is_new = np.random.default_rng(0).random(shape) < new_key_fraction
    new_key_count = is_new.sum()
    first_new_ids = itertools.count(workload.vocabulary_size, new_key_count)

    def time_step(batch_index: int) -> float:
        new_keys = convert_ids_to_keys(next(first_new_ids) + np.arange(new_key_count))
        for keys in batches[batch_index]:
            keys[is_new] = new_keys
        inputs = list(map(tf.constant, batches[batch_index]))
        start_time = time.perf_counter()
        run_step(*inputs)
        return 1e3 * (time.perf_counter() - start_time)

    return BenchmarkCase(time_step, get_no_output, is_self_timed=True)
