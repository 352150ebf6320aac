"""The fused Adafactor op, and the optimizer that calls it."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing import reference
from tests.testing.base import TestCase
from tests.testing.execution_modes import EXECUTION_MODES, wrap_for_mode
from tests.testing.graphs import get_op_types
from tests.testing.parameters import FLOAT_DTYPES, parameterize_sampled_product
from tests.testing.tensors import make_indexed_slices, to_float64

NON_XLA_MODES = [mode for mode in EXECUTION_MODES if mode != "xla"]
GRAPH_MODES = [mode for mode in EXECUTION_MODES if mode != "eager"]
HYPERPARAMETERS = {
    "epsilon": (1e-30, 1e-3),
    "clip_threshold": 0.7,
    "beta1": 0.9,
    "beta2t": 0.8,
    "weight_decay": 0.1,
    "learning_rate": 0.3,
}
SLOT_NAMES = ["exp_avg", "exp_avg_sq_row", "exp_avg_sq_col", "exp_avg_sq"]
# Values of enable_scale_parameter, enable_first_moment and enable_weight_decay.
FLAG_COMBINATIONS = list(itertools.product([False, True], repeat=3))
NO_FLAGS, ALL_FLAGS = (False,) * 3, (True,) * 3
NONSCALAR_SHAPES = [(1,), (37,), (1, 1), (5, 1), (3, 17), (2, 3, 2), (2, 2, 9, 33)]
# These lie on both sides of the kernel's panel height and width, and need several tasks.
LARGE_SHAPES = [
    (70_001,),
    (256, 9),
    (257, 300),
    (3, 600, 5),
    (2, 16_384),
    (3, 16_385),
    (260, 16_400),
    (3000, 4, 4),
]


def get_slot_shapes(shape):
    """Returns the shape of each of `SLOT_NAMES` for a parameter of `shape`."""
    return [shape, shape[:-1], shape[:-2] + shape[-1:], shape]


def apply_factored_step(gradient, param, row_slot, column_slot, global_norm=None):
    slots = None, row_slot, column_slot, None
    tso.fused_ada_factor(*HYPERPARAMETERS.values(), gradient, param, *slots, global_norm)


class FusedAdafactorTest(TestCase):
    def assert_matches_reference(
        self,
        shape,
        dtype="float32",
        flags=ALL_FLAGS,
        mode="eager",
        *,
        gradient=None,
        ids=None,
        global_norm=None,
        slot_dtype=None,
        zero_slots=False,
        all_simd_targets=False,
        **hyperparameter_overrides,
    ):
        """Applies one step to random variables. With `ids`, the gradient is sparse."""
        hyperparameters = (HYPERPARAMETERS | hyperparameter_overrides).values()
        slot_dtype = slot_dtype or ("float64" if dtype == "float64" else "float32")
        initial_values = [tf.constant(self.make_random_array(shape, dtype))]
        for slot_shape in get_slot_shapes(shape):
            values = np.zeros(slot_shape) if zero_slots else self.rng.random(slot_shape) + 0.1
            initial_values.append(tf.cast(values, slot_dtype))
        if gradient is None:
            gradient_shape = shape if ids is None else (len(ids), *shape[1:])
            gradient = self.make_random_array(gradient_shape, dtype)
        gradient = (
            tf.constant(gradient) if ids is None else make_indexed_slices(gradient, ids, shape)
        )
        expected_values = reference.apply_adafactor(
            hyperparameters, *map(to_float64, [gradient, *initial_values]), global_norm, *flags
        )
        variables = [tf.Variable(value) for value in initial_values]

        def apply_step(gradient):
            tso.fused_ada_factor(*hyperparameters, gradient, *variables, global_norm, *flags)

        for _ in self.iterate_simd_targets() if all_simd_targets else [None]:
            for variable, initial_value in zip(variables, initial_values, strict=True):
                variable.assign(initial_value)
            wrap_for_mode(mode, apply_step)(gradient)
            for variable, expected in zip(variables, expected_values, strict=True):
                self.assertWithinRoundingError(variable, expected, variable.dtype)

    @parameterized.product(dtype=FLOAT_DTYPES, flags=FLAG_COMBINATIONS)
    @pytest.mark.slow
    def test_small_shapes_match_reference(self, dtype, flags):
        for shape in [(), *NONSCALAR_SHAPES]:
            global_norm = 2.5 if len(shape) % 2 else None
            self.assert_matches_reference(
                shape, dtype, flags, global_norm=global_norm, all_simd_targets=True
            )

    @parameterize_sampled_product(shape=LARGE_SHAPES, dtype=["float16", "float32", "float64"])
    @pytest.mark.slow
    def test_large_shapes_match_reference(self, shape, dtype):
        self.assert_matches_reference(shape, dtype, all_simd_targets=True)

    def assert_sparse_gradients_match_reference(self, shape, flags):
        ids = self.rng.integers(0, shape[0], shape[0] // 2 + 2)
        for gradient_ids in (ids, np.unique(ids).astype(np.int32), ids[:0]):
            self.assert_matches_reference(shape, flags=flags, ids=gradient_ids, global_norm=0.5)

    @parameterized.product(shape=NONSCALAR_SHAPES, flags=[NO_FLAGS, ALL_FLAGS])
    def test_sparse_gradient_matches_dense_reference(self, shape, flags):
        self.assert_sparse_gradients_match_reference(shape, flags)

    @parameterize_sampled_product(shape=LARGE_SHAPES, flags=[ALL_FLAGS, NO_FLAGS])
    @pytest.mark.slow
    def test_large_sparse_gradient_matches_dense_reference(self, shape, flags):
        self.assert_sparse_gradients_match_reference(shape, flags)

    @parameterized.product(mode=GRAPH_MODES, shape=[(), (7,), (2, 3, 4)])
    @pytest.mark.slow
    def test_graph_modes_match_reference(self, mode, shape):
        self.assert_matches_reference(shape, mode=mode, global_norm=0.0)
        ids = [1, 0, 1] if shape else None
        self.assert_matches_reference(shape, "bfloat16", NO_FLAGS, mode, global_norm=3.0, ids=ids)

    @parameterized.product(dtype=["float16", "bfloat16"], shape=[(9,), (5, 9)])
    def test_half_precision_slots_match_reference(self, dtype, shape):
        self.assert_matches_reference(shape, dtype, slot_dtype=dtype)

    @parameterized.product(
        row_count=[4, 300], magnitude=[0, 1e-15, 1e-12, 1e-9], square_epsilon=[0, 1e-30]
    )
    def test_near_zero_row_and_column_match_reference(self, row_count, magnitude, square_epsilon):
        gradient = self.make_random_array((row_count, 6)) * 100
        gradient[1], gradient[:, 2] = 0, 0
        gradient[1, 2] = magnitude
        self.assert_matches_reference(
            gradient.shape,
            gradient=gradient,
            zero_slots=True,
            all_simd_targets=True,
            epsilon=(square_epsilon, 1e-3),
        )

    def test_zero_second_moment_matches_reference(self):
        self.assert_matches_reference((4, 6), zero_slots=True, beta2t=1.0)

    def test_float16_rows_of_extreme_magnitudes_match_reference(self):
        gradient = (self.make_random_array((2, 8)) * [[1e-4], [300]]).astype(np.float16)
        self.assert_matches_reference(gradient.shape, "float16", gradient=gradient, zero_slots=True)

    @parameterized.parameters(*NON_XLA_MODES)
    def test_float16_slots_saturate_instead_of_overflowing(self, mode):
        param, *slots = (tf.Variable(tf.ones(shape, tf.float16)) for shape in [(2, 2), 2, 2])
        apply_step = wrap_for_mode(
            mode, lambda gradient: apply_factored_step(gradient, param, *slots)
        )
        for _ in range(2):
            apply_step(tf.constant([[1e-4] * 2, [3000] * 2], tf.float16))
        self.assertTrue(np.isfinite(param.numpy()).all())

    def test_uniform_gradient_subtracts_learning_rate(self):
        param = tf.Variable(tf.ones([2, 3, 2]))
        unused_slot = tf.Variable(tf.zeros([0]))
        row_slot, column_slot = tf.Variable(tf.zeros([2, 3])), tf.Variable(tf.zeros([2, 2]))
        slots = unused_slot, row_slot, column_slot, unused_slot
        tso.fused_ada_factor((1e-30, 1e-3), 1, 0, 0.8, 0, 0.03, tf.ones_like(param), param, *slots)
        self.assertWithinRoundingError(param, np.full(param.shape, 0.97), "float32")

    @parameterized.product(shape=[(10**8,), (10**7, 10), (10, 10**7), (10**4, 10**4)])
    @pytest.mark.slow
    def test_reductions_over_1e8_elements_stay_accurate(self, shape):
        initial_value = 0.3
        param = tf.Variable(tf.fill(shape, initial_value))
        if len(shape) == 1:
            slots = None, None, None, tf.Variable(tf.zeros(shape))
        else:
            slots = None, *(tf.Variable(tf.zeros(size)) for size in shape), None
        gradient = tf.fill(shape, 0.1)
        tso.fused_ada_factor(
            *HYPERPARAMETERS.values(), gradient, param, *slots, enable_scale_parameter=True
        )
        step_size = HYPERPARAMETERS["learning_rate"] * initial_value
        expected = initial_value - step_size * HYPERPARAMETERS["clip_threshold"]
        for actual in (tf.reduce_min(param), tf.reduce_max(param)):
            self.assertWithinRoundingError(actual, expected, "float32", operation_count=2)

    def test_global_norm_selects_op_type(self):
        variables = [tf.Variable(tf.ones(shape)) for shape in [(2, 3), 2, 3]]
        for gradient_shape, global_norm, op_type in [
            ([None, 3], None, "FusedAdaFactor"),
            (None, 2.0, "FusedAdaFactorWithGlobalNorm"),
        ]:
            function = tf.function(apply_factored_step, autograph=False).get_concrete_function(
                tf.TensorSpec(gradient_shape), *variables, global_norm
            )
            self.assertIn(op_type, get_op_types(function))

    @parameterized.parameters(([None, 4], 3), (None, 4))
    def test_shape_function_rejects_mismatched_columns(self, gradient_shape, column_slot_size):
        variables = [tf.Variable(tf.ones(shape)) for shape in [(2, 3), 2, column_slot_size]]
        function = tf.function(
            lambda gradient: apply_factored_step(gradient, *variables), autograph=False
        )
        with self.assertRaisesRegex(ValueError, "must be equal, but are 4 and 3"):
            function.get_concrete_function(tf.TensorSpec(gradient_shape))


class InvalidArgumentTest(TestCase):
    """Each invalid argument raises an error before any variable is written."""

    def setUp(self):
        super().setUp()
        names, shapes = ["param", *SLOT_NAMES], [(2, 3), *get_slot_shapes((2, 3))]
        self.variables = {
            name: tf.Variable(tf.ones(shape)) for name, shape in zip(names, shapes, strict=True)
        }

    def assert_rejected(self, mode, overrides, error_type, pattern):
        arguments = HYPERPARAMETERS | self.variables | {"gradient": tf.ones([2, 3])} | overrides

        def apply_step():
            tso.fused_ada_factor(
                **arguments,
                enable_scale_parameter=True,
                enable_first_moment=True,
                enable_weight_decay=True,
            )

        with self.assertRaisesRegex(error_type, pattern):
            wrap_for_mode(mode, apply_step)()
        for variable in self.variables.values():
            self.assertAllEqual(variable, np.ones(variable.shape))

    @parameterized.product(
        [
            {"name": "epsilon", "value": (-1, 0), "index": 0, "text": "-1"},
            {"name": "clip_threshold", "value": 0, "index": 2, "text": "0"},
            {"name": "beta1", "value": 1.5, "index": 3, "text": "1.5"},
            {"name": "beta2t", "value": -0.1, "index": 4, "text": "-0.1"},
            {"name": "beta2t", "value": np.nan, "index": 4, "text": "nan"},
            {"name": "weight_decay", "value": -1, "index": 5, "text": "-1"},
            {"name": "learning_rate", "value": np.inf, "index": 6, "text": "inf"},
        ],
        mode=NON_XLA_MODES,
    )
    @pytest.mark.slow
    def test_out_of_range_hyperparameter_is_rejected(self, mode, name, value, index, text):
        pattern = (
            rf"{name}.*\[{index}\] \[{text}\]" if mode == "stock" else rf"{name}(\[0\])? = {text} "
        )
        self.assert_rejected(mode, {name: value}, tf.errors.InvalidArgumentError, pattern)

    @parameterized.parameters(*NON_XLA_MODES)
    def test_wrong_shape_is_rejected(self, mode):
        cases = [
            (
                {"epsilon": (1, 2, 3)},
                {
                    "eager": r"epsilon must .*\[3\]",
                    "function": "must be equal, but are 3 and 2",
                    "stock": "must be 2 but is 3",
                },
            ),
            (
                {"learning_rate": [1, 1]},
                {
                    "eager": r"learning_rate must be a scalar.*\[2\]",
                    "function": "must be rank 0 but is rank 1",
                    "stock": "must be equal rank, but are 0 and 1",
                },
            ),
            (
                {"gradient": tf.ones([3, 2])},
                {
                    "eager": r"gradient must have shape \[2,3\].*\[3,2\]",
                    "function": r"Shapes are \[3,2\] and \[2,3\]",
                    "stock": r"gradient must have shape \[2, 3\]; got \(3, 2\)",
                },
            ),
            (
                {"exp_avg_sq_row": tf.Variable(tf.ones(3))},
                {
                    "eager": r"exp_avg_sq_row must have shape \[2\].*\[3\]",
                    "function": r"Shapes are \[3\] and \[2\]",
                    "stock": r"exp_avg_sq_row must have shape \[2\]; got \(3,\)",
                },
            ),
        ]
        error_type = tf.errors.InvalidArgumentError if mode == "eager" else ValueError
        for overrides, patterns in cases:
            self.assert_rejected(mode, overrides, error_type, patterns[mode])

    @parameterized.parameters(*NON_XLA_MODES)
    def test_out_of_range_index_is_rejected(self, mode):
        overrides = {"gradient": make_indexed_slices(tf.ones([2, 3]), [0, 2])}
        pattern = r"indices .*\[1\] \[2\]" if mode == "stock" else r"indices\[1\] = 2 .*\[0, 2\)"
        self.assert_rejected(mode, overrides, tf.errors.InvalidArgumentError, pattern)

    @parameterized.parameters(*NON_XLA_MODES)
    def test_missing_slot_is_rejected(self, mode):
        self.assert_rejected(mode, {"exp_avg": None}, TypeError, "exp_avg .*Variable; got NoneType")

    @parameterized.parameters(*NON_XLA_MODES)
    def test_slot_that_aliases_param_is_rejected(self, mode):
        error_type = ValueError if mode == "stock" else tf.errors.InvalidArgumentError
        self.assert_rejected(mode, {"exp_avg": self.variables["param"]}, error_type, "distinct")

    @parameterized.parameters(*NON_XLA_MODES)
    def test_wrong_slot_dtype_is_rejected(self, mode):
        error_type = TypeError if mode == "stock" else tf.errors.InvalidArgumentError
        overrides = {"exp_avg_sq_col": tf.Variable(np.ones(3))}
        self.assert_rejected(mode, overrides, error_type, "exp_avg_sq_col must .*float32.*float64")


class AdafactorOptimizerTest(TestCase):
    @parameterized.parameters((None, 30 + 20), (0.9, 30 + 20 + 30 * 20))
    def test_second_moment_of_matrix_is_factored(self, beta_1, expected_element_count):
        optimizer = tso.optimizers.Adafactor(beta_1=beta_1)
        optimizer.build([keras.Variable(np.ones((30, 20)))])
        _iterations, _learning_rate, *slots = optimizer.variables
        self.assertEqual(sum(slot.numpy().size for slot in slots), expected_element_count)

    def test_zero_gradient_row_and_column_produce_no_nan(self):
        param = tf.Variable(tf.ones([2, 2]))
        tso.optimizers.Adafactor(0.1).apply([tf.constant([[1.0, 0.0], [0.0, 0.0]])], [param])
        self.assertWithinRoundingError(param, [[0.9, 1], [1, 1]], "float32")

    @parameterized.parameters(
        ({}, lambda step: min(0.6, step**-0.5)),
        ({"relative_step": False}, lambda step: 0.6),
        ({"warmup_init": True}, lambda step: 1e-6 * step),
        ({"scale_parameter": False, "beta_1": 0.9}, lambda step: min(0.6, step**-0.5)),
    )
    def test_step_size_options_match_reference(self, options, get_learning_rate):
        shape = (4, 3)
        param = tf.Variable(self.make_random_array(shape, "float64"))
        optimizer = tso.optimizers.Adafactor(lambda: tf.constant(0.6, tf.float64), **options)
        expected, slots = to_float64(param), map(np.zeros, get_slot_shapes(shape))
        for step in range(1, 6):
            gradient = self.make_random_array(shape, "float64")
            optimizer.apply([gradient], [param])
            expected, *slots = reference.apply_adafactor(
                ((1e-30, 1e-3), 1, 0.9, 1 - step**-0.8, 0, get_learning_rate(step)),
                gradient,
                expected,
                *slots,
                enable_scale_parameter=options.get("scale_parameter", True),
                enable_first_moment="beta_1" in options,
            )
        self.assertWithinRoundingError(param, expected, "float64", operation_count=80)

    def test_global_clipnorm_does_not_copy_gradient(self):
        param = tf.Variable(tf.ones([5, 7]))
        optimizer = tso.optimizers.Adafactor(global_clipnorm=1.0)
        apply_step = tf.function(lambda gradient: optimizer.apply([gradient], [param]))
        graph = apply_step.get_concrete_function(tf.TensorSpec([5, 7])).graph
        consumer_types = {op.type for op in graph.inputs[0].consumers()}
        self.assertEqual(consumer_types, {"SparseOps>SumOfSquares", "FusedAdaFactorWithGlobalNorm"})
