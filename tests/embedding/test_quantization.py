"""The row format of int8 and int4 tables, and lookups in them."""

import copy
import itertools

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing import reference
from tests.testing.bags import COMBINERS, INPUT_FORMATS, make_bag_tensor, make_quantized_bag
from tests.testing.base import TestCase
from tests.testing.execution_modes import EXECUTION_MODES, wrap_for_mode
from tests.testing.parameters import (
    FLOAT_DTYPES,
    ROW_WIDTHS,
    parameterize_sampled_product,
    select_pairwise_cases,
)
from tests.testing.raw_calls.bags import dequantize_rows
from tests.testing.tensors import get_epsilon, to_float64
from tf_sparse_ops._src.embedding.quantization import quantize_rows
from tf_sparse_ops.layers import EmbeddingBag, SparseDense

BIT_WIDTHS = [8, 4]


def quantize_and_dequantize(values, bits):
    return dequantize_rows(quantize_rows(tf.constant(values), bits), bits, values.shape[1])


def compute_min_max_error(values, bits):
    """Returns the error of rounding each row to a uniform grid from its minimum to its maximum."""
    offset = values.min(1, keepdims=True)
    scale = np.ptp(values, 1, keepdims=True) / (2**bits - 1)
    codes = np.round((values - offset) / np.where(scale, scale, 1))
    return codes * scale + offset - values


class RowFormatTest(TestCase):
    @parameterized.product(bits=BIT_WIDTHS, dtype=FLOAT_DTYPES)
    def test_row_error_is_at_most_that_of_min_max_quantization(self, bits, dtype):
        scale_dtype = "float32" if bits == 8 else "float16"
        norm_orders = [2, np.inf] if bits == 8 else [2]
        for width in ROW_WIDTHS:
            for _ in self.iterate_simd_targets():
                values = self.make_random_array((9, width), dtype)
                exact_values = to_float64(values)
                error = quantize_and_dequantize(values, bits) - exact_values
                baseline_error = compute_min_max_error(exact_values, bits)
                # Rounding the scale and the offset shifts each grid point by at most this.
                tolerance = get_epsilon(scale_dtype) * 2 * np.abs(exact_values).max(1)
                for order in norm_orders:
                    baseline_norm = np.linalg.norm(baseline_error, order, axis=1)
                    bound = baseline_norm + tolerance * width ** (1 / order)
                    self.assertAllLessEqual(np.linalg.norm(error, order, axis=1) - bound, 0)

    @parameterized.product(bits=BIT_WIDTHS, width=[16, 64, 256])
    @pytest.mark.slow
    def test_error_is_below_that_of_pytorch(self, bits, width):
        torch = pytest.importorskip("torch")
        op_prefix = "embedding_bag_byte" if bits == 8 else "embedding_bag_4bit"
        pack = getattr(torch.ops.quantized, f"{op_prefix}_prepack")
        unpack = getattr(torch.ops.quantized, f"{op_prefix}_unpack")
        values = self.make_random_array((500, width))
        values *= self.rng.lognormal(-3, 1, (500, 1)).astype("float32")
        torch_error = np.linalg.norm(unpack(pack(torch.tensor(values))).numpy() - values)
        error = np.linalg.norm(quantize_and_dequantize(values, bits) - values)
        self.assertLess(error, torch_error * (1 if bits == 8 else 0.95))

    @parameterized.parameters(*BIT_WIDTHS)
    def test_constant_row_is_exact(self, bits):
        constants = [[0], [-1.5], [1024], [2**-20], [0.1 if bits == 8 else 0.5]]
        values = np.repeat(constants, 7, axis=1).astype("float32")
        for _ in self.iterate_simd_targets():
            self.assertAllEqual(quantize_and_dequantize(values, bits), values)

    @parameterized.parameters(
        *itertools.product(BIT_WIDTHS, [[np.nan, 0], [0, np.inf], [-3e38, 3e38]]),
        (4, [7e4, 7e4]),
        (4, [0, 1e6]),
    )
    def test_unrepresentable_row_raises_and_leaves_the_layer_unchanged(self, bits, extreme_values):
        values = self.make_random_array((3000, 4))
        values[[2001, 2900], 1:3] = extreme_values
        values[2001, [0, 3]] = extreme_values
        layer = EmbeddingBag(3000, 4, weights=[values], name="items")
        with self.assertRaisesRegex(ValueError, "items.*row 2001"):
            layer.quantize(f"int{bits}")
        with self.assertRaisesRegex(ValueError, "row 2001"):
            layer.dtype_policy = f"int{bits}_from_float32"
        self.assertEqual(layer.dtype_policy.name, "float32")
        self.assertBitwiseEqual(layer.trainable_weights, [values])


class QuantizedLookupTest(TestCase):
    def check_against_reference(
        self, bits, width, bag_lengths, input_format, combiner, is_weighted, mode="eager"
    ):
        """Checks the result for random bags, on each SIMD target."""
        layer, table = make_quantized_bag(
            self.make_random_array((20, width)), bits, combiner=combiner, padding_id=-1
        )
        bags = [self.rng.integers(0, 20, length) for length in bag_lengths]
        ids = make_bag_tensor(input_format, bags, tf.int64, -1)
        weight_lists = weights = None
        if is_weighted:
            weight_lists = [self.rng.integers(1, 9, length) / 4 for length in bag_lengths]
            weights = make_bag_tensor(input_format, weight_lists, "float32", 7)
        matrix = reference.make_pooling_matrix(bags, weight_lists, 20, combiner)
        # An element is `offset + scale * code`, and each term is bounded by the range of the row.
        magnitude = matrix @ (3 * np.abs(table).max(1, keepdims=True))
        # Terms of equal sign do not cancel, so the rounding error grows with sqrt(bag length).
        magnitude *= np.sqrt(np.maximum(np.divide(bag_lengths, 64), 1))[:, None]
        function = wrap_for_mode(mode, lambda ids, weights: layer(ids, weights))
        for _ in self.iterate_simd_targets():
            self.assertSumClose(function(ids, weights), matrix @ table, magnitude, "float32")

    @parameterized.product(bits=BIT_WIDTHS, is_weighted=[False, True])
    def test_all_row_widths_match_reference(self, bits, is_weighted):
        widths = [*ROW_WIDTHS[2:], 4, 7, 8, 31, 32, 33, 81, 96, 127, 128, 255]
        if bits == 4:
            widths.append(2)
        for width, combiner in zip(widths, itertools.cycle(COMBINERS)):
            self.check_against_reference(
                bits, width, [2, 0, 40, 7], "ragged", combiner, is_weighted
            )

    @parameterized.product(bits=BIT_WIDTHS, is_weighted=[False, True])
    def test_large_and_skewed_batch_matches_reference(self, bits, is_weighted):
        bag_lengths = [9000, 0, 4097, *[2] * 3000]
        self.check_against_reference(bits, 9, bag_lengths, "ragged", "mean", is_weighted)

    @parameterized.parameters(
        select_pairwise_cases(
            [BIT_WIDTHS, [5, 16], INPUT_FORMATS, COMBINERS, [False, True], EXECUTION_MODES]
        )
    )
    def test_input_formats_and_modes_match_reference(
        self, bits, width, input_format, combiner, is_weighted, mode
    ):
        bag_lengths = [0, 3, 1, 0, 9]
        self.check_against_reference(
            bits, width, bag_lengths, input_format, combiner, is_weighted, mode
        )

    @parameterized.product(
        bits=BIT_WIDTHS, mode=[mode for mode in EXECUTION_MODES if mode != "xla"]
    )
    def test_out_of_range_id_is_skipped_or_raises(self, bits, mode):
        layer, table = make_quantized_bag(self.make_random_array((3, 8)), bits)
        ids = tf.constant([[1, 3, -1]])

        def pool_ids(ids, out_of_range):
            return tso.embedding_bag(layer.embeddings, ids, out_of_range=out_of_range)

        function = wrap_for_mode(mode, pool_ids)
        self.assertWithinRoundingError(function(ids, "skip"), table[1:2], "float32")
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, r"feature .*ids.*\b3\b"):
            function(ids, "error")

    @parameterize_sampled_product(bits=BIT_WIDTHS, mode=EXECUTION_MODES)
    @pytest.mark.slow
    def test_weight_derivatives_match_the_dequantized_table(self, bits, mode):
        layer, dequantized_table = make_quantized_bag(
            self.make_random_array((9, 5)), bits, combiner="sqrtn", padding_id=-1
        )
        ids = tf.constant([[1, 1, -1], [8, 0, 2]])
        weights = tf.constant(self.make_random_array((2, 3)))

        def compute_derivatives(table):
            """Returns the gradient, a second-order gradient and a JVP."""

            def compute_outputs():
                return tf.sin(tso.embedding_bag(table, ids, weights, "sqrtn", -1))

            with tf.GradientTape() as outer_tape:
                outer_tape.watch(weights)
                with tf.GradientTape() as inner_tape:
                    inner_tape.watch(weights)
                    outputs = compute_outputs()
                gradient = inner_tape.gradient(outputs, weights)
            with tf.autodiff.ForwardAccumulator(weights, tf.ones_like(weights)) as accumulator:
                outputs = compute_outputs()
            return gradient, outer_tape.gradient(gradient, weights), accumulator.jvp(outputs)

        actual = wrap_for_mode(mode, lambda: compute_derivatives(layer.embeddings))()
        expected = compute_derivatives(tf.constant(dequantized_table, tf.float32))
        for pair in zip(actual, expected, strict=True):
            self.assertWithinRoundingError(*pair, "float32", operation_count=256)


class QuantizedSparseDenseTest(TestCase):
    @parameterized.parameters(
        select_pairwise_cases([BIT_WIDTHS, [False, True], [False, True], EXECUTION_MODES])
    )
    def test_outputs_and_gradients_match_the_dequantized_layer(self, bits, binary, is_sparse, mode):
        layer = SparseDense(6, "tanh", binary=binary, bias_initializer="normal")
        layer.build((None, 3, 9))
        float_layer = copy.deepcopy(layer)
        layer.quantize(f"int{bits}")
        kernel = dequantize_rows(layer.kernel.numpy(), bits, 6)
        float_layer.set_weights([kernel, layer.bias.numpy()])
        inputs = tf.constant(self.make_random_array((2, 3, 9)) * (self.rng.random((2, 3, 9)) < 0.4))
        if is_sparse:
            inputs = tf.sparse.from_dense(inputs)

        def call_and_differentiate(layer, inputs):
            sources = [layer.bias.value]
            if not binary:
                sources.append(inputs.values if is_sparse else inputs)
            with tf.GradientTape() as tape:
                tape.watch(sources)
                outputs = layer(inputs)
            return outputs, *tape.gradient(outputs, sources)

        actual = wrap_for_mode(mode, lambda inputs: call_and_differentiate(layer, inputs))(inputs)
        expected = call_and_differentiate(float_layer, inputs)
        for pair in zip(actual, expected, strict=True):
            self.assertWithinRoundingError(*pair, "float32", operation_count=64)

    def test_dense_input_with_a_multi_block_kernel_matches_reference(self):
        layer = SparseDense(64, use_bias=False)
        layer.build((None, 40_000))
        layer.quantize("int8")
        inputs = self.make_random_array((2, 40_000))
        kernel = dequantize_rows(layer.kernel.numpy(), 8, 64)
        magnitude = np.abs(inputs) @ np.abs(kernel)
        self.assertSumClose(layer(inputs), inputs @ kernel, magnitude, "float32")
