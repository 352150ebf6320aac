"""The ops in `tf.data`, `tf.vectorized_map`, control flow and sessions."""

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase

# `tf.vectorized_map` stacks its results, so each batch needs the same number of distinct ids.
ID_BATCHES = np.array([[1, 5, 1, 8], [0, 2, 3, 3], [7, 7, 4, 1]])


def run_read_ops(table, ids):
    """Returns a scalar that depends on every op that only reads. `ids` has shape [4]."""
    a = tf.SparseTensor(tf.stack([ids * 0, ids], 1), tf.ones(4), [1, 9])
    products = tso.sparse_dense_matmul(a, table) + tso.binary_sparse_dense_matmul(a, table)
    rows = tso.sum_duplicates(tf.IndexedSlices(tso.embedding_bag(table, ids), ids)).values
    factor = tso.unique_with_counts(ids).count[0] + tso.unique(ids, sorted=True).idx[0]
    return tf.reduce_sum(products * rows) * tf.cast(factor, tf.float32)


def run_update_ops(variables, ids):
    """Applies proximal Adagrad and then Adafactor. In a graph, returns the last op."""
    table, accumulator, row_moments, column_moments = variables
    gradient = tf.IndexedSlices(tf.ones([4, 2]), ids)
    first_op = tso.sparse_apply_proximal_adagrad(
        table, accumulator, 0.5, 0, 0, gradient.values, ids
    )
    with tf.control_dependencies([first_op] if first_op else []):
        return tso.fused_ada_factor(
            (0, 0), 1, 0, 0.5, 0, 0.1, gradient, table, None, row_moments, column_moments, None
        )


class GraphContextTest(TestCase):
    def setUp(self):
        super().setUp()
        self.id_batches = tf.constant(ID_BATCHES)
        self.initial_table = self.make_random_array((9, 2))
        self.table = tf.Variable(self.initial_table)
        self.expected_values = [self.read_batch(ids).numpy() for ids in self.id_batches]

    def read_batch(self, ids):
        return run_read_ops(self.table, ids)

    def make_variables(self):
        slots = [tf.Variable(tf.ones(shape)) for shape in ([9, 2], [9], [2])]
        return [tf.Variable(self.initial_table), *slots]

    def compute_eagerly_updated_table(self):
        variables = self.make_variables()
        for ids in self.id_batches:
            run_update_ops(variables, ids)
        return variables[0].numpy()

    def test_dataset_map_matches_eager(self):
        dataset = tf.data.Dataset.from_tensor_slices(self.id_batches)
        values = list(dataset.map(self.read_batch, num_parallel_calls=2))
        self.assertAllEqual(values, self.expected_values)

    def test_vectorized_map_matches_eager(self):
        values = tf.vectorized_map(self.read_batch, self.id_batches)
        self.assertAllClose(values, self.expected_values)

    def test_jacobian_counts_duplicate_ids(self):
        with tf.GradientTape() as tape:
            pooled = tso.embedding_bag(self.table, [[1, 1, 2]])
        self.assertAllEqual(tape.jacobian(pooled, self.table)[0, 0, :3], [[0, 0], [2, 0], [1, 0]])

    @parameterized.parameters("cond", "while_loop", "function")
    @pytest.mark.slow
    def test_value_and_gradient_in_control_flow_match_eager(self, construct):
        def compute_sum():
            return tf.add_n([self.read_batch(self.id_batches[i]) for i in range(3)])

        def add_batch(index, total):
            return index + 1, total + self.read_batch(self.id_batches[index])

        def compute_value_and_gradient(function):
            with tf.GradientTape() as tape:
                value = function()
            return value, tape.gradient(value, self.table)

        function = {
            "cond": lambda: tf.cond(self.table[0, 0] < 99, compute_sum, lambda: 0.0),
            "while_loop": lambda: tf.while_loop(lambda i, _: i < 3, add_batch, (0, 0.0))[1],
            "function": tf.function(compute_sum),
        }[construct]
        results = tf.function(lambda: compute_value_and_gradient(function))()
        for actual, expected in zip(results, compute_value_and_gradient(compute_sum), strict=True):
            self.assertWithinRoundingError(actual, expected, "float32", operation_count=64)

    def test_updates_in_loop_and_branch_match_eager(self):
        variables = self.make_variables()

        @tf.function
        def run_updates():
            for ids in self.id_batches:
                if ids[0] >= 0:
                    run_update_ops(variables, ids)

        run_updates()
        self.assertBitwiseEqual(variables[0], self.compute_eagerly_updated_table())

    def test_v1_session_matches_eager(self):
        expected_table = self.compute_eagerly_updated_table()
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            variables = self.make_variables()
            table = variables[0]
            ids = tf.compat.v1.placeholder(tf.int64, [4])
            value = run_read_ops(table, ids)
            update_op = run_update_ops(variables, ids)
            (gradient,) = tf.gradients(value, table)
            feed = {ids: ID_BATCHES[0]}
            with self.assertRaisesRegex(tf.errors.FailedPreconditionError, "Variable"):
                session.run(update_op, feed)

            session.run(tf.compat.v1.global_variables_initializer())
            self.assertEqual(session.run(value, feed), self.expected_values[0])
            self.assertEqual(set(session.run(gradient.indices, feed)), set(ID_BATCHES[0]))
            for batch in ID_BATCHES:
                session.run(update_op, {ids: batch})
            self.assertAllEqual(session.run(table), expected_table)
