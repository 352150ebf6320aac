"""The fallback ops that an export with `stock_ops=True` traces."""

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.bags import COMBINERS, make_bag_tensor
from tests.testing.base import TestCase
from tests.testing.graphs import get_op_types
from tests.testing.parameters import select_pairwise_cases
from tf_sparse_ops._src.common import dispatch
from tf_sparse_ops._src.common.dispatch import FallbackMode
from tf_sparse_ops.layers import EmbeddingBag

SERVING_MODES = [FallbackMode.SERVING, FallbackMode.SERVING_BY_GATHERS]
DENSE_LAYOUTS = ["vector", "column", "padded", "dynamic shape"]
COMPOSITE_LAYOUTS = ["ragged", "sparse", "shuffled"]
# The pooling options, and the id that fills dense bags. With any option, that id is ignored.
OPTIONS_AND_FILL_IDS = [
    ({}, 3),
    ({"padding_id": 0}, 0),
    ({"padding_id": -1}, -1),
    ({"out_of_range": "skip"}, 9),
]


def run_serving_fallback(function, *inputs, mode=FallbackMode.SERVING, has_static_shapes=True):
    """Traces `function` as an export does, and calls it on `inputs`."""
    if has_static_shapes:
        specs = [tf.type_spec_from_value(tensor) for tensor in inputs]
    else:
        specs = [tf.TensorSpec([None] * tensor.ndim, tensor.dtype) for tensor in inputs]
    with dispatch.fallback_scope(mode):
        concrete_function = tf.function(function, autograph=False).get_concrete_function(*specs)
    assert not any("SparseOps" in op_type for op_type in get_op_types(concrete_function))
    return concrete_function(*inputs)


def make_input(layout, bags, dtype, fill_value):
    if layout in COMPOSITE_LAYOUTS:
        return make_bag_tensor(layout, bags, dtype, fill_value)
    padded = make_bag_tensor("padded", bags, dtype, fill_value)
    if layout == "vector":
        return padded[:, 0]
    return padded[:, :1] if layout == "column" else padded


class ServingFallbackTest(TestCase):
    @parameterized.parameters(
        select_pairwise_cases(
            [
                DENSE_LAYOUTS + COMPOSITE_LAYOUTS,
                [*COMBINERS, None],
                [False, True],
                OPTIONS_AND_FILL_IDS,
                ["float32", "bfloat16", "int8", "int4"],
                SERVING_MODES,
            ]
        )
    )
    def test_embedding_bag_matches_kernel(
        self, layout, combiner, has_weights, options_and_fill_id, dtype, mode
    ):
        options, fill_id = options_and_fill_id
        is_quantized = dtype.startswith("int")
        table = self.make_random_array((9, 5))
        if options and not is_quantized:
            table[0] = np.nan  # Only ignored ids can read this row.
        layer = EmbeddingBag(9, 5, weights=[table], dtype=None if is_quantized else dtype)
        if is_quantized:
            layer.quantize(dtype)
        ids = [[1, fill_id, 8, 8], [], [fill_id], [2, 5]]
        inputs = [make_input(layout, ids, tf.int32, fill_id)]
        if has_weights:
            weights = [[0.5, np.nan if options else 1, 2, 1], [], [3], [1, -1]]
            inputs.append(make_input(layout, weights, tf.float32, 7))

        def pool_bags(*inputs):
            pooled = tso.embedding_bag(layer.embeddings, *inputs, combiner=combiner, **options)
            return getattr(pooled, "flat_values", pooled)

        actual = run_serving_fallback(
            pool_bags, *inputs, mode=mode, has_static_shapes=layout != "dynamic shape"
        )
        self.assertWithinRoundingError(actual, pool_bags(*inputs), actual.dtype, operation_count=64)

    @parameterized.product(layout=["padded", "ragged", "sparse"], padding_id=[None, -1])
    def test_out_of_range_id_raises_invalid_argument_error(self, layout, padding_id):
        def pool_bags(ids):
            return tso.embedding_bag(tf.ones([3, 2]), ids, padding_id=padding_id, name="user")

        for invalid_id in (-2, 3, 2**40):
            ids = make_bag_tensor(layout, [[1, invalid_id], [2]], tf.int64, 0)
            message = f"(?s)feature_user.*{invalid_id}"
            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, message):
                run_serving_fallback(pool_bags, ids)

    @parameterized.parameters(-1, 2)
    def test_out_of_range_sparse_row_raises_invalid_argument_error(self, row_index):
        ids = tf.SparseTensor([[row_index, 0]], [1], [2, 1])
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "bag|out of range"):
            run_serving_fallback(lambda ids: tso.embedding_bag(tf.ones([3, 2]), ids), ids)

    @parameterized.parameters(*COMBINERS)
    def test_empty_bags_give_zeros(self, combiner):
        def pool_bags(ids):
            return tso.embedding_bag(tf.ones([3, 2]), ids, combiner=combiner)

        ids = tf.zeros([2, 0], tf.int64)
        actual = run_serving_fallback(pool_bags, ids, has_static_shapes=False)
        self.assertAllEqual(actual, [[0, 0], [0, 0]])

    @parameterized.parameters(*COMBINERS)
    def test_empty_table_gives_zeros_for_skipped_ids(self, combiner):
        table = tf.Variable(tf.zeros([0, 2]), shape=[None, 2])

        def pool_bags(ids):
            return tso.embedding_bag(table, ids, combiner=combiner, out_of_range="skip")

        actual = run_serving_fallback(pool_bags, tf.constant([[4], [0]]), has_static_shapes=False)
        self.assertAllEqual(actual, [[0, 0], [0, 0]])

    @parameterized.product(
        matmul=[tso.sparse_dense_matmul, tso.binary_sparse_dense_matmul],
        mode=SERVING_MODES,
        adjoint=[False, True],
    )
    def test_matmul_matches_kernel(self, matmul, mode, adjoint):
        a = tf.SparseTensor([[1, 2], [0, 0]], [2.0, 3.0], [3, 3])
        b = tf.Variable(self.make_random_array((3, 3)))
        actual = run_serving_fallback(lambda a: matmul(a, b, adjoint, adjoint), a, mode=mode)
        self.assertWithinRoundingError(actual, matmul(a, b, adjoint, adjoint), "float32")
