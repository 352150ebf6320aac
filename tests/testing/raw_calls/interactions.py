"""The raw ops of the feature interactions."""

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


def get_dimensions(inputs):
    """Validates the shapes of `inputs`. Returns the batch size, each feature count, and dim."""
    assert all(x.ndim in (2, 3) for x in inputs)
    ((batch_size, width),) = {(x.shape[0], x.shape[-1]) for x in inputs}
    return batch_size, [1 if x.ndim == 2 else x.shape[1] for x in inputs], width


def stack_features(inputs):
    return np.concatenate([to_float64(x if x.ndim == 3 else x[:, None]) for x in inputs], axis=1)


def split_features(features, inputs):
    """Returns the parts of [batch, features, dim] that have the shapes of `inputs`."""
    _, counts, _ = get_dimensions(inputs)
    parts = np.split(features, np.cumsum(counts)[:-1], axis=1)
    return [part.reshape(x.shape) for part, x in zip(parts, inputs, strict=True)]


def get_dot_output_shape(inputs, self_interaction, skip_gather):
    batch_size, counts, _ = get_dimensions(inputs)
    count = sum(counts)
    pair_count = count * (count - 1) // 2 + (count if self_interaction else 0)
    return batch_size, count * count if skip_gather else pair_count


def get_machine_output_shape(inputs, reduce_sum):
    batch_size, _, width = get_dimensions(inputs)
    return batch_size, 1 if reduce_sum else width


def is_empty(inputs):
    return not any(x.size for x in inputs)


def make_zeros(shape):
    return EmptyResult(shape) if 0 in shape else np.zeros(shape)


def compute_dot_interaction(inputs, self_interaction, skip_gather):
    shape = get_dot_output_shape(inputs, self_interaction, skip_gather)
    if is_empty(inputs):
        return [make_zeros(shape)]
    features = stack_features(inputs)
    dots = features @ features.swapaxes(1, 2)
    is_pair = np.tri(features.shape[1], k=0 if self_interaction else -1, dtype=bool)
    return [np.where(is_pair, dots, 0).reshape(shape) if skip_gather else dots[:, is_pair]]


def compute_dot_interaction_gradients(inputs, output_gradient, self_interaction, skip_gather):
    assert output_gradient.shape == get_dot_output_shape(inputs, self_interaction, skip_gather)
    if is_empty(inputs):
        return [EmptyResult(x.shape) for x in inputs]
    features, output_gradient = stack_features(inputs), to_float64(output_gradient)
    batch_size, count, _ = features.shape
    is_pair = np.tri(count, k=0 if self_interaction else -1, dtype=bool)
    triangle = np.zeros((batch_size, count, count))
    triangle[:, is_pair] = output_gradient[:, is_pair.ravel()] if skip_gather else output_gradient
    return split_features((triangle + triangle.swapaxes(1, 2)) @ features, inputs)


def compute_factorization_machine(inputs, reduce_sum):
    shape = get_machine_output_shape(inputs, reduce_sum)
    if is_empty(inputs):
        return [make_zeros(shape)]
    features = stack_features(inputs)
    rows, columns = np.tril_indices(features.shape[1], -1)
    sums = np.sum(features[:, rows] * features[:, columns], axis=1)
    return [sums.sum(axis=1, keepdims=True) if reduce_sum else sums]


def compute_factorization_machine_gradients(inputs, output_gradient, reduce_sum):
    assert output_gradient.shape == get_machine_output_shape(inputs, reduce_sum)
    if is_empty(inputs):
        return [EmptyResult(x.shape) for x in inputs]
    features = stack_features(inputs)
    other_sums = (1 - np.eye(features.shape[1])) @ features
    return split_features(to_float64(output_gradient)[:, None] * other_sums, inputs)


def draw_arguments(rng, flags, get_output_shape=None):
    """Draws `inputs`, the attrs in `flags` and, given `get_output_shape`, `output_gradient`."""
    dtype = draw_float_dtype(rng)
    batch_size, width = rng.integers(1, 5), rng.integers(1, 20)
    # With fewer inputs, the fuzzer could give all a huge empty shape, whose output fills memory.
    shapes = [
        (batch_size, width) if draw_bool(rng) else (batch_size, rng.integers(5), width)
        for _ in range(rng.integers(4, 7))
    ]
    arguments = {"inputs": [draw_floats(rng, shape, dtype) for shape in shapes]}
    arguments |= {flag: draw_bool(rng) for flag in flags}
    if get_output_shape:
        arguments["output_gradient"] = draw_floats(rng, get_output_shape(**arguments), dtype)
    return arguments


draw_dot_arguments = partial(draw_arguments, flags=["self_interaction", "skip_gather"])
draw_machine_arguments = partial(draw_arguments, flags=["reduce_sum"])

OP_SPECS = {
    "SparseOps_DotInteraction": OpSpec(draw_dot_arguments, compute_dot_interaction),
    "SparseOps_DotInteractionGrad": OpSpec(
        partial(draw_dot_arguments, get_output_shape=get_dot_output_shape),
        compute_dot_interaction_gradients,
    ),
    "SparseOps_FactorizationMachine": OpSpec(draw_machine_arguments, compute_factorization_machine),
    "SparseOps_FactorizationMachineGrad": OpSpec(
        partial(draw_machine_arguments, get_output_shape=get_machine_output_shape),
        compute_factorization_machine_gradients,
    ),
}
