"""The keys of an optimizer's slots in `tf.train.Checkpoint` and in Keras's files.

Slots are stored by index, except where indices may change: those of a collection's tables are
stored by name, and those of a partitioned table are merged as the table is.
"""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_ops._src.common.framework_internals import keras_internals, tf_internals
from tf_sparse_ops._src.common.table_variable import get_name_in_collection
from tf_sparse_ops._src.common.variables import Variable, unwrap_variable
from tf_sparse_ops._src.optimizers.slots import AUXILIARY_SLOTS, LAST_STEP, VariableSlots

# The attributes in which Keras and `SparseOptimizerBase` list variables by index.
_INDEXED_CHILDREN = {
    "_variables",
    "_trainable_variables",
    "_states",
    "_model_variables_moving_average",
    "_accumulated_gradients",
}


def make_owner_names(table_names: Sequence[str | None]) -> list[str]:
    """Returns the stored name of each trained variable, given its name in a collection or None.

    A name ends in "k of n", and counts the variables with that table name. If n has changed, then k
    is meaningless, and no name matches.
    """
    total_counts = collections.Counter(table_names)
    seen_counts = collections.Counter[str | None]()
    names = []
    for table_name in table_names:
        seen_counts[table_name] += 1
        prefix = "variable" if table_name is None else f"table {table_name}"
        names.append(f"{prefix} {seen_counts[table_name]} of {total_counts[table_name]}")
    return names


def match_keys_by_index(
    stored_count: int, variables: Sequence[Variable], slot_maps: Iterable[Mapping[str, Variable]]
) -> dict[int, str]:
    """Returns the key of each variable, by id, in a Keras file of `stored_count` variables.

    The file may predate the regularizers, and so lack the LAST_STEP of each of `slot_maps`. If it
    has any other number of variables, the result is empty.
    """
    if stored_count != len(variables):
        last_step_ids = {id(slots[LAST_STEP]) for slots in slot_maps if LAST_STEP in slots}
        variables = [variable for variable in variables if id(variable) not in last_step_ids]
    if stored_count != len(variables):
        return {}
    return {id(variable): str(index) for index, variable in enumerate(variables)}


def group_slots_by_name(states: Sequence[VariableSlots]) -> dict[str, dict[str, Variable]] | None:
    """Returns each variable and its slots by name, or None if none belongs to a collection."""
    table_names = [get_name_in_collection(state.variable) for state in states]
    if all(name is None for name in table_names):
        return None
    return {
        name: {"variable": state.variable, **state.slots}
        for name, state in zip(make_owner_names(table_names), states, strict=True)
    }


def merge_partitioned_slots(states: Sequence[VariableSlots]) -> dict[str, Variable] | None:
    """Returns the slots by checkpoint key, those of a partitioned table as `ShardedVariable`s.

    Returns None if no variable is a partition, if a table has an untrained partition, or if a
    partition has a slot that is not split by rows.
    """
    # Both are indexed by the id of a `ShardedVariable`, or of a variable that is not a partition.
    containers = {}
    slots_by_partition: dict[int, dict[int, list[tf.Variable]]] = {}
    for state in states:
        variable, slots = unwrap_variable(state.variable), _list_checkpoint_slots(state)
        container = tf_internals.get_sharded_container(variable)
        if container is not None and any(slot.shape[:1] != variable.shape[:1] for slot in slots):
            return None
        table_id = id(variable if container is None else container)
        containers[table_id] = container
        slots_by_partition.setdefault(table_id, {})[id(variable)] = slots
    if all(container is None for container in containers.values()):
        return None

    merged = {}
    for table_index, (table_id, container) in enumerate(containers.items()):
        partition_ids = [table_id] if container is None else list(map(id, container.variables))
        if len(partition_ids) != len(slots_by_partition[table_id]):
            return None
        slot_lists = [slots_by_partition[table_id][partition_id] for partition_id in partition_ids]
        for slot_index, parts in enumerate(zip(*slot_lists, strict=True)):
            slot = parts[0] if container is None else tf_internals.ShardedVariable(list(parts))
            merged[f"state_{table_index}_{slot_index}"] = slot
    return merged


def select_checkpoint_children(
    children: dict[str, Any], merged_slots: dict[str, Variable] | None
) -> dict[str, Any]:
    """Returns the optimizer's `children` without the lists that merged or named slots replace."""
    if merged_slots:
        names = [name for name in ("_iterations", "_learning_rate") if name in children]
        return {name: children[name] for name in names} | merged_slots
    if "_states_by_name" in children:
        return {name: child for name, child in children.items() if name not in _INDEXED_CHILDREN}
    return children


def reset_missing_last_steps_on_restore(
    iterations: Variable, states: Sequence[VariableSlots]
) -> None:
    """Makes a checkpoint that restores `iterations` reset each LAST_STEP slot that it lacks.

    Such a checkpoint predates the regularizer. Without the reset, each row would receive the
    penalty of all steps in the checkpoint.
    """
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return  # A Session would not run the reset.
    counter = unwrap_variable(iterations)
    handled_restore_id = keras_internals.get_restore_id(iterations)

    def read_counter() -> tf.Tensor:
        return tf_internals.get_local_component(counter).read_value()

    def restore_counter(value: tf.Tensor) -> tf.Variable:
        nonlocal handled_restore_id
        restore_id = keras_internals.get_restore_id(iterations)
        if restore_id != handled_restore_id:  # Otherwise a SavedModel is tracing this function.
            handled_restore_id = restore_id
            for state in states:
                if not _is_in_checkpoint(state.slots[LAST_STEP], restore_id):
                    # A last step in the future counts as no missed steps.
                    state.reset_slot(LAST_STEP, tf.int64.max)
        return counter.assign(value)

    tf_internals.override_serialization(counter, read_counter, restore_counter, lambda: None)


def _is_in_checkpoint(slot: Variable, restore_id: int) -> bool:
    """TensorFlow matches all objects with a checkpoint before it restores any value."""
    merged_slot = tf_internals.get_sharded_container(unwrap_variable(slot))
    return any(
        trackable is not None and keras_internals.get_restore_id(trackable) == restore_id
        for trackable in (slot, merged_slot)
    )


def _list_checkpoint_slots(state: VariableSlots) -> list[tf.Variable]:
    names = [*state.get_update_slots(), *(name for name in AUXILIARY_SLOTS if name in state.slots)]
    return [unwrap_variable(state.slots[name]) for name in names]
