"""The `SparseDense` layer."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import cast
from tf_sparse_ops._src.common.framework_internals import keras_internals
from tf_sparse_ops._src.common.quantized_tables import QuantizedTable, unwrap_table
from tf_sparse_ops._src.common.sparse_tensors import flatten_leading_axes, restore_leading_axes
from tf_sparse_ops._src.common.variables import unwrap_variable
from tf_sparse_ops._src.embedding.quantized_matmul import (
    multiply_dense_by_quantized,
    multiply_sparse_by_quantized,
)
from tf_sparse_ops._src.layers.base import ConstraintLike, RegularizerLike, register_class
from tf_sparse_ops._src.layers.large_variables import InitializerLike
from tf_sparse_ops._src.layers.quantizable_layer import QuantizableLayer
from tf_sparse_ops._src.ops.matmul import binary_sparse_dense_matmul, sparse_dense_matmul


@register_class
class SparseDense(QuantizableLayer, keras.layers.Dense):
    """A `Dense` for a `SparseTensor` of rank 2 or more, at a cost proportional to its entries.

    The gradient of the kernel is an `IndexedSlices`. Declare the input with
    `keras.Input(sparse=True)`, since Keras converts the data of any other `Input` to dense.

    >>> model = keras.Sequential([keras.Input((10**6,), sparse=True), tso.layers.SparseDense(8)])
    >>> model(tf.SparseTensor([[0, 17], [1, 999_999]], [1.0, 1.0], [2, 10**6])).shape
    TensorShape([2, 8])

    Args:
        units: The size of the last axis of the output.
        activation: As in `keras.layers.Dense`.
        use_bias: As in `keras.layers.Dense`.
        binary: If true, treat each stored entry of a sparse input, and each nonzero element of a
            dense input, as 1.
        kernel_initializer: As in `keras.layers.Dense`.
        bias_initializer: As in `keras.layers.Dense`.
        kernel_regularizer: As in `keras.layers.Dense`.
        bias_regularizer: As in `keras.layers.Dense`.
        kernel_constraint: As in `keras.layers.Dense`.
        bias_constraint: As in `keras.layers.Dense`.
        **kwargs: The other arguments of `keras.layers.Dense`, such as `lora_rank`, `dtype` and
            `name`.
    """

    def __init__(
        self,
        units: int,
        activation: str | Callable[[tf.Tensor], tf.Tensor] | None = None,
        use_bias: bool = True,
        binary: bool = False,
        *,
        kernel_initializer: InitializerLike = "glorot_uniform",
        bias_initializer: InitializerLike = "zeros",
        kernel_regularizer: RegularizerLike = None,
        bias_regularizer: RegularizerLike = None,
        kernel_constraint: ConstraintLike = None,
        bias_constraint: ConstraintLike = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            units,
            activation,
            use_bias,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer,
            kernel_regularizer=kernel_regularizer,
            bias_regularizer=bias_regularizer,
            kernel_constraint=kernel_constraint,
            bias_constraint=bias_constraint,
            **kwargs,
        )
        self.binary = binary

    def quantized_build(
        self,
        input_shape: tuple[int, int],
        mode: str,
        config: keras.quantizers.QuantizationConfig | None = None,
    ) -> None:
        # Keras passes the shape of the kernel as `input_shape`.
        self._kernel = self.add_fixed_table(
            "kernel",
            input_shape,
            initializer=self.kernel_initializer,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
        )

    def get_fixed_table_attributes(self) -> list[str]:
        return ["_kernel"]

    def call(self, inputs: tf.SparseTensor | tf.Tensor, training: bool | None = None) -> tf.Tensor:
        """Computes `activation(inputs @ kernel + bias)`.

        Args:
            inputs: A sparse or dense tensor of rank 2 or more.
            training: Unused.

        Returns:
            A dense tensor with the leading axes of `inputs`, and a last axis of size `units`.
        """
        if isinstance(inputs, tf.SparseTensor):
            outputs = self._multiply_sparse(inputs)
        else:
            outputs = self._multiply_dense(inputs)
        if self.bias is not None:
            outputs += cast(unwrap_variable(self.bias), outputs.dtype)
        outputs = cast(outputs, tf.as_dtype(self.compute_dtype))
        return outputs if self.activation is None else self.activation(outputs)

    def _multiply_sparse(self, inputs: tf.SparseTensor) -> tf.Tensor:
        kernel = unwrap_table(self.kernel)
        matrix = flatten_leading_axes(inputs, f"the input of {self.name}")
        if isinstance(kernel, QuantizedTable):
            product = multiply_sparse_by_quantized(matrix, kernel, self.binary, self.name)
        elif self.binary:
            product = binary_sparse_dense_matmul(matrix, kernel)
        else:
            product = sparse_dense_matmul(cast(matrix, kernel.dtype), kernel)
        return restore_leading_axes(product, inputs)

    def _multiply_dense(self, inputs: tf.Tensor) -> tf.Tensor:
        kernel = unwrap_table(self.kernel)
        values = cast(tf.cast(inputs, tf.bool) if self.binary else inputs, kernel.dtype)
        if isinstance(kernel, QuantizedTable):
            return multiply_dense_by_quantized(values, kernel)
        return keras.ops.matmul(values, kernel)

    def compute_output_spec(
        self, inputs: keras.KerasTensor, training: bool | None = None
    ) -> keras.KerasTensor:
        producer = keras_internals.get_producing_operation(inputs)
        if isinstance(producer, keras.layers.InputLayer) and not inputs.sparse:
            warnings.warn(
                f"The Input of layer '{self.name}' has sparse=False, so Keras will convert sparse "
                f"data to dense. Declare it as keras.Input({inputs.shape[1:]}, sparse=True).",
                stacklevel=2,
            )
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "binary": self.binary}
