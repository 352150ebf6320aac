"""Derives forward-mode derivatives of this package's ops from their registered gradients.

TensorFlow's generic derivation fails on a sparse gradient, and treats a variable without a tangent
as if its tangent were all ones.
"""

import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.sparse_gradients import get_values


def register_ops(*op_types: str) -> None:
    """Makes `tf.autodiff.ForwardAccumulator` use `_compute_output_tangents` for `op_types`."""
    for op_type in op_types:
        rule = functools.partial(_compute_output_tangents, op_type)
        tf_internals.forward_mode_rules[op_type] = rule


def _compute_output_tangents(
    op_type: str,
    attrs: tuple[object, ...],
    inputs: Sequence[tf.Tensor],
    outputs: Sequence[tf.Tensor],
    input_tangents: Sequence[tf.Tensor | None],
) -> list[tf.Tensor | None]:
    """Returns the Jacobian-vector product for each differentiable output, and None for the others.

    The gradient is a linear function of the output cotangents. Its transpose, which the outer tape
    computes, maps input tangents to output tangents.
    """
    sources, source_tangents = [], []
    for index, tensor in enumerate(inputs):
        if input_tangents[index] is not None and _is_differentiable(tensor):
            sources.append(tensor)
            source_tangents.append(input_tangents[index])
    targets = {index: output for index, output in enumerate(outputs) if _is_differentiable(output)}
    cotangents = {index: tf.ones_like(output) for index, output in targets.items()}

    with tf_internals.push_forwardprop_state():
        with tf.GradientTape() as outer_tape:
            outer_tape.watch(cotangents)
            with tf.GradientTape() as inner_tape:
                inner_tape.watch(sources)
                tf_internals.record_gradient(op_type, inputs, attrs, outputs)
            gradients = inner_tape.gradient(targets, sources, cotangents)

        gradient_values, tangent_values = [], []
        for gradient, tangent in zip(gradients, source_tangents, strict=True):
            if gradient is None:
                continue
            if isinstance(gradient, tf.IndexedSlices):
                tangent = tf.gather(tangent, gradient.indices)
            gradient_values.append(get_values(gradient))
            tangent_values.append(tangent)
        output_tangents = outer_tape.gradient(
            gradient_values, cotangents, tangent_values, tf.UnconnectedGradients.ZERO
        )
    return [
        tf.convert_to_tensor(output_tangents[index]) if index in output_tangents else None
        for index in range(len(outputs))
    ]


def _is_differentiable(tensor: tf.Tensor) -> bool:
    return tensor.dtype.is_floating or tensor.dtype.is_complex or tensor.dtype == tf.resource
