"""Files of earlier releases must load, and their next training step must match that release's.

To add a release's files, run this with that release installed:
`python -m tests.compatibility.test_stored_files tests/stored/<version>`.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.parameters import ALL_CASES
from tests.testing.paths import STORED_FILES_DIRECTORY
from tests.testing.tensors import to_float64
from tf_sparse_ops.layers import EmbeddingBagCollection, Feature, Table

IDS = tf.constant([[1, 4, 4], [0, 2, -1]], tf.int64)
WORDS = tf.SparseTensor([[0, 1], [0, 3], [1, 3]], [1.0, 2.0, 3.0], [2, 5])
LABELS = tf.constant([1.0, 0.0])


def make_compiled_model(apply_layers, optimizer):
    """Adds a dense output layer to the list of tensors that `apply_layers(ids, words)` returns."""
    ids = keras.Input((3,), dtype="int64")
    words = keras.Input((5,), sparse=True)
    features = keras.layers.Concatenate()(apply_layers(ids, words))
    model = keras.Model([ids, words], keras.layers.Dense(1)(features))
    model.compile(optimizer, "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def apply_collection(tables, ids):
    """Looks up `ids` in each of `tables`, through one collection."""
    features = {name: Feature(name, padding_id=-1) for name in tables}
    return EmbeddingBagCollection(tables, features, concatenate=True)(dict.fromkeys(tables, ids))


def make_basic_model():
    def apply_layers(ids, words):
        features = {"f": Feature("t", "mean", -1)}
        return [
            EmbeddingBagCollection({"t": Table(5, 2)}, features, concatenate=True)({"f": ids}),
            tso.layers.EmbeddingBag(5, 2, padding_id=-1)(ids),
            tso.layers.SparseDense(2)(words),
        ]

    return make_compiled_model(apply_layers, tso.optimizers.LazyAdam(0.1, per_row_steps=True))


def make_frozen_table_model(optimizer=None):
    """The tables have equal shapes and are not in alphabetical order. The first is frozen."""

    def apply_layers(ids, words):
        tables = {"z": Table(5, 2, trainable=False), "u": Table(5, 2), "i": Table(5, 2)}
        return [apply_collection(tables, ids), tso.layers.SparseDense(2)(words)]

    if optimizer is None:
        optimizer = tso.optimizers.Adagrad(0.1, use_ema=True, gradient_accumulation_steps=2)
    return make_compiled_model(apply_layers, optimizer)


def make_multi_optimizer_model():
    optimizers = {".*/u.*": tso.optimizers.Adagrad(0.1), ".*/i": tso.optimizers.SGD(0.1, 0.5)}
    optimizer_map = keras.optimizers.OptimizerMap(keras.optimizers.Adam(0.1), optimizers)
    return make_frozen_table_model(keras.optimizers.MultiOptimizer(optimizer_map))


def make_dynamic_model():
    def apply_layers(ids, words):
        tables = {"d": tso.layers.DynamicTable(2, shards=2), "t": Table(5, 2)}
        return [
            apply_collection(tables, ids),
            # Most keys reach `min_count` in the step after the files are written.
            tso.layers.DynamicEmbeddingBag(2, "mean", min_count=4)(ids),
            tso.layers.SparseDense(2)(words),
        ]

    return make_compiled_model(apply_layers, tso.optimizers.LazyAdam(0.1, use_ema=True))


def make_quantized_model():
    def apply_layers(ids, words):
        bag = tso.layers.EmbeddingBag(5, 7, padding_id=-1)
        dynamic_bag = tso.layers.DynamicEmbeddingBag(7)
        dense = tso.layers.SparseDense(7)
        outputs = [bag(ids), dynamic_bag(ids), dense(words)]
        dynamic_bag(IDS, training=True)
        bag.quantize("int8")
        dynamic_bag.quantize("int4")
        dense.quantize("int4")
        return outputs

    return make_compiled_model(apply_layers, tso.optimizers.Adagrad(0.1))


# By subdirectory of a release. Earlier releases have only the first entries.
MODEL_FACTORIES = {
    ".": make_basic_model,
    "frozen_table": make_frozen_table_model,
    "keras_optimizer": lambda: make_frozen_table_model(keras.optimizers.Adam(0.1)),
    "dynamic": make_dynamic_model,
    "quantized": make_quantized_model,
}


def train_and_predict(model):
    model.train_on_batch((IDS, WORDS), LABELS)
    return model((IDS, WORDS)).numpy()


def make_training_module(model):
    """Returns a module whose `step` function is the equivalent of `train_and_predict`."""

    @tf.function(input_signature=[])
    def run_step():
        with tf.GradientTape() as tape:
            loss = keras.losses.MeanSquaredError()(LABELS, model((IDS, WORDS)))
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables))
        return model((IDS, WORDS))

    module = tf.Module()
    module.step = run_step
    module.state = [variable.value for variable in model.variables + model.optimizer.variables]
    return module


class LearnedWeightsModule(tf.Module):
    """Two tables with a fused gradient, and two whose lookups have learned weights.

    The stored SavedModels fix the names of the attributes and of the `tf.function` methods.
    """

    def __init__(self):
        self.tables = [tf.Variable(tf.random.normal([5, 2])) for _ in range(4)]
        self.weights = tf.Variable([1.0, 2.0, 3.0])
        optimizer = tso.optimizers.Adagrad(0.1)
        optimizer.build([*self.tables, self.weights])
        self.state = [variable.value for variable in optimizer.variables]
        self.apply_gradients = lambda gradients: optimizer.apply(gradients)

    def compute_loss(self):
        pooled = [
            tso.embedding_bag(self.tables[0], IDS, padding_id=-1),
            tso.binary_sparse_dense_matmul(WORDS, self.tables[1]),
            tso.embedding_bag(self.tables[2], IDS, [self.weights] * 2, "sqrtn", -1),
            tso.sparse_dense_matmul(WORDS.with_values(self.weights * 1), self.tables[3]),
        ]
        return tf.reduce_sum(tf.sin(tf.add_n(pooled)))

    @tf.function(input_signature=[])
    def nested_loss(self):
        return self.compute_loss()

    @tf.function(input_signature=[])
    def step(self):
        with tf.GradientTape() as tape:
            loss = self.compute_loss()
        self.apply_gradients(tape.gradient(loss, [*self.tables, self.weights]))
        return self.compute_loss()

    @tf.function(input_signature=[])
    def saliency(self):
        with tf.GradientTape() as tape:
            loss = self.nested_loss()
        return tf.reduce_sum(tape.gradient(loss, self.weights) ** 2)


def differentiate_and_train(module):
    """Returns two gradients of a loaded `LearnedWeightsModule` and two steps' losses, flattened."""
    results = []
    for function in (module.nested_loss, module.saliency):
        with tf.GradientTape() as tape:
            value = function()
        results += tape.gradient(value, [*module.tables, module.weights])
    results += [module.step(), module.step()]
    return np.concatenate([to_float64(result).ravel() for result in results])


def write_release_files(release_directory):
    for name, make_model in MODEL_FACTORIES.items():
        directory = release_directory / name
        directory.mkdir(parents=True)
        model = make_model()
        for _ in range(3):
            train_and_predict(model)
        model.save(directory / "model.keras")
        model.save_weights(directory / "model.weights.h5")
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(directory / "checkpoint")
        if name in (".", "dynamic", "quantized"):
            tf.saved_model.save(make_training_module(model), directory / "saved_model")
        np.save(directory / "expected.npy", train_and_predict(model))

    directory = release_directory / "routed"
    directory.mkdir()
    model = make_multi_optimizer_model()
    train_and_predict(model)
    model.save(directory / "model.keras")
    np.save(directory / "expected.npy", train_and_predict(model))

    directory = release_directory / "learned_weights"
    tf.saved_model.save(LearnedWeightsModule(), directory)
    np.save(directory / "expected.npy", differentiate_and_train(tf.saved_model.load(directory)))


def find_stored_files(pattern):
    """Returns a named test case for each stored file that matches `pattern`."""
    paths = sorted(STORED_FILES_DIRECTORY.glob(f"**/{pattern}"))
    return [(f"_{path.parent.relative_to(STORED_FILES_DIRECTORY)}", path) for path in paths]


def make_model_for_file(path):
    """Returns a new model with the architecture of the stored file at `path`."""
    _version, *subdirectories = path.parent.relative_to(STORED_FILES_DIRECTORY).parts
    return MODEL_FACTORIES[str(Path(*subdirectories))]()


class StoredFilesTest(TestCase):
    def assertMatchesRelease(self, actual, path):
        self.assertAllClose(actual, np.load(path.with_name("expected.npy")))

    @parameterized.named_parameters(find_stored_files("model.keras"))
    def test_training_resumes_from_keras_file(self, path):
        model = keras.saving.load_model(path)
        model.run_eagerly = not ALL_CASES  # Tracing takes longer than the step.
        self.assertMatchesRelease(train_and_predict(model), path)

    @parameterized.named_parameters(find_stored_files("model.keras"))
    @pytest.mark.slow
    def test_training_resumes_from_resaved_keras_file(self, path):
        resaved_path = self.make_temp_path("resaved.keras")
        keras.saving.load_model(path).save(resaved_path)
        self.assertMatchesRelease(train_and_predict(keras.saving.load_model(resaved_path)), path)

    @parameterized.named_parameters(find_stored_files("model.weights.h5"))
    @pytest.mark.slow
    def test_training_resumes_from_weights_file(self, path):
        model = make_model_for_file(path)
        model.load_weights(path)
        self.assertMatchesRelease(train_and_predict(model), path)

    @parameterized.named_parameters(find_stored_files("checkpoint.index"))
    def test_training_resumes_from_checkpoint(self, path):
        model = make_model_for_file(path)
        model.run_eagerly = not ALL_CASES
        checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
        checkpoint.read(path.with_suffix("")).assert_consumed()
        self.assertMatchesRelease(train_and_predict(model), path)

    @parameterized.named_parameters(find_stored_files("saved_model"))
    def test_training_resumes_from_saved_model(self, path):
        module = tf.saved_model.load(path)  # Owns the variables, so it must outlive the call.
        self.assertMatchesRelease(module.step(), path)

    @parameterized.named_parameters(find_stored_files("learned_weights/saved_model.pb"))
    @pytest.mark.slow
    def test_saved_model_with_learned_weights_is_differentiable(self, path):
        self.assertMatchesRelease(differentiate_and_train(tf.saved_model.load(path.parent)), path)


if __name__ == "__main__":
    write_release_files(Path(sys.argv[1]))
