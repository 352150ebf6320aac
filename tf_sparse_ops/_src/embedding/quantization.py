"""Quantizes the rows of a table. cc/core/sparse/quantized_rows.h defines the row format."""

import tensorflow as tf

from tf_sparse_ops._src.common.dispatch import is_on_cpu
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.common.variables import get_table_input


def quantize_rows(table: tf.Variable | tf.Tensor, bits: int) -> tf.Tensor:
    """Encodes each row of `table` as codes, a scale and an offset.

    Args:
        table: A floating-point matrix.
        bits: The size of a code: 8 or 4.

    Returns:
        A uint8 matrix `[row_count, bytes_per_row]`.

    Raises:
        tf.errors.InvalidArgumentError: If a row is not finite, or exceeds the range of the format.
    """
    table_input = get_table_input(table) if is_on_cpu(table) else tf.convert_to_tensor(table)
    return kernels.sparse_ops_quantize_rows(table_input, bits)
