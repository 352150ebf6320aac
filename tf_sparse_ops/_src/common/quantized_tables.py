"""Quantized tables: uint8 matrices in which each row holds codes, a scale and an offset.

quantize.h in cc/core defines the layout of a row.
"""

import dataclasses
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.common.variables import unwrap_variable

# The bits per code for each quantization mode of Keras.
QUANTIZATION_BITS = {"int8": 8, "int4": 4}


class RowFormat(NamedTuple):
    """The layout of a quantized row."""

    bits: int  # Per code.
    width: int  # The number of columns after decoding.

    @property
    def code_bytes(self) -> int:
        """The size of the codes, rounded up to whole bytes."""
        return (self.width * self.bits + 7) // 8

    @property
    def scale_dtype(self) -> tf.DType:
        """The dtype of the scale and the offset."""
        return tf.float32 if self.bits == 8 else tf.float16

    @property
    def row_bytes(self) -> int:
        """The total size of the codes, the scale and the offset."""
        return self.code_bytes + 2 * self.scale_dtype.size


@dataclasses.dataclass(frozen=True)
class QuantizedTable:
    """Quantized rows, which a lookup accepts instead of a float32 table."""

    rows: tf.Variable | tf.Tensor
    format: RowFormat

    dtype = tf.float32


Table: TypeAlias = tf.Variable | tf.Tensor | QuantizedTable


def unwrap_table(table: TensorLike) -> Table:
    """Like `unwrap_variable`, but returns a `QuantizedTable` if `table` has a `row_format`."""
    row_format = getattr(table, "row_format", None)
    storage = unwrap_variable(table)
    return storage if row_format is None else QuantizedTable(storage, row_format)


def get_storage(table: Table) -> tf.Variable | tf.Tensor:
    """Returns the variable or tensor that stores the rows of `table`."""
    return table.rows if isinstance(table, QuantizedTable) else table
