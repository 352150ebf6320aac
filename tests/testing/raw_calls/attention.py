"""The raw ops of target attention."""

from functools import partial

import numpy as np

from tests.testing.raw_calls.values import (
    EmptyResult,
    OpSpec,
    draw_bool,
    draw_float_dtype,
    draw_floats,
)
from tests.testing.tensors import to_float64

# Each activation, and its derivative as a function of its output.
ACTIVATIONS = {
    "linear": (lambda x: x, np.ones_like),
    "relu": (lambda x: np.maximum(x, 0), lambda y: y > 0),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), lambda y: y * (1 - y)),
    "tanh": (np.tanh, lambda y: 1 - y * y),
}


class Segments:
    """The validated partition of `row_count` rows by `row_splits`."""

    def __init__(self, row_splits, row_count):
        assert row_splits.ndim == 1 and row_splits[0] == 0 and row_splits[-1] == row_count
        assert np.all(row_splits[:-1] <= row_splits[1:])
        self.count = len(row_splits) - 1
        self.ids = np.repeat(np.arange(self.count), np.diff(row_splits))

    def repeat_rows(self, rows, width):
        """Broadcasts a shared vector, or one row for each segment, to all rows."""
        assert rows.shape in [(width,), (self.count, width)]
        return to_float64(np.broadcast_to(rows, (self.count, width))[self.ids])

    def sum_rows(self, rows, is_shared=False):
        if is_shared:
            return rows.sum(0)
        sums = np.zeros((self.count, rows.shape[1]))
        np.add.at(sums, self.ids, rows)
        return sums


def draw_operands(rng, op_name, dtype=None, lengths=None, width=None):
    """Draws the arguments of AttentionFeatures, AttentionActivation or AttentionPool."""
    dtype = dtype or str(rng.choice(["float32", "float64"]))
    lengths = rng.integers(0, 4, rng.integers(1, 4)) if lengths is None else lengths
    width = width or int(rng.integers(3, 12))
    row_splits = np.cumsum([0, *lengths])

    def draw_rows(row_count, width=width):
        return draw_floats(rng, (row_count, width), dtype) - 1.25

    def draw_segment_rows(width):
        rows = draw_rows(len(lengths) + 1, width)
        return rows[0] if draw_bool(rng) else rows[1:]

    rows = draw_rows(row_splits[-1])
    if op_name == "Features":
        arguments = {"query": draw_rows(len(lengths)), "values": rows}
    elif op_name == "Activation":
        activation = str(rng.choice(list(ACTIVATIONS)))
        arguments = {"inputs": rows, "bias": draw_segment_rows(width), "activation": activation}
    else:
        arguments = {
            "keys": draw_rows(len(rows), width + 1),
            "vectors": draw_segment_rows(width + 1),
            "bias": draw_segment_rows(1),
            "values": rows,
            "normalize": draw_bool(rng),
        }
    return arguments | {"row_splits": row_splits}


def draw_gradient_operands(rng, op_name, **options):
    """Draws the arguments of the gradient op of `op_name`."""
    arguments = draw_operands(rng, op_name, **options)
    (output,) = OP_SPECS[f"SparseOps_Attention{op_name}"].compute_expected(**arguments)
    dtype = arguments.get("values", arguments.get("inputs")).dtype
    if op_name == "Activation":
        del arguments["inputs"]
        arguments["outputs"] = output.astype(dtype)
    return arguments | {"gradient": draw_floats(rng, output.shape, dtype) - 1.25}


def compute_features(query, values, row_splits):
    segments = Segments(row_splits, len(values))
    assert query.ndim == values.ndim == 2
    return [np.concatenate([values, values * segments.repeat_rows(query, values.shape[1])], 1)]


def compute_features_gradient(gradient, query, values, row_splits):
    assert gradient.shape == compute_features(query, values, row_splits)[0].shape
    segments = Segments(row_splits, len(values))
    copy_gradient, product_gradient = np.split(to_float64(gradient), 2, 1)
    return [
        segments.sum_rows(product_gradient * values),
        copy_gradient + product_gradient * segments.repeat_rows(query, values.shape[1]),
    ]


def compute_activation(inputs, bias, row_splits, activation):
    row_count, width = inputs.shape
    activate, _ = ACTIVATIONS[activation]
    return [activate(inputs + Segments(row_splits, row_count).repeat_rows(bias, width))]


def compute_activation_gradient(gradient, outputs, bias, row_splits, activation):
    assert gradient.shape == compute_activation(outputs, bias, row_splits, activation)[0].shape
    _, compute_derivative = ACTIVATIONS[activation]
    result = to_float64(gradient) * compute_derivative(to_float64(outputs))
    return [result, Segments(row_splits, len(outputs)).sum_rows(result, bias.ndim == 1)]


def compute_weights(segments, keys, vectors, bias, normalize):
    row_count, width = keys.shape
    assert row_count == len(segments.ids)
    scores = np.sum(keys * segments.repeat_rows(vectors, width), 1, keepdims=True)
    biases = segments.repeat_rows(bias, 1)
    if not normalize:
        return scores + biases
    max_scores = np.full((segments.count, 1), -np.inf)
    np.maximum.at(max_scores, segments.ids, scores)
    weights = np.exp(scores - max_scores[segments.ids])
    return weights / segments.sum_rows(weights)[segments.ids]


def compute_pool(keys, vectors, bias, values, row_splits, normalize):
    row_count, _ = values.shape
    segments = Segments(row_splits, row_count)
    return [segments.sum_rows(compute_weights(segments, keys, vectors, bias, normalize) * values)]


def compute_pool_gradient(gradient, keys, vectors, bias, values, row_splits, normalize):
    segments = Segments(row_splits, len(values))
    assert gradient.ndim == values.ndim == 2
    weights = compute_weights(segments, keys, vectors, bias, normalize)
    row_gradients = segments.repeat_rows(gradient, values.shape[1])
    score_gradients = np.sum(row_gradients * values, 1, keepdims=True)
    if normalize:
        means = segments.sum_rows(weights * score_gradients)
        score_gradients = weights * (score_gradients - means[segments.ids])
    return [
        score_gradients * segments.repeat_rows(vectors, keys.shape[1]),
        segments.sum_rows(score_gradients * keys, vectors.ndim == 1),
        segments.sum_rows(score_gradients, bias.ndim == 1),
        weights * row_gradients,
    ]


def draw_mask(rng):
    return rng.random(rng.integers(0, 5, rng.integers(1, 3))) < 0.7


def draw_compact_rows_arguments(rng):
    mask = draw_mask(rng)
    return {
        "values": draw_floats(rng, (*mask.shape, 3), draw_float_dtype(rng)),
        "mask": mask,
        "row_splits": np.array([0, *np.sort(rng.integers(0, mask.size + 1, 2)), mask.size]),
    }


def compact_rows(values, mask, row_splits):
    assert values.ndim >= 2 and mask.shape == values.shape[:-1]
    Segments(row_splits, mask.size)
    return [values[mask], np.cumsum([0, *mask.flat])[row_splits]]


def draw_expand_rows_arguments(rng):
    mask = draw_mask(rng)
    return {"values": draw_floats(rng, (mask.sum(), 3), draw_float_dtype(rng)), "mask": mask}


def expand_rows(values, mask):
    row_count, width = values.shape
    assert row_count == mask.sum()
    if mask.size == 0 or width == 0:
        return [EmptyResult((*mask.shape, width))]
    expanded = np.zeros((*mask.shape, width))
    expanded[mask] = to_float64(values)
    return [expanded]


OP_SPECS = {
    "SparseOps_CompactRows": OpSpec(draw_compact_rows_arguments, compact_rows),
    "SparseOps_ExpandRows": OpSpec(draw_expand_rows_arguments, expand_rows),
    "SparseOps_AttentionFeatures": OpSpec(
        partial(draw_operands, op_name="Features"), compute_features
    ),
    "SparseOps_AttentionFeaturesGrad": OpSpec(
        partial(draw_gradient_operands, op_name="Features"), compute_features_gradient
    ),
    "SparseOps_AttentionActivation": OpSpec(
        partial(draw_operands, op_name="Activation"), compute_activation
    ),
    "SparseOps_AttentionActivationGrad": OpSpec(
        partial(draw_gradient_operands, op_name="Activation"), compute_activation_gradient
    ),
    "SparseOps_AttentionPool": OpSpec(partial(draw_operands, op_name="Pool"), compute_pool),
    "SparseOps_AttentionPoolGrad": OpSpec(
        partial(draw_gradient_operands, op_name="Pool"), compute_pool_gradient
    ),
}
