"""The specs of the fixed tables and the features of a collection, and their serialization."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras

from tf_sparse_ops._src.dynamic.table_spec import DynamicTable
from tf_sparse_ops._src.layers.base import ConstraintLike, RegularizerLike
from tf_sparse_ops._src.layers.large_variables import InitializerLike

# The arguments that `DynamicTable` has and `Table` does not.
_DYNAMIC_ARGUMENTS = {"min_count", "seed", "shards"}


@dataclasses.dataclass(frozen=True)
class Table:
    """A table of an `EmbeddingBagCollection`, with one row for each id in `[0, input_dim)`.

    >>> items = tso.layers.Table(100_000, 32, embeddings_regularizer="l2")

    Args:
        input_dim: The number of rows.
        output_dim: The number of columns.
        embeddings_initializer: As in `keras.layers.Embedding`.
        embeddings_regularizer: As in `keras.layers.Embedding`.
        embeddings_constraint: As in `keras.layers.Embedding`.
        trainable: If false, the table is frozen, even after `layer.trainable = True`.

    Raises:
        ValueError: If `input_dim` or `output_dim` is not positive.
    """

    input_dim: int
    output_dim: int
    embeddings_initializer: InitializerLike = "uniform"
    embeddings_regularizer: RegularizerLike = None
    embeddings_constraint: ConstraintLike = None
    trainable: bool = True

    def __post_init__(self) -> None:
        if min(self.input_dim, self.output_dim) < 1:
            raise ValueError(
                "input_dim and output_dim must be positive; got "
                f"input_dim={self.input_dim}, output_dim={self.output_dim}."
            )


@dataclasses.dataclass(frozen=True)
class Feature:
    """A feature of an `EmbeddingBagCollection`: the table that it reads, and its pooling options.

    >>> history = tso.layers.Feature("items", combiner="mean", padding_id=-1)

    Args:
        table: The name of a table of the collection.
        combiner: "sum", "mean", "sqrtn", "max", or `None` for no pooling.
        padding_id: An id to ignore. For a `DynamicTable` it may be a string.
        out_of_range: "error" or "skip". A `DynamicTable` always skips a key that has no row.
    """

    table: str
    combiner: str | None = "sum"
    padding_id: int | str | None = None
    out_of_range: str = "error"


def convert_table_spec(
    name: str, table: Table | DynamicTable | Mapping[str, Any]
) -> Table | DynamicTable:
    """Returns the spec that `table` describes, with its regularizer resolved."""
    if isinstance(table, Mapping):
        if "input_dim" not in table and not _DYNAMIC_ARGUMENTS & table.keys():
            raise ValueError(
                f"Table '{name}' needs input_dim; got the arguments {list(table)}. For a table "
                "that takes raw keys, pass a DynamicTable."
            )
        table = Table(**table) if "input_dim" in table else DynamicTable(**table)
    if isinstance(table, DynamicTable):
        return table
    # Not left to `build`, which may run in a temporary graph: an L1 regularizer holds a tensor.
    regularizer = keras.regularizers.get(table.embeddings_regularizer)
    return dataclasses.replace(table, embeddings_regularizer=regularizer)


def serialize_specs(specs: Mapping[str, Table | DynamicTable | Feature]) -> list[dict[str, Any]]:
    """Returns a list, since not every file format preserves the order of a dict."""
    named_specs = [{"name": name, **vars(spec)} for name, spec in specs.items()]
    return keras.saving.serialize_keras_object(named_specs)


def deserialize_specs(serialized_specs: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    named_specs = map(dict, keras.saving.deserialize_keras_object(serialized_specs))
    return {spec.pop("name"): spec for spec in named_specs}
