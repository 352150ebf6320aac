"""The gradients of the forward bag ops."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_sparse_ops._src.common import backward
from tf_sparse_ops._src.common.dtypes import get_accumulation_dtype
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.embedding.features import make_single_id_bags
from tf_sparse_ops._src.embedding.forward_op import ForwardCall, ForwardOutputs
from tf_sparse_ops._src.embedding.op_arguments import BagCall
from tf_sparse_ops._src.ops.indexed_slices import run_sum_duplicates_op

# The op that maps the `Slices` of a dynamic table to its current row indices.
REMAP_GRADIENT = "SparseOps>RemapGradient"


class Slices(NamedTuple):
    """The gradient of a table: distinct row indices in ascending order, and a slice for each."""

    indices: tf.Tensor
    values: tf.Tensor


SlicesConverter: TypeAlias = Callable[[Slices], tf.IndexedSlices]


def differentiate_embedding_bags(op: tf.Operation, *cotangents: Gradient) -> list[Gradient | None]:
    """The gradient function of `EmbeddingBags`."""
    return compute_input_gradients(op, BagCall.from_op(op), cotangents, slices_converters={})


def differentiate_quantized_bags(op: tf.Operation, *cotangents: Gradient) -> list[Gradient | None]:
    """The gradient function of `QuantizedBags`. Quantized tables are frozen, unlike the weights."""
    call = BagCall.from_op(op)
    weight_inputs = _find_differentiated_weights(op, call)
    if not weight_inputs:
        return [None] * len(op.inputs)
    weighted_features = list(weight_inputs)
    outputs = ForwardOutputs.from_op(op, op.outputs)
    if not _has_saved_rows(outputs, weighted_features):
        outputs = _repeat_lookup(call, outputs, weighted_features)
    pooled_cotangents = ForwardOutputs.from_op(op, cotangents).pooled
    weight_gradients = _compute_weight_gradients(
        call._replace(tables=outputs.shapes),
        [backward.read_cotangent(cotangent) for cotangent in pooled_cotangents],
        weighted_features,
        [outputs.rows[i] for i in weighted_features],
    )
    gradients = dict(zip(weight_inputs.values(), weight_gradients, strict=True))
    return [gradients.get(i) for i in range(len(op.inputs))]


def compute_input_gradients(
    op: tf.Operation,
    call: BagCall,
    flat_cotangents: Sequence[Gradient],
    slices_converters: Mapping[int, SlicesConverter],
) -> list[Gradient | None]:
    """Differentiates a forward op with respect to its tables and weights.

    Args:
        op: The forward op.
        call: The arguments of `op`. The ids of its features must be row indices.
        flat_cotangents: The cotangent of each output of `op`.
        slices_converters: Maps a table index to a function that builds the gradient of that table
            from its slices, instead of `backward.make_table_gradient`.

    Returns:
        The gradient of each input of `op`, or None.
    """
    outputs = ForwardOutputs.from_op(op, op.outputs)
    cotangents = ForwardOutputs.from_op(op, flat_cotangents)
    used_features, pooled_cotangents = _select_used_features(call, outputs, cotangents)
    shapes = outputs.shapes or [backward.get_table_shape(table) for table in call.tables]
    backward_call = call._replace(tables=shapes, features=[call.features[i] for i in used_features])
    table_indices = find_differentiated_tables(op, call)
    weight_inputs = _find_differentiated_weights(op, call)
    weighted_features = [i for i in used_features if i in weight_inputs]

    gradients: dict[int, Gradient] = {}  # By input index. The tables are the first inputs.
    with tf.device(outputs.pooled[0].device):  # The server of a shard sums that shard's slices.
        slices = _compute_slices(backward_call, pooled_cotangents, table_indices)
        row_slices = _compute_saved_row_slices(
            call._replace(tables=shapes), cotangents.rows, table_indices
        )
        for i, addend in row_slices.items():
            slices[i] = _add_slices(slices[i], addend, shapes[i]) if i in slices else addend
        for i, table_slices in slices.items():
            if i in slices_converters:
                gradients[i] = slices_converters[i](table_slices)
            else:
                gradients[i] = backward.make_table_gradient(
                    call.tables[i], shapes[i], *table_slices
                )
        if weighted_features:
            weight_gradients = _compute_weight_gradients(
                backward_call,
                pooled_cotangents,
                [used_features.index(i) for i in weighted_features],
                _get_looked_up_rows(call, outputs, weighted_features),
            )
            for i, gradient in zip(weighted_features, weight_gradients, strict=True):
                gradients[weight_inputs[i]] = gradient
    return [gradients.get(i) for i in range(len(op.inputs))]


def find_differentiated_tables(op: tf.Operation, call: BagCall) -> set[int]:
    """Returns the indices of the tables that need a gradient. Quantized tables never do."""
    if call.formats:
        return set()
    return {i for i in range(len(call.tables)) if tf_internals.needs_gradient(op, i)}


def _find_differentiated_weights(op: tf.Operation, call: BagCall) -> dict[int, int]:
    """Maps the index of each feature whose weights need a gradient to their input index."""
    return {
        feature_index: input_index
        for feature_index, input_index in call.get_weight_input_indices().items()
        if tf_internals.needs_gradient(op, input_index)
    }


def _select_used_features(
    call: BagCall, outputs: ForwardOutputs, cotangents: ForwardOutputs
) -> tuple[list[int], list[tf.Tensor]]:
    """Returns the indices of the features whose output is used, and their cotangents.

    An unused feature must add no rows to the table gradient, as if it had been a separate lookup.
    """
    feature_indices = list(range(len(call.features)))
    selected = cotangents.pooled
    if len(selected) > 1:
        used_indices = [
            i for i in feature_indices if not backward.is_unused(outputs.pooled[i], selected[i])
        ]
        if used_indices:
            feature_indices = used_indices
            selected = [selected[i] for i in used_indices]
    return feature_indices, [backward.read_cotangent(cotangent) for cotangent in selected]


def _compute_slices(
    backward_call: BagCall, pooled_cotangents: list[tf.Tensor], table_indices: set[int]
) -> dict[int, Slices]:
    """Returns the gradient of each table in `table_indices` that a feature reads."""
    read_tables = sorted(
        table_indices.intersection(bags.table_index for bags in backward_call.features)
    )
    if not read_tables:
        return {}
    indices, values, _ = kernels.sparse_ops_stateless_bags_grad(
        **backward_call.encode_arguments(),
        grads=pooled_cotangents,
        T=backward_call.dtype,
        Tweight=get_accumulation_dtype(backward_call.dtype),
        wanted_tables=read_tables,
        num_tables=len(read_tables),
        wanted_weights=[],
        num_weights=0,
    )
    return dict(zip(read_tables, map(Slices, indices, values), strict=True))


def _compute_saved_row_slices(
    backward_call: BagCall, row_cotangents: Mapping[int, Gradient], table_indices: set[int]
) -> dict[int, Slices]:
    """Returns the second-order gradients that reach the tables through the saved rows."""
    nonzero_cotangents = {
        feature_index: cotangent
        for feature_index, cotangent in row_cotangents.items()
        if not backward.is_known_zero(cotangent)
    }
    features = [make_single_id_bags(backward_call.features[i]) for i in nonzero_cotangents]
    return _compute_slices(
        backward_call._replace(features=features, concatenate=False),
        [tf.convert_to_tensor(cotangent) for cotangent in nonzero_cotangents.values()],
        table_indices,
    )


def _add_slices(first: Slices, second: Slices, table_shape: tf.Tensor) -> Slices:
    indices = tf.concat([first.indices, second.indices], 0)
    values = tf.concat([first.values, second.values], 0)
    return Slices(*run_sum_duplicates_op(indices, values, table_shape[0], values.dtype))


def _compute_weight_gradients(
    backward_call: BagCall,
    pooled_cotangents: list[tf.Tensor],
    feature_indices: list[int],
    rows: list[tf.Tensor],
) -> list[tf.Tensor]:
    """Returns the weight gradient of each feature in `feature_indices`, given its `rows`."""
    return kernels.sparse_ops_bag_weights_grad(
        **backward_call.encode_arguments(),
        grads=pooled_cotangents,
        rows=rows,
        Tweight=get_accumulation_dtype(backward_call.dtype),
        wanted_weights=feature_indices,
    )


def _get_looked_up_rows(
    call: BagCall, outputs: ForwardOutputs, feature_indices: list[int]
) -> list[tf.Tensor]:
    """Returns the rows that the forward op read for each feature in `feature_indices`."""
    if _has_saved_rows(outputs, feature_indices):
        return [outputs.rows[i] for i in feature_indices]
    repeated = _repeat_lookup(call, outputs, feature_indices)
    rows = list(repeated.rows.values())
    return backward.assert_lookup_unchanged(rows, outputs.pooled, repeated.pooled)


def _has_saved_rows(outputs: ForwardOutputs, feature_indices: list[int]) -> bool:
    """False in forward mode, for weights watched after the lookup, and in graphs up to 0.2.0."""
    return all(i in outputs.rows for i in feature_indices)


def _repeat_lookup(
    call: BagCall, outputs: ForwardOutputs, row_features: list[int]
) -> ForwardOutputs:
    """Runs the forward op again, and saves the table shapes and the rows of `row_features`."""
    output_dtype = outputs.pooled[0].dtype
    return ForwardCall(call, output_dtype, saves_shapes=True, row_features=row_features).run_op()
