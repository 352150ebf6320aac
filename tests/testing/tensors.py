"""Tensor conversions and floating-point precision."""

import ml_dtypes
import numpy as np
import tensorflow as tf


def to_numpy(value):
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)


def to_float64(value):
    """Returns `value` as a dense float64 array, or as complex128 if it is complex."""
    if isinstance(value, tf.IndexedSlices):
        rows = to_float64(value.values)
        dense = np.zeros(np.asarray(value.dense_shape), rows.dtype)
        np.add.at(dense, np.asarray(value.indices), rows)
        return dense
    array = to_numpy(value)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def get_epsilon(dtype):
    """Returns the machine epsilon of `dtype`, or 0 for an integer type."""
    dtype = tf.as_dtype(dtype)
    return 0.0 if dtype.is_integer else float(ml_dtypes.finfo(dtype.as_numpy_dtype).eps)


def get_accumulator_epsilon(dtype):
    """Returns the epsilon of sums of `dtype`, which are accumulated in at least float32."""
    return min(get_epsilon(dtype), get_epsilon("float32"))


def make_indexed_slices(values, indices, shape=None):
    dense_shape = None if shape is None else tf.constant(list(shape), tf.int64)
    return tf.IndexedSlices(
        tf.convert_to_tensor(values), tf.convert_to_tensor(indices), dense_shape
    )
