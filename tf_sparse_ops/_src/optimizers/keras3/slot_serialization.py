"""Loads the slots of dynamic tables from a Keras file that has any number of shards."""

import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common.table_variable import get_name_in_collection
from tf_sparse_ops._src.common.variables import Variable
from tf_sparse_ops._src.dynamic.shard import DynamicTableShard, get_shard_name
from tf_sparse_ops._src.dynamic.storage_ops import reshard
from tf_sparse_ops._src.layers import large_variables
from tf_sparse_ops._src.optimizers.algorithms import Algorithm
from tf_sparse_ops._src.optimizers.slot_sync import SlotSynchronizer
from tf_sparse_ops._src.optimizers.slots import (
    KEYS,
    KEYS_CHECKSUM,
    LAST_STEP,
    SlotSpec,
    VariableSlots,
)


class OptimizerLayout(NamedTuple):
    """An optimizer's variables in the order of a file, and what determines that order."""

    variables: Sequence[Variable]
    states: Sequence[VariableSlots]
    synchronizers: Sequence[SlotSynchronizer]
    algorithm: Algorithm


@dataclasses.dataclass(eq=False)
class StoredSlot:
    """Describes a slot of a shard in the file, for which the model may have no variable."""

    shape: Sequence[int | None]


class SlotOwner(NamedTuple):
    """Describes a trained variable by what the names of its slots in a file depend on."""

    table_name: str | None  # None outside a collection.
    slots: Mapping[str, Variable | StoredSlot]

    @classmethod
    def from_state(cls, state: VariableSlots) -> "SlotOwner":
        return cls(get_name_in_collection(state.variable), state.slots)


@dataclasses.dataclass(eq=False)
class _TableSlots:
    """The slots of one dynamic table. Those of each shard are in the order of their creation."""

    synchronizers: list[SlotSynchronizer]  # For each shard in the model.
    stored_shards: list[list[StoredSlot]]  # For each shard in the file.


class StoredLayout:
    """The layout that the optimizer would have if its dynamic tables had the shards of the file.

    The file's shard counts are known because Keras loads the layers first.

    Attributes:
        variables: In the order of the file, with a `StoredSlot` for each slot of a dynamic table.
        owners: One for each trained variable, or shard in the file.
    """

    def __init__(self, layout: OptimizerLayout) -> None:
        self._tables = _group_by_table(layout.synchronizers)
        self.variables = _list_stored_variables(layout, self._tables)
        self.owners = _list_stored_owners(layout.states, self._tables)

    def load_dynamic_slots(self, store: Any, keys: Mapping[int, str]) -> set[int]:
        """Replaces the slots of all dynamic tables, and returns the ids of those that `store` has.

        `keys` has the key in `store` of each of `variables`, by id.
        """
        loaded_ids = set()
        for table in self._tables:
            slot_values = []  # For each slot, its value in each shard.
            for index, slot in enumerate(table.synchronizers[0].variables):
                store_keys = [keys.get(id(shard[index])) for shard in table.stored_shards]
                if None not in store_keys:
                    loaded_ids |= {id(shard.variables[index]) for shard in table.synchronizers}
                slot_values.append([_read_slot(store, key, slot) for key in store_keys])
            shard_count = len(table.synchronizers)
            if len(table.stored_shards) != shard_count:
                slot_names = [spec.name for spec, _ in table.synchronizers[0].slots]
                row_keys = slot_values[slot_names.index(KEYS)]
                slot_values = [_reshard_slot(value, row_keys, shard_count) for value in slot_values]
            for shard_index, synchronizer in enumerate(table.synchronizers):
                synchronizer.replace([values[shard_index] for values in slot_values])
        return loaded_ids


def _group_by_table(synchronizers: Sequence[SlotSynchronizer]) -> list[_TableSlots]:
    by_first_shard: dict[DynamicTableShard, list[SlotSynchronizer]] = {}
    for synchronizer in synchronizers:
        by_first_shard.setdefault(synchronizer.shard.shards[0], []).append(synchronizer)
    tables = []
    for first_shard, group in by_first_shard.items():
        stored_count = len(group)
        trains_all_shards = len(group) == len(first_shard.shards)
        if trains_all_shards and first_shard.loaded_shard_count:
            stored_count = first_shard.loaded_shard_count
        stored_shards = [
            [StoredSlot(slot.shape) for slot in group[0].variables] for _ in range(stored_count)
        ]
        tables.append(_TableSlots(group, stored_shards))
    return tables


def _list_stored_variables(
    layout: OptimizerLayout, tables: Sequence[_TableSlots]
) -> list[Variable | StoredSlot]:
    """An optimizer creates its slots in groups, each of which is repeated for all shards."""
    group_by_id: dict[int, tuple[_TableSlots, Hashable]] = {}
    index_in_first_shard: dict[int, int] = {}
    for table in tables:
        for synchronizer in table.synchronizers:
            slot_groups = layout.algorithm.list_slot_groups(synchronizer.shard.rows)
            for spec, slot in synchronizer.slots:
                group_by_id[id(slot)] = table, _get_group_key(spec.name, slot_groups)
        index_in_first_shard |= _index_slots_by_id(table.synchronizers[0])

    stored_variables: list[Variable | StoredSlot] = []
    runs = itertools.groupby(layout.variables, lambda variable: group_by_id.get(id(variable)))
    for group, variables in runs:
        if group is None:
            stored_variables += variables
            continue
        table, _ = group
        slot_ids = [id(slot) for slot in variables if id(slot) in index_in_first_shard]
        for shard in table.stored_shards:
            stored_variables += [shard[index_in_first_shard[slot_id]] for slot_id in slot_ids]
    return stored_variables


def _get_group_key(slot_name: str, slot_groups: Sequence[Sequence[SlotSpec]]) -> Hashable:
    """Returns the same value for the slots that are created together for each variable."""
    if slot_name in (LAST_STEP, KEYS, KEYS_CHECKSUM):
        return KEYS
    for index, specs in enumerate(slot_groups):
        if any(spec.name == slot_name for spec in specs):
            return index
    return slot_name  # A slot that Keras or a subclass creates is a group by itself.


def _list_stored_owners(
    states: Sequence[VariableSlots], tables: Sequence[_TableSlots]
) -> list[SlotOwner]:
    table_by_shard = {
        synchronizer.shard: table for table in tables for synchronizer in table.synchronizers
    }
    owners = []
    for state in states:
        shard = DynamicTableShard.from_variable(state.variable)
        if shard is None:
            owners.append(SlotOwner.from_state(state))
        elif shard is table_by_shard[shard].synchronizers[0].shard:
            owners += _describe_stored_shards(state, table_by_shard[shard])
    return owners


def _describe_stored_shards(first_state: VariableSlots, table: _TableSlots) -> list[SlotOwner]:
    """Returns an owner for each shard in the file, given the state of the model's first shard."""
    index_by_id = _index_slots_by_id(table.synchronizers[0])
    stored_count = len(table.stored_shards)
    owners = []
    for shard_index, stored_slots in enumerate(table.stored_shards):
        if stored_count == len(table.synchronizers):
            table_name = get_name_in_collection(table.synchronizers[shard_index].shard.rows)
        elif get_name_in_collection(first_state.variable) is None:
            table_name = None
        else:
            name = table.synchronizers[0].shard.name
            table_name = get_shard_name(name, shard_index, stored_count)
        slots = {
            slot_name: stored_slots[index_by_id[id(slot)]]
            for slot_name, slot in first_state.slots.items()
        }
        owners.append(SlotOwner(table_name, slots))
    return owners


def _index_slots_by_id(synchronizer: SlotSynchronizer) -> dict[int, int]:
    return {id(slot): index for index, slot in enumerate(synchronizer.variables)}


def _read_slot(store: Any, key: str | None, slot: Variable) -> tf.Tensor:
    """Returns no rows if `key` is None, so that the next step initializes the slot."""
    if key is None:
        return tf.zeros([0, *slot.shape[1:]] if slot.ndim else [], slot.dtype)
    return large_variables.read_tensor(slot, large_variables.get_stored_array(store, key))


def _reshard_slot(
    values: Sequence[tf.Tensor], row_keys: Sequence[tf.Tensor], shard_count: int
) -> list[tf.Tensor]:
    if values[0].ndim == 0:  # KEYS_CHECKSUM. A mismatch makes the next step align the slots by key.
        return [tf.zeros_like(values[0])] * shard_count
    if list(map(len, values)) != list(map(len, row_keys)):  # The slot was reset.
        return [values[0][:0]] * shard_count
    return reshard(values, row_keys, shard_count)
