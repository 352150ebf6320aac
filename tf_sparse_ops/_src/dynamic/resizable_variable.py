"""A Keras variable whose row count can change."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.common.framework_internals import call_stack, keras_internals, tf_internals
from tf_sparse_ops._src.common.table_variable import TableVariable
from tf_sparse_ops._src.common.variables import (
    get_row_count,
    list_replica_variables,
    unwrap_variable,
)
from tf_sparse_ops._src.dynamic.shard import (
    ALL_CHANGED_STEP_INDEX,
    STEP_INDEX,
    DynamicTableShard,
    register_rows,
)
from tf_sparse_ops._src.dynamic.variable_groups import GroupMember, VariableGroup


class _ResizableShape(tf.TensorShape):
    """A shape whose `!=` ignores the row count. `==` and the hash are those of a `TensorShape`.

    Keras's `set_weights` rejects a value with `variable.shape != value.shape`, and has no hook for
    a variable that accepts any row count.
    """

    def __ne__(self, other: object) -> bool:
        return not is_assignable(self, tf.TensorShape(other))


class _UnsupportedAttributeError(TypeError, AttributeError):
    """Rejects an optimizer with a `TypeError`, while `hasattr` still returns False."""


class ResizableVariable(TableVariable):
    """A variable of shape `[None, *row_shape]`, which a distribution strategy never partitions.

    Args:
        name: The name of the variable.
        row_shape: The dimensions after the first.
        dtype: The element type.
        get_colocation_target: Returns the variable to colocate with. It is only called under a
            distribution strategy.
        initial_values: The initial value of a vector. By default the variable has no rows.
        trainable: Whether gradient tapes watch the variable.
    """

    def __init__(
        self,
        name: str,
        row_shape: Sequence[int],
        dtype: str,
        get_colocation_target: Callable[[], tf.Variable],
        initial_values: Sequence[int] = (),
        trainable: bool = False,
    ) -> None:
        self._get_colocation_target = get_colocation_target
        self._row_shape = tuple(row_shape)
        self._is_differentiable = trainable  # Unlike `trainable`, freezing does not change it.
        self._shard: DynamicTableShard | None = None
        self.group_member: GroupMember | None = None
        self.is_created = False  # Keras may defer the creation of the `tf.Variable`.
        super().__init__(
            lambda shape, dtype: tf.constant(initial_values, dtype, shape),
            (len(initial_values), *row_shape),
            dtype,
            trainable,
            autocast=False,
            name=name,
        )

    def _initialize(self, value: TensorLike) -> None:
        with tf.init_scope(), contextlib.ExitStack() as scopes:
            if tf.distribute.has_strategy():
                extended = tf.distribute.get_strategy().extended
                scopes.enter_context(extended.colocate_vars_with(self._get_colocation_target()))
            tf_variable = tf.Variable(
                value,
                trainable=self._is_differentiable,
                name=self.name,
                dtype=self.dtype,
                shape=[None, *self._row_shape],
                constraint=reject_unsupported_optimizer if self._is_differentiable else None,
            )
            tf_internals.hide_shape_from_workers(tf_variable)
        super()._initialize(tf_variable)
        self.is_created = True
        if self._shard is not None:
            register_rows(self, self._shard)
        if self.group_member is not None:
            self.group_member.install()

    def join_group(
        self, group: VariableGroup, check_restore: Callable[[], None], is_exported: bool = True
    ) -> None:
        """Makes this variable a member of `group`. `GroupMember` describes the arguments."""
        self.group_member = GroupMember(self, group, check_restore, is_exported)
        if self.is_created:
            self.group_member.install()

    def attach_shard(self, shard: DynamicTableShard) -> None:
        """Declares this variable the rows of `shard`, so that an optimizer can find the shard."""
        self._shard = shard
        if self.is_created:
            register_rows(self, shard)

    @property
    def shape(self) -> tf.TensorShape:
        """The current shape, as a `_ResizableShape`. In a graph, the row count is None."""
        if not self.is_created:
            row_count = 0
        elif tf.executing_eagerly():
            row_count = int(get_row_count(unwrap_variable(self)))
        else:
            row_count = None
        return _ResizableShape([row_count, *self._row_shape])

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        tensor = super().__tf_tensor__(dtype, name)
        # The TensorBoard callback fails to log an empty weight as an image, but skips a scalar.
        if tensor.shape.num_elements() == 0 and call_stack.find_call(call_stack.LOG_IMAGE):
            return tf.zeros([], tensor.dtype)
        return tensor

    def numpy(self) -> np.ndarray:
        """Returns the value. In `get_weights`, all variables of a group use one snapshot."""
        has_stored_value = self.is_created and not keras_internals.get_stateless_scope()
        if self.group_member is not None and has_stored_value:
            return self.group_member.read_value().numpy()
        return self.value.numpy()

    def assign(self, value: TensorLike) -> tf.Tensor:
        """Assigns any number of rows. In `set_weights`, a group is assigned atomically."""
        value = tf.convert_to_tensor(keras.ops.convert_to_tensor(value, self.dtype))
        if scope := keras_internals.get_stateless_scope():
            scope.add_update((self, value))
            return value
        is_staged = self.group_member is not None and self.group_member.stage_value(value)
        if not is_staged:
            unwrap_variable(self).assign(value)
            if self._shard is not None and self is self._shard.rows:
                _mark_all_rows_changed(self._shard)
        return value

    @property
    def overwrite_with_gradient(self) -> bool:
        """Always False.

        Each Keras 3 optimizer reads this property before it updates the variable.

        Raises:
            TypeError: If the running optimizer is neither registered in `shard.optimizers` nor a
                wrapper, such as `LossScaleOptimizer` or `MultiOptimizer`.
        """
        optimizer = keras_internals.get_running_optimizer()
        if optimizer is None or self._shard is None or optimizer in self._shard.optimizers:
            return False
        # A wrapper delegates to an inner optimizer, which is checked when it runs.
        is_wrapper = hasattr(optimizer, "inner_optimizer") or hasattr(optimizer, "optimizers")
        if is_wrapper and self._shard.optimizers:
            return False
        raise TypeError(self._format_optimizer_error(type(optimizer).__name__))

    def __getattr__(self, name: str) -> Any:
        # A TensorFlow 1 optimizer only probes `device` with `hasattr`, and would then update rows.
        if name == "device" and call_stack.find_call(call_stack.APPLY_V1_GRADIENTS):
            raise TypeError(self._format_optimizer_error("A tf.compat.v1 optimizer"))
        if name in ("device", "_unique_id"):  # The first attributes that a Keras 2 optimizer reads.
            caller = f"Code that reads `{name}`, such as a Keras 2 optimizer,"
            raise _UnsupportedAttributeError(self._format_optimizer_error(caller))
        return super().__getattribute__(name)

    def _format_optimizer_error(self, optimizer_name: str) -> str:
        return (
            f"{optimizer_name} cannot train the dynamic table {self.path}, because it does not "
            "realign its slots when keys are added or removed. Use one of tso.optimizers."
        )


def _mark_all_rows_changed(shard: DynamicTableShard) -> None:
    """Makes `GrowingTable.items(since)` return all rows of `shard`, for `since <= step`."""
    for counters in list_replica_variables(shard.counters):
        counters[ALL_CHANGED_STEP_INDEX].assign(counters[STEP_INDEX] + 1)


def is_assignable(variable_shape: tf.TensorShape, value_shape: Sequence[int]) -> bool:
    """Returns whether a variable accepts a value. A `ResizableVariable` accepts any row count."""
    if isinstance(variable_shape, _ResizableShape):
        return len(value_shape) == variable_shape.rank and variable_shape[1:] == value_shape[1:]
    return variable_shape == value_shape


def reject_unsupported_optimizer(variable: tf.Variable) -> NoReturn:
    """The constraint of the inner `tf.Variable`, for an optimizer that is given that directly.

    The optimizers of this package skip it. Any other calls it, or raises an error itself.
    """
    raise TypeError(
        f"This optimizer cannot train the dynamic table '{variable.name}', because its slots would "
        "not follow the keys. Use one of tso.optimizers."
    )
