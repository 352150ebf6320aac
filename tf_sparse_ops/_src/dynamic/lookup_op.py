"""Runs `DynamicBags`, the forward bag op that admits keys, finds their rows and pools them."""

from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.common.quantized_tables import RowFormat
from tf_sparse_ops._src.common.variables import Variable, get_table_input, unwrap_variable
from tf_sparse_ops._src.dynamic.shard import DynamicTableShard, TableLookup
from tf_sparse_ops._src.embedding.forward_op import ForwardCall
from tf_sparse_ops._src.embedding.op_arguments import BagCall, encode_row_formats

DYNAMIC_BAGS = "SparseOps>DynamicBags"


def run_dynamic_bags(
    forward: ForwardCall, lookups: Mapping[int, TableLookup]
) -> tuple[Sequence[tf.Tensor], dict[int, tf.Tensor]]:
    """Runs one `DynamicBags` op.

    Args:
        forward: The tables and features.
        lookups: Maps the index of each dynamic table in `forward` to its lookup.

    Returns:
        The pooled matrices, and a mapping from the index of each feature of a dynamic table to the
        row index of each of its keys, which is -1 for a key without a row.
    """
    shards = [lookup.shard for lookup in lookups.values()]
    keyed_features = [
        i for i, bags in enumerate(forward.call.features) if bags.table_index in lookups
    ]
    key_variables = [variable for shard in shards for variable in (shard.keys, shard.counters)]
    candidates = [lookup.shard.candidates for lookup in lookups.values() if lookup.admits_keys]
    min_counts = [
        lookup.shard.admission.min_count if lookup.admits_keys else 0 for lookup in lookups.values()
    ]
    # The explicit device keeps the version tokens on the server of their table.
    with tf.device(tf_internals.get_local_component(unwrap_variable(shards[0].rows)).device):
        outputs = kernels.sparse_ops_dynamic_bags(
            **forward.encode_arguments(),
            **encode_row_formats(_get_row_formats(forward.call, lookups)),
            key_variables=get_handles(key_variables),
            candidates=get_handles(candidates),
            initializers=encode_initializers(shards),
            dynamic_tables=list(lookups),
            table_names=[shard.name for shard in shards],
            min_counts=min_counts,
            distributions=[shard.admission.distribution for shard in shards],
            lookup_modes=[lookup.mode for lookup in lookups.values()],
            num_keyed_features=len(keyed_features),
            num_dynamic_tables=len(shards),
        )
    row_indices = dict(zip(keyed_features, outputs.row_indices, strict=True))
    return forward.track_usage(outputs.pooled), row_indices


def get_handles(variables: Iterable[Variable]) -> list[tf.Tensor]:
    """Returns the resource handle of each variable, and records the access on active tapes."""
    return [get_table_input(unwrap_variable(variable)) for variable in variables]


def encode_initializers(shards: Iterable[DynamicTableShard]) -> tf.Tensor:
    """Returns the op input `initializers`: the offset and scale of the new rows of each shard."""
    parameters = [(shard.admission.offset, shard.admission.scale) for shard in shards]
    return tf.constant(parameters, tf.float64)


def _get_row_formats(call: BagCall, lookups: Mapping[int, TableLookup]) -> Sequence[RowFormat]:
    """Returns the format of each table, with `bits=0` for tables that are not quantized."""
    if call.formats:
        return call.formats
    widths = [
        lookups[i].shard.row_width if i in lookups else tf_internals.get_static_shape(table)[1]
        for i, table in enumerate(call.tables)
    ]
    return [RowFormat(bits=0, width=width) for width in widths]
