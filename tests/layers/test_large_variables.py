"""Large tables, which are initialized in a graph and loaded in chunks, match those of Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.strategies import get_mirrored_strategy
from tests.testing.tensors import to_float64

# More than 2**22 elements, and not a multiple of the chunk size.
TABLE_SHAPE = (130_001, 33)


def make_model(
    layer_class=tso.layers.EmbeddingBag, optimizer_module=tso.optimizers, dtype="float32"
):
    layer = layer_class(*TABLE_SHAPE, dtype=dtype)
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    model.compile(optimizer_module.Adagrad(0.1), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


class LargeVariablesTest(TestCase):
    @parameterized.parameters("RandomUniform", "RandomNormal", "TruncatedNormal", "GlorotUniform")
    @pytest.mark.slow
    def test_initial_values_match_keras(self, initializer_name):
        initializer = getattr(keras.initializers, initializer_name)(seed=7)
        layer = tso.layers.EmbeddingBag(*TABLE_SHAPE, embeddings_initializer=initializer)
        layer.build()
        self.assertWithinRoundingError(
            layer.embeddings, initializer(TABLE_SHAPE), "float32", operation_count=0.1
        )

    @parameterized.product(dtype=["float32", "bfloat16"], is_saved_by_keras=[False, True])
    def test_weights_file_is_compatible_with_keras(self, dtype, is_saved_by_keras):
        # Keras locates a layer in a weights file by the name of its class.
        renamed_embedding = type("EmbeddingBag", (keras.layers.Embedding,), {})
        source = make_model(dtype=dtype)
        target = make_model(renamed_embedding, keras.optimizers, dtype)
        if is_saved_by_keras:
            source, target = target, source
        accumulator = source.optimizer.variables[-1]
        accumulator.assign(tf.cast(self.rng.integers(0, 99, TABLE_SHAPE), accumulator.dtype))
        source.save_weights(path := self.make_temp_path("model.weights.h5"))
        target.load_weights(path)
        self.assertBitwiseEqual(target.weights, source.weights)
        loaded_accumulator = target.optimizer.variables[-1]
        self.assertTrue(np.array_equal(to_float64(loaded_accumulator), to_float64(accumulator)))

    @parameterized.parameters("model.keras", "model.weights.h5", "model.weights.json")
    @pytest.mark.slow
    def test_load_assigns_each_replica_and_preserves_earlier_reads(self, file_name):
        source = make_model()
        path = self.make_temp_path(file_name)
        if file_name.endswith(".keras"):
            source.save(path)
        else:
            source.save_weights(path, max_shard_size=0.03 if file_name.endswith(".json") else None)
        with get_mirrored_strategy().scope():
            target = make_model()
        replicas = target.weights[0].value.values
        earlier_read = replicas[0].read_value()
        earlier_values = replicas[0].numpy()
        target.load_weights(path)
        self.assertBitwiseEqual(earlier_read, earlier_values)
        self.assertBitwiseEqual(replicas, source.weights * 2)
