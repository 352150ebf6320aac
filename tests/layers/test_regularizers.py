"""Regularizers that the layers apply to the whole table."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.execution_modes import EXECUTION_MODES, wrap_for_mode
from tests.testing.graphs import run_and_get_op_types
from tests.testing.parameters import FLOAT_DTYPES
from tests.testing.regularization import ID_BATCHES, L1_FACTOR, L2_FACTOR
from tests.testing.tensors import to_float64
from tf_sparse_ops.layers import EmbeddingBag


class TableRegularizerTest(TestCase):
    @parameterized.product(
        regularizer=["l1", "l2", keras.regularizers.L1L2(0.1, 0.2)], mode=EXECUTION_MODES
    )
    def test_loss_and_two_derivatives_match_keras(self, regularizer, mode):
        values = self.make_random_array((300, 37)) * (self.rng.random((300, 37)) < 0.9)

        def compute_derivatives(layer):
            with tf.GradientTape() as outer_tape:
                with tf.GradientTape() as inner_tape:
                    (penalty,) = layer.losses
                    loss = tf.sqrt(penalty)
                gradient = inner_tape.gradient(loss, layer.embeddings)
            return loss, gradient, outer_tape.gradient(gradient, layer.embeddings)

        options = {"embeddings_regularizer": regularizer, "weights": [values]}
        layer = EmbeddingBag(300, 37, **options)
        results = wrap_for_mode(mode, lambda: compute_derivatives(layer))()
        expected_results = compute_derivatives(keras.layers.Embedding(300, 37, **options))
        for actual, expected in zip(results, expected_results, strict=True):
            self.assertWithinRoundingError(actual, expected, "float32", operation_count=64)

    @parameterized.parameters(*FLOAT_DTYPES)
    def test_loss_and_gradient_match_numpy_on_each_simd_target(self, dtype):
        regularizer = keras.regularizers.L1L2(L1_FACTOR, L2_FACTOR)
        layer = EmbeddingBag(4001, 37, embeddings_regularizer=regularizer, dtype=dtype)
        layer.build()
        table = to_float64(layer.embeddings)
        expected_loss = np.sum(L1_FACTOR * np.abs(table) + L2_FACTOR * table * table)
        expected_gradient = L1_FACTOR * np.sign(table) + 2 * L2_FACTOR * table
        for _ in self.iterate_simd_targets():
            with tf.GradientTape() as tape:
                (loss,) = layer.losses
            gradient = tape.gradient(loss, layer.embeddings)
            self.assertWithinRoundingError(loss, expected_loss, loss.dtype)
            self.assertWithinRoundingError(gradient, expected_gradient, dtype)

    def test_training_step_matches_keras_without_densifying_slices(self):
        def make_model(layer_class, optimizer_module):
            layer = layer_class(9, 2, embeddings_regularizer="l2", embeddings_initializer="ones")
            model = keras.Sequential([keras.Input((), dtype="int64"), layer])
            model.compile(optimizer_module.Adagrad(0.5), "mse")
            return model

        batch = (ID_BATCHES.ravel(), np.zeros((12, 2)))
        reference = make_model(keras.layers.Embedding, keras.optimizers)
        reference.train_on_batch(*batch)
        model = make_model(EmbeddingBag, tso.optimizers)
        self.assertNotIn("UnsortedSegmentSum", run_and_get_op_types(model.train_on_batch, *batch))
        self.assertWithinRoundingError(model.weights[0], reference.weights[0], "float32")

    def test_zero_factor_keeps_gradient_sparse(self):
        layer = EmbeddingBag(9, 2, embeddings_regularizer=keras.regularizers.L2(0.0))
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(ID_BATCHES)) + sum(layer.losses)
        self.assertIsInstance(tape.gradient(loss, layer.embeddings), tf.IndexedSlices)
        self.assertEqual(layer.get_config()["embeddings_regularizer"]["config"], {"l2": 0})
