"""The gradients of the backward bag ops. They are rarely needed, so they use TensorFlow's own ops.

The derivatives are explicit formulas, because a tape inside a gradient function does not record in
every execution context.
"""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import cast, get_accumulation_dtype
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.embedding import fallback, legacy_formats
from tf_sparse_ops._src.embedding.op_arguments import BagCall
from tf_sparse_ops._src.ops.row_fallbacks import sum_rows

# The scale of a bag is `sum(weights**p) ** (-1 / p)`, with this p. For other combiners it is 1.
_NORM_ORDERS = {"mean": 1, "sqrtn": 2}


def differentiate_bags_grad(op: tf.Operation, *cotangents: Gradient) -> list[Gradient | None]:
    """The gradient function of `StatelessBagsGrad` and `EmbeddingBagsGrad`.

    Their outputs are the slice indices of each table, the slice values of each table, and the
    weight gradients.
    """
    table_indices = op.get_attr("wanted_tables")
    table_count = len(table_indices)
    slice_cotangents = {
        table_index: (op.outputs[i], cotangents[table_count + i])
        for i, table_index in enumerate(table_indices)
    }
    return _differentiate_backward_op(op, slice_cotangents, cotangents[2 * table_count :])


def differentiate_bag_weights_grad(
    op: tf.Operation, *cotangents: Gradient
) -> list[Gradient | None]:
    """The gradient function of `BagWeightsGrad`."""
    return _differentiate_backward_op(op, {}, cotangents)


class _CoefficientDerivatives:
    """Derivatives of the pooling coefficients with respect to the weights.

    The coefficient of an entry is its weight times the scale of its bag. All arguments and results
    are vectors with one element for each entry.
    """

    def __init__(self, entries: fallback.Entries, dtype: tf.DType) -> None:
        self._entries = entries
        self._weights = entries.weights
        self._norm_order = _NORM_ORDERS.get(entries.combiner or "sum", 0)
        bag_scales = entries.apply_combiner(tf.ones([entries.bag_count, 1], dtype))[:, 0]
        self._scales = tf.gather(bag_scales, entries.segment_ids)
        # The derivative of `log(divisor)` with respect to the weight, where `divisor = 1 / scale`.
        if self._norm_order == 2:
            self._log_slopes = self._scales * self._scales * self._weights
        else:
            self._log_slopes = self._scales * self._norm_order

    def compute_jvp(self, tangent: tf.Tensor) -> tf.Tensor:
        """Returns the derivative of the coefficients in the weight direction `tangent`."""
        log_divisor_tangent = self._sum_within_bags(self._log_slopes * tangent)
        return self._scales * (tangent - self._weights * log_divisor_tangent)

    def compute_vjp(self, cotangent: tf.Tensor) -> tf.Tensor:
        """Returns the gradient of `sum(coefficients * cotangent)` with respect to the weights."""
        weighted_sums = self._sum_within_bags(self._weights * cotangent)
        return self._scales * (cotangent - self._log_slopes * weighted_sums)

    def compute_hvp(self, tangent: tf.Tensor, cotangent: tf.Tensor) -> tf.Tensor:
        """Returns the derivative of `compute_vjp(cotangent)` in the weight direction `tangent`."""
        log_divisor_tangent = self._sum_within_bags(self._log_slopes * tangent)
        weighted_sums = self._sum_within_bags(self._weights * cotangent)
        log_slope_tangent = -self._norm_order * self._log_slopes * log_divisor_tangent
        if self._norm_order == 2:
            log_slope_tangent += self._scales * self._scales * tangent
        coefficient_term = self._sum_within_bags(self.compute_jvp(tangent) * cotangent)
        scale_term = log_divisor_tangent * cotangent + weighted_sums * log_slope_tangent
        return -self._log_slopes * coefficient_term - self._scales * scale_term

    def _sum_within_bags(self, values: tf.Tensor) -> tf.Tensor:
        """Returns, for each entry, the sum of `values` over its bag."""
        segment_ids = self._entries.segment_ids
        sums = tf.math.unsorted_segment_sum(values, segment_ids, self._entries.bag_count)
        return tf.gather(sums, segment_ids)


def _differentiate_backward_op(
    op: tf.Operation,
    slice_cotangents: Mapping[int, tuple[tf.Tensor, Gradient]],
    weight_cotangents: Sequence[Gradient],
) -> list[Gradient | None]:
    """Differentiates a backward op with respect to its inputs `grads` and `rows`, and the weights.

    Args:
        op: The backward op.
        slice_cotangents: Maps a table index to the slice indices that `op` output for that table,
            and the cotangent of the slice values.
        weight_cotangents: The cotangent of each weight gradient that `op` output.

    Returns:
        The gradient of each input of `op`, or None.
    """
    call = BagCall.from_op(op)
    dtype = get_accumulation_dtype(call.dtype)
    weighted_features = op.get_attr("wanted_weights")
    weight_inputs = call.get_weight_input_indices()
    first_rows_input = len(op.inputs) - len(call.rows)
    shapes = legacy_formats.get_table_shapes(call)
    legacy_tables = legacy_formats.TableInputs(call, shapes)
    feature_grads = _split_grads_by_feature(call, shapes, dtype)
    grad_gradients = [tf.zeros_like(grad) for grad in feature_grads]  # By feature.
    gradients: dict[int, Gradient] = {}  # By input index.

    for feature_index, bags in enumerate(call.features):
        if bags.table_index not in slice_cotangents and feature_index not in weighted_features:
            continue
        entries = fallback.list_entries(bags, shapes[bags.table_index][0])
        derivatives = None if entries.weights is None else _CoefficientDerivatives(entries, dtype)
        entry_grads = tf.gather(feature_grads[feature_index], entries.segment_ids)
        weight_terms = []

        if bags.table_index in slice_cotangents:
            # The slices are the transpose of pooling, so their cotangent is pooled like a table.
            indices, cotangent = slice_cotangents[bags.table_index]
            rows = tf.gather(tf.convert_to_tensor(cotangent), tf.searchsorted(indices, entries.ids))
            grad_gradients[feature_index] += entries.pool_rows(rows)
            if derivatives is not None:
                weight_terms.append(derivatives.compute_vjp(_dot_rows(entry_grads, rows)))

        if derivatives is not None and feature_index in weighted_features:
            output_index = weighted_features.index(feature_index)
            flat_cotangent = tf.reshape(weight_cotangents[output_index], [-1])
            tangent = tf.gather(flat_cotangent, entries.positions)
            coefficient_tangent = derivatives.compute_jvp(tangent)
            row_gradients = cast(coefficient_tangent[:, None] * entry_grads, call.dtype)
            if call.rows:
                saved_rows = call.rows[output_index]
                rows = tf.gather(saved_rows, entries.positions)
                gradients[first_rows_input + output_index] = tf.scatter_nd(
                    entries.positions[:, None], row_gradients, tf.shape(saved_rows, tf.int64)
                )
            else:
                rows = legacy_tables.gather_rows(bags.table_index, entries.ids)
                legacy_tables.add_row_gradients(bags.table_index, entries.ids, row_gradients)
            grad_gradients[feature_index] += sum_rows(
                rows, coefficient_tangent, entries.segment_ids, entries.bag_count
            )
            weight_terms.append(derivatives.compute_hvp(tangent, _dot_rows(entry_grads, rows)))

        if weight_terms:
            flat_gradient = tf.math.unsorted_segment_sum(
                tf.add_n(weight_terms), entries.positions, tf.size(bags.ids, tf.int64)
            )
            gradients[weight_inputs[feature_index]] = tf.reshape(flat_gradient, tf.shape(bags.ids))

    gradients.update(legacy_tables.make_table_gradients())
    if call.concatenate:
        grad_gradients = [tf.concat(grad_gradients, 1)]
    for input_index, gradient in enumerate(grad_gradients, first_rows_input - len(call.grads)):
        gradients[input_index] = cast(gradient, call.grads[0].dtype)
    return [gradients.get(i) for i in range(len(op.inputs))]


def _split_grads_by_feature(
    call: BagCall, table_shapes: Sequence[tf.Tensor], dtype: tf.DType
) -> list[tf.Tensor]:
    """Returns `call.grads` as one matrix of `dtype` for each feature."""
    grads = [cast(grad, dtype) for grad in call.grads]
    if not call.concatenate:
        return grads
    widths = tf.stack([table_shapes[bags.table_index][1] for bags in call.features])
    return tf.split(grads[0], widths, axis=1, num=len(call.features))


def _dot_rows(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """Returns the dot product of each pair of rows, in the dtype of `left`."""
    return tf.reduce_sum(left * cast(right, left.dtype), 1)
