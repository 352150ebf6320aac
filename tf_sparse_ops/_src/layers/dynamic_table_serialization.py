"""Saves a dynamic table to a Keras weights file, and loads it into any number of shards."""

import itertools
import re
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._src.dynamic.resizable_variable import is_assignable
from tf_sparse_ops._src.dynamic.shard import (
    DIGEST_INDEX,
    SEED_INDEX,
    VARIABLE_NAMES,
    get_variable_prefix,
)
from tf_sparse_ops._src.dynamic.storage_ops import reshard
from tf_sparse_ops._src.dynamic.table import GrowingTable
from tf_sparse_ops._src.layers import large_variables
from tf_sparse_ops._src.layers.large_variables import WeightStore


def save_table(store: WeightStore, key_prefix: str, table: GrowingTable) -> None:
    """Writes one snapshot of `table`. Each key is `key_prefix` followed by a variable's name."""
    for variable, value in zip(table.variables, table.take_snapshot(), strict=True):
        large_variables.save_tensor(store, key_prefix + variable.name, value)


def load_table(store: WeightStore, key_prefix: str, table: GrowingTable) -> None:
    """Replaces the contents of `table` atomically. On a `ValueError`, the table is unchanged."""
    keys_by_shard = _find_shard_keys(set(store.keys()), key_prefix + table.variable_prefix)
    if not keys_by_shard:
        raise ValueError(f"The file has no dynamic table '{table.name}'.")
    variables = table.shards[0].variables
    arrays_by_shard = [
        [large_variables.get_stored_array(store, key) for key in keys] for keys in keys_by_shard
    ]
    for arrays in arrays_by_shard:
        for variable, array in zip(variables, arrays, strict=True):
            if not is_assignable(variable.shape, array.shape):
                raise ValueError(
                    f"Variable '{variable.name}' of table '{table.name}' has shape "
                    f"{variable.shape}, but shape {array.shape} in the file."
                )
    values_by_shard = [
        list(map(large_variables.read_tensor, variables, arrays)) for arrays in arrays_by_shard
    ]
    stored_shard_count = len(keys_by_shard)
    is_resharded = stored_shard_count != len(table.shards)
    if is_resharded:
        values_by_shard = _reshard_values(table.name, values_by_shard, len(table.shards))
    table.replace(list(itertools.chain(*values_by_shard)), verifies_digest=not is_resharded)
    for shard in table.shards:
        shard.loaded_shard_count = stored_shard_count


def _find_shard_keys(stored_keys: set[str], prefix: str) -> list[list[str]]:
    """Returns the store keys of each shard's variables, or [] if any of them is missing."""
    pattern = re.compile(rf"{re.escape(prefix)}shard_(\d+)_(?:{'|'.join(VARIABLE_NAMES)})")
    shard_indices = [int(match[1]) for key in stored_keys if (match := pattern.fullmatch(key))]
    shard_count = 1 + max(shard_indices, default=0)
    keys_by_shard = [
        [prefix + get_variable_prefix(shard_index, shard_count) + name for name in VARIABLE_NAMES]
        for shard_index in range(shard_count)
    ]
    return keys_by_shard if stored_keys.issuperset(itertools.chain(*keys_by_shard)) else []


def _reshard_values(
    table_name: str, values_by_shard: Sequence[Sequence[tf.Tensor]], shard_count: int
) -> list[list[tf.Tensor]]:
    """Partitions the variable values of the stored shards by key into `shard_count` shards."""
    # Each has one tensor for each stored shard. Column 0 of an entry or a candidate is its key.
    rows, entries, candidates, counters = zip(*values_by_shard, strict=True)
    row_counts = list(map(len, rows))
    key_counts = list(map(len, entries))
    if row_counts != key_counts:
        raise ValueError(
            f"Table '{table_name}' must have one row for each key; its shards have {row_counts} "
            f"rows and {key_counts} keys in the file."
        )
    merged_counters = tf.reduce_max(counters, 0).numpy()
    merged_counters[DIGEST_INDEX] = 0
    merged_counters[SEED_INDEX] = counters[0][SEED_INDEX]
    row_keys = [shard_entries[:, 0] for shard_entries in entries]
    candidate_keys = [shard_candidates[:, 0] for shard_candidates in candidates]
    values_by_variable = [
        reshard(rows, row_keys, shard_count),
        reshard(entries, row_keys, shard_count),
        reshard(candidates, candidate_keys, shard_count),
        [tf.constant(merged_counters)] * shard_count,
    ]
    return [list(shard_values) for shard_values in zip(*values_by_variable, strict=True)]
