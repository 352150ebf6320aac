"""The `EmbeddingBag` layer."""

import keras
import numpy as np
import pytest
import sklearn.metrics
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.collection_model import COLLECTION_IDS, COLLECTION_WEIGHTS
from tests.testing.graphs import get_op_types
from tests.testing.tensors import to_float64
from tf_sparse_ops.layers import EmbeddingBag

RAGGED_IDS = COLLECTION_IDS["history"]
RAGGED_WEIGHTS = COLLECTION_WEIGHTS["history"]


def convert_ragged(ragged, input_format):
    if input_format == "ragged":
        return ragged
    return ragged.to_sparse() if input_format == "sparse" else ragged.to_tensor()


class EmbeddingBagTest(TestCase):
    @parameterized.parameters("dense", "ragged", "sparse")
    @pytest.mark.slow
    def test_training_resumes_exactly_after_load(self, input_format):
        input_options = {"ragged": input_format == "ragged", "sparse": input_format == "sparse"}
        ids = keras.Input((None,), dtype="int64", **input_options)
        weights = keras.Input((None,), dtype="float32", **input_options)
        pooled = EmbeddingBag(30, 4, "mean", padding_id=0)(ids, weights)
        self.assertEqual(pooled.shape, (None, 4))
        model = keras.Model([ids, weights], keras.layers.Dense(1)(pooled))
        model.compile(tso.optimizers.LazyAdam(0.1), "mse")
        batch = tuple(convert_ragged(x, input_format) for x in (RAGGED_IDS, RAGGED_WEIGHTS))
        dataset = tf.data.Dataset.from_tensors((batch, [1.0, 0.0, 2.0]))
        losses = model.fit(dataset.repeat(10), epochs=3, shuffle=False, verbose=0).history["loss"]
        self.assertLess(losses[-1], losses[0] / 2)

        model.save(path := self.make_temp_path("model.keras"))
        loaded = keras.models.load_model(path)
        model.fit(dataset, shuffle=False, verbose=0)
        loaded.fit(dataset, shuffle=False, verbose=0)
        self.assertBitwiseEqual(model.weights, loaded.weights)

    def test_weights_and_mask_zero_match_keras_embedding(self):
        embedding = keras.layers.Embedding(9, 3, mask_zero=True)
        ids = tf.constant([[1, 4, 0], [8, 0, 0]])
        expected = keras.layers.GlobalAveragePooling1D()(embedding(ids))
        options = {"mask_zero": True, "weights": embedding.get_weights()}
        self.assertAllClose(EmbeddingBag(9, 3, "mean", **options)(ids), expected)
        unpooled = EmbeddingBag(9, 3, None, **options)(ids)
        self.assertAllClose(keras.layers.GlobalAveragePooling1D()(unpooled), expected)

    def test_preserves_leading_axes_and_ids_above_float32_precision(self):
        last_id = 2**24 + 1
        model = keras.Sequential(
            [keras.Input((3, None), dtype="int64"), EmbeddingBag(last_id + 1, 1)]
        )
        self.assertEqual(model.output_shape, (None, 3, 1))
        last_row = model.weights[0][last_id]
        self.assertAllEqual(model(np.full((2, 3, 1), last_id)), np.full((2, 3, 1), last_row))

    @parameterized.parameters("mixed_float16", "mixed_bfloat16", "float16", "bfloat16", "float64")
    def test_dtype_policy_does_not_cast_table(self, policy):
        layer = EmbeddingBag(30, 4, dtype=policy)
        with tf.GradientTape() as tape:
            pooled = layer(RAGGED_IDS)
        self.assertEqual(pooled.dtype, layer.compute_dtype)
        gradient = tape.gradient(pooled, layer.embeddings)
        self.assertEqual(gradient.values.dtype, layer.variable_dtype)
        self.assertAllEqual(to_float64(gradient)[:3, 0], [0, 1, 2])
        function = tf.function(layer).get_concrete_function(RAGGED_IDS)
        self.assertNoCommonElements(get_op_types(function), ["ReadVariableOp", "Cast"])

    @pytest.mark.slow
    def test_bfloat16_table_reaches_auc_of_float32_table(self):
        ids = self.rng.integers(0, 500, (30_000, 8))
        labels = self.rng.normal(size=500)[ids].sum(1) + self.rng.logistic(size=len(ids)) > 0
        train_count = 25_000

        def train_and_compute_auc(dtype):
            # Weights start at 1, where rounding to nearest would discard most of the updates.
            initializer = keras.initializers.Constant(1.0)
            layer = EmbeddingBag(500, 1, dtype=dtype, embeddings_initializer=initializer)
            model = keras.Sequential(
                [keras.Input((8,), dtype="int64"), layer, keras.layers.Rescaling(1, -8)]
            )
            loss = keras.losses.BinaryCrossentropy(from_logits=True)
            model.compile(tso.optimizers.SGD(0.25), loss, steps_per_execution=49)
            model.fit(ids[:train_count], labels[:train_count], batch_size=128, epochs=10, verbose=0)
            return sklearn.metrics.roc_auc_score(labels[train_count:], model(ids[train_count:]))

        float32_auc = train_and_compute_auc("float32")
        self.assertGreater(float32_auc, 0.85)
        self.assertNear(train_and_compute_auc("bfloat16"), float32_auc, 0.005)
