"""The fallback of `sparse_dense_matmul` and `binary_sparse_dense_matmul`."""

import tensorflow as tf

from tf_sparse_ops._src.common.assertions import assert_all, is_in_range
from tf_sparse_ops._src.common.data_dependent_sizes import select_by_mask
from tf_sparse_ops._src.common.dtypes import cast
from tf_sparse_ops._src.common.variables import get_row_count
from tf_sparse_ops._src.ops.row_fallbacks import can_read_without_copy, read_rows, sum_rows


def multiply_matrices(
    a: tf.SparseTensor, b: tf.Variable | tf.Tensor, binary: bool, adjoint_a: bool, adjoint_b: bool
) -> tf.Tensor:
    """Returns the product of `a` and `b`. Under XLA, it skips entries that are out of range."""
    outer_axis, inner_axis = (1, 0) if adjoint_a else (0, 1)
    if can_read_without_copy(b):
        if binary:
            a = a.with_values(tf.ones_like(a.values, b.dtype))
        product = tf.sparse.sparse_dense_matmul(a, b, adjoint_a, adjoint_b)
        return tf.ensure_shape(product, [a.shape[outer_axis], None])

    if adjoint_b:
        b = tf.linalg.adjoint(b)
    a_inner_size, b_inner_size = a.dense_shape[inner_axis], get_row_count(b)
    shapes_match = assert_all(
        tf.equal(a_inner_size, b_inner_size),
        "The inner dimension of sp_a",
        a_inner_size,
        "must equal that of b",
        "inner dimension of b:",
        b_inner_size,
    )
    is_index_valid = assert_all(
        is_in_range(a.indices, a.dense_shape),
        "a_indices",
        a.indices,
        "must be in [0, a_shape)",
        "a_shape:",
        a.dense_shape,
    )
    weights = None
    if not binary:
        weights = tf.math.conj(a.values) if adjoint_a else a.values
    product_rows, b_rows, weights = select_by_mask(
        tf.reduce_all(is_index_valid, 1) & shapes_match,
        a.indices[:, outer_axis],
        a.indices[:, inner_axis],
        weights,
    )
    product = sum_rows(read_rows(b, b_rows), weights, product_rows, a.dense_shape[outer_axis])
    return tf.ensure_shape(cast(product, b.dtype), [a.shape[outer_axis], b.shape[1]])
