"""`take_regularizers` moves the regularizers of tables from the layers to the optimizer."""

import warnings

import keras
import numpy as np
import pytest
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.parameters import parameterize_sampled_product
from tests.testing.regularization import ID_BATCHES
from tf_sparse_ops.layers import EmbeddingBag, EmbeddingBagCollection, Feature, SparseDense, Table


@keras.saving.register_keras_serializable("tests")
class RegularizedModel(keras.Model):
    """Has four tables whose regularizer can be taken, and two regularizers that cannot."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.nested = keras.Sequential([keras.layers.Embedding(9, 2, embeddings_regularizer="l2")])
        self.bag = EmbeddingBag(9, 2, embeddings_regularizer="l1")
        tables = {
            "a": Table(9, 2, embeddings_regularizer=keras.regularizers.L1L2(0.1, 0.2)),
            "b": Table(9, 2, embeddings_regularizer="orthogonal_regularizer"),
        }
        features = {name: Feature(name) for name in tables}
        self.collection = EmbeddingBagCollection(tables, features, concatenate=True)
        self.linear = SparseDense(2, kernel_regularizer="l2")
        self.head = keras.layers.Dense(1, kernel_regularizer="l2")

    def call(self, ids):
        outputs = [self.nested(ids)[:, 0], self.bag(ids), self.collection({"a": ids, "b": ids})]
        outputs.append(self.linear(keras.ops.cast(ids, "float32")))
        return self.head(keras.ops.concatenate(outputs, 1))


def make_two_table_model():
    """Returns a model and its layer "a", which has an L2 of 0.5. The layer "b" has none."""
    table = keras.layers.Embedding(
        9, 1, embeddings_regularizer=keras.regularizers.L2(0.5), name="a"
    )
    other_table = keras.layers.Embedding(9, 1, name="b")
    ids = keras.Input((3,), dtype="int64")
    return keras.Model(ids, keras.ops.sum(table(ids) + other_table(ids), 1)), table


def train_model(model):
    for ids in ID_BATCHES:
        model.train_on_batch(ids[None], np.ones(1))


def take_regularizers_and_train(model):
    model.compile(tso.optimizers.SGD(), "mse")
    model.optimizer.take_regularizers(model)
    train_model(model)


def get_strengths(optimizer):
    """Returns (l1, l2) for each lazy regularizer."""
    configs = optimizer.get_config().get("regularizers", ())
    return [(round(config["l1"], 6), config["l2"]) for config in configs]


class TakeRegularizersTest(TestCase):
    def save_and_load(self, model, **options):
        model.save(path := self.make_temp_path("model.keras"))
        return keras.saving.load_model(path, **options)

    @parameterize_sampled_product(
        is_functional=[False, True],
        stage=["unbuilt", "built", "trained"],
        scales_loss=[False, True],
    )
    @pytest.mark.slow
    @pytest.mark.filterwarnings("ignore:Skipping variable loading")  # If there are no slots yet.
    def test_table_regularizers_move_and_persist_after_load(
        self, is_functional, stage, scales_loss
    ):
        model = RegularizedModel()
        if is_functional:
            ids = keras.Input((3,), dtype="int64")
            model = keras.Model(ids, model.call(ids))
        elif stage != "unbuilt":
            model(ID_BATCHES)
        optimizer = inner_optimizer = tso.optimizers.Adagrad(0.1)
        if scales_loss:
            optimizer = tso.optimizers.LossScaleOptimizer(inner_optimizer, 4.0)
        optimizer.take_regularizers(model)
        model.compile(optimizer, "mse")
        if stage == "trained":
            train_model(model)
        else:
            model(ID_BATCHES)
        self.assertLen(model.losses, 2)
        loaded = self.save_and_load(model)
        self.assertLen(loaded.losses, 2)
        train_model(model)
        train_model(loaded)
        self.assertBitwiseEqual(
            [loaded.weights, loaded.optimizer.variables], [model.weights, optimizer.variables]
        )
        expected = [(0, 0.01), (0.01, 0), (0.1, 0.2), (0, 0.01)]
        self.assertCountEqual(get_strengths(inner_optimizer), expected)

    @pytest.mark.filterwarnings("ignore:Skipping variable loading")
    def test_stored_regularizer_of_frozen_table_warns_and_matches_no_other_table(self):
        model, table = make_two_table_model()
        take_regularizers_and_train(model)
        table.trainable = False
        with self.assertWarnsRegex(UserWarning, "'a/embeddings', which is not a trainable"):
            loaded = self.save_and_load(model)
        self.assertNotIn("regularizers", loaded.optimizer.get_config())

    def test_frozen_table_keeps_its_regularizer(self):
        model, table = make_two_table_model()
        optimizer = tso.optimizers.SGD()
        table.trainable = False
        optimizer.take_regularizers(model)
        table.trainable = True
        self.assertLen(model.losses, 1)
        optimizer.take_regularizers(model)
        self.assertEqual(get_strengths(optimizer), [(0, 0.5)])

    def test_frozen_table_of_unbuilt_collection_keeps_its_regularizer(self):
        tables = {"table": Table(9, 2, embeddings_regularizer="l2", trainable=False)}
        layer = EmbeddingBagCollection(tables, {"feature": Feature("table")})
        tso.optimizers.SGD().take_regularizers(layer)
        layer.build()
        layer.tables["table"].trainable = True
        self.assertLen(layer.losses, 1)

    def test_last_regularize_call_adds_to_taken_penalty(self):
        model, table = make_two_table_model()
        optimizer = tso.optimizers.SGD()
        optimizer.take_regularizers(model)
        for l1 in (1.0, 0.25):
            optimizer.regularize(table.embeddings, keras.regularizers.L1(l1))
        self.assertEqual(get_strengths(optimizer), [(0.25, 0.5)])

    @parameterize_sampled_product(
        method_name=["take_regularizers", None, "regularize"], is_reloaded=[False, True]
    )
    @pytest.mark.slow
    def test_second_optimizer_keeps_penalty(self, method_name, is_reloaded):
        model, _ = make_two_table_model()
        take_regularizers_and_train(model)
        if is_reloaded:
            model = self.save_and_load(model)
        optimizer = tso.optimizers.Adagrad()
        if method_name == "take_regularizers":
            optimizer.take_regularizers(model)
        elif method_name == "regularize":
            optimizer.regularize(model.get_layer("a").embeddings, keras.regularizers.L2(0.5))
        model.compile(optimizer, "mse")
        train_model(model)
        self.assertEqual(get_strengths(optimizer), [(0, 0.5)])
        loaded = self.save_and_load(model)
        self.assertEmpty(loaded.losses)
        self.assertEqual(get_strengths(loaded.optimizer), [(0, 0.5)])

    def test_second_optimizer_takes_penalties_of_unbuilt_model(self):
        model, optimizer = RegularizedModel(), tso.optimizers.SGD()
        tso.optimizers.SGD().take_regularizers(model)
        optimizer.take_regularizers(model)
        model(ID_BATCHES)
        optimizer.build(model.trainable_variables)
        self.assertLen(get_strengths(optimizer), 4)

    def test_second_optimizer_takes_penalty_after_constraint_is_replaced(self):
        model, table = make_two_table_model()
        tso.optimizers.SGD().take_regularizers(model)
        table.embeddings.constraint = keras.constraints.NonNeg()
        optimizer = tso.optimizers.SGD()
        optimizer.take_regularizers(model)
        self.assertEqual(get_strengths(optimizer), [(0, 0.5)])

    def test_copy_without_optimizer_has_whole_table_regularizer(self):
        model, _ = make_two_table_model()
        take_regularizers_and_train(model)
        self.assertLen(keras.Model.from_config(model.get_config()).losses, 1)
        self.assertLen(self.save_and_load(model, compile=False).losses, 1)
        self.assertEmpty(model.losses)

    @parameterized.parameters(keras.optimizers.Adam, tso.optimizers.Adafactor)
    @pytest.mark.slow
    def test_unsupported_optimizer_raises_until_regularizer_is_set_again(self, optimizer_class):
        model, table = make_two_table_model()
        table.embeddings.constraint = keras.constraints.NonNeg()
        tso.optimizers.SGD().take_regularizers(model)
        model.compile(optimizer_class(), "mse")
        with self.assertRaisesRegex(TypeError, "take_regularizers has removed.*'a/embeddings'"):
            train_model(model)
        table.embeddings.regularizer = keras.regularizers.L2(0.5)
        model.compile(optimizer_class(), "mse")
        train_model(model)
        self.assertLen(model.losses, 1)
        self.assertAllGreaterEqual(table.embeddings.numpy(), 0)

    @parameterized.product(
        layer_class=[keras.layers.Embedding, EmbeddingBag], takes_regularizers=[False, True]
    )
    def test_dense_table_gradients_warn_once(self, layer_class, takes_regularizers):
        first, second = (layer_class(2**18, 4, embeddings_regularizer="l2") for _ in range(2))
        ids = keras.Input((), dtype="int64")
        model = keras.Model(ids, first(ids) + second(ids))
        model.compile(tso.optimizers.SGD(), "mse", run_eagerly=True)
        if takes_regularizers:
            model.optimizer.take_regularizers(model)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                model.train_on_batch(np.arange(2), np.ones((2, 4)))
        messages = [str(warning.message) for warning in caught]
        matches = [text for text in messages if "optimizer.take_regularizers(model)" in text]
        self.assertLen(matches, 0 if takes_regularizers else 1)
