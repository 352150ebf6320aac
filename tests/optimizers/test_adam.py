"""`Adam` and `AdamW`, which give a sparse gradient the update of its dense form."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.dynamic_tables import DynamicEmbeddingBag, get_rows_by_key, make_train_step
from tests.testing.execution_modes import EXECUTION_MODES, KERNEL_MODES
from tests.testing.memory import measure_peak_growth
from tests.testing.optimizer_base import Keras2OptimizerTestCase, Keras3OptimizerTestCase
from tests.testing.optimizers import ALL_ROWS_NAMES, BASE_OPTIONS, TABLE_SHAPE, train_on_random_ids
from tests.testing.parameters import ALL_CASES, parameterize_sampled_product
from tests.testing.strategies import get_mirrored_strategy
from tests.testing.tensors import make_indexed_slices, to_float64

# The `indices` of each step. Row 0 occurs only in the first step, and row 5 in none.
STEP_INDICES = [[3, 0, 3], [1, 2, 4], [4, 4, 4], [2, 1, 2], [3, 1, 4], [1, 1, 2], [4, 3, 2]]


class AdamTests(metaclass=parameterized.TestGeneratorMetaclass):
    """One subclass for each Keras version runs these tests."""

    @parameterize_sampled_product(
        name=ALL_ROWS_NAMES,
        amsgrad=[False, True],
        options=BASE_OPTIONS.values(),
        mode=EXECUTION_MODES,
    )
    @pytest.mark.slow
    def test_sparse_steps_match_keras_on_dense_gradients(self, name, amsgrad, options, mode):
        options = self.filter_supported_options(options) | {"amsgrad": amsgrad}
        steps = [self.make_gradients(indices, "float32") for indices in STEP_INDICES]
        dense_steps = [[tf.convert_to_tensor(gradient) for gradient in step] for step in steps]
        optimizer = getattr(self.optimizer_module, name)(0.125, **options)
        keras_optimizer = getattr(self.keras.optimizers, name)(0.125, **options)
        actual = self.run_steps(optimizer, steps, mode, "float32")
        expected = self.run_steps(keras_optimizer, dense_steps, "eager", "float32")
        self.assertAllWithinRoundingError(
            [*actual, *optimizer.variables], [*expected, *keras_optimizer.variables], "float32", 64
        )

    @parameterized.parameters([True, False] if ALL_CASES else [True])
    @pytest.mark.slow
    def test_regularized_model_matches_keras(self, takes_regularizers):
        models = []
        for module in (self.optimizer_module, self.keras.optimizers):
            regularizer = self.keras.regularizers.L1L2(1e-3, 1e-2)
            table = self.keras.layers.Embedding(50, 4, embeddings_regularizer=regularizer)
            models.append(self.make_model(table))
            models[-1].compile(module.AdamW(0.01, weight_decay=0.5), "mse")
        model, keras_model = models
        keras_model.set_weights(model.get_weights())
        if takes_regularizers:
            model.optimizer.take_regularizers(model)
        train_on_random_ids(model)
        train_on_random_ids(keras_model)
        self.assertAllWithinRoundingError(model.weights, keras_model.weights, "float32", 64)

    @parameterized.parameters(EXECUTION_MODES if ALL_CASES else ["function"])
    def test_update_step_override_receives_penalty_of_all_rows(self, mode):
        class OverridingAdamW(self.optimizer_module.AdamW):
            def update_step(self, gradient, *arguments):
                super().update_step(gradient, *arguments)

        regularizer = self.keras.regularizers.L1L2(0.125, 0.25)

        def make_regularized_optimizer(base_class):
            class RegularizedOptimizer(base_class):
                def build(self, variables):
                    if not self.built:
                        self.regularize(variables, regularizer)
                    super().build(variables)

            return RegularizedOptimizer(0.125, weight_decay=0.5)

        steps = [self.make_gradients(indices)[:1] for indices in STEP_INDICES]
        actual, expected = (
            self.run_steps(make_regularized_optimizer(cls), steps, step_mode, shapes=[TABLE_SHAPE])
            for cls, step_mode in [(OverridingAdamW, mode), (self.optimizer_module.AdamW, "eager")]
        )
        self.assertAllWithinRoundingError(actual, expected, "float64", 64)

    @pytest.mark.slow
    def test_mirrored_strategy_matches_summed_gradient(self):
        initial_values = self.make_random_array(TABLE_SHAPE)
        slice_values = tf.constant(self.make_random_array((2, TABLE_SHAPE[1])))
        strategy = get_mirrored_strategy()
        with strategy.scope():
            table, optimizer = self.make_variable(initial_values), self.make_optimizer("AdamW")
            optimizer.build([table])

        def run_replica_step(first_row):
            replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
            values = tf.gather(slice_values, [replica_id])
            gradient = make_indexed_slices(values, [first_row + replica_id], TABLE_SHAPE)
            self.apply_gradients(optimizer, [gradient], [table])

        run_step = tf.function(lambda row: strategy.run(run_replica_step, (row,)), autograph=False)
        expected_table = self.make_variable(initial_values)
        single_optimizer = self.make_optimizer("AdamW")
        for first_row in (0, 3, 1):
            run_step(tf.constant(first_row))
            gradient = make_indexed_slices(slice_values, [first_row, first_row + 1], TABLE_SHAPE)
            self.apply_gradients(single_optimizer, [gradient], [expected_table])
        self.assertBitwiseEqual(table, expected_table)

    def test_adamw_without_weight_decay_raises_value_error(self):
        with self.assertRaisesRegex(ValueError, "weight_decay must be a number.*; got None"):
            self.optimizer_module.AdamW(weight_decay=None)

    @parameterized.parameters(ALL_ROWS_NAMES)
    def test_lazy_weight_decay_is_rejected(self, name):
        with self.assertRaisesRegex((TypeError, ValueError), "lazy_weight_decay"):
            getattr(self.optimizer_module, name)(lazy_weight_decay=True)


class Keras3AdamTest(AdamTests, Keras3OptimizerTestCase):
    @pytest.mark.slow
    def test_step_allocates_no_dense_gradient(self):
        table, optimizer = tf.Variable(tf.ones([2**19, 32])), tso.optimizers.AdamW()
        gradient = make_indexed_slices(tf.ones([3, 32]), [5, 1, 5], table.shape)
        optimizer.apply([gradient], [table])
        table_bytes = table.shape.num_elements() * table.dtype.size
        growth = measure_peak_growth(lambda: optimizer.apply([gradient], [table]))
        self.assertLess(growth, table_bytes / 4)


class Keras2AdamTest(AdamTests, Keras2OptimizerTestCase):
    pass


class DynamicTableAdamTest(TestCase):
    @parameterize_sampled_product(
        mode=KERNEL_MODES,
        shards=[1, 3],
        options=[{"amsgrad": True}, {"gradient_accumulation_steps": 2}, {"clipvalue": 0.5}],
    )
    @pytest.mark.slow
    def test_training_matches_fixed_table(self, mode, shards, options):
        keys = self.rng.integers(-(2**63), 2**63 - 1, 30)
        initial_rows = DynamicEmbeddingBag(5, seed=3)(keys, training=True)
        dynamic = DynamicEmbeddingBag(5, seed=3, shards=shards)
        fixed = tso.layers.EmbeddingBag(30, 5, weights=[initial_rows])
        train_dynamic = make_train_step(dynamic, tso.optimizers.Adam(0.1, **options), mode)
        train_fixed = make_train_step(fixed, tso.optimizers.Adam(0.1, **options), mode)
        for key_count in range(5, 31, 5):
            ids = np.append(self.rng.integers(0, key_count, 3), range(key_count - 5, key_count))
            train_dynamic(tf.constant(keys[ids]))
            train_fixed(tf.constant(ids))
        self.assertBitwiseEqual(dynamic(keys), fixed.embeddings)

    @parameterized.product(mode=KERNEL_MODES, shards=[1, 2])
    def test_items_reports_moved_rows_and_evict_removes_unused_keys(self, mode, shards):
        layer = DynamicEmbeddingBag(2, shards=shards)
        train_step = make_train_step(layer, tso.optimizers.Adam(0.1), mode)
        train_step(tf.constant([1, 2, 3]))
        rows_before = get_rows_by_key(layer.table)
        train_step(tf.constant([3, 3, 3]))
        changed_rows = get_rows_by_key(layer.table, since=1)
        self.assertCountEqual(changed_rows, [1, 2, 3])
        for key, row in changed_rows.items():
            self.assertNotEqual(row, rows_before[key])
        self.assertEmpty(get_rows_by_key(layer.table, since=2))
        self.assertCountEqual(layer.table.evict(unused_for=1).numpy(), [1, 2])

    def test_moments_follow_their_keys_after_removal(self):
        rows = []
        for removes_key in (False, True):
            layer = DynamicEmbeddingBag(2, seed=3)
            optimizer = tso.optimizers.AdamW(0.1)
            optimizer.regularize(layer.table, keras.regularizers.L2(0.25))
            train_step = make_train_step(layer, optimizer)
            train_step(tf.constant([1, 2, 3]))
            if removes_key:
                layer.table.remove([1])
            train_step(tf.constant([4]))
            rows.append(to_float64(layer(tf.constant([2, 3, 4]))))
        self.assertBitwiseEqual(*rows)
