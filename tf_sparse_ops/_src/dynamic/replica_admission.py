"""Admits keys to a dynamic table that several replicas train."""

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.common.variables import unwrap_variable
from tf_sparse_ops._src.dynamic.lookup_op import encode_initializers, get_handles
from tf_sparse_ops._src.dynamic.shard import DynamicTableShard, convert_to_int64_keys
from tf_sparse_ops._src.embedding.features import Bags

FIND_ROWS = "SparseOps>FindRows"


def admit_global_batch(
    context: tf.distribute.ReplicaContext,
    shards: Sequence[DynamicTableShard],
    features_by_shard: Sequence[Sequence[Bags]],
) -> None:
    """Admits the keys of all replicas to every copy of each shard, so that the copies stay equal.

    Args:
        context: The context of the calling replica.
        shards: The shards that admit keys.
        features_by_shard: For each shard, the calling replica's features that read it.
    """
    local_keys = [
        tf.concat([_get_unpadded_keys(bags) for bags in features], 0)
        for features in features_by_shard
    ]
    # TensorFlow's all-gather crashes on an empty tensor. Each key therefore becomes a row
    # `[key, 1]`, and a dummy row `[0, 0]` is appended.
    flagged_keys = [
        tf.pad(tf.stack([keys, tf.ones_like(keys)], 1), [[0, 1], [0, 0]]) for keys in local_keys
    ]
    is_first_replica = tf.get_static_value(context.replica_id_in_sync_group) == 0
    for shard, gathered in zip(shards, context.all_gather(flagged_keys, axis=0), strict=True):
        is_mirrored = isinstance(unwrap_variable(shard.rows), tf.distribute.DistributedValues)
        if is_mirrored or is_first_replica:  # A shard with one copy must count each key once.
            keys, flags = gathered[:, 0], gathered[:, 1]
            _admit_keys(shard, keys[tf.equal(flags, 1)])


def _get_unpadded_keys(bags: Bags) -> tf.Tensor:
    """Returns the keys of `bags` other than `padding_id`, as an int64 vector."""
    keys = tf.reshape(convert_to_int64_keys(bags.ids), [-1])
    padding_key = bags.pooling.padding_id
    return keys if padding_key is None else keys[tf.not_equal(keys, padding_key)]


def _admit_keys(shard: DynamicTableShard, keys: tf.Tensor) -> None:
    kernels.sparse_ops_find_rows(
        get_handles(shard.variables),
        [keys],
        encode_initializers([shard]),
        table_names=[shard.name],
        num_features=1,
        feature_tables=[0],
        padded=[False],
        padding_keys=[0],
        min_counts=[shard.admission.min_count],
        distributions=[shard.admission.distribution],
        when_differentiated=False,
        marks_rows=False,
    )
