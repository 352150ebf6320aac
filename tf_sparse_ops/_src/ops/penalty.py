"""The L1 and L2 penalty of a whole table, in one forward pass and one backward pass."""

import tensorflow as tf

from tf_sparse_ops._src.common.dispatch import can_use_kernels
from tf_sparse_ops._src.common.dtypes import cast, convert_number, get_accumulation_dtype
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.ops.update_options import Penalty

PENALTY = "SparseOps>Penalty"
PENALTY_GRAD = "SparseOps>PenaltyGrad"


def compute_penalty(table: tf.Variable | tf.Tensor, penalty: Penalty) -> tf.Tensor:
    """Returns `sum(l1 * abs(table) + l2 * table**2)`, in the accumulation dtype of `table`.

    If `l1` and `l2` are both 0, `table` is not read.
    """
    dtype = get_accumulation_dtype(table.dtype)
    if not (penalty.l1 or penalty.l2):
        return tf.zeros([], dtype)
    if can_use_kernels(table):
        l1, l2 = convert_number(penalty.l1), convert_number(penalty.l2)
        return cast(kernels.sparse_ops_penalty(tf.convert_to_tensor(table), l1, l2), dtype)
    weights = cast(tf.convert_to_tensor(table), dtype)
    return tf.reduce_sum(penalty.l1 * tf.abs(weights) + penalty.l2 * tf.square(weights))


@tf.RegisterGradient(PENALTY)
def _differentiate_penalty(op: tf.Operation, cotangent: tf.Tensor) -> list[tf.Tensor | None]:
    values, l1, l2 = op.inputs
    return [kernels.sparse_ops_penalty_grad(values, cotangent * l1, cotangent * l2), None, None]


@tf.RegisterGradient(PENALTY_GRAD)
def _differentiate_penalty_grad(op: tf.Operation, cotangent: tf.Tensor) -> list[tf.Tensor]:
    """Differentiates `l1 * sign(values) + 2 * l2 * values`, in float64."""
    values, _, l2 = op.inputs
    weights = tf.cast(values, tf.float64)
    cotangent = tf.cast(tf.convert_to_tensor(cotangent), tf.float64)
    values_gradient = cast(2 * l2 * cotangent, values.dtype)
    l1_gradient = tf.reduce_sum(cotangent * tf.sign(weights))
    l2_gradient = tf.reduce_sum(2 * cotangent * weights)
    return [values_gradient, l1_gradient, l2_gradient]
