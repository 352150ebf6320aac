"""The `DynamicEmbeddingBag` layer."""

from __future__ import annotations

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike, get_accumulation_dtype
from tf_sparse_ops._src.common.quantized_tables import unwrap_table
from tf_sparse_ops._src.dynamic.lookup import pool_dynamic_features
from tf_sparse_ops._src.dynamic.shard import check_padding_type, get_padding_key
from tf_sparse_ops._src.dynamic.table import GrowingTable
from tf_sparse_ops._src.dynamic.table_spec import DynamicTable
from tf_sparse_ops._src.embedding.features import PooledTensor, PoolingOptions, flatten_feature
from tf_sparse_ops._src.layers import call_checks, masks, serialization
from tf_sparse_ops._src.layers.base import check_floating_dtype, register_class
from tf_sparse_ops._src.layers.dynamic_table_layer import DynamicTableLayer
from tf_sparse_ops._src.layers.large_variables import InitializerLike, WeightStore
from tf_sparse_ops._src.layers.output_specs import OutputSpecs, Shape, get_leading_shape
from tf_sparse_ops._src.layers.serialization import StoredTable


@register_class
class DynamicEmbeddingBag(DynamicTableLayer):
    """An `EmbeddingBag` for raw integer or string keys, whose table gains rows during training.

    A key without a row contributes zeros, and does not count in a mean or a maximum. Train the
    layer with one of the element-wise optimizers in `tso.optimizers`.

    >>> layer = tso.layers.DynamicEmbeddingBag(1, embeddings_initializer="ones")
    >>> layer(tf.constant([["a", "b"], ["a", "a"]]), training=True).numpy().tolist()
    [[2.0], [2.0]]
    >>> layer(tf.constant([["a", "never seen"]])).numpy().tolist(), len(layer.table)
    ([[1.0]], 2)

    Args:
        output_dim: The number of columns of the table.
        combiner: "sum", "mean", "sqrtn", "max", or `None` for no pooling.
        padding_id: An integer or string key to ignore.
        min_count: A key is admitted in the training batch in which its total number of occurrences
            reaches `min_count`.
        embeddings_initializer: A constant, `RandomUniform`, `RandomNormal` or `TruncatedNormal`.
        seed: The initial row of a key depends only on `seed` and the key. The default is the seed
            of `embeddings_initializer`.
        shards: The number of parameter servers over which the table is partitioned by key.
        **kwargs: The arguments of `keras.layers.Layer`.

    Raises:
        ValueError: If an argument is out of range, `embeddings_initializer` is not supported, or
            `dtype` is not a floating-point type.
    """

    def __init__(
        self,
        output_dim: int,
        combiner: str | None = "sum",
        padding_id: int | str | None = None,
        min_count: int = 1,
        embeddings_initializer: InitializerLike = "uniform",
        seed: int | None = None,
        shards: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_floating_dtype(self)
        self.supports_jit = False
        self.output_dim = output_dim
        self.padding_id = padding_id
        self.pooling = PoolingOptions(combiner, get_padding_key(padding_id), "skip")
        initializer = keras.initializers.get(embeddings_initializer)
        self._table_spec = DynamicTable(output_dim, min_count, initializer, seed, shards)
        self._output_specs = OutputSpecs()

    def build(self, input_shape: Shape | None = None) -> None:
        if not self.get_dynamic_tables():
            self.add_dynamic_table(self._table_spec)

    def get_dynamic_specs(self) -> dict[str | None, DynamicTable]:
        return {None: self._table_spec}

    @property
    def table(self) -> GrowingTable:
        """The dynamic table. Reading this property builds the layer."""
        if not self.get_dynamic_tables():
            self.build(None)
        return self.get_dynamic_tables()[None]

    def call(
        self, inputs: TensorLike, weights: TensorLike | None = None, training: bool | None = None
    ) -> PooledTensor:
        """Looks up the rows of the keys, and pools them over the last axis of `inputs`.

        Args:
            inputs: Dense, ragged or sparse keys, of an integer type or strings.
            weights: One weight for each key.
            training: If true and the table is trainable, new keys are admitted.

        Returns:
            The pooled rows, with a last axis of size `output_dim`.
        """
        call_checks.check_ids_not_densified({self.name: (inputs, self.pooling)})
        check_padding_type(self.name, inputs, self.padding_id)
        shards = self.table.shards
        rows = unwrap_table(shards[0].rows)
        weight_dtype = get_accumulation_dtype(rows.dtype)
        bags = flatten_feature(
            self.name, inputs, weights, self.pooling, weight_dtype, is_keyed=True
        )
        output_dtype = tf.as_dtype(self.compute_dtype)
        concatenate = False
        (pooled,) = pool_dynamic_features(
            [rows], {0: shards}, [bags], output_dtype, concatenate, training
        )
        return self._output_specs.conform_output(self.name, inputs, pooled)

    def compute_mask(self, inputs: TensorLike, mask: object = None) -> masks.Mask:
        """Returns the same mask as `EmbeddingBag.compute_mask`."""
        output_mask = masks.compute_mask(inputs, self.pooling)
        return self._output_specs.conform_output(self.name, inputs, output_mask)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*get_leading_shape(input_shape, self.pooling), self.output_dim)

    def compute_output_spec(
        self,
        inputs: keras.KerasTensor,
        weights: keras.KerasTensor | None = None,
        training: bool | None = None,
    ) -> keras.KerasTensor:
        table_shape = (None, self.output_dim)
        return self._output_specs.declare_output(
            self.name, inputs, self.pooling, table_shape, self.compute_dtype
        )

    def save_own_variables(self, store: WeightStore) -> None:
        serialization.save_layer_weights(self, store, self._list_stored_tables())

    def load_own_variables(self, store: WeightStore) -> None:
        serialization.load_layer_weights(self, store, self._list_stored_tables())

    def _list_stored_tables(self) -> list[StoredTable]:
        return [StoredTable(self.name, key="", table=self.table)]

    def get_config(self) -> dict[str, Any]:
        table_arguments = dict(vars(self._table_spec))
        del table_arguments["trainable"]  # In the config, that key belongs to the layer.
        config = {
            **super().get_config(),
            **keras.saving.serialize_keras_object(table_arguments),
            "combiner": self.pooling.combiner,
            "padding_id": self.padding_id,
        }
        table_or_spec = self.get_dynamic_tables().get(None, self._table_spec)
        if self.trainable and not table_or_spec.trainable and not self.quantization_mode:
            config["table_trainable"] = False
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> DynamicEmbeddingBag:
        config = dict(config)
        is_trainable = config.pop("table_trainable", True)
        layer = super().from_config(config)
        layer._table_spec = dataclasses.replace(layer._table_spec, trainable=is_trainable)
        # The constructor of a subclass may have built the table already.
        for table in layer.get_dynamic_tables().values():
            table.trainable &= is_trainable
        return layer
