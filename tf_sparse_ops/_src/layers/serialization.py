"""Saves and loads the weights of a layer whose tables are stored by name."""

from collections.abc import Sequence
from typing import NamedTuple

import keras

from tf_sparse_ops._src.dynamic.table import GrowingTable
from tf_sparse_ops._src.layers import dynamic_table_serialization, large_variables
from tf_sparse_ops._src.layers.large_variables import WeightStore


class StoredTable(NamedTuple):
    """A table, and its location in a weights file."""

    name: str
    key: str  # For a dynamic table, the prefix of the keys of its variables.
    table: keras.Variable | GrowingTable


def save_layer_weights(
    layer: keras.Layer, store: WeightStore, tables: Sequence[StoredTable]
) -> None:
    """Writes `tables`, and any weights that a subclass has added to `layer`."""
    for _, key, table in tables:
        if isinstance(table, GrowingTable):
            dynamic_table_serialization.save_table(store, key, table)
        else:
            large_variables.save_variable(store, key, table)
    for key, variable in _get_subclass_weights(layer, tables).items():
        large_variables.save_variable(store, key, variable)


def load_layer_weights(
    layer: keras.Layer, store: WeightStore, tables: Sequence[StoredTable]
) -> None:
    """Loads every table that matches the file, and then raises a `ValueError` for the others.

    The order lets `load_weights(skip_mismatch=True)` load the matching tables of a layer.
    """
    stored_keys = set(store.keys())
    errors = []
    for name, key, table in tables:
        if isinstance(table, GrowingTable):
            try:
                dynamic_table_serialization.load_table(store, key, table)
            except ValueError as error:
                errors.append(str(error))
        elif key not in stored_keys:
            errors.append(f"The file has no fixed-size table '{name}'.")
        elif (array := large_variables.get_stored_array(store, key)).shape != table.shape:
            errors.append(
                f"Table '{name}' has shape {table.shape}, but shape {array.shape} in the file."
            )
        else:
            large_variables.load_variable(table, array)
    for key, variable in _get_subclass_weights(layer, tables).items():
        if key in stored_keys:  # Optional, since releases up to 0.2.0 did not store them.
            large_variables.load_variable(variable, large_variables.get_stored_array(store, key))
    if errors:
        raise ValueError(f"Layer '{layer.name}': {' '.join(errors)}")


def _get_subclass_weights(
    layer: keras.Layer, tables: Sequence[StoredTable]
) -> dict[str, keras.Variable]:
    """Returns the weights of `layer` that belong to no table and no sublayer, by store key."""
    excluded_ids: set[int] = set()
    for _, _, table in tables:
        excluded_ids.update(
            map(id, table.variables if isinstance(table, GrowingTable) else [table])
        )
    for sublayer in layer._flatten_layers(include_self=False):
        excluded_ids.update(map(id, sublayer.weights))
    weights = [weight for weight in layer.weights if id(weight) not in excluded_ids]
    return {f"weight:{index}": weight for index, weight in enumerate(weights)}
