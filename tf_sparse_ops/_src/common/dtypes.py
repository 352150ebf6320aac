"""The supported dtypes, and the conversion of numbers to op inputs."""

from typing import TypeAlias

import keras
import tensorflow as tf

# A Python number, or a scalar tensor or variable.
Scalar: TypeAlias = float | tf.Tensor | tf.Variable | keras.Variable
# TensorFlow's union of tensors, NumPy values, Python numbers, lists, tuples, and objects with a
# `__tf_tensor__` method. The variables of TensorFlow and Keras are members of it.
TensorLike: TypeAlias = tf.types.experimental.TensorLike

HALF_DTYPES = (tf.float16, tf.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, tf.float32, tf.float64)
MATMUL_DTYPES = (*FLOAT_DTYPES, tf.int32, tf.complex64, tf.complex128)

_INTEGER_DTYPES_BY_BYTE_COUNT = {2: tf.int16, 4: tf.int32, 8: tf.int64}


def get_accumulation_dtype(dtype: tf.DType) -> tf.DType:
    """Returns the dtype for arithmetic on values of `dtype`: float32 for half precision."""
    return tf.float32 if dtype in HALF_DTYPES else dtype


def get_bitcast_dtype(float_dtype: tf.DType) -> tf.DType:
    """Returns the signed integer dtype of the same size. Its minimum has the bits of -0.0."""
    return _INTEGER_DTYPES_BY_BYTE_COUNT[float_dtype.size]


def cast(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Like `tf.cast`, but without its eager overhead if `tensor` already has `dtype`."""
    return tensor if tensor.dtype is dtype else tf.cast(tensor, dtype)


def convert_number(value: TensorLike, dtype: tf.DType = tf.float64) -> tf.Tensor:
    """Converts `value` to a tensor of `dtype`, without rounding a Python number to float32."""
    if tf.is_tensor(value):
        return cast(tf.convert_to_tensor(value), dtype)
    return tf.convert_to_tensor(value, dtype)


def convert_numbers(values: TensorLike) -> tf.Tensor:
    """Converts `values` to float64. A list may mix Python numbers, tensors and variables."""
    if isinstance(values, list | tuple) and any(map(tf.is_tensor, values)):
        return tf.stack([convert_number(value) for value in values])
    return convert_number(values)
