"""One op updates all tables of a step, and one all small dense variables."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.tensors import make_indexed_slices

DENSE_SHAPES = [(), (3,), (5, 7), (300, 300)]
TABLE_SHAPES = [(40, 4), (50, 17), (3000, 32)]


def make_variables(shapes):
    rng = np.random.default_rng(0)
    return [tf.Variable(rng.normal(size=shape), dtype=tf.float32) for shape in shapes]


def make_gradients():
    rng = np.random.default_rng(1)
    gradients = [tf.constant(rng.normal(size=shape), tf.float32) for shape in DENSE_SHAPES]
    for row_count, width in TABLE_SHAPES:
        values = tf.constant(rng.normal(size=(row_count, width)), tf.float32)
        gradients.append(make_indexed_slices(values, rng.integers(row_count, size=row_count)))
    return gradients


def list_variable_counts(function):
    """Returns the number of variables of each update op that `function` traces, ascending."""
    ops = tf.function(function, autograph=False).get_concrete_function().graph.get_operations()
    return sorted(op.get_attr("num_vars") for op in ops if op.type == "SparseOps>ApplyUpdates")


class UpdateBatchingTest(TestCase):
    @parameterized.parameters("SGD", "RowwiseAdagrad", "LazyAdam")
    def test_result_equals_one_optimizer_for_each_variable(self, name):
        def make_optimizer(variables, regularized_variables):
            optimizer = getattr(tso.optimizers, name)(0.1, weight_decay=0.1, clipvalue=1.5)
            optimizer.regularize(regularized_variables, keras.regularizers.L2(0.1))
            optimizer.build(variables)
            return optimizer

        actual, expected = (make_variables(DENSE_SHAPES + TABLE_SHAPES) for _ in range(2))
        optimizer = make_optimizer(actual, actual[-2:])
        optimizers = [
            make_optimizer([variable], [variable] if index >= len(expected) - 2 else [])
            for index, variable in enumerate(expected)
        ]
        gradients = make_gradients()
        for _ in range(2):
            optimizer.apply(gradients, actual)
            for single_optimizer, gradient, variable in zip(
                optimizers, gradients, expected, strict=True
            ):
                single_optimizer.apply([gradient], [variable])
        for actual_variable, expected_variable in zip(actual, expected, strict=True):
            self.assertBitwiseEqual(actual_variable, expected_variable)

    def test_tables_and_small_dense_variables_have_one_op_each(self):
        variables = make_variables([*DENSE_SHAPES, *TABLE_SHAPES, (600, 600)])
        optimizer = tso.optimizers.Adagrad()
        optimizer.build(variables)
        counts = list_variable_counts(
            lambda: optimizer.apply([*make_gradients(), tf.ones((600, 600))], variables)
        )
        self.assertEqual(counts, [1, len(TABLE_SHAPES), len(DENSE_SHAPES)])

    def test_invalid_gradient_changes_no_table(self):
        tables = [tf.Variable(tf.ones((3, 2)), name=name) for name in ("users", "items")]
        gradients = [make_indexed_slices(tf.ones((1, 2)), [index]) for index in (0, 3)]
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, r"items.*indices\[0\] = 3"):
            tso.optimizers.SGD().apply(gradients, tables)
        for table in tables:
            self.assertAllEqual(table, tf.ones((3, 2)))

    def test_repeated_variable_gets_each_of_its_gradients(self):
        variable, optimizer = tf.Variable([0.0]), tso.optimizers.SGD(1.0)
        optimizer.build([variable])
        optimizer.apply([tf.constant([1.0]), tf.constant([2.0])], [variable, variable])
        self.assertAllEqual(variable, [-3.0])

    def test_repeated_dynamic_table_raises_value_error(self):
        layer, optimizer = tso.layers.DynamicEmbeddingBag(2), tso.optimizers.SGD()
        with tf.GradientTape() as tape:
            pooled = layer(tf.constant([[5]]), training=True)
        variables = layer.trainable_variables
        optimizer.build(variables)
        with self.assertRaisesRegex(ValueError, "must have one gradient in a step; got 2"):
            optimizer.apply(tape.gradient(pooled, variables) * 2, variables * 2)
