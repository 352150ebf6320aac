"""Helpers for the tests of dynamic tables."""

import keras
import tensorflow as tf

import tf_sparse_ops as tso
from tests.testing.execution_modes import wrap_for_mode
from tests.testing.tensors import to_float64

DynamicEmbeddingBag = tso.layers.DynamicEmbeddingBag
DynamicTable = tso.layers.DynamicTable
EDGE_CASE_KEYS = [0, -1, 1, 2**63 - 1, -(2**63), 2**32, 2**33, 7, -7]


def compute_fingerprints(strings):
    """Returns the int64 key under which a table stores each string."""
    return tf.bitcast(tf.fingerprint(tf.constant(strings)), tf.int64).numpy()


def get_rows_by_key(table, since=0):
    """Returns `table.items(since)` as a dict from each key to a list of floats."""
    keys, rows = table.items(since)
    return dict(zip(keys.numpy().tolist(), to_float64(rows).tolist(), strict=True))


def make_sequential_model(*layers, key_shape=()):
    """Returns a model that applies `layers` to int64 keys of shape `[batch_size, *key_shape]`."""
    return keras.Sequential([keras.Input(key_shape, dtype="int64"), *layers])


def make_train_step(layer, optimizer, mode="eager", training=None):
    """Returns a function of keys that applies one gradient of `sum(sin(layer(keys) + 1))`."""

    def train_step(keys):
        with tf.GradientTape() as tape:
            outputs = tf.nest.flatten(layer(keys, training=training))
            loss = sum(tf.reduce_sum(tf.sin(output + 1)) for output in outputs)
            loss = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

    return wrap_for_mode(mode, train_step)
