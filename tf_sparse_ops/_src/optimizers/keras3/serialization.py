"""Saves and loads an optimizer's variables in `.keras` and `.weights.h5` files.

Each variable's key is its index, as in Keras. If the optimizer trains a table of a collection, the
file also has a list of the variables' names, by which they are then loaded.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.common.variables import Variable
from tf_sparse_ops._src.dynamic.resizable_variable import is_assignable
from tf_sparse_ops._src.layers import large_variables
from tf_sparse_ops._src.optimizers.keras3.slot_serialization import (
    OptimizerLayout,
    SlotOwner,
    StoredLayout,
)
from tf_sparse_ops._src.optimizers.serialization import make_owner_names, match_keys_by_index
from tf_sparse_ops._src.optimizers.slots import KEYS, KEYS_CHECKSUM, LAST_STEP

_NAMES_KEY = "names"


def save_variables(store: Any, layout: OptimizerLayout) -> None:
    """Writes the variables to `store`. The slots of each shard come from one snapshot."""
    snapshots: dict[int, tf.Tensor] = {}
    for synchronizer in layout.synchronizers:
        slot_ids = map(id, synchronizer.variables)
        snapshots.update(zip(slot_ids, synchronizer.take_snapshot(), strict=True))
    for index, variable in enumerate(layout.variables):
        if id(variable) in snapshots:
            large_variables.save_tensor(store, str(index), snapshots.pop(id(variable)))
        else:
            large_variables.save_variable(store, str(index), variable)
    owners = [SlotOwner.from_state(state) for state in layout.states]
    if any(owner.table_name is not None for owner in owners):
        names = list(_index_by_name(layout.variables, owners))
        store[_NAMES_KEY] = np.frombuffer(json.dumps(names).encode(), np.uint8)


def load_variables(
    store: Any, layout: OptimizerLayout, load_variable: Callable[[Variable, TensorLike], None]
) -> set[int]:
    """Returns the ids of the loaded variables, which are none if another algorithm wrote them."""
    stored_layout = StoredLayout(layout)
    keys = _match_keys(store, stored_layout)
    if not keys:
        return set()
    loaded_ids = stored_layout.load_dynamic_slots(store, keys)
    for variable in layout.variables:
        if id(variable) in keys:
            load_variable(variable, large_variables.get_stored_array(store, keys[id(variable)]))
            loaded_ids.add(id(variable))
    return loaded_ids


def _match_keys(store: Any, layout: StoredLayout) -> dict[int, str]:
    """Returns the key of each of `layout.variables` that `store` holds, by id."""
    stored_keys = set(store.keys())
    if _NAMES_KEY not in stored_keys:
        slot_maps = [owner.slots for owner in layout.owners]
        return match_keys_by_index(len(stored_keys), layout.variables, slot_maps)
    stored_names = json.loads(store[_NAMES_KEY].tobytes())
    key_by_name = {name: str(index) for index, name in enumerate(stored_names)}
    variable_by_name = _index_by_name(layout.variables, layout.owners)
    if _get_algorithm_signature(key_by_name) != _get_algorithm_signature(variable_by_name):
        return {}
    keys = {}
    for name, variable in variable_by_name.items():
        key = key_by_name.get(name)
        if key is None:
            continue
        if is_assignable(variable.shape, large_variables.get_stored_array(store, key).shape):
            keys[id(variable)] = key
    return keys


def _get_algorithm_signature(names: Iterable[str]) -> set[str]:
    """Returns the slot names, without those that depend on regularizers and dynamic tables."""
    return {name.rpartition("/")[2] for name in names} - {LAST_STEP, KEYS, KEYS_CHECKSUM}


def _index_by_name(
    variables: Sequence[Variable], owners: Sequence[SlotOwner]
) -> dict[str, Variable]:
    """Returns `variables` by name, in order. One that is not a slot is named by its index."""
    owner_names = make_owner_names([owner.table_name for owner in owners])
    name_by_id = {
        id(slot): f"{owner_name}/{slot_name}"
        for owner_name, owner in zip(owner_names, owners, strict=True)
        for slot_name, slot in owner.slots.items()
    }
    return {
        name_by_id.get(id(variable), f"optimizer/{index}"): variable
        for index, variable in enumerate(variables)
    }
