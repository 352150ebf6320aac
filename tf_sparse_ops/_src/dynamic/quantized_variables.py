"""Keras variables that hold the uint8 rows of a quantized table."""

from collections.abc import Callable

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.common.quantized_tables import RowFormat
from tf_sparse_ops._src.common.table_variable import TableVariable
from tf_sparse_ops._src.dynamic.resizable_variable import ResizableVariable


class _QuantizedVariableBase(TableVariable):
    """A variable that is never trainable, and whose rows are encoded in `row_format`."""

    row_format: RowFormat

    @keras.Variable.trainable.setter
    def trainable(self, value: bool) -> None:
        """Ignores `value`, so that unfreezing the layer does not make this variable trainable."""

    def assign(self, value: TensorLike) -> tf.Tensor:
        """Raises `ValueError` for floats, which Keras would cast to uint8 if the shapes match."""
        value = tf.convert_to_tensor(value)
        if value.dtype.is_floating:
            raise ValueError(
                f"Variable {self.path} is quantized, so value must have dtype uint8; got "
                f"{value.dtype.name}. Assign the float rows to an unquantized layer, and then "
                "call its quantize method."
            )
        return super().assign(value)


class QuantizedVariable(_QuantizedVariableBase):
    """The quantized rows of a fixed table. `initializer` is a Keras initializer or the rows."""

    def __init__(
        self, initializer: str | TensorLike, row_count: int, row_format: RowFormat, name: str
    ) -> None:
        shape = row_count, row_format.row_bytes
        super().__init__(initializer, shape, "uint8", trainable=False, name=name)
        self.row_format = row_format


class ResizableQuantizedVariable(_QuantizedVariableBase, ResizableVariable):
    """The quantized rows of one shard of a dynamic table. It is initially empty."""

    def __init__(
        self, name: str, row_format: RowFormat, get_colocation_target: Callable[[], tf.Variable]
    ) -> None:
        super().__init__(name, [row_format.row_bytes], "uint8", get_colocation_target)
        self.row_format = row_format
