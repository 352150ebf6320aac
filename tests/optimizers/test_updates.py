"""The numerical results of all optimizers, under Keras 3 and Keras 2."""

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from tests.testing.optimizer_base import Keras2OptimizerTestCase, Keras3OptimizerTestCase
from tests.testing.optimizers import (
    ALGORITHM_OPTIONS,
    BASE_OPTIONS,
    KERAS_EQUIVALENTS,
    LAZY_NAMES,
    OPTIMIZER_NAMES,
    TABLE_SHAPE,
)
from tests.testing.parameters import ALL_CASES, parameterize_sampled_product, select_pairwise_cases
from tests.testing.tensors import make_indexed_slices, to_float64

NON_DEFAULT_OPTIONS = [options for options in BASE_OPTIONS.values() if options]
XLA_CASES = select_pairwise_cases([OPTIMIZER_NAMES, BASE_OPTIONS.values()])


class UpdateTests(metaclass=parameterized.TestGeneratorMetaclass):
    """One subclass for each Keras version runs these tests."""

    def assertMatchesKeras(self, name, options, steps, mode, dtype, operation_count):
        optimizer = getattr(self.optimizer_module, name)(0.125, **options)
        keras_optimizer = getattr(self.keras.optimizers, KERAS_EQUIVALENTS[name])(0.125, **options)
        actual = self.run_steps(optimizer, steps, mode, dtype)
        expected = self.run_steps(keras_optimizer, steps, mode, dtype)
        # Keras rounds some hyper-parameters to float32 for variables of any dtype.
        self.assertAllWithinRoundingError(actual, expected, "float32", operation_count)

    @parameterize_sampled_product(
        case=[
            *[(name, {}) for name in KERAS_EQUIVALENTS],
            ("SGD", {"momentum": 0.875}),
            ("SGD", ALGORITHM_OPTIONS["SGD"]),
            ("LazyAdam", {"amsgrad": True}),
            ("Ftrl", {**ALGORITHM_OPTIONS["Ftrl"], "l2_regularization_strength": 0.25}),
            ("Ftrl", {"learning_rate_power": -0.25, "l2_shrinkage_regularization_strength": 0.125}),
        ],
        dtype=["float32", "float64"],
    )
    @pytest.mark.slow
    def test_100_dense_steps_match_keras(self, case, dtype):
        steps = [self.make_gradients(None, dtype) for _ in range(100)]
        self.assertMatchesKeras(*case, steps, "function", dtype, operation_count=200)

    @parameterize_sampled_product(name=list(KERAS_EQUIVALENTS), options=NON_DEFAULT_OPTIONS)
    @pytest.mark.slow
    def test_base_options_match_keras(self, name, options):
        steps = [self.make_gradients(None, "float32") for _ in range(7)]
        options = self.filter_supported_options(options)
        self.assertMatchesKeras(name, options, steps, "eager", "float32", operation_count=64)

    @parameterize_sampled_product(name=OPTIMIZER_NAMES, options=BASE_OPTIONS.values())
    @pytest.mark.slow
    def test_duplicate_indices_match_dense_gradient(self, name, options):
        steps = [self.make_gradients([3, 0, 5, 3, 1, 2, 4, 0, 3]) for _ in range(7)]
        dense_steps = [[tf.constant(to_float64(gradient)) for gradient in step] for step in steps]
        actual = self.run_steps(self.make_optimizer(name, **options), steps, "function")
        expected = self.run_steps(self.make_optimizer(name, **options), dense_steps)
        self.assertAllWithinRoundingError(actual, expected, "float64", operation_count=64)

    def assertXlaMatchesEager(self, name, options):
        steps = [self.make_gradients([3, 0, 3, step % 6], "float32") for step in range(7)]
        actual = self.run_steps(self.make_optimizer(name, **options), steps, "xla", "float32")
        expected = self.run_steps(self.make_optimizer(name, **options), steps, "eager", "float32")
        self.assertAllWithinRoundingError(actual, expected, "float32", operation_count=64)

    @parameterize_sampled_product(
        name=LAZY_NAMES,
        options=[
            *(BASE_OPTIONS[key] for key in ("default", "clipnorm", "global_clipnorm", "clipvalue")),
            BASE_OPTIONS["accumulation"],
            {"weight_decay": 0.5, "lazy_weight_decay": True},
        ],
        dtype=["bfloat16", "float32"],
    )
    def test_rows_outside_indices_are_bitwise_unchanged(self, name, options, dtype):
        optimizer = self.make_optimizer(name, **options)
        dense_steps = [self.make_gradients(None, dtype)[:1]] * 3
        (table,) = self.run_steps(optimizer, dense_steps, "eager", dtype, [TABLE_SHAPE])
        self.assertNotIn("bfloat16", [tf.as_dtype(slot.dtype) for slot in optimizer.variables])
        row_slots = [slot for slot in optimizer.variables if slot.shape[:1] == TABLE_SHAPE[:1]]
        before = [variable.numpy() for variable in (table, *row_slots)]
        for ids in ([4, 1, 4], [1], [1]):
            self.apply_gradients(optimizer, self.make_gradients(ids, dtype)[:1], [table])
        other_rows = [0, 2, 3, 5]
        self.assertBitwiseEqual(
            [variable.numpy()[other_rows] for variable in (table, *row_slots)],
            [values[other_rows] for values in before],
        )
        self.assertNotAllEqual(to_float64(table)[4], to_float64(before[0])[4])

    @parameterized.parameters(
        ("Adagrad", 0.5, {}, 0.50051),
        *[("SGD", 1.0, {key: 1.0}, 0) for key in ("clipnorm", "global_clipnorm", "clipvalue")],
    )
    def test_duplicates_are_summed_before_squaring_and_clipping(
        self, name, learning_rate, options, expected
    ):
        table = tf.Variable([1.0])
        optimizer = getattr(self.optimizer_module, name)(learning_rate, **options)
        self.apply_gradients(optimizer, [make_indexed_slices([3.0, 4.0], [0, 0])], [table])
        self.assertAllClose(table, [expected], atol=1e-5)

    def test_zero_denominator_leaves_weight_unchanged(self):
        for optimizer in [
            self.optimizer_module.Ftrl(0.0),
            self.optimizer_module.Ftrl(initial_accumulator_value=0.0),
            self.optimizer_module.Adagrad(initial_accumulator_value=0.0, epsilon=0.0),
        ]:
            table = tf.Variable([1.0])
            self.apply_gradients(optimizer, [tf.zeros(1)], [table])
            self.assertAllEqual(table, [1])

    def test_per_row_steps_corrects_bias_by_row_update_count(self):
        table = tf.Variable(tf.zeros(2))
        optimizer = self.optimizer_module.LazyAdam(0.5, per_row_steps=True)
        for row in [0] * 20 + [1]:
            self.apply_gradients(optimizer, [make_indexed_slices([3.0], [row])], [table])
        self.assertAllClose(table[1], -0.5, atol=1e-5)

    @parameterized.parameters(*OPTIMIZER_NAMES)
    def test_out_of_range_index_raises_and_changes_no_variable(self, name):
        for key in ("clipnorm", "weight_decay", "accumulation"):
            optimizer = self.make_optimizer(name, **BASE_OPTIONS[key])
            variables = self.run_steps(optimizer, [], shapes=[TABLE_SHAPE])
            before = [variable.numpy() for variable in variables + optimizer.variables]
            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, r"indices\[1\] = 6"):
                self.apply_gradients(optimizer, self.make_gradients([0, 6])[:1], variables)
            self.assertBitwiseEqual(variables + optimizer.variables, before)

    @parameterized.parameters(*OPTIMIZER_NAMES)
    def test_weight_decay_exclusion_missing_gradient_and_constraint(self, name):
        ones = np.ones(TABLE_SHAPE)
        variables = [self.make_variable(ones, name=key) for key in ("plain", "excluded", "unused")]
        variables.append(self.make_variable(ones, constraint=lambda value: tf.minimum(value, 0.25)))
        optimizer = self.make_optimizer(name, weight_decay=2.0)
        optimizer.exclude_from_weight_decay(var_names=["^excluded(:0)?$"])
        gradient = self.make_gradients([0], "float32")[0]
        with self.assertReportsMissingGradients():
            self.apply_gradients(optimizer, [gradient, gradient, None, gradient], variables)
        self.assertAllEqual(
            [variable.numpy()[1:] for variable in variables],
            [np.full((5, 5), value) for value in (0.75, 1, 1, 0.25)],
        )


class Keras3UpdateTest(UpdateTests, Keras3OptimizerTestCase):
    @parameterized.parameters(XLA_CASES)
    @pytest.mark.slow
    def test_xla_matches_eager(self, name, options):
        self.assertXlaMatchesEager(name, options)


class Keras2UpdateTest(UpdateTests, Keras2OptimizerTestCase):
    # The step is the same code as in Keras 3, except for the slots and the moving averages.
    @parameterized.parameters(XLA_CASES if ALL_CASES else [("LazyAdam", BASE_OPTIONS["ema"])])
    @pytest.mark.slow
    def test_xla_matches_eager(self, name, options):
        self.assertXlaMatchesEager(name, options)
