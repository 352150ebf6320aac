"""Finds the rows of a dynamic table's keys with TensorFlow's own ops.

The graph embeds a hash index of the keys that the table had at trace time. If the table's digest
has changed since, it sorts the current keys and uses binary search instead.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_sparse_ops._src.common.dispatch import is_serving
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.variables import get_row_count, unwrap_variable
from tf_sparse_ops._src.dynamic.shard import DIGEST_INDEX, DynamicTableShard

_SLOTS_PER_KEY = 1.1  # In each of the two arrays. Cuckoo hashing needs more than 1.
_GROWTH_FACTOR = 1.05  # Of the array sizes, after an insertion has failed.
_MAX_INSERTION_ROUNDS = 300


class CuckooIndex(NamedTuple):
    """A cuckoo hash table of constant tensors, which XLA can compile and an export can freeze.

    A key is stored in one of two arrays, at the index `key % len(array)`, as `row_index - key`. A
    lookup adds the key to that value. For any other key with the same index, the sum differs from
    `row_index` by a multiple of `len(array)`, and so is not in `[0, row_count)`.

    Attributes:
        digest: The digest of the table's keys when the index was built.
        row_count: The number of keys.
        offset_arrays: The two arrays.
    """

    digest: int
    row_count: int
    offset_arrays: Sequence[tf.Tensor]

    @classmethod
    def from_keys(cls, keys: np.ndarray, digest: int) -> "CuckooIndex":
        """Builds the index that maps `keys[i]` to `i`. `keys` must not be empty."""
        row_count = len(keys)
        min_size = math.ceil(_SLOTS_PER_KEY * row_count)
        # The difference of two keys at opposite ends of the int64 range wraps around by 2**64.
        may_wrap = max(int(keys.max()), -int(keys.min())) >= 2**63 - row_count
        while True:
            sizes = _choose_array_sizes(min_size, row_count, may_wrap)
            if slot_arrays := _insert_keys(keys, sizes):
                break
            min_size = math.ceil(_GROWTH_FACTOR * sizes[1])
        offset_arrays = []
        for slot_rows in slot_arrays:
            # For an empty slot, the sum is congruent to `row_count` modulo the array size.
            empty_offsets = row_count - np.arange(len(slot_rows))
            offsets = np.where(slot_rows < 0, empty_offsets, slot_rows - keys[slot_rows])
            offset_arrays.append(tf.constant(offsets))
        return cls(digest, row_count, offset_arrays)

    def find_rows(self, keys: tf.Tensor) -> tf.Tensor:
        """Returns the int32 row index of each key, or -1 if the key is absent."""
        sums = [keys + tf.gather(offsets, keys % len(offsets)) for offsets in self.offset_arrays]
        # As uint64, a negative sum exceeds every row index.
        row_indices = tf.minimum(tf.bitcast(sums[0], tf.uint64), tf.bitcast(sums[1], tf.uint64))
        return tf.where(row_indices < self.row_count, tf.cast(row_indices, tf.int32), -1)


def find_rows(
    shard: DynamicTableShard,
    feature_keys: Sequence[tf.Tensor],
    padding_keys: Sequence[int | None],
) -> list[tf.Tensor]:
    """Finds the row index of each key.

    Args:
        shard: The table.
        feature_keys: The int64 keys of each feature.
        padding_keys: The padding key of each feature, or None.

    Returns:
        For each feature, the row indices in the shape of its keys, with -1 for an absent key and
        for padding.
    """
    key_storage = unwrap_variable(shard.keys)

    def search_current_keys() -> list[tf.Tensor]:
        return _find_rows_by_binary_search(key_storage[:, 0], feature_keys)

    index = _get_or_build_index(shard) if isinstance(key_storage, tf.Variable) else None
    if index is None:
        row_indices = search_current_keys()
    else:
        is_current = tf.equal(unwrap_variable(shard.counters)[DIGEST_INDEX], index.digest)
        branch_results = tf.cond(
            is_current, lambda: list(map(index.find_rows, feature_keys)), search_current_keys
        )
        row_indices = tf.nest.flatten(branch_results)
    for i, (keys, padding_key) in enumerate(zip(feature_keys, padding_keys, strict=True)):
        row_indices[i].set_shape(keys.shape)
        if padding_key is not None:
            row_indices[i] = tf.where(tf.equal(keys, padding_key), -1, row_indices[i])
    return row_indices


def assert_rows_unchanged(
    shard: DynamicTableShard,
    feature_keys: Sequence[tf.Tensor],
    feature_row_indices: Sequence[tf.Tensor],
) -> None:
    """Asserts that each row index from `find_rows` still belongs to its key.

    It must run after the rows were read. It is skipped in an export, which never changes its
    tables, and under XLA, which reads all variables atomically.
    """
    key_storage = unwrap_variable(shard.keys)
    if is_serving() or tf_internals.in_xla_context() or not isinstance(key_storage, tf.Variable):
        return
    table_keys = key_storage[:, 0]
    row_count = get_row_count(unwrap_variable(shard.rows))
    index_limit = tf.minimum(tf.size(table_keys, tf.int64), row_count)
    message = (
        f"The row indices of dynamic table '{shard.name}' are stale: keys were removed or the "
        "table was loaded during this call, or it was quantized after it was traced under "
        "tso.stock_ops(). Repeat the call, or trace it again."
    )
    for keys, row_indices in zip(feature_keys, feature_row_indices, strict=True):
        has_row = row_indices >= 0
        found_keys = keys[has_row]
        found_indices = tf.cast(row_indices[has_row], tf.int64)
        in_range = found_indices < index_limit
        keys_match = tf.equal(tf.gather(table_keys, found_indices[in_range]), found_keys[in_range])
        is_unchanged = tf.reduce_all(in_range) & tf.reduce_all(keys_match)
        tf.raw_ops.Assert(condition=is_unchanged, data=[message])


def _get_or_build_index(shard: DynamicTableShard) -> CuckooIndex | None:
    """Returns the cached index, or None if the table is empty or another thread is changing it."""

    def read_digest() -> int:
        return int(unwrap_variable(shard.counters).numpy()[DIGEST_INDEX])

    with tf.init_scope():
        digest = read_digest()
        if shard.fallback_index is None or shard.fallback_index.digest != digest:
            keys = unwrap_variable(shard.keys).numpy()[:, 0]
            can_build = len(keys) > 0 and read_digest() == digest
            shard.fallback_index = CuckooIndex.from_keys(keys, digest) if can_build else None
    return shard.fallback_index


def _choose_array_sizes(min_size: int, row_count: int, may_wrap: bool) -> list[int]:
    """Returns two primes of at least `min_size`, in ascending order."""
    if may_wrap:
        # A sum that wraps around is shifted by `2**64 % size`, which must not give a row index.
        primes = _iterate_primes(4 * min_size)
        sizes: Iterator[int] = (
            size for size in primes if row_count <= 2**64 % size <= size - row_count
        )
    else:
        sizes = _iterate_primes(min_size)
    return list(itertools.islice(sizes, 2))


def _iterate_primes(start: int) -> Iterator[int]:
    for number in itertools.count(max(start, 2)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number


def _insert_keys(keys: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray] | None:
    """Inserts all keys into one array, then the displaced keys into the other, and so on.

    Returns:
        For each array, the row index in each slot, or -1 for an empty slot. None if keys are still
        displaced after `_MAX_INSERTION_ROUNDS`, which indicates a cycle.
    """
    slot_arrays = [np.full(size, -1, np.int32) for size in sizes]
    pending_rows = np.arange(len(keys), dtype=np.int32)
    for slot_rows in itertools.islice(itertools.cycle(slot_arrays), _MAX_INSERTION_ROUNDS):
        slots = keys[pending_rows] % len(slot_rows)
        displaced_rows = slot_rows[slots]
        slot_rows[slots] = pending_rows
        # Of the rows that collide in one slot, only one is stored. The others remain pending.
        is_stored = slot_rows[slots] == pending_rows
        pending_rows = np.where(is_stored, displaced_rows, pending_rows)
        pending_rows = pending_rows[pending_rows >= 0]
        if len(pending_rows) == 0:
            return slot_arrays
    return None


def _find_rows_by_binary_search(
    table_keys: tf.Tensor, feature_keys: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    order = tf.argsort(table_keys)
    # A sentinel without a row keeps every search result in range.
    sorted_keys = tf.concat([tf.gather(table_keys, order), tf.constant([tf.int64.max])], 0)
    sorted_rows = tf.concat([order, [-1]], 0)
    results = []
    for keys in feature_keys:
        flat_keys = tf.reshape(keys, [-1])
        positions = tf.searchsorted(sorted_keys, flat_keys)
        is_present = tf.equal(tf.gather(sorted_keys, positions), flat_keys)
        row_indices = tf.where(is_present, tf.gather(sorted_rows, positions), -1)
        results.append(tf.reshape(row_indices, tf.shape(keys)))
    return results
