"""The public function `tso.embedding_bag`."""

from __future__ import annotations

from tf_sparse_ops._src.common.dtypes import FLOAT_DTYPES, TensorLike, cast, get_accumulation_dtype
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.quantized_tables import unwrap_table
from tf_sparse_ops._src.embedding.features import PooledTensor, PoolingOptions, flatten_feature
from tf_sparse_ops._src.embedding.partitioned_tables import pool_partitioned_table
from tf_sparse_ops._src.embedding.pooling import pool_features


@tf_internals.disable_autograph
def embedding_bag(
    table: TensorLike,
    ids: TensorLike,
    weights: TensorLike | None = None,
    combiner: str | None = "sum",
    padding_id: int | None = None,
    out_of_range: str = "error",
    name: str | None = None,
) -> PooledTensor:
    """Looks up each bag of ids in `table` and pools its rows. An empty bag gives zeros.

    The gradient of `table` is `IndexedSlices` with one slice for each distinct row.

    >>> table = [[1.0], [10.0], [100.0]]
    >>> tso.embedding_bag(table, tf.ragged.constant([[1, 2], [], [2]])).numpy().tolist()
    [[110.0], [0.0], [100.0]]
    >>> tso.embedding_bag(table, [[1, 2, -1]], combiner="mean", padding_id=-1).numpy().tolist()
    [[55.0]]

    Args:
        table: A floating-point matrix: a variable, a tensor, or a variable partitioned over
            parameter servers, each of which then pools its own rows. The table of a quantized layer
            is treated as float32.
        ids: Integers, as a `RaggedTensor`, a `SparseTensor` or a dense tensor. The last axis is
            pooled, and the other axes are kept. In a vector, each id is a separate bag.
        weights: A factor for each id, with the same tensor type and structure as `ids`.
        combiner: "sum"; "mean", which divides by the sum of the weights; "sqrtn", which divides by
            the square root of the sum of their squares; "max", the element-wise maximum, which
            takes no weights; or `None`, which keeps the last axis. A divisor of 0 gives zeros.
        padding_id: An id that is ignored. It need not be a valid row index.
        out_of_range: "error", or "skip" to ignore ids that are not valid row indices.
        name: A name for the op, and for the feature in error messages.

    Returns:
        The pooled rows, in the dtype of `table`, with the kept axes of `ids` followed by the table
        width. A `RaggedTensor` if a kept axis is ragged, otherwise a dense tensor.

    Raises:
        TypeError: If `table` is not floating-point, or `ids` is not numeric.
        ValueError: If `combiner`, `padding_id` or `out_of_range` is invalid, the rank of `ids` is
            unknown, the tensor type or static shape of `weights` differs from that of `ids`, or
            `weights` is given with `combiner="max"`.
        tf.errors.InvalidArgumentError: If an id is out of range and `out_of_range` is "error", or
            the structure of `weights` differs from that of `ids` at run time. XLA checks neither.
    """
    is_partitioned = isinstance(table, tf_internals.ShardedVariable)
    if not is_partitioned:
        table = unwrap_table(table)
    if table.dtype not in FLOAT_DTYPES:
        raise TypeError(f"table must have a floating-point dtype; got {table.dtype.name}.")
    pooling = PoolingOptions(combiner, padding_id, out_of_range)
    bags = flatten_feature(
        name or "ids", ids, weights, pooling, get_accumulation_dtype(table.dtype)
    )
    if is_partitioned:
        pooled = pool_partitioned_table(table.variables, bags)
        return bags.restore_shape(cast(pooled, table.dtype))
    return pool_features([table], [bags], table.dtype, name=name)[0]
