"""SavedModels are served with the op library or, if they use stock ops, without it."""

import contextlib
import json

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing import processes
from tests.testing.base import TestCase
from tests.testing.collection_model import COLLECTION_BATCH, make_collection_model
from tests.testing.graphs import has_custom_ops
from tests.testing.padded_model import PADDED_IDS, make_padded_model

# Serves one request from two SavedModels without importing tf_sparse_ops. The op library is loaded
# only after the model with stock ops has been served.
SERVER_PROGRAM = """
import json, sys
import tensorflow as tf

request_json, stock_ops_path, library_path, custom_ops_path = sys.argv[1:]

def serve_request(path):
    model = tf.saved_model.load(path)
    function = model.signatures["serving_default"]
    specs = function.structured_input_signature[1]
    request = json.loads(request_json)
    inputs = {name: tf.constant(request[name], specs[name].dtype) for name in request}
    return function(**inputs)["output_0"].numpy().tolist()

stock_ops_output = serve_request(stock_ops_path)
tf.load_op_library(library_path)
print(json.dumps([stock_ops_output, serve_request(custom_ops_path)]))
assert "tf_sparse_ops" not in sys.modules
"""


def encode_collection_batch():
    """Returns `COLLECTION_BATCH` as the JSON of a request."""
    request = {name: COLLECTION_BATCH[name] for name in ("tags", "candidate")}
    for component in ("indices", "values", "dense_shape"):
        request[f"city_{component}"] = getattr(COLLECTION_BATCH["city"], component)
    for name in ("history", "recency"):
        request[f"{name}_values"] = COLLECTION_BATCH[name].values
        request[f"{name}_row_lengths"] = COLLECTION_BATCH[name].row_lengths()
    return json.dumps({name: np.asarray(tensor).tolist() for name, tensor in request.items()})


@pytest.mark.slow
class SavedModelTest(TestCase):
    def test_export_is_served_without_python_package(self):
        model = make_collection_model()
        model.compile(tso.optimizers.Adagrad(0.1), "mse")
        dataset = tf.data.Dataset.from_tensors((COLLECTION_BATCH, [1.0, 2.0, 3.0]))
        model.fit(dataset, shuffle=False, verbose=0)
        expected = model.predict(dataset, verbose=0)
        tso.export(model, stock_ops_path := self.make_temp_path("model"), stock_ops=True)
        tso.export(model, custom_ops_path := self.make_temp_path("model"))
        self.assertFalse(has_custom_ops(stock_ops_path))
        self.assertTrue(has_custom_ops(custom_ops_path))

        arguments = [encode_collection_batch(), stock_ops_path, tso.library_path(), custom_ops_path]
        stdout = processes.run_python("-c", SERVER_PROGRAM, *arguments, PYTHONPATH="")
        stock_ops_output, custom_ops_output = json.loads(stdout)
        self.assertAllClose(stock_ops_output, expected)
        self.assertAllClose(custom_ops_output, expected)

    @parameterized.product(stock_ops=[False, True], method=["model.export", "tf.saved_model.save"])
    def test_builtin_save_functions_respect_stock_ops_scope(self, stock_ops, method):
        model = make_padded_model()
        expected = model.predict(PADDED_IDS, verbose=0)
        path = self.make_temp_path("model")
        with tso.stock_ops() if stock_ops else contextlib.nullcontext():
            if method == "model.export":
                model.export(path, verbose=False)
            else:
                tf.saved_model.save(model, path)
        self.assertEqual(has_custom_ops(path), not stock_ops)
        loaded = tf.saved_model.load(path)
        serve = loaded.signatures["serving_default"]
        for batch_size in (1, 3):
            actual = serve(tf.constant(PADDED_IDS[:batch_size]))["output_0"]
            self.assertAllClose(actual, expected[:batch_size])
