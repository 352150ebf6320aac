"""The combiner "max" with kernels: an unpooled lookup, followed by the op `BagMax`.

The lookup provides the locking, the checks of the ids and the sparse gradient for every kind of
table. Its rows are in the accumulation dtype, so that a mixed-precision policy creates no ties, and
the shares of a repeated id's gradient are not rounded to half precision.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sparse_ops._src.common.dispatch import can_use_kernels
from tf_sparse_ops._src.common.dtypes import TensorLike, cast
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.embedding import fallback
from tf_sparse_ops._src.embedding.features import (
    LAYOUTS,
    Bags,
    PooledTensor,
    PoolingOptions,
    make_single_id_bags,
)


def has_max_combiner(features: Sequence[Bags]) -> bool:
    return any(bags.pooling.combiner == "max" for bags in features)


def unpool_max_features(features: Sequence[Bags]) -> list[Bags]:
    """Replaces each feature with the combiner "max" by a lookup of one row for each id."""
    return [
        make_single_id_bags(bags) if bags.pooling.combiner == "max" else bags for bags in features
    ]


def reduce_max_features(
    features: Sequence[Bags],
    results: Sequence[PooledTensor],
    get_id_mask: Callable[[int], tf.Tensor | None],
    dtype: tf.DType,
    concatenate: bool,
) -> list[PooledTensor]:
    """Completes a lookup of `unpool_max_features(features)`.

    Args:
        features: The original features.
        results: The result of that lookup for each feature, in the accumulation dtype.
        get_id_mask: Takes the index of a feature. Returns whether each of its ids is pooled, in the
            shape of the ids, or None if all are.
        dtype: The dtype of the results.
        concatenate: Whether to concatenate the results along their last axis.

    Returns:
        The result of each feature or, if `concatenate`, a list of one tensor.
    """
    pooled = []
    for feature_index, (bags, result) in enumerate(zip(features, results, strict=True)):
        if bags.pooling.combiner != "max":
            pooled.append(cast(result, dtype))
            continue
        mask = get_id_mask(feature_index)
        if mask is None:
            mask = tf.ones_like(bags.ids, tf.bool)
        maxima = kernels.sparse_ops_bag_max(result, mask, bags.partition, bags.name)
        pooled.append(bags.restore_shape(cast(maxima, dtype)))
    return [tf.concat(pooled, -1)] if concatenate else pooled


def compute_segment_max(
    name: str, rows: tf.Tensor, mask: tf.Tensor, segment_ids: tf.Tensor, bag_count: TensorLike
) -> tf.Tensor:
    """Returns the maximum of each bag, for rows in any order, with the kernel or the fallback.

    Args:
        name: The name of the feature in error messages.
        rows: A matrix in an accumulation dtype.
        mask: Whether each row is pooled.
        segment_ids: The int64 bag index of each row.
        bag_count: The number of bags, as an int64.
    """
    if not can_use_kernels():
        return fallback.compute_max_rows(rows, tf.where(mask, segment_ids, -1), bag_count)
    indices = tf.stack([segment_ids, tf.zeros_like(segment_ids)], 1)
    dense_shape = tf.stack([tf.cast(bag_count, tf.int64), 1])
    return kernels.sparse_ops_bag_max(rows, mask, [indices, dense_shape], name)


def differentiate_bag_max(op: tf.Operation, cotangent: Gradient) -> list[Gradient | None]:
    """The gradient function of `BagMax`."""
    rows, mask, *partition = op.inputs
    row_gradients = kernels.sparse_ops_bag_max_grad(
        rows,
        mask,
        partition,
        maxima=op.outputs[0],
        grad=tf.convert_to_tensor(cotangent),
        feature_name=op.get_attr("feature_name"),
    )
    return [row_gradients, None, *[None] * len(partition)]


def differentiate_bag_max_grad(op: tf.Operation, cotangent: Gradient) -> list[Gradient | None]:
    """The gradient function of `BagMaxGrad`, which is linear in `grad` and otherwise constant."""
    rows, mask, *partition, maxima, grad = op.inputs
    name = op.get_attr("feature_name")
    shares = kernels.sparse_ops_bag_max_grad(
        rows, mask, partition, maxima, tf.ones_like(grad), name
    )
    terms = tf.math.multiply_no_nan(tf.convert_to_tensor(cotangent), shares)
    bags = Bags(name, PoolingOptions(), LAYOUTS[len(partition)], mask, tuple(partition), None)
    grad_gradient = tf.math.unsorted_segment_sum(terms, *fallback.compute_segment_ids(bags))
    return [*[None] * (len(op.inputs) - 1), grad_gradient]
