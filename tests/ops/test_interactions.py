"""`dot_interaction` and `factorization_machine`, compared with a float64 reference."""

import collections
import functools

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.execution_modes import EXECUTION_MODES, KERNEL_MODES, wrap_for_mode
from tests.testing.graphs import get_op_types
from tests.testing.parameters import FLOAT_DTYPES, parameterize_sampled_product
from tests.testing.raw_calls import interactions as reference

VARIANTS = {
    "dot": {"self_interaction": False, "skip_gather": False},
    "dot_self": {"self_interaction": True, "skip_gather": False},
    "dot_square": {"self_interaction": False, "skip_gather": True},
    "dot_self_square": {"self_interaction": True, "skip_gather": True},
    "machine": {"reduce_sum": True},
    "machine_unreduced": {"reduce_sum": False},
}
# Pairs of a feature count and a width, which reach each register tile and each partial vector.
SIZES = [(1, 5), (2, 1), (3, 129), (5, 2), (8, 8), (9, 7), (13, 40), (16, 3), (17, 24), (27, 16)]
SIZES += [(33, 17), (42, 64), (66, 10)]


def get_function(variant):
    function = tso.dot_interaction if variant.startswith("dot") else tso.factorization_machine
    return functools.partial(function, **VARIANTS[variant])


def compute_expected_output(variant, inputs):
    if variant.startswith("dot"):
        return reference.compute_dot_interaction(inputs, **VARIANTS[variant])[0]
    return reference.compute_factorization_machine(inputs, **VARIANTS[variant])[0]


def compute_expected_gradients(variant, inputs, output_gradient):
    options = VARIANTS[variant]
    if variant.startswith("dot"):
        return reference.compute_dot_interaction_gradients(inputs, output_gradient, **options)
    return reference.compute_factorization_machine_gradients(inputs, output_gradient, **options)


def compute_output_and_gradients(variant, inputs, output_gradient):
    inputs = [tf.convert_to_tensor(x) for x in inputs]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        output = get_function(variant)(inputs)
    return output, tape.gradient(output, inputs, tf.convert_to_tensor(output_gradient))


class InteractionTestCase(TestCase):
    def make_inputs(self, batch_size, counts, width, dtype="float32"):
        """Returns one array for each of `counts`, where None is a matrix."""
        shapes = [(batch_size, width) if n is None else (batch_size, n, width) for n in counts]
        return [self.make_random_array(shape, dtype) for shape in shapes]

    def check_against_reference(self, variant, inputs, run=None, mode="eager"):
        dtype = inputs[0].dtype
        expected = compute_expected_output(variant, inputs)
        output_gradient = self.make_random_array(expected.shape, dtype)
        run = run or wrap_for_mode(mode, functools.partial(compute_output_and_gradients, variant))
        output, gradients = run(inputs, output_gradient)

        magnitudes = [np.abs(x) for x in inputs]
        if variant.startswith("machine"):
            # A gradient subtracts a feature from the sum of all, and the fallback its square from
            # the square of that sum. Doubling the features adds those terms to the bounds.
            gradient_terms = magnitudes * 2
            output_terms = magnitudes if mode in KERNEL_MODES else gradient_terms
        else:
            gradient_terms = output_terms = magnitudes
        self.assertEqual(output.dtype, dtype)
        self.assertSumClose(output, expected, compute_expected_output(variant, output_terms), dtype)
        expected_gradients = compute_expected_gradients(variant, inputs, output_gradient)
        bounds = compute_expected_gradients(variant, gradient_terms, np.abs(output_gradient))
        for index, gradient in enumerate(gradients):
            self.assertEqual(gradient.dtype, dtype)
            self.assertSumClose(gradient, expected_gradients[index], bounds[index], dtype)


class ValuesTest(InteractionTestCase):
    @parameterized.product(variant=list(VARIANTS), dtype=FLOAT_DTYPES)
    def test_kernels_match_reference_on_each_target(self, variant, dtype):
        for count, width in SIZES:
            counts = [None, 0, count - 2, None] if count > 2 else [None] * count
            inputs = self.make_inputs(5, counts, width, dtype)
            for target in self.iterate_simd_targets():
                with self.subTest(target=target, count=count, width=width):
                    self.check_against_reference(variant, inputs)

    @parameterized.parameters(*VARIANTS)
    def test_batch_of_several_tasks_equals_its_slices(self, variant):
        inputs = self.make_inputs(2500, [None, 5, None], 12)
        output = get_function(variant)(inputs)
        output_gradient = self.make_random_array(output.shape)
        _, gradients = compute_output_and_gradients(variant, inputs, output_gradient)
        for begin in range(0, 2500, 313):
            rows = slice(begin, begin + 313)
            self.assertBitwiseEqual(
                compute_output_and_gradients(
                    variant, [x[rows] for x in inputs], output_gradient[rows]
                ),
                (output[rows], [gradient[rows] for gradient in gradients]),
            )
        self.check_against_reference(variant, [x.astype("float16") for x in inputs])

    @parameterize_sampled_product(
        variant=list(VARIANTS),
        mode=EXECUTION_MODES[1:],
        dtype=FLOAT_DTYPES,
        counts=[[None] * 3, [6], [None, 3]],
    )
    def test_execution_modes_match_reference(self, variant, mode, dtype, counts):
        self.check_against_reference(variant, self.make_inputs(4, counts, 5, dtype), mode=mode)

    @parameterize_sampled_product(
        variant=list(VARIANTS), mode=EXECUTION_MODES[1:], shape=[None, [None] * 3]
    )
    def test_unknown_shapes_match_reference(self, variant, mode, shape):
        function = functools.partial(compute_output_and_gradients, variant)
        specs = [tf.TensorSpec(None if shape is None else [None, None]), tf.TensorSpec(shape)]
        run = wrap_for_mode(mode, function).get_concrete_function(specs, tf.TensorSpec(None))
        for count in (1, 4):
            self.check_against_reference(variant, self.make_inputs(3, [None, count], 5), run, mode)

    @parameterized.product(variant=list(VARIANTS), use_fallback=[False, True])
    def test_empty_inputs_give_zeros(self, variant, use_fallback):
        if use_fallback:
            self.enter_context(tso.stock_ops())
        for shape in [(0, 3, 4), (2, 0, 4), (2, 3, 0)]:
            inputs = [np.ones(shape, np.float32)]
            expected = np.zeros(compute_expected_output(variant, inputs).shape, np.float32)
            output, (gradient,) = compute_output_and_gradients(variant, inputs, expected + 1)
            self.assertAllEqual(output, expected)
            self.assertEqual(gradient.shape, shape)

    @parameterized.parameters(*VARIANTS)
    def test_non_finite_example_does_not_affect_others(self, variant):
        (features,) = self.make_inputs(40, [11], 6)
        output_gradient = self.make_random_array(get_function(variant)(features).shape)
        expected = compute_output_and_gradients(variant, [features], output_gradient)
        features[1::2], output_gradient[1::2] = np.inf, np.nan
        actual = compute_output_and_gradients(variant, [features], output_gradient)
        self.assertBitwiseEqual(*tf.nest.map_structure(lambda x: x[::2], [actual, expected]))

    def test_factorization_machine_has_no_cancellation(self):
        features = tf.constant([[[2.0**20], [2.0**-20]]])
        self.assertAllEqual(tso.factorization_machine(features), [[1.0]])

    def test_dict_is_ordered_by_sorted_keys(self):
        a, b, c, d = self.make_inputs(2, [None, 2, None, None], 3)
        inputs = (tf.Variable(d), collections.OrderedDict(c=c, a=a, b=b))
        self.assertBitwiseEqual(tso.dot_interaction(inputs), tso.dot_interaction([d, a, b, c]))

    @parameterized.parameters("dot", "machine")
    def test_graph_has_one_op_for_each_pass(self, variant):
        function = tf.function(functools.partial(compute_output_and_gradients, variant))
        specs = [tf.TensorSpec([None, 4]), tf.TensorSpec([None, 3, None])]
        concrete = function.get_concrete_function(specs, tf.TensorSpec(None))
        op_types = [x for x in get_op_types(concrete) if x not in ("Placeholder", "Identity")]
        self.assertEqual(op_types, [op_types[0], f"{op_types[0]}Grad"])
        output, gradients = concrete.structured_outputs
        self.assertEqual(output.shape.as_list(), [None, 6 if variant == "dot" else 1])
        self.assertEqual([x.shape for x in gradients], [spec.shape for spec in specs])


class DerivativesTest(InteractionTestCase):
    @parameterized.parameters(*VARIANTS)
    def test_second_order_gradients_match_numeric(self, variant):
        inputs = self.make_inputs(2, [None, 2], 2, "float64")
        output_gradient = self.make_random_array(get_function(variant)(inputs).shape, "float64")

        def compute_gradient(first, second, output_gradient):
            _, gradients = compute_output_and_gradients(variant, [first, second], output_gradient)
            return gradients[0][:, None] * gradients[1]

        self.assertGradientsMatchNumeric(compute_gradient, *inputs, output_gradient)

    @parameterize_sampled_product(variant=["dot_self", "machine"], mode=KERNEL_MODES)
    @pytest.mark.slow
    def test_forward_mode_matches_central_difference(self, variant, mode):
        x, y, tangent = map(tf.constant, self.make_inputs(2, [None] * 3, 3, "float64"))

        def compute_output(x):
            return get_function(variant)([x, y, x])

        def compute_tangent(x):
            with tf.autodiff.ForwardAccumulator(x, tangent) as accumulator:
                output = compute_output(x)
            return accumulator.jvp(output)

        # The central difference of a quadratic function is exact for any step.
        expected = (compute_output(x + tangent) - compute_output(x - tangent)) / 2
        self.assertWithinRoundingError(
            wrap_for_mode(mode, compute_tangent)(x), expected, "float64", 64
        )

    def test_sparse_output_gradient_is_accepted(self):
        features = tf.constant(self.make_random_array((3, 2, 4)))
        with tf.GradientTape() as tape:
            tape.watch(features)
            selected = tf.gather(tso.dot_interaction(features), [1])
        expected = features[:, ::-1] * [[[0]], [[1]], [[0]]]
        self.assertAllEqual(tape.gradient(selected, features), expected)


@parameterized.parameters(tso.dot_interaction, tso.factorization_machine)
class ErrorsTest(TestCase):
    def test_invalid_shapes_raise_value_error(self, function):
        x = tf.ones([2, 4])
        cases = [
            ([], "at least one tensor"),
            (tf.ones([4]), r"inputs must have shape .*; got \(4,\)"),
            ([x, tf.ones([2, 1, 1, 4])], r"inputs\[1\] must have shape .*\(2, 1, 1, 4\)"),
            ([x, tf.ones([1, 4])], r"inputs\[1\] .* batch size .*\(1, 4\) and \(2, 4\)"),
            ([x, {"a": tf.ones([2, 3, 5])}], r"inputs\[1\]\['a'\] .*\(2, 3, 5\) and \(2, 4\)"),
        ]
        for inputs, message in cases:
            with self.assertRaisesRegex(ValueError, message):
                function(inputs)

    def test_invalid_types_raise_type_error(self, function):
        x = tf.ones([2, 4])
        cases = [
            ([tf.cast(x, tf.int32)], r"inputs\[0\] must have a floating-point dtype; got int32"),
            ([x, tf.cast(x, tf.float64)], r"inputs\[1\] .* got float64 and float32"),
            ([x, tf.RaggedTensor.from_tensor(x)], r"inputs\[1\] must be a dense .*RaggedTensor"),
            ([x, None], r"inputs\[1\] must be a dense tensor; got NoneType"),
        ]
        for inputs, message in cases:
            with self.assertRaisesRegex(TypeError, message):
                function(inputs)

    def test_mismatch_at_run_time_raises_invalid_argument(self, function):
        specs = [tf.TensorSpec([None, None])] * 2
        inputs = [tf.ones([2, 4]), tf.ones([1, 4])]
        for mode, message in [
            ("function", r"inputs\[1\] .*\[1,4\] and \[2,4\]"),
            ("stock", r"\[2,4\].*\[1\].*\[1,4\]"),
        ]:
            concrete = wrap_for_mode(mode, lambda x: function(x)).get_concrete_function(specs)
            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, message):
                concrete(inputs)


class Keras2Test(TestCase):
    @pytest.mark.slow
    def test_functions_train_in_keras2_model(self):
        tf_keras = pytest.importorskip("tf_keras")
        ids = tf_keras.Input((3,), dtype="int64")
        embeddings = tf_keras.layers.Embedding(10, 4)(ids)
        with self.assertRaisesRegex(TypeError, "tf_keras.layers.Lambda"):
            tso.dot_interaction(embeddings)
        outputs = [
            tf_keras.layers.Lambda(function)(embeddings)
            for function in (tso.dot_interaction, tso.factorization_machine)
        ]
        model = tf_keras.Model(ids, tf_keras.layers.Concatenate()(outputs))
        self.assertEqual(model.output_shape, (None, 4))
        model.compile(tf_keras.optimizers.legacy.SGD(1.0), "mse")
        losses = [model.train_on_batch(np.array([[1, 2, 3]]), np.ones((1, 4))) for _ in range(3)]
        self.assertLess(losses[-1], losses[0])
