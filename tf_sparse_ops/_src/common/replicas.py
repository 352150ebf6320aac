"""Reduces sparse gradients across replicas.

TensorFlow's all-gather crashes if the gradient is empty on every replica, so an empty gradient gets
a placeholder slice: row 0, with -0.0 in every element.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sparse_ops._src.common.data_dependent_sizes import select_by_mask
from tf_sparse_ops._src.common.dtypes import get_bitcast_dtype
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.sparse_gradients import Gradient


def get_replica_context() -> tf.distribute.ReplicaContext | None:
    """Returns the current replica context if there are several replicas, and otherwise None."""
    context = tf.distribute.get_replica_context()
    return context if context is not None and context.num_replicas_in_sync > 1 else None


def add_placeholder_if_empty(gradient: Gradient) -> Gradient:
    """Adds the placeholder slice to an empty sparse gradient, if there are several replicas.

    Any optimizer can apply the placeholder. `sum_over_replicas` removes it, because a lazy update
    rule would otherwise change row 0.
    """
    if not (_supports_placeholder(gradient) and get_replica_context()):
        return gradient
    values, indices = gradient.values, tf.convert_to_tensor(gradient.indices)
    placeholder_count = 1 - tf.minimum(tf.size(indices), 1)
    placeholder_shape = tf.concat([[placeholder_count], tf.shape(values)[1:]], 0)
    bits_dtype = get_bitcast_dtype(values.dtype)
    negative_zeros = tf.fill(placeholder_shape, tf.constant(bits_dtype.min, bits_dtype))
    padded_values = tf.concat([values, tf.bitcast(negative_zeros, values.dtype)], 0)
    return tf.IndexedSlices(
        tf.ensure_shape(padded_values, [None, *values.shape[1:]]),
        tf.concat([indices, tf.zeros([placeholder_count], indices.dtype)], 0),
        gradient.dense_shape,
    )


def sum_over_replicas(
    gradients: Sequence[Gradient], all_reduce: Callable[[list[Gradient]], Sequence[Gradient]]
) -> list[Gradient]:
    """Returns `all_reduce(gradients)`. Adds placeholder slices before, and removes them after."""
    if get_replica_context() is None:
        return list(all_reduce(list(gradients)))
    reduced_gradients = all_reduce([add_placeholder_if_empty(gradient) for gradient in gradients])
    return [_remove_placeholders(gradient) for gradient in reduced_gradients]


def _supports_placeholder(gradient: Gradient) -> bool:
    return (
        isinstance(gradient, tf.IndexedSlices)
        and gradient.dtype.is_floating
        and gradient.values.shape.rank is not None
        and not tf_internals.in_xla_context()
    )


def _remove_placeholders(gradient: Gradient) -> Gradient:
    if not _supports_placeholder(gradient):
        return gradient
    values, indices = gradient.values, gradient.indices
    bits_dtype = get_bitcast_dtype(gradient.dtype)
    # Only the slices of row 0 can be placeholders.
    candidate_positions = tf.where(tf.equal(indices, 0))
    candidate_bits = tf.bitcast(tf.gather_nd(values, candidate_positions), bits_dtype)
    slice_axes = list(range(1, values.shape.rank))
    has_data = tf.reduce_any(tf.not_equal(candidate_bits, bits_dtype.min), slice_axes)
    is_kept = tf.tensor_scatter_nd_update(
        tf.ones_like(indices, tf.bool), candidate_positions, has_data
    )
    return tf.IndexedSlices(*select_by_mask(is_kept, values, indices), gradient.dense_shape)
