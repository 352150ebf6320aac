"""The `SparseDense` layer."""

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.execution_modes import EXECUTION_MODES, wrap_for_mode
from tests.testing.parameters import parameterize_sampled_product, select_pairwise_cases
from tests.testing.tensors import to_float64
from tf_sparse_ops.layers import SparseDense

# A dense batch of this shape would not fit in memory.
BATCH_SIZE = 4096
FEATURE_COUNT = 2**22


@keras.saving.register_keras_serializable(__name__)
class SubclassedModel(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.linear = SparseDense(1)

    def call(self, inputs):
        return self.linear(inputs)


def make_model(model_type):
    if model_type == "subclassed":
        return SubclassedModel()
    inputs = keras.Input((FEATURE_COUNT,), sparse=True)
    if model_type == "functional":
        return keras.Model(inputs, SparseDense(1, binary=True)(inputs))
    return keras.Sequential([inputs, SparseDense(1)])


class SparseDenseTest(TestCase):
    @parameterized.parameters(
        select_pairwise_cases([[(6, 9), (2, 3, 9), (2, 1, 3, 9)], [False, True], EXECUTION_MODES])
    )
    def test_output_matches_numpy(self, shape, binary, mode):
        values = self.make_random_array(shape, "float64") * (self.rng.random(shape) < 0.3)
        layer = SparseDense(4, "tanh", binary=binary, bias_initializer="ones")
        layer.build(shape)
        expected = np.tanh((values != 0 if binary else values) @ to_float64(layer.kernel) + 1)
        for inputs in (tf.sparse.from_dense(values), tf.constant(values)):
            self.assertWithinRoundingError(wrap_for_mode(mode, layer)(inputs), expected, "float32")

    def test_activation_can_be_set_to_none(self):
        layer = SparseDense(1, "relu", kernel_initializer="ones")
        layer.activation = None
        self.assertAllEqual(layer(tf.sparse.from_dense([[-2.0, 0]])), [[-2]])

    def test_out_of_range_leading_index_raises_invalid_argument_error(self):
        inputs = tf.SparseTensor([[0, 3, 0]], [1.0], [2, 3, 4])
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, r"linear.*shape.*\[3\]"):
            SparseDense(1, name="linear")(inputs)

    def test_dense_keras_input_warns(self):
        with self.assertWarnsRegex(UserWarning, r"keras.Input\(\(5,\), sparse=True\)"):
            keras.Sequential([SparseDense(1)]).build((None, 5))

    @parameterized.parameters("mixed_float16", "mixed_bfloat16")
    def test_mixed_precision_casts_only_output(self, policy):
        layer = SparseDense(2, dtype=policy)
        with tf.GradientTape() as tape:
            output = layer(tf.sparse.from_dense(tf.eye(3)))
        self.assertEqual(output.dtype, layer.compute_dtype)
        self.assertEqual(tape.gradient(output, layer.kernel).values.dtype, tf.float32)

    @parameterize_sampled_product(
        model_type=["sequential", "functional", "subclassed"], data_source=["scipy", "dataset"]
    )
    @pytest.mark.slow
    def test_training_resumes_exactly_after_load(self, model_type, data_source):
        labels = self.rng.integers(0, 2, BATCH_SIZE)
        rows = np.arange(BATCH_SIZE)
        columns = self.rng.integers(0, 50, BATCH_SIZE) * 1000 + labels
        shape = (BATCH_SIZE, FEATURE_COUNT)
        if data_source == "scipy":
            matrix = scipy.sparse.csr_matrix((np.ones(BATCH_SIZE), (rows, columns)), shape)
            fit_options = {"x": matrix, "y": labels, "batch_size": BATCH_SIZE}
        else:
            matrix = tf.SparseTensor(np.stack([rows, columns], 1), tf.ones(BATCH_SIZE), shape)
            dataset = tf.data.Dataset.from_tensor_slices((matrix, labels))
            fit_options = {"x": dataset.batch(BATCH_SIZE).cache()}
        fit_options |= {"shuffle": False, "verbose": 0}

        model = make_model(model_type)
        learning_rate = keras.optimizers.schedules.ExponentialDecay(1.0, 10, 0.9)
        optimizer = tso.optimizers.ProximalAdagrad(learning_rate, 1e-4, 1e-5)
        model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True))
        losses = model.fit(epochs=5, **fit_options).history["loss"]
        self.assertLess(losses[-1], losses[0] * 0.8)

        model.save(path := self.make_temp_path("model.keras"))
        loaded = keras.models.load_model(path)
        model.fit(epochs=2, **fit_options)
        loaded.fit(epochs=2, **fit_options)
        self.assertBitwiseEqual(loaded.weights, model.weights)
        self.assertBitwiseEqual(loaded.optimizer.variables, model.optimizer.variables)
