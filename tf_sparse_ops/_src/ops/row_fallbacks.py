"""Building blocks of the fallbacks: gathering rows by id, and summing rows by segment."""

from typing import NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common.assertions import replace_invalid_rows
from tf_sparse_ops._src.common.data_dependent_sizes import (
    pad_to_static_size,
    prevent_deduplication,
    select_by_mask,
)
from tf_sparse_ops._src.common.dispatch import FallbackMode, get_fallback_mode, is_serving
from tf_sparse_ops._src.common.dtypes import cast, get_accumulation_dtype
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.quantized_tables import QuantizedTable, Table, get_storage
from tf_sparse_ops._src.common.row_decoding import decode_rows


def gather_rows(table: Table, ids: tf.Tensor) -> tf.Tensor:
    """Returns the rows `ids` of `table`, decoded and in its accumulation dtype."""
    storage = get_storage(table)
    rows = tf.gather(tf.convert_to_tensor(storage) if _reads_whole_tables() else storage, ids)
    if tf_internals.in_xla_context() and storage.shape.rank == 2 and not storage.shape[0]:
        # XLA's gather from a table without rows drops the axis of `ids`.
        rows += tf.zeros([tf.size(ids), storage.shape[1]], rows.dtype)
    if isinstance(table, QuantizedTable):
        return decode_rows(rows, table.format)
    return cast(rows, get_accumulation_dtype(table.dtype))


def can_read_without_copy(table: Table) -> bool:
    """Returns whether an op can take all of `table`, in its accumulation dtype, without a copy."""
    return (
        not isinstance(table, QuantizedTable)
        and table.dtype == get_accumulation_dtype(table.dtype)
        and _reads_whole_tables()
    )


def _reads_whole_tables() -> bool:
    """Returns whether the graph reads each table as a tensor, instead of gathering by handle.

    A gather from a variable makes every other read of it a copy, for example with tied weights.
    """
    return is_serving() and get_fallback_mode() is FallbackMode.SERVING


def read_rows(table: Table, ids: tf.Tensor) -> tf.Tensor:
    """Like `gather_rows`, but a trainable table's gradient has one slice for each distinct id."""
    if is_serving() or isinstance(table, QuantizedTable):
        return gather_rows(table, ids)
    if tf_internals.in_xla_context():
        groups = _group_ids(ids)
        (distinct_ids,) = select_by_mask(groups.is_first, groups.sorted_ids)
        padded_inverse = tf.math.unsorted_segment_sum(
            groups.group_indices, groups.order, tf.size(groups.order)
        )
        inverse_indices = padded_inverse[: tf.size(ids)]
    else:
        distinct_ids, inverse_indices = tf.unique(ids)
    rows = gather_rows(table, distinct_ids)
    # The gradient of the reshape sums duplicate slices, before that of the cast rounds them.
    return tf.gather(tf.reshape(rows, tf.shape(rows)), inverse_indices)


def sum_rows(
    rows: tf.Tensor,
    weights: tf.Tensor | None,
    segment_ids: tf.Tensor,
    segment_count: int | tf.Tensor,
) -> tf.Tensor:
    """Returns the weighted sum of `rows` for each segment, in their accumulation dtype."""
    rows = cast(rows, get_accumulation_dtype(rows.dtype))
    if weights is not None:
        rows *= cast(weights, rows.dtype)[:, None]
    return tf.math.unsorted_segment_sum(rows, segment_ids, segment_count)


def sum_duplicates(
    indices: tf.Tensor, values: tf.Tensor, row_count: int | tf.Tensor, output_dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the distinct `indices` in ascending order, and the sum of `values` for each.

    An index outside [0, `row_count`) is an error. Under XLA, its slice is skipped instead.
    """
    groups = _group_ids(replace_invalid_rows(indices, row_count))
    sorted_values = tf.gather(values, groups.order)
    sums = sum_rows(sorted_values, None, groups.group_indices, tf.size(groups.sorted_ids))
    rows, group_indices = select_by_mask(groups.is_first, groups.sorted_ids, groups.group_indices)
    return rows, cast(tf.gather(sums, group_indices), output_dtype)


class _IdGroups(NamedTuple):
    """Groups of equal ids. All fields are vectors of the same size, in sorted order."""

    order: tf.Tensor  # The permutation that sorts the ids stably.
    sorted_ids: tf.Tensor
    is_first: tf.Tensor  # Whether the id starts a group.
    group_indices: tf.Tensor  # -1 for an id that is in no group.


def _group_ids(ids: tf.Tensor) -> _IdGroups:
    """Groups equal ids. The id -1, which also pads `ids` under XLA, is in no group."""
    skipped_id = tf.constant(-1, ids.dtype)
    ids = pad_to_static_size(ids, skipped_id)
    if tf_internals.in_xla_context():
        ids = prevent_deduplication(ids)
    order = tf.argsort(ids, stable=True)
    sorted_ids = tf.gather(ids, order)
    previous_ids = tf.concat([[skipped_id], sorted_ids], 0)[:-1]
    is_first = tf.not_equal(sorted_ids, previous_ids)
    return _IdGroups(order, sorted_ids, is_first, tf.cumsum(tf.cast(is_first, tf.int32)) - 1)
