"""Supports the backward ops in graphs that older releases stored.

Those `EmbeddingBagsGrad` and `StatelessBagsGrad` ops may take the tables as inputs, and read from
them the rows for the weight gradients. Current backward ops take table shapes and saved rows.
"""

import collections

import tensorflow as tf

from tf_sparse_ops._src.common import backward
from tf_sparse_ops._src.embedding.op_arguments import BagCall


def get_table_shapes(call: BagCall) -> list[tf.Tensor]:
    """Returns the table shapes of a backward op, whether its inputs are shapes or tables."""
    return [
        table_input if table_input.dtype == tf.int64 else backward.get_table_shape(table_input)
        for table_input in call.tables
    ]


class TableInputs:
    """Reads rows from the table inputs of a stored backward op, and collects their gradients."""

    def __init__(self, call: BagCall, shapes: list[tf.Tensor]) -> None:
        self._call = call
        self._shapes = shapes
        self._row_gradients: dict[int, list[tuple[tf.Tensor, tf.Tensor]]]
        self._row_gradients = collections.defaultdict(list)

    def gather_rows(self, table_index: int, ids: tf.Tensor) -> tf.Tensor:
        table = self._call.tables[table_index]
        if table.dtype == tf.resource:
            return tf.raw_ops.ResourceGather(resource=table, indices=ids, dtype=self._call.dtype)
        return tf.gather(table, ids)

    def add_row_gradients(self, table_index: int, ids: tf.Tensor, values: tf.Tensor) -> None:
        self._row_gradients[table_index].append((ids, values))

    def make_table_gradients(self) -> dict[int, tf.IndexedSlices]:
        """Returns the concatenation of the added row gradients, by table index."""
        gradients = {}
        for i, parts in self._row_gradients.items():
            ids, values = zip(*parts, strict=True)
            gradients[i] = backward.make_table_gradient(
                self._call.tables[i], self._shapes[i], tf.concat(ids, 0), tf.concat(values, 0)
            )
        return gradients
