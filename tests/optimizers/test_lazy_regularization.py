"""Regularizers that the optimizers apply lazily, to the rows in `indices`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from examples import regularizers
from tests.testing import reference
from tests.testing.base import TestCase
from tests.testing.execution_modes import EXECUTION_MODES, KERNEL_MODES, wrap_for_mode
from tests.testing.graphs import FUSED_GRADIENT_OPS, run_and_get_op_types
from tests.testing.optimizers import LAZY_NAMES, make_optimizer, select_optimizer_names
from tests.testing.parameters import FLOAT_DTYPES, parameterize_sampled_product
from tests.testing.regularization import ID_BATCHES, L1_FACTOR, L2_FACTOR
from tests.testing.tensors import make_indexed_slices, to_float64

ROW_COUNT = 7
# The `indices` of each step's gradient, or None for a dense gradient.
STEP_INDICES = [[1, 1, 2], [2, 0, 2], [6, 6, 2], [3, 3, 3], None, [4, 1, 3], [0, 5, 5]]


def copy_with_override(optimizer):
    """Returns an equal optimizer whose `update_step` override only calls its base class."""

    class OverridingOptimizer(type(optimizer)):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate)

    return OverridingOptimizer(**optimizer.get_config())


def apply_zero_gradient_after_gap(optimizer, table, regularizer, gap, mode="eager"):
    """Returns row 0 of `table` after its first update, in step number `gap`."""
    optimizer.regularize(table, regularizer)
    optimizer.build([table])
    optimizer.iterations.assign(gap - 1)
    gradient = make_indexed_slices(tf.zeros([1, table.shape[1]]), [0])
    wrap_for_mode(mode, lambda: optimizer.apply([gradient], [table]))()
    return to_float64(table)[0]


class LazyRegularizationTest(TestCase):
    def assertStepsMatchReference(self, optimizer, mode, width=5, dtype="float32"):
        """Compares each step with a reference step from the optimizer's own variables."""
        table = tf.Variable(self.make_random_array((ROW_COUNT, width), dtype))
        optimizer.regularize([table], keras.regularizers.L1L2(L1_FACTOR, L2_FACTOR))
        optimizer.build([table])
        (state,) = optimizer._get_states([table])
        slots = state.get_update_slots()
        last_step_slot = slots.pop("last_step")
        variables = [table, *slots.values()]
        rule = optimizer._make_algorithm().get_rule(table, None)
        hyperparameters = list(rule.hyperparameters.values())
        learning_rate = float(optimizer.learning_rate)
        clip_value = optimizer.clipvalue or np.inf
        run_step = wrap_for_mode(mode, lambda gradient: optimizer.apply([gradient], [table]))
        last_steps = np.zeros(ROW_COUNT)
        for step, indices in enumerate(STEP_INDICES):
            if indices is None:
                rows = np.arange(ROW_COUNT)
                gradient = tf.constant(self.make_random_array((ROW_COUNT, width), dtype))
            else:
                rows = np.unique(indices)
                values = self.make_random_array((len(indices), width), dtype)
                gradient = make_indexed_slices(values, indices, table.shape)
            before = [to_float64(variable) for variable in variables]
            for _ in range(optimizer.gradient_accumulation_steps or 1):
                run_step(gradient)

            weights = before[0]
            row_gradients = to_float64(gradient)[rows] / (optimizer.loss_scale_factor or 1)
            row_gradients = np.clip(row_gradients, -clip_value, clip_value)
            row_gradients += reference.compute_penalty_gradient(weights[rows], L1_FACTOR, L2_FACTOR)
            decayed_rows = rows if optimizer.lazy_weight_decay else ...
            weights[decayed_rows] *= 1 - learning_rate * (optimizer.weight_decay or 0)
            shrink = reference.make_lazy_shrinkage(step - last_steps[rows], L1_FACTOR, L2_FACTOR)
            expected = reference.apply_update(
                rule.name, before, row_gradients, rows, learning_rate, hyperparameters, step, shrink
            )
            for pair in zip(variables, expected, strict=True):
                self.assertWithinRoundingError(*pair, dtype, operation_count=64)
            last_steps[rows] = step + 1
        self.assertAllEqual(last_step_slot, last_steps)

    @parameterize_sampled_product(name=LAZY_NAMES, mode=EXECUTION_MODES)
    @pytest.mark.slow
    def test_each_optimizer_matches_reference(self, name, mode):
        self.assertStepsMatchReference(make_optimizer(name), mode)

    @parameterized.parameters(*LAZY_NAMES)
    @pytest.mark.slow
    def test_update_step_override_matches_reference(self, name):
        self.assertStepsMatchReference(copy_with_override(make_optimizer(name)), "function")

    @parameterize_sampled_product(name=["SGD", "RowwiseAdagrad"], dtype=["float32", "float64"])
    @pytest.mark.slow
    def test_each_width_and_simd_target_matches_reference(self, name, dtype):
        for _ in self.iterate_simd_targets():
            for width in (1, 3, 16, 17, 50):
                self.assertStepsMatchReference(make_optimizer(name), "eager", width, dtype)

    @parameterized.product(
        options=[
            {"clipvalue": 0.25, "loss_scale_factor": 2.0},
            {"gradient_accumulation_steps": 2},
            {"weight_decay": 0.5},
            {"weight_decay": 0.5, "lazy_weight_decay": True},
        ],
        mode=[mode for mode in EXECUTION_MODES if mode in ("eager", "xla")],
    )
    @pytest.mark.slow
    def test_base_options_match_reference(self, options, mode):
        self.assertStepsMatchReference(make_optimizer("Adagrad", **options), mode)

    @parameterize_sampled_product(name=LAZY_NAMES, mode=EXECUTION_MODES, dtype=FLOAT_DTYPES)
    @pytest.mark.slow
    def test_missed_steps_never_increase_weight_magnitude(self, name, mode, dtype):
        table = tf.Variable([[0.02, -0.02, 0]], dtype=dtype)
        before = to_float64(table)[0]
        optimizer = getattr(tso.optimizers, name)()
        regularizer = keras.regularizers.L1L2(1e-3, 1e-3)
        after = apply_zero_gradient_after_gap(optimizer, table, regularizer, 10_000, mode)
        self.assertAllLessEqual(np.abs(after) - np.abs(before), 0)

    @parameterized.parameters("float32", "float64")
    def test_l2_decays_exponentially_with_missed_steps(self, dtype):
        regularizer = keras.regularizers.L2(L2_FACTOR)
        for _ in self.iterate_simd_targets():
            for gap in (1, 2, 30, 2000, 30_000, 2**20, 2**50):
                optimizer, table = tso.optimizers.SGD(0.125), tf.Variable([[1, -2]], dtype=dtype)
                row = apply_zero_gradient_after_gap(optimizer, table, regularizer, gap)
                factor = np.exp(-(gap - 1) * L2_FACTOR / 4) - L2_FACTOR / 4
                self.assertWithinRoundingError(row, [factor, -2 * factor], dtype, operation_count=4)

    def test_sgd_subclass_matches_sgd_after_many_missed_steps(self):
        for optimizer in (tso.optimizers.SGD(0.1), copy_with_override(tso.optimizers.SGD(0.1))):
            table, regularizer = tf.Variable([[1.0]]), keras.regularizers.L2(0.01)
            row = apply_zero_gradient_after_gap(optimizer, table, regularizer, 2000)
            self.assertAllClose(row, [np.exp(-3.998) - 0.002])

    @parameterized.parameters("SGD", "Adagrad")
    @pytest.mark.slow
    def test_dense_gradient_matches_keras_regularizer(self, name):
        regularizer = keras.regularizers.L1L2(0.1, 0.2)
        results = []
        for is_lazy in (True, False):
            keras.utils.set_random_seed(0)
            optimizer = getattr(tso.optimizers if is_lazy else keras.optimizers, name)(0.1)
            layer = keras.layers.Dense(2, kernel_regularizer=None if is_lazy else regularizer)
            model = keras.Sequential([keras.Input((3,)), layer])
            if is_lazy:
                optimizer.regularize(layer.kernel, regularizer)
            model.compile(optimizer, "mse")
            for _ in range(9):
                model.train_on_batch(ID_BATCHES / 9, np.ones((4, 2)))
            results.append(layer.kernel)
        self.assertWithinRoundingError(*results, "float32", operation_count=64)

    def test_regularized_step_is_fused(self):
        results = []
        for mode in KERNEL_MODES:
            table, optimizer = tf.Variable(tf.ones([9, 3])), make_optimizer("Adagrad")
            optimizer.regularize([table], keras.regularizers.L2(0.1))
            optimizer.build([table])

            def run_step(ids, table=table, optimizer=optimizer):
                with tf.GradientTape() as tape:
                    pooled = tso.embedding_bag(table, ids)
                optimizer.apply([tape.gradient(pooled, table)], [table])

            step = wrap_for_mode(mode, run_step)
            op_types = [run_and_get_op_types(step, tf.constant(ids[None])) for ids in ID_BATCHES]
            results.append([table, *optimizer.variables])
        self.assertNotEmpty(op_types[0] & FUSED_GRADIENT_OPS)
        self.assertBitwiseEqual(*results)

    def test_unsupported_argument_or_optimizer_raises_type_error(self):
        table, regularizer = tf.Variable([1.0]), keras.regularizers.L2()
        with self.assertRaisesRegex(TypeError, "regularizer must be.*L1L2; got.*Orthogonal"):
            make_optimizer("SGD").regularize(table, keras.regularizers.OrthogonalRegularizer())
        with self.assertRaisesRegex(TypeError, "variables.*tf.Variable.*EagerTensor"):
            make_optimizer("SGD").regularize(tf.ones(1), regularizer)
        with self.assertRaisesRegex(TypeError, "Adafactor does not support regularize"):
            make_optimizer("Adafactor").regularize(table, regularizer)

    def test_regularizing_untrained_variable_raises_value_error(self):
        optimizer = make_optimizer("SGD")
        optimizer.regularize(tf.Variable([1.0], name="untrained"), keras.regularizers.L2())
        with self.assertRaisesRegex(ValueError, "'untrained:0', but does not train it"):
            optimizer.build([tf.Variable([1.0])])

    def test_regularize_after_build_raises_value_error(self):
        table, optimizer = tf.Variable([1.0]), make_optimizer("SGD")
        optimizer.build([table])
        with self.assertRaisesRegex(ValueError, "regularize must be called before.*is built"):
            optimizer.regularize(table, keras.regularizers.L2())

    @parameterize_sampled_product(
        name=select_optimizer_names("Adagrad", "Adam", all_names=regularizers.OPTIMIZERS),
        class_name=["L1", "L2"],
    )
    @pytest.mark.slow
    def test_final_error_is_within_15_percent_of_whole_table_penalty(self, name, class_name):
        regularizer = getattr(keras.regularizers, class_name)(1e-4)
        whole_table_error = regularizers.train_in_time_order(name, regularizer, is_lazy=False)
        lazy_error = regularizers.train_in_time_order(name, regularizer, is_lazy=True)
        self.assertLess(lazy_error, 1.15 * whole_table_error)
