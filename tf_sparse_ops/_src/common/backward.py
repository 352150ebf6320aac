"""Helpers for the gradients of all ops that read rows of a table.

A backward op never takes the table as an input. The table's handle would make the gradient dense
across a function boundary, a tensor that shares its memory would make the next writer copy it, and
the rows may have changed since the forward pass. The forward op therefore saves the table's shape
and the rows that it read for the backward pass.
"""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.replicas import add_placeholder_if_empty
from tf_sparse_ops._src.common.sparse_gradients import Gradient, get_values


def may_differentiate(tensors: Sequence[tf.Tensor]) -> bool:
    """Returns whether a gradient with respect to one of `tensors` may be requested.

    This is always true in a graph, where the kernel skips saved outputs that nothing consumes.
    """
    return not tf.executing_eagerly() or tf_internals.should_record_backprop(tensors)


def get_table_shape(table: tf.Tensor) -> tf.Tensor:
    """Returns the run-time int64 shape of a matrix, or of the variable behind a handle."""
    if table.dtype == tf.resource:
        return tf_internals.variable_shape(table, tf.int64)
    return tf.shape(table, tf.int64)


def make_table_gradient(
    table: tf.Tensor, shape: tf.Tensor, rows: tf.Tensor, values: tf.Tensor
) -> tf.IndexedSlices:
    """Builds the sparse gradient of a table.

    Args:
        table: The input of the forward op: a matrix or a resource handle.
        shape: The shape of the table in the forward pass.
        rows: The row indices of the gradient.
        values: One slice for each element of `rows`.

    Returns:
        The gradient. On a replica it is never empty; see `add_placeholder_if_empty`.
    """
    static_shape = tf_internals.get_static_shape(table).with_rank(2)
    values.set_shape([None, static_shape[1]])
    # tf.cond can merge dense_shape with that of TensorFlow's own gradients only if it is int32.
    if static_shape.is_fully_defined():
        sizes = static_shape.as_list()
        dense_shape = tf.constant(sizes, tf.int32 if max(sizes) <= tf.int32.max else tf.int64)
    else:
        dense_shape = tf.cast(shape, tf.int32)
    return add_placeholder_if_empty(tf.IndexedSlices(values, rows, dense_shape))


def is_known_zero(cotangent: Gradient | None) -> bool:
    """Returns whether `cotangent` is None or constant zeros, as it is for an unused output."""
    values = get_values(cotangent)
    if tf.is_symbolic_tensor(values):
        if values.op.type == "ZerosLike":
            return True
        if values.op.type == "Fill":
            _, values = values.op.inputs
        if values.op.type != "Const":
            return False
        values = tf.get_static_value(values)
    if values is None:
        return True
    value_bytes = np.asarray(values).reshape(-1).view(np.uint8)
    return not value_bytes.any()


class _UsedCotangent(tf.IndexedSlices):
    """Holds a dense cotangent in `values`. A tape propagates `IndexedSlices` unchanged."""


@tf.custom_gradient
def track_usage(output: tf.Tensor) -> tuple[tf.Tensor, Callable[[Gradient], Gradient]]:
    """Returns an eager `output`, and marks any cotangent that reaches it.

    `is_unused` needs the mark, because the cotangent of a used output may also be all zeros.
    """
    return output, lambda cotangent: _UsedCotangent(tf.convert_to_tensor(cotangent), None)


def read_cotangent(cotangent: Gradient) -> tf.Tensor:
    """Returns `cotangent` as a dense tensor, without the mark of `track_usage`."""
    if isinstance(cotangent, _UsedCotangent):
        return cotangent.values
    return tf.convert_to_tensor(cotangent)


def is_unused(output: tf.Tensor, cotangent: Gradient | None) -> bool:
    """Returns whether no gradient reaches `output`. An eager one requires `track_usage`."""
    if not tf.is_symbolic_tensor(output):
        return not isinstance(cotangent, _UsedCotangent)
    return cotangent is None or (tf.is_symbolic_tensor(cotangent) and is_known_zero(cotangent))


def assert_lookup_unchanged(
    rows: Sequence[tf.Tensor],
    original_outputs: Sequence[tf.Tensor],
    repeated_outputs: Sequence[tf.Tensor],
) -> list[tf.Tensor]:
    """Asserts that repeating a lookup in the backward pass has reproduced its outputs.

    A lookup is repeated if its forward op saved no rows, such as one stored by release 0.2.0.

    Args:
        rows: The rows that the repeated lookup read.
        original_outputs: The outputs of the forward pass. Their NaN elements are not compared.
        repeated_outputs: The outputs of the repeated lookup.

    Returns:
        `rows`, with a control dependency on the assertion.
    """
    is_unchanged = [
        tf.reduce_all(tf.equal(original, repeated) | tf.not_equal(original, original))
        for original, repeated in zip(original_outputs, repeated_outputs, strict=True)
    ]
    message = (
        "The table has changed since this lookup, which saved no rows for the gradient of its "
        "weights. Compute that gradient before the update, watch the weights before the lookup, "
        "or, for a model saved by tf_sparse_ops 0.2.0 or earlier, save it again from its source."
    )
    assertion = tf.raw_ops.Assert(condition=tf.reduce_all(is_unchanged), data=[message])
    with tf.control_dependencies([assertion]):
        return [tf.identity(tensor) for tensor in rows]
