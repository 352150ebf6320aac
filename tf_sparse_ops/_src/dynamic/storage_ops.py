"""Wrappers of the ops that read and write the variables of a dynamic table, or its slots.

cc/ops/dynamic_table_ops.cc specifies the ops. A write updates all replicas of a mirrored variable.
"""

import collections
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.common.variables import Variable, list_replica_variables, unwrap_variable
from tf_sparse_ops._src.dynamic.shard import (
    VARIABLES_PER_SHARD,
    DynamicTableShard,
    ShardValues,
    get_shard_indices,
    split_keys,
)


def group_by_device(
    variable_sets: Sequence[Sequence[Variable]],
) -> dict[str, dict[int, Sequence[tf.Variable]]]:
    """Groups the replicas of sets of colocated variables by device.

    Returns:
        A dict in which `result[device][i]` holds the replicas of `variable_sets[i]` on `device`.
    """
    groups: dict[str, dict[int, Sequence[tf.Variable]]] = collections.defaultdict(dict)
    for index, variables in enumerate(variable_sets):
        for replicas in zip(*map(list_replica_variables, variables), strict=True):
            groups[replicas[0].device][index] = replicas
    return groups


def take_snapshot(variables: Sequence[Variable]) -> list[tf.Tensor]:
    """Returns the values of `variables` without copying them, read atomically on each device."""
    replicas = [get_local_replica(variable) for variable in variables]
    indices_by_device = collections.defaultdict(list)
    for index, replica in enumerate(replicas):
        indices_by_device[replica.device].append(index)
    values: dict[int, tf.Tensor] = {}
    for device, indices in indices_by_device.items():
        handles = [replicas[index].handle for index in indices]
        dtypes = [replicas[index].dtype for index in indices]
        with tf.device(device):
            snapshot = kernels.sparse_ops_snapshot_variables(handles, dtypes)
        values.update(zip(indices, snapshot, strict=True))
    return [values[index] for index in range(len(variables))]


def get_local_replica(variable: Variable) -> tf.Variable:
    """Returns the `tf.Variable` from which the current replica reads `variable`."""
    return tf_internals.get_local_component(unwrap_variable(variable))


def read_items(shards: Sequence[DynamicTableShard], since: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the keys that changed after step `since`, and their rows in the stored format."""
    keys, rows = [], []
    for shard in shards:
        handles = [get_local_replica(variable).handle for variable in shard.variables]
        shard_keys, shard_rows = kernels.sparse_ops_read_items(
            handles, since, table_names=[shard.name], T=shard.rows.dtype
        )
        keys.append(shard_keys)
        rows.append(shard_rows)
    return tf.concat(keys, 0), tf.concat(rows, 0)


def assign_items(shards: Sequence[DynamicTableShard], keys: tf.Tensor, rows: tf.Tensor) -> None:
    """Inserts or overwrites the vector `keys` with `rows`, which are in the stored format."""
    partitions = split_keys(keys, len(shards), rows)
    for index, handles in _iterate_shard_handles(shards):
        shard_keys, shard_rows = partitions[index]
        kernels.sparse_ops_assign_items(
            handles, shard_keys, shard_rows, table_names=[shards[index].name]
        )


def remove_keys(shards: Sequence[DynamicTableShard], keys: tf.Tensor) -> None:
    """Removes the rows of the vector `keys`. The counts of candidates are unchanged."""
    partitions = split_keys(keys, len(shards))
    for index, handles in _iterate_shard_handles(shards):
        (shard_keys,) = partitions[index]
        kernels.sparse_ops_remove_keys(
            handles, shard_keys, table_names=[shards[index].name], forget_counts=False
        )


def prune_candidates(
    shards: Sequence[DynamicTableShard], last_stale_step: int, max_count: int
) -> None:
    """Removes the candidates that were last counted in `last_stale_step` or earlier.

    Each shard then retains its most recent candidates, up to `ceil(max_count / len(shards))`.
    """
    max_count_per_shard = (max_count + len(shards) - 1) // len(shards)
    for index, handles in _iterate_shard_handles(shards):
        kernels.sparse_ops_prune_candidates(
            handles, last_stale_step, max_count_per_shard, table_names=[shards[index].name]
        )


def replace_shards(
    shards: Sequence[DynamicTableShard],
    values: Sequence[ShardValues],
    verifies_digest: bool = True,
    quantized_rows: Sequence[Variable] = (),
) -> None:
    """Validates `values` and assigns them to `shards`, atomically on each device.

    Args:
        shards: The shards of one table.
        values: The new values of each shard.
        verifies_digest: If True, the digest in the counters must match the keys. If False, it is
            recomputed.
        quantized_rows: If not empty, these variables receive the rows, one for each shard. Lookups
            that were traced with the float variables are redirected to them.
    """
    if quantized_rows:
        bits = quantized_rows[0].row_format.bits
        variable_sets = [
            [new_rows, shard.keys, shard.candidates, shard.counters, shard.rows]
            for new_rows, shard in zip(quantized_rows, shards, strict=True)
        ]
    else:
        bits = 0
        variable_sets = [shard.variables for shard in shards]
    for device, replicas_by_shard in group_by_device(variable_sets).items():
        table_handles, float_row_handles = [], []
        for replicas in replicas_by_shard.values():
            handles = [replica.handle for replica in replicas]
            table_handles += handles[:VARIABLES_PER_SHARD]
            float_row_handles += handles[VARIABLES_PER_SHARD:]
        with tf.device(device):
            kernels.sparse_ops_replace_tables(
                table_handles,
                float_row_handles,
                [value for index in replicas_by_shard for value in values[index]],
                table_names=[shards[index].name for index in replicas_by_shard],
                verifies_digest=verifies_digest,
                bits=bits,
            )


def replace_slots(
    shard: DynamicTableShard, slots: Sequence[Variable], values: Sequence[tf.Tensor]
) -> None:
    """Assigns `values` to `slots` atomically, between two updates of `shard`."""
    for device, replicas_by_set in group_by_device([[shard.keys, *slots]]).items():
        keys_handle, *slot_handles = (replica.handle for replica in replicas_by_set[0])
        with tf.device(device):
            kernels.sparse_ops_replace_slots(keys_handle, slot_handles, values)


def reshard(
    arrays: Sequence[tf.Tensor], keys: Sequence[tf.Tensor], shard_count: int
) -> list[tf.Tensor]:
    """Redistributes rows over a different number of shards.

    Args:
        arrays: For each old shard, a tensor with one row for each key.
        keys: For each old shard, its vector of keys.
        shard_count: The new number of shards.

    Returns:
        For each new shard, the rows of its keys.
    """
    partitions = [
        tf.dynamic_partition(array, get_shard_indices(shard_keys, shard_count), shard_count)
        for array, shard_keys in zip(arrays, keys, strict=True)
    ]
    return [tf.concat(parts, 0) for parts in zip(*partitions, strict=True)]


def _iterate_shard_handles(
    shards: Sequence[DynamicTableShard],
) -> Iterator[tuple[int, list[tf.Tensor]]]:
    """Yields the shard index and the variable handles of each replica of each shard."""
    for replicas_by_shard in group_by_device([shard.variables for shard in shards]).values():
        for index, replicas in replicas_by_shard.items():
            yield index, [replica.handle for replica in replicas]
