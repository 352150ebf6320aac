"""Reductions of gradients: the sum of duplicate slices, and the sum of squares.

SumDuplicates has a gradient. Nothing is registered for SumOfSquares, which only optimizers use.
"""

import tensorflow as tf

from tf_sparse_ops._src.common.dispatch import can_use_kernels
from tf_sparse_ops._src.common.dtypes import cast, convert_number, get_accumulation_dtype
from tf_sparse_ops._src.common.framework_internals.tf_internals import disable_autograph
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.common.variables import get_row_count
from tf_sparse_ops._src.ops import row_fallbacks

SUM_DUPLICATES = "SparseOps>SumDuplicates"


@disable_autograph
def sum_duplicates(indexed_slices: tf.IndexedSlices) -> tf.IndexedSlices:
    """Sums the slices that have the same index.

    >>> summed = tso.sum_duplicates(tf.IndexedSlices(tf.range(3.0), tf.constant([7, 2, 7])))
    >>> summed.indices.numpy().tolist(), summed.values.numpy().tolist()
    ([2, 7], [1.0, 2.0])

    Args:
        indexed_slices: Slices in any order. Each index must be non-negative and, if there is a
            `dense_shape`, less than `dense_shape[0]`.

    Returns:
        Equivalent `IndexedSlices` with distinct, ascending indices.

    Raises:
        TypeError: If `indexed_slices` is not a `tf.IndexedSlices`.
        tf.errors.InvalidArgumentError: If an index is out of range.
    """
    if not isinstance(indexed_slices, tf.IndexedSlices):
        raise TypeError(
            f"indexed_slices must be a tf.IndexedSlices; got {type(indexed_slices).__name__}."
        )
    dense_shape = indexed_slices.dense_shape
    row_count = tf.int64.max if dense_shape is None else dense_shape[0]
    return _sum_duplicates(indexed_slices, row_count, use_accumulation_dtype=False)


def coalesce_gradient(gradient: Gradient, variable: tf.Variable) -> Gradient:
    """Sums the duplicate slices of a sparse gradient, without rounding to half precision."""
    if isinstance(gradient, tf.IndexedSlices):
        return _sum_duplicates(gradient, get_row_count(variable), use_accumulation_dtype=True)
    return gradient


def compute_sum_of_squares(values: tf.Tensor) -> tf.Tensor:
    """Returns the sum of the squared elements of `values`, as a float64 scalar."""
    if can_use_kernels(values):
        return kernels.sparse_ops_sum_of_squares(values)
    return tf.reduce_sum(tf.square(tf.cast(values, tf.float64)))


def run_sum_duplicates_op(
    indices: tf.Tensor, values: tf.Tensor, row_count: tf.Tensor, output_dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the distinct `indices` in ascending order, and the sum of `values` for each."""
    return kernels.sparse_ops_sum_duplicates(indices, values, row_count, output_dtype)


def _sum_duplicates(
    slices: tf.IndexedSlices, row_count: int | tf.Tensor, use_accumulation_dtype: bool
) -> tf.IndexedSlices:
    indices, values = tf.convert_to_tensor(slices.indices), tf.convert_to_tensor(slices.values)
    output_dtype = get_accumulation_dtype(values.dtype) if use_accumulation_dtype else values.dtype
    sum_slices = run_sum_duplicates_op if can_use_kernels(values) else row_fallbacks.sum_duplicates
    rows, sums = sum_slices(indices, values, convert_number(row_count, tf.int64), output_dtype)
    return tf.IndexedSlices(sums, rows, slices.dense_shape)


@tf.RegisterGradient(SUM_DUPLICATES)
def _differentiate_sum_duplicates(
    op: tf.Operation, _rows_gradient: None, sums_gradient: tf.Tensor
) -> list[tf.Tensor | None]:
    indices, values, _ = op.inputs
    rows, _ = op.outputs
    values_gradient = tf.gather(sums_gradient, tf.searchsorted(rows, indices, out_type=tf.int64))
    return [None, cast(values_gradient, values.dtype), None]
