"""Dynamic tables in exported SavedModels."""

import contextlib
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.dynamic_models import fit_on_day, make_day_data, make_model
from tests.testing.dynamic_tables import DynamicEmbeddingBag
from tests.testing.execution_modes import wrap_for_mode
from tests.testing.graphs import get_op_types
from tests.testing.parameters import ALL_CASES, parameterize_sampled_product

EXPORT_METHODS = ["tso", "portable", "tso inside stock_ops", "keras", "keras inside stock_ops"]
# Pairs of an export method and a shard count.
if ALL_CASES:
    EXPORT_CASES = [(method, shards) for method in EXPORT_METHODS for shards in (1, 2)]
else:
    EXPORT_CASES = list(zip(EXPORT_METHODS, [1, 1, 1, 1, 2], strict=True))
# Each function maps distinct non-negative integers to distinct keys.
KEY_PATTERNS = {
    "consecutive": lambda indices: indices,
    "high bits": lambda indices: indices << 32,
    "scattered": lambda indices: indices * -0x2545F4914F6CDD1D,
    "extreme": lambda indices: np.where(
        indices % 2, tf.int64.min + indices, tf.int64.max - indices
    ),
}


class ExportTest(TestCase):
    def make_lookup_model(self, **layer_options):
        """Returns a model with 8 rows, and a batch of keys of which one is unknown."""
        layer = DynamicEmbeddingBag(4, "mean", **layer_options)
        layer.table.assign(np.arange(8) << 33, self.make_random_array((8, 4)))
        keys = keras.Input((2,), dtype="int64", name="x")
        return keras.Model(keys, layer(keys)), tf.constant([[1 << 33, 5], [0, 7 << 33]])

    def export_model(self, model, method):
        path = self.make_temp_path("model")
        scope = tso.stock_ops() if method.endswith("inside stock_ops") else contextlib.nullcontext()
        with scope:
            if method.startswith("keras"):
                model.export(path, verbose=False)
            else:
                tso.export(model, path, stock_ops=method == "portable")
        return path

    @parameterize_sampled_product(model_type=["functional", "subclassed"], stock_ops=[True, False])
    @pytest.mark.slow
    def test_export_matches_model_output(self, model_type, stock_ops):
        model = make_model(model_type, run_eagerly=True)
        for day in (0, 1):
            fit_on_day(model, day)
        inputs, _ = make_day_data(2)
        signature = {name: tf.TensorSpec(x.shape, x.dtype) for name, x in inputs.items()}
        path = self.make_temp_path("model")
        tso.export(model, path, stock_ops, input_signature=signature)
        serve = tf.saved_model.load(path).signatures["serving_default"]
        has_custom_ops = any("SparseOps" in op_type for op_type in get_op_types(serve))
        self.assertEqual(has_custom_ops, not stock_ops)
        for _ in range(2):
            self.assertAllClose(serve(**inputs)["output_0"], model(inputs))

    @pytest.mark.slow
    def test_portable_export_of_empty_and_nonempty_table_runs_in_session(self):
        layer = DynamicEmbeddingBag(1, padding_id=7)
        model = keras.Sequential([keras.Input((3,), dtype="int64", name="x"), layer])
        for expected in (0, 1):  # The first export precedes the assignment.
            path = self.export_model(model, "portable")
            layer.table.assign([-1, 7], [[1.0], [10.0]])
            with tf.Graph().as_default(), tf.compat.v1.Session() as session:
                meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], path)
                signature = meta_graph.signature_def["serving_default"]
                feed = {signature.inputs["x"].name: [[-1, 7, 8]]}
                output = session.run(signature.outputs["output_0"].name, feed)
                self.assertAllEqual(output, [[expected]])

    @pytest.mark.slow
    def test_keras_export_does_not_admit_keys(self):
        model = make_model("functional", run_eagerly=True)
        fit_on_day(model, 0)
        inputs, _ = make_day_data(2)
        loaded = tf.saved_model.load(self.export_model(model, "keras"))
        for _ in range(2):
            self.assertAllClose(loaded.serve(inputs), model(inputs))

    @parameterized.parameters(EXPORT_CASES)
    @pytest.mark.slow
    def test_export_omits_candidates_and_loads_as_tfsm_layer(self, method, shards):
        candidate_count = 500_000 if ALL_CASES else 50_000  # Each takes 16 bytes.
        model, keys = self.make_lookup_model(min_count=2, shards=shards)
        model(np.arange(1, candidate_count + 1).reshape(-1, 2), training=True)
        path = self.export_model(model, method)
        variable_bytes = sum(file.stat().st_size for file in Path(path, "variables").iterdir())
        self.assertLess(variable_bytes, 10_000)
        if shards == 1 and method != "keras inside stock_ops":  # Other graphs are larger.
            self.assertLess(Path(path, "saved_model.pb").stat().st_size, 90_000)
        self.assertAllClose(keras.layers.TFSMLayer(path)(keys), model(keys))
        table = model.layers[1].table
        self.assertEqual(sum(shard.candidates.shape[0] for shard in table.shards), candidate_count)

    def test_portable_export_can_be_frozen(self):
        model, keys = self.make_lookup_model()
        loaded = tf.saved_model.load(self.export_model(model, "portable"))
        frozen = convert_variables_to_constants_v2(loaded.signatures["serving_default"])
        self.assertEmpty(frozen.variables)
        self.assertAllClose(frozen(keys)[0], model(keys))

    @parameterize_sampled_product(key_count=[1, 2, 3], pattern=KEY_PATTERNS)
    @pytest.mark.slow
    def test_small_fallback_index_finds_exactly_stored_keys(self, key_count, pattern):
        self.assertFallbackFindsStoredKeys(key_count, pattern)

    @parameterize_sampled_product(key_count=[1000, 50_000], pattern=KEY_PATTERNS)
    @pytest.mark.slow
    def test_large_fallback_index_finds_exactly_stored_keys(self, key_count, pattern):
        self.assertFallbackFindsStoredKeys(key_count, pattern)

    def assertFallbackFindsStoredKeys(self, key_count, pattern):
        indices = np.arange(2 * key_count)
        keys = KEY_PATTERNS[pattern](indices)
        layer = DynamicEmbeddingBag(1)
        layer.table.assign(keys[::2], 1 + indices[::2, None])
        pooled = wrap_for_mode("stock", layer)(tf.constant(keys))
        self.assertAllEqual(pooled[:, 0], np.where(indices % 2, 0, 1 + indices))
