"""Reference implementations in float64 NumPy, which share no code with the package."""

import numpy as np

_ADAFACTOR_MIN_DIVISOR = 1e-30


def make_dense_matrix(indices, values, shape):
    """Returns the dense form of a sparse tensor. Duplicate entries are summed."""
    matrix = np.zeros(shape, values.dtype)
    np.add.at(matrix, tuple(np.asarray(indices).T), values)
    return matrix


def apply_adjoint(matrix, adjoint):
    """Returns the conjugate transpose of `matrix` if `adjoint` is set, and otherwise `matrix`."""
    return matrix.conj().T if adjoint else matrix


def make_pooling_matrix(bags, weights, row_count, combiner):
    """Returns the matrix whose product with a table pools each list of ids in `bags`."""
    matrix = np.zeros((len(bags), row_count))
    for bag_index, ids in enumerate(bags):
        if weights is None:
            bag_weights = np.ones(len(ids))
        else:
            bag_weights = np.asarray(weights[bag_index], np.float64)
        divisors = {"sum": 1, "mean": bag_weights.sum(), "sqrtn": np.sqrt((bag_weights**2).sum())}
        if divisors[combiner] != 0:
            np.add.at(matrix[bag_index], np.asarray(ids, int), bag_weights / divisors[combiner])
    return matrix


def compute_unique(x, ascending=False):
    """Returns `y`, `idx` and `count` as `tso.unique_with_counts` does. Each NaN is distinct."""
    _, first_indices, idx, count = np.unique(
        x, return_index=True, return_inverse=True, return_counts=True, equal_nan=False
    )
    order = np.arange(len(first_indices)) if ascending else np.argsort(first_indices)
    return x[first_indices[order]], np.argsort(order)[idx], count[order]


def compute_penalty_gradient(weights, l1, l2):
    return l1 * np.sign(weights) + 2 * l2 * weights


def make_lazy_shrinkage(missed_steps, l1, l2):
    """Returns the `shrink` argument of `apply_update`. `missed_steps` has a count for each row."""

    def shrink_weights(weights, step_size):
        total_step_size = _expand_row_values(missed_steps, np.asarray(weights)) * step_size
        l2_factor = np.exp(-2 * l2 * total_step_size)
        return _apply_soft_threshold(weights, total_step_size * l1) * l2_factor

    return shrink_weights


def is_all_rows_rule(rule):
    """Returns whether `rule` treats a sparse gradient as its dense form."""
    return rule.endswith("_all_rows")


def _skip_shrinkage(weights, step_size):
    return weights


def apply_update(
    rule, variables, gradient, ids, learning_rate, hyperparameters, step=0, shrink=_skip_shrinkage
):
    """Computes one update of an element-wise rule.

    Args:
        rule: The name of the rule.
        variables: The values of the variable, followed by those of its slots.
        gradient: A dense gradient, or one slice for each element of `ids`.
        ids: The row indices of a sparse gradient, or None. Duplicate slices are summed.
        learning_rate: The learning rate.
        hyperparameters: The hyperparameters of the rule, in the order of the op's `hyper` input.
        step: The number of earlier updates.
        shrink: The result of `make_lazy_shrinkage`, for a lazy regularizer.

    Returns:
        The new value for each element of `variables`.
    """
    options = learning_rate, hyperparameters, step, shrink
    if ids is None:
        return _apply_rule(rule, variables, gradient, *options)
    dense_gradient = np.zeros(variables[0].shape)
    np.add.at(dense_gradient, ids, gradient)
    rows = ... if is_all_rows_rule(rule) else np.unique(ids)
    old_rows = [variable[rows] for variable in variables]
    new_rows = _apply_rule(rule, old_rows, dense_gradient[rows], *options)
    results = [variable.copy() for variable in variables]
    for result, values in zip(results, new_rows, strict=True):
        result[rows] = values
    return results


def _apply_rule(rule, variables, gradient, learning_rate, hyperparameters, step, shrink):
    weights, *slots = variables
    arguments = weights, gradient, slots, learning_rate, hyperparameters, shrink
    match rule.removesuffix("_all_rows"):
        case "decay":
            return [weights]
        case "accumulate":
            return [weights + gradient]
        case "clear":
            return [0 * weights]
        case "sgd":
            return [shrink(weights, learning_rate) - learning_rate * gradient]
        case "momentum":
            return _apply_momentum(*arguments)
        case "adagrad" | "rowwise_adagrad":
            return _apply_adagrad(*arguments, rowwise=rule == "rowwise_adagrad")
        case "proximal_adagrad":
            return _apply_proximal_adagrad(*arguments)
        case "adadelta":
            return _apply_adadelta(*arguments)
        case "ftrl":
            return _apply_ftrl(*arguments)
        case "adam" | "amsgrad" | "adam_row_steps" | "amsgrad_row_steps":
            return _apply_adam(*arguments, step, "amsgrad" in rule, "row_steps" in rule)
    raise ValueError(f"rule must be the name of an update rule; got {rule!r}.")


def _apply_momentum(weights, gradient, slots, learning_rate, hyperparameters, shrink):
    momentum, nesterov = hyperparameters
    (velocity,) = slots
    velocity = momentum * velocity - learning_rate * gradient
    delta = momentum * velocity - learning_rate * gradient if nesterov else velocity
    return [shrink(weights, learning_rate / max(1 - momentum, 1e-9)) + delta, velocity]


def _apply_adagrad(weights, gradient, slots, learning_rate, hyperparameters, shrink, rowwise):
    (epsilon,) = hyperparameters
    (accumulator,) = slots
    squares = np.mean(gradient**2, tuple(range(1, gradient.ndim))) if rowwise else gradient**2
    accumulator = accumulator + squares
    divisor = _expand_row_values(np.sqrt(accumulator + epsilon), gradient)
    weights = shrink(weights, _divide_or_zero(learning_rate, divisor))
    return [weights - _divide_or_zero(learning_rate * gradient, divisor), accumulator]


def _apply_proximal_adagrad(weights, gradient, slots, learning_rate, hyperparameters, shrink):
    l1, l2 = hyperparameters
    (accumulator,) = slots
    accumulator = accumulator + gradient**2
    step_size = _divide_or_zero(learning_rate, np.sqrt(accumulator))
    weights = shrink(weights, step_size) - step_size * gradient
    return [_apply_soft_threshold(weights, step_size * l1) / (1 + step_size * l2), accumulator]


def _apply_adadelta(weights, gradient, slots, learning_rate, hyperparameters, shrink):
    rho, epsilon = hyperparameters
    gradient_mean_square, delta_mean_square = slots
    gradient_mean_square = rho * gradient_mean_square + (1 - rho) * gradient**2
    delta_rms = np.sqrt(delta_mean_square + epsilon)
    gradient_rms = np.sqrt(gradient_mean_square + epsilon)
    delta = _divide_or_zero(delta_rms * gradient, gradient_rms)
    delta_mean_square = rho * delta_mean_square + (1 - rho) * delta**2
    weights = shrink(weights, learning_rate * _divide_or_zero(delta_rms, gradient_rms))
    return [weights - learning_rate * delta, gradient_mean_square, delta_mean_square]


def _apply_ftrl(weights, gradient, slots, learning_rate, hyperparameters, shrink):
    power, l1, l2, l2_shrinkage, beta = hyperparameters
    old_accumulator, old_linear = slots
    accumulator, linear = old_accumulator + gradient**2, old_linear
    if learning_rate == 0:
        return [weights, accumulator, linear]
    old_divisor = (old_accumulator**power + beta) / learning_rate + 2 * l2
    divisor = (accumulator**power + beta) / learning_rate + 2 * l2
    step_size = _divide_or_zero(1, divisor)
    shrunk_weights = shrink(weights, step_size)
    if shrink is not _skip_shrinkage:  # Also shrinks the weights that `linear` implies.
        implied_weights = _divide_or_zero(np.clip(linear, -l1, l1) - linear, old_divisor)
        linear = linear + (implied_weights - shrink(implied_weights, step_size)) * old_divisor
    sigma = (accumulator**power - old_accumulator**power) / learning_rate
    linear = linear + gradient + 2 * l2_shrinkage * shrunk_weights - sigma * shrunk_weights
    new_weights = _divide_or_zero(np.clip(linear, -l1, l1) - linear, divisor)
    is_skipped = accumulator == 0
    return [
        np.where(is_skipped, weights, new_weights),
        accumulator,
        np.where(is_skipped, old_linear, linear),
    ]


def _apply_adam(
    weights, gradient, slots, learning_rate, hyperparameters, shrink, step, amsgrad, has_row_steps
):
    beta_1, beta_2, epsilon, beta_1_decay = hyperparameters
    first_moment, second_moment, *optional_slots = slots
    max_second_moment = optional_slots.pop(0) if amsgrad else None
    row_steps = optional_slots.pop(0) if has_row_steps else None
    step = np.maximum(_expand_row_values(row_steps, weights) if has_row_steps else step, 0) + 1
    decayed_beta_1 = beta_1 * beta_1_decay ** (step - 1.0)
    # Keras's form of the moving averages, which differs from a weighted mean if one is infinite.
    first_moment = first_moment + (1 - decayed_beta_1) * (gradient - first_moment)
    second_moment = second_moment + (1 - beta_2) * (gradient**2 - second_moment)
    new_slots = [first_moment, second_moment]
    if amsgrad:
        max_second_moment = np.maximum(max_second_moment, second_moment)
        new_slots.append(max_second_moment)
    if has_row_steps:
        new_slots.append(row_steps + 1)
    corrected_rate = learning_rate * np.sqrt(1 - beta_2**step) / (1 - beta_1**step)
    divisor = np.sqrt(max_second_moment if amsgrad else second_moment) + epsilon
    weights = shrink(weights, _divide_or_zero(corrected_rate, divisor))
    return [weights - _divide_or_zero(corrected_rate * first_moment, divisor), *new_slots]


def apply_adafactor(
    hyperparameters,
    gradient,
    param,
    exp_avg,
    exp_avg_sq_row,
    exp_avg_sq_col,
    exp_avg_sq,
    global_norm=None,
    enable_scale_parameter=False,
    enable_first_moment=False,
    enable_weight_decay=False,
):
    """Returns the new `param` and its four slots. The arguments follow `tso.fused_ada_factor`."""
    epsilon, clip_threshold, beta1, beta2t, weight_decay, step_size = hyperparameters
    square_epsilon, min_scale = epsilon
    if global_norm is not None and global_norm >= _ADAFACTOR_MIN_DIVISOR:
        gradient = gradient / global_norm
    squares = gradient**2 + square_epsilon
    if param.ndim >= 2:
        exp_avg_sq_row = beta2t * exp_avg_sq_row + (1 - beta2t) * squares.mean(-1)
        exp_avg_sq_col = _clamp_divisor(beta2t * exp_avg_sq_col + (1 - beta2t) * squares.mean(-2))
        row_mean = _clamp_divisor(exp_avg_sq_row.mean(-1, keepdims=True))
        row_roots, column_roots = np.sqrt(exp_avg_sq_row / row_mean), np.sqrt(exp_avg_sq_col)
        update = gradient / _clamp_divisor(row_roots[..., None] * column_roots[..., None, :])
    else:
        exp_avg_sq = _clamp_divisor(beta2t * exp_avg_sq + (1 - beta2t) * squares)
        update = gradient / np.sqrt(exp_avg_sq)
    if enable_scale_parameter:
        step_size = step_size * np.maximum(min_scale, _compute_rms(param))
    delta = step_size * update / np.maximum(1, _compute_rms(update) / clip_threshold)
    if enable_first_moment:
        exp_avg = beta1 * exp_avg + (1 - beta1) * delta
        delta = exp_avg
    decay = weight_decay * step_size * param if enable_weight_decay else 0
    return [param - delta - decay, exp_avg, exp_avg_sq_row, exp_avg_sq_col, exp_avg_sq]


def _clamp_divisor(values):
    return np.maximum(values, _ADAFACTOR_MIN_DIVISOR)


def _compute_rms(values):
    return np.sqrt(np.mean(values**2))


def _apply_soft_threshold(values, threshold):
    return np.sign(values) * np.maximum(np.abs(values) - threshold, 0)


def _divide_or_zero(numerator, denominator):
    zeros = np.zeros(np.broadcast(numerator, denominator).shape)
    return np.divide(numerator, denominator, out=zeros, where=denominator != 0)


def _expand_row_values(row_values, weights):
    """Appends axes of size 1 to `row_values`, so that it broadcasts over each row of `weights`."""
    new_axes = (1,) * (weights.ndim - np.ndim(row_values))
    return np.reshape(row_values, np.shape(row_values) + new_axes)
