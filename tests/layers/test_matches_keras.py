"""After saving, copying or exporting, a model matches its equivalent in built-in Keras layers."""

import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.parameters import select_pairwise_cases
from tf_sparse_ops.layers import EmbeddingBag, EmbeddingBagCollection, Feature, SparseDense, Table

register_serializable = keras.saving.register_keras_serializable(__name__)
IDS = np.array([[1, 1, 3], [0, 3, 5], [8, 2, 2], [4, 7, 1]])
LABELS = np.array([1.0, 0, 2, 1])
LAYER_TYPES = ["EmbeddingBag", "collection", "SparseDense"]
MODEL_TYPES = ["Sequential", "Sequential without Input", "functional", "subclassed", "nested"]


@register_serializable
class ConcatenatedMeans(keras.Layer):
    """Concatenates the mean rows of `table_count` tables. The reference uses `Embedding`."""

    def __init__(self, table_count, is_reference, **kwargs):
        super().__init__(**kwargs)
        self.table_count = table_count
        self.is_reference = is_reference
        self.table_names = ["users", "items"][:table_count]
        if is_reference:
            self.sublayers = [keras.layers.Embedding(9, 2) for _ in self.table_names]
        else:
            tables = {name: Table(9, 2) for name in self.table_names}
            features = {name: Feature(name, "mean") for name in self.table_names}
            self.sublayers = [EmbeddingBagCollection(tables, features, concatenate=True)]
        for layer in self.sublayers:
            layer.trainable = self.trainable

    def build(self, input_shape):
        for layer in self.sublayers:
            layer.build(None)

    def call(self, ids):
        if self.is_reference:
            means = [keras.ops.mean(embedding(ids), 1) for embedding in self.sublayers]
            return keras.ops.concatenate(means, 1)
        (collection,) = self.sublayers
        return collection(dict.fromkeys(self.table_names, ids))

    def get_config(self):
        config = {"table_count": self.table_count, "is_reference": self.is_reference}
        return super().get_config() | config


@register_serializable
class SubclassedModel(keras.Model):
    def __init__(self, layer_type, is_reference, **kwargs):
        super().__init__(**kwargs)
        self.layer_type = layer_type
        self.is_reference = is_reference
        self.lookup = make_lookup_layer(layer_type, is_reference)
        self.head = keras.layers.Dense(1)

    def call(self, inputs):
        return self.head(self.lookup(inputs))

    def get_config(self):
        config = {"layer_type": self.layer_type, "is_reference": self.is_reference}
        return super().get_config() | config


def make_lookup_layer(layer_type, is_reference):
    if layer_type == "SparseDense":
        return keras.layers.Dense(2) if is_reference else SparseDense(2)
    if layer_type == "EmbeddingBag" and not is_reference:
        return EmbeddingBag(9, 2, "mean")
    return ConcatenatedMeans(2 if layer_type == "collection" else 1, is_reference)


def make_batch(layer_type):
    if layer_type == "SparseDense":
        return tf.sparse.from_dense(tf.reduce_sum(tf.one_hot(IDS, 9), 1))
    return tf.constant(IDS)


def make_model(layer_type, model_type, is_reference):
    """Returns a built and compiled model with random weights."""
    if layer_type == "SparseDense":
        inputs = keras.Input((9,), sparse=True)
    else:
        inputs = keras.Input((3,), dtype="int64")
    lookup = make_lookup_layer(layer_type, is_reference)
    head = keras.layers.Dense(1)
    if model_type == "subclassed":
        model = SubclassedModel(layer_type, is_reference)
    elif model_type == "functional":
        model = keras.Model(inputs, head(lookup(inputs)))
    elif model_type == "nested":
        model = keras.Model(inputs, keras.Sequential([lookup, head])(inputs))
    elif model_type == "Sequential":
        model = keras.Sequential([inputs, lookup, head])
    else:
        model = keras.Sequential([lookup, head])
    model(make_batch(layer_type))
    return compile_model(model)


def make_trained_model(layer_type, model_type, is_reference):
    """Returns a model after one training step from deterministic weights."""
    model = make_model(layer_type, model_type, is_reference)
    for index, weight in enumerate(model.weights):
        weight.assign(np.cos(np.arange(np.prod(weight.shape)) + index).reshape(weight.shape))
    train_one_step(model, layer_type, is_reference)
    return model


def train_one_step(model, layer_type, is_reference):
    model.run_eagerly = is_reference  # For one step, this is faster than tracing.
    model.train_on_batch(make_batch(layer_type), LABELS)


def compile_model(model):
    model.compile(tso.optimizers.Adagrad(0.5), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def find_lookup_layer(model):
    layer = next(layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer))
    return find_lookup_layer(layer) if isinstance(layer, keras.Model) else layer


# Each of the following takes a model, a temporary path and a function that builds a model of the
# same architecture, and returns a copy of the model.
def copy_by_keras_file(model, path, make_target):
    model.save(path + ".keras")
    return keras.saving.load_model(path + ".keras")


def copy_by_weights_file(model, path, make_target):
    target = make_target()
    model.save_weights(path + ".weights.h5")
    target.load_weights(path + ".weights.h5")
    return target


def copy_by_checkpoint(model, path, make_target):
    target = make_target()
    tf.train.Checkpoint(model=model).write(path)
    tf.train.Checkpoint(model=target).read(path).assert_existing_objects_matched()
    return target


def copy_by_clone_model(model, path, make_target):
    clone = keras.models.clone_model(model)
    if not clone.built:
        clone.build_from_config(model.get_build_config())
    clone.set_weights(model.get_weights())
    return compile_model(clone)


def copy_with_frozen_lookup(model, path, make_target):
    find_lookup_layer(model).trainable = False
    loaded = copy_by_keras_file(compile_model(model), path, make_target)
    if not isinstance(loaded, SubclassedModel):  # Its constructor creates trainable layers.
        assert not any(weight.trainable for weight in find_lookup_layer(loaded).weights)
    return loaded


def copy_with_unfrozen_lookup(model, path, make_target):
    loaded = copy_with_frozen_lookup(model, path, make_target)
    find_lookup_layer(loaded).trainable = True
    return compile_model(loaded)


COPY_METHODS = {
    ".keras": copy_by_keras_file,
    ".weights.h5": copy_by_weights_file,
    "Checkpoint": copy_by_checkpoint,
    "pickle": lambda model, *_: pickle.loads(pickle.dumps(model)),
    "deepcopy": lambda model, *_: copy.deepcopy(model),
    "clone_model": copy_by_clone_model,
    "frozen": copy_with_frozen_lookup,
    "frozen and unfrozen": copy_with_unfrozen_lookup,
}
EXPORT_METHODS = {
    "model.export": lambda model, path, _: model.export(path, verbose=False),
    "tf.saved_model.save": lambda model, path, _: tf.saved_model.save(model, path),
    "tso.export": lambda model, path, spec: tso.export(model, path, input_signature=spec),
    "stock_ops": lambda model, path, spec: tso.export(model, path, True, input_signature=spec),
}


def select_named_cases(methods):
    cases = select_pairwise_cases([LAYER_TYPES, MODEL_TYPES, list(methods)])
    return [(str(case), *case) for case in cases]


@pytest.mark.slow
@pytest.mark.timeout(60)
class MatchesKerasTest(TestCase):
    @parameterized.named_parameters(select_named_cases(COPY_METHODS))
    # `clone_model` drops `sparse=True` from the inputs.
    @pytest.mark.filterwarnings("ignore:The Input of layer .* has sparse=False")
    def test_training_resumes_after_copy(self, layer_type, model_type, method):
        def copy_and_train(is_reference):
            model = COPY_METHODS[method](
                make_trained_model(layer_type, model_type, is_reference),
                self.make_temp_path("model"),
                lambda: make_model(layer_type, model_type, is_reference),
            )
            train_one_step(model, layer_type, is_reference)
            return [model(make_batch(layer_type)), *model.weights, *model.optimizer.variables]

        results = copy_and_train(is_reference=False)
        expected_results = copy_and_train(is_reference=True)
        for actual, expected in zip(results, expected_results, strict=True):
            self.assertWithinRoundingError(actual, expected, "float32", operation_count=64)

    @parameterized.named_parameters(select_named_cases(EXPORT_METHODS))
    def test_exported_model_matches_reference(self, layer_type, model_type, method):
        batch = make_batch(layer_type)
        if layer_type == "SparseDense":
            batch = tf.sparse.to_dense(batch)
        model = make_trained_model(layer_type, model_type, is_reference=False)
        path = self.make_temp_path("model")
        EXPORT_METHODS[method](model, path, tf.TensorSpec([None, batch.shape[1]], batch.dtype))

        loaded = tf.saved_model.load(path)
        serve = loaded.signatures["serving_default"]
        ((input_name, input_spec),) = serve.structured_input_signature[1].items()
        (actual,) = serve(**{input_name: tf.cast(batch, input_spec.dtype)}).values()
        expected = make_trained_model(layer_type, model_type, is_reference=True)(batch)
        self.assertWithinRoundingError(actual, expected, "float32", operation_count=64)
