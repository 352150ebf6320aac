"""The fallback of the ApplyUpdates op: gathers rows, applies a rule, and scatters the results."""

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._src.common.assertions import assert_all, replace_invalid_rows
from tf_sparse_ops._src.common.dispatch import get_op_for_session
from tf_sparse_ops._src.common.dtypes import (
    HALF_DTYPES,
    TensorLike,
    cast,
    convert_number,
    get_accumulation_dtype,
)
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.common.variables import get_row_count
from tf_sparse_ops._src.ops.row_fallbacks import sum_duplicates
from tf_sparse_ops._src.ops.stochastic_rounding import round_stochastically
from tf_sparse_ops._src.ops.update_fallback_rules import (
    RULES,
    PenaltyFunction,
    RuleInputs,
    apply_ftrl_penalty,
    apply_soft_threshold,
    expand_row_values,
)
from tf_sparse_ops._src.ops.update_options import Penalty, UpdateOptions


def apply_update(
    rule: str,
    variables: Sequence[tf.Variable],
    gradient: Gradient,
    hyperparameters: Sequence[TensorLike],
    options: UpdateOptions,
) -> tf.Operation | None:
    """Takes the arguments of `update.apply_update`. Returns the op in a `tf.compat.v1` graph."""
    variable, *slots = variables
    dtype = get_accumulation_dtype(variable.dtype)
    learning_rate, weight_decay, *hyperparameters = _validate_hyperparameters(
        rule, hyperparameters, options
    )
    step_count = convert_number(options.step_count, tf.int64)
    if RULES[rule].updates_all_rows:
        gradient = densify_gradient(gradient, variable, dtype)
    rows, gradient_values = _coalesce_gradient(gradient, variable, dtype)
    gradient_values = scale_and_clip_gradient(gradient_values, options)
    apply_penalty = None
    if options.penalty:
        last_steps = slots.pop()
        with tf.control_dependencies([gradient_values]):
            gradient_values += compute_penalty_gradient(variable, rows, options.penalty)
            apply_penalty = _prepare_lazy_penalty(last_steps, rows, options.penalty, step_count)

    decay_rate = tf.cast(learning_rate * weight_decay, dtype)
    decays_all_rows = (
        options.has_weight_decay and rows is not None and not options.lazy_weight_decay
    )
    dependencies = [gradient_values, learning_rate]  # These depend on all assertions.
    if decays_all_rows:
        with tf.control_dependencies(dependencies):
            weights = _read_rows(variable, None)
            dependencies = [_write_rows(variable, None, weights - weights * decay_rate, step_count)]
    with tf.control_dependencies(dependencies):
        weights = _read_rows(variable, rows)
        slot_values = [_read_rows(slot, rows) for slot in slots]
    if options.has_weight_decay and not decays_all_rows:
        weights -= weights * decay_rate

    inputs = RuleInputs(
        weights, gradient_values, slot_values, learning_rate, step_count, apply_penalty
    )
    results = RULES[rule].apply(inputs, hyperparameters)
    with tf.control_dependencies(results):
        writes = [
            _write_rows(target, rows, result, step_count)
            for target, result in zip([variable, *slots], results, strict=True)
        ]
        return get_op_for_session(tf.group(writes))


def densify_gradient(gradient: Gradient, variable: tf.Variable, dtype: tf.DType) -> tf.Tensor:
    """Returns `gradient` with the shape of `variable`. Duplicate slices are summed in `dtype`."""
    if not isinstance(gradient, tf.IndexedSlices):
        return cast(gradient, dtype)
    row_count = get_row_count(variable)
    indices = replace_invalid_rows(tf.cast(gradient.indices, tf.int64), row_count)
    return tf.math.unsorted_segment_sum(cast(gradient.values, dtype), indices, row_count)


def scale_and_clip_gradient(gradient: tf.Tensor, options: UpdateOptions) -> tf.Tensor:
    """Multiplies `gradient` by `step.gradient_scale`, and clips it to `step.clip_value`."""
    gradient *= convert_number(options.gradient_scale, gradient.dtype)
    if not options.has_clip_value:
        return gradient
    clip_value = convert_number(options.clip_value, gradient.dtype)
    return tf.where(tf.abs(gradient) > clip_value, tf.sign(gradient) * clip_value, gradient)


def compute_penalty_gradient(
    variable: tf.Variable, rows: tf.Tensor | None, penalty: Penalty
) -> tf.Tensor:
    """Returns the gradient of `penalty` for the distinct `rows`, or for all if `rows` is None."""
    weights = _read_rows(variable, rows)
    return tf.sign(weights) * (penalty.l1 + 2 * penalty.l2 * tf.abs(weights))


def apply_accumulated_penalty(
    rule: str,
    variables: Sequence[tf.Variable],
    rows: tf.Tensor | None,
    gradient: tf.Tensor,
    hyperparameters: Sequence[TensorLike],
    options: UpdateOptions,
) -> None:
    """Applies only the accumulated lazy penalty, as `apply_update` does before its gradient step.

    Args:
        rule: As in `apply_update`.
        variables: The variable, the slots of the rule, and `last_steps`.
        rows: Distinct row indices, or None for all rows.
        gradient: The gradient for `rows`, from which the rule derives its step size.
        hyperparameters: As in `apply_update`.
        options: As in `apply_update`.
    """
    variable, *slots, last_steps = variables
    step_count = convert_number(options.step_count, tf.int64)
    apply_penalty = _prepare_lazy_penalty(
        last_steps, rows, options.penalty or Penalty(), step_count
    )
    weights = _read_rows(variable, rows)
    slot_values = [_read_rows(slot, rows) for slot in slots]
    learning_rate = convert_number(options.learning_rate)
    hyperparameters = [convert_number(value) for value in hyperparameters]
    inputs = RuleInputs(weights, gradient, slot_values, learning_rate, step_count, apply_penalty)
    if rule == "ftrl":
        _, linear_slot = slots
        power, l1, l2, _, beta = hyperparameters
        weights, linear = apply_ftrl_penalty(inputs, power, l1, l2, beta)
        _write_rows(linear_slot, rows, linear, step_count)
    else:
        step_sizes = []

        def record_step_size(weights: tf.Tensor, step_size: tf.Tensor) -> tf.Tensor:
            step_sizes.append(step_size)
            return weights

        RULES[rule].apply(inputs._replace(apply_penalty=record_step_size), hyperparameters)
        (step_size,) = step_sizes
        weights = apply_penalty(weights, step_size)
    _write_rows(variable, rows, weights, step_count)


def _validate_hyperparameters(
    rule: str, hyperparameters: Sequence[TensorLike], options: UpdateOptions
) -> list[tf.Tensor]:
    """Returns the learning rate, weight decay and `hyperparameters` as checked float64 scalars."""
    names = ", ".join(["learning_rate", "weight_decay", *RULES[rule].hyperparameter_names])
    scalars = [options.learning_rate, options.weight_decay, *hyperparameters]
    values = tf.stack([convert_number(scalar) for scalar in scalars])
    is_valid = tf.math.is_finite(values) & (values >= 0)
    assertion = assert_all(is_valid, f"({names})", values, "must be finite and >= 0")
    with tf.control_dependencies([assertion]):
        return tf.unstack(tf.identity(values))


def _coalesce_gradient(
    gradient: Gradient, variable: tf.Variable, dtype: tf.DType
) -> tuple[tf.Tensor | None, tf.Tensor]:
    """Returns the distinct rows, or None for a dense gradient, and their gradient as `dtype`."""
    if not isinstance(gradient, tf.IndexedSlices):
        return None, cast(tf.ensure_shape(gradient, variable.shape), dtype)
    expected_shape = [gradient.indices.shape[0], *variable.shape[1:]]
    slices = tf.ensure_shape(tf.convert_to_tensor(gradient.values), expected_shape)
    return sum_duplicates(gradient.indices, slices, get_row_count(variable), dtype)


def _prepare_lazy_penalty(
    last_steps: tf.Variable, rows: tf.Tensor | None, penalty: Penalty, step_count: tf.Tensor
) -> PenaltyFunction:
    """Records this step in `last_steps`, and returns the penalty for the steps that `rows` missed.

    The returned function has the same arithmetic as the lazy penalty of the update kernels.
    """
    missed_steps = step_count - tf.clip_by_value(_read_rows(last_steps, rows), 0, step_count)
    with tf.control_dependencies([missed_steps]):
        new_last_steps = tf.zeros_like(missed_steps) + step_count + 1
        write = _write_rows(last_steps, rows, new_last_steps, step_count)

    def apply_penalty(weights: tf.Tensor, step_size: tf.Tensor) -> tf.Tensor:
        missed_steps_by_row = expand_row_values(missed_steps, weights)
        with tf.control_dependencies([] if write is None else [write]):
            total_step_size = tf.cast(missed_steps_by_row, weights.dtype) * step_size
        l2_factor = tf.exp(-2 * penalty.l2 * total_step_size)
        return apply_soft_threshold(weights, total_step_size * penalty.l1) * l2_factor

    return apply_penalty


def _read_rows(variable: tf.Variable, rows: tf.Tensor | None) -> tf.Tensor:
    """Returns the rows `rows` of `variable`, or all if None, in its accumulation dtype."""
    values = variable.read_value() if rows is None else tf.gather(variable, rows)
    return cast(values, get_accumulation_dtype(variable.dtype))


def _write_rows(
    variable: tf.Variable, rows: tf.Tensor | None, values: tf.Tensor, step_count: tf.Tensor
) -> tf.Operation | None:
    """Assigns `values` to the rows `rows`, or to all if None. `step_count` seeds the rounding."""
    if variable.dtype in HALF_DTYPES:
        rounded = round_stochastically(values, variable, rows, step_count)
        values = tf.cast(tf.where(step_count >= 0, rounded, values), variable.dtype)
    if rows is None:
        return variable.assign(values, read_value=False)
    return tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=values)
