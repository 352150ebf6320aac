"""In a graph, a table's gradient is fused into its update, with bitwise equal results."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.execution_modes import KERNEL_MODES, wrap_for_mode
from tests.testing.graphs import FUSED_GRADIENT_OPS, run_and_get_op_types
from tests.testing.optimizers import ELEMENTWISE_NAMES, make_optimizer
from tests.testing.parameters import parameterize_sampled_product, select_covering_cases
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.ops.update import apply_update
from tf_sparse_ops._src.ops.update_options import UpdateOptions
from tf_sparse_ops.layers import EmbeddingBagCollection, Feature, Table

ROW_COUNT, BAG_COUNT, BAG_LENGTH = 300, 600, 16
UNFUSED_GRADIENT_OPS = {"SparseOps>StatelessBagsGrad", "SparseOps>SparseDenseMatMulRows"}


def make_sparse_matrix(ids, weights):
    bag_indices = np.repeat(np.arange(BAG_COUNT), BAG_LENGTH)
    indices = tf.stack([bag_indices, tf.reshape(ids, [-1])], 1)
    return tf.SparseTensor(indices, tf.reshape(weights, [-1]), [BAG_COUNT, ROW_COUNT])


# Each takes a table, ids and weights.
LOOKUPS = {
    "sum": lambda table, ids, _: tso.embedding_bag(table, ids),
    "mean": lambda table, *batch: tso.embedding_bag(table, *batch, "mean", padding_id=3),
    "binary": lambda table, *batch: tso.binary_sparse_dense_matmul(
        make_sparse_matrix(*batch), table
    ),
    "weighted": lambda table, *batch: tso.sparse_dense_matmul(make_sparse_matrix(*batch), table),
}


class GradientFusionTest(TestCase):
    def make_batch(self, dtype="float32"):
        """Returns ids and weights. Half of the ids are equal, so their sum is split into chunks."""
        ids = self.rng.integers(0, ROW_COUNT - 9, (BAG_COUNT, BAG_LENGTH))
        ids[:, ::2] = 7
        return tf.constant(ids), tf.constant(np.abs(self.make_random_array(ids.shape, dtype)))

    def compare_graph_with_eager(self, make_step, *batch):
        """Asserts that two steps are bitwise equal in both modes. Returns the graph's op types."""
        results = []
        for mode in KERNEL_MODES:
            keras.utils.set_random_seed(0)
            run_step, optimizer, variables = make_step()
            optimizer.build(variables)
            run_step = wrap_for_mode(mode, run_step)
            op_types = run_and_get_op_types(run_step, *batch)
            run_step(*batch)
            results.append([*variables, *optimizer.variables])
        self.assertBitwiseEqual(*results)
        return op_types

    def train_one_table(
        self, lookup="sum", name="Adagrad", width=37, dtype="float32", reads_slices=False, **options
    ):
        """Calls `compare_graph_with_eager` for `LOOKUPS[lookup]` and the optimizer `name`."""
        initial_values = self.make_random_array((ROW_COUNT, width), dtype)
        output_gradient = self.make_random_array((BAG_COUNT, width), dtype)

        def make_step():
            table, optimizer = tf.Variable(initial_values), make_optimizer(name, **options)

            def run_step(*batch):
                with tf.GradientTape() as tape:
                    pooled = LOOKUPS[lookup](table, *batch)
                gradient = tape.gradient(pooled, table, tf.constant(output_gradient))
                optimizer.apply([gradient], [table])
                return tf.reduce_sum(gradient.values) if reads_slices else None

            return run_step, optimizer, [table]

        return self.compare_graph_with_eager(make_step, *self.make_batch(dtype))

    def assertFused(self, op_types):
        self.assertLen(op_types & FUSED_GRADIENT_OPS, 1)
        self.assertEmpty(op_types & UNFUSED_GRADIENT_OPS)

    @parameterized.parameters(*select_covering_cases([LOOKUPS, [1, 37], ["float32", "float64"]], 2))
    @pytest.mark.slow
    def test_each_lookup_is_fused_on_each_simd_target(self, lookup, width, dtype):
        for _ in self.iterate_simd_targets():
            self.assertFused(self.train_one_table(lookup, width=width, dtype=dtype))

    @parameterized.parameters(*ELEMENTWISE_NAMES)
    def test_each_elementwise_optimizer_is_fused(self, name):
        options = {"clipvalue": 0.5, "weight_decay": 0.25, "loss_scale_factor": 2.0}
        self.assertFused(self.train_one_table(name=name, **options))

    @parameterized.parameters(
        {"name": "Adafactor"},
        {"dtype": "bfloat16"},
        {"clipnorm": 0.5},
        {"gradient_accumulation_steps": 2},
    )
    def test_step_that_needs_stored_slices_is_not_fused(self, **options):
        self.assertEmpty(self.train_one_table(**options) & FUSED_GRADIENT_OPS)

    def test_slices_can_be_read_after_update(self):
        self.assertNotEmpty(self.train_one_table(reads_slices=True) & UNFUSED_GRADIENT_OPS)

    @parameterize_sampled_product(
        concatenate=[False, True], trained_table_count=[3, 2], trains_weights=[False, True]
    )
    def test_collection_is_fused(self, concatenate, trained_table_count, trains_weights):
        tables = {"a": Table(ROW_COUNT, 8), "b": Table(ROW_COUNT, 3), "c": Table(ROW_COUNT, 8)}
        features = {
            "w": Feature("c"),
            "x": Feature("a"),
            "y": Feature("b"),
            "z": Feature("a", "mean"),
        }

        def make_step():
            layer = EmbeddingBagCollection(tables, features, concatenate)
            layer.build(None)
            optimizer, scale = make_optimizer("Adagrad"), keras.Variable(1.0)
            variables = layer.weights[:trained_table_count]
            if trains_weights:
                variables.append(scale)

            def run_step(ids, weights):
                inputs = {name: (ids + ord(name)) % ROW_COUNT for name in features}
                with tf.GradientTape() as tape:
                    pooled = layer(inputs, {"y": weights * scale if trains_weights else weights})
                    losses = [tf.square(output) for output in tf.nest.flatten(pooled)]
                optimizer.apply(tape.gradient(losses, variables), variables)

            return run_step, optimizer, variables

        self.assertFused(self.compare_graph_with_eager(make_step, *self.make_batch()))

    @parameterized.parameters(1, 3)
    def test_fit_is_fused(self, steps_per_execution):
        inputs = keras.Input((BAG_LENGTH,), dtype="int64")
        model = keras.Model(inputs, tso.layers.EmbeddingBag(ROW_COUNT, 1)(inputs))
        model.compile(make_optimizer("Adagrad"), "mse", steps_per_execution=steps_per_execution)
        ids, _ = self.make_batch()
        self.assertFused(
            run_and_get_op_types(
                lambda: model.fit(ids, np.ones(BAG_COUNT), batch_size=100, verbose=0)
            )
        )

    def test_session_can_feed_slices(self):
        with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
            table = tf.Variable(tf.ones((3, 1)))
            (gradient,) = tf.gradients(tso.embedding_bag(table, [[0, 1]]), [table])
            tso.optimizers.SGD(1.0).apply([gradient], [table])
            updates = [op for op in graph.get_operations() if op.type == "SparseOps>ApplyUpdates"]
            session.run(tf.compat.v1.global_variables_initializer())
            session.run(updates, {gradient.values: [[0.25], [0.5]]})
            self.assertAllEqual(session.run(table), [[0.75], [0.5], [1]])

    def test_step_runs_with_check_numerics(self):
        tf.debugging.enable_check_numerics()
        self.addCleanup(tf.debugging.disable_check_numerics)
        self.train_one_table()

    def test_out_of_range_id_raises_and_leaves_table_unchanged(self):
        table, optimizer = tf.Variable(tf.ones((3, 2))), make_optimizer("Adagrad")

        @tf.function
        def run_step(ids):
            with tf.GradientTape() as tape:
                pooled = tso.embedding_bag(table, ids)
            optimizer.apply([tape.gradient(pooled, table)], [table])

        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, r"ids\[0,1\] = 3 is not in"):
            run_step(tf.constant([[0, 3]]))
        self.assertAllEqual(table, tf.ones((3, 2)))

    @parameterized.parameters(
        ((4, 2), "float32", r"indices\[0\] = 4 is not in \[0, 4\)"),
        ((5, 3), "float32", r"grad.*\[5, ?3\]"),
        ((5, 2, 1), "float32", r"grad.*\[5, ?2, ?1\]"),
        ((5, 2), "float64", "grad.*(double|float64)"),
    )
    def test_deferred_gradient_of_other_shape_or_dtype_raises(self, shape, dtype, message):
        variant = kernels.sparse_ops_deferred_mat_mul_rows([[4, 0]], [1.0], [5, 1], tf.ones((1, 2)))
        variable = tf.Variable(tf.ones(shape, dtype))
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, message):
            apply_update("sgd", [variable], variant, [], UpdateOptions(1.0))
        self.assertAllEqual(variable, tf.ones(shape, dtype))

    def test_unrelated_variant_raises_invalid_argument(self):
        variant = tf.raw_ops.OptionalNone()
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "deferred gradient"):
            apply_update("sgd", [tf.Variable([[1.0]])], variant, [], UpdateOptions(1.0))
