"""Dynamic tables: gradients, moving averages and copies that outlive a table version."""

import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.dynamic_tables import (
    DynamicEmbeddingBag,
    get_rows_by_key,
    make_sequential_model,
    make_train_step,
)
from tests.testing.execution_modes import KERNEL_MODES, wrap_for_mode
from tests.testing.graphs import get_op_types
from tests.testing.tensors import to_float64


def make_layer(row_width=1, **options):
    """Returns a layer with the keys 1, 2 and 3. Each element of a row equals its key."""
    layer = DynamicEmbeddingBag(row_width, **options)
    layer.table.assign([1, 2, 3], np.repeat([[1], [2], [3]], row_width, 1))
    return layer


def replace_first_key(layer):
    """Replaces key 1 with key 9, which renumbers the rows but keeps the row count."""
    layer.table.remove([1])
    layer.table.assign([9], np.full((1, layer.output_dim), 9))


def compute_gradients(layer, keys):
    with tf.GradientTape() as tape:
        pooled = layer(tf.constant(keys))
    return tape.gradient(pooled, layer.trainable_weights)


class PendingGradientTest(TestCase):
    @parameterized.product(shards=[1, 2], renumbering_time=["before backward", "before apply"])
    def test_gradient_is_remapped_after_renumbering(self, shards, renumbering_time):
        layer = make_layer(combiner="mean", shards=shards)
        with tf.GradientTape() as tape:
            pooled = layer(tf.constant([[1, 2]]))
        if renumbering_time == "before backward":
            replace_first_key(layer)
        gradients = tape.gradient(pooled, layer.trainable_weights)
        if renumbering_time == "before apply":
            replace_first_key(layer)
        tso.optimizers.SGD(1.0).apply(gradients, layer.trainable_weights)
        self.assertEqual(get_rows_by_key(layer.table), {2: [1.5], 3: [3], 9: [9]})

    @parameterized.product(
        mode=KERNEL_MODES, options=[{}, {"clipnorm": 9.0}, {"gradient_accumulation_steps": 2}]
    )
    @pytest.mark.slow
    def test_clipped_gradient_is_remapped_across_function_boundaries(self, mode, options):
        layer = make_layer()
        optimizer = tso.optimizers.SGD(1.0, **options)
        optimizer.build(layer.trainable_weights)

        def compute_clipped_gradients():
            clipped_gradients, _ = tf.clip_by_global_norm(compute_gradients(layer, [2]), 9.0)
            return clipped_gradients

        gradients = wrap_for_mode(mode, compute_clipped_gradients)()
        replace_first_key(layer)
        apply_gradients = wrap_for_mode(mode, lambda gradients: optimizer.apply(gradients))
        for _ in range(options.get("gradient_accumulation_steps", 1)):
            apply_gradients(gradients)
        self.assertEqual(get_rows_by_key(layer.table), {2: [1], 3: [3], 9: [9]})

    def test_fused_gradient_is_remapped_after_renumbering(self):
        layer = make_layer()
        optimizer = tso.optimizers.Adagrad(1.0, initial_accumulator_value=0.0, epsilon=0.0)
        optimizer.build(layer.trainable_weights)

        @tf.function
        def train_step():
            with tf.GradientTape() as tape:
                pooled = layer(tf.constant([1, 3]))
            with tf.control_dependencies([pooled]):
                renumber_op = tf.py_function(lambda: replace_first_key(layer), [], [])
            with tf.control_dependencies([renumber_op]):
                optimizer.apply(tape.gradient(pooled, layer.trainable_weights))

        train_step()
        op_types = get_op_types(train_step.get_concrete_function())
        self.assertIn("SparseOps>DeferredBagsGrad", op_types)
        self.assertEqual(get_rows_by_key(layer.table), {2: [2], 3: [2], 9: [9]})

    @parameterized.parameters("in order", "reversed", "concatenated")
    def test_equal_indices_of_different_versions_update_different_keys(self, order):
        layer = make_layer()
        (first,) = compute_gradients(layer, [2])
        replace_first_key(layer)
        (second,) = compute_gradients(layer, [3, 3])
        self.assertAllEqual(first.indices, second.indices)
        values = tf.concat([first.values, second.values], 0)
        indices = tf.concat([first.indices, second.indices], 0)
        gradients_by_order = {
            "in order": [first, second],
            "reversed": [second, first],
            "concatenated": [tf.IndexedSlices(values, indices, first.dense_shape)],
        }
        optimizer = tso.optimizers.SGD(1.0)
        for gradient in gradients_by_order[order]:
            optimizer.apply([gradient], layer.trainable_weights)
        self.assertEqual(get_rows_by_key(layer.table), {2: [1], 3: [1], 9: [9]})

    def test_gradient_is_remapped_after_renumbering_between_two_lookups(self):
        layer = make_layer()
        with tf.GradientTape() as tape:
            pooled = layer(tf.constant([2]))
            replace_first_key(layer)
            pooled += 2 * layer(tf.constant([9]))
        variables = layer.trainable_weights
        tso.optimizers.SGD(1.0).apply(tape.gradient(pooled, variables), variables)
        self.assertEqual(get_rows_by_key(layer.table), {2: [1], 3: [3], 9: [7]})

    def test_gradient_without_dense_shape_is_remapped(self):
        layer = make_layer()
        (gradient,) = compute_gradients(layer, [2])
        replace_first_key(layer)
        rebuilt_gradient = tf.IndexedSlices(gradient.values.numpy(), gradient.indices.numpy())
        tso.optimizers.SGD(1.0).apply([rebuilt_gradient], layer.trainable_weights)
        self.assertEqual(get_rows_by_key(layer.table), {2: [1], 3: [3], 9: [9]})

    def test_stale_dense_gradient_raises_and_leaves_variables_unchanged(self):
        layer = make_layer()
        scalar = tf.Variable(1.0)
        variables = [scalar, *layer.trainable_weights]
        optimizer = tso.optimizers.SGD(1.0)

        def compute_dense_gradients():
            (table_gradient,) = compute_gradients(layer, [2])
            return [tf.ones([]), tf.constant(to_float64(table_gradient))]

        gradients = compute_dense_gradients()
        replace_first_key(layer)
        with self.assertRaisesRegex(tf.errors.AbortedError, "(?i)dense.*compute"):
            optimizer.apply(gradients, variables)
        self.assertEqual(get_rows_by_key(layer.table), {2: [2], 3: [3], 9: [9]})
        self.assertEqual(float(scalar), 1)
        optimizer.apply(compute_dense_gradients(), variables)
        self.assertEqual(get_rows_by_key(layer.table), {2: [1], 3: [3], 9: [9]})

    @parameterized.parameters(KERNEL_MODES)
    def test_failed_step_does_not_block_key_removal(self, mode):
        layer = make_layer()
        optimizer = tso.optimizers.SGD()
        optimizer.learning_rate.assign(np.nan)
        train_step = make_train_step(layer, optimizer, mode)
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "learning_rate.*nan"):
            train_step(tf.constant([1]))
        layer.table.remove([1])
        self.assertEqual(get_rows_by_key(layer.table), {2: [2], 3: [3]})
        self.assertEqual(layer.table.step, 0)


class TableVariablesTest(TestCase):
    @parameterized.parameters(1, 2)
    @pytest.mark.slow
    def test_moving_averages_are_realigned_after_set_weights(self, shards):
        layer = make_layer(shards=shards)
        model = make_sequential_model(layer)
        model.compile(tso.optimizers.SGD(0.0, use_ema=True), "mse", run_eagerly=shards > 1)
        weights = model.get_weights()
        layer.table.remove([1])
        layer.table.assign([4], [[4.0]])
        model.train_on_batch(np.array([2]), np.ones(1))
        model.set_weights(weights)
        layer.table.assign([5], [[5.0]])
        callbacks = [keras.callbacks.SwapEMAWeights()]
        predictions = model.predict(np.array([1, 2, 3, 5]), callbacks=callbacks, verbose=0)
        self.assertAllEqual(predictions[:, 0], [1, 2, 3, 5])

    def test_stateless_scope_records_assignment_without_changing_table(self):
        layer = make_layer()
        with keras.StatelessScope() as scope:
            layer.weights[0].assign(np.zeros((3, 1)))
        self.assertAllEqual(scope.get_current_value(layer.weights[0]), np.zeros((3, 1)))
        self.assertEqual(get_rows_by_key(layer.table), {1: [1], 2: [2], 3: [3]})

    def test_shape_equality_and_hash_include_row_count(self):
        shape = make_layer(2).weights[0].shape
        self.assertTrue(shape == (3, 2))
        self.assertFalse(shape == (5, 2))
        self.assertEqual(hash(shape), hash(tf.TensorShape([3, 2])))

    def test_model_summary_reports_current_table_size(self):
        layer = make_layer()
        model = make_sequential_model(layer)
        for expected in (r"Trainable params: 3 \(12\.00 B", r"Trainable params: 4 \(16\.00 B"):
            lines = []
            model.summary(print_fn=lines.append)
            self.assertRegex("".join(lines), expected)
            layer.table.assign([4], [[4.0]])

    @parameterized.product(
        copy_table=[copy.deepcopy, lambda table: pickle.loads(pickle.dumps(table))],
        is_quantized=[False, True],
    )
    def test_copied_table_is_independent(self, copy_table, is_quantized):
        layer = make_layer(16, shards=2)
        if is_quantized:
            layer.quantize("int8")
        table = copy_table(layer.table)
        table.assign([4], np.full((1, 16), 4))
        self.assertEqual((len(table), len(layer.table)), (4, 3))
        self.assertEqual(get_rows_by_key(table), {key: [key] * 16 for key in (1, 2, 3, 4)})
