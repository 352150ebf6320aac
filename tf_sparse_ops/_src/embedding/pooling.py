"""Pools features from fixed-size tables, with a kernel or with a fallback."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common.dispatch import can_use_kernels, is_serving
from tf_sparse_ops._src.common.dtypes import cast, get_accumulation_dtype
from tf_sparse_ops._src.common.quantized_tables import Table, get_storage
from tf_sparse_ops._src.embedding import fallback, max_combiner, serving_fallback
from tf_sparse_ops._src.embedding.features import Bags, PooledTensor
from tf_sparse_ops._src.embedding.forward_op import ForwardCall


class FeatureGroup(NamedTuple):
    """Features that one op can pool: their tables share a device, and all or none are quantized.

    Attributes:
        table_indices: The index of each of the group's tables among all tables.
        feature_indices: The index of each of the group's features among all features.
        features: The group's features, whose `table` is an index into `table_indices`.
    """

    table_indices: list[int]
    feature_indices: list[int]
    features: list[Bags]


def pool_features(
    tables: Sequence[Table],
    features: Sequence[Bags],
    dtype: tf.DType,
    concatenate: bool = False,
    name: str | None = None,
) -> list[PooledTensor]:
    """Pools each feature from its table. With kernels, this runs one op for each `FeatureGroup`.

    Args:
        tables: The tables.
        features: The features, whose `table` is an index into `tables`.
        dtype: The dtype of the results.
        concatenate: Whether to concatenate the results along their last axis.
        name: A name for the op.

    Returns:
        The result of each feature or, if `concatenate`, a list of one tensor.
    """
    if len(tables) > 1 and len(set(_get_group_keys(tables))) > 1:
        results = _pool_each_group(tables, features, dtype)
        return [tf.concat(results, -1)] if concatenate else results

    pooled: Sequence[tf.Tensor]
    if is_serving():
        pooled = [_pool_for_serving(tables[bags.table_index], bags) for bags in features]
    elif not can_use_kernels(*map(get_storage, tables)):
        pooled = fallback.pool_features(tables, features, all_outputs_used=concatenate)
    elif max_combiner.has_max_combiner(features):
        return _pool_with_max_kernel(tables, features, dtype, concatenate, name)
    else:
        kernel_concatenates = concatenate and can_concatenate_in_kernel(features)
        forward = ForwardCall.from_tables(tables, features, dtype, kernel_concatenates)
        pooled = forward.track_usage(forward.run_op(name and _sanitize_op_name(name)).pooled)
        if kernel_concatenates:
            return [cast(pooled[0], dtype)]
    results = [
        bags.restore_shape(cast(matrix, dtype))
        for bags, matrix in zip(features, pooled, strict=True)
    ]
    return [tf.concat(results, -1)] if concatenate else results


def can_concatenate_in_kernel(features: Sequence[Bags]) -> bool:
    """Returns whether the result of each feature is a matrix that needs no reshaping."""
    return not any(bags.shape_restorers for bags in features)


def group_features(tables: Sequence[Table], features: Sequence[Bags]) -> list[FeatureGroup]:
    """Partitions `features` into as few groups as possible."""
    group_keys = _get_group_keys(tables)
    groups: dict[Hashable, FeatureGroup] = {}
    index_in_group: dict[int, int] = {}  # By table index.
    for feature_index, bags in enumerate(features):
        group_key = group_keys[bags.table_index]
        if group_key not in groups:
            groups[group_key] = FeatureGroup([], [], [])
        group = groups[group_key]
        if bags.table_index not in index_in_group:
            index_in_group[bags.table_index] = len(group.table_indices)
            group.table_indices.append(bags.table_index)
        group.feature_indices.append(feature_index)
        group.features.append(bags._replace(table_index=index_in_group[bags.table_index]))
    return list(groups.values())


def _get_group_keys(tables: Sequence[Table]) -> list[Hashable]:
    """Returns a key for each table. One op can read the tables that have equal keys."""
    storages = [get_storage(table) for table in tables]
    groups_by_device = all(isinstance(storage, tf.Variable) for storage in storages)
    return [
        (storage.device if groups_by_device else None, storage.dtype == tf.uint8)
        for storage in storages
    ]


def _pool_each_group(
    tables: Sequence[Table], features: Sequence[Bags], dtype: tf.DType
) -> list[PooledTensor]:
    results: dict[int, PooledTensor] = {}
    for group in group_features(tables, features):
        pooled = pool_features([tables[i] for i in group.table_indices], group.features, dtype)
        results.update(zip(group.feature_indices, pooled, strict=True))
    return [results[i] for i in range(len(features))]


def _pool_with_max_kernel(
    tables: Sequence[Table],
    features: Sequence[Bags],
    dtype: tf.DType,
    concatenate: bool,
    name: str | None,
) -> list[PooledTensor]:
    def get_id_mask(feature_index: int) -> tf.Tensor | None:
        bags = features[feature_index]
        return fallback.compute_id_mask(tables[bags.table_index], bags)

    unpooled_features = max_combiner.unpool_max_features(features)
    results = pool_features(tables, unpooled_features, get_accumulation_dtype(dtype), name=name)
    return max_combiner.reduce_max_features(features, results, get_id_mask, dtype, concatenate)


def _pool_for_serving(table: Table, bags: Bags) -> tf.Tensor:
    # The scope puts the feature name into the error messages of TensorFlow's ops.
    with tf.name_scope(_sanitize_op_name(f"feature_{bags.name}")):
        return serving_fallback.pool_feature(table, bags)


def _sanitize_op_name(name: str) -> str:
    """Replaces the characters of `name` that are invalid in the name of a graph node."""
    return "".join(char if char.isascii() and char.isalnum() else "_" for char in name).lstrip("_")
