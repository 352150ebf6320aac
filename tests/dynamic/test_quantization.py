"""Quantized dynamic tables."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.dynamic_tables import (
    DynamicEmbeddingBag,
    DynamicTable,
    get_rows_by_key,
    make_train_step,
)
from tests.testing.execution_modes import wrap_for_mode
from tests.testing.parameters import parameterize_sampled_product


def make_model(layer_type, shards):
    """Returns a model, its layer and its table, in which keys 1, 2 and 3 map to their own value."""
    keys = keras.Input((), dtype="int64")
    if layer_type == "layer":
        layer = DynamicEmbeddingBag(16, shards=shards)
        pooled = layer(keys)
        table = layer.table
    else:
        tables = {
            "fixed": tso.layers.Table(10, 16, "zeros"),
            "dynamic": DynamicTable(16, shards=shards),
        }
        features = {name: {"table": name} for name in tables}
        layer = tso.layers.EmbeddingBagCollection(tables, features)
        pooled = keras.layers.Add()(list(layer(dict.fromkeys(tables, keys)).values()))
        table = layer.tables["dynamic"]
    table.assign([1, 2, 3], np.repeat([[1], [2], [3]], 16, 1))
    model = keras.Model(keys, pooled)
    model.compile(tso.optimizers.Adagrad(0.0), "mse")
    return model, layer, table


class QuantizedTableTest(TestCase):
    @parameterize_sampled_product(mode=["int8", "int4"], shards=[1, 2])
    @pytest.mark.slow
    def test_matches_quantized_fixed_table_and_accepts_float_rows(self, mode, shards):
        keys, rows = np.arange(30) << 33, self.make_random_array((30, 19))
        dynamic = DynamicEmbeddingBag(19, "mean", shards=shards)
        fixed = tso.layers.EmbeddingBag(30, 19, "mean", weights=[rows])
        optimizer = tso.optimizers.Adagrad()
        make_train_step(dynamic, optimizer)(keys[:20])
        dynamic.table.assign(keys[:20], rows[:20])
        dynamic.quantize(mode)
        fixed.quantize(mode)
        dynamic.table.assign(keys[20:], rows[20:])

        dynamic.trainable = True
        self.assertAllEqual(dynamic(np.array([1]), training=True), np.zeros((1, 19)))
        self.assertLen(dynamic.table, 30)
        self.assertEmpty(dynamic.trainable_weights)
        self.assertTrue(optimizer.built)

        ids = self.rng.integers(0, 30, (9, 4))
        for execution_mode in ("eager", "stock"):
            pooled = wrap_for_mode(execution_mode, dynamic)(keys[ids])
            self.assertWithinRoundingError(pooled, fixed(ids), "float32")
        stored_keys, decoded_rows = dynamic.table.items()
        self.assertWithinRoundingError(decoded_rows, fixed(stored_keys.numpy() >> 33), "float32")
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "row 0.*finite"):
            dynamic.table.assign([5], np.full((1, 19), np.nan))
        self.assertLen(dynamic.table.evict(keep=10), 20)

    @parameterize_sampled_product(mode=["int8", "int4"], stock_ops=[False, True])
    @pytest.mark.slow
    def test_quantized_model_saves_loads_and_exports(self, mode, stock_ops):
        tables = {
            "fixed": tso.layers.Table(9, 16),
            "dynamic": DynamicTable(16),
            "narrow": DynamicTable(1),  # Quantization would not make it smaller.
        }
        features = {name: tso.layers.Feature(name) for name in tables}
        collection = tso.layers.EmbeddingBagCollection(tables, features, concatenate=True)
        keys = keras.Input((2,), dtype="int64", name="x")
        outputs = [collection(dict.fromkeys(tables, keys)), DynamicEmbeddingBag(16)(keys)]
        model = keras.Model(keys, keras.ops.concatenate(outputs, 1))
        batch = tf.constant([[1, 5], [8, 2]], tf.int64)
        model(batch[:1], training=True)
        float_output = model(batch)

        model.quantize(mode, verbose=False)
        dtypes = [weight.dtype for weight in collection.weights[:3]]
        self.assertEqual(dtypes, ["uint8", "uint8", "float32"])
        max_error = {"int8": 0.1 / 255, "int4": 0.2 / 15}[mode]
        self.assertWithinBound(model(batch), float_output, max_error)

        path = self.make_temp_path("model.keras")
        model.save(path)
        loaded = keras.models.load_model(path)
        self.assertBitwiseEqual(loaded.get_weights(), model.get_weights())
        export_path = self.make_temp_path("model")
        tso.export(loaded, export_path, stock_ops)
        exported = tf.saved_model.load(export_path)
        self.assertAllClose(exported.serve(batch), model(batch))

    @parameterize_sampled_product(
        layer_type=["layer", "collection"], shards=[2, 1], mode=["int8", "int4"]
    )
    @pytest.mark.slow
    def test_earlier_traces_read_quantized_table_but_cannot_train(self, layer_type, shards, mode):
        model, layer, table = make_model(layer_type, shards)
        model.fit(np.array([1, 2, 3]), np.ones((3, 16)), verbose=0)
        model.predict(np.array([1, 2, 3]), verbose=0)
        layer.quantize(mode)
        table.remove([1])
        table.assign([4], np.full((1, 16), 4))
        self.assertAllEqual(model.predict(np.array([2, 3, 4]), verbose=0)[:, 0], [2, 3, 4])
        with self.assertRaisesRegex(tf.errors.FailedPreconditionError, "quantized.*compile"):
            model.fit(np.array([5, 6, 7]), np.ones((3, 16)), verbose=0)
        self.assertEqual(get_rows_by_key(table), {key: [key] * 16 for key in (2, 3, 4)})

    def test_earlier_fallback_trace_raises_after_quantization(self):
        model, layer, _ = make_model("layer", shards=1)
        look_up_keys = wrap_for_mode("stock", model)
        look_up_keys(tf.constant([2]))
        layer.quantize("int8")
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "quantized"):
            look_up_keys(tf.constant([2]))

    @parameterized.parameters("backend_tensor", "numpy_array")
    @pytest.mark.filterwarnings("ignore:.*skipped because they do not support quantization")
    def test_state_tree_loads_into_quantized_model(self, value_format):
        def make_mixed_model(dtype):
            keys = keras.Input((), dtype="int64")
            layers = [
                DynamicEmbeddingBag(16, name="a", dtype=dtype),
                DynamicEmbeddingBag(16, name="b", dtype=dtype),
                tso.layers.EmbeddingBag(3, 16, name="c", dtype=dtype),
            ]
            return keras.Model(keys, keras.layers.Add()([layer(keys) for layer in layers]))

        source, target = make_mixed_model("float32"), make_mixed_model("int8_from_float32")
        keys = np.arange(3)
        source(keys, training=True)
        source.quantize("int8", verbose=False)
        for model in (source, target):
            model.compile(tso.optimizers.SGD(name="optimizer"))
        target.set_state_tree(source.get_state_tree(value_format))
        self.assertBitwiseEqual(target(keys), source(keys))
