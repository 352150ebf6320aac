"""The raw ops for optimizer updates and regularization penalties."""

from functools import partial

import numpy as np

from tests.testing import reference
from tests.testing.raw_calls.products import compute_duplicate_sums
from tests.testing.raw_calls.values import (
    EmptyResult,
    OpSpec,
    RawVariable,
    assert_distinct,
    assert_in_range,
    draw_bool,
    draw_float_dtype,
    draw_floats,
    draw_ids,
    get_accumulator_dtype,
    get_float64_value,
    validate_hyperparameters,
)
from tests.testing.tensors import to_float64
from tests.testing.update_rules import UPDATE_RULE_CASES

ADAFACTOR_VARIABLE_NAMES = ["param", "exp_avg", "exp_avg_sq_row", "exp_avg_sq_col", "exp_avg_sq"]
ADAFACTOR_FLAG_NAMES = ["enable_scale_parameter", "enable_first_moment", "enable_weight_decay"]


def draw_weights_and_gradient(rng, is_sparse):
    """Returns weights, their gradient, and the gradient's indices, or None if it is dense."""
    dtype = draw_float_dtype(rng)
    rank = rng.integers(1 if is_sparse else 0, 4)
    shape = tuple(rng.integers(1, 5, rank))
    indices = draw_ids(rng, shape[0], rng.integers(4)) if is_sparse else None
    gradient = draw_floats(rng, (len(indices), *shape[1:]) if is_sparse else shape, dtype)
    return draw_floats(rng, shape, dtype), gradient, indices


def draw_weights(rng):
    weights, _, _ = draw_weights_and_gradient(rng, is_sparse=False)
    return weights


def check_gradient(weights, gradient, indices):
    assert weights.dtype.kind != "i"
    if indices is None:
        assert gradient.shape == weights.shape
    else:
        assert gradient.shape == (len(indices), *weights.shape[1:])
        assert_in_range(indices, weights.shape[0])


def draw_rule_case(rng):
    return UPDATE_RULE_CASES[rng.integers(len(UPDATE_RULE_CASES))]


def draw_update_arguments(rng):
    return draw_variable_update(rng, draw_rule_case(rng), has_penalty=draw_bool(rng))


def draw_variable_update(rng, case, has_penalty):
    rule, slot_count, row_slot_type, hyperparameters = case
    weights, gradient, indices = draw_weights_and_gradient(rng, is_sparse=draw_bool(rng))
    slot_dtype = get_accumulator_dtype(weights.dtype)
    slots = [draw_floats(rng, weights.shape, slot_dtype) for _ in range(slot_count)]
    if row_slot_type:
        row_slot_dtype = "int64" if row_slot_type == "int" else slot_dtype
        slots.append(draw_floats(rng, weights.shape[:1], row_slot_dtype))
    penalties = [np.array([0.125, 0.25])] if has_penalty else []
    last_steps = [draw_floats(rng, weights.shape[:1], "int64") for _ in penalties]
    return {
        "var": RawVariable(weights),
        "states": [RawVariable(slot) for slot in slots],
        "grad": gradient,
        "indices": [] if indices is None else [indices],
        "learning_rate": np.array(0.5),
        "hyper": np.array(hyperparameters, np.float64),
        "step": np.array(2),
        "gradient_scale": np.array(0.5),
        "clip_value": np.array(0.75),
        "weight_decay": np.array(0.25),
        "last_steps": [RawVariable(steps) for steps in last_steps],
        "penalty": penalties,
        "rule": rule,
        "lazy_weight_decay": True,
    }


def compute_update(
    var, states, grad, indices, learning_rate, hyper, step, rule, last_steps=(), **options
):
    variables = [var, *states]
    row_indices = indices[0] if indices else None
    assert_distinct([*variables, *last_steps])
    check_gradient(var.value, grad, row_indices)
    learning_rate, weight_decay, *hyperparameters = validate_hyperparameters(
        learning_rate, options.get("weight_decay", np.array(0)), *hyper
    )
    values = [get_float64_value(variable) for variable in variables]
    weights = values[0]
    if weights.size == 0:
        return {var: weights}

    gradient = to_float64(grad)
    if row_indices is not None:
        row_count = np.array(len(weights))
        row_indices, gradient = compute_duplicate_sums(row_indices, gradient, row_count)
    if row_indices is not None and reference.is_all_rows_rule(rule):
        gradient = reference.make_dense_matrix(row_indices[:, None], gradient, weights.shape)
        row_indices = None
    updated_rows = ... if row_indices is None else row_indices
    clip_value = options.get("clip_value", np.inf)
    gradient = np.clip(gradient * options.get("gradient_scale", 1), -clip_value, clip_value)

    expected = {}
    lazy_penalty_options = {}
    for last_step, penalty in zip(last_steps, options.get("penalty", ()), strict=True):
        l1, l2 = validate_hyperparameters(*penalty)
        row_steps = expected[last_step] = get_float64_value(last_step)
        missed_steps = step - np.clip(row_steps[updated_rows], 0, step)
        lazy_penalty_options["shrink"] = reference.make_lazy_shrinkage(missed_steps, l1, l2)
        gradient = gradient + reference.compute_penalty_gradient(weights[updated_rows], l1, l2)
        row_steps[updated_rows] = step + 1

    weights[updated_rows] *= 1 - learning_rate * weight_decay
    new_values = reference.apply_update(
        rule,
        values,
        gradient,
        row_indices,
        learning_rate,
        hyperparameters,
        float(step),
        **lazy_penalty_options,
    )
    return expected | dict(zip(variables, new_values, strict=True))


def draw_updates_arguments(rng):
    case, has_penalty = draw_rule_case(rng), draw_bool(rng)
    updates = [draw_variable_update(rng, case, has_penalty) for _ in range(rng.integers(1, 4))]
    arguments = {
        "vars": [update.pop("var") for update in updates],
        "grads": [update.pop("grad") for update in updates],
        "has_indices": [bool(update["indices"]) for update in updates],
    }
    for name in ("states", "indices", "last_steps"):
        arguments[name] = [value for update in updates for value in update[name]]
    return updates[0] | arguments


def compute_updates(vars, states, grads, indices, has_indices, last_steps, **shared_arguments):
    assert_distinct([*vars, *states, *last_steps])
    state_count, remaining_indices = len(states) // len(vars), iter(indices)
    expected = {}
    for i, variable in enumerate(vars):
        expected |= compute_update(
            variable,
            states[i * state_count : (i + 1) * state_count],
            grads[i],
            [next(remaining_indices)] if has_indices[i] else [],
            last_steps=last_steps[i : i + 1],
            **shared_arguments,
        )
    return expected


def draw_proximal_adagrad_arguments(rng):
    weights, gradient, indices = draw_weights_and_gradient(rng, is_sparse=True)
    return {
        "var": RawVariable(weights),
        "accum": RawVariable(weights.copy()),
        "lr": np.array(0.5),
        "l1": np.array(0.25),
        "l2": np.array(1.0),
        "grad": gradient,
        "indices": indices,
        "step": np.array(-1),
    }


def compute_proximal_adagrad(var, accum, lr, l1, l2, grad, indices, step):
    return compute_update(var, [accum], grad, [indices], lr, [l1, l2], step, "proximal_adagrad")


def draw_adafactor_arguments(rng, has_global_norm=False, is_sparse=False):
    weights, gradient, indices = draw_weights_and_gradient(rng, is_sparse)
    shape = weights.shape
    slot_shapes = [shape, shape[:-1], shape[:-2] + shape[-1:], shape]
    slot_dtype = get_accumulator_dtype(weights.dtype)
    slots = [draw_floats(rng, slot_shape, slot_dtype) for slot_shape in slot_shapes]
    arguments = {
        "epsilon": np.array([1e-6, 1e-3]),
        "clip_threshold": np.array(1.0),
        "beta1": np.array(0.5),
        "beta2t": np.array(0.75),
        "weight_decay": np.array(0.5),
        "learning_rate": np.array(0.25),
        "gradient": gradient,
    }
    arguments |= zip(ADAFACTOR_VARIABLE_NAMES, map(RawVariable, [weights, *slots]), strict=True)
    arguments |= {name: draw_bool(rng) for name in ADAFACTOR_FLAG_NAMES}
    if has_global_norm:
        arguments["global_norm"] = np.array(2.0)
    if is_sparse:
        arguments["indices"] = indices
    return arguments


def compute_adafactor(
    epsilon, clip_threshold, gradient, indices=None, global_norm=None, **arguments
):
    param = arguments["param"]
    used_names = ["param"]
    if arguments["enable_first_moment"]:
        used_names.append("exp_avg")
    used_names += ["exp_avg_sq_row", "exp_avg_sq_col"] if param.value.ndim >= 2 else ["exp_avg_sq"]
    assert_distinct([arguments[name] for name in used_names])
    check_gradient(param.value, gradient, indices)
    assert clip_threshold > 0 and max(arguments["beta1"], arguments["beta2t"]) <= 1
    if param.value.size == 0:
        return {param: get_float64_value(param)}

    gradient = to_float64(gradient)
    if indices is not None:
        gradient = reference.make_dense_matrix(indices[:, None], gradient, param.value.shape)
    rates = [arguments[name] for name in ("beta1", "beta2t", "weight_decay", "learning_rate")]
    values = [
        get_float64_value(arguments[name]) if name in used_names else None
        for name in ADAFACTOR_VARIABLE_NAMES
    ]
    new_values = reference.apply_adafactor(
        (validate_hyperparameters(*epsilon), clip_threshold, *validate_hyperparameters(*rates)),
        gradient,
        *values,
        global_norm,
        *(arguments[name] for name in ADAFACTOR_FLAG_NAMES),
    )
    new_values_by_name = dict(zip(ADAFACTOR_VARIABLE_NAMES, new_values, strict=True))
    return {arguments[name]: new_values_by_name[name] for name in used_names}


def draw_sum_of_squares_arguments(rng):
    return {"values": draw_weights(rng)}


def compute_sum_of_squares(values):
    return [np.sum(to_float64(values) ** 2)]


def draw_penalty_arguments(rng):
    magnitudes = draw_weights(rng)
    signs = rng.integers(-1, 2, magnitudes.shape).astype(magnitudes.dtype)
    return {"values": np.asarray(magnitudes * signs), "l1": np.array(0.25), "l2": np.array(0.5)}


def compute_penalty(values, l1, l2):
    assert l1.ndim == l2.ndim == 0
    weights = to_float64(values)
    if weights.size == 0:
        return [0]
    return [np.sum(l1 * np.abs(weights) + l2 * weights * weights)]


def compute_penalty_gradient(values, l1, l2):
    assert l1.ndim == l2.ndim == 0
    weights = to_float64(values)
    if weights.size == 0:
        return [EmptyResult(weights.shape)]
    return [l1 * np.sign(weights) + 2 * l2 * weights]


def draw_penalty_with_slices_arguments(rng):
    values, slices, indices = draw_weights_and_gradient(rng, is_sparse=True)
    sparse_arguments = {"values": values, "slices": slices, "indices": indices.astype(np.int64)}
    return draw_penalty_arguments(rng) | sparse_arguments


def compute_penalty_gradient_with_slices(values, l1, l2, slices, indices):
    check_gradient(values, slices, indices)
    (gradient,) = compute_penalty_gradient(values, l1, l2)
    if gradient.size:
        np.add.at(gradient, indices, to_float64(slices))
    return [gradient]


OP_SPECS = {
    "SparseOps_SumOfSquares": OpSpec(draw_sum_of_squares_arguments, compute_sum_of_squares),
    "SparseOps_ApplyUpdate": OpSpec(draw_update_arguments, compute_update),
    "SparseOps_ApplyUpdates": OpSpec(draw_updates_arguments, compute_updates),
    "SparseOps_SparseApplyProximalAdagrad": OpSpec(
        draw_proximal_adagrad_arguments, compute_proximal_adagrad
    ),
    "FusedAdaFactor": OpSpec(draw_adafactor_arguments, compute_adafactor),
    "FusedAdaFactorWithGlobalNorm": OpSpec(
        partial(draw_adafactor_arguments, has_global_norm=True), compute_adafactor
    ),
    "SparseOps_SparseFusedAdaFactor": OpSpec(
        partial(draw_adafactor_arguments, has_global_norm=True, is_sparse=True), compute_adafactor
    ),
    "SparseOps_Penalty": OpSpec(draw_penalty_arguments, compute_penalty),
    "SparseOps_PenaltyGradWithSlices": OpSpec(
        draw_penalty_with_slices_arguments, compute_penalty_gradient_with_slices
    ),
    "SparseOps_PenaltyGrad": OpSpec(draw_penalty_arguments, compute_penalty_gradient),
}
