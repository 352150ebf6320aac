"""The element-wise update rules, and `sparse_apply_proximal_adagrad`."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing import reference
from tests.testing.base import TestCase
from tests.testing.execution_modes import EXECUTION_MODES, wrap_for_mode
from tests.testing.parameters import (
    ALL_CASES,
    FLOAT_DTYPES,
    parameterize_sampled_product,
    select_covering_cases,
)
from tests.testing.tensors import make_indexed_slices, to_float64
from tests.testing.update_rules import ADAM_HYPERPARAMETERS, UPDATE_RULE_CASES
from tf_sparse_ops._src.ops.update import apply_update
from tf_sparse_ops._src.ops.update_fallback_rules import RULES
from tf_sparse_ops._src.ops.update_options import ROUND_TO_NEAREST, Penalty, UpdateOptions

NON_XLA_MODES = [mode for mode in EXECUTION_MODES if mode != "xla"]
GRAPH_MODES = [mode for mode in EXECUTION_MODES if mode != "eager"]
OPTIMIZER_RULE_CASES = [
    case for case in UPDATE_RULE_CASES if case.rule not in ("decay", "accumulate", "clear")
]


def apply_sgd(variable, gradient, step_count=ROUND_TO_NEAREST):
    apply_update("sgd", [variable], gradient, [], UpdateOptions(1.0, step_count))


class UpdateRulesTest(TestCase):
    def make_variables(self, case, shape, dtype, slot_dtype=None):
        """Returns a random variable, followed by the slots of `case`."""
        accumulation_dtype = "float64" if dtype == "float64" else "float32"
        values = [tf.cast(self.rng.normal(size=shape), dtype)]
        for _ in range(case.slot_count):
            values.append(tf.cast(self.rng.random(shape) + 0.5, slot_dtype or accumulation_dtype))
        if case.row_slot_kind:
            row_slot_dtype = "int64" if case.row_slot_kind == "int" else accumulation_dtype
            values.append(tf.cast(self.rng.integers(1, 200, shape[:1]), row_slot_dtype))
        return [tf.Variable(value) for value in values]

    def assert_matches_reference(
        self, case, shape, dtype, ids, mode="eager", slot_dtype=None, all_simd_targets=False
    ):
        """Applies one update to random variables. With `ids`, the gradient is sparse."""
        options = UpdateOptions(learning_rate=0.5, step_count=3)
        variables = self.make_variables(case, shape, dtype, slot_dtype)
        initial_values = [variable.read_value() for variable in variables]
        values = self.make_random_array(shape if ids is None else (len(ids), *shape[1:]), dtype)
        gradient = tf.constant(values) if ids is None else make_indexed_slices(values, ids)
        expected_values = reference.apply_update(
            case.rule,
            [to_float64(value) for value in initial_values],
            to_float64(values),
            ids,
            options.learning_rate,
            case.hyperparameters,
            options.step_count,
        )

        def apply_step(gradient):
            apply_update(case.rule, variables, gradient, case.hyperparameters, options)

        for _ in self.iterate_simd_targets() if all_simd_targets else [None]:
            wrap_for_mode(mode, apply_step)(gradient)
            for variable, initial, expected in zip(
                variables, initial_values, expected_values, strict=True
            ):
                actual = to_float64(variable)
                self.assertWithinRoundingError(actual, expected, variable.dtype, operation_count=32)
                if ids is not None and not reference.is_all_rows_rule(case.rule):
                    np.testing.assert_array_equal(
                        np.delete(actual, ids, 0), np.delete(to_float64(initial), ids, 0)
                    )
                variable.assign(initial, read_value=False)

    def test_cases_cover_all_rules(self):
        self.assertEqual({case.rule for case in UPDATE_RULE_CASES}, set(RULES))

    @parameterize_sampled_product(case=UPDATE_RULE_CASES, dtype=FLOAT_DTYPES)
    @pytest.mark.slow
    def test_all_widths_match_reference(self, case, dtype):
        for width in (1, 3, 15, 16, 17, 50, 129):
            for ids in (None, [7, 0, 7, 3, 8], np.array([0, 2, 8])):
                self.assert_matches_reference(case, (9, width), dtype, ids, all_simd_targets=True)

    @parameterized.product(case=UPDATE_RULE_CASES)
    @pytest.mark.slow
    def test_other_ranks_and_large_shapes_match_reference(self, case):
        self.assert_matches_reference(case, (), "float32", None)
        for shape in [(11,), (4, 3, 5), (3000, 47), (2, 70_001)]:
            row_count = shape[0]
            for ids in (None, self.rng.integers(0, row_count, 2 * row_count)):
                self.assert_matches_reference(case, shape, "float32", ids)

    @parameterized.product(case=UPDATE_RULE_CASES)
    def test_half_precision_slots_match_reference(self, case):
        self.assert_matches_reference(case, (9, 17), "bfloat16", [1, 1, 5], slot_dtype="bfloat16")

    @parameterized.product(case=UPDATE_RULE_CASES)
    def test_eager_fallback_matches_reference(self, case):
        with tso.stock_ops():
            self.assert_matches_reference(case, (6, 5), "float32", [4, 1, 4])

    @parameterize_sampled_product(case=UPDATE_RULE_CASES, mode=GRAPH_MODES)
    @pytest.mark.slow
    def test_graph_modes_match_reference(self, case, mode):
        self.assert_matches_reference(case, (6, 5), "float32", None, mode)
        self.assert_matches_reference(case, (6, 2, 3), "bfloat16", [4, 1, 4], mode)

    @parameterized.product(case=OPTIMIZER_RULE_CASES, dtype=["bfloat16", "float32"])
    def test_nan_gradient_propagates_to_its_row(self, case, dtype):
        gradient = make_indexed_slices([[np.nan] * 3], [1])
        options = UpdateOptions(learning_rate=0.1, step_count=0, clip_value=1.0)
        for _ in self.iterate_simd_targets():
            variables = self.make_variables(case, (2, 3), dtype)
            apply_update(case.rule, variables, gradient, case.hyperparameters, options)
            self.assertAllEqual(np.isnan(to_float64(variables[0])), [[False] * 3, [True] * 3])

    @parameterized.parameters(*EXECUTION_MODES)
    def test_negative_row_step_count_is_treated_as_zero(self, mode):
        weights, *moments = (tf.Variable(tf.zeros([3, 2])) for _ in range(3))
        variables = [weights, *moments, tf.Variable([0, -1, -5], dtype=tf.int64)]
        options = UpdateOptions(learning_rate=0.5, step_count=3)

        def apply_step(gradient):
            apply_update("adam_row_steps", variables, gradient, ADAM_HYPERPARAMETERS, options)

        wrap_for_mode(mode, apply_step)(tf.ones([3, 2]))
        self.assertAllLess(weights[0], 0)
        self.assertAllClose(weights, tf.tile(weights[:1], [3, 1]))

    def test_rowwise_mean_excludes_simd_lanes_beyond_row(self):
        # The infinite scale turns a zero in an unused lane into NaN.
        options = UpdateOptions(learning_rate=1.0, gradient_scale=np.inf, clip_value=2.0)
        for _ in self.iterate_simd_targets():
            weights, accumulator = tf.Variable(tf.zeros([1, 3])), tf.Variable([0.0])
            apply_update("rowwise_adagrad", [weights, accumulator], tf.ones([1, 3]), [0.0], options)
            self.assertAllEqual(accumulator, [4])

    def test_xla_skips_out_of_range_indices(self):
        variable = tf.Variable(tf.zeros(3))
        gradient = make_indexed_slices(tf.ones(5), np.array([1, 3, -1, 2**32, 1]))
        wrap_for_mode("xla", functools.partial(apply_sgd, variable))(gradient)
        self.assertAllEqual(variable, [0, -2, 0])


@parameterized.parameters(
    [{"case": case} for case in UPDATE_RULE_CASES if reference.is_all_rows_rule(case.rule)]
)
class AllRowsRulesTest(TestCase):
    def assert_matches_dense_update(self, case, shape, dtype, ids, options):
        """Compares with the rule that shares the arithmetic, on the dense form of the gradient."""
        # Small integers, so that the sums of duplicates are exact in each dtype.
        values = self.rng.integers(-2, 3, (len(ids), *shape[1:]))
        slices = make_indexed_slices(tf.cast(values, dtype), np.array(ids, np.int64), shape)
        slot_dtype = "float64" if dtype == "float64" else "float32"
        initial_values = [self.make_random_array(shape, dtype)]
        initial_values += list(self.rng.random((case.slot_count, *shape)).astype(slot_dtype))
        if options.penalty:
            initial_values.append(self.rng.integers(0, options.step_count, shape[:1]))
        results = []
        for rule, gradient in [
            (case.rule, slices),
            (case.rule.removesuffix("_all_rows"), tf.cast(to_float64(slices), dtype)),
        ]:
            results.append(variables := [tf.Variable(value) for value in initial_values])
            apply_update(rule, variables, gradient, case.hyperparameters, options)
        self.assertBitwiseEqual(*results)

    def test_sparse_gradient_is_bitwise_equal_to_dense_gradient(self, case):
        plain_options = UpdateOptions(0.5, 3)
        decay_options = plain_options._replace(
            gradient_scale=0.5, clip_value=0.75, weight_decay=0.25
        )
        options_cases = [
            plain_options,
            decay_options,
            decay_options._replace(lazy_weight_decay=True, penalty=Penalty(0.125, 0.25)),
        ]
        # The last three have several tiles in each of several tasks.
        shapes = [(1, 3), (9, 0), (7, 2, 3), (70_001,), (4100, 17), (6, 16_387)]
        axes = [shapes, FLOAT_DTYPES, options_cases]
        for shape, dtype, options in select_covering_cases(axes, 2 if ALL_CASES else 1):
            random_ids = self.rng.integers(0, shape[0], shape[0] // 2 + 2)
            for ids in ([], [shape[0] - 1], random_ids, np.unique(random_ids)):
                self.assert_matches_dense_update(case, shape, dtype, ids, options)

    def test_moments_without_gradient_never_become_subnormal(self, case):
        min_normal = np.finfo(np.float32).smallest_normal
        empty_gradient = make_indexed_slices(tf.zeros([0, 19]), tf.zeros([0], tf.int64))
        hyperparameters, options = [0.25, 0.25, 1e-7, 1.0], UpdateOptions(0.5, 3)
        for _ in self.iterate_simd_targets():
            initial_value = np.full((8000, 19), 32 * min_normal)
            variables = [tf.Variable(initial_value) for _ in range(1 + case.slot_count)]
            for _ in range(4):
                apply_update(case.rule, variables, empty_gradient, hyperparameters, options)
            # The exact moments are min_normal / 8. Bits are compared, as NumPy may flush too.
            for moment in variables[1:3]:
                self.assertFalse(moment.numpy().view(np.uint32).any())


class StochasticRoundingTest(TestCase):
    @parameterized.product(dtype=["float16", "bfloat16"], mode=["eager", "xla"])
    def test_updates_below_one_ulp_accumulate_without_bias(self, dtype, mode):
        step_count, update_in_ulps = 32, 1 / 16
        variable = tf.Variable(tf.zeros([50, 200], dtype))
        apply_step = wrap_for_mode(mode, functools.partial(apply_sgd, variable))
        for value in (1.0, -3.0, 2e-6):
            variable.assign(tf.fill(variable.shape, tf.constant(value, dtype)))
            initial = to_float64(variable)
            ulp = float(np.spacing(np.abs(variable.numpy()[0, 0])))
            gradient = tf.fill(variable.shape, np.float32(-np.sign(value) * ulp * update_in_ulps))
            apply_step(gradient, tf.constant(ROUND_TO_NEAREST, tf.int64))
            self.assertAllEqual(to_float64(variable), initial)

            for step in range(step_count):
                apply_step(gradient, tf.constant(step, tf.int64))
            # The change of each element is binomial. The bounds are five standard errors.
            change_in_ulps = np.abs(to_float64(variable) - initial) / ulp
            mean = step_count * update_in_ulps
            variance = mean * (1 - update_in_ulps)
            self.assertNear(change_in_ulps.mean(), mean, 5 * np.sqrt(variance / initial.size))
            self.assertNear(change_in_ulps.var(), variance, 0.15)

    @parameterized.parameters("float16", "bfloat16")
    def test_rounding_depends_only_on_step_row_and_column(self, dtype):
        initial = self.make_random_array((9, 21), dtype)
        initial[0, :3] = [np.inf, -np.inf, 0]
        dense_gradient = self.make_random_array((9, 21)) / 64
        reversed_slices = make_indexed_slices(dense_gradient[::-1], np.arange(9)[::-1])
        results = []
        for mode, gradient in [
            ("eager", dense_gradient),
            ("eager", reversed_slices),
            ("stock", dense_gradient),
        ]:
            for _ in self.iterate_simd_targets():
                variable = tf.Variable(initial)
                wrap_for_mode(mode, functools.partial(apply_sgd, variable, step_count=5))(gradient)
                results.append(variable)
        self.assertBitwiseEqual(results[1:], results[:-1])


class ProximalAdagradTest(TestCase):
    @parameterize_sampled_product(
        mode=EXECUTION_MODES, dtype=FLOAT_DTYPES, variable_class=[tf.Variable, keras.Variable]
    )
    def test_duplicate_indices_are_summed_before_update(self, mode, dtype, variable_class):
        var = variable_class(tf.ones([2, 1], dtype))
        accum = variable_class(tf.cast([[16], [16]], dtype))

        def apply_step(grad):
            tso.sparse_apply_proximal_adagrad(var, accum, 0.5, 1, 2, grad, [1, 1])

        wrap_for_mode(mode, apply_step)(tf.cast([[1], [2]], dtype))
        self.assertAllEqual(to_float64(accum), [[16], [25]])
        self.assertWithinRoundingError(var, [[1], [0.5]], dtype)

    def test_distinct_indices_match_tensorflow(self):
        initial = self.make_random_array((20, 7))
        arguments = {
            "lr": 0.3,
            "l1": 0.2,
            "l2": 0.1,
            "grad": self.make_random_array((5, 7)),
            "indices": [9, 3, 19, 0, 4],
        }
        actual, actual_accum = tf.Variable(initial), tf.Variable(initial**2)
        tso.sparse_apply_proximal_adagrad(actual, actual_accum, **arguments)
        expected, expected_accum = tf.Variable(initial), tf.Variable(initial**2)
        tf.raw_ops.ResourceSparseApplyProximalAdagrad(
            var=expected.handle, accum=expected_accum.handle, **arguments
        )
        self.assertWithinRoundingError(actual, expected, "float32")

    @parameterized.parameters(*NON_XLA_MODES)
    def test_zero_accumulator_empty_gradient_or_zero_rate_leaves_var_unchanged(self, mode):
        var, accum = tf.Variable([[1.5, -2.0]]), tf.Variable([[0.0, 0.0]])

        def apply_step(lr, grad, indices):
            tso.sparse_apply_proximal_adagrad(var, accum, lr, 1.0, 1.0, grad, indices)

        apply_step = wrap_for_mode(mode, apply_step)
        apply_step(0.5, tf.zeros([1, 2]), [0])
        apply_step(0.5, tf.zeros([0, 2]), [])
        apply_step(0.0, tf.ones([1, 2]), [0])
        self.assertAllEqual(var, [[1.5, -2.0]])

    @parameterized.parameters(False, True)
    def test_update_does_not_modify_previously_read_tensor(self, copy_on_read):
        # Large enough for the kernel to request huge pages during the loop.
        initial = self.make_random_array((40_000, 32))
        var, accum = tf.Variable(initial.copy()), tf.Variable(tf.ones(initial.shape))
        if copy_on_read:
            tf.gather(var, [0])  # Switches the variable to copy-on-read mode.
        for step in range(40):
            snapshot = var.read_value() if step % 8 == 7 else None
            old_row = var.numpy()[5]
            tso.sparse_apply_proximal_adagrad(var, accum, 1, 0, 0, tf.ones([1, 32]), [5])
            self.assertAllLess(var[5] - old_row, 0)
            if snapshot is not None:
                self.assertAllEqual(snapshot[5], old_row)
        self.assertAllEqual(np.delete(var.numpy(), 5, 0), np.delete(initial, 5, 0))


@parameterized.parameters(*NON_XLA_MODES)
class ProximalAdagradInvalidArgumentTest(TestCase):
    """In each mode, an invalid argument raises an error before any variable is written."""

    def setUp(self):
        super().setUp()
        self.var, self.accum = tf.Variable(tf.ones([5, 3])), tf.Variable(tf.ones([5, 3]))

    def assert_rejected(self, mode, overrides, error_type, pattern):
        arguments = {"var": self.var, "accum": self.accum, "lr": 1, "l1": 0, "l2": 0}
        arguments |= {"grad": tf.ones([3, 3]), "indices": [0, 1, 2]} | overrides
        with self.assertRaisesRegex(error_type, pattern):
            wrap_for_mode(mode, lambda: tso.sparse_apply_proximal_adagrad(**arguments))()
        self.assertAllEqual([self.var, self.accum], np.ones((2, 5, 3)))

    def test_index_error_reports_position_value_and_bound(self, mode):
        for index in (7, -1):
            if mode == "stock":
                pattern = rf"indices .*\[2\] \[{index}\] \[row_count:\] \[5\]"
            else:
                pattern = rf"indices\[2\] = {index} is not in \[0, 5\)"
            self.assert_rejected(
                mode, {"indices": [0, 1, index]}, tf.errors.InvalidArgumentError, pattern
            )

    def test_out_of_range_hyperparameter_is_rejected(self, mode):
        for name, value, fallback_index in [("lr", -0.1, 0), ("l1", np.nan, 2)]:
            if mode == "stock":
                pattern = rf"learning_rate, weight_decay, l1, l2.*\[{fallback_index}\] \[{value}\]"
            else:
                pattern = f"{name} = {value} "
            self.assert_rejected(mode, {name: value}, tf.errors.InvalidArgumentError, pattern)

    def test_wrong_shape_is_rejected(self, mode):
        cases = [
            (
                {"indices": [[0, 1, 2]]},
                {
                    "eager": r"indices must be a vector.*\[1,3\]",
                    "function": "must be rank 1 but is rank 2",
                    "stock": r"Shapes are \[1,3\] and \[3,3\]",
                },
            ),
            (
                {"indices": [0, 1]},
                {
                    "eager": r"grad must have shape \[2,3\].*\[3,3\]",
                    "function": r"Shapes are \[3,3\] and \[2,3\]",
                    "stock": r"Shapes are \[2,3\] and \[3,3\]",
                },
            ),
            (
                {"grad": tf.ones(3)},
                {
                    "eager": r"grad must have shape \[3,3\].*\[3\]",
                    "function": "must be equal rank, but are 1 and 2",
                    "stock": r"grad must have shape \[None, 3\]; got \(3,\)",
                },
            ),
            (
                {"grad": tf.ones([3, 4])},
                {
                    "eager": r"grad must have shape \[3,3\].*\[3,4\]",
                    "function": r"Shapes are \[3,4\] and \[3,3\]",
                    "stock": r"grad must have shape \[None, 3\]; got \(3, 4\)",
                },
            ),
            (
                {"l2": [1.0, 2.0]},
                {
                    "eager": r"l2 must be a scalar.*\[2\]",
                    "function": "must be rank 0 but is rank 1",
                    "stock": "must be equal rank, but are 0 and 1",
                },
            ),
            (
                {"accum": tf.Variable(tf.ones([4, 3]))},
                {
                    "eager": r"accum must have shape \[5,3\].*\[4,3\]",
                    "function": r"Shapes are \[5,3\] and \[4,3\]",
                    "stock": r"accum must have shape \[5, 3\]; got \(4, 3\)",
                },
            ),
        ]
        error_type = tf.errors.InvalidArgumentError if mode == "eager" else ValueError
        for overrides, patterns in cases:
            self.assert_rejected(mode, overrides, error_type, patterns[mode])

    def test_float_indices_are_rejected(self, mode):
        error_type = tf.errors.InvalidArgumentError if mode == "eager" else TypeError
        pattern = "indices' .*float.* allowed values: int32, int64"
        self.assert_rejected(mode, {"indices": [0.0, 1.0, 2.0]}, error_type, pattern)

    def test_wrong_grad_dtype_is_rejected(self, mode):
        error_type = TypeError if mode == "stock" else tf.errors.InvalidArgumentError
        overrides = {"grad": tf.ones([3, 3], tf.float64)}
        self.assert_rejected(mode, overrides, error_type, "grad must .*float32.*float64")

    def test_accum_that_aliases_var_is_rejected(self, mode):
        error_type = ValueError if mode == "stock" else tf.errors.InvalidArgumentError
        self.assert_rejected(mode, {"accum": self.var}, error_type, "distinct")

    def test_tensor_as_accum_is_rejected(self, mode):
        pattern = "accum .*Variable; got EagerTensor"
        self.assert_rejected(mode, {"accum": tf.ones([5, 3])}, TypeError, pattern)
