"""Reshapes sparse tensors of any rank to matrices, and results back."""

import tensorflow as tf

from tf_sparse_ops._src.common.assertions import assert_all, is_in_range


def flatten_leading_axes(sparse: tf.SparseTensor, name: str) -> tf.SparseTensor:
    """Merges all axes but the last. Unlike `tf.sparse.reshape`, it checks the indices first.

    Args:
        sparse: The tensor to reshape.
        name: The name of `sparse` in the error message.

    Returns:
        A sparse matrix. Under XLA, an entry with an invalid leading index gets the row index -1.
    """
    if sparse.shape.rank == 2:
        return sparse
    leading_indices, leading_shape = sparse.indices[:, :-1], sparse.dense_shape[:-1]
    is_valid = assert_all(
        is_in_range(leading_indices, leading_shape),
        name,
        leading_indices,
        "must have indices within its shape",
    )
    strides = tf.math.cumprod(leading_shape, exclusive=True, reverse=True)
    row_indices = tf.reduce_sum(leading_indices * strides, 1)
    row_indices = tf.where(tf.reduce_all(is_valid, 1), row_indices, tf.constant(-1, tf.int64))
    return tf.SparseTensor(
        tf.stack([row_indices, sparse.indices[:, -1]], 1),
        sparse.values,
        tf.stack([tf.reduce_prod(leading_shape), sparse.dense_shape[-1]]),
    )


def restore_leading_axes(rows: tf.Tensor, original: tf.SparseTensor | tf.Tensor) -> tf.Tensor:
    """Reshapes the matrix `rows` to `original.shape[:-1] + rows.shape[1:]`."""
    if original.shape.rank == 2:
        return rows
    shape = tf.concat([tf.shape(original, tf.int64)[:-1], tf.shape(rows, tf.int64)[1:]], 0)
    reshaped = tf.reshape(rows, shape)
    reshaped.set_shape(original.shape[:-1] + rows.shape[1:])
    return reshaped
