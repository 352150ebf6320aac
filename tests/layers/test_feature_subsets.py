"""Calls of a collection with `feature_names`, in models whose two towers share a table."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.collection_model import (
    COLLECTION_FEATURES,
    COLLECTION_IDS,
    COLLECTION_TABLES,
    COLLECTION_WEIGHTS,
)
from tests.testing.dynamic_tables import get_rows_by_key
from tests.testing.execution_modes import EXECUTION_MODES, KERNEL_MODES, wrap_for_mode
from tests.testing.graphs import has_custom_ops
from tests.testing.parameters import ALL_CASES, parameterize_sampled_product
from tests.testing.strategies import get_mirrored_strategy
from tf_sparse_ops.layers import DynamicTable, EmbeddingBagCollection, Feature, Table

ROW_COUNT = 8
WIDTH = 3
FEATURES = {
    "user": Feature("users"),
    "history": Feature("items", "max"),
    "item": Feature("items"),
    "brand": Feature("brands"),
}
# One list differs from the order of `FEATURES`, and the other from alphabetical order.
QUERY_NAMES = ["history", "user"]
CANDIDATE_NAMES = ["item", "brand"]
rng = np.random.default_rng(0)
INITIAL_TABLES = {
    name: rng.normal(0, 0.5, (ROW_COUNT, WIDTH)).astype(np.float32)
    for name in ("users", "items", "brands")
}
BATCH = {name: rng.integers(0, ROW_COUNT, (4, 3) if name == "history" else 4) for name in FEATURES}
LABELS = rng.normal(size=(4, 1)).astype(np.float32)


def make_collection(is_dynamic=False, regularizer=None):
    """Returns a layer with `INITIAL_TABLES`. `is_dynamic` applies to "users" and "items"."""
    tables = dict.fromkeys(INITIAL_TABLES, Table(ROW_COUNT, WIDTH, "zeros", regularizer))
    if is_dynamic:
        tables |= dict.fromkeys(["users", "items"], DynamicTable(WIDTH))
    layer = EmbeddingBagCollection(tables, FEATURES, concatenate=True, name="bags")
    layer.build()
    for name, values in INITIAL_TABLES.items():
        if isinstance(tables[name], DynamicTable):
            layer.tables[name].assign(np.arange(ROW_COUNT), values)
        else:
            layer.tables[name].assign(values)
    return layer


def make_inputs():
    return {name: keras.Input(x.shape[1:], dtype="int64", name=name) for name, x in BATCH.items()}


def make_functional_model(layer):
    inputs = make_inputs()
    towers = [layer(inputs, feature_names=names) for names in (QUERY_NAMES, CANDIDATE_NAMES)]
    return keras.Model(inputs, keras.layers.Dot(1)(towers))


@keras.saving.register_keras_serializable("test_feature_subsets")
class TwoTowerModel(keras.Model):
    def __init__(self, collection, **kwargs):
        super().__init__(**kwargs)
        self.collection = collection
        self.query_names = QUERY_NAMES  # Keras wraps this list for tracking.

    def call(self, inputs):
        query = self.collection(inputs, feature_names=self.query_names)
        candidate = self.collection(inputs, feature_names=tuple(CANDIDATE_NAMES))
        return keras.ops.sum(query * candidate, axis=1, keepdims=True)

    def get_config(self):
        return {"collection": keras.saving.serialize_keras_object(self.collection)}

    @classmethod
    def from_config(cls, config):
        return cls(keras.saving.deserialize_keras_object(config["collection"]))


def make_stock_model(regularizer=None):
    inputs = make_inputs()
    embeddings = {
        name: keras.layers.Embedding(
            ROW_COUNT, WIDTH, embeddings_regularizer=regularizer, weights=[values]
        )
        for name, values in INITIAL_TABLES.items()
    }
    rows = {name: embeddings[feature.table](inputs[name]) for name, feature in FEATURES.items()}
    rows["history"] = keras.layers.GlobalMaxPooling1D()(rows["history"])
    towers = [
        keras.layers.Concatenate()([rows[name] for name in names])
        for names in (QUERY_NAMES, CANDIDATE_NAMES)
    ]
    return keras.Model(inputs, keras.layers.Dot(1)(towers))


def train_model(model, optimizer, jit_compile=False):
    """Returns the loss of each of three steps, and the final predictions."""
    model.compile(optimizer, "mse", jit_compile=jit_compile)
    losses = [model.train_on_batch(BATCH, LABELS) for _ in range(3)]
    return np.concatenate([losses, model(BATCH)[:, 0]])


@functools.cache
def train_stock_model_with_adagrad(regularizer):
    # A penalty of 0 makes the gradient dense, so that Keras sums the duplicates first.
    model = make_stock_model(regularizer or keras.regularizers.L2(0.0))
    return train_model(model, keras.optimizers.Adagrad(0.1))


class SubsetCallTest(TestCase):
    @parameterized.parameters(EXECUTION_MODES if ALL_CASES else KERNEL_MODES)
    def test_subset_matches_full_call_in_order_of_feature_names(self, mode):
        layer = EmbeddingBagCollection(COLLECTION_TABLES, COLLECTION_FEATURES)
        expected = layer(COLLECTION_IDS, COLLECTION_WEIGHTS)
        for names, concatenate in [(["tags", "history"], True), (["city"], False)]:
            layer.concatenate = concatenate
            actual = wrap_for_mode(
                mode,
                lambda names=names: layer(COLLECTION_IDS, COLLECTION_WEIGHTS, feature_names=names),
            )()
            if not concatenate:
                self.assertEqual(list(actual), names)
                actual = actual["city"]
            selected = tf.concat([expected[name] for name in names], 1)
            self.assertWithinRoundingError(actual, selected, "float32")

    @parameterized.product(mode=KERNEL_MODES, is_dynamic=[False, True])
    def test_unused_tables_get_no_gradient(self, mode, is_dynamic):
        layer = make_collection(is_dynamic)
        # The gradient of a function is dense zeros for a captured variable that it does not use.
        lookup = wrap_for_mode(mode, lambda: layer(BATCH, training=True, feature_names=["item"]))
        with tf.GradientTape() as tape:
            pooled = lookup()
        users, items, brands = tape.gradient(pooled, layer.trainable_weights)
        self.assertEqual((users, brands), (None, None))
        self.assertCountEqual(items.indices.numpy(), set(BATCH["item"]))

    @parameterized.parameters(False, True)
    def test_masks_and_output_specs_follow_subset(self, concatenate):
        features = {name: Feature("items", None, padding_id=0) for name in "abc"}
        layer = EmbeddingBagCollection({"items": Table(4, 2)}, features, concatenate)
        inputs = {name: keras.Input((3,), dtype="int32", name=name) for name in features}
        ids = {"a": [[1, 1, 1]], "b": [[1, 0, 0]], "c": [[0, 2, 0]]}
        ids = {name: tf.constant(values) for name, values in ids.items()}
        symbolic = layer(inputs, feature_names=["c", "b"])
        tower = keras.Model({name: inputs[name] for name in "bc"}, symbolic)
        expected_masks = [[[1, 1, 0]]] if concatenate else [[[1, 0, 0]], [[0, 1, 0]]]
        for spec in keras.tree.flatten(symbolic):
            self.assertEqual(spec.shape, (None, 3, 4 if concatenate else 2))
        for outputs in (
            layer(ids, feature_names=["c", "b"]),
            tower({name: ids[name] for name in "bc"}),
        ):
            self.assertAllEqual(
                [x._keras_mask for x in keras.tree.flatten(outputs)], expected_masks
            )

    @parameterized.parameters(*KERNEL_MODES)
    def test_remat_scope_keeps_order_of_feature_names(self, mode):
        with keras.RematScope("full"):
            layer = make_collection()
        actual = wrap_for_mode(mode, lambda: layer(BATCH, feature_names=list(FEATURES)[::-1]))()
        self.assertAllEqual(actual[:, :WIDTH], INITIAL_TABLES["brands"][BATCH["brand"]])

    @parameterized.parameters(*KERNEL_MODES)
    @pytest.mark.filterwarnings("ignore:Gradients do not exist")
    def test_two_calls_count_each_key_once_and_one_step(self, mode):
        tables = {"items": DynamicTable(1, 2, "zeros"), "unused": DynamicTable(1)}
        features = {"a": Feature("items"), "b": Feature("items"), "c": Feature("unused")}
        layer = EmbeddingBagCollection(tables, features, concatenate=True)
        layer.build()
        layer.tables["unused"].assign([5], [[1.0]])
        optimizer = tso.optimizers.SGD(1.0)
        optimizer.build(layer.trainable_weights)
        keys = {"a": [1, 1, 2, 3], "b": [1, 2, 4, 4], "c": [6, 6, 6, 6]}
        keys = {name: tf.constant(values) for name, values in keys.items()}

        def run_step():
            with tf.GradientTape() as tape:
                outputs = [layer(keys, feature_names=[name]) for name in "ab"]
            optimizer.apply(tape.gradient(outputs, layer.trainable_weights))

        wrap_for_mode(mode, run_step)()
        # The second call admits key 2, so only that call trains it.
        self.assertEqual(get_rows_by_key(layer.tables["items"]), {1: [-3], 2: [-1], 4: [-2]})
        self.assertEqual(get_rows_by_key(layer.tables["unused"]), {5: [1]})
        self.assertEqual([table.step for table in layer.tables.values()], [1, 1])
        self.assertEmpty(layer.tables["items"].evict(unused_for=1))

    def test_invalid_names_raise_errors(self):
        layer = make_collection()
        cases = [
            (["user", "age"], ValueError, r"unknown names \['age'\]; the features are \['user'"),
            (["user", "item", "user"], ValueError, r"repeated names \['user'\]"),
            ([], ValueError, "feature_names must not be empty"),
            ("user", TypeError, "must be a list or a tuple of names; got 'user'"),
            ({"user"}, TypeError, "must be a list or a tuple"),
            (["brand"], ValueError, r"missing the features \['brand'\]; got the keys \['user'\]"),
        ]
        for ids in (BATCH["user"], make_inputs()["user"]):
            for names, error_type, message in cases:
                with self.assertRaisesRegex(error_type, message):
                    layer({"user": ids}, feature_names=names)
            with self.assertRaisesRegex(TypeError, "inputs must be a dict"):
                layer(ids, feature_names=["user"])
            with self.assertRaisesRegex(ValueError, r"weights has the unknown keys \['age'\]"):
                layer({"user": ids}, weights={"age": ids}, feature_names=["user"])


@pytest.mark.slow
class TwoTowerModelTest(TestCase):
    def assertTrainingClose(self, actual, expected):
        self.assertWithinRoundingError(actual, expected, "float32", operation_count=64)

    @parameterize_sampled_product(
        make_model=[make_functional_model, TwoTowerModel],
        tables=["fixed", "dynamic", "regularized", "xla"],
    )
    def test_adagrad_matches_stock_model(self, make_model, tables):
        regularizer = "l2" if tables == "regularized" else None
        model = make_model(make_collection(tables == "dynamic", regularizer))
        actual = train_model(model, tso.optimizers.Adagrad(0.1), jit_compile=tables == "xla")
        self.assertTrainingClose(actual, train_stock_model_with_adagrad(regularizer))

    @parameterized.parameters([False, True] if ALL_CASES else [False])
    def test_keras_optimizer_matches_stock_model(self, jit_compile):
        model = make_functional_model(make_collection())
        actual = train_model(model, keras.optimizers.SGD(0.1, 0.9), jit_compile)
        expected = train_model(make_stock_model(), keras.optimizers.SGD(0.1, 0.9))
        self.assertTrainingClose(actual, expected)

    @parameterized.parameters([False, True] if ALL_CASES else [True])
    def test_mirrored_strategy_matches_one_replica(self, is_dynamic):
        def train_replicas(strategy):
            with strategy.scope():
                model = TwoTowerModel(make_collection(is_dynamic))
                optimizer = tso.optimizers.Adagrad(0.1)
                optimizer.build(model.trainable_weights)
            batch = BATCH | {"item": BATCH["item"] + 4 * is_dynamic}  # Includes new keys.

            def run_replica_step():
                replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
                inputs = {
                    name: tf.stack(tf.split(ids, strategy.num_replicas_in_sync))[replica_id]
                    for name, ids in batch.items()
                }
                with tf.GradientTape() as tape:
                    loss = tf.sin(model(inputs, training=True))
                optimizer.apply(tape.gradient(loss, model.trainable_weights))

            tf.function(lambda: strategy.run(run_replica_step), autograph=False)()
            return model(batch)

        keras.utils.set_random_seed(0)
        expected = train_replicas(tf.distribute.get_strategy())
        keras.utils.set_random_seed(0)
        self.assertTrainingClose(train_replicas(get_mirrored_strategy()), expected)

    @parameterize_sampled_product(
        make_model=[make_functional_model, TwoTowerModel], is_dynamic=[True, False]
    )
    def test_reloaded_model_resumes_training(self, make_model, is_dynamic):
        model = make_model(make_collection(is_dynamic))
        train_model(model, tso.optimizers.Adagrad(0.1))
        path = self.make_temp_path("model.keras")
        model.save(path)
        loaded = keras.saving.load_model(path)
        for each_model in (model, loaded):
            each_model.train_on_batch(BATCH, LABELS)
        self.assertBitwiseEqual(loaded(BATCH), model(BATCH))

    def test_clone_shares_one_collection_between_towers(self):
        model = make_functional_model(make_collection(is_dynamic=True))
        clone = keras.models.clone_model(model)
        clone.set_weights(model.get_weights())
        self.assertBitwiseEqual(clone(BATCH), model(BATCH))

    @parameterize_sampled_product(stock_ops=[False, True], is_dynamic=[False, True])
    def test_exported_tower_takes_only_its_features(self, stock_ops, is_dynamic):
        layer, inputs = make_collection(is_dynamic), make_inputs()
        layer(inputs, feature_names=QUERY_NAMES)
        names = ["brand", "history"]  # Without the table "users".
        outputs = layer(inputs, feature_names=names)
        tower = keras.Model({name: inputs[name] for name in names}, outputs)
        path = self.make_temp_path("tower")
        tso.export(tower, path, stock_ops=stock_ops)
        self.assertEqual(has_custom_ops(path), not stock_ops)
        request = {name: tf.constant(BATCH[name]) for name in names}
        actual = tf.saved_model.load(path).signatures["serving_default"](**request)["output_0"]
        self.assertBitwiseEqual(actual, layer(BATCH, feature_names=names))
