"""Runs the forward bag ops, `EmbeddingBags` and `QuantizedBags`.

Besides the pooled rows, a forward op can output the tensors that its gradient needs, so that no
backward op reads a table. `common/backward.py` gives the reasons.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common import backward
from tf_sparse_ops._src.common.dtypes import get_accumulation_dtype
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.common.quantized_tables import QuantizedTable, Table, get_storage
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.common.variables import get_table_input
from tf_sparse_ops._src.embedding.features import Bags
from tf_sparse_ops._src.embedding.op_arguments import BagCall, encode_row_formats


class ForwardOutputs(NamedTuple):
    """The outputs of a forward op, or their cotangents.

    Attributes:
        pooled: A matrix `[bag_count, width]` for each feature, or one concatenated matrix.
        shapes: The shape of each table, or empty if the op saved no shapes.
        rows: Maps a feature index to the table row of each of its ids, if the op saved them.
    """

    pooled: Sequence[Gradient]
    shapes: Sequence[Gradient]
    rows: Mapping[int, Gradient]

    @classmethod
    def from_op(cls, op: tf.Operation, flat_outputs: Sequence[Gradient]) -> "ForwardOutputs":
        """Groups `flat_outputs`, which has one element for each output of `op`."""
        remaining = iter(flat_outputs)
        pooled = list(itertools.islice(remaining, op.get_attr("num_outputs")))
        shapes = list(itertools.islice(remaining, op.get_attr("num_shapes")))
        rows = {feature_index: next(remaining) for feature_index in op.get_attr("row_features")}
        return cls(pooled, shapes, rows)


class ForwardCall(NamedTuple):
    """The arguments of a forward op.

    Attributes:
        call: The tables and features.
        output_dtype: The dtype of the pooled rows.
        saves_shapes: Whether to output the table shapes, which every gradient needs.
        row_features: The indices of the features whose rows to output, for their weight gradients.
    """

    call: BagCall
    output_dtype: tf.DType
    saves_shapes: bool
    row_features: list[int]

    @classmethod
    def from_tables(
        cls, tables: Sequence[Table], features: Sequence[Bags], dtype: tf.DType, concatenate: bool
    ) -> "ForwardCall":
        """Returns a call that saves only the tensors that a gradient may need.

        The op pools into `dtype` if that has the accumulation dtype of the tables. Otherwise it
        pools into the dtype of the tables, and the caller must cast the result.
        """
        table_inputs = [get_table_input(get_storage(table)) for table in tables]
        formats = [table.format for table in tables if isinstance(table, QuantizedTable)]
        call = BagCall(table_inputs, features, tables[0].dtype, concatenate, formats=formats)
        if get_accumulation_dtype(dtype) != get_accumulation_dtype(call.dtype):
            dtype = call.dtype
        weights = {i: bags.weights for i, bags in enumerate(features) if bags.weights is not None}
        saves_shapes = backward.may_differentiate([*table_inputs, *weights.values()])
        row_features = [i for i in weights if backward.may_differentiate([weights[i]])]
        return cls(call, dtype, saves_shapes, row_features)

    def encode_arguments(self) -> dict[str, Any]:
        """Returns the keyword arguments that every raw forward op takes."""
        call = self.call
        return dict(
            call.encode_arguments(),
            T=call.dtype,
            Tout=self.output_dtype,
            num_outputs=1 if call.concatenate else len(call.features),
            num_shapes=len(call.tables) if self.saves_shapes else 0,
            row_features=self.row_features,
            num_rows=len(self.row_features),
        )

    def run_op(self, name: str | None = None) -> ForwardOutputs:
        """Runs `QuantizedBags` if the tables are quantized, otherwise `EmbeddingBags`."""
        arguments = self.encode_arguments()
        if self.call.formats:
            format_attrs = encode_row_formats(self.call.formats)
            outputs = kernels.sparse_ops_quantized_bags(**arguments, **format_attrs, name=name)
        else:
            outputs = kernels.sparse_ops_embedding_bags(**arguments, name=name)
        rows = dict(zip(self.row_features, outputs.rows, strict=True))
        return ForwardOutputs(outputs.pooled, outputs.shapes, rows)

    def track_usage(self, pooled: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Returns `pooled`, wrapped if an eager gradient must detect which outputs are unused."""
        if self.saves_shapes and len(pooled) > 1 and tf.executing_eagerly():
            return list(map(backward.track_usage, pooled))
        return pooled
