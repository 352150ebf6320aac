"""The raw ops of the sparse-dense matrix product: wrappers, gradients and other registrations."""

from typing import NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common import backward, forward_mode
from tf_sparse_ops._src.common.dtypes import cast, get_accumulation_dtype
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.ops.indexed_slices import run_sum_duplicates_op

BINARY_MATMUL = "BinarySparseTensorDenseMatMul"
MATMUL = "SparseOps>SparseDenseMatMul"
MATMUL_ROWS = "SparseOps>SparseDenseMatMulRows"
SAMPLED_DOTS = "SparseOps>SampledDots"

# The indices of the differentiable inputs of BINARY_MATMUL, MATMUL and MATMUL_ROWS.
_A_VALUES_INPUT = 1
_B_INPUT = 3


class SparseOperand(NamedTuple):
    """The sparse operand `a` of a product op: its three inputs and its two attrs."""

    indices: tf.Tensor
    values: tf.Tensor
    shape: tf.Tensor
    binary: bool
    adjoint: bool

    @classmethod
    def from_op(cls, op: tf.Operation) -> "SparseOperand":
        """Returns the operand of a BINARY_MATMUL, MATMUL or MATMUL_ROWS op."""
        indices, values, shape, _ = op.inputs
        binary = op.type == BINARY_MATMUL or op.get_attr("binary")
        return cls(indices, values, shape, binary, op.get_attr("adjoint_a"))

    def multiply(
        self, b: tf.Tensor, dtype: tf.DType, adjoint_b: bool = False, name: str | None = None
    ) -> tf.Tensor:
        """Returns the product with `b`, which is a matrix of `dtype` or the handle of one."""
        save_rows = not self.binary and backward.may_differentiate([self.values])
        product, _ = self.run_matmul_op(b, dtype, adjoint_b, save_rows, name)
        return product

    def run_matmul_op(
        self,
        b: tf.Tensor,
        dtype: tf.DType,
        adjoint_b: bool,
        save_rows: bool,
        name: str | None = None,
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns the product, and a list that is empty unless `save_rows` is set.

        The list then holds one matrix, with the row of `b` that each entry was multiplied by.
        """
        return kernels.sparse_ops_sparse_dense_mat_mul(
            self.indices,
            self.values,
            self.shape,
            b,
            dtype,
            self.binary,
            self.adjoint,
            adjoint_b,
            int(save_rows),
            name,
        )

    def multiply_nonempty_rows(self, b: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the indices and the values of the rows of the product that have entries."""
        return kernels.sparse_ops_sparse_dense_mat_mul_rows(
            self.indices, self.values, self.shape, b, self.binary, self.adjoint
        )

    def toggle_adjoint(self) -> "SparseOperand":
        """Returns the conjugate transpose of this operand."""
        return self._replace(adjoint=not self.adjoint)

    def get_inner_size(self) -> tf.Tensor:
        """Returns the size of the dimension that the product sums over."""
        return self.shape[0 if self.adjoint else 1]

    def split_indices(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns two int64 vectors: each entry's row of the product, and its row of `b`."""
        rows, columns = tf.unstack(cast(self.indices, tf.int64), num=2, axis=1)
        return (columns, rows) if self.adjoint else (rows, columns)


def compute_sampled_dots(
    left: tf.Tensor, left_rows: tf.Tensor, right: tf.Tensor, right_rows: tf.Tensor
) -> tf.Tensor:
    """Returns `dot(left[left_rows[i]], right[right_rows[i]])` for each i."""
    return kernels.sparse_ops_sampled_dots(tf.stack([left_rows, right_rows], 1), left, right)


forward_mode.register_ops(BINARY_MATMUL, MATMUL)
tf_internals.register_read_only_resource_op(MATMUL)


@tf.RegisterGradient(BINARY_MATMUL)
@tf.RegisterGradient(MATMUL)
def _differentiate_matmul(
    op: tf.Operation, product_gradient: Gradient, saved_rows_gradient: Gradient | None = None
) -> list[Gradient | None]:
    a, adjoint_b = SparseOperand.from_op(op), op.get_attr("adjoint_b")
    product_gradient = tf.convert_to_tensor(product_gradient)
    values_gradient = b_gradient = None
    with tf.device(op.outputs[0].device):
        if not a.binary and tf_internals.needs_gradient(op, _A_VALUES_INPUT):
            saved_rows = _get_saved_rows(op, a, adjoint_b)
            if adjoint_b:
                saved_rows = tf.math.conj(saved_rows)
            entry_indices = tf.range(tf.size(a.values, tf.int64))
            product_rows, _ = a.split_indices()
            values_gradient = _compute_values_gradient(
                a, product_gradient, product_rows, saved_rows, entry_indices
            )
        if tf_internals.needs_gradient(op, _B_INPUT):
            b_gradient = _compute_b_gradient(
                a, op.inputs[_B_INPUT], adjoint_b, product_gradient, saved_rows_gradient
            )
    return [None, values_gradient, None, b_gradient]


def _get_saved_rows(op: tf.Operation, a: SparseOperand, adjoint_b: bool) -> tf.Tensor:
    """Returns the row of `b` for each entry. If `op` saved none, the product is repeated."""
    product, *saved_rows = op.outputs
    if not saved_rows:
        repeated_product, saved_rows = a.run_matmul_op(
            op.inputs[_B_INPUT], product.dtype, adjoint_b, save_rows=True
        )
        saved_rows = backward.assert_lookup_unchanged(saved_rows, [product], [repeated_product])
    return saved_rows[0]


def _compute_b_gradient(
    a: SparseOperand,
    b: tf.Tensor,
    adjoint_b: bool,
    product_gradient: tf.Tensor,
    saved_rows_gradient: Gradient | None,
) -> Gradient:
    """Returns the gradient of `b`. `saved_rows_gradient` is nonzero only in second order."""
    b_shape = tf.stack([a.get_inner_size(), tf.shape(product_gradient, tf.int64)[1]])
    has_saved_rows_gradient = not backward.is_known_zero(saved_rows_gradient)
    if has_saved_rows_gradient:
        saved_rows_gradient = tf.convert_to_tensor(saved_rows_gradient)
        _, b_rows = a.split_indices()

    if adjoint_b:
        gradient = a.toggle_adjoint().multiply(product_gradient, product_gradient.dtype)
        gradient = tf.linalg.adjoint(gradient)
        if has_saved_rows_gradient:
            gradient += tf.transpose(tf.scatter_nd(b_rows[:, None], saved_rows_gradient, b_shape))
        return gradient

    rows, values = a.toggle_adjoint().multiply_nonempty_rows(product_gradient)
    if has_saved_rows_gradient:
        rows, values = tf.concat([rows, b_rows], 0), tf.concat([values, saved_rows_gradient], 0)
        rows, values = run_sum_duplicates_op(rows, values, b_shape[0], values.dtype)
    return backward.make_table_gradient(b, b_shape, rows, values)


def _compute_values_gradient(
    a: SparseOperand,
    product_gradient: tf.Tensor,
    product_rows: tf.Tensor,
    b: tf.Tensor,
    b_rows: tf.Tensor,
) -> tf.Tensor:
    """Returns the gradient of `a.values`. Entry i added `b[b_rows[i]]` to row `product_rows[i]`."""
    if product_gradient.dtype.is_floating:
        return compute_sampled_dots(product_gradient, product_rows, b, b_rows)
    terms = tf.gather(product_gradient, product_rows) * tf.math.conj(tf.gather(b, b_rows))
    dots = tf.reduce_sum(cast(terms, get_accumulation_dtype(product_gradient.dtype)), 1)
    return tf.math.conj(dots) if a.adjoint else dots


forward_mode.register_ops(MATMUL_ROWS)


@tf.RegisterGradient(MATMUL_ROWS)
def _differentiate_matmul_rows(
    op: tf.Operation, _rows_gradient: None, product_gradient: Gradient
) -> list[Gradient | None]:
    """Differentiates the op as the full product of `a` without its empty rows."""
    a, b = SparseOperand.from_op(op), op.inputs[_B_INPUT]
    nonempty_rows, _ = op.outputs
    product_gradient = tf.convert_to_tensor(product_gradient)
    product_rows, b_rows = a.split_indices()
    compact_rows = tf.searchsorted(nonempty_rows, product_rows, out_type=tf.int64)
    indices = [compact_rows, b_rows]
    shape = [tf.size(nonempty_rows, tf.int64), a.get_inner_size()]
    if a.adjoint:
        indices.reverse()
        shape.reverse()
    compact_a = a._replace(indices=tf.stack(indices, 1), shape=tf.stack(shape))

    values_gradient = None
    if not a.binary:
        values_gradient = _compute_values_gradient(a, product_gradient, compact_rows, b, b_rows)
    b_gradient = compact_a.toggle_adjoint().multiply(product_gradient, product_gradient.dtype)
    return [None, values_gradient, None, b_gradient]


forward_mode.register_ops(SAMPLED_DOTS)
tf_internals.register_read_only_resource_op(SAMPLED_DOTS)


@tf.RegisterGradient(SAMPLED_DOTS)
def _differentiate_sampled_dots(op: tf.Operation, dots_gradient: Gradient) -> list[Gradient | None]:
    """Multiplies each operand by the sparse matrix that has `dots_gradient` at `indices`."""
    indices, left, right = op.inputs
    swap_indices = op.get_attr("swap_indices")
    right_shape = backward.get_table_shape(right)
    row_counts = [tf.shape(left, tf.int64)[0], right_shape[0]]
    if swap_indices:
        row_counts.reverse()
    a = SparseOperand(
        indices,
        tf.convert_to_tensor(dots_gradient),
        tf.stack(row_counts),
        binary=False,
        adjoint=swap_indices,
    )
    rows, values = a.toggle_adjoint().multiply_nonempty_rows(left)
    right_gradient = backward.make_table_gradient(right, right_shape, rows, values)
    return [None, a.multiply(right, left.dtype), right_gradient]
