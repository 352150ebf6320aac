"""Variable updates with tf_sparse_ops, with Keras's optimizers and with TensorFlow's raw ops."""

import importlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks.implementations.common import (
    ExecutionMode,
    get_tolerance,
    make_tf_case,
    make_variable,
)
from benchmarks.implementations.fit import OptimizerModule
from benchmarks.runner.harness import BenchmarkCase
from benchmarks.workloads import LookupWorkload, generate_noise

# The closest Keras optimizer, for those that Keras does not have under the same name.
KERAS_EQUIVALENTS = {"LazyAdam": "Adam", "RowwiseAdagrad": "Adagrad", "ProximalAdagrad": "Adagrad"}


def make_proximal_adagrad_case(
    workload: LookupWorkload, use_tso: bool, mode: ExecutionMode = "function"
) -> BenchmarkCase:
    table = make_variable(workload.make_table(), workload.dtype)
    accumulator = tf.Variable(tf.fill(table.shape, tf.constant(0.1, workload.dtype)))
    learning_rate, l1, l2 = (tf.constant(value, workload.dtype) for value in (0.01, 0.001, 0.001))

    def apply_gradient(values: tf.Tensor, ids: tf.Tensor) -> None:
        if use_tso:
            tso.sparse_apply_proximal_adagrad(
                table, accumulator, learning_rate, l1, l2, values, ids
            )
            return
        sums, unique_ids = _sum_duplicates_with_tensorflow(values, ids)
        tf.raw_ops.ResourceSparseApplyProximalAdagrad(
            var=table.handle,
            accum=accumulator.handle,
            lr=learning_rate,
            l1=l1,
            l2=l2,
            grad=sums,
            indices=unique_ids,
        )

    return make_tf_case(
        apply_gradient,
        _make_slices(workload),
        mode,
        get_output=lambda: table.numpy() - workload.make_table(),
        tolerance=get_tolerance(workload),
    )


def make_sum_duplicates_case(
    workload: LookupWorkload, use_tso: bool, mode: ExecutionMode = "function"
) -> BenchmarkCase:
    inputs = _make_slices(workload)

    def sum_duplicates(values: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        if use_tso:
            return tso.sum_duplicates(tf.IndexedSlices(values, ids)).values
        return _sum_duplicates_with_tensorflow(values, ids)[0]

    def get_sorted_column() -> tf.Tensor:
        """The implementations return the rows in different orders."""
        return tf.sort(tf.cast(sum_duplicates(*inputs[0])[:, 0], tf.float32))

    tolerance = get_tolerance(workload)
    return make_tf_case(
        sum_duplicates, inputs, mode, get_output=get_sorted_column, tolerance=tolerance
    )


def make_sparse_update_case(
    workload: LookupWorkload, optimizer_name: str, use_tso: bool, mode: ExecutionMode = "function"
) -> BenchmarkCase:
    """The output is not checked: Keras differs on repeated ids and on rows outside `indices`."""
    table = keras.Variable(make_variable(workload.make_table(), workload.dtype))
    optimizer = _make_optimizer(optimizer_name, use_tso)
    optimizer.build([table])

    def apply_gradient(values: tf.Tensor, ids: tf.Tensor) -> None:
        optimizer.apply([tf.IndexedSlices(values, ids, tf.constant(list(table.shape)))], [table])

    return make_tf_case(apply_gradient, _make_slices(workload), mode)


def make_sparse_adam_case(workload: LookupWorkload, module: OptimizerModule) -> BenchmarkCase:
    """Times the `Adam` of `module`, which updates every row, on a sparse gradient."""
    table = make_variable(workload.make_table(), workload.dtype)
    if module.import_keras() is keras:
        table = keras.Variable(table)
    optimizer = importlib.import_module(module.value).Adam(0.01)

    def apply_gradient(values: tf.Tensor, ids: tf.Tensor) -> None:
        gradient = tf.IndexedSlices(values, ids, tf.constant(list(table.shape)))
        optimizer.apply_gradients([(gradient, table)])

    def get_table_change() -> np.ndarray | None:
        if module is OptimizerModule.KERAS:
            return None  # Keras 3 squares the slices of a repeated id before summing them.
        return table.numpy() - workload.make_table()

    return make_tf_case(apply_gradient, _make_slices(workload), get_output=get_table_change)


def make_dense_update_case(
    shape: tuple[int, ...],
    optimizer_name: str,
    use_tso: bool,
    mode: ExecutionMode = "function",
    variable_count: int = 1,
    **optimizer_options: Any,
) -> BenchmarkCase:
    variables = [
        keras.Variable(make_variable(generate_noise(*shape), "float32"))
        for _ in range(variable_count)
    ]
    optimizer = _make_optimizer(optimizer_name, use_tso, **optimizer_options)
    optimizer.build(variables)

    def get_variable_change() -> np.ndarray | None:
        if optimizer_name == "RowwiseAdagrad":  # Its baseline is plain Adagrad.
            return None
        return variables[0].numpy() - generate_noise(*shape)

    return make_tf_case(
        lambda gradient: optimizer.apply([gradient] * variable_count, variables),
        [(tf.constant(generate_noise(*shape, seed=seed)),) for seed in (1, 2)],
        mode,
        get_output=get_variable_change,
    )


def _make_optimizer(name: str, use_tso: bool, **options: Any) -> keras.Optimizer:
    if use_tso:
        return getattr(tso.optimizers, name)(0.01, **options)
    return getattr(keras.optimizers, KERAS_EQUIVALENTS.get(name, name))(0.01, **options)


def _make_slices(workload: LookupWorkload) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Returns the values and indices of a sparse gradient for each batch."""
    slices = []
    for seed, bags in enumerate(workload.make_batches()):
        values = generate_noise(len(bags.ids), workload.width, seed=seed)
        slices.append((tf.cast(values, workload.dtype), tf.constant(bags.ids)))
    return slices


def _sum_duplicates_with_tensorflow(
    values: tf.Tensor, ids: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    unique_ids, segment_ids = tf.unique(ids)
    return tf.math.unsorted_segment_sum(values, segment_ids, tf.size(unique_ids)), unique_ids
