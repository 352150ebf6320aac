"""Run-time input checks for the fallbacks, built from TensorFlow's own ops.

XLA cannot raise errors at run time, so callers use the returned masks to skip invalid elements.
"""

import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.common.framework_internals import tf_internals


def is_in_range(ids: tf.Tensor, bound: TensorLike) -> tf.Tensor:
    """Returns the mask `0 <= ids < bound`, compared as int64."""
    ids = tf.cast(ids, tf.int64)
    return (ids >= 0) & (ids < tf.cast(bound, tf.int64))


def assert_all(
    valid: tf.Tensor, name: str, values: tf.Tensor, expectation: str, *details: TensorLike | str
) -> tf.Tensor:
    """Asserts that every element of a mask is true. Under XLA, it asserts nothing.

    Args:
        valid: A boolean tensor with the shape of `values`.
        name: The name of `values` in the error message.
        values: The checked tensor. The message shows its first invalid element.
        expectation: The requirement, which follows `name` in the message: "must be ...".
        *details: Labels and tensors to append to the message.

    Returns:
        `valid`, with a control dependency on the assertion.
    """
    if tf_internals.in_xla_context():
        return valid
    flat_valid = tf.reshape(valid, [-1])
    # The appended element keeps argmin defined for an empty mask.
    index = tf.argmin(tf.cast(tf.concat([flat_valid, [False]], 0), tf.int8))
    value = tf.reshape(values, [-1])[index : index + 1]
    message = f"{name} {expectation}; flat index and value of the first invalid element:"
    return assert_true(tf.reduce_all(flat_valid), valid, message, index, value, *details)


def replace_invalid_rows(indices: tf.Tensor, row_count: int | tf.Tensor) -> tf.Tensor:
    """Asserts `0 <= indices < row_count`. Under XLA, replaces each invalid index with -1."""
    is_valid = assert_all(
        is_in_range(indices, row_count),
        "indices",
        indices,
        "must be in [0, row_count)",
        "row_count:",
        row_count,
    )
    return tf.where(is_valid, indices, -tf.ones_like(indices))


def assert_true(condition: tf.Tensor, result: tf.Tensor, *report: TensorLike | str) -> tf.Tensor:
    """Returns `result` after asserting `condition`. The error message consists of `report`."""
    # Unlike the raw op, tf.debugging.Assert adds a tf.cond.
    with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=report)]):
        return tf.identity(result)
