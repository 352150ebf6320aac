"""Helpers for tensors whose first dimension depends on data."""

import itertools

import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.common.framework_internals import tf_internals

_call_counter = itertools.count(1)


def select_by_mask(mask: tf.Tensor, *tensors: tf.Tensor | None) -> list[tf.Tensor | None]:
    """Returns the slices of each tensor at which the vector `mask` is true. None stays None."""
    indices = tf.where(mask)[:, 0]
    return [None if tensor is None else tf.gather(tensor, indices) for tensor in tensors]


def pad_to_static_size(vector: tf.Tensor, padding_value: TensorLike) -> tf.Tensor:
    """Under XLA, pads `vector` from its dynamic size to its static bound. Otherwise returns it.

    XLA's `tf.unique` treats the memory beyond a dynamic size as data, and gives wrong results.
    """
    if not tf_internals.in_xla_context():
        return vector
    padded = tf.ensure_shape(tf_internals.remove_dynamic_dimension_size(vector, 0), vector.shape)
    return tf.where(tf.range(tf.size(padded)) < tf.size(vector), padded, padding_value)


def prevent_deduplication(ids: tf.Tensor) -> tf.Tensor:
    """Returns `ids` through ops that XLA cannot merge with those of another call.

    If a compiled function returns one value of data-dependent size twice, XLA corrupts the size of
    the second. That would hit the gradients of two tables that are read with the same ids. XLA
    removes an optimization barrier too early to prevent it.
    """
    zeros = tf.minimum(tf.maximum(ids, next(_call_counter)), 0)
    return ids + zeros
