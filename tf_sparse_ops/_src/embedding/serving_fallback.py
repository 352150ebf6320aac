"""The fallback of the bag ops for an export, with as few ops as possible.

There are no assertions on ids, because a gather already rejects an index that is out of range. A
table gradient has one slice for each id, like that of `tf.gather`. The dense layout uses only
TFLite built-in ops.
"""

import math

import tensorflow as tf

from tf_sparse_ops._src.common.data_dependent_sizes import select_by_mask
from tf_sparse_ops._src.common.dtypes import get_accumulation_dtype
from tf_sparse_ops._src.common.quantized_tables import Table, get_storage
from tf_sparse_ops._src.common.variables import get_row_count
from tf_sparse_ops._src.embedding import fallback
from tf_sparse_ops._src.embedding.features import Bags
from tf_sparse_ops._src.ops.row_fallbacks import gather_rows, sum_rows


def pool_feature(table: Table, bags: Bags) -> tf.Tensor:
    """Returns the matrix `[bag_count, width]`, in the accumulation dtype of `table`."""
    bags = fallback.assert_weights_shape(bags)
    mask = fallback.compute_id_mask(table, bags)
    # `_pool_dense` may read row 0 for a masked id, so that row must exist.
    if bags.layout == "dense" and (mask is None or _has_rows(table)):
        return _pool_dense(table, bags, mask)
    return _pool_segments(table, bags, mask)


def _has_rows(table: Table) -> bool:
    """Uses the row count at trace time for a dynamic table, which an export never changes."""
    storage = get_storage(table)
    if not isinstance(storage, tf.Variable):
        return bool(storage.shape.rank and storage.shape[0])
    with tf.init_scope():
        return bool(get_row_count(storage) > 0)


def _mask_dense_inputs(table: Table, bags: Bags, mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns ids in which each masked id is a valid row index, and weights that are 0 for it."""
    ids = bags.ids
    padding_id = bags.pooling.padding_id or 0
    skips_ids = bags.pooling.out_of_range == "skip"
    if skips_ids or not 0 <= padding_id < get_row_count(get_storage(table)):
        ids = tf.where(mask, ids, tf.constant(0, ids.dtype))
    dtype = get_accumulation_dtype(table.dtype)
    if bags.weights is None:
        return ids, tf.cast(mask, dtype)
    return ids, tf.where(mask, bags.weights, tf.constant(0, dtype))


def _pool_dense(table: Table, bags: Bags, mask: tf.Tensor | None) -> tf.Tensor:
    """Pools the dense layout with a gather and a reduction over the bag axis."""
    combiner = bags.pooling.combiner
    if mask is None:
        ids, weights = bags.ids, bags.weights
        multiply = tf.multiply
    else:
        ids, weights = _mask_dense_inputs(table, bags, mask)
        multiply = tf.math.multiply_no_nan  # The row of a masked id may contain NaN.

    bag_length = 1 if ids.shape.rank == 1 else tf.compat.dimension_value(ids.shape[1])
    if bag_length == 1:
        rows = gather_rows(table, ids if ids.shape.rank == 1 else tf.squeeze(ids, 1))
        if weights is None:
            return rows
        if ids.shape.rank == 1:
            weights = tf.expand_dims(weights, 1)
        sums = multiply(rows, weights)
        if bags.weights is None:  # Each weight is 0 or 1, so no combiner changes `sums`.
            return sums
    else:
        rows = gather_rows(table, ids)
        if combiner == "max":
            return _compute_dense_max(rows, mask)
        if weights is not None:
            rows = multiply(rows, tf.expand_dims(weights, 2))
        sums = tf.reduce_sum(rows, 1)

    if combiner in ("sum", None):
        return sums
    if weights is None:
        id_count = tf.maximum(tf.shape(ids)[1], 1) if bag_length is None else max(bag_length, 1)
        id_count = tf.cast(id_count, sums.dtype)
        return sums / (id_count if combiner == "mean" else tf.sqrt(id_count))
    if combiner == "sqrtn" and bags.weights is not None:  # A mask equals its square.
        weights = tf.square(weights)
    return fallback.normalize_sums(sums, tf.reduce_sum(weights, 1, keepdims=True), combiner)


def _compute_dense_max(rows: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Reduces `rows` of shape `[bag_count, bag_length, width]`. An empty bag gives zeros."""
    if mask is None:
        if rows.shape[1]:
            return tf.reduce_max(rows, 1)
        has_rows = tf.shape(rows)[1] > 0
    else:
        rows = tf.where(tf.expand_dims(mask, 2), rows, tf.constant(-math.inf, rows.dtype))
        has_rows = tf.reduce_any(mask, 1, keepdims=True)
    return tf.where(has_rows, tf.reduce_max(rows, 1), tf.constant(0, rows.dtype))


def _pool_segments(table: Table, bags: Bags, mask: tf.Tensor | None) -> tf.Tensor:
    """Pools any layout with a gather and a segment reduction."""
    ids, weights = bags.ids, bags.weights
    segment_ids, bag_count = fallback.compute_segment_ids(bags)
    if bags.layout == "sparse":  # A segment sum would silently drop a negative segment id.
        is_valid = fallback.assert_segment_ids_in_range(bags, segment_ids, bag_count)
        with tf.control_dependencies([is_valid]):
            segment_ids = tf.identity(segment_ids)
    if ids.shape.rank != 1:
        ids = tf.reshape(ids, [-1])
        weights = None if weights is None else tf.reshape(weights, [-1])
        mask = None if mask is None else tf.reshape(mask, [-1])
    if mask is not None:
        ids, segment_ids, weights = select_by_mask(mask, ids, segment_ids, weights)
    rows = gather_rows(table, ids)
    if bags.pooling.combiner == "max":
        return fallback.compute_max_rows(rows, segment_ids, bag_count)
    sums = sum_rows(rows, weights, segment_ids, bag_count)
    return fallback.apply_combiner(sums, weights, segment_ids, bag_count, bags.pooling.combiner)
