"""Reads an `EmbeddingBagCollection` from the files of releases up to 0.2.0.

Those files differ from current ones in three ways:

- The config has no `variable_suffix`, and each variable has the bare name of its table.
- The weights are ordered with the trainable tables first.
- The tables are stored under their positions in that order, not under their names.
"""

from collections.abc import Collection, Mapping
from typing import Any

# A loaded layer keeps the old variable names, since its file may map them to optimizers.
_VARIABLE_SUFFIX = ""


def upgrade_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of a collection's `config` that has the key "variable_suffix"."""
    return {"variable_suffix": _VARIABLE_SUFFIX, **config}


def is_legacy_suffix(variable_suffix: str) -> bool:
    """Returns whether a layer with `variable_suffix` originates from such a file."""
    return variable_suffix == _VARIABLE_SUFFIX


def sort_table_names(trainable_by_name: Mapping[str, bool]) -> list[str]:
    """Returns the table names in the order of the weights, given each `Table.trainable`."""
    return sorted(trainable_by_name, key=lambda name: not trainable_by_name[name])


def has_positional_keys(stored_keys: Collection[str]) -> bool:
    return "0" in stored_keys


def get_positional_keys(
    layer_name: str, trainable_by_name: Mapping[str, bool], stored_keys: Collection[str]
) -> dict[str, str]:
    """Returns the key of each table in a file that `has_positional_keys`, by table name."""
    if len(stored_keys) != len(trainable_by_name):
        raise ValueError(
            f"Layer '{layer_name}' has {len(trainable_by_name)} tables, but the file has "
            f"{len(stored_keys)} tables without names. Load the file into the model that wrote it, "
            "and save it again."
        )
    return {name: str(index) for index, name in enumerate(sort_table_names(trainable_by_name))}
