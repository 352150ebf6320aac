"""Trains a small model to check the installed tf_sparse_ops. Imports nothing from `tests`."""

import keras
import numpy as np

import tf_sparse_ops as tso

ids = np.random.default_rng(0).integers(0, 100, (256, 5))
model = keras.Sequential([keras.Input((5,), dtype="int64"), tso.layers.EmbeddingBag(100, 19)])
model.compile(tso.optimizers.Adagrad(5.0), "mse")
losses = model.fit(ids, np.ones((256, 19)), batch_size=64, epochs=3, verbose=0).history["loss"]
assert losses[-1] < losses[0] / 10, f"The loss must decrease by a factor of 10; got {losses}."
assert len(tso.unique(ids.ravel()).y) == len(np.unique(ids))
print("Trained with", tso.library_path(), tso.build_info())
