"""The fused Adafactor update. Its ops have no outputs, so nothing is registered for them."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_ops._src.common.dispatch import can_use_kernels, get_op_for_session
from tf_sparse_ops._src.common.dtypes import (
    TensorLike,
    convert_number,
    convert_numbers,
    get_accumulation_dtype,
)
from tf_sparse_ops._src.common.framework_internals.tf_internals import disable_autograph
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.common.sparse_gradients import get_values, replace_values
from tf_sparse_ops._src.common.variables import Variable, require_variable
from tf_sparse_ops._src.ops import adafactor_fallback


@disable_autograph
def fused_ada_factor(
    epsilon: TensorLike,
    clip_threshold: TensorLike,
    beta1: TensorLike,
    beta2t: TensorLike,
    weight_decay: TensorLike,
    learning_rate: TensorLike,
    gradient: TensorLike | tf.IndexedSlices,
    param: Variable,
    exp_avg: Variable | None,
    exp_avg_sq_row: Variable | None,
    exp_avg_sq_col: Variable | None,
    exp_avg_sq: Variable | None,
    global_norm: TensorLike | None = None,
    enable_scale_parameter: bool = False,
    enable_first_moment: bool = False,
    enable_weight_decay: bool = False,
    name: str | None = None,
) -> tf.Operation | None:
    """Applies one step of Adafactor in place. docs/adafactor.md has the equations.

    Each slot (`exp_avg*`) has the dtype of `param`, or float32 if that is half precision. An unused
    slot may be `None`.

    >>> param, gradient = tf.Variable(tf.ones([3, 2])), tf.ones([3, 2])
    >>> slots = None, tf.Variable(tf.zeros(3)), tf.Variable(tf.zeros(2)), None
    >>> tso.fused_ada_factor((1e-30, 1e-3), 1, 0, 0.8, 0, 0.03, gradient, param, *slots)
    >>> round(float(param[0, 0]), 6)
    0.97

    Args:
        epsilon: Two numbers: the term added to the squared gradient, and the minimum parameter
            scale.
        clip_threshold: The maximum root mean square of an update. Must be positive.
        beta1: The decay rate of the first moment, in [0, 1].
        beta2t: The decay rate of the second moment at this step, in [0, 1].
        weight_decay: The step subtracts `weight_decay` times the step size times `param`.
        learning_rate: The step size.
        gradient: A tensor or `IndexedSlices`. Both give the same result for an equal gradient.
        param: A floating-point variable of any rank. From rank 2, its shape is [..., n, m].
        exp_avg: The first moment, with the shape of `param`.
        exp_avg_sq_row: The row factor of the second moment, with shape [..., n].
        exp_avg_sq_col: The column factor of the second moment, with shape [..., m].
        exp_avg_sq: The second moment of a vector or a scalar, with the shape of `param`.
        global_norm: A divisor for the gradient. It is ignored if it is below 1e-30.
        enable_scale_parameter: Whether to multiply the step size by the root mean square of
            `param`.
        enable_first_moment: Whether to average the updates in `exp_avg`.
        enable_weight_decay: Whether to apply `weight_decay`.
        name: A name for the op.

    Returns:
        The update op in a `tf.compat.v1` graph, and otherwise `None`.

    Raises:
        TypeError: If `param` or a used slot is not a variable, or tracing finds a wrong dtype.
        ValueError: If tracing finds a wrong shape.
        tf.errors.InvalidArgumentError: If a hyperparameter or an index is out of range, or a shape
            or a dtype is wrong at run time. No variable is changed.
    """
    param = require_variable(param, "param")
    gradient_values = tf.convert_to_tensor(
        get_values(gradient), dtype_hint=get_accumulation_dtype(param.dtype)
    )
    gradient = replace_values(gradient, gradient_values)
    hyperparameters = [
        convert_numbers(value)
        for value in (epsilon, clip_threshold, beta1, beta2t, weight_decay, learning_rate)
    ]
    norm = convert_number(1.0 if global_norm is None else global_norm)

    is_factored = len(param.shape) >= 2
    slots = adafactor_fallback.Slots(
        require_variable(exp_avg, "exp_avg") if enable_first_moment else None,
        require_variable(exp_avg_sq_row, "exp_avg_sq_row") if is_factored else None,
        require_variable(exp_avg_sq_col, "exp_avg_sq_col") if is_factored else None,
        None if is_factored else require_variable(exp_avg_sq, "exp_avg_sq"),
    )
    if not can_use_kernels(param):
        update = adafactor_fallback.apply_adafactor(
            hyperparameters,
            norm,
            gradient,
            param,
            slots,
            enable_scale_parameter=enable_scale_parameter,
            enable_weight_decay=enable_weight_decay,
        )
        return get_op_for_session(update)

    # The op never accesses an unused slot, so the handle of `param` can fill that input.
    slot_handles = [(param if slot is None else slot).handle for slot in slots]
    if isinstance(gradient, tf.IndexedSlices):
        raw_op, extra_inputs = kernels.sparse_ops_sparse_fused_ada_factor, [norm, gradient.indices]
    elif global_norm is not None:
        raw_op, extra_inputs = kernels.fused_ada_factor_with_global_norm, [norm]
    else:
        raw_op, extra_inputs = kernels.fused_ada_factor, []
    update = raw_op(
        *hyperparameters,
        gradient_values,
        param.handle,
        *slot_handles,
        *extra_inputs,
        enable_scale_parameter=enable_scale_parameter,
        enable_first_moment=enable_first_moment,
        enable_weight_decay=enable_weight_decay,
        name=name,
    )
    return get_op_for_session(update)
