"""Layers with int8 and int4 tables in Keras models."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing import processes
from tests.testing.bags import make_quantized_bag
from tests.testing.base import TestCase
from tests.testing.execution_modes import EXECUTION_MODES, wrap_for_mode
from tests.testing.graphs import has_custom_ops
from tests.testing.parameters import parameterize_sampled_product
from tests.testing.raw_calls.bags import dequantize_rows, get_bytes_per_row
from tf_sparse_ops.layers import (
    DynamicTable,
    EmbeddingBag,
    EmbeddingBagCollection,
    Feature,
    SparseDense,
    Table,
)

LAYER_TYPES = ["EmbeddingBag", "SparseDense", "collection", "collection with dynamic table"]
IDS = np.array([[1, 2, 2], [29, 0, 5], [7, 8, 9]])
LABELS = np.ones(3)


@keras.saving.register_keras_serializable(__name__)
class SparseIdCounts(keras.Layer):
    def call(self, ids):
        return tf.sparse.from_dense(tf.reduce_sum(tf.one_hot(ids, 30), 1))

    def compute_output_spec(self, ids):
        return keras.KerasTensor((None, 30), sparse=True)


def apply_lookup_layer(layer_type, ids, **layer_options):
    if layer_type == "SparseDense":
        return SparseDense(8, binary=True, **layer_options)(SparseIdCounts()(ids))
    if layer_type == "EmbeddingBag":
        return EmbeddingBag(30, 8, "mean", **layer_options)(ids)
    # Quantization would not make "narrow" smaller, so it stays floating-point.
    tables = {"wide": Table(30, 8), "narrow": Table(30, 1)}
    features = {"a": Feature("wide", "mean"), "b": Feature("narrow"), "c": Feature("wide")}
    if layer_type == "collection with dynamic table":
        tables["dynamic"] = DynamicTable(8)
        features["d"] = Feature("dynamic")
    layer = EmbeddingBagCollection(tables, features, concatenate=True, **layer_options)
    return layer(dict.fromkeys(features, ids))


def make_model(layer_type, **layer_options):
    """Returns a model with a submodel "encoder" that contains a layer "lookup"."""
    ids = keras.Input((3,), dtype="int64", name="ids")
    pooled = apply_lookup_layer(layer_type, ids, name="lookup", **layer_options)
    encoder = keras.Model(ids, pooled, name="encoder")
    return keras.Model(ids, keras.layers.Dense(1, name="head")(encoder(ids)))


class QuantizationTest(TestCase):
    @parameterize_sampled_product(layer_type=LAYER_TYPES, mode=["int8", "int4"])
    @pytest.mark.slow
    def test_quantized_model_trains_saves_and_exports(self, layer_type, mode):
        model = make_model(layer_type)
        model.compile(tso.optimizers.Adagrad(0.1), "mse")
        model.train_on_batch(IDS, LABELS)
        float_output = model(IDS)
        model.quantize(mode, filters="lookup", verbose=False)
        self.assertIn(f"{mode}_from_float32", model.quantization_summary(False))
        self.assertAllClose(model(IDS), float_output, atol=0.01 if mode == "int8" else 0.2)

        self.check_training_skips_quantized_tables(model, bits=int(mode.removeprefix("int")))
        self.check_weights_transfer(
            model, lambda: make_model(layer_type, dtype=f"{mode}_from_float32")
        )
        for stock_ops in (False, True):
            tso.export(model, path := self.make_temp_path("model"), stock_ops)
            self.assertEqual(has_custom_ops(path), not stock_ops)
            loaded = tf.saved_model.load(path)
            self.assertWithinRoundingError(loaded.serve(IDS), model(IDS), "float32")

    def check_training_skips_quantized_tables(self, model, bits):
        model.trainable = False
        model.trainable = True
        tables = [weight for weight in model.weights if weight.dtype == "uint8"]
        values_before = [table.numpy() for table in tables]
        self.assertEqual(values_before[0].shape, (30, get_bytes_per_row(bits, 8)))
        model.compile(tso.optimizers.Adagrad(0.1), "mse")
        losses = model.fit(IDS, LABELS, epochs=2, verbose=0).history["loss"]
        self.assertLess(losses[1], losses[0])
        self.assertBitwiseEqual(tables, values_before)

    def check_weights_transfer(self, model, make_target):
        encoder = model.get_layer("encoder")
        target_encoder = make_target().get_layer("encoder")
        path = self.make_temp_path("checkpoint")
        tf.train.Checkpoint(model=encoder.get_layer("lookup")).write(path)
        tf.train.Checkpoint(model=target_encoder.get_layer("lookup")).read(path).expect_partial()
        self.assertBitwiseEqual(target_encoder(IDS), encoder(IDS))

        expected = model(IDS)
        model.save(path := self.make_temp_path("model.keras"))
        self.assertBitwiseEqual(keras.saving.load_model(path)(IDS), expected)

        target = make_target()
        model.save_weights(path := self.make_temp_path("model.weights.h5"))
        target.load_weights(path)
        self.assertBitwiseEqual(target(IDS), expected)

        target = make_target()
        target.set_weights(model.get_weights())
        self.assertBitwiseEqual(target(IDS), expected)

    @parameterized.parameters(*LAYER_TYPES)
    @pytest.mark.filterwarnings("ignore:Skipping nested container")
    def test_loading_file_with_different_quantization_raises_value_error(self, layer_type):
        """With 8 columns, an int4 table has the same shape as the floating-point table."""
        models = [make_model(layer_type), make_model(layer_type, dtype="int4_from_float32")]
        for source, target in itertools.permutations(models):
            source.save_weights(path := self.make_temp_path("model.weights.h5"))
            with self.assertRaisesRegex(ValueError, "must be quantized if and only if"):
                target.load_weights(path)

    @parameterized.parameters(
        ("int8", "float32", 2, False),
        ("int8", "float32", 3, True),
        ("int8", "bfloat16", 8, False),
        ("int8", "float64", 2, True),
        ("int4", "float32", 1, False),
        ("int4", "float32", 2, True),
        ("int4", "mixed_float16", 2, True),
    )
    def test_table_is_quantized_only_if_rows_get_smaller(self, mode, dtype, width, is_quantized):
        layer = EmbeddingBag(5, width, embeddings_initializer="ones", dtype=dtype)
        ids = np.array([[1, 4]])
        weights = np.array([[0.5, 2]])
        float_output = layer(ids, weights)
        layer.quantize(mode)
        self.assertBitwiseEqual(layer(ids, weights), float_output)
        rebuilt_layer = EmbeddingBag.from_config(layer.get_config())
        rebuilt_layer.build()
        for checked_layer in (layer, rebuilt_layer):
            self.assertLen(checked_layer.weights, 1)
            self.assertEqual(checked_layer.embeddings.dtype == "uint8", is_quantized)
            self.assertEqual(checked_layer.embeddings.trainable, not is_quantized)

    def test_layer_subclass_requires_type_check_false(self):
        class ScaledEmbeddingBag(EmbeddingBag):
            def build(self, input_shape=None):
                super().build()
                self.scale = self.add_weight((), "normal")

            def call(self, ids):
                return super().call(ids) * self.scale

        class SubclassedModel(keras.Model):
            def __init__(self):
                super().__init__()
                self.bag = ScaledEmbeddingBag(30, 8)

            def call(self, ids):
                return self.bag(ids)

        source, target = SubclassedModel(), SubclassedModel()
        for model in (source, target):
            float_output = model(IDS)
            with self.assertWarnsRegex(UserWarning, "skipped|support"):
                model.quantize("int8", verbose=False)
            model.quantize("int8", type_check=False, verbose=False)
            self.assertAllClose(model(IDS), float_output, atol=1e-3)
        source.save_weights(path := self.make_temp_path("model.weights.h5"))
        target.load_weights(path)
        self.assertBitwiseEqual(target(IDS), source(IDS))

    @parameterized.product(dtype=["float32", "float64"], mode=EXECUTION_MODES[:3])
    @pytest.mark.slow
    def test_collection_mixes_quantized_and_float_tables(self, dtype, mode):
        specs = {"wide": Table(30, 5), "narrow": Table(30, 1), "wider": Table(30, 20)}
        layer = EmbeddingBagCollection(specs, {name: Feature(name) for name in specs}, dtype=dtype)
        layer.build()
        layer.quantize("int8")
        weights = tf.constant(self.make_random_array((3, 3), dtype))
        float_tables = dict(layer.tables)
        for name in ("wide", "wider"):
            rows = dequantize_rows(layer.tables[name].numpy(), 8, specs[name].output_dim)
            float_tables[name] = tf.cast(rows, dtype)

        def pool_with_layer():
            return layer(dict.fromkeys(specs, IDS), dict.fromkeys(specs, weights))

        def pool_float_tables():
            return {name: tso.embedding_bag(float_tables[name], IDS, weights) for name in specs}

        def compute_outputs_and_gradients(pool):
            with tf.GradientTape() as tape:
                tape.watch(weights)
                pooled = pool()
                loss = tf.reduce_sum(pooled["wide"]) + tf.reduce_sum(pooled["narrow"])
            return *pooled.values(), *tape.gradient(loss, [weights, layer.tables["narrow"]])

        results = wrap_for_mode(mode, lambda: compute_outputs_and_gradients(pool_with_layer))()
        expected_results = compute_outputs_and_gradients(pool_float_tables)
        for actual, expected in zip(results, expected_results, strict=True):
            self.assertWithinRoundingError(actual, expected, "float32")

    def test_failed_quantization_changes_no_table(self):
        tables = {"valid": Table(3, 8), "overflow": Table(3, 8, keras.initializers.Constant(1e6))}
        layer = EmbeddingBagCollection(tables, {name: Feature(name) for name in tables})
        layer.build()
        with self.assertRaisesRegex(ValueError, "overflow_embeddings.*row 0"):
            layer.quantize("int4")
        self.assertEqual([weight.dtype for weight in layer.trainable_weights], ["float32"] * 2)

    def test_dtype_policy_map_selects_mode_by_layer_path(self):
        policies = keras.dtype_policies.DTypePolicyMap()
        policies["listed"] = keras.dtype_policies.get("int4_from_float32")
        listed = EmbeddingBag(5, 8, name="listed", dtype=policies)
        unlisted = EmbeddingBag(5, 8, name="unlisted", dtype=policies)
        listed.build()
        unlisted.build()
        self.assertEqual(listed.embeddings.dtype, "uint8")
        self.assertEqual(unlisted.embeddings.dtype, "float32")
        unlisted.quantize("int8")
        self.assertEqual(policies["unlisted"].name, "int8_from_float32")

    def test_quantize_before_build_raises_value_error(self):
        with self.assertRaisesRegex(ValueError, "must be built"):
            EmbeddingBag(5, 8).quantize("int8")

    def test_quantized_layer_rejects_other_modes_and_float_rows(self):
        layer, _ = make_quantized_bag(self.make_random_array((5, 8)), 4)
        with self.assertRaisesRegex(ValueError, "already quantized to 'int4'"):
            layer.quantize("int8")
        with self.assertRaisesRegex(ValueError, "'int4', which is irreversible"):
            layer.dtype_policy = "float32"
        with self.assertRaisesRegex(ValueError, "quantized.*float64"):
            layer.set_weights([np.ones((5, 8))])

    def test_quantization_with_lora_raises_not_implemented_error(self):
        quantized_layer, _ = make_quantized_bag(self.make_random_array((5, 8)), 4)
        with self.assertRaisesRegex(NotImplementedError, "does not support LoRA"):
            quantized_layer.enable_lora(2)
        lora_layer = EmbeddingBag(5, 8, lora_rank=2)
        lora_layer.build()
        with self.assertRaisesRegex(NotImplementedError, "has LoRA"):
            lora_layer.quantize("int8")

    @pytest.mark.slow
    def test_quantization_preserves_auc_of_recommender_example(self):
        stdout = processes.run_module(
            "examples.recommender", "--quantize", "--steps", 40, "--rows", 5000
        )
        # The last lines are for float32, int8 and int4. Each starts with the mode, size and AUC.
        fields = [line.split()[1:3] for line in stdout.splitlines()[-3:]]
        sizes, aucs = np.array(fields, float).T
        self.assertAllLess(np.diff(sizes), 0)
        self.assertGreater(aucs[0], 0.75)
        self.assertWithinBound(aucs[1:], [aucs[0]] * 2, np.array([0.0005, 0.003]))

    @pytest.mark.slow
    def test_quantize_load_and_serve_allocate_no_float_table(self):
        # In multiples of the size of the float32 table.
        peak_growth = processes.run_measurement("measure_quantized_table_memory")
        quantized_table_size = 72 / 256
        # Keras reads a whole .keras file into memory, in addition to the new table.
        table_counts = {"quantize": 1, "load": 2, "load_weights": 0, "serve": 0}
        for stage, table_count in table_counts.items():
            self.assertLess(peak_growth[stage], table_count * quantized_table_size + 0.25, stage)
