"""Encodes features as the inputs and attrs of a bag op, and decodes them from an existing op.

cc/ops/bag_features.h decodes the same representation in C++.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common.quantized_tables import RowFormat
from tf_sparse_ops._src.embedding.features import LAYOUTS, Bags, PoolingOptions

QUANTIZED_BAGS = "SparseOps>QuantizedBags"

# The list attrs that have one element for each feature, in the order of `_encode_feature_attrs`.
_FEATURE_ATTRS = (
    "feature_names",
    "layouts",
    "combiners",
    "feature_tables",
    "weighted",
    "padded",
    "padding_ids",
    "skip_out_of_range",
)


class BagCall(NamedTuple):
    """The arguments that the forward and backward bag ops have in common.

    Attributes:
        tables: Matrices or resource handles. For a backward op, the shapes of the tables.
        features: The features, whose `table` is an index into `tables`.
        dtype: The dtype of the tables.
        concatenate: Whether one output holds the results of all features along its last axis.
        grads: If decoded from a backward op, its input `grads`: the cotangents of the pooled rows.
        rows: If decoded from `BagWeightsGrad`, its input `rows`, which the forward op saved.
        formats: The row format of each table if the tables are quantized, otherwise empty.
    """

    tables: Sequence[tf.Tensor]
    features: Sequence[Bags]
    dtype: tf.DType
    concatenate: bool
    grads: Sequence[tf.Tensor] = ()
    rows: Sequence[tf.Tensor] = ()
    formats: Sequence[RowFormat] = ()

    @classmethod
    def from_op(cls, op: tf.Operation) -> "BagCall":
        """Decodes the inputs and attrs of a forward or backward bag op."""
        inputs = iter(op.inputs)
        tables = list(itertools.islice(inputs, len(op.get_attr("Ttables"))))
        features = _decode_features(op, inputs)
        grads = list(itertools.islice(inputs, op.get_attr("num_outputs")))
        return cls(
            tables,
            features,
            dtype=op.get_attr("T"),
            concatenate=op.get_attr("concatenate"),
            grads=grads,
            rows=list(inputs),
            formats=decode_row_formats(op) if op.type == QUANTIZED_BAGS else (),
        )

    def encode_arguments(self) -> dict[str, Any]:
        """Returns the keyword arguments that every raw bag op takes."""
        attr_values = map(list, zip(*map(_encode_feature_attrs, self.features), strict=True))
        feature_inputs = map(_list_feature_inputs, self.features)
        return dict(
            zip(_FEATURE_ATTRS, attr_values, strict=True),
            tables=self.tables,
            features=list(itertools.chain.from_iterable(feature_inputs)),
            concatenate=self.concatenate,
        )

    def get_weight_input_indices(self) -> dict[int, int]:
        """Maps the index of each weighted feature to the index of its weights in the op inputs."""
        input_indices = {}
        input_count = len(self.tables)
        for feature_index, bags in enumerate(self.features):
            input_count += len(_list_feature_inputs(bags))
            if bags.weights is not None:
                input_indices[feature_index] = input_count - 1
        return input_indices


def encode_row_formats(formats: Sequence[RowFormat]) -> dict[str, list[int]]:
    """Returns the attrs `bits` and `widths`."""
    return {
        "bits": [row_format.bits for row_format in formats],
        "widths": [row_format.width for row_format in formats],
    }


def decode_row_formats(op: tf.Operation) -> list[RowFormat]:
    """Returns the row format of each table of `op`, or an empty list if none is quantized."""
    bits = op.get_attr("bits")
    return list(map(RowFormat, bits, op.get_attr("widths"))) if any(bits) else []


def _encode_feature_attrs(bags: Bags) -> tuple[str, str, str, int, bool, bool, int, bool]:
    """Returns the feature's element of each attr in `_FEATURE_ATTRS`."""
    pooling = bags.pooling
    return (
        bags.name,
        bags.layout,
        pooling.combiner or "sum",
        bags.table_index,
        bags.weights is not None,
        pooling.padding_id is not None,
        int(pooling.padding_id or 0),
        pooling.out_of_range == "skip",
    )


def _list_feature_inputs(bags: Bags) -> tuple[tf.Tensor, ...]:
    if bags.weights is None:
        return (bags.ids, *bags.partition)
    return (bags.ids, *bags.partition, bags.weights)


def _decode_features(op: tf.Operation, inputs: Iterator[tf.Tensor]) -> list[Bags]:
    """Returns the features of `op`, and advances `inputs` past their tensors."""
    features = []
    for attrs in zip(*map(op.get_attr, _FEATURE_ATTRS), strict=True):
        name, layout, combiner = map(tf.compat.as_str, attrs[:3])
        table_index, is_weighted, is_padded, padding_id, skips_out_of_range = attrs[3:]
        pooling = PoolingOptions(
            combiner,
            padding_id=padding_id if is_padded else None,
            out_of_range="skip" if skips_out_of_range else "error",
        )
        ids = next(inputs)
        partition = tuple(itertools.islice(inputs, LAYOUTS.index(layout)))
        weights = next(inputs) if is_weighted else None
        features.append(Bags(name, pooling, layout, ids, partition, weights, table_index))
    return features
