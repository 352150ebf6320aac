"""Embedding lookups and sparse matrix products, with tf_sparse_ops and with TensorFlow's ops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks.implementations.common import (
    ExecutionMode,
    get_tolerance,
    make_tf_case,
    make_variable,
)
from benchmarks.runner.harness import BenchmarkCase, get_no_output
from benchmarks.workloads import Bags, LookupWorkload, generate_noise

TensorPair = tuple[tf.Tensor, tf.Tensor]


def make_sparse_matrix(
    workload: LookupWorkload, bags: Bags, is_weighted: bool = False, is_shuffled: bool = False
) -> tf.SparseTensor:
    indices = np.stack([bags.segment_ids, bags.ids], 1)
    if is_weighted:
        values = generate_noise(len(indices), seed=2) * 8
    else:
        values = np.ones(len(indices), np.float32)
    if is_shuffled:
        order = np.random.default_rng(0).permutation(len(indices))
        indices, values = indices[order], values[order]
    shape = [workload.batch_size, workload.row_count]
    return tf.SparseTensor(indices, tf.cast(values, workload.dtype), shape)


def make_sparse_ids(workload: LookupWorkload, bags: Bags) -> tf.SparseTensor:
    return make_ragged_ids(workload, bags).to_sparse()


def make_ragged_ids(workload: LookupWorkload, bags: Bags) -> tf.RaggedTensor:
    return tf.RaggedTensor.from_row_splits(bags.ids, bags.row_splits)


def make_dense_ids(workload: LookupWorkload, bags: Bags) -> tf.Tensor:
    return tf.constant(bags.dense_ids)


def make_segmented_ids(workload: LookupWorkload, bags: Bags) -> TensorPair:
    return tf.constant(bags.ids), tf.constant(bags.segment_ids, tf.int32)


def make_padded_ids(workload: LookupWorkload, bags: Bags) -> TensorPair:
    """Returns int32 ids in bags of every size, padded with -1, and their weights."""
    ids = bags.dense_ids.astype(np.int32)
    last_columns = np.arange(workload.batch_size)[:, None] * 7 % workload.bag_size
    ids[np.arange(workload.bag_size) > last_columns] = -1
    return tf.constant(ids), tf.cast(generate_noise(*ids.shape, seed=2) + 1, workload.dtype)


def compute_masked_mean(table: tf.Variable, ids_and_weights: TensorPair) -> tf.Tensor:
    ids, weights = ids_and_weights
    weights = (weights * tf.cast(ids >= 0, weights.dtype))[..., None]
    rows = tf.gather(table, tf.maximum(ids, 0))
    return tf.reduce_sum(rows * weights, 1) / tf.reduce_sum(weights, 1)


class LookupMethod(NamedTuple):
    make_input: Callable[[LookupWorkload, Bags], Any]
    compute_output: Callable[[tf.Variable, Any], tf.Tensor]  # Takes a table and that input.


LOOKUP_METHODS = {
    # tf_sparse_ops.
    "binary": LookupMethod(
        make_sparse_matrix, lambda table, matrix: tso.binary_sparse_dense_matmul(matrix, table)
    ),
    "ragged": LookupMethod(make_ragged_ids, tso.embedding_bag),
    "dense": LookupMethod(make_dense_ids, tso.embedding_bag),
    "sparse": LookupMethod(make_sparse_ids, tso.embedding_bag),
    "max": LookupMethod(
        make_dense_ids, lambda table, ids: tso.embedding_bag(table, ids, combiner="max")
    ),
    "padded": LookupMethod(
        make_padded_ids,
        lambda table, inputs: tso.embedding_bag(table, *inputs, "mean", padding_id=-1),
    ),
    # TensorFlow.
    "masked_mean": LookupMethod(make_padded_ids, compute_masked_mean),
    "sparse_dense_matmul": LookupMethod(
        make_sparse_matrix, lambda table, matrix: tf.sparse.sparse_dense_matmul(matrix, table)
    ),
    "embedding_lookup_sparse": LookupMethod(
        make_sparse_ids,
        lambda table, ids: tf.nn.embedding_lookup_sparse(table, ids, None, combiner="sum"),
    ),
    "segment_sum": LookupMethod(
        make_segmented_ids,
        lambda table, inputs: tf.sparse.segment_sum(table, *inputs, sparse_gradient=True),
    ),
}


def make_forward_case(
    workload: LookupWorkload, method: str, mode: ExecutionMode = "function"
) -> BenchmarkCase:
    """Times a lookup. `method` is a key of `LOOKUP_METHODS`."""
    compute_output = LOOKUP_METHODS[method].compute_output
    table = make_variable(workload.make_table(), workload.dtype)
    return make_tf_case(
        lambda ids: compute_output(table, ids),
        _make_inputs(workload, method),
        mode,
        tolerance=get_tolerance(workload),
    )


def make_quantized_forward_case(workload: LookupWorkload, quantization: str) -> BenchmarkCase:
    table = workload.make_quantizable_table()
    layer = tso.layers.EmbeddingBag(workload.row_count, workload.width, weights=[table])
    layer.quantize(quantization)
    inputs = _make_inputs(workload, "dense")
    return make_tf_case(lambda ids: tso.embedding_bag(layer.embeddings, ids), inputs)


def make_empty_call_case(workload: LookupWorkload, method: str) -> BenchmarkCase:
    """Times the overhead of a `tf.function` that takes the input of `method`."""
    inputs = _make_inputs(workload, method)
    return make_tf_case(lambda ids: tf.zeros([]), inputs, get_output=get_no_output)


def make_weighted_matmul_case(
    workload: LookupWorkload,
    use_tso: bool,
    mode: ExecutionMode = "function",
    is_shuffled: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> BenchmarkCase:
    values = workload.make_output_gradient() if adjoint_a else workload.make_table()
    dense_operand = make_variable((values.T if adjoint_b else values) * 8, workload.dtype)
    matmul = tso.sparse_dense_matmul if use_tso else tf.sparse.sparse_dense_matmul
    inputs = [
        (make_sparse_matrix(workload, bags, is_weighted=True, is_shuffled=is_shuffled),)
        for bags in workload.make_batches()
    ]
    return make_tf_case(
        lambda matrix: matmul(matrix, dense_operand, adjoint_a=adjoint_a, adjoint_b=adjoint_b),
        inputs,
        mode,
        tolerance=get_tolerance(workload),
    )


def _make_inputs(workload: LookupWorkload, method: str) -> list[tuple[object]]:
    make_input = LOOKUP_METHODS[method].make_input
    return [(make_input(workload, bags),) for bags in workload.make_batches()]
