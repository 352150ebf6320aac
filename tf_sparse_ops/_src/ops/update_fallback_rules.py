"""The update rules of the ApplyUpdates kernel, in TensorFlow's own ops.

A rule takes `RuleInputs` and its hyperparameters, which are float64 scalars. It returns the new
weights, followed by the new value of each slot.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import get_bitcast_dtype

# Takes weights and the step size per unit of gradient. Returns the weights after the penalty that
# a lazy regularizer has accumulated since their last update.
PenaltyFunction: TypeAlias = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class RuleInputs(NamedTuple):
    """The values of the updated rows, and the scalars that all rules share."""

    weights: tf.Tensor
    gradient: tf.Tensor
    slots: list[tf.Tensor]
    learning_rate: tf.Tensor  # float64.
    step_count: tf.Tensor  # int64.
    apply_penalty: PenaltyFunction | None = None  # None without a lazy regularizer.

    def penalize_weights(self, compute_step_size: Callable[[], tf.Tensor]) -> tf.Tensor:
        """Returns `weights` after any accumulated penalty, which alone needs the step size."""
        if self.apply_penalty is None:
            return self.weights
        return self.apply_penalty(self.weights, compute_step_size())

    def cast_scalars(self, *scalars: tf.Tensor) -> list[tf.Tensor]:
        """Casts float64 `scalars` to the dtype of `weights`."""
        return [tf.cast(scalar, self.weights.dtype) for scalar in scalars]


class Rule(NamedTuple):
    """An update rule, and the order of its hyperparameters in the op's `hyper` input."""

    function: Callable[..., list[tf.Tensor]]
    hyperparameter_names: tuple[str, ...] = ()
    updates_all_rows: bool = False  # Whether a sparse gradient has the effect of its dense form.

    def apply(self, inputs: RuleInputs, hyperparameters: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns the new weights and slots."""
        arguments = dict(zip(self.hyperparameter_names, hyperparameters, strict=True))
        return self.function(inputs, **arguments)


def expand_row_values(row_values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Appends axes of size 1 to `row_values`, so that it broadcasts over each row of `weights`."""
    new_axes = [tf.newaxis] * (weights.shape.rank - row_values.shape.rank)
    return row_values[(..., *new_axes)]


def apply_soft_threshold(values: tf.Tensor, threshold: tf.Tensor) -> tf.Tensor:
    """Returns `sign(values) * max(abs(values) - threshold, 0)`."""
    is_zeroed = tf.abs(values) <= threshold
    return tf.where(is_zeroed, tf.zeros_like(values), values - tf.sign(values) * threshold)


def _divide_or_zero(numerator: tf.Tensor, denominator: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(denominator, 0), tf.zeros_like(denominator), numerator / denominator)


def _keep_weights(inputs: RuleInputs) -> list[tf.Tensor]:
    """The rule for weight decay alone, which the caller has already applied to `weights`."""
    return [inputs.weights]


def _accumulate_gradient(inputs: RuleInputs) -> list[tf.Tensor]:
    """Adds the gradient. A zero sum is stored as -0.0, which marks the element as updated."""
    total = inputs.weights + inputs.gradient
    # Selects between integers, because a graph optimizer may replace -0.0 with 0.0.
    bits_dtype = get_bitcast_dtype(total.dtype)
    negative_zero = tf.constant(bits_dtype.min, bits_dtype)
    bits = tf.where(tf.equal(total, 0), negative_zero, tf.bitcast(total, bits_dtype))
    return [tf.bitcast(bits, total.dtype)]


def _clear_weights(inputs: RuleInputs) -> list[tf.Tensor]:
    return [tf.zeros_like(inputs.weights)]


def _apply_sgd(inputs: RuleInputs) -> list[tf.Tensor]:
    (learning_rate,) = inputs.cast_scalars(inputs.learning_rate)
    return [inputs.penalize_weights(lambda: learning_rate) - learning_rate * inputs.gradient]


def _apply_momentum(
    inputs: RuleInputs, momentum: tf.Tensor, nesterov: tf.Tensor
) -> list[tf.Tensor]:
    def compute_step_size() -> tf.Tensor:
        step_size = inputs.learning_rate / tf.maximum(1 - momentum, 1e-9)
        return tf.cast(step_size, inputs.weights.dtype)

    weights = inputs.penalize_weights(compute_step_size)
    (velocity,) = inputs.slots
    learning_rate, momentum, nesterov = inputs.cast_scalars(
        inputs.learning_rate, momentum, nesterov
    )
    velocity = momentum * velocity - learning_rate * inputs.gradient
    nesterov_delta = momentum * velocity - learning_rate * inputs.gradient
    return [weights + tf.where(nesterov > 0, nesterov_delta, velocity), velocity]


def _apply_adagrad(inputs: RuleInputs, epsilon: tf.Tensor, rowwise: bool) -> list[tf.Tensor]:
    gradient = inputs.gradient
    (accumulator,) = inputs.slots
    learning_rate, epsilon = inputs.cast_scalars(inputs.learning_rate, epsilon)
    mean_axes = list(range(1, gradient.shape.rank)) if rowwise else []
    accumulator = accumulator + tf.reduce_mean(gradient * gradient, mean_axes)
    divisor = expand_row_values(tf.sqrt(accumulator + epsilon), inputs.weights)
    weights = inputs.penalize_weights(lambda: _divide_or_zero(learning_rate, divisor))
    return [weights - _divide_or_zero(learning_rate * gradient, divisor), accumulator]


def _apply_proximal_adagrad(inputs: RuleInputs, l1: tf.Tensor, l2: tf.Tensor) -> list[tf.Tensor]:
    gradient = inputs.gradient
    (accumulator,) = inputs.slots
    learning_rate, l1, l2 = inputs.cast_scalars(inputs.learning_rate, l1, l2)
    accumulator = accumulator + gradient * gradient
    step_size = _divide_or_zero(learning_rate, tf.sqrt(accumulator))
    weights = inputs.penalize_weights(lambda: step_size)
    weights = apply_soft_threshold(weights - step_size * gradient, step_size * l1)
    return [weights / (1 + step_size * l2), accumulator]


def _apply_adadelta(inputs: RuleInputs, rho: tf.Tensor, epsilon: tf.Tensor) -> list[tf.Tensor]:
    gradient = inputs.gradient
    gradient_mean_square, delta_mean_square = inputs.slots
    learning_rate, rho, one_minus_rho, epsilon = inputs.cast_scalars(
        inputs.learning_rate, rho, 1 - rho, epsilon
    )
    gradient_mean_square = rho * gradient_mean_square + one_minus_rho * gradient * gradient
    delta_rms = tf.sqrt(delta_mean_square + epsilon)
    gradient_rms = tf.sqrt(gradient_mean_square + epsilon)
    delta = _divide_or_zero(delta_rms * gradient, gradient_rms)
    delta_mean_square = rho * delta_mean_square + one_minus_rho * delta * delta
    weights = inputs.penalize_weights(
        lambda: _divide_or_zero(learning_rate * delta_rms, gradient_rms)
    )
    return [weights - learning_rate * delta, gradient_mean_square, delta_mean_square]


def _apply_adam(
    inputs: RuleInputs,
    beta_1: tf.Tensor,
    beta_2: tf.Tensor,
    epsilon: tf.Tensor,
    beta_1_decay: tf.Tensor,
    amsgrad: bool,
    has_row_steps: bool,
) -> list[tf.Tensor]:
    """After the two moments, the slots are `max_second_moment` and `row_steps`, where enabled."""
    gradient = inputs.gradient
    first_moment, second_moment, *optional_slots = inputs.slots
    max_second_moment = optional_slots.pop(0) if amsgrad else None
    row_steps = optional_slots.pop(0) if has_row_steps else None

    step_count = inputs.step_count
    if row_steps is not None:
        step_count = expand_row_values(row_steps, inputs.weights)
    step = tf.cast(tf.maximum(step_count, 0), tf.float64) + 1
    corrected_rate, one_minus_beta_1, one_minus_beta_2, epsilon = inputs.cast_scalars(
        inputs.learning_rate * tf.sqrt(1 - beta_2**step) / (1 - beta_1**step),
        1 - beta_1 * beta_1_decay ** (step - 1),
        1 - beta_2,
        epsilon,
    )
    first_moment = first_moment + (gradient - first_moment) * one_minus_beta_1
    second_moment = second_moment + (gradient * gradient - second_moment) * one_minus_beta_2
    new_slots = [first_moment, second_moment]
    if max_second_moment is not None:
        max_second_moment = tf.maximum(max_second_moment, second_moment)
        new_slots.append(max_second_moment)
    if row_steps is not None:
        new_slots.append(row_steps + 1)

    divisor = tf.sqrt(max_second_moment if amsgrad else second_moment) + epsilon
    weights = inputs.penalize_weights(lambda: _divide_or_zero(corrected_rate, divisor))
    return [weights - _divide_or_zero(corrected_rate * first_moment, divisor), *new_slots]


def apply_ftrl_penalty(
    inputs: RuleInputs, power: tf.Tensor, l1: tf.Tensor, l2: tf.Tensor, beta: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the weights and the `linear` slot after any accumulated penalty.

    Ftrl derives the weights from `linear`, so the penalty must change that slot as well.
    """
    weights, apply_penalty = inputs.weights, inputs.apply_penalty
    accumulator, linear = inputs.slots
    if apply_penalty is None:
        return weights, linear
    learning_rate, power, l1, l2, beta = inputs.cast_scalars(
        inputs.learning_rate, power, l1, l2, beta
    )
    new_accumulator = accumulator + inputs.gradient * inputs.gradient
    old_divisor = (accumulator**power + beta) / learning_rate + 2 * l2
    new_divisor = (new_accumulator**power + beta) / learning_rate + 2 * l2
    step_size = _divide_or_zero(tf.ones_like(new_divisor), new_divisor)
    implied_weights = _divide_or_zero(apply_soft_threshold(-linear, l1), old_divisor)
    shrinkage = implied_weights - apply_penalty(implied_weights, step_size)
    is_skipped = tf.equal(learning_rate, 0) | tf.equal(new_accumulator, 0)
    return (
        tf.where(is_skipped, weights, apply_penalty(weights, step_size)),
        tf.where(is_skipped, linear, linear + shrinkage * old_divisor),
    )


def _apply_ftrl(
    inputs: RuleInputs,
    power: tf.Tensor,
    l1: tf.Tensor,
    l2: tf.Tensor,
    l2_shrinkage: tf.Tensor,
    beta: tf.Tensor,
) -> list[tf.Tensor]:
    """`power` is the negated `learning_rate_power` of Keras."""
    gradient = inputs.gradient
    accumulator, old_linear = inputs.slots
    weights, linear = apply_ftrl_penalty(inputs, power, l1, l2, beta)
    learning_rate, power, l1, l2, l2_shrinkage, beta = inputs.cast_scalars(
        inputs.learning_rate, power, l1, l2, l2_shrinkage, beta
    )
    new_accumulator = accumulator + gradient * gradient
    sigma = (new_accumulator**power - accumulator**power) / learning_rate
    linear = linear + gradient + (2 * l2_shrinkage - sigma) * weights
    divisor = (new_accumulator**power + beta) / learning_rate + 2 * l2
    weights = apply_soft_threshold(-linear, l1) / divisor
    is_skipped = tf.equal(learning_rate, 0) | tf.equal(new_accumulator, 0)
    return [
        tf.where(is_skipped, inputs.weights, weights),
        new_accumulator,
        tf.where(is_skipped, old_linear, linear),
    ]


def _make_adam_rule(
    amsgrad: bool, has_row_steps: bool = False, updates_all_rows: bool = False
) -> Rule:
    function = functools.partial(_apply_adam, amsgrad=amsgrad, has_row_steps=has_row_steps)
    return Rule(function, ("beta_1", "beta_2", "epsilon", "beta_1_decay"), updates_all_rows)


# The keys are the values of the op's `rule` attr.
RULES = {
    "decay": Rule(_keep_weights),
    "accumulate": Rule(_accumulate_gradient),
    "clear": Rule(_clear_weights),
    "sgd": Rule(_apply_sgd),
    "momentum": Rule(_apply_momentum, ("momentum", "nesterov")),
    "adagrad": Rule(functools.partial(_apply_adagrad, rowwise=False), ("epsilon",)),
    "rowwise_adagrad": Rule(functools.partial(_apply_adagrad, rowwise=True), ("epsilon",)),
    "proximal_adagrad": Rule(_apply_proximal_adagrad, ("l1", "l2")),
    "adadelta": Rule(_apply_adadelta, ("rho", "epsilon")),
    "adam": _make_adam_rule(amsgrad=False),
    "amsgrad": _make_adam_rule(amsgrad=True),
    "adam_row_steps": _make_adam_rule(amsgrad=False, has_row_steps=True),
    "amsgrad_row_steps": _make_adam_rule(amsgrad=True, has_row_steps=True),
    "adam_all_rows": _make_adam_rule(amsgrad=False, updates_all_rows=True),
    "amsgrad_all_rows": _make_adam_rule(amsgrad=True, updates_all_rows=True),
    "ftrl": Rule(_apply_ftrl, ("power", "l1", "l2", "l2_shrinkage", "beta")),
}
