"""Fuses the gradients of tables into their updates, in a `tf.function`.

Writing slices to memory and reading them back costs more than computing them. If no other op reads
them, the update instead takes a deferred gradient: a variant from an op that only groups the terms
of each row's sum. The op that would store the slices then skips these tables, or is pruned. The
results are bitwise equal.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common.dispatch import can_use_kernels
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.embedding.gradients import REMAP_GRADIENT
from tf_sparse_ops._src.embedding.op_arguments import BagCall
from tf_sparse_ops._src.ops.matmul_ops import MATMUL_ROWS
from tf_sparse_ops._src.ops.penalty import PENALTY_GRAD

_BAGS_GRADIENT_OP = "SparseOps>StatelessBagsGrad"
_SLICE_GRADIENT_OPS = (_BAGS_GRADIENT_OP, MATMUL_ROWS)
_DENSIFY_OP = "UnsortedSegmentSum"


class VersionedGradient(NamedTuple):
    """The deferred gradient of a dynamic table, with the version token of its lookup."""

    variant: tf.Tensor
    version_token: tf.Tensor


class _FusibleGradient(NamedTuple):
    gradient_index: int
    output_index: int  # Of its indices, in the op that would store them.
    version_token: tf.Tensor | None


def defer_gradients(
    gradients: Sequence[Gradient], variables: Sequence[tf.Variable]
) -> list[Gradient | VersionedGradient]:
    """Replaces each gradient that can be fused by a variant, which only `apply_update` accepts."""
    # A Session could feed the slices, and a strategy could send the variant to another process.
    if not tf.inside_function() or tf.distribute.has_strategy():
        return list(gradients)
    results = [_fuse_penalty_gradient(gradient) for gradient in gradients]
    by_op_and_device: dict[tuple[tf.Operation, str], list[_FusibleGradient]] = defaultdict(list)
    for index, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
        is_supported = _is_unconsumed(gradient) and can_use_kernels(variable)
        if not is_supported or variable.shape.rank != 2:
            continue
        indices, values, version_token = gradient.indices, gradient.values, None
        if indices.op.type == REMAP_GRADIENT and values is indices.op.outputs[1]:
            indices, values, version_token = indices.op.inputs
        if _are_fusible_outputs(indices, values):
            fusible = _FusibleGradient(index, indices.value_index, version_token)
            by_op_and_device[indices.op, variable.device].append(fusible)
    for (op, device), group in by_op_and_device.items():
        with tf.device(device):
            variants = _create_deferred_op(op, [fusible.output_index for fusible in group])
        for (index, _, version_token), variant in zip(group, variants, strict=True):
            has_version = version_token is not None
            results[index] = VersionedGradient(variant, version_token) if has_version else variant
    return results


def _fuse_penalty_gradient(gradient: Gradient) -> Gradient:
    """Adds slices to a whole-table penalty's gradient in one op. TensorFlow would densify them."""
    if not tf.is_symbolic_tensor(gradient) or gradient.op.type != "AddN" or gradient.consumers():
        return gradient
    term_ops = {term.op.type: term.op for term in gradient.op.inputs}
    if len(gradient.op.inputs) != 2 or set(term_ops) != {PENALTY_GRAD, _DENSIFY_OP}:
        return gradient
    values, indices, _ = term_ops[_DENSIFY_OP].inputs
    if indices.op.type not in _SLICE_GRADIENT_OPS:
        return gradient
    penalty_inputs = term_ops[PENALTY_GRAD].inputs
    return kernels.sparse_ops_penalty_grad_with_slices(*penalty_inputs, values, indices)


def _is_unconsumed(gradient: Gradient) -> bool:
    """Returns whether `gradient` is slices of the current graph that no op reads yet."""
    return (
        isinstance(gradient, tf.IndexedSlices)
        and tf.is_symbolic_tensor(gradient.indices)
        and gradient.indices.graph is tf.compat.v1.get_default_graph()
        and tf.is_symbolic_tensor(gradient.values)
        and not (gradient.indices.consumers() or gradient.values.consumers())
    )


def _are_fusible_outputs(indices: tf.Tensor, values: tf.Tensor) -> bool:
    """Returns whether these are the two outputs for one table of an op with a deferred form."""
    op = indices.op
    return (
        op.type in _SLICE_GRADIENT_OPS
        and values is op.outputs[indices.value_index + len(op.outputs) // 2]
        # Stored half-precision slices are rounded, and fused ones would not be.
        and values.dtype in (tf.float32, tf.float64)
    )


def _create_deferred_op(op: tf.Operation, output_indices: list[int]) -> list[tf.Tensor]:
    """Creates the deferred form of `op`, and returns a variant for each of `output_indices`."""
    if op.type == MATMUL_ROWS:
        attrs = {name: op.get_attr(name) for name in ("binary", "adjoint_a")}
        return [kernels.sparse_ops_deferred_mat_mul_rows(*op.inputs, **attrs)] * len(output_indices)
    call = BagCall.from_op(op)
    table_indices = op.get_attr("wanted_tables")
    return kernels.sparse_ops_deferred_bags_grad(
        **call.encode_arguments(),
        grads=call.grads,
        T=call.dtype,
        wanted_tables=[table_indices[index] for index in output_indices],
        num_tables=len(output_indices),
    )
