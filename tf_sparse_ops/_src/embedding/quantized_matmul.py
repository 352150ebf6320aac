"""Matrix products whose right operand is quantized, computed with the bag ops."""

import tensorflow as tf

from tf_sparse_ops._src.common.assertions import assert_true
from tf_sparse_ops._src.common.dtypes import cast
from tf_sparse_ops._src.common.quantized_tables import QuantizedTable
from tf_sparse_ops._src.embedding.features import Bags, PoolingOptions
from tf_sparse_ops._src.embedding.pooling import pool_features

_ELEMENTS_PER_BLOCK = 2**20  # Limits the memory for the decoded rows of a dense product.


def multiply_sparse_by_quantized(
    a: tf.SparseTensor, b: QuantizedTable, binary: bool, name: str
) -> tf.Tensor:
    """Computes `a @ b` by pooling the column indices of each row of `a` as one bag.

    Args:
        a: A sparse matrix.
        b: The quantized matrix.
        binary: Whether to treat each stored value of `a` as 1.
        name: The name of the layer in error messages.

    Returns:
        The float32 product.
    """
    column_count, row_count = a.dense_shape[1], b.rows.shape[0]
    message = f"{name}: inputs.shape[-1] must equal kernel.shape[0] = {row_count}; got"
    ids = assert_true(tf.equal(column_count, row_count), a.indices[:, 1], message, column_count)
    weights = None if binary else cast(a.values, b.dtype)
    bags = Bags(name, PoolingOptions(), "sparse", ids, (a.indices, a.dense_shape), weights)
    (product,) = pool_features([b], [bags], b.dtype)
    return tf.ensure_shape(product, [a.shape[0], b.format.width])


def multiply_dense_by_quantized(a: tf.Tensor, b: QuantizedTable) -> tf.Tensor:
    """Computes `a @ b` in float32, decoding one block of the rows of `b` at a time."""
    row_count = b.rows.shape[0]
    rows_per_block = max(_ELEMENTS_PER_BLOCK // b.format.width, 1)
    product = tf.zeros([], b.dtype)
    for start in range(0, row_count, rows_per_block):
        end = min(start + rows_per_block, row_count)
        # Without this dependency, a graph would decode all blocks concurrently.
        with tf.control_dependencies([product]):
            ids = tf.range(start, end, dtype=tf.int64)
            bags = Bags("rows", PoolingOptions(), "dense", ids, (), None)
            (block,) = pool_features([b], [bags], b.dtype)
        product += tf.matmul(a[..., start : start + rows_per_block], block)
    return product
