"""Pools from a table that is partitioned over parameter servers by ranges of ids."""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._src.common.assertions import is_in_range
from tf_sparse_ops._src.common.dtypes import get_accumulation_dtype
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.quantized_tables import Table, get_storage
from tf_sparse_ops._src.embedding import fallback, max_combiner
from tf_sparse_ops._src.embedding.features import Bags, PoolingOptions
from tf_sparse_ops._src.embedding.pooling import pool_features


def pool_partitioned_table(shards: Sequence[Table], bags: Bags) -> tf.Tensor:
    """Sums the ids of each shard on its device, so that partial sums are transferred, not rows.

    The combiner "max" transfers the rows, because ties between shards share their gradient.

    Args:
        shards: The consecutive row ranges of the table.
        bags: The feature.

    Returns:
        The matrix `[bag_count, width]`, in the accumulation dtype of the table.
    """
    row_counts = [get_storage(shard).shape[0] for shard in shards]
    offsets = [0, *itertools.accumulate(row_counts)]
    entries = list_entries_sorted_by_bag(bags, offsets[-1])
    shard_indices = tf.searchsorted(tf.constant(offsets[1:], tf.int64), entries.ids, side="right")

    def split_by_shard(vector: tf.Tensor) -> list[tf.Tensor]:
        if tf_internals.in_xla_context():  # Sizes must be static, so each shard skips other ids.
            return [vector] * len(shards)
        return tf.dynamic_partition(vector, shard_indices, len(shards))

    ids = split_by_shard(entries.ids)
    segment_ids = split_by_shard(entries.segment_ids)
    weights = [None] * len(shards) if entries.weights is None else split_by_shard(entries.weights)
    results = []
    for i, shard in enumerate(shards):
        local_ids = tf.cast(ids[i] - offsets[i], tf.int32 if row_counts[i] <= 2**31 else tf.int64)
        shard_bags = make_shard_bags(
            bags.name, PoolingOptions(), entries, local_ids, segment_ids[i], weights[i]
        )
        with tf.device(get_storage(shard).device):
            dtype = get_accumulation_dtype(shard.dtype)
            results += pool_features([shard], [shard_bags], dtype)
    if entries.combiner != "max":
        return entries.apply_combiner(tf.add_n(results))
    mask = tf.concat(
        [is_in_range(ids[i] - offsets[i], count) for i, count in enumerate(row_counts)], 0
    )
    return max_combiner.compute_segment_max(
        bags.name, tf.concat(results, 0), mask, tf.concat(segment_ids, 0), entries.bag_count
    )


def make_shard_bags(
    name: str,
    pooling: PoolingOptions,
    entries: fallback.Entries,
    ids: tf.Tensor,
    sorted_segment_ids: tf.Tensor,
    weights: tf.Tensor | None,
) -> Bags:
    """Returns the feature of one shard's part of `entries`. For "max", each bag holds one id."""
    if entries.combiner == "max":
        return Bags(name, pooling, "dense", ids, (), None)
    bag_indices = tf.range(entries.bag_count + 1, dtype=tf.int64)
    row_splits = tf.searchsorted(sorted_segment_ids, bag_indices)
    return Bags(name, pooling, "ragged", ids, (row_splits,), weights)


def list_entries_sorted_by_bag(bags: Bags, row_count: int) -> fallback.Entries:
    """Like `fallback.list_entries`, but the segment ids ascend."""
    entries = fallback.list_entries(bags, row_count)
    if bags.layout != "sparse":  # Only sparse indices can be unordered.
        return entries
    return entries.gather_entries(tf.argsort(entries.segment_ids, stable=True))
