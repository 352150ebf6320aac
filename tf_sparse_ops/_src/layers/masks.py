"""Keras masks of pooled outputs, which are false for padding and for missing sparse entries."""

import functools
from typing import TypeAlias

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.dynamic.shard import convert_to_int64_keys
from tf_sparse_ops._src.embedding.features import PoolingOptions, restore_row_partition
from tf_sparse_ops._src.layers.output_specs import get_leading_shape

Mask: TypeAlias = tf.Tensor | tf.RaggedTensor | keras.KerasTensor | None


def compute_mask(ids: TensorLike, pooling: PoolingOptions) -> Mask:
    """Returns the mask of the pooled output of `ids`, or None if nothing can be masked.

    With one bag for each example there is no mask, since it would drop the loss of an example whose
    bag is empty. Unknown keys and skipped ids are part of their example, and are not masked.
    """
    mask_shape = get_leading_shape(ids.shape, pooling)
    mask_rank = len(mask_shape)
    if pooling.combiner is not None and mask_rank < 2:
        return None
    has_padding = pooling.padding_id is not None
    if isinstance(ids, keras.KerasTensor):
        return keras.KerasTensor(mask_shape, "bool") if has_padding or ids.sparse else None

    def is_not_padding(values: tf.Tensor) -> tf.Tensor:
        if not has_padding:
            return tf.ones_like(values, tf.bool)
        return tf.not_equal(convert_to_int64_keys(tf.convert_to_tensor(values)), pooling.padding_id)

    if isinstance(ids, tf.SparseTensor):
        id_counts = tf.scatter_nd(
            ids.indices[:, :mask_rank],
            tf.cast(is_not_padding(ids.values), tf.int32),
            ids.dense_shape[:mask_rank],
        )
        return tf.ensure_shape(id_counts > 0, mask_shape)
    if not has_padding:
        return None
    id_mask = tf.ragged.map_flat_values(is_not_padding, ids)
    return id_mask if pooling.combiner is None else _reduce_to_bag_mask(id_mask)


def merge_masks(masks: list[Mask]) -> Mask:
    """Returns the mask of concatenated outputs: the logical OR, as in Keras's `Concatenate`."""
    if any(mask is None for mask in masks):
        return None
    if isinstance(masks[0], keras.KerasTensor):
        return masks[0]
    return functools.reduce(tf.logical_or, masks)


def _reduce_to_bag_mask(id_mask: tf.Tensor | tf.RaggedTensor) -> tf.Tensor | tf.RaggedTensor:
    """Reduces the last axis with OR. The result has the row partitions of the pooled output."""
    if isinstance(id_mask, tf.RaggedTensor) and id_mask.shape.rank > 2:
        return restore_row_partition(id_mask, _reduce_to_bag_mask(id_mask.values))
    return tf.reduce_any(id_mask, -1)
