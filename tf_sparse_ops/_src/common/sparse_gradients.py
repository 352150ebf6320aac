"""Uniform access to dense and sparse gradients."""

from typing import TypeAlias

import tensorflow as tf

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices


def get_values(gradient: Gradient) -> tf.Tensor:
    """Returns the slices of a sparse gradient, or a dense gradient itself."""
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def replace_values(gradient: Gradient, values: tf.Tensor) -> Gradient:
    """Returns a gradient with `values` for the same rows as `gradient`."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return values
