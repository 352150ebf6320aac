"""Element-wise, in-place updates. Their ops have no outputs, so nothing is registered for them."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Hashable, Sequence
from typing import NamedTuple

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
from tf_sparse_ops._src.common.sparse_gradients import Gradient, get_values
from tf_sparse_ops._src.common.variables import Variable, check_matches_variable, require_variable
from tf_sparse_ops._src.ops import update_fallback
from tf_sparse_ops._src.ops.update_options import ROUND_TO_NEAREST, UpdateOptions

# The `clip_value` input that disables clipping. Infinity would fail `enable_check_numerics`.
_NO_CLIPPING = sys.float_info.max
# A dense gradient with more elements gets a separate op, which frees it once it is computed.
_MAX_BATCHED_DENSE_SIZE = 2**18


@disable_autograph
def sparse_apply_proximal_adagrad(
    var: Variable,
    accum: Variable,
    lr: TensorLike,
    l1: TensorLike,
    l2: TensorLike,
    grad: TensorLike,
    indices: TensorLike,
    step: TensorLike | None = None,
    name: str | None = None,
) -> tf.Operation | None:
    """Applies proximal Adagrad to the rows `indices` of `var`.

    With g the sum of a row's slices:

        accum += g * g;  eta = lr / sqrt(accum);  p = var - eta * g
        var = sign(p) * max(abs(p) - eta * l1, 0) / (1 + eta * l2)

    Where `accum` is still 0, `var` is unchanged. TensorFlow's op of this name applies duplicate
    indices sequentially, so its result is the same only for distinct indices.

    >>> var, accum = tf.Variable([1.0]), tf.Variable([16.0])
    >>> tso.sparse_apply_proximal_adagrad(var, accum, 0.5, 1.0, 2.0, [1.0, 2.0], [0, 0])
    >>> round(float(var[0]), 6), float(accum[0])
    (0.5, 25.0)

    Args:
        var: A floating-point variable of rank 1 or more.
        accum: A variable with the shape of `var`. It has the dtype of `var`, or float32 if that is
            half precision.
        lr: The learning rate, a non-negative scalar.
        l1: The L1 regularization strength, a non-negative scalar.
        l2: The L2 regularization strength, a non-negative scalar.
        grad: One slice of `var` for each index, with a dtype that is valid for `accum`.
        indices: An int32 or int64 vector of row indices.
        step: A non-negative integer that differs for each update. It seeds the stochastic rounding
            of half precision. If it is `None`, results are rounded to nearest.
        name: A name for the op.

    Returns:
        The update op in a `tf.compat.v1` graph, and otherwise `None`.

    Raises:
        TypeError: If `var` or `accum` is not a variable, or tracing finds a wrong dtype.
        ValueError: If tracing finds a wrong shape.
        tf.errors.InvalidArgumentError: If `lr`, `l1`, `l2` or an index is out of range, or a shape
            or a dtype is wrong at run time. No variable is changed.
    """
    var, accum = require_variable(var, "var"), require_variable(accum, "accum")
    grad = tf.convert_to_tensor(grad, dtype_hint=get_accumulation_dtype(var.dtype))
    indices = tf.convert_to_tensor(indices, dtype_hint=tf.int64)
    learning_rate, l1, l2 = convert_number(lr), convert_number(l1), convert_number(l2)
    step_count = convert_number(ROUND_TO_NEAREST if step is None else step, tf.int64)
    if can_use_kernels(var):
        update = kernels.sparse_ops_sparse_apply_proximal_adagrad(
            var.handle, accum.handle, learning_rate, l1, l2, grad, indices, step_count, name=name
        )
        return get_op_for_session(update)
    check_matches_variable(accum, "accum", var, var.shape)
    check_matches_variable(grad, "grad", var, [None, *var.shape[1:]])
    return update_fallback.apply_update(
        "proximal_adagrad",
        [var, accum],
        tf.IndexedSlices(grad, indices),
        [l1, l2],
        UpdateOptions(learning_rate, step_count),
    )


class Update(NamedTuple):
    """The application of an element-wise update rule to a variable and its slots.

    Attributes:
        rule: The name of the rule, a key of `update_fallback_rules.RULES`.
        variables: The variable, then the slots of the rule, then `last_steps` if `options.penalty`
            is set.
        gradient: A dense or sparse gradient. The kernel also accepts a deferred gradient.
        hyperparameters: The hyperparameters of the rule, in the order that `RULES` lists.
        options: The options that all rules share.
    """

    rule: str
    variables: Sequence[tf.Variable]
    gradient: Gradient
    hyperparameters: Sequence[TensorLike]
    options: UpdateOptions


def apply_update(
    rule: str,
    variables: Sequence[tf.Variable],
    gradient: Gradient,
    hyperparameters: Sequence[TensorLike],
    options: UpdateOptions,
) -> None:
    """Applies one update. `Update` documents the arguments."""
    if can_use_kernels(variables[0]):
        _run_update_op([Update(rule, variables, gradient, hyperparameters, options)])
    else:
        update_fallback.apply_update(rule, variables, gradient, hyperparameters, options)


class UpdateBatch:
    """Collects updates, and applies those that share a device, a rule and its options in one op.

    Tables and dense variables have separate ops, so that neither waits for the other's gradients.
    """

    def __init__(self) -> None:
        self._groups: dict[Hashable, list[Update]] = {}
        self._variable_ids: set[int] = set()

    def add_update(self, update: Update) -> None:
        """Applies `update` by the end of the next `flush`, after earlier ones of its variable."""
        variable = update.variables[0]
        if not can_use_kernels(variable):
            update_fallback.apply_update(*update)
            return
        if id(variable) in self._variable_ids:
            self.flush()
        gradient = update.gradient
        is_dense = not isinstance(gradient, tf.IndexedSlices) and gradient.dtype != tf.variant
        size = variable.shape.num_elements()  # None for a dynamic table.
        if is_dense and (size or 0) > _MAX_BATCHED_DENSE_SIZE:
            _run_update_op([update])
            return
        scalar_keys = map(_get_scalar_key, [*update.hyperparameters, *update.options])
        key = (variable.device, is_dense, size is None, update.rule, *scalar_keys)
        self._groups.setdefault(key, []).append(update)
        self._variable_ids.add(id(variable))

    def flush(self) -> None:
        """Applies the collected updates."""
        for updates in self._groups.values():
            with tf.device(updates[0].variables[0].device):
                _run_update_op(updates)
        self._groups.clear()
        self._variable_ids.clear()


def _get_scalar_key(value: object) -> Hashable:
    """Returns a key that compares Python numbers by value, and tensors by identity."""
    return value if isinstance(value, int | float | tuple) else ("id", id(value))


def _run_update_op(updates: Sequence[Update]) -> None:
    """Runs ApplyUpdates, with the rule, hyperparameters and options of the first of `updates`."""
    rule, (first_variable, *_), _, hyperparameters, options = updates[0]
    variable_handles, slot_handles, last_steps_handles = [], [], []
    for update in updates:
        variable_handle, *handles = (variable.handle for variable in update.variables)
        variable_handles.append(variable_handle)
        if options.penalty:
            last_steps_handles.append(handles.pop())
        slot_handles += handles
    gradients = [update.gradient for update in updates]
    has_indices = [isinstance(gradient, tf.IndexedSlices) for gradient in gradients]
    kernels.sparse_ops_apply_updates(
        variable_handles,
        slot_handles,
        list(map(get_values, gradients)),
        [gradient.indices for gradient in itertools.compress(gradients, has_indices)],
        options.learning_rate,
        convert_numbers(hyperparameters),
        options.step_count,
        options.gradient_scale,
        options.clip_value if options.has_clip_value else _NO_CLIPPING,
        options.weight_decay,
        last_steps_handles,
        [convert_number(list(options.penalty))] if options.penalty else [],
        rule=rule,
        has_indices=has_indices,
        lazy_weight_decay=options.lazy_weight_decay,
        states_may_lag=not first_variable.shape.is_fully_defined(),
    )
