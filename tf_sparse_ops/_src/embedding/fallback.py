"""The training fallback of the bag ops: TensorFlow's own gather and segment reductions."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common.assertions import assert_all, assert_true, is_in_range
from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.quantized_tables import Table, get_storage
from tf_sparse_ops._src.common.variables import get_row_count
from tf_sparse_ops._src.embedding.features import Bags
from tf_sparse_ops._src.ops.row_fallbacks import read_rows, sum_rows


class Entries(NamedTuple):
    """The ids of a feature that are neither padding nor out of range, as parallel vectors.

    Under XLA the other ids remain as entries, with an id and a segment id of -1.

    Attributes:
        ids: The row index of each entry.
        segment_ids: The bag index of each entry.
        positions: The index of each entry among the flattened ids of the feature.
        weights: The weight of each entry, or None.
        bag_count: The number of bags.
        combiner: As in `tso.embedding_bag`.
    """

    ids: tf.Tensor
    segment_ids: tf.Tensor
    positions: tf.Tensor
    weights: tf.Tensor | None
    bag_count: TensorLike
    combiner: str | None

    def gather_entries(self, indices: tf.Tensor) -> "Entries":
        return self._replace(
            ids=tf.gather(self.ids, indices),
            segment_ids=tf.gather(self.segment_ids, indices),
            positions=tf.gather(self.positions, indices),
            weights=None if self.weights is None else tf.gather(self.weights, indices),
        )

    def pool_rows(self, rows: tf.Tensor) -> tf.Tensor:
        """Pools one row for each entry into `[bag_count, width]`, in the accumulation dtype."""
        if self.combiner == "max":
            return compute_max_rows(rows, self.segment_ids, self.bag_count)
        return self.apply_combiner(sum_rows(rows, self.weights, self.segment_ids, self.bag_count))

    def apply_combiner(self, sums: tf.Tensor) -> tf.Tensor:
        """Divides the weighted sum of each bag by the divisor that `combiner` defines."""
        return apply_combiner(sums, self.weights, self.segment_ids, self.bag_count, self.combiner)


def pool_features(
    tables: Sequence[Table], features: Sequence[Bags], all_outputs_used: bool
) -> list[tf.Tensor]:
    """Pools each feature from its table.

    Args:
        tables: The tables.
        features: The features, whose `table` is an index into `tables`.
        all_outputs_used: If True, the features of a table share one gather, so that its gradient
            has one slice for each row. If False, each feature has its own gather, so that a feature
            whose output is unused adds no rows to the gradient.

    Returns:
        A matrix `[bag_count, width]` for each feature, in the accumulation dtype of its table.
    """
    entries = [
        list_entries(bags, get_row_count(get_storage(tables[bags.table_index])))
        for bags in features
    ]
    if not all_outputs_used:
        return [
            _pool_with_one_gather(tables[bags.table_index], [feature_entries])[0]
            for bags, feature_entries in zip(features, entries, strict=True)
        ]
    features_by_table = collections.defaultdict(list)
    for feature_index, bags in enumerate(features):
        features_by_table[bags.table_index].append(feature_index)
    results: dict[int, tf.Tensor] = {}
    for table_index, feature_indices in features_by_table.items():
        pooled = _pool_with_one_gather(tables[table_index], [entries[i] for i in feature_indices])
        results.update(zip(feature_indices, pooled, strict=True))
    return [results[i] for i in range(len(features))]


def list_entries(bags: Bags, row_count: TensorLike) -> Entries:
    """Validates `bags` for a table of `row_count` rows, and returns the entries to pool."""
    bags = assert_weights_shape(bags)
    ids = tf.reshape(tf.cast(bags.ids, tf.int64), [-1])
    positions = tf.range(tf.size(ids, tf.int64))
    segment_ids, bag_count = compute_segment_ids(bags)
    is_requested = assert_segment_ids_in_range(bags, segment_ids, bag_count)
    if bags.pooling.padding_id is not None:
        is_requested &= tf.not_equal(ids, bags.pooling.padding_id)
    is_valid = is_in_range(ids, row_count)
    if bags.pooling.out_of_range == "error":
        is_valid = assert_all(
            is_valid | ~is_requested,
            f"feature '{bags.name}': ids",
            ids,
            "must be in [0, table.shape[0])",
        )
    weights = None if bags.weights is None else tf.reshape(bags.weights, tf.shape(ids))
    entries = Entries(ids, segment_ids, positions, weights, bag_count, bags.pooling.combiner)
    mask = is_requested & is_valid
    if tf_internals.in_xla_context():
        # XLA mishandles data-dependent sizes, and its gathers and segment sums skip an index of -1.
        return entries._replace(
            ids=tf.where(mask, ids, -1), segment_ids=tf.where(mask, segment_ids, -1)
        )
    return entries.gather_entries(tf.where(mask)[:, 0])


def compute_id_mask(table: Table, bags: Bags) -> tf.Tensor | None:
    """Returns whether each id is pooled, or None if the options exclude no id."""
    ids, padding_id = bags.ids, bags.pooling.padding_id
    mask = None
    if padding_id is not None and ids.dtype.min <= padding_id <= ids.dtype.max:
        mask = tf.not_equal(ids, tf.constant(padding_id, ids.dtype))
    if bags.pooling.out_of_range == "skip":
        is_valid = is_in_range(ids, get_row_count(get_storage(table)))
        mask = is_valid if mask is None else mask & is_valid
    return mask


def compute_segment_ids(bags: Bags) -> tuple[tf.Tensor, TensorLike]:
    """Returns the bag index of each id, and the number of bags."""
    if bags.layout == "sparse":
        indices, dense_shape = bags.partition
        return indices[:, 0], dense_shape[0]
    id_count = tf.size(bags.ids, tf.int64)
    if bags.layout == "dense":
        bag_length = 1 if bags.ids.shape.rank == 1 else tf.shape(bags.ids, tf.int64)[1]
        return tf.range(id_count) // bag_length, get_row_count(bags.ids)
    row_splits = tf.cast(bags.partition[0], tf.int64)
    # The number of bags that start at each position.
    start_counts = tf.math.unsorted_segment_sum(tf.ones_like(row_splits), row_splits, id_count + 1)
    return tf.cumsum(start_counts)[:-1] - 1, get_row_count(row_splits) - 1


def assert_segment_ids_in_range(
    bags: Bags, segment_ids: tf.Tensor, bag_count: TensorLike
) -> tf.Tensor:
    """Returns the mask `0 <= segment_ids < bag_count`. Outside XLA, asserts that it is all true."""
    return assert_all(
        is_in_range(segment_ids, bag_count),
        f"feature '{bags.name}': the bag indices of ids",
        segment_ids,
        "must be in [0, bag count)",
    )


def assert_weights_shape(bags: Bags) -> Bags:
    """Returns `bags` after asserting, like the kernel, that weights and ids have equal shapes."""
    ids, weights = bags.ids, bags.weights
    if weights is None or tf_internals.in_xla_context():
        return bags
    if ids.shape.is_fully_defined() and ids.shape == weights.shape:
        return bags
    expected_shape, actual_shape = tf.shape(ids), tf.shape(weights)
    is_equal = tf.reduce_all(tf.equal(expected_shape, actual_shape))
    message = f"feature '{bags.name}': weights must have the shape of ids,"
    weights = assert_true(is_equal, weights, message, expected_shape, "got", actual_shape)
    return bags._replace(weights=weights)


def apply_combiner(
    sums: tf.Tensor,
    weights: tf.Tensor | None,
    segment_ids: tf.Tensor,
    bag_count: TensorLike,
    combiner: str | None,
) -> tf.Tensor:
    """Divides the weighted sum of each bag by the divisor that `combiner` defines."""
    if combiner in ("sum", None):
        return sums
    if weights is None:
        weights = tf.ones_like(segment_ids, sums.dtype)
    terms = weights if combiner == "mean" else weights * weights
    totals = tf.math.unsorted_segment_sum(terms, segment_ids, bag_count)
    return normalize_sums(sums, totals[:, None], combiner)


def normalize_sums(sums: tf.Tensor, totals: tf.Tensor, combiner: str | None) -> tf.Tensor:
    """Returns `sums / totals`, or `sums / sqrt(totals)` for "sqrtn". A total of 0 gives zeros."""
    if combiner == "sqrtn":
        # The gradient of `sqrt` is infinite at 0, so a total of 0 is replaced by 1 and masked.
        is_positive = tf.cast(totals > 0, totals.dtype)
        totals = is_positive * tf.sqrt(totals + (1 - is_positive))
    return tf.math.divide_no_nan(sums, totals)


def compute_max_rows(rows: tf.Tensor, segment_ids: tf.Tensor, bag_count: TensorLike) -> tf.Tensor:
    """Returns the element-wise maximum of each bag. A row with a segment id of -1 is skipped.

    `unsorted_segment_max` may drop NaN, and gives the lowest finite value for a bag that is empty
    or all -inf. In those three cases the mean is the correct result, and has the correct gradient.
    """
    maxima = tf.math.unsorted_segment_max(rows, segment_ids, bag_count)
    # 1 for a number above -inf, 0 for -inf, and NaN for NaN.
    indicators = tf.where(tf.math.is_nan(rows), rows, tf.cast(rows > -math.inf, rows.dtype))
    is_regular = tf.math.unsorted_segment_sum(indicators, segment_ids, bag_count) > 0
    sums = sum_rows(rows, None, segment_ids, bag_count)
    return tf.where(is_regular, maxima, apply_combiner(sums, None, segment_ids, bag_count, "mean"))


def _pool_with_one_gather(table: Table, features: Sequence[Entries]) -> list[tf.Tensor]:
    rows = read_rows(table, tf.concat([entries.ids for entries in features], 0))
    if len(features) == 1:
        return [features[0].pool_rows(rows)]
    results = []
    start = 0
    for entries in features:
        end = start + tf.size(entries.ids)
        results.append(entries.pool_rows(tf.gather(rows, tf.range(start, end))))
        start = end
    return results
