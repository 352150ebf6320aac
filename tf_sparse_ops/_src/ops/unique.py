"""The distinct values of a vector, or of each innermost row of a tensor."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common.dispatch import can_use_kernels
from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.common.framework_internals.tf_internals import disable_autograph
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.ops import unique_fallback

UNIQUE = "SparseOps>Unique"
UNIQUE_WITH_COUNTS = "SparseOps>UniqueWithCounts"
UNIQUE_BY_ROW = "SparseOps>UniqueByRow"

tf.no_gradient(UNIQUE)
tf.no_gradient(UNIQUE_WITH_COUNTS)
tf.no_gradient(UNIQUE_BY_ROW)


class Unique(NamedTuple):
    """The result of `unique`."""

    y: tf.Tensor | tf.RaggedTensor
    idx: tf.Tensor


class UniqueWithCounts(NamedTuple):
    """The result of `unique_with_counts`."""

    y: tf.Tensor | tf.RaggedTensor
    idx: tf.Tensor
    count: tf.Tensor | tf.RaggedTensor


@disable_autograph
def unique(
    x: TensorLike,
    out_idx: tf.DType = tf.int32,
    name: str | None = None,
    *,
    sorted: bool = False,
    batch_dims: int = 0,
) -> Unique:
    """Finds the distinct values of `x`.

    By default the result equals that of `tf.unique`: values are in order of first occurrence, each
    NaN is distinct, and of -0.0 and 0.0, which are equal, the first is kept.

    >>> [t.numpy().tolist() for t in tso.unique([7, 3, 7, 1])]
    [[7, 3, 1], [0, 1, 0, 2]]
    >>> tso.unique([[5, 5, 6], [9, 8, 7]], sorted=True, batch_dims=1).y
    <tf.RaggedTensor [[5, 6], [7, 8, 9]]>

    Args:
        x: Integers, bools, floats or strings, of rank `batch_dims` + 1.
        out_idx: The dtype of `idx`: `tf.int32` or `tf.int64`.
        name: A name for the op.
        sorted: Whether to return the values in ascending order, with NaNs last.
        batch_dims: The number of leading batch axes. If it is positive, each innermost row is
            processed independently: `y` is ragged, and `idx` is relative to the row.

    Returns:
        A named tuple. `y` has the distinct values. `idx` has the shape of `x`, and holds the index
            in `y` of each element.

    Raises:
        ValueError: If `x` has the wrong rank, or if XLA compiles a call with strings or with
            `batch_dims` > 0.
        tf.errors.InvalidArgumentError: If the kernel finds a wrong rank or dtype, or `out_idx` is
            too small for the length of a row.
    """
    if batch_dims == 0 and can_use_kernels():
        return Unique(*kernels.sparse_ops_unique(x, out_idx, sorted, name))
    y, idx, _ = unique_with_counts(x, out_idx, name, sorted=sorted, batch_dims=batch_dims)
    return Unique(y, idx)


@disable_autograph
def unique_with_counts(
    x: TensorLike,
    out_idx: tf.DType = tf.int32,
    name: str | None = None,
    *,
    sorted: bool = False,
    batch_dims: int = 0,
) -> UniqueWithCounts:
    """Like `unique`, but also counts the occurrences of each distinct value.

    >>> tso.unique_with_counts([7, 3, 7, 1]).count.numpy().tolist()
    [2, 1, 1]

    Args:
        x: As in `unique`.
        out_idx: The dtype of `idx` and `count`: `tf.int32` or `tf.int64`.
        name: A name for the op.
        sorted: As in `unique`.
        batch_dims: As in `unique`.

    Returns:
        A named tuple of `y` and `idx` as in `unique`, and `count`, which has the shape of `y`.

    Raises:
        ValueError: As in `unique`.
        tf.errors.InvalidArgumentError: As in `unique`.
    """
    if batch_dims == 0 and can_use_kernels():
        return UniqueWithCounts(*kernels.sparse_ops_unique_with_counts(x, out_idx, sorted, name))
    values = tf.convert_to_tensor(x)
    if batch_dims < 0 or values.shape.rank not in (None, batch_dims + 1):
        raise ValueError(
            "batch_dims must be >= 0 and x must have rank batch_dims + 1; "
            f"got batch_dims={batch_dims} and x of shape {values.shape}."
        )
    if batch_dims == 0:
        return UniqueWithCounts(*unique_fallback.compute_unique(values, out_idx, sorted))
    if can_use_kernels():
        compute_unique_by_row = kernels.sparse_ops_unique_by_row
    else:
        compute_unique_by_row = unique_fallback.compute_unique_by_row
    y, idx, count, row_splits = compute_unique_by_row(values, batch_dims, out_idx, sorted, name)
    return UniqueWithCounts(
        _make_ragged(y, row_splits, idx, batch_dims),
        idx,
        _make_ragged(count, row_splits, idx, batch_dims),
    )


def _make_ragged(
    values: tf.Tensor, row_splits: tf.Tensor, idx: tf.Tensor, batch_dims: int
) -> tf.RaggedTensor:
    """Splits `values` into rows, and arranges the rows in the batch shape of `idx`."""
    ragged = tf.RaggedTensor.from_row_splits(values, row_splits, validate=False)
    shape = tf.shape(idx, tf.int64)
    for axis in reversed(range(1, batch_dims)):
        row_length = shape[axis] if idx.shape[axis] is None else idx.shape[axis]
        row_count = tf.reduce_prod(shape[:axis])
        ragged = tf.RaggedTensor.from_uniform_row_length(
            ragged, row_length, row_count, validate=False
        )
    return ragged
