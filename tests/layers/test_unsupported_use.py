"""The layers reject other quantization modes, Keras 2 models and other Keras backends."""

from unittest import mock

import keras
import numpy as np
import tf_keras
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tf_sparse_ops.layers import EmbeddingBag, EmbeddingBagCollection, Feature, SparseDense, Table

LAYER_FACTORIES = [
    lambda **options: EmbeddingBag(9, 4, **options),
    lambda **options: EmbeddingBagCollection(
        {"items": Table(9, 4)}, {"item": Feature("items")}, **options
    ),
    lambda **options: SparseDense(4, binary=True, **options),
]


class UnsupportedUseTest(TestCase):
    @parameterized.parameters(*LAYER_FACTORIES)
    def test_float8_quantization_raises_not_implemented_error(self, make_layer):
        message = "cannot be quantized with mode='float8'"
        with self.assertRaisesRegex(NotImplementedError, message):
            make_layer(dtype="float8_from_float32")
        layer = make_layer()
        layer.build((None, 9))
        with self.assertRaisesRegex(NotImplementedError, message):
            layer.quantize("float8")
        with self.assertRaisesRegex(NotImplementedError, message):
            layer.dtype_policy = "float8_from_float32"
        self.assertIsNone(layer.quantization_mode)

    @parameterized.parameters("call", "train_step", "functional")
    def test_call_from_keras2_model_raises_type_error(self, call_site):
        layer = EmbeddingBag(9, 1)
        ids = np.ones((2, 2), int)

        class Keras2Model(tf_keras.Model):
            def call(self, inputs):
                return layer(inputs)

            def train_step(self, data):
                if call_site == "train_step":
                    return {"loss": layer(data[0])}
                return super().train_step(data)

        model = Keras2Model()
        model.compile("sgd", "mse")
        with self.assertRaisesRegex(TypeError, "(?s)Keras 3 layer.*tso.embedding_bag"):
            if call_site == "functional":
                layer(tf_keras.Input((2,)))
            else:
                model.fit(ids, ids, verbose=0)
        self.assertEqual(layer(ids).shape, (2, 1))

    @parameterized.product(
        constructor=[*LAYER_FACTORIES, tso.optimizers.SGD], backend=["torch", "jax"]
    )
    def test_non_tensorflow_backend_raises_runtime_error(self, constructor, backend):
        with (
            mock.patch.object(keras.backend, "backend", return_value=backend),
            self.assertRaisesRegex(RuntimeError, f"'{backend}'.*KERAS_BACKEND=tensorflow"),
        ):
            constructor()
