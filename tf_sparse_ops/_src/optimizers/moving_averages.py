"""Exponential moving averages of variables, for `use_ema`."""

import functools
from collections.abc import Iterable

import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike, cast
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.common.variables import get_row_count, unwrap_variable
from tf_sparse_ops._src.dynamic.shard import DynamicTableShard
from tf_sparse_ops._src.ops.update import apply_update
from tf_sparse_ops._src.ops.update_options import UpdateOptions
from tf_sparse_ops._src.optimizers.slots import AVERAGE, VariableSlots, update_replicas


def update_averages(states: Iterable[VariableSlots], rate: TensorLike) -> None:
    """Computes `average -= rate * (average - variable)` for each variable that has an average."""
    for state in states:
        if AVERAGE not in state.slots:
            continue
        average = unwrap_variable(state.slots[AVERAGE])
        value = cast(unwrap_variable(state.variable).read_value(), average.dtype)
        if DynamicTableShard.from_variable(state.variable):
            value = _make_leading_slices(value[: get_row_count(average)])
        update_replicas([average], functools.partial(_update_average, value=value, rate=rate))


def overwrite_variables(states: Iterable[VariableSlots]) -> None:
    """Assigns each average to its variable."""
    for state in states:
        if AVERAGE not in state.slots:
            continue
        variable = unwrap_variable(state.variable)
        value = cast(unwrap_variable(state.slots[AVERAGE]).read_value(), variable.dtype)
        if DynamicTableShard.from_variable(variable):
            value = _make_leading_slices(value)
        update_replicas([variable], functools.partial(_assign_value, value=value))


def _update_average(average: tf.Variable, value: Gradient, rate: TensorLike) -> None:
    # This is SGD with the gradient `-value` and a weight decay of 1.
    options = UpdateOptions(rate, gradient_scale=-1.0, weight_decay=1.0)
    apply_update("sgd", [average], value, [], options)


def _assign_value(variable: tf.Variable, value: Gradient) -> None:
    if isinstance(value, tf.IndexedSlices):
        variable.scatter_update(value)
    else:
        variable.assign(value)


def _make_leading_slices(rows: tf.Tensor) -> tf.IndexedSlices:
    """Addresses the first rows of a dynamic table, which another worker may grow at any time."""
    return tf.IndexedSlices(rows, tf.range(tf.shape(rows, tf.int64)[0]))
