"""The `EmbeddingBag` layer."""

from __future__ import annotations

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike, get_accumulation_dtype
from tf_sparse_ops._src.common.quantized_tables import unwrap_table
from tf_sparse_ops._src.embedding.features import PooledTensor, PoolingOptions, flatten_feature
from tf_sparse_ops._src.embedding.pooling import pool_features
from tf_sparse_ops._src.layers import call_checks, masks
from tf_sparse_ops._src.layers.base import (
    ConstraintLike,
    RegularizerLike,
    check_floating_dtype,
    register_class,
)
from tf_sparse_ops._src.layers.large_variables import InitializerLike
from tf_sparse_ops._src.layers.output_specs import OutputSpecs, Shape, get_leading_shape
from tf_sparse_ops._src.layers.quantizable_layer import QuantizableLayer


@register_class
class EmbeddingBag(QuantizableLayer, keras.layers.Embedding):
    """An `Embedding` that pools over the last axis of its ids. See `tso.embedding_bag`.

    Call it on ids and, optionally, their weights. Under a mixed-precision policy only the pooled
    output is cast.

    >>> ids = keras.Input((None,), dtype="int64", ragged=True)
    >>> model = keras.Model(ids, tso.layers.EmbeddingBag(1000, 8, combiner="mean")(ids))
    >>> model(tf.ragged.constant([[1, 2], [], [999]])).shape
    TensorShape([3, 8])

    Args:
        input_dim: The number of rows of the table.
        output_dim: The number of columns of the table.
        combiner: "sum", "mean", "sqrtn", "max", or `None` for no pooling.
        padding_id: An id to ignore.
        out_of_range: "error" or "skip", for an id outside `[0, input_dim)`.
        embeddings_initializer: As in `keras.layers.Embedding`.
        embeddings_regularizer: As in `keras.layers.Embedding`.
        embeddings_constraint: As in `keras.layers.Embedding`.
        mask_zero: If true, `padding_id` is 0.
        **kwargs: The other arguments of `keras.layers.Embedding`, such as `weights`, `lora_rank`,
            `dtype` and `name`.

    Raises:
        ValueError: If a pooling option is invalid, `mask_zero` conflicts with `padding_id`, or
            `dtype` is not a floating-point type.
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        combiner: str | None = "sum",
        padding_id: int | None = None,
        out_of_range: str = "error",
        *,
        embeddings_initializer: InitializerLike = "uniform",
        embeddings_regularizer: RegularizerLike = None,
        embeddings_constraint: ConstraintLike = None,
        mask_zero: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            input_dim,
            output_dim,
            embeddings_initializer=embeddings_initializer,
            embeddings_regularizer=embeddings_regularizer,
            embeddings_constraint=embeddings_constraint,
            mask_zero=mask_zero,
            **kwargs,
        )
        check_floating_dtype(self)
        if mask_zero and padding_id not in (None, 0):
            raise ValueError(
                f"With mask_zero=True, padding_id must be 0 or None; got padding_id={padding_id}."
            )
        self.pooling = PoolingOptions(combiner, 0 if mask_zero else padding_id, out_of_range)
        self._output_specs = OutputSpecs()

    def build(self, input_shape: Shape | None = None) -> None:
        super().build()

    def quantized_build(
        self,
        input_shape: tuple[int, int],
        mode: str,
        config: keras.quantizers.QuantizationConfig | None = None,
    ) -> None:
        # Keras passes the shape of the table as `input_shape`.
        self._embeddings = self.add_fixed_table(
            "embeddings",
            input_shape,
            initializer=self.embeddings_initializer,
            regularizer=self.embeddings_regularizer,
            constraint=self.embeddings_constraint,
        )

    def get_fixed_table_attributes(self) -> list[str]:
        return ["_embeddings"]

    def call(self, inputs: TensorLike, weights: TensorLike | None = None) -> PooledTensor:
        """Looks up the rows of the ids, and pools them over the last axis of `inputs`.

        Args:
            inputs: Dense, ragged or sparse ids.
            weights: One weight for each id.

        Returns:
            The pooled rows, with a last axis of size `output_dim`.
        """
        call_checks.check_ids_not_densified({self.name: (inputs, self.pooling)})
        table = unwrap_table(self.embeddings)
        weight_dtype = get_accumulation_dtype(table.dtype)
        bags = flatten_feature(self.name, inputs, weights, self.pooling, weight_dtype)
        (pooled,) = pool_features([table], [bags], tf.as_dtype(self.compute_dtype))
        return self._output_specs.conform_output(self.name, inputs, pooled)

    def compute_mask(self, inputs: TensorLike, mask: object = None) -> masks.Mask:
        """Masks padding and missing sparse entries, unless each example is pooled to one row."""
        output_mask = masks.compute_mask(inputs, self.pooling)
        return self._output_specs.conform_output(self.name, inputs, output_mask)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*get_leading_shape(input_shape, self.pooling), self.output_dim)

    def compute_output_spec(
        self, inputs: keras.KerasTensor, weights: keras.KerasTensor | None = None
    ) -> keras.KerasTensor:
        table_shape = (self.input_dim, self.output_dim)
        return self._output_specs.declare_output(
            self.name, inputs, self.pooling, table_shape, self.compute_dtype
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **dataclasses.asdict(self.pooling)}
