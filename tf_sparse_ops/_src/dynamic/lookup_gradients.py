"""The gradient of `DynamicBags`.

It is the gradient of `EmbeddingBags` on the row indices that the lookup found. Rows may have been
renumbered since, so `RemapGradient` then maps the slices to the current row indices.
"""

import functools
from collections.abc import Mapping

import tensorflow as tf

from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.dynamic.lookup_op import DYNAMIC_BAGS
from tf_sparse_ops._src.dynamic.replica_admission import FIND_ROWS
from tf_sparse_ops._src.embedding import gradients
from tf_sparse_ops._src.embedding.features import PoolingOptions
from tf_sparse_ops._src.embedding.op_arguments import BagCall, decode_row_formats

# The ops that may add rows to a dynamic table.
_ADMITTING_OPS = (DYNAMIC_BAGS, FIND_ROWS, "StatefulPartitionedCall", "If", "Case")


def differentiate_dynamic_bags(op: tf.Operation, *cotangents: Gradient) -> list[Gradient | None]:
    """The gradient function of `DynamicBags`."""
    row_indices, version_tokens = _decode_dynamic_outputs(op)
    call = _decode_as_row_lookup(op, row_indices)
    if gradients.find_differentiated_tables(op, call) & version_tokens.keys():
        _check_not_in_while_loop(op)
    widths = op.get_attr("widths")
    slices_converters = {
        i: functools.partial(_remap_slices, call.tables[i], widths[i], version_token)
        for i, version_token in version_tokens.items()
    }
    return gradients.compute_input_gradients(op, call, cotangents, slices_converters)


def differentiate_remap_gradient(op: tf.Operation, *cotangents: Gradient) -> list[Gradient | None]:
    """The gradient function of `RemapGradient`, which keeps the order of the slice values.

    If a key was removed, its slice was dropped, and the reshape fails.
    """
    return [None, tf.reshape(cotangents[1], tf.shape(op.inputs[1])), None]


def _decode_dynamic_outputs(op: tf.Operation) -> tuple[dict[int, tf.Tensor], dict[int, tf.Tensor]]:
    """Returns the last outputs of `op`: row indices by feature, and version tokens by table."""
    dynamic_tables = op.get_attr("dynamic_tables")
    feature_tables = op.get_attr("feature_tables")
    keyed_features = [i for i, table in enumerate(feature_tables) if table in dynamic_tables]
    tokens_start = len(op.outputs) - len(dynamic_tables)
    row_indices = op.outputs[tokens_start - len(keyed_features) : tokens_start]
    return (
        dict(zip(keyed_features, row_indices, strict=True)),
        dict(zip(dynamic_tables, op.outputs[tokens_start:], strict=True)),
    )


def _decode_as_row_lookup(op: tf.Operation, row_indices: Mapping[int, tf.Tensor]) -> BagCall:
    """Returns the equivalent call on fixed-size tables, with `row_indices` instead of keys."""
    call = BagCall.from_op(op)
    features = list(call.features)
    for i, ids in row_indices.items():
        pooling = PoolingOptions(features[i].pooling.combiner, out_of_range="skip")
        features[i] = features[i]._replace(ids=ids, pooling=pooling)
    formats = decode_row_formats(op)
    return BagCall(call.tables, features, call.dtype, call.concatenate, formats=formats)


def _check_not_in_while_loop(op: tf.Operation) -> None:
    # Only the gradient graph of a `tf.while_loop` body has this attribute.
    if not hasattr(tf.compat.v1.get_default_graph(), "while_op_needs_rewrite"):
        return
    if set(map(tf.compat.as_str, op.get_attr("lookup_modes"))) != {"inference"}:
        table_names = list(map(tf.compat.as_str, op.get_attr("table_names")))
        raise ValueError(
            f"Cannot differentiate a lookup in the dynamic tables {table_names} inside "
            "tf.while_loop: the gradient of a loop is dense, and a table may grow between "
            "iterations. Look up all keys before the loop."
        )


def _remap_slices(
    handle: tf.Tensor, width: int, version_token: tf.Tensor, slices: gradients.Slices
) -> tf.IndexedSlices:
    """Returns the gradient of the dynamic table `handle`, indexed by its current rows."""
    admitting_ops = []
    if tf.is_symbolic_tensor(handle) and handle.graph is tf.compat.v1.get_default_graph():
        admitting_ops = [op for op in handle.consumers() if op.type in _ADMITTING_OPS]
    # A sum of gradients keeps the `dense_shape` of one term, which must therefore cover the rows
    # that later lookups admit.
    with tf.control_dependencies(admitting_ops):
        indices, values, dense_shape = kernels.sparse_ops_remap_gradient(*slices, version_token)
    values.set_shape([None, width])
    return tf.IndexedSlices(values, indices, dense_shape)
