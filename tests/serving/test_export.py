"""Exports with `stock_ops=True`, which contain only TensorFlow's built-in ops."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tf_sparse_ops as tso
from tests.testing import processes
from tests.testing.base import TestCase
from tests.testing.execution_modes import wrap_for_mode
from tests.testing.graphs import has_custom_ops
from tests.testing.strategies import get_mirrored_strategy
from tf_sparse_ops._src.common import dispatch
from tf_sparse_ops.layers import EmbeddingBag

IDS = np.array([[1, 2, 2, 0], [0, 0, 0, 0], [8, 1, 0, 3]])


def make_model(layer_class=EmbeddingBag, **layer_options):
    ids = keras.Input((4,), dtype="int64", name="ids")
    return keras.Model(ids, layer_class(9, 4, **layer_options)(ids))


class StockOpsExportTest(TestCase):
    def export_with_stock_ops(self, model):
        """Returns the path of the SavedModel."""
        path = self.make_temp_path("model")
        tso.export(model, path, stock_ops=True)
        self.assertFalse(has_custom_ops(path))
        return path

    @parameterized.parameters(False, True)
    @pytest.mark.slow
    def test_graph_has_fewer_ops_than_keras_embedding(self, mask_zero):
        def count_exported_ops(model):
            loaded = tf.saved_model.load(self.export_with_stock_ops(model))
            graph = loaded.serve.concrete_functions[0].graph
            return sum(op.type != "Const" for op in graph.get_operations())

        ids = keras.Input((4,), dtype="int64")
        rows = keras.layers.Embedding(9, 4, mask_zero=mask_zero)(ids)
        reference = keras.Model(ids, keras.layers.GlobalAveragePooling1D()(rows))
        model = make_model(combiner="mean", mask_zero=mask_zero)
        self.assertLess(count_exported_ops(model), count_exported_ops(reference))

    @parameterized.parameters("tied", "gather")
    @pytest.mark.slow
    def test_request_does_not_copy_table(self, second_table_use):
        # In multiples of the size of the table.
        peak_growth = processes.run_measurement("measure_exported_table_memory", second_table_use)
        self.assertLess(peak_growth, 0.25)

    @parameterized.parameters(
        ({}, None),
        ({"combiner": "mean", "padding_id": 0}, "int8"),
        ({"combiner": "sqrtn", "out_of_range": "skip"}, "int4"),
        ({"combiner": "max", "padding_id": 0}, None),
        ({"combiner": None, "padding_id": -1}, None),
    )
    @pytest.mark.slow
    @pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")
    def test_export_converts_to_tflite(self, layer_options, quantization_mode):
        model = make_model(**layer_options)
        if quantization_mode:
            model.quantize(quantization_mode, verbose=False)
        converter = tf.lite.TFLiteConverter.from_saved_model(self.export_with_stock_ops(model))
        interpreter = tf.lite.Interpreter(model_content=converter.convert())
        serve = interpreter.get_signature_runner("serving_default")
        self.assertWithinRoundingError(serve(ids=IDS)["output_0"], model(IDS), "float32")

    def test_reduce_any_is_not_reported_as_custom_op(self):
        ids = keras.Input((4,), dtype="int64")
        self.export_with_stock_ops(keras.Model(ids, keras.ops.any(ids > 0, axis=1)))

    def test_variables_can_be_converted_to_constants(self):
        model = make_model(padding_id=0)
        with tso.stock_ops():
            traced = tf.function(model).get_concrete_function(tf.TensorSpec([None, 4], tf.int64))
        loaded = tf.saved_model.load(self.export_with_stock_ops(model))
        for function in (traced, loaded.signatures["serving_default"]):
            frozen_function = convert_variables_to_constants_v2(function)
            self.assertEmpty(frozen_function.variables)
            actual = tf.nest.flatten(frozen_function(tf.constant(IDS)))[0]
            self.assertWithinRoundingError(actual, model(IDS), "float32")

    @pytest.mark.slow
    def test_function_traced_with_custom_ops_raises_value_error(self):
        class TracedEmbeddingBag(EmbeddingBag):
            @tf.function
            def call(self, ids):
                return super().call(ids)

        self.export_with_stock_ops(make_model(TracedEmbeddingBag))

        model = make_model(TracedEmbeddingBag)
        tso.export(model, self.make_temp_path("model"))  # Traces `call` with the custom ops.
        path = self.make_temp_path("model")
        with self.assertRaisesRegex(ValueError, "cannot replace .*EmbeddingBags.*tf.function"):
            tso.export(model, path, stock_ops=True)
        self.assertFalse(tf.io.gfile.exists(f"{path}/saved_model.pb"))

    @parameterized.parameters("eager", "function")
    def test_stock_ops_scope_applies_to_replicas_but_not_other_threads(self, mode):
        strategy = get_mirrored_strategy()
        uses_kernels = []

        def record_dispatch():
            """Appends one value for each of the two replicas, and one for the calling thread."""
            strategy.run(lambda: uses_kernels.append(dispatch.can_use_kernels()))
            uses_kernels.append(dispatch.can_use_kernels())

        with tso.stock_ops():
            thread = threading.Thread(target=wrap_for_mode(mode, record_dispatch))
            thread.start()
            thread.join()
            wrap_for_mode(mode, record_dispatch)()
        self.assertEqual(uses_kernels, [True] * 3 + [False] * 3)
