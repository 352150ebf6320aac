"""The `EmbeddingBagCollection` layer."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.collection_model import (
    COLLECTION_BATCH,
    COLLECTION_FEATURES,
    COLLECTION_IDS,
    COLLECTION_TABLES,
    COLLECTION_WEIGHTS,
    make_collection_model,
)
from tests.testing.execution_modes import EXECUTION_MODES, wrap_for_mode
from tests.testing.graphs import get_op_types
from tests.testing.parameters import parameterize_sampled_product
from tf_sparse_ops.layers import EmbeddingBagCollection, Feature, Table


class CollectionTest(TestCase):
    @parameterize_sampled_product(
        concatenate=[False, True], mode=EXECUTION_MODES, dtype=["float32", "float64"]
    )
    @pytest.mark.slow
    def test_outputs_and_gradients_match_separate_lookups(self, concatenate, mode, dtype):
        layer = EmbeddingBagCollection(
            COLLECTION_TABLES, COLLECTION_FEATURES, concatenate, dtype=dtype
        )
        layer.build()

        def pool_with_layer(weights):
            pooled = layer({**COLLECTION_IDS, "ignored": tf.ones(1)}, weights=weights)
            if concatenate:
                return pooled
            return tf.concat([pooled[name] for name in COLLECTION_FEATURES], 1)

        def pool_separately(weights):
            outputs = []
            for name, feature in COLLECTION_FEATURES.items():
                options = dict(feature if isinstance(feature, dict) else vars(feature))
                table = layer.tables[options.pop("table")]
                ids = COLLECTION_IDS[name]
                outputs.append(tso.embedding_bag(table, ids, weights.get(name), **options))
            return tf.concat(outputs, 1)

        def compute_output_and_gradients(pool):
            weight_values = tf.cast(COLLECTION_WEIGHTS["history"].values, dtype)
            with tf.GradientTape() as tape:
                tape.watch(weight_values)
                pooled = pool({"history": COLLECTION_IDS["history"].with_values(weight_values)})
                loss = tf.sin(pooled * 9)
            return pooled, *tape.gradient(loss, [weight_values, *layer.weights])

        results = wrap_for_mode(mode, lambda: compute_output_and_gradients(pool_with_layer))()
        expected_results = compute_output_and_gradients(pool_separately)
        for actual, expected in zip(results, expected_results, strict=True):
            self.assertWithinRoundingError(actual, expected, dtype)

    def test_many_large_features_match_fallback(self):
        names = [f"feature_{index}" for index in range(12)]
        tables = {"shared": Table(500, 9), **{name: Table(2000, 8) for name in names[2:]}}
        features = {name: Feature(name if name in tables else "shared", "mean") for name in names}
        layer = EmbeddingBagCollection(tables, features, concatenate=True)
        ids = {
            name: tf.constant(self.rng.integers(0, 500, (3000, 40 if name == names[0] else 3)))
            for name in names
        }

        def compute_output_and_gradients(call_layer):
            with tf.GradientTape() as tape:
                pooled = call_layer(ids)
            return pooled, *tape.gradient(pooled, layer.weights, pooled)

        results = compute_output_and_gradients(layer)
        expected_results = compute_output_and_gradients(tso.stock_ops()(layer))
        for actual, expected in zip(results, expected_results, strict=True):
            self.assertWithinRoundingError(actual, expected, "float32")

    def test_graph_has_one_forward_op_and_one_backward_op(self):
        layer = EmbeddingBagCollection(
            {**COLLECTION_TABLES, "unused": Table(2, 2)}, COLLECTION_FEATURES, concatenate=True
        )
        layer.build()

        @tf.function
        def compute_gradients():
            with tf.GradientTape() as tape:
                pooled = layer(COLLECTION_IDS, weights=COLLECTION_WEIGHTS)
            return tape.gradient(pooled, layer.weights)

        op_types = get_op_types(compute_gradients.get_concrete_function())
        self.assertEqual(
            [op_type for op_type in op_types if ">" in op_type],
            ["SparseOps>EmbeddingBags", "SparseOps>StatelessBagsGrad"],
        )
        self.assertIsNone(compute_gradients()[-1])

    @pytest.mark.slow
    def test_load_preserves_table_order_and_training_state(self):
        model = make_collection_model(name="bags")
        model.compile(tso.optimizers.Adagrad(0.1), "mse")
        dataset = tf.data.Dataset.from_tensors((COLLECTION_BATCH, [1.0, 2.0, 3.0]))
        model.fit(dataset, shuffle=False, verbose=0)
        model.save(path := self.make_temp_path("model.keras"))
        loaded = keras.models.load_model(path)
        model.fit(dataset, shuffle=False, verbose=0)
        loaded.fit(dataset, shuffle=False, verbose=0)
        self.assertBitwiseEqual(model(COLLECTION_BATCH), loaded(COLLECTION_BATCH))
        self.assertEqual(list(loaded.get_layer("bags").tables), list(COLLECTION_TABLES))

        restored = make_collection_model()
        path = tf.train.Checkpoint(model).write(self.make_temp_path("checkpoint"))
        tf.train.Checkpoint(restored).read(path).expect_partial()
        self.assertBitwiseEqual(model.weights, restored.weights)

    def test_config_preserves_table_options(self):
        table = Table(4, 2, keras.initializers.Constant(2.0), keras.regularizers.L2(0.5), "non_neg")
        layer = EmbeddingBagCollection(
            {"items": table, "frozen": Table(1, 1, trainable=False)}, {"item": Feature("items")}
        )
        layer = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(layer))
        self.assertAllEqual(layer({"item": tf.constant([[0, 1]])})["item"], [[4, 4]])
        self.assertAllEqual(layer.losses, [16])
        self.assertIsInstance(layer.tables["items"].constraint, keras.constraints.NonNeg)
        self.assertLen(layer.trainable_weights, 1)

    def test_concatenates_features_of_higher_rank(self):
        features = {"unpooled": Feature("items", None), "pooled": Feature("cities")}
        layer = EmbeddingBagCollection(COLLECTION_TABLES, features, concatenate=True)
        output = layer({"unpooled": np.ones((2, 3), int), "pooled": np.ones((2, 3, 4), int)})
        self.assertEqual(output.shape, (2, 3, 22))

    def test_accepts_integer_table_name(self):
        layer = EmbeddingBagCollection({0: Table(9, 1, "ones")}, {"item": Feature(0)})
        self.assertAllEqual(layer({"item": tf.constant([[1, 2]])})["item"], [[2]])

    def test_invalid_ids_raise_invalid_argument_error(self):
        layer = EmbeddingBagCollection(COLLECTION_TABLES, COLLECTION_FEATURES, concatenate=True)
        for invalid_ids, message in [
            ({"candidate": tf.constant([2, 30, 2])}, r"'candidate': ids\[1\] = 30 .*\[0, 30\)"),
            ({"candidate": tf.constant([2])}, "'candidate' has 1 bags"),
            ({"tags": tf.ones([3, 2]) / 2}, r"(?s)feature .{1,2}tags.*float32.*0\.5"),
        ]:
            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, message):
                layer(COLLECTION_IDS | invalid_ids)

    def test_mismatched_names_raise_value_error(self):
        layer = EmbeddingBagCollection(COLLECTION_TABLES, COLLECTION_FEATURES, concatenate=True)
        with self.assertRaisesRegex(ValueError, r"inputs is missing the features \['history'"):
            layer({"city": COLLECTION_IDS["city"]})
        with self.assertRaisesRegex(ValueError, r"weights has the unknown keys \['x'\]"):
            layer(COLLECTION_IDS, weights={"x": tf.ones(1)})
        with self.assertRaisesRegex(ValueError, r"table must be one of \[\]; got table='items'"):
            EmbeddingBagCollection({}, COLLECTION_FEATURES)
