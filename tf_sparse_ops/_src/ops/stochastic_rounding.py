"""Stochastic rounding to half precision, with the same noise as the update kernels."""

import math

import tensorflow as tf

# Masks of the float32 mantissa bits that each half-precision dtype discards.
_DISCARDED_BITS = {tf.bfloat16: 0xFFFF, tf.float16: 0x1FFF}
# Below this magnitude, the dtype is subnormal but float32 is not.
_SUBNORMAL_THRESHOLDS = {tf.bfloat16: 0.0, tf.float16: 2.0**-14}


def round_stochastically(
    values: tf.Tensor, variable: tf.Variable, rows: tf.Tensor | None, step_count: tf.Tensor
) -> tf.Tensor:
    """Rounds `values` up or down at random, without bias.

    Args:
        values: The new float32 values of `variable`, or of its rows `rows`.
        variable: A half-precision variable.
        rows: Row indices, or None for the whole variable.
        step_count: An int64 scalar. The noise depends only on it and on each element's index.

    Returns:
        Float32 values that the dtype of `variable` represents exactly, unless they overflow it.
    """
    noise = _generate_noise(variable.shape, rows, step_count)
    discarded_bits = _DISCARDED_BITS[variable.dtype]
    # Adding the threshold gives a subnormal value the exponent that has the same spacing.
    threshold = _SUBNORMAL_THRESHOLDS[variable.dtype]
    offset = tf.where(tf.abs(values) < threshold, threshold, 0.0)
    bits = tf.bitcast(tf.abs(values) + offset, tf.uint32) + (noise & discarded_bits)
    magnitude = tf.bitcast(bits & (0xFFFFFFFF - discarded_bits), tf.float32) - offset
    return tf.sign(values) * magnitude


def _generate_noise(
    variable_shape: tf.TensorShape, rows: tf.Tensor | None, step_count: tf.Tensor
) -> tf.Tensor:
    """Returns 16 pseudorandom bits for each element, as uint32."""
    shape = variable_shape if rows is None else variable_shape[1:]
    element_count = math.prod(shape)
    flat_indices = tf.reshape(tf.range(element_count, dtype=tf.int64), shape)
    if rows is not None:
        flat_indices += tf.cast(rows, tf.int64)[(..., *[None] * shape.rank)] * element_count
    step_bits = tf.cast(step_count + 1, tf.uint64)
    seed = _mix_bits(step_bits, 0x9E3779B97F4A7C15, 31, 0xD6E8FEB86659FD93, 32)
    return _mix_bits(tf.cast(flat_indices, tf.uint32) ^ seed, 0x9E3779B1, 15, 0x85EBCA6B, 16)


def _mix_bits(
    bits: tf.Tensor, first_factor: int, xor_shift: int, second_factor: int, output_shift: int
) -> tf.Tensor:
    """Applies a multiply-xorshift-multiply hash, and returns its high bits as uint32."""
    bits *= tf.constant(first_factor, bits.dtype)
    bits ^= tf.bitwise.right_shift(bits, xor_shift)
    bits *= tf.constant(second_factor, bits.dtype)
    return tf.cast(tf.bitwise.right_shift(bits, output_shift), tf.uint32)
