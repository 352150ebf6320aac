"""The fallbacks of `unique` and `unique_with_counts`, built from `tf.unique` and sorting."""

import tensorflow as tf

from tf_sparse_ops._src.common.data_dependent_sizes import pad_to_static_size
from tf_sparse_ops._src.common.dtypes import get_bitcast_dtype
from tf_sparse_ops._src.common.framework_internals import tf_internals

_FIRST_NAN_KEY = 0x7FF0000000000001  # One more than the bits of the float64 infinity.
_STRING_RADIX = 257  # The 256 byte values, and -1 for the end of a string.


def compute_unique(
    x: tf.Tensor, out_idx: tf.DType, ascending: bool
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the outputs of the UniqueWithCounts op: `y`, `idx` and `count`."""
    x = tf.ensure_shape(x, [None])
    idx = _compute_inverse_indices(x, ascending)
    first_indices, count = _find_first_indices_and_counts(idx, tf.size(x), out_idx)
    return tf.gather(x, first_indices), tf.cast(idx, out_idx), count


def compute_unique_by_row(
    x: tf.Tensor, batch_dims: int, out_idx: tf.DType, ascending: bool, name: str | None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the outputs of the UniqueByRow op: `y`, `idx`, `count` and `row_splits`."""
    if tf_internals.in_xla_context():
        raise ValueError(
            f"XLA does not support the ragged result of unique with batch_dims={batch_dims}. "
            "Call unique outside the function that has jit_compile=True."
        )
    with tf.name_scope(name or "unique_by_row"):
        x = tf.ensure_shape(x, [None] * (batch_dims + 1))
        shape, flat_x = tf.shape(x, tf.int64), tf.reshape(x, [-1])
        size = tf.size(flat_x, tf.int64)
        row_ids = tf.range(size) // tf.maximum(shape[-1], 1)
        # One key for each distinct pair of a row and a value.
        keys = row_ids * size + _compute_inverse_indices(flat_x, ascending)
        flat_idx = _compute_inverse_indices(keys, ascending)
        first_indices, count = _find_first_indices_and_counts(flat_idx, tf.size(flat_x), tf.int64)
        row_count = tf.reduce_prod(shape[:-1])
        row_splits = tf.searchsorted(
            tf.gather(row_ids, first_indices), tf.range(row_count + 1), out_type=tf.int64
        )
        idx = tf.reshape(flat_idx - tf.gather(row_splits, row_ids), shape)
        idx = tf.ensure_shape(idx, x.shape)
        y = tf.gather(flat_x, first_indices)
        return y, tf.cast(idx, out_idx), tf.cast(count, out_idx), row_splits


def _compute_inverse_indices(x: tf.Tensor, ascending: bool) -> tf.Tensor:
    """Returns, for each element of the vector `x`, its int64 index among the distinct values."""
    if x.dtype == tf.string:
        if tf_internals.in_xla_context():
            raise ValueError(
                "XLA does not support unique for x of dtype string. "
                "Call unique outside the function that has jit_compile=True."
            )
        y, idx = tf.unique(x, tf.int64)
        return tf.gather(_rank_strings(y), idx) if ascending else idx
    keys = _compute_sort_keys(x)
    keys = pad_to_static_size(keys, tf.reduce_max(keys))  # This padding adds no distinct value.
    if not ascending:
        return tf.cast(tf.unique(keys).idx, tf.int64)[: tf.size(x)]
    order = _argsort_keys(keys)
    sorted_keys = tf.gather(keys, order)
    previous_keys = tf.concat([sorted_keys[:1], sorted_keys[:-1]], 0)
    ranks = tf.cumsum(tf.cast(tf.not_equal(sorted_keys, previous_keys), tf.int64))
    return tf.math.unsorted_segment_sum(ranks, order, tf.size(order))[: tf.size(x)]


def _argsort_keys(keys: tf.Tensor) -> tf.Tensor:
    """Like `tf.argsort`, but correct over the whole range of int64."""
    return tf.math.top_k(tf.bitwise.invert(keys), tf.size(keys)).indices


def _compute_sort_keys(x: tf.Tensor) -> tf.Tensor:
    """Returns int64 keys in the order of `x`, like the kernel's keys but signed.

    -0.0 and 0.0 share a key. Each NaN has its own key, which is above that of infinity.
    """
    if x.dtype == tf.uint64:
        return tf.bitcast(x, tf.int64) ^ tf.int64.min
    if not x.dtype.is_floating:
        return tf.cast(x, tf.int64)
    bits_dtype = get_bitcast_dtype(x.dtype)
    bits = tf.cast(tf.bitcast(x, bits_dtype), tf.int64)
    magnitude = bits & bits_dtype.max
    nan_keys = _FIRST_NAN_KEY + tf.range(tf.size(x, tf.int64))
    return tf.where(tf.math.is_nan(x), nan_keys, tf.where(bits < 0, -magnitude, magnitude))


def _rank_strings(distinct_strings: tf.Tensor) -> tf.Tensor:
    """Returns the lexicographic rank of each string.

    TensorFlow cannot compare strings, so each iteration refines the ranks by one byte.
    """
    byte_matrix = tf.strings.unicode_decode(distinct_strings, "ISO-8859-1").to_tensor(-1)

    def has_next_column(column: tf.Tensor, _ranks: tf.Tensor) -> tf.Tensor:
        return column < tf.shape(byte_matrix)[1]

    def refine_ranks(column: tf.Tensor, ranks: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        keys = ranks * _STRING_RADIX + tf.cast(byte_matrix[:, column], tf.int64)
        refined_ranks = _compute_inverse_indices(keys, ascending=True)
        return column + 1, tf.ensure_shape(refined_ranks, ranks.shape)

    initial_ranks = tf.zeros(tf.shape(distinct_strings), tf.int64)
    _, ranks = tf.while_loop(has_next_column, refine_ranks, (tf.constant(0), initial_ranks))
    return ranks


def _find_first_indices_and_counts(
    idx: tf.Tensor, size: tf.Tensor, count_dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the first index and the count of each value of `idx`, which has `size` elements."""
    counts = tf.math.unsorted_segment_sum(tf.ones([size], count_dtype), idx, size)
    nonempty_segments = tf.where(counts > 0)[:, 0]
    first_indices = tf.math.unsorted_segment_min(tf.range(size), idx, size)
    return tf.gather(first_indices, nonempty_segments), tf.gather(counts, nonempty_segments)
