"""The distribution strategy that all tests in a process share."""

import functools

import tensorflow as tf


@functools.cache  # The collective ops of two strategies in one process would conflict.
def get_mirrored_strategy():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
