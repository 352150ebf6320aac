"""Validates a ragged or padded history, and converts it for the kernels or for a fallback."""

from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from tf_sparse_ops._src.common import assertions
from tf_sparse_ops._src.common.data_dependent_sizes import select_by_mask
from tf_sparse_ops._src.common.dtypes import TensorLike, cast
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.ops.attention_fallback import FallbackHistory, FlatHistory, PaddedHistory
from tf_sparse_ops._src.ops.attention_ops import KernelHistory

DenseOrRagged: TypeAlias = tf.Tensor | tf.RaggedTensor
History: TypeAlias = KernelHistory | FallbackHistory
Shape: TypeAlias = Sequence[int | None]

_QUERY_SHAPE_RULE = "history must have the batch size and the last dimension of query"
_MASK_SHAPE_RULE = "mask must have the shape of history without its last axis"


def check_shapes(query_shape: Shape, history_shape: Shape, mask_shape: Shape | None = None) -> None:
    """Raises a `ValueError` unless the static shapes are compatible."""
    query_shape, history_shape = tuple(query_shape), tuple(history_shape)
    shapes = f"got query shape {query_shape} and history shape {history_shape}"
    if len(query_shape) != 2:
        raise ValueError(f"query must have shape (batch, dim); {shapes}.")
    if len(history_shape) != 3:
        raise ValueError(f"history must have shape (batch, length, dim); {shapes}.")
    if not _are_compatible(query_shape, history_shape[::2]):
        raise ValueError(f"{_QUERY_SHAPE_RULE}; {shapes}.")
    if mask_shape is not None and not _are_compatible(mask_shape, history_shape[:2]):
        raise ValueError(
            f"{_MASK_SHAPE_RULE}; got mask shape {tuple(mask_shape)} and history shape "
            f"{history_shape}."
        )


def convert_history(
    query: tf.Tensor, history: DenseOrRagged, mask: DenseOrRagged | None, use_kernels: bool
) -> History:
    """Returns `history` in the dtype of `query`. Except under XLA, masked rows are removed."""
    check_shapes(query.shape, history.shape, None if mask is None else mask.shape)
    is_ragged = isinstance(history, tf.RaggedTensor)
    if mask is not None and isinstance(mask, tf.RaggedTensor) != is_ragged:
        raise ValueError(
            f"mask must be ragged if and only if history is; got a {type(mask).__name__} mask of "
            f"shape {mask.shape} and a {type(history).__name__} history of shape {history.shape}."
        )
    convert = _convert_ragged if is_ragged else _convert_padded
    return convert(query, history, mask, use_kernels)


def _convert_ragged(
    query: tf.Tensor, history: tf.RaggedTensor, mask: tf.RaggedTensor | None, use_kernels: bool
) -> History:
    values, row_splits = history.values, cast(history.row_splits, tf.int64)
    width = query.shape[1]
    if isinstance(values, tf.RaggedTensor):
        widths = values.row_lengths()
        rule = f"must equal the last dimension of query, {width}"
        is_valid = assertions.assert_all(tf.equal(widths, width), "history widths", widths, rule)
        values = tf.reshape(values.values, [tf.size(is_valid), width])
    batch_size = tf.size(row_splits) - 1
    values = _assert_matches_query(values, [batch_size, -1, tf.shape(values)[1]], query)
    if mask is not None:
        mask_splits = cast(mask.row_splits, tf.int64)
        row_splits = _assert_equal(
            row_splits,
            mask_splits,
            row_splits,
            _MASK_SHAPE_RULE,
            "mask row splits:",
            mask_splits,
            "history row splits:",
            row_splits,
        )
        mask = cast(mask.values, tf.bool)

    if use_kernels:
        return _make_kernel_history(values, mask, row_splits, query.dtype)
    if mask is None or tf_internals.in_xla_context():
        values = _zero_masked_rows(cast(values, query.dtype), mask)
        return FlatHistory.from_row_splits(values, row_splits, mask)
    segment_ids = FlatHistory.from_row_splits(values, row_splits).segment_ids
    values, segment_ids = select_by_mask(mask, values, segment_ids)
    return FlatHistory(cast(values, query.dtype), None, segment_ids, batch_size)


def _convert_padded(
    query: tf.Tensor, history: tf.Tensor, mask: tf.Tensor | None, use_kernels: bool
) -> History:
    width = query.shape[1]
    shape = tf.shape(history)
    batch_size, length, _ = tf.unstack(shape, 3)
    history = _assert_matches_query(history, shape, query)
    if mask is not None:
        mask_shape = tf.shape(mask)
        mask = _assert_equal(
            cast(mask, tf.bool),
            mask_shape,
            shape[:2],
            _MASK_SHAPE_RULE,
            "mask shape:",
            mask_shape,
            "history shape:",
            shape,
        )

    if use_kernels:
        row_splits = tf.range(tf.cast(batch_size, tf.int64) + 1) * tf.cast(length, tf.int64)
        values = tf.reshape(history, [-1, width]) if mask is None else history
        return _make_kernel_history(values, mask, row_splits, query.dtype)
    if mask is None or tf_internals.in_xla_context():
        mask = None if mask is None else tf.reshape(mask, [-1])
        values = _zero_masked_rows(cast(tf.reshape(history, [-1, width]), query.dtype), mask)
        return PaddedHistory(values, mask, batch_size, length)
    indices = tf.where(mask)
    values = cast(tf.gather_nd(history, indices), query.dtype)
    return FlatHistory(values, None, indices[:, 0], batch_size)


def _make_kernel_history(
    values: tf.Tensor, mask: tf.Tensor | None, row_splits: tf.Tensor, dtype: tf.DType
) -> KernelHistory:
    if mask is not None:
        values, row_splits = kernels.sparse_ops_compact_rows(values, mask, row_splits)
    return KernelHistory(cast(values, dtype), row_splits)


def _zero_masked_rows(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    if mask is None:
        return values
    return tf.where(tf.expand_dims(mask, 1), values, tf.zeros([], values.dtype))


def _are_compatible(first: Shape, second: Shape) -> bool:
    return tf.TensorShape(first).is_compatible_with(second)


def _assert_matches_query(
    rows: tf.Tensor, history_shape: TensorLike, query: tf.Tensor
) -> tf.Tensor:
    """Returns the `rows` of a history after checking its run-time shape. A ragged length is -1."""
    query_shape, history_shape = tf.shape(query), tf.convert_to_tensor(history_shape)
    details = ("query shape:", query_shape, "history shape:", history_shape)
    rows = _assert_equal(rows, query_shape, history_shape[::2], _QUERY_SHAPE_RULE, *details)
    rows.set_shape([*rows.shape[:-1], query.shape[1]])
    return rows


def _assert_equal(
    result: tf.Tensor, first: tf.Tensor, second: tf.Tensor, rule: str, *details: tf.Tensor | str
) -> tf.Tensor:
    """Returns `result` after asserting `first == second`. The message shows `details`."""
    if tf_internals.in_xla_context():
        return result
    is_equal = tf.raw_ops.Equal(x=first, y=second, incompatible_shape_error=False)
    return assertions.assert_true(tf.reduce_all(is_equal), result, f"{rule};", *details)
