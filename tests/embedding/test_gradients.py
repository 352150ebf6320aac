"""The gradients of lookups, in combination with tapes, functions, sessions and optimizers."""

import threading
import unittest

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.bags import COMBINERS, INPUT_FORMATS, make_bag_tensor
from tests.testing.base import TestCase
from tests.testing.execution_modes import EXECUTION_MODES, KERNEL_MODES, wrap_for_mode
from tests.testing.parameters import parameterize_sampled_product
from tests.testing.paths import STORED_FILES_DIRECTORY
from tests.testing.tensors import to_float64
from tf_sparse_ops._src.ops.update import apply_update
from tf_sparse_ops._src.ops.update_options import UpdateOptions
from tf_sparse_ops.layers import EmbeddingBagCollection, Feature, Table

WEIGHTED_LOOKUPS = ["weighted_bag", "weighted_matmul"]
LOOKUPS = ["bag", "binary_matmul", *WEIGHTED_LOOKUPS]


def pool_one_bag(lookup, table, ids, weights):
    """Sums the rows `ids` of `table` with one of `LOOKUPS`. Only weighted ones apply `weights`."""
    if lookup == "bag":
        return tso.embedding_bag(table, [ids])
    if lookup == "weighted_bag":
        return tso.embedding_bag(table, [ids], weights[None])
    indices = [[0, row_index] for row_index in ids]
    matrix = tf.SparseTensor(indices, tf.convert_to_tensor(weights), [1, table.shape[0]])
    if lookup == "binary_matmul":
        return tso.binary_sparse_dense_matmul(matrix, table)
    return tso.sparse_dense_matmul(matrix, table)


def make_collection(tables_by_feature, **options):
    """Returns a built collection whose tables have 5 rows of width 1."""
    tables = {table_name: Table(5, 1) for table_name in tables_by_feature.values()}
    features = {name: Feature(table_name) for name, table_name in tables_by_feature.items()}
    layer = EmbeddingBagCollection(tables, features, **options)
    layer.build()
    return layer


class DerivativeValuesTest(TestCase):
    @parameterize_sampled_product(input_format=INPUT_FORMATS, combiner=[*COMBINERS, None])
    @pytest.mark.slow
    def test_first_and_second_order_gradients_match_numeric(self, input_format, combiner):
        ids = make_bag_tensor(input_format, [[1, 2, 2, 9], [], [0, 3]], tf.int64, 3)

        def pool_ids(table, weight_values):
            weights = weight_values if input_format == "padded" else ids.with_values(weight_values)
            pooled = tso.embedding_bag(table, ids, weights, combiner, 3, "skip")
            return getattr(pooled, "flat_values", pooled)

        def compute_squared_gradient_norm(table, weight_values):
            with tf.GradientTape() as tape:
                tape.watch([table, weight_values])
                loss = tf.sin(pool_ids(table, weight_values))
            gradients = tape.gradient(loss, [table, weight_values])
            values = [getattr(gradient, "values", gradient) for gradient in gradients]
            return tf.add_n([tf.reduce_sum(tensor**2) for tensor in values])

        weight_values = self.rng.random(getattr(ids, "values", ids).shape) + 0.5
        for function in (pool_ids, compute_squared_gradient_norm):
            table = self.make_random_array((4, 3), "float64")
            self.assertGradientsMatchNumeric(function, table, weight_values)

    @parameterized.parameters(*LOOKUPS)
    def test_forward_mode_computes_the_jvp(self, lookup):
        table = tf.Variable([[1.0], [10.0]])
        with tf.autodiff.ForwardAccumulator(table, tf.ones([2, 1])) as accumulator:
            pooled = pool_one_bag(lookup, table, [0, 1], tf.ones(2))
        self.assertAllEqual(accumulator.jvp(pooled), [[2]])


class TableGradientTest(TestCase):
    @pytest.mark.slow
    def test_xla_function_returns_gradients_of_two_tables_with_same_ids(self):
        tables = [tf.Variable(tf.ones([9, 1])) for _ in range(2)]

        @tf.function(jit_compile=True)
        def compute_gradients(ids):
            with tf.GradientTape() as tape:
                pooled = [tso.embedding_bag(table, ids) for table in tables]
            return tape.gradient(pooled, tables)

        for gradient in compute_gradients(tf.constant([[1, 1, 5], [7, 7, 7]])):
            self.assertAllEqual(gradient.indices, [1, 5, 7])
            self.assertAllEqual(gradient.values, [[2], [1], [3]])

    @parameterize_sampled_product(lookup=LOOKUPS, is_persistent=[False, True])
    def test_gradient_through_a_function_stays_sparse_for_ftrl(self, lookup, is_persistent):
        table = tf.Variable(tf.ones([1_000_000, 1]))
        weights = tf.Variable(tf.ones(4))
        ids = [5, 9, 70, 71]
        function = wrap_for_mode("function", lambda: pool_one_bag(lookup, table, ids, weights))
        # A persistent tape or a second tape makes the function support higher-order gradients.
        with tf.GradientTape(is_persistent) as tape, tf.GradientTape():
            pooled = function()
        gradient = tape.gradient(pooled, table)
        self.assertAllEqual(gradient.indices, ids)
        tso.optimizers.Ftrl(0.1).apply([gradient], [table])
        self.assertAllEqual(np.flatnonzero(table.numpy() != 1), ids)

    @parameterized.parameters(*LOOKUPS)
    def test_traced_step_with_constant_inputs_updates_the_table(self, lookup):
        table = tf.Variable(tf.ones([3, 2]))
        optimizer = tso.optimizers.SGD(1.0)

        def train_step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(pool_one_bag(lookup, table, [0, 2], tf.ones(2)))
            optimizer.apply([tape.gradient(loss, table)], [table])

        wrap_for_mode("function", train_step)()
        self.assertAllEqual(table, [[0, 0], [1, 1], [0, 0]])

    @parameterized.product(lookup=LOOKUPS, mode=EXECUTION_MODES)
    def test_duplicate_ids_give_one_slice_per_row(self, lookup, mode):
        table = tf.Variable(tf.ones([5, 1]))

        def compute_gradient():
            with tf.GradientTape() as tape:
                pooled = pool_one_bag(lookup, table, [1, 1, 3], tf.ones(3))
            return tape.gradient(pooled, table)

        gradient = wrap_for_mode(mode, compute_gradient)()
        self.assertAllEqual(gradient.indices, [1, 3])
        self.assertAllEqual(gradient.values, [[2], [1]])

    @parameterized.parameters(*EXECUTION_MODES)
    def test_features_of_a_shared_table_give_one_slice_per_row(self, mode):
        layer = make_collection({"a": "shared", "b": "shared"}, concatenate=True)

        def compute_gradient():
            with tf.GradientTape() as tape:
                pooled = layer({"a": tf.constant([[1, 1]]), "b": tf.constant([[1, 3]])})
            return tape.gradient(pooled, layer.weights[0])

        gradient = wrap_for_mode(mode, compute_gradient)()
        self.assertAllEqual(gradient.indices, [1, 3])
        self.assertAllEqual(gradient.values, [[3], [1]])

    @parameterized.product(mode=EXECUTION_MODES, batch_size=[2, None])
    @pytest.mark.slow
    def test_unused_feature_adds_no_rows_to_the_gradient(self, mode, batch_size):
        layer = make_collection({"a": "a", "b": "b", "also a": "a"})

        def compute_gradients(ids):
            with tf.GradientTape() as tape:
                pooled = layer({"a": ids, "b": ids, "also a": ids + 1})
                # The cotangent is zero only at run time, so its rows must be in the gradient.
                loss = pooled["a"] * tf.cast(ids * 0, tf.float32)
            return tape.gradient(loss, layer.weights)

        function = wrap_for_mode(mode, compute_gradients)
        if mode != "eager":
            function = function.get_concrete_function(tf.TensorSpec([batch_size], tf.int32))
        used_gradient, unused_gradient = function(tf.constant([0, 2]))
        self.assertAllEqual(used_gradient.indices, [0, 2])
        self.assertIsNone(unused_gradient)

    def test_feature_with_an_eager_cotangent_is_treated_as_used(self):
        layer = make_collection({"a": "a", "b": "b"})
        eager_cotangent = tf.ones([1, 1])

        @tf.custom_gradient
        def replace_cotangent(tensor):
            return tf.identity(tensor), lambda _: eager_cotangent

        def compute_gradient():
            with tf.GradientTape() as tape:
                pooled = layer(dict.fromkeys("ab", tf.constant([3])))
                loss = replace_cotangent(pooled["a"]) + pooled["b"]
            return tape.gradient(loss, layer.weights[0])

        self.assertAllEqual(wrap_for_mode("function", compute_gradient)().values, [[1]])

    def test_gradient_uses_the_table_shape_of_the_forward_pass(self):
        table = tf.Variable(tf.ones([2, 1]), shape=[None, 1])
        with tf.GradientTape() as tape:
            pooled = tso.embedding_bag(table, [[1, 3]], out_of_range="skip")
        table.assign(tf.ones([5, 1]))
        gradient = tape.gradient(pooled, table)
        self.assertAllEqual(gradient.indices, [1])
        self.assertAllEqual(gradient.dense_shape, [2, 1])

    @unittest.skipUnless("xla" in EXECUTION_MODES, "XLA is very slow under the sanitizers.")
    @pytest.mark.slow
    def test_keras_optimizer_gives_the_same_table_under_xla(self):
        tables = []
        for jit_compile in (False, True):
            layer = tso.layers.EmbeddingBag(5, 1, embeddings_initializer="ones")
            model = keras.Sequential([keras.Input((3,), dtype="int64"), layer])
            model.compile(keras.optimizers.Adagrad(0.5), "mse", jit_compile=jit_compile)
            model.train_on_batch(np.array([[1, 1, 3]]), np.zeros(1))
            tables.append(to_float64(layer.embeddings))
        self.assertWithinRoundingError(*tables, "float32")


class TableWriteTest(TestCase):
    """Writes to a table during a lookup, or between a lookup and its weight gradient."""

    @parameterized.product(mode=KERNEL_MODES, lookup=WEIGHTED_LOOKUPS, was_gathered=[False, True])
    def test_weight_gradient_uses_the_rows_of_the_forward_pass(self, mode, lookup, was_gathered):
        table = tf.Variable([[1.0], [10.0], [100.0]])
        weights = tf.Variable([1.0, 1.0])
        optimizer = tso.optimizers.SGD(1.0)
        optimizer.build([table])
        if was_gathered:  # A gather switches the variable to copy-on-read mode.
            tf.gather(table, [0])

        def update_and_differentiate():
            with tf.GradientTape(persistent=True) as tape:
                pooled = pool_one_bag(lookup, table, [0, 1], weights)
            table_gradient = tape.gradient(pooled, table)
            self.assertIsInstance(table_gradient, tf.IndexedSlices)
            optimizer.apply([table_gradient], [table])
            return tape.gradient(pooled, weights)

        self.assertAllEqual(wrap_for_mode(mode, update_and_differentiate)(), [1, 10])
        self.assertAllEqual(table, [[0], [9], [100]])

    @parameterized.product(mode=KERNEL_MODES, lookup=WEIGHTED_LOOKUPS, uses_cond=[False, True])
    @pytest.mark.slow
    def test_weight_gradient_through_a_function_uses_the_rows_of_the_forward_pass(
        self, mode, lookup, uses_cond
    ):
        table = tf.Variable([[1.0], [10.0], [100.0]])
        weights = tf.Variable([1.0, 1.0])

        def pool_rows(weights):
            return pool_one_bag(lookup, table, [0, 1], weights)

        def pool_rows_in_cond(weights):
            return tf.cond(weights[0] > 0, lambda: pool_rows(weights), lambda: tf.zeros([1, 1]))

        inner_function = wrap_for_mode("function", pool_rows_in_cond if uses_cond else pool_rows)

        def update_and_differentiate():
            with tf.GradientTape() as tape:
                pooled = inner_function(weights * 1)
            apply_update("sgd", [table], tf.ones([3, 1]), [], UpdateOptions(1.0))
            return tape.gradient(pooled, weights)

        function = wrap_for_mode(mode, update_and_differentiate)
        self.assertAllEqual([function(), function()], [[1, 10], [0, 9]])

    def test_assign_runs_after_the_weight_gradient_of_an_inner_function(self):
        table = tf.Variable(tf.ones([10, 128]))
        identity = tf.Variable(tf.eye(128))

        @tf.function(autograph=False)
        def compute_weight_gradient(weights):
            outputs = tso.embedding_bag(table, tf.zeros([256, 4], tf.int64), weights)
            for _ in range(10):  # Delays the gradient, so that an unordered assign would run first.
                outputs @= identity
            return tf.gradients(outputs, weights)[0]

        @tf.function(autograph=False)
        def differentiate_between_assigns(weights):
            table.assign(tf.ones([10, 128]))
            gradient = compute_weight_gradient(weights)
            table.assign(tf.zeros([10, 128]))
            return gradient[0, 0]

        results = {float(differentiate_between_assigns(tf.ones([256, 4]))) for _ in range(20)}
        self.assertEqual(results, {128})

    @pytest.mark.slow
    def test_stored_graph_without_saved_rows_rejects_a_changed_table(self):
        module = tf.saved_model.load(STORED_FILES_DIRECTORY / "0.2.0/learned_weights")
        for table in module.tables[2:]:
            with tf.GradientTape() as tape:
                loss = module.nested_loss()
            table.assign_add(tf.ones_like(table))
            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, r"table.*changed.*0\.2\.0"):
                tape.gradient(loss, module.weights)

    @pytest.mark.slow
    def test_concurrent_lookups_do_not_discard_a_slice_assignment(self):
        ones = tf.ones([499_999, 32])
        for _ in range(5):
            table = tf.Variable(tf.zeros([500_000, 32]))
            writer = threading.Thread(target=lambda table=table: table[1:].assign(ones))
            writer.start()
            while writer.is_alive():
                tso.embedding_bag(table, [[0, 1]])
            self.assertTrue(np.all(table.numpy()[1:] == 1))


class SessionTest(TestCase):
    @parameterized.parameters(*WEIGHTED_LOOKUPS)
    def test_second_minimize_uses_the_rows_of_the_forward_pass(self, lookup):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            table = tf.Variable([[1.0], [10.0]])
            weights = tf.Variable([1.0, 1.0])
            loss = tf.reduce_sum(pool_one_bag(lookup, table, [0, 1], weights))
            optimizer = tf.compat.v1.train.GradientDescentOptimizer(1.0)
            with tf.control_dependencies([optimizer.minimize(loss, var_list=[table])]):
                train_op = optimizer.minimize(loss, var_list=[weights])
            session.run(tf.compat.v1.global_variables_initializer())
            session.run(train_op)
            self.assertAllEqual(session.run(weights), [0, -9])

    @parameterized.product(
        is_ragged=[False, True], uses_fallback=[False, True], padding_id=[None, 1]
    )
    def test_weights_with_separate_structure_tensors_are_accepted(
        self, is_ragged, uses_fallback, padding_id
    ):
        def build_lookup():
            ids = tf.ragged.constant([[0, 1]])
            weights = tf.ragged.constant([[2.0, 3.0]])
            if not is_ragged:
                ids, weights = ids.to_sparse(), weights.to_sparse()
            return tso.embedding_bag([[1.0], [10.0]], ids, weights, padding_id=padding_id)

        if uses_fallback:
            build_lookup = tso.stock_ops()(build_lookup)
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            pooled = session.run(build_lookup())
        self.assertAllEqual(pooled, [[2 if padding_id else 32]])

    @parameterized.parameters(*LOOKUPS)
    def test_reference_variable_is_accepted_as_table(self, lookup):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            table = tf.compat.v1.Variable([[1.0], [10.0]], use_resource=False)
            pooled = pool_one_bag(lookup, table, [0, 1], tf.ones(2))
            session.run(table.initializer)
            self.assertAllEqual(session.run(pooled), [[11]])
