"""Splits a feature over the shards of a dynamic table by key, and combines their results."""

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.dynamic.shard import convert_to_int64_keys, split_keys
from tf_sparse_ops._src.embedding.features import Bags, PooledTensor, PoolingOptions
from tf_sparse_ops._src.embedding.max_combiner import compute_segment_max
from tf_sparse_ops._src.embedding.partitioned_tables import (
    list_entries_sorted_by_bag,
    make_shard_bags,
)


class ShardedFeature:
    """A feature of a dynamic table that has several shards.

    Attributes:
        shard_features: For each shard, a feature with that shard's keys and the combiner "sum".
    """

    def __init__(self, bags: Bags, shard_count: int) -> None:
        keys = convert_to_int64_keys(bags.ids)
        # With all ids 0 and a table of one row, every key becomes an entry.
        unfiltered_bags = bags._replace(
            ids=tf.zeros_like(keys), pooling=PoolingOptions(bags.pooling.combiner)
        )
        self._bags = bags
        self._entries = entries = list_entries_sorted_by_bag(unfiltered_bags, row_count=1)
        keys = tf.gather(tf.reshape(keys, [-1]), entries.positions)
        vectors = [entries.segment_ids]
        if entries.weights is not None:
            vectors.append(entries.weights)

        if tf_internals.in_xla_context():
            # Sizes must be static. No key is admitted, so each shard can skip those of the others.
            shard_vectors = [[keys, *vectors]] * shard_count
        else:
            shard_vectors = split_keys(keys, shard_count, *vectors)

        pooling = PoolingOptions("sum", bags.pooling.padding_id, "skip")
        self.shard_features: list[Bags] = []
        self._shard_segment_ids: list[tf.Tensor] = []
        for shard_keys, segment_ids, *optional_weights in shard_vectors:
            weights = optional_weights[0] if optional_weights else None
            self.shard_features.append(
                make_shard_bags(bags.name, pooling, entries, shard_keys, segment_ids, weights)
            )
            self._shard_segment_ids.append(segment_ids)

    def combine_results(
        self, shard_results: Sequence[tf.Tensor], row_indices: Sequence[tf.Tensor]
    ) -> PooledTensor:
        """Applies the feature's combiner to the results of the shards.

        Args:
            shard_results: The pooled result of each of `shard_features`.
            row_indices: The row indices of the keys of each of `shard_features`. A key with a
                negative index has no row, and is part of neither the divisor nor the maximum.

        Returns:
            The result of the feature, in its output shape.
        """
        has_row = tf.concat([indices >= 0 for indices in row_indices], 0)
        segment_ids = tf.concat(self._shard_segment_ids, 0)
        if self._entries.combiner == "max":
            rows = tf.concat(shard_results, 0)
            return self._bags.restore_shape(
                compute_segment_max(
                    self._bags.name, rows, has_row, segment_ids, self._entries.bag_count
                )
            )
        weights = tf.cast(has_row, shard_results[0].dtype)
        if self._entries.weights is not None:
            key_weights = tf.concat([bags.weights for bags in self.shard_features], 0)
            weights = tf.where(has_row, key_weights, weights)
        entries = self._entries._replace(segment_ids=segment_ids, weights=weights)
        return self._bags.restore_shape(entries.apply_combiner(tf.add_n(shard_results)))
