"""Saves and restores a group of variables atomically.

Checkpoints, SavedModels, `get_weights` and `set_weights` process variables one at a time. The
members of a group therefore read from one shared snapshot, and buffer their new values until all of
them can be assigned together.
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.common.framework_internals import call_stack, keras_internals, tf_internals
from tf_sparse_ops._src.common.variables import unwrap_variable
from tf_sparse_ops._src.dynamic.storage_ops import get_local_replica

# The framework functions that read, or write, all variables of a model.
_MODEL_READ_FUNCTIONS = (
    call_stack.GET_WEIGHTS,
    call_stack.GET_STATE_TREE,
    call_stack.WRITE_CHECKPOINT,
    call_stack.WRITE_EXPORT,
)
_MODEL_WRITE_FUNCTIONS = (call_stack.SET_WEIGHTS, call_stack.SET_STATE_TREE)
# A state tree without both of these keys contains only a part of a group.
_REQUIRED_STATE_TREE_KEYS = {"trainable_variables", "non_trainable_variables"}


class VariableGroup(Protocol):
    """Variables that must stay consistent with each other."""

    @property
    def variables(self) -> list[keras.Variable]:
        """The members of the group."""

    def take_snapshot(self) -> list[tf.Tensor]:
        """Reads the values of `variables` atomically."""

    def replace(self, values: Sequence[tf.Tensor]) -> None:
        """Assigns `values` to `variables` atomically."""


@dataclasses.dataclass
class _RestoreState:
    """The progress of one `Checkpoint.restore` call on one group."""

    restore_id: int
    # The buffered values by variable id, or None if each value is assigned immediately.
    pending_values: dict[int, tf.Tensor] | None


_restore_states = weakref.WeakKeyDictionary[VariableGroup, _RestoreState]()


class GroupMember:
    """Routes the reads and writes of one variable through its group.

    Args:
        variable: One of `group.variables`.
        group: The group that reads and assigns its variables atomically.
        check_restore: Called before a checkpoint assigns the first variable of `group`. It may
            raise an exception to reject the checkpoint.
        is_exported: If False, a Keras export stores `variable` with zero rows.
    """

    def __init__(
        self,
        variable: keras.Variable,
        group: VariableGroup,
        check_restore: Callable[[], None] | None = None,
        is_exported: bool = True,
    ) -> None:
        self._variable = variable
        self._group = group
        self._check_restore = check_restore
        self._is_exported = is_exported

    def install(self) -> None:
        """Overrides the serialization of the `tf.Variable` to which Keras delegates."""
        tf_internals.override_serialization(
            unwrap_variable(self._variable),
            self._read_serialized_value,
            self._restore_value,
            self._get_exported_shape,
        )

    def read_value(self) -> tf.Tensor:
        """Returns the value. Within one call that reads a whole model, members share a snapshot."""
        call = call_stack.find_call(*_MODEL_READ_FUNCTIONS)
        index = self._find_index()
        if call is None or index is None:
            return get_local_replica(self._variable).read_value()
        snapshots = call_stack.get_call_state(call)
        if self._group not in snapshots:
            snapshots[self._group] = self._group.take_snapshot()
        return snapshots[self._group][index]

    def stage_value(self, value: tf.Tensor) -> bool:
        """Buffers `value` for an atomic assignment, if the running call assigns a whole model.

        Returns:
            False if `value` was not buffered, so that the caller must assign it.
        """
        call = call_stack.find_call(*_MODEL_WRITE_FUNCTIONS)
        if call is None or self._find_index() is None:
            return False
        state_tree = call.f_locals.get("state_tree")
        if state_tree is not None and not _REQUIRED_STATE_TREE_KEYS.issubset(state_tree):
            return False
        pending_values = call_stack.get_call_state(call).setdefault(self._group, {})
        self._add_pending_value(pending_values, value)
        return True

    def _find_index(self) -> int | None:
        """Returns the index in `group.variables`, or None if quantization replaced the variable."""
        for index, member in enumerate(self._group.variables):
            if member is self._variable:
                return index
        return None

    def _add_pending_value(self, pending_values: dict[int, tf.Tensor], value: tf.Tensor) -> bool:
        """Buffers `value`. If each member then has a value, assigns the group and returns True."""
        pending_values[id(self._variable)] = value
        members = self._group.variables
        if len(pending_values) < len(members):
            return False
        self._group.replace([pending_values[id(member)] for member in members])
        return True

    def _read_serialized_value(self) -> tf.Tensor:
        value = self.read_value()
        if not self._is_exported and call_stack.find_call(call_stack.WRITE_EXPORT):
            return value[:0]
        return value

    def _get_exported_shape(self) -> tf.TensorShape | None:
        """Returns the static shape that `TFSMLayer` needs, or None outside a Keras export.

        The row count can be static because an exported table does not grow.
        """
        if call_stack.find_call(call_stack.WRITE_EXPORT) is None:
            return None
        with tf.init_scope():
            return self._read_serialized_value().shape

    def _restore_value(self, value: tf.Tensor) -> None:
        restore_id = keras_internals.get_restore_id(self._variable)
        state = _restore_states.get(self._group)
        if state is None or state.restore_id != restore_id:
            state = _restore_states[self._group] = self._begin_restore(restore_id)
        if state.pending_values is None or self._find_index() is None:
            unwrap_variable(self._variable).assign(value)
        elif self._add_pending_value(state.pending_values, value):
            state.pending_values = None

    def _begin_restore(self, restore_id: int) -> _RestoreState:
        # At this point TensorFlow has matched each existing variable that is in the checkpoint.
        if self._check_restore is not None:
            self._check_restore()
        restores_all_members = all(
            keras_internals.get_restore_id(member) == restore_id for member in self._group.variables
        )
        is_atomic = restores_all_members and tf.executing_eagerly()
        return _RestoreState(restore_id, pending_values={} if is_atomic else None)


class EmptyVariable(keras.Variable):
    """A variable without elements that `MaxShardSizePolicy` does not omit from a checkpoint."""

    def _initialize(self, value: TensorLike) -> None:
        super()._initialize(value)
        variable = unwrap_variable(self)
        tf_internals.override_serialization(
            variable, variable.read_value, variable.assign, lambda: None
        )
