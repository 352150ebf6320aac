"""The fallback of `fused_ada_factor`. It follows docs/adafactor.md, on a dense gradient."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common.assertions import assert_all
from tf_sparse_ops._src.common.dtypes import cast, get_accumulation_dtype
from tf_sparse_ops._src.common.sparse_gradients import Gradient, get_values
from tf_sparse_ops._src.common.variables import check_matches_variable
from tf_sparse_ops._src.ops.update_fallback import densify_gradient

_MIN_DIVISOR = 1e-30  # Kappa in docs/adafactor.md.
# The inclusive maximum of each hyperparameter, in the order of the op's inputs.
_MAX_VALUES = {
    "epsilon[0]": tf.float64.max,
    "epsilon[1]": tf.float64.max,
    "clip_threshold": math.inf,
    "beta1": 1.0,
    "beta2t": 1.0,
    "weight_decay": tf.float64.max,
    "learning_rate": tf.float64.max,
}


class Slots(NamedTuple):
    """The slot variables, in the order of the op's inputs. An unused slot is None."""

    exp_avg: tf.Variable | None
    exp_avg_sq_row: tf.Variable | None
    exp_avg_sq_col: tf.Variable | None
    exp_avg_sq: tf.Variable | None


def apply_adafactor(
    hyperparameters: Sequence[tf.Tensor],
    global_norm: tf.Tensor,
    gradient: Gradient,
    param: tf.Variable,
    slots: Slots,
    *,
    enable_scale_parameter: bool,
    enable_weight_decay: bool,
) -> tf.Operation | None:
    """Updates `param` and `slots`. `hyperparameters` has the op's first six inputs, as float64."""
    _check_shapes_and_dtypes(gradient, param, slots)
    dtype = get_accumulation_dtype(param.dtype)
    epsilon, clip_threshold, beta1, beta2t, weight_decay, learning_rate = hyperparameters
    scalars = [*tf.unstack(epsilon, 2), clip_threshold, beta1, beta2t, weight_decay, learning_rate]
    with tf.control_dependencies([_assert_valid_hyperparameters(tf.stack(scalars))]):
        # The complements are computed in float64, which keeps them accurate for a beta near 1.
        *scalars, one_minus_beta1, one_minus_beta2t = tf.unstack(
            tf.cast(tf.stack([*scalars, 1 - beta1, 1 - beta2t]), dtype)
        )
    square_epsilon, min_scale, clip_threshold, beta1, beta2t, weight_decay, step_size = scalars

    divisor = tf.where(global_norm >= _MIN_DIVISOR, global_norm, tf.ones_like(global_norm))
    gradient = densify_gradient(gradient, param, dtype) / tf.cast(divisor, dtype)
    weights, first_moment, row_moment, column_moment, second_moment = (
        None if variable is None else cast(variable.read_value(), dtype)
        for variable in (param, *slots)
    )

    squares = gradient * gradient + square_epsilon
    if second_moment is None:
        row_moment = beta2t * row_moment + one_minus_beta2t * tf.reduce_mean(squares, -1)
        column_moment = beta2t * column_moment + one_minus_beta2t * tf.reduce_mean(squares, -2)
        column_moment = tf.maximum(column_moment, _MIN_DIVISOR)
        update = gradient / _compute_factored_root(row_moment, column_moment)
    else:
        second_moment = beta2t * second_moment + one_minus_beta2t * squares
        second_moment = tf.maximum(second_moment, _MIN_DIVISOR)
        update = gradient / tf.sqrt(second_moment)

    if enable_scale_parameter:
        step_size *= tf.maximum(_compute_rms(weights), min_scale)
    delta = step_size / tf.maximum(_compute_rms(update) / clip_threshold, 1) * update
    if first_moment is not None:
        first_moment = beta1 * first_moment + one_minus_beta1 * delta
        delta = first_moment
    if enable_weight_decay:
        delta = delta + weight_decay * step_size * weights
    weights -= delta

    assignments = [
        (param, weights),
        (slots.exp_avg, first_moment),
        (slots.exp_avg_sq_row, _saturate_moment(row_moment, slots.exp_avg_sq_row)),
        (slots.exp_avg_sq_col, _saturate_moment(column_moment, slots.exp_avg_sq_col)),
        (slots.exp_avg_sq, _saturate_moment(second_moment, slots.exp_avg_sq)),
    ]
    # `weights` depends on every read and every assertion.
    with tf.control_dependencies([weights]):
        writes = [
            variable.assign(cast(value, variable.dtype), read_value=False)
            for variable, value in assignments
            if variable is not None
        ]
        return tf.group(writes)


def _check_shapes_and_dtypes(gradient: Gradient, param: tf.Variable, slots: Slots) -> None:
    shape = list(param.shape)
    gradient_shape = [None, *shape[1:]] if isinstance(gradient, tf.IndexedSlices) else shape
    check_matches_variable(get_values(gradient), "gradient", param, gradient_shape)
    slot_shapes = {
        "exp_avg": shape,
        "exp_avg_sq_row": shape[:-1],
        "exp_avg_sq_col": shape[:-2] + shape[-1:],
        "exp_avg_sq": shape,
    }
    for name, slot in slots._asdict().items():
        if slot is not None:
            check_matches_variable(slot, name, param, slot_shapes[name])


def _assert_valid_hyperparameters(values: tf.Tensor) -> tf.Tensor:
    """Checks a float64 vector with one element for each key of `_MAX_VALUES`."""
    allows_zero = [name != "clip_threshold" for name in _MAX_VALUES]
    is_above_min = tf.where(allows_zero, values >= 0, values > 0)
    return assert_all(
        is_above_min & (values <= list(_MAX_VALUES.values())),
        f"({', '.join(_MAX_VALUES)})",
        values,
        "must satisfy clip_threshold > 0, 0 <= beta1 <= 1 and 0 <= beta2t <= 1, and the others "
        "must be finite and >= 0",
    )


def _compute_factored_root(row_moment: tf.Tensor, column_moment: tf.Tensor) -> tf.Tensor:
    """Returns the square root of the second moment that the two factors approximate."""
    row_mean = tf.maximum(tf.reduce_mean(row_moment, -1, keepdims=True), _MIN_DIVISOR)
    row_scales = tf.sqrt(row_moment) / tf.sqrt(row_mean)
    return tf.maximum(row_scales[..., None] * tf.sqrt(column_moment)[..., None, :], _MIN_DIVISOR)


def _compute_rms(values: tf.Tensor) -> tf.Tensor:
    """Returns the root mean square of `values`, accumulated in float64."""
    mean_square = tf.reduce_mean(tf.square(tf.cast(values, tf.float64)))
    return tf.cast(tf.sqrt(mean_square), values.dtype)


def _saturate_moment(moment: tf.Tensor | None, slot: tf.Variable | None) -> tf.Tensor | None:
    """Clamps `moment` to the range of `slot`: a float16 infinity gives NaN at the next step."""
    return None if slot is None else tf.minimum(moment, float(slot.dtype.max))
