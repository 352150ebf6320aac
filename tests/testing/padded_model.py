"""A small model with an `EmbeddingBag` over padded ids, and a batch for it."""

import keras
import numpy as np

import tf_sparse_ops as tso

PADDED_IDS = np.array([[1, 2, 2, -1], [-1, -1, -1, -1], [8, 1, -1, 3]])


def make_padded_model():
    """Returns a model that reads its table twice. Every call gives the same initial weights."""
    keras.utils.set_random_seed(0)
    ids = keras.Input((4,), dtype="int64", name="ids")
    layer = tso.layers.EmbeddingBag(9, 3, "mean", padding_id=-1)
    hidden = keras.ops.tanh(layer(ids) + layer(ids[:, 0]))
    return keras.Model(ids, tso.layers.SparseDense(1)(hidden))
