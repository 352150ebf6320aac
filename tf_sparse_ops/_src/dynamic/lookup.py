"""Pools features whose tables may be dynamic, with the kernels or with the fallback."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common.dispatch import can_use_kernels, is_serving
from tf_sparse_ops._src.common.dtypes import cast, get_accumulation_dtype
from tf_sparse_ops._src.common.quantized_tables import Table, unwrap_table
from tf_sparse_ops._src.common.replicas import get_replica_context
from tf_sparse_ops._src.common.variables import unwrap_variable
from tf_sparse_ops._src.dynamic import fallback_index
from tf_sparse_ops._src.dynamic.lookup_modes import choose_lookups
from tf_sparse_ops._src.dynamic.lookup_op import run_dynamic_bags
from tf_sparse_ops._src.dynamic.lookup_registration import register_lookup_ops
from tf_sparse_ops._src.dynamic.replica_admission import admit_global_batch
from tf_sparse_ops._src.dynamic.shard import DynamicTableShard, TableLookup, convert_to_int64_keys
from tf_sparse_ops._src.dynamic.sharded_features import ShardedFeature
from tf_sparse_ops._src.embedding import fallback, max_combiner
from tf_sparse_ops._src.embedding.features import Bags, PooledTensor, PoolingOptions
from tf_sparse_ops._src.embedding.forward_op import ForwardCall
from tf_sparse_ops._src.embedding.pooling import (
    can_concatenate_in_kernel,
    group_features,
    pool_features,
)

register_lookup_ops()


class _LookupResults(NamedTuple):
    pooled: list[PooledTensor]  # As `pool_features` returns it.
    row_indices: dict[int, tf.Tensor]  # By feature index, for the features of dynamic tables.


def pool_dynamic_features(
    tables: Sequence[Table],
    dynamic_shards: Mapping[int, Sequence[DynamicTableShard]],
    features: Sequence[Bags],
    dtype: tf.DType,
    concatenate: bool,
    training: bool | None,
) -> list[PooledTensor]:
    """Like `pool_features`, for tables of which some may be dynamic.

    Args:
        tables: The tables. For a dynamic table, the rows of its first shard.
        dynamic_shards: Maps the index of each dynamic table to its shards.
        features: The features, whose `table` is an index into `tables`.
        dtype: The dtype of the results.
        concatenate: Whether to concatenate the results along their last axis.
        training: Whether to admit new keys. `choose_lookups` resolves None.

    Returns:
        The result of each feature or, if `concatenate`, a list of one tensor.

    Raises:
        ValueError: If a dynamic table is trained where the kernels cannot run.
    """
    used_shards = {
        bags.table_index: dynamic_shards[bags.table_index]
        for bags in features
        if bags.table_index in dynamic_shards
    }
    if not used_shards:
        return pool_features(tables, features, dtype, concatenate)
    if all(len(shards) == 1 for shards in used_shards.values()):
        single_shards = {table_index: shards[0] for table_index, shards in used_shards.items()}
        return _pool_shards(tables, single_shards, features, dtype, concatenate, training).pooled
    results = _pool_sharded_tables(tables, used_shards, features, dtype, training)
    return [tf.concat(results, -1)] if concatenate else results


def _pool_sharded_tables(
    tables: Sequence[Table],
    dynamic_shards: Mapping[int, Sequence[DynamicTableShard]],
    features: Sequence[Bags],
    dtype: tf.DType,
    training: bool | None,
) -> list[PooledTensor]:
    """Treats each shard as a separate table, and splits each feature into one for each shard."""
    flat_tables = list(tables)
    flat_shards: dict[int, DynamicTableShard] = {}  # By index into `flat_tables`.
    first_shard_indices = {}  # Maps an index into `tables` to one into `flat_tables`.
    for table_index, shards in dynamic_shards.items():
        first_shard_indices[table_index] = len(flat_tables)
        flat_shards.update(enumerate(shards, len(flat_tables)))
        flat_tables += [unwrap_table(shard.rows) for shard in shards]

    flat_features: list[Bags] = []
    # For each feature, its indices in `flat_features`, and its split unless it has one table.
    splits: list[tuple[range, ShardedFeature | None]] = []
    for bags in features:
        shard_count = len(dynamic_shards.get(bags.table_index, ()))
        sharded = ShardedFeature(bags, shard_count) if shard_count > 1 else None
        parts = [bags] if sharded is None else sharded.shard_features
        splits.append((range(len(flat_features), len(flat_features) + len(parts)), sharded))
        for table_index, part in enumerate(
            parts, first_shard_indices.get(bags.table_index, bags.table_index)
        ):
            flat_features.append(part._replace(table_index=table_index))

    accumulation_dtype = get_accumulation_dtype(tables[0].dtype)
    sums, row_indices = _pool_shards(
        flat_tables, flat_shards, flat_features, accumulation_dtype, False, training
    )
    results = []
    for flat_indices, sharded in splits:
        if sharded is None:
            pooled = sums[flat_indices[0]]
        else:
            pooled = sharded.combine_results(
                [sums[i] for i in flat_indices], [row_indices[i] for i in flat_indices]
            )
        results.append(cast(pooled, dtype))
    return results


def _pool_shards(
    tables: Sequence[Table],
    shards: Mapping[int, DynamicTableShard],
    features: Sequence[Bags],
    dtype: tf.DType,
    concatenate: bool,
    training: bool | None,
) -> _LookupResults:
    """Pools features from `tables`. `shards` has the single shard of each dynamic table."""
    row_variables = [unwrap_variable(shard.rows) for shard in shards.values()]
    are_variables = all(isinstance(variable, tf.Variable) for variable in row_variables)
    uses_kernels = are_variables and can_use_kernels(*row_variables)
    shard_lookups = choose_lookups(list(shards.values()), training, uses_kernels)
    if not uses_kernels:
        return _pool_with_fallback(tables, shards, features, dtype, concatenate)
    lookups = dict(zip(shards, shard_lookups, strict=True))
    admitting_tables = [i for i, lookup in lookups.items() if lookup.admits_keys]
    if admitting_tables and (replica_context := get_replica_context()):
        admit_global_batch(
            replica_context,
            [shards[i] for i in admitting_tables],
            [[bags for bags in features if bags.table_index == i] for i in admitting_tables],
        )
        lookups = {i: lookup._replace(admits_keys=False) for i, lookup in lookups.items()}
    if max_combiner.has_max_combiner(features):
        return _pool_with_max_kernel(tables, lookups, features, dtype, concatenate)
    return _pool_with_kernels(tables, lookups, features, dtype, concatenate)


def _pool_with_max_kernel(
    tables: Sequence[Table],
    lookups: Mapping[int, TableLookup],
    features: Sequence[Bags],
    dtype: tf.DType,
    concatenate: bool,
) -> _LookupResults:
    """Like `_pool_with_kernels`, for features of which some have the combiner "max"."""
    unpooled_features = max_combiner.unpool_max_features(features)
    if any(lookup.admits_keys for lookup in lookups.values()):
        # The lookup must validate each partition itself, so that a failing call admits no key.
        unpooled_features += [
            _replace_ids_with_padding(bags)
            for bags in features
            if bags.pooling.combiner == "max" and bags.partition
        ]
    results, row_indices = _pool_with_kernels(
        tables, lookups, unpooled_features, get_accumulation_dtype(dtype), concatenate=False
    )

    def get_id_mask(feature_index: int) -> tf.Tensor | None:
        bags = features[feature_index]
        if bags.table_index not in lookups:
            return fallback.compute_id_mask(tables[bags.table_index], bags)
        return tf.reshape(row_indices[feature_index] >= 0, tf.shape(bags.ids))

    pooled = max_combiner.reduce_max_features(
        features, results[: len(features)], get_id_mask, dtype, concatenate
    )
    return _LookupResults(pooled, row_indices)


def _replace_ids_with_padding(bags: Bags) -> Bags:
    """Returns a feature that has the partition of `bags`, and reads no row."""
    ids = tf.zeros_like(bags.ids, tf.int64)
    return bags._replace(ids=ids, pooling=PoolingOptions(padding_id=0), shape_restorers=())


def _pool_with_kernels(
    tables: Sequence[Table],
    lookups: Mapping[int, TableLookup],
    features: Sequence[Bags],
    dtype: tf.DType,
    concatenate: bool,
) -> _LookupResults:
    """Runs one op for each `FeatureGroup`, which finds and pools its rows under one lock."""
    groups = group_features(tables, features)
    kernel_concatenates = concatenate and len(groups) == 1 and can_concatenate_in_kernel(features)
    results_by_feature: dict[int, PooledTensor] = {}
    row_indices = {}
    for table_indices, feature_indices, group_bags in groups:
        group_tables = [tables[i] for i in table_indices]
        group_lookups = {
            i: lookups[table_index]
            for i, table_index in enumerate(table_indices)
            if table_index in lookups
        }
        if not group_lookups:
            group_results = pool_features(group_tables, group_bags, dtype)
            results_by_feature.update(zip(feature_indices, group_results, strict=True))
            continue
        forward = ForwardCall.from_tables(group_tables, group_bags, dtype, kernel_concatenates)
        pooled, group_row_indices = run_dynamic_bags(forward, group_lookups)
        if kernel_concatenates:  # The only group, so its feature indices are the global ones.
            return _LookupResults([cast(pooled[0], dtype)], group_row_indices)
        for i, feature_index in enumerate(feature_indices):
            results_by_feature[feature_index] = group_bags[i].restore_shape(cast(pooled[i], dtype))
            if i in group_row_indices:
                row_indices[feature_index] = group_row_indices[i]
    results = [results_by_feature[i] for i in range(len(features))]
    return _LookupResults([tf.concat(results, -1)] if concatenate else results, row_indices)


def _pool_with_fallback(
    tables: Sequence[Table],
    shards: Mapping[int, DynamicTableShard],
    features: Sequence[Bags],
    dtype: tf.DType,
    concatenate: bool,
) -> _LookupResults:
    """Converts keys to row indices with `fallback_index`, and pools those as ids."""
    keys = {
        i: convert_to_int64_keys(bags.ids)
        for i, bags in enumerate(features)
        if bags.table_index in shards
    }
    features_by_table = collections.defaultdict(list)
    for feature_index in keys:
        features_by_table[features[feature_index].table_index].append(feature_index)

    row_indices: dict[int, tf.Tensor] = {}
    for table_index, feature_indices in features_by_table.items():
        table_row_indices = fallback_index.find_rows(
            shards[table_index],
            [keys[i] for i in feature_indices],
            [features[i].pooling.padding_id for i in feature_indices],
        )
        row_indices.update(zip(feature_indices, table_row_indices, strict=True))

    # An export skips only the index -1. "skip" would read the row count, with an op that cannot be
    # frozen.
    out_of_range = "error" if is_serving() else "skip"
    features = list(features)
    for i, ids in row_indices.items():
        pooling = PoolingOptions(features[i].pooling.combiner, -1, out_of_range)
        features[i] = features[i]._replace(ids=ids, pooling=pooling)
    results = pool_features(tables, features, dtype, concatenate)

    with tf.control_dependencies(tf.nest.flatten(results, expand_composites=True)):
        for table_index, feature_indices in features_by_table.items():
            fallback_index.assert_rows_unchanged(
                shards[table_index],
                [keys[i] for i in feature_indices],
                [row_indices[i] for i in feature_indices],
            )
    return _LookupResults(results, row_indices)
