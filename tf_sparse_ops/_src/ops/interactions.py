"""Pairwise interactions of an example's features: the public functions and their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common.dispatch import can_use_kernels
from tf_sparse_ops._src.common.dtypes import cast
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.ops import interactions_fallback
from tf_sparse_ops._src.ops.interactions_inputs import Inputs, convert_inputs


@tf_internals.disable_autograph
def dot_interaction(
    inputs: Inputs,
    self_interaction: bool = False,
    skip_gather: bool = False,
    name: str | None = None,
) -> tf.Tensor:
    """Computes the dot product of each pair of an example's features, as in DLRM.

    The pairs (i, j) are the lower triangle in row-major order: (1, 0), (2, 0), (2, 1), (3, 0) and
    so on. The inputs are read in place, and half precision is accumulated in float32.

    >>> user, items = tf.constant([[1.0, 2.0]]), tf.constant([[[3.0, 4.0], [5.0, 6.0]]])
    >>> tso.dot_interaction([user, items]).numpy().tolist()
    [[11.0, 17.0, 39.0]]

    Args:
        inputs: A tensor of shape [batch, features, dim], or nested lists and dicts of tensors of
            shape [batch, dim] or [batch, n, dim], with one floating-point dtype. The values of a
            dict are taken in the order of its sorted keys.
        self_interaction: Whether to include the pairs (i, i).
        skip_gather: If true, return the whole flattened matrix, with zeros for all other pairs.
        name: A name for the op.

    Returns:
        A tensor of shape [batch, k]. For f features, k is f * f with `skip_gather`, else
            f * (f + 1) / 2 with `self_interaction`, else f * (f - 1) / 2.

    Raises:
        TypeError: If an input is not a dense floating-point tensor, or the dtypes differ.
        ValueError: If `inputs` is empty, or the static shapes are incompatible.
        tf.errors.InvalidArgumentError: If the shapes are incompatible at run time.
    """
    attrs = {"self_interaction": bool(self_interaction), "skip_gather": bool(skip_gather)}
    return _compute_interaction(_DOT_INTERACTION, inputs, attrs, name)


@tf_internals.disable_autograph
def factorization_machine(
    inputs: Inputs, reduce_sum: bool = True, name: str | None = None
) -> tf.Tensor:
    """Sums the element-wise products `v[i] * v[j]` over all pairs j < i of an example's features.

    This is the second-order term of a factorization machine. The inputs are read in place, and
    half precision is accumulated in float32.

    >>> user, items = tf.constant([[1.0, 2.0]]), tf.constant([[[3.0, 4.0], [5.0, 6.0]]])
    >>> tso.factorization_machine([user, items], reduce_sum=False).numpy().tolist()
    [[23.0, 44.0]]

    Args:
        inputs: As in `dot_interaction`.
        reduce_sum: Whether to sum over the last axis too.
        name: A name for the op.

    Returns:
        A tensor of shape [batch, 1] with `reduce_sum`, and otherwise [batch, dim].

    Raises:
        TypeError: If an input is not a dense floating-point tensor, or the dtypes differ.
        ValueError: If `inputs` is empty, or the static shapes are incompatible.
        tf.errors.InvalidArgumentError: If the shapes are incompatible at run time.
    """
    attrs = {"reduce_sum": bool(reduce_sum)}
    return _compute_interaction(_FACTORIZATION_MACHINE, inputs, attrs, name)


class _Interaction(NamedTuple):
    """The raw ops and the fallback of an interaction, which all take `attr_names` as keywords."""

    attr_names: tuple[str, ...]
    run_op: Callable[..., tf.Tensor]
    run_gradient_op: Callable[..., list[tf.Tensor]]
    compute_bilinear_form: Callable[..., tf.Tensor]

    def read_attrs(self, op: tf.Operation) -> dict[str, Any]:
        return {name: op.get_attr(name) for name in self.attr_names}

    def differentiate_op(self, op: tf.Operation, output_gradient: Gradient) -> list[tf.Tensor]:
        output_gradient = tf.convert_to_tensor(output_gradient)
        return self.run_gradient_op(list(op.inputs), output_gradient, **self.read_attrs(op))

    def differentiate_gradient_op(self, op: tf.Operation, *cotangents: Gradient) -> list[tf.Tensor]:
        """The gradient op is linear in each operand, and self-adjoint in the features."""
        *inputs, output_gradient = op.inputs
        attrs = self.read_attrs(op)
        tensors = [tf.convert_to_tensor(cotangent) for cotangent in cotangents]
        features = interactions_fallback.stack_features(inputs)
        directions = interactions_fallback.stack_features(tensors)
        derivative = self.compute_bilinear_form(features, directions, **attrs)
        derivative += self.compute_bilinear_form(directions, features, **attrs)
        input_gradients = self.run_gradient_op(tensors, output_gradient, **attrs)
        return [*input_gradients, cast(derivative, output_gradient.dtype)]

    def register_gradients(self, op_type: str) -> None:
        tf.RegisterGradient(op_type)(self.differentiate_op)
        tf.RegisterGradient(f"{op_type}Grad")(self.differentiate_gradient_op)


def _compute_interaction(
    interaction: _Interaction, inputs: Inputs, attrs: dict[str, bool], name: str | None
) -> tf.Tensor:
    tensors = list(convert_inputs(inputs).values())
    if can_use_kernels(*tensors):
        return interaction.run_op(tensors, name=name, **attrs)
    with tf.name_scope(name or "interaction"):
        features = interactions_fallback.stack_features(tensors)
        output = interaction.compute_bilinear_form(features, features, **attrs)
        return cast(output, tensors[0].dtype)


_DOT_INTERACTION = _Interaction(
    ("self_interaction", "skip_gather"),
    kernels.sparse_ops_dot_interaction,
    kernels.sparse_ops_dot_interaction_grad,
    interactions_fallback.compute_pair_dots,
)
_DOT_INTERACTION.register_gradients("SparseOps>DotInteraction")

_FACTORIZATION_MACHINE = _Interaction(
    ("reduce_sum",),
    kernels.sparse_ops_factorization_machine,
    kernels.sparse_ops_factorization_machine_grad,
    interactions_fallback.compute_pair_sums,
)
_FACTORIZATION_MACHINE.register_gradients("SparseOps>FactorizationMachine")
