"""Training steps in TensorFlow: the forward pass, the gradients of the tables, and the update."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks.implementations.common import (
    ExecutionMode,
    get_tolerance,
    make_collection,
    make_tf_case,
    make_variable,
)
from benchmarks.implementations.lookup import LOOKUP_METHODS
from benchmarks.runner.harness import BenchmarkCase, get_no_output
from benchmarks.workloads import LookupWorkload


def make_tso_step_case(
    workload: LookupWorkload,
    method: str,
    optimizer_name: str = "Adagrad",
    mode: ExecutionMode = "function",
    use_loss_scaling: bool = False,
    **optimizer_options: Any,
) -> BenchmarkCase:
    """Times a step through a tf_sparse_ops layer, on the input of `LOOKUP_METHODS[method]`."""
    layer = _make_layer(workload, method)
    for table in layer.weights:
        table.assign(tf.cast(workload.make_table(), workload.dtype))
    optimizer = getattr(tso.optimizers, optimizer_name)(0.01, **optimizer_options)
    if use_loss_scaling:
        optimizer = tso.optimizers.LossScaleOptimizer(optimizer, initial_scale=1.0)
    names = workload.table_names

    def pool_features(features: Sequence[object]) -> tf.Tensor:
        return layer(dict(zip(names, features, strict=True)) if len(names) > 1 else features[0])

    case = _make_step_case(
        workload, _make_inputs(workload, method), pool_features, layer.weights, optimizer, mode
    )
    return case._replace(get_output=lambda: layer.weights[-1].numpy() - workload.make_table())


def make_id_matrix_step_case(workload: LookupWorkload) -> BenchmarkCase:
    """Times a step whose only argument is a matrix of one id a feature, as FBGEMM's is one tensor.

    `tf.function` checks each of its arguments in Python, which outweighs a small table's kernels.
    """
    layer = _make_layer(workload, "dense")
    for table in layer.weights:
        table.assign(workload.make_table())

    def pool_features(arguments: Sequence[tf.Tensor]) -> tf.Tensor:
        return layer(dict(zip(workload.table_names, tf.unstack(arguments[0]), strict=True)))

    inputs = [
        [tf.constant(np.stack([bags.ids for bags in batch.values()]))]
        for batch in workload.make_multi_table_batches()
    ]
    optimizer = tso.optimizers.Adagrad(0.01)
    case = _make_step_case(workload, inputs, pool_features, layer.weights, optimizer)
    return case._replace(get_output=lambda: layer.weights[-1].numpy() - workload.make_table())


def make_keras_step_case(workload: LookupWorkload, mode: ExecutionMode) -> BenchmarkCase:
    """The output is not checked: Keras squares the slices of a repeated id before summing them."""
    tables = [make_variable(workload.make_table(), workload.dtype) for _ in workload.table_names]

    def pool_features(features: Sequence[object]) -> tf.Tensor:
        sum_segments = LOOKUP_METHODS["segment_sum"].compute_output
        return tf.concat(list(map(sum_segments, tables, features)), 1)

    optimizer = keras.optimizers.Adagrad(0.01)
    return _make_step_case(
        workload, _make_inputs(workload, "segment_sum"), pool_features, tables, optimizer, mode
    )


def make_regularized_step_case(
    workload: LookupWorkload,
    optimizer_name: str,
    variant: Literal["lazy", "whole_table", "keras"],
    l1: float = 0,
    l2: float = 0,
) -> BenchmarkCase:
    """Times a step with a regularizer. The "keras" variant uses Keras's layer and optimizer."""
    use_keras = variant == "keras"
    layer_class = keras.layers.Embedding if use_keras else tso.layers.EmbeddingBag
    layer = layer_class(
        workload.row_count,
        workload.width,
        embeddings_regularizer=keras.regularizers.L1L2(l1, l2),
        weights=[workload.make_table()],
    )
    optimizer = getattr(keras.optimizers if use_keras else tso.optimizers, optimizer_name)(0.01)
    if variant == "lazy":
        optimizer.take_regularizers(layer)

    def pool_features(features: Sequence[object]) -> tf.Tensor:
        return tf.reduce_sum(layer(features[0]), 1) if use_keras else layer(features[0])

    case = _make_step_case(
        workload,
        _make_inputs(workload, "dense"),
        pool_features,
        layer.weights,
        optimizer,
        get_losses=lambda: layer.losses,
    )
    if variant == "lazy":
        return case
    return case._replace(get_output=lambda: layer.embeddings.numpy() - workload.make_table())


def _make_layer(workload: LookupWorkload, method: str) -> keras.Layer:
    dtype = workload.dtype
    if workload.table_count > 1:
        layer = make_collection(workload, dtype=dtype)
    elif method == "binary":
        layer = tso.layers.SparseDense(workload.width, use_bias=False, binary=True, dtype=dtype)
    else:
        layer = tso.layers.EmbeddingBag(workload.row_count, workload.width, dtype=dtype)
    layer.build((None, workload.row_count))
    return layer


def _make_inputs(workload: LookupWorkload, method: str) -> list[list[object]]:
    make_input = LOOKUP_METHODS[method].make_input
    return [
        [make_input(workload, bags) for bags in batch.values()]
        for batch in workload.make_multi_table_batches()
    ]


def _make_step_case(
    workload: LookupWorkload,
    inputs: Sequence[Sequence[object]],
    pool_features: Callable[[Sequence[object]], tf.Tensor],
    tables: Sequence[tf.Variable | keras.Variable],
    optimizer: keras.Optimizer,
    mode: ExecutionMode = "function",
    get_losses: Callable[[], list[tf.Tensor]] = list,
) -> BenchmarkCase:
    optimizer.build(tables)
    output_gradient = tf.cast(workload.make_output_gradient(), workload.dtype)

    def run_step(*features: object) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            pooled, losses = pool_features(features), get_losses()
        # As in a model, the backward pass starts after the forward pass.
        with tf.control_dependencies([pooled]):
            pooled_gradient = tf.identity(output_gradient)
        cotangents = [pooled_gradient, *map(tf.ones_like, losses)]
        optimizer.apply(tape.gradient([pooled, *losses], tables, cotangents), tables)
        return [pooled, *losses]

    tolerance = get_tolerance(workload)
    return make_tf_case(run_step, inputs, mode, get_output=get_no_output, tolerance=tolerance)
