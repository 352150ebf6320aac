"""The encoding of sparse and ragged inputs and outputs in the signature of an export."""

import json
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.bags import make_bag_tensor
from tests.testing.base import TestCase
from tests.testing.parameters import parameterize_sampled_product
from tests.testing.paths import REPOSITORY_ROOT
from tf_sparse_ops.layers import EmbeddingBag, SparseDense


def merge_requests(*requests):
    """Batches `requests` as TensorFlow Serving does: it pads a tensor with its first element."""

    def pad_and_concatenate(arrays):
        max_shape = np.max([array.shape for array in arrays], 0)
        padded_arrays = []
        for array in arrays:
            paddings = [(0, 0), *((0, size) for size in (max_shape - array.shape)[1:])]
            padded_arrays.append(np.pad(array, paddings, constant_values=array.flat[0]))
        return np.concatenate(padded_arrays)

    return {
        name: pad_and_concatenate([np.array(request[name]) for request in requests])
        for name in requests[0]
    }


class SignatureTest(TestCase):
    def export_and_load(self, model, **export_options):
        """Returns a function from a request, a dict of arrays, to the first output."""
        tso.export(model, path := self.make_temp_path("model"), **export_options)
        loaded = tf.saved_model.load(path)

        def serve_request(request):
            # Referring to `loaded` here keeps its variables alive.
            function = loaded.signatures["serving_default"]
            specs = function.structured_input_signature[1]
            inputs = {name: tf.constant(request[name], specs[name].dtype) for name in request}
            return function(**inputs)["output_0"]

        return serve_request

    @parameterized.parameters(False, True)
    @pytest.mark.slow
    def test_padded_requests_can_be_merged(self, stock_ops):
        history = keras.Input((None,), dtype="int64", ragged=True, name="history")
        tags = keras.Input((None,), dtype="int64", sparse=True, name="tags")
        counts = keras.Input((50,), sparse=True, name="counts")
        layer = EmbeddingBag(9, 2, "mean")
        output = layer(history) + layer(tags) + SparseDense(2)(counts)
        model = keras.Model([history, tags, counts], output)
        first_request = {
            "history": [[4, 7, 1], [99, 99, 99]],
            "history_lengths": [3, 0],
            "tags_indices": [[0], [0]],
            "tags_values": [[5], [-1]],
            "tags_lengths": [1, 0],
            "counts_indices": [[49], [3]],
            "counts_values": [[2.0], [3.0]],
            "counts_lengths": [1, 1],
        }
        second_request = {
            "history": [[8]],
            "history_lengths": [1],
            "tags_indices": [[0, 1]],
            "tags_values": [[2, 3]],
            "tags_lengths": [2],
            "counts_indices": [[0, 9]],
            "counts_values": [[4.0, 5.0]],
            "counts_lengths": [2],
        }
        expected = model(
            [
                make_bag_tensor("ragged", [[4, 7, 1], [], [8]], tf.int64, 0),
                make_bag_tensor("sparse", [[5], [], [2, 3]], tf.int64, 0),
                tf.SparseTensor([[0, 49], [1, 3], [2, 0], [2, 9]], [2.0, 3.0, 4.0, 5.0], [3, 50]),
            ]
        )
        serve = self.export_and_load(model, stock_ops=stock_ops, padded=True)
        actual = serve(merge_requests(first_request, second_request))
        self.assertWithinRoundingError(actual, expected, "float32")

        zero_lengths = {"history_lengths": [0], "tags_lengths": [0], "counts_lengths": [0]}
        self.assertAllEqual(serve(second_request | zero_lengths), [[0, 0]])
        invalid_lengths = [("history", [2]), ("history", [-1]), ("counts", [3]), ("tags", [1, 0])]
        for name, lengths in invalid_lengths:
            message = f"input .{{1,2}}{name}.*lengths must have one element for each row"
            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, message):
                serve(second_request | {f"{name}_lengths": lengths})

    def test_padded_inputs_of_higher_rank_are_decoded(self):
        class SumModel(keras.Model):
            def call(self, inputs):
                ragged_sum = tf.reduce_sum(inputs["ragged"], [1, 2, 3])
                weighted_entries = tf.sparse.to_dense(inputs["sparse"]) * [1, 10]
                return ragged_sum + tf.reduce_sum(weighted_entries, [1, 2])

        model = SumModel()
        model.build(None)
        input_signature = {
            "ragged": tf.RaggedTensorSpec([None, None, 2, None], tf.float32),
            "sparse": tf.SparseTensorSpec([None, None, 2]),
        }
        serve = self.export_and_load(model, input_signature=input_signature, padded=True)
        request = {
            "ragged": np.ones((2, 2, 2, 3)),
            "ragged_lengths": [2, 1],
            "ragged_lengths_1": [[[1, 2], [3, 0]], [[1, 1], [9, 9]]],
            "sparse_indices": [[[7, 7]], [[4, 1]]],
            "sparse_values": [[5], [3]],
            "sparse_lengths": [0, 1],
        }
        self.assertAllEqual(serve(request), [6, 32])

    @parameterized.parameters(False, True)
    @pytest.mark.slow
    def test_sparse_input_of_rank_3_is_decoded(self, stock_ops):
        model = keras.Sequential([keras.Input((3, 5), sparse=True, name="x"), SparseDense(2)])
        x = tf.sparse.from_dense(self.make_random_array((2, 3, 5)))
        serve = self.export_and_load(model, stock_ops=stock_ops)
        request = {"x_indices": x.indices, "x_values": x.values, "x_dense_shape": x.dense_shape}
        self.assertAllClose(serve(request), model(x))

    @parameterized.parameters(False, True)
    @pytest.mark.slow
    def test_subclassed_model_requires_input_signature(self, stock_ops):
        class SubclassedModel(keras.Model):
            def __init__(self):
                super().__init__()
                self.bag = EmbeddingBag(9, 2)

            def call(self, inputs):
                return tf.reduce_sum(self.bag(inputs["visits"]), 1)

        model = SubclassedModel()
        visits = tf.ragged.constant([[[1, 2], []], [], [[8]]])
        expected = model({"visits": visits})
        with self.assertRaisesRegex(ValueError, "input_signature must be set"):
            self.export_and_load(model, stock_ops=stock_ops)

        input_signature = {"visits": tf.type_spec_from_value(visits)}
        serve = self.export_and_load(model, stock_ops=stock_ops, input_signature=input_signature)
        outer_row_lengths, inner_row_lengths = visits.nested_row_lengths()
        request = {
            "visits_values": visits.flat_values,
            "visits_row_lengths": outer_row_lengths,
            "visits_row_lengths_1": inner_row_lengths,
        }
        self.assertAllClose(serve(request), expected)

    @parameterized.parameters(False, True)
    @pytest.mark.slow
    def test_mismatched_weights_shape_raises_invalid_argument_error(self, stock_ops):
        ids = keras.Input((None,), dtype="int64", name="ids")
        weights = keras.Input((None,), name="weights")
        pooled = EmbeddingBag(9, 1, "mean", embeddings_initializer="ones")(ids, weights)
        serve = self.export_and_load(keras.Model([ids, weights], pooled), stock_ops=stock_ops)
        request = {"ids": np.ones((2, 3), np.int64), "weights": np.ones((2, 3))}
        self.assertAllEqual(serve(request), [[1], [1]])
        for shape in [(2, 1), (1, 3), (3, 2)]:
            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "weights.*shape.* ids"):
                serve(request | {"weights": np.ones(shape)})

    @parameterized.parameters(False, True)
    def test_rank_1_sparse_indices_are_accepted_only_if_empty(self, stock_ops):
        ids = keras.Input((None,), dtype="int64", sparse=True, name="x")
        serve = self.export_and_load(keras.Model(ids, EmbeddingBag(9, 1)(ids)), stock_ops=stock_ops)
        request = {"x_indices": [], "x_values": [], "x_dense_shape": [2, 3]}
        self.assertAllEqual(serve(request), [[0], [0]])
        message = r"indices must have shape \[n, 2\]"
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, message):
            serve(request | {"x_indices": [0, 1], "x_values": [4]})

    @parameterize_sampled_product(stock_ops=[False, True], has_dict_output=[False, True])
    def test_ragged_output_is_split_into_named_tensors(self, stock_ops, has_dict_output):
        ids = keras.Input((None,), dtype="int64", ragged=True, name="x")
        rows = EmbeddingBag(9, 1, None, weights=[np.arange(9)[:, None]])(ids)
        model = keras.Model(ids, {"rows": rows} if has_dict_output else rows)
        tso.export(model, path := self.make_temp_path("model"), stock_ops)
        request = {"x_values": [4, 7, 1], "x_row_lengths": [2, 0, 1]}
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], path)
            signature = meta_graph.signature_def["serving_default"]
            response = session.run(
                {key: output.name for key, output in signature.outputs.items()},
                {signature.inputs[key].name: value for key, value in request.items()},
            )
        name = "rows" if has_dict_output else "output_0"
        expected = {f"{name}_values": [[4], [7], [1]], f"{name}_row_lengths": [2, 0, 1]}
        self.assertEqual({key: value.tolist() for key, value in response.items()}, expected)

    def test_invalid_row_lengths_raise_invalid_argument_error(self):
        ids = keras.Input((None,), dtype="int64", ragged=True, name="x")
        serve = self.export_and_load(keras.Model(ids, EmbeddingBag(9, 2)(ids)), stock_ops=True)
        overflowing_lengths = [2**62] * 4 + [3]  # Their int64 sum is 3.
        message = "input .{1,2}x.*row lengths must be non-negative and sum to"
        for row_lengths in ([1, 1], [4], [4, -1], [], overflowing_lengths):
            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, message):
                serve({"x_values": [1, 2, 3], "x_row_lengths": row_lengths})

    @pytest.mark.slow
    def test_documented_rest_requests_are_served(self):
        markdown = (REPOSITORY_ROOT / "docs/deployment.md").read_text()
        examples = re.findall(r"\| (dense|ragged|sparse)(, padded)? \| `(\{.*\})` \|", markdown)
        self.assertLen(examples, 5)
        powers_of_ten = 10.0 ** np.arange(9)[:, None]
        for input_format, padded_suffix, body_text in examples:
            input_options = {} if input_format == "dense" else {input_format: True}
            ids = keras.Input((None,), dtype="int64", name="x", **input_options)
            layer = EmbeddingBag(9, 1, padding_id=-1, weights=[powers_of_ten])
            serve = self.export_and_load(keras.Model(ids, layer(ids)), padded=bool(padded_suffix))
            body = json.loads(body_text)
            if instances := body.get("instances"):
                request = {
                    name: [instance[name] for instance in instances] for name in instances[0]
                }
            else:
                request = body["inputs"]
            self.assertAllEqual(serve(request), [[10_010_000], [10]])
