"""The feature interactions in TensorFlow's own ops.

Each is a bilinear function of two stacks of features, evaluated with the same stack twice. The
second-order gradients of the kernels evaluate it with different stacks.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import cast, get_accumulation_dtype


def stack_features(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns one [batch, features, dim] tensor, in the dtype of arithmetic."""
    if all(tensor.shape.rank == 2 for tensor in tensors):
        features = tf.stack(tensors, axis=1)
    elif len(tensors) == 1:
        features = _add_feature_axis(tensors[0])
    else:
        features = tf.concat([_add_feature_axis(tensor) for tensor in tensors], axis=1)
    return cast(features, get_accumulation_dtype(features.dtype))


def compute_pair_dots(
    left: tf.Tensor, right: tf.Tensor, self_interaction: bool, skip_gather: bool
) -> tf.Tensor:
    """Returns `dot(left[:, i], right[:, j])` for the pairs of the lower triangle."""
    count = left.shape[1]
    if count is None:
        count = tf.shape(left)[1]
    dots = tf.matmul(left, right, transpose_b=True)
    dots = tf.reshape(dots, [tf.shape(left)[0], count * count])
    indices = _compute_triangle_indices(count, self_interaction)
    if not skip_gather:
        return tf.gather(dots, indices, axis=1)
    is_in_triangle = tf.scatter_nd(indices[:, None], tf.ones_like(indices), [count * count]) > 0
    return tf.where(is_in_triangle, dots, tf.zeros([], dots.dtype))


def compute_pair_sums(left: tf.Tensor, right: tf.Tensor, reduce_sum: bool) -> tf.Tensor:
    """Returns half the sum of `left[:, i] * right[:, j]` over all i != j."""
    left_sum = tf.reduce_sum(left, axis=1)
    right_sum = left_sum if right is left else tf.reduce_sum(right, axis=1)
    # The gradient of a square takes fewer passes than that of a product.
    diagonal = tf.square(left) if right is left else left * right
    sums = left_sum * right_sum - tf.reduce_sum(diagonal, axis=1)
    return 0.5 * (tf.reduce_sum(sums, axis=1, keepdims=True) if reduce_sum else sums)


def _add_feature_axis(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.shape.rank is not None:
        return tensor if tensor.shape.rank == 3 else tf.expand_dims(tensor, 1)
    # Inserts a 1 into a shape of rank 2. `ensure_shape` rejects a rank above 3.
    shape = tf.shape(tensor)
    padding = tf.ones([tf.cast(tf.equal(tf.size(shape), 2), tf.int32)], shape.dtype)
    tensor = tf.reshape(tensor, tf.concat([shape[:1], padding, shape[1:]], 0))
    return tf.ensure_shape(tensor, [None, None, None])


def _compute_triangle_indices(count: int | tf.Tensor, has_diagonal: bool) -> np.ndarray | tf.Tensor:
    """Returns the flat indices of the lower triangle of a `count` x `count` matrix, ascending."""
    if isinstance(count, int):
        return np.flatnonzero(np.tri(count, k=0 if has_diagonal else -1)).astype(np.int32)
    # Unlike that of `tf.where`, the size of this result is a compile-time constant for XLA.
    row_lengths = tf.range(count) + int(has_diagonal)
    row_starts = tf.cumsum(row_lengths, exclusive=True)
    positions = tf.range(tf.reduce_sum(row_lengths))
    rows = tf.searchsorted(row_starts, positions, side="right") - 1
    return rows * count + positions - tf.gather(row_starts, rows)
