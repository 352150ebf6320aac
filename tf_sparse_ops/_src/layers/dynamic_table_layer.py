"""The base class of layers that own dynamic tables."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.quantized_tables import RowFormat
from tf_sparse_ops._src.common.variables import list_replica_variables, unwrap_variable
from tf_sparse_ops._src.dynamic.quantized_variables import ResizableQuantizedVariable
from tf_sparse_ops._src.dynamic.shard import VARIABLE_NAMES
from tf_sparse_ops._src.dynamic.table import GrowingTable
from tf_sparse_ops._src.dynamic.table_spec import DynamicTable
from tf_sparse_ops._src.dynamic.table_storage import check_stored_variable
from tf_sparse_ops._src.layers.quantizable_layer import (
    QuantizableLayer,
    get_strategy_scope,
    quantize_table_rows,
)

# Precedes a variable's name in the name of its attribute, which is also its checkpoint key.
_ATTRIBUTE_PREFIX = "_dynamic_"


class DynamicTableLayer(QuantizableLayer):
    """Creates dynamic tables, and exposes their variables to Keras and to checkpoints.

    Tables are identified by name. The only table of a layer may have the name None.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Bypasses Keras's attribute tracking, which would add the tables to checkpoints.
        self.__dict__["_dynamic_tables"] = {}

    def get_dynamic_specs(self) -> Mapping[str | None, DynamicTable]:
        """Returns the spec of each dynamic table by name, whether or not the layer is built."""
        raise NotImplementedError

    def get_dynamic_tables(self) -> Mapping[str | None, GrowingTable]:
        """Returns the tables that `add_dynamic_table` has created, by name."""
        return self._dynamic_tables

    def add_dynamic_table(self, spec: DynamicTable, name: str | None = None) -> GrowingTable:
        """Creates an empty table, which is quantized if the layer's dtype policy is."""
        dtype = self._prepare_row_format(spec.output_dim) or self.variable_dtype
        table = GrowingTable(spec, name or self.name, dtype, _get_variable_prefix(name))
        self._dynamic_tables[name] = table
        for shard in table.shards:
            self._track_table(shard.rows)
        for variable in table.variables:
            # `tf.train.Checkpoint` follows a layer's attributes, but not its lists of variables.
            setattr(self, _ATTRIBUTE_PREFIX + variable.name, variable)
        table.check_restored_shards()  # Setting the attributes may have run a deferred restore.
        table.trainable = self.trainable and spec.trainable
        return table

    def rematerialized_call(
        self, layer_call: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Callable[..., Any]:
        """Ignores a `RematScope`, which saves no memory here and drops `training` in a graph."""
        if self.get_dynamic_specs():
            return layer_call
        return super().rematerialized_call(layer_call, *args, **kwargs)

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        """Returns the child that checkpoint key `name` restores, after checking the shard count."""
        for table_name, spec in self.get_dynamic_specs().items():
            prefix = _ATTRIBUTE_PREFIX + _get_variable_prefix(table_name)
            if name.startswith(prefix):
                variable_name = name.removeprefix(prefix)
                check_stored_variable(table_name or self.name, spec.shards, variable_name)
        return super()._lookup_dependency(name, cached_dependencies)

    def _quantize_tables(self, mode: str | None) -> dict[str, keras.Variable]:
        """Also quantizes the dynamic tables, in place, once every conversion has succeeded."""
        replacements = super()._quantize_tables(mode)
        conversions = [
            (table, *_quantize_snapshot(table, row_format))
            for table in self._dynamic_tables.values()
            if (row_format := self._select_row_format(mode, table.spec.output_dim))
        ]
        for table, row_variables, values in conversions:
            table.replace(values, quantized_rows=row_variables)
            replacements |= {_ATTRIBUTE_PREFIX + rows.name: rows for rows in row_variables}
        return replacements


def _get_variable_prefix(table_name: str | None) -> str:
    return f"{table_name}_" if table_name else ""


def _quantize_snapshot(
    table: GrowingTable, row_format: RowFormat
) -> tuple[list[ResizableQuantizedVariable], list[tf.Tensor]]:
    """Returns an empty row variable for each shard, and the values for `GrowingTable.replace`."""
    row_variables = []
    values = table.take_snapshot()
    for shard_index, shard in enumerate(table.shards):
        rows_index = shard_index * len(VARIABLE_NAMES)  # The rows are a shard's first variable.
        values[rows_index] = quantize_table_rows(values[rows_index], row_format, shard.rows.path)
        get_float_rows = functools.partial(unwrap_variable, shard.rows)
        device = list_replica_variables(shard.rows)[0].device
        with get_strategy_scope(shard.rows), tf.device(device):
            row_variables.append(
                ResizableQuantizedVariable(shard.rows.name, row_format, get_float_rows)
            )
    return row_variables, values
