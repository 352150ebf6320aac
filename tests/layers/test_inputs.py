"""How the lookup layers treat Keras inputs: masks, sparse and ragged ids, and float ids."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tf_sparse_ops.layers import EmbeddingBag, EmbeddingBagCollection, Feature, Table

LAYER_TYPES = ["EmbeddingBag", "collection", "concatenated collection"]


def make_ones_lookup(layer_type, combiner="sum", **pooling_options):
    """Returns a callable that pools ids from a table of ones with 9 rows and 1 column."""
    if layer_type == "EmbeddingBag":
        return EmbeddingBag(9, 1, combiner, embeddings_initializer="ones", **pooling_options)
    layer = EmbeddingBagCollection(
        {"items": Table(9, 1, "ones")},
        {"item": Feature("items", combiner, **pooling_options)},
        concatenate=layer_type == "concatenated collection",
    )
    return lambda ids: tf.nest.flatten(layer({"item": ids}))[0]


class MaskTest(TestCase):
    @parameterized.product(
        [
            {"options": {"padding_id": 0}, "fill_id": 0, "is_sparse": False, "expected": 1},
            {"options": {}, "fill_id": 0, "is_sparse": True, "expected": 1},
            {
                "options": {"out_of_range": "skip"},
                "fill_id": 99,
                "is_sparse": False,
                "expected": 2 / 6,
            },
        ],
        layer_type=LAYER_TYPES,
    )
    def test_masks_padding_and_missing_entries_but_not_skipped_ids(
        self, options, fill_id, is_sparse, expected, layer_type
    ):
        inputs = keras.Input((6,), dtype="int64", sparse=is_sparse)
        rows = make_ones_lookup(layer_type, None, **options)(inputs)
        model = keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(rows))
        ids = np.array([[3, 4, *[fill_id] * 4]])
        if is_sparse:
            ids = tf.sparse.from_dense(ids)
        self.assertAllClose(model(ids), [[expected]])
        self.assertAllClose(model.predict_on_batch(ids), [[expected]])

    @parameterized.product(layer_type=LAYER_TYPES, input_format=["dense", "sparse", "ragged"])
    @pytest.mark.slow
    @pytest.mark.filterwarnings("ignore:Layer 'gru.*does not support masking")
    def test_masks_timestep_whose_bag_is_all_padding(self, layer_type, input_format):
        convert_ids = {
            "dense": tf.constant,
            "sparse": tf.sparse.from_dense,
            "ragged": tf.ragged.constant,
        }[input_format]
        gru = keras.layers.GRU(2)

        def run_gru(ids):
            inputs = keras.Input(
                (len(ids[0]), None),
                dtype="int32",
                sparse=input_format == "sparse",
                ragged=input_format == "ragged",
            )
            model = keras.Model(inputs, gru(make_ones_lookup(layer_type, padding_id=0)(inputs)))
            return model(convert_ids(ids))

        self.assertAllClose(run_gru([[[1, 2], [3, 0], [0, 0]]]), run_gru([[[1, 2], [3, 0]]]))

    @parameterized.parameters(*LAYER_TYPES)
    def test_example_with_empty_bag_counts_in_loss(self, layer_type):
        inputs = keras.Input((2,), dtype="int64")
        model = keras.Model(inputs, make_ones_lookup(layer_type, padding_id=0)(inputs))
        model.compile(loss="mse")
        self.assertEqual(model.test_on_batch(np.array([[0, 0], [1, 0]]), np.ones(2)), 0.5)


class DensifiedInputTest(TestCase):
    """An `Input` without `sparse=True` converts each missing entry of sparse ids to id 0."""

    @parameterized.product(
        layer_type=LAYER_TYPES, scenario=["direct", "cloned", "nested", "hashed", "dict input"]
    )
    @pytest.mark.filterwarnings("ignore:The structure of `inputs`")
    def test_densified_ids_raise_value_error(self, layer_type, scenario):
        def make_model(sparse):
            inputs = keras.Input((None,), dtype="int64", sparse=sparse, name="ids")
            lookup = make_ones_lookup(layer_type)
            if scenario == "nested":
                inner_inputs = keras.Input((None,), dtype="int64", sparse=True)
                lookup = keras.Model(inner_inputs, lookup(inner_inputs))
            ids = keras.layers.Hashing(9)(inputs) if scenario == "hashed" else inputs
            return keras.Model(inputs, lookup(ids))

        batch = tf.ragged.constant([[1, 2, 3], [4], []], tf.int64).to_sparse()
        if scenario == "dict input":
            batch = {"ids": batch, "ignored": batch}
        sparse_model = make_model(sparse=True)
        self.assertAllEqual(sparse_model(batch), [[3], [1], [0]])
        self.assertAllEqual(sparse_model.predict_on_batch(batch), [[3], [1], [0]])

        if scenario == "cloned":
            dense_model = keras.models.clone_model(sparse_model)  # Drops `sparse=True`.
        else:
            dense_model = make_model(sparse=False)
        for predict in (dense_model, dense_model.predict_on_batch):
            self.assertRaisesRegex(ValueError, "sparse=True", predict, batch)
        self.assertAllEqual(dense_model(np.array([[1, 2]])), [[2]])

    @parameterized.product(
        layer_type=LAYER_TYPES, structure=["functional", "nested", "custom layer"]
    )
    def test_densifying_unrelated_input_is_allowed(self, layer_type, structure):
        lookup = make_ones_lookup(layer_type)

        def add_counts(inputs):
            return lookup(inputs["ids"]) + keras.ops.cast(inputs["counts"], "float32")

        class AddCounts(keras.Layer):
            def call(self, inputs):
                return add_counts(inputs)

        def make_model(function):
            inputs = {
                name: keras.Input((2,), dtype="int64", name=name) for name in ("ids", "counts")
            }
            return keras.Model(inputs, function(inputs))

        model = make_model(AddCounts() if structure == "custom layer" else add_counts)
        if structure == "nested":
            model = make_model(model)
        dense = tf.constant([[0, 5]], tf.int64)
        sparse = tf.sparse.from_dense(dense)
        for predict in (model, model.predict_on_batch):
            self.assertAllEqual(predict({"ids": dense, "counts": sparse}), [[2, 7]])
        with self.assertRaisesRegex(ValueError, "sparse=True"):
            model({"ids": sparse, "counts": dense})

    @parameterized.parameters(*LAYER_TYPES)
    def test_densified_float_ids_raise_value_error(self, layer_type):
        inputs = keras.Input((3,))
        model = keras.Model(inputs, make_ones_lookup(layer_type)(inputs))
        ids = tf.sparse.from_dense([[0, 2.0, 0]])
        for predict in (model, model.predict_on_batch):
            self.assertRaisesRegex(ValueError, "sparse=True", predict, ids)

    def test_densified_ids_are_allowed_with_padding_id_zero(self):
        layer = make_ones_lookup("EmbeddingBag", padding_id=0)
        model = keras.Sequential([keras.Input((None,), dtype="int64"), layer])
        self.assertAllEqual(model(tf.ragged.constant([[1, 2], [4]]).to_sparse()), [[2], [1]])


class RaggedInputTest(TestCase):
    @parameterized.product(
        [
            {"shape": (3,), "combiner": None},
            {"shape": (None,), "combiner": None},
            {"shape": (1, None), "combiner": "sum"},
            {"shape": (None, None), "combiner": "sum"},
        ],
        layer_type=LAYER_TYPES,
    )
    def test_output_is_ragged_only_if_declared_ragged(self, shape, combiner, layer_type):
        inputs = keras.Input(shape, dtype="int32", ragged=True)
        model = keras.Model(inputs, make_ones_lookup(layer_type, combiner)(inputs))
        ids = tf.ragged.constant([[1, 2, 3]] if combiner is None else [[[1, 2, 3]]])
        self.assertEqual(isinstance(model(ids), tf.RaggedTensor), model.output.ragged)


class FloatIdsTest(TestCase):
    @parameterized.parameters(*LAYER_TYPES)
    def test_accepts_only_exact_float_ids(self, layer_type):
        inputs = keras.Input((2,))
        model = keras.Model(inputs, make_ones_lookup(layer_type, out_of_range="skip")(inputs))
        self.assertAllEqual(model(np.array([[1, 8]])), [[2]])
        message = "(?s)float32.*16,?777,?216.*dtype=.{1,2}int64"
        for inexact_id in (0.5, 2**24 + 1, np.nan):
            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, message):
                model(np.array([[1, inexact_id]]))

    @parameterized.parameters(((),), ((1,),))
    @pytest.mark.slow
    def test_fit_rejects_float64_keys_that_collide_in_float32(self, shape):
        layer = tso.layers.DynamicEmbeddingBag(1)
        model = keras.Sequential([keras.Input(shape, dtype="int64"), layer])
        model.compile(tso.optimizers.SGD(), "mse")
        model.fit(np.array([1.0, 2**24 - 1]), np.ones(2), verbose=0)
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "float32.*integer array"):
            model.fit(np.array([2.0**24, 2**24 + 1]), np.ones(2), verbose=0)
        self.assertLen(layer.table, 2)

    def test_float_input_for_large_table_raises_type_error_at_build(self):
        model = keras.Sequential([EmbeddingBag(2**24 + 1, 1, name="words")])
        with self.assertRaisesRegex(TypeError, "feature 'words'.*16777217.*dtype='int64'"):
            model(np.array([[1]]))
