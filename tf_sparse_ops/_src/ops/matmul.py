"""The product of a sparse matrix and a dense matrix."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_ops._src.common.dispatch import can_use_kernels
from tf_sparse_ops._src.common.dtypes import MATMUL_DTYPES, TensorLike
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.common.variables import get_table_input, unwrap_variable
from tf_sparse_ops._src.ops import matmul_fallback
from tf_sparse_ops._src.ops.matmul_ops import SparseOperand


@tf_internals.disable_autograph
def binary_sparse_dense_matmul(
    sp_a: tf.SparseTensor,
    b: TensorLike,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    name: str | None = None,
) -> tf.Tensor:
    """Like `sparse_dense_matmul`, but treats every stored entry of `sp_a` as 1.

    The entry (m, k) adds row k of `b` to row m of the product. The values of `sp_a` are never read,
    may have any dtype, and have no gradient.

    >>> a = tf.SparseTensor([[1, 0], [0, 2], [1, 0]], ["x", "y", "z"], [2, 3])
    >>> tso.binary_sparse_dense_matmul(a, [[1.0], [10.0], [100.0]]).numpy().tolist()
    [[100.0], [2.0]]

    Args:
        sp_a: A `SparseTensor` of rank 2. Only its indices and its shape are used.
        b: As in `sparse_dense_matmul`.
        adjoint_a: Whether to use the transpose of `sp_a`.
        adjoint_b: Whether to use the conjugate transpose of `b`.
        name: A name for the op.

    Returns:
        The dense product, with the dtype of `b`.

    Raises:
        TypeError: If `sp_a` is not a `SparseTensor`, or the dtype of `b` is unsupported.
        ValueError: If tracing finds incompatible shapes.
        tf.errors.InvalidArgumentError: If an index is out of range, or the shapes are incompatible
            at run time.
    """
    return _multiply_matrices(sp_a, b, adjoint_a, adjoint_b, name, binary=True)


@tf_internals.disable_autograph
def sparse_dense_matmul(
    sp_a: tf.SparseTensor,
    b: TensorLike,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    name: str | None = None,
) -> tf.Tensor:
    """Multiplies a sparse matrix by a dense matrix.

    It differs from `tf.sparse.sparse_dense_matmul` in three ways. A variable `b` is read in place.
    The gradient of `b` is `IndexedSlices` with one slice for each distinct row, unless `adjoint_b`
    is set. Half precision is accumulated in float32.

    >>> a = tf.SparseTensor([[0, 0], [0, 2]], [2.0, 3.0], [1, 3])
    >>> tso.sparse_dense_matmul(a, [[1.0], [10.0], [100.0]]).numpy().tolist()
    [[302.0]]

    Args:
        sp_a: A `SparseTensor` of rank 2, with entries in any order. Duplicate entries are summed.
        b: A matrix of float16, bfloat16, float32, float64, int32, complex64 or complex128.
        adjoint_a: Whether to use the conjugate transpose of `sp_a`.
        adjoint_b: Whether to use the conjugate transpose of `b`.
        name: A name for the op.

    Returns:
        The dense product, with the dtype of `b`.

    Raises:
        TypeError: If `sp_a` is not a `SparseTensor`, or the dtype of `b` is unsupported or differs
            from that of `sp_a`.
        ValueError: If tracing finds incompatible shapes.
        tf.errors.InvalidArgumentError: If an index is out of range, or the shapes are incompatible
            at run time.
    """
    return _multiply_matrices(sp_a, b, adjoint_a, adjoint_b, name, binary=False)


def _multiply_matrices(
    sp_a: tf.SparseTensor,
    b: TensorLike,
    adjoint_a: bool,
    adjoint_b: bool,
    name: str | None,
    binary: bool,
) -> tf.Tensor:
    if not isinstance(sp_a, tf.SparseTensor):
        raise TypeError(f"sp_a must be a tf.SparseTensor; got {type(sp_a).__name__}.")
    table = unwrap_variable(b, dtype_hint=None if binary else sp_a.dtype)
    if table.dtype not in MATMUL_DTYPES:
        dtype_names = ", ".join(dtype.name for dtype in MATMUL_DTYPES)
        raise TypeError(f"The dtype of b must be one of {dtype_names}; got {table.dtype.name}.")
    if not binary and sp_a.dtype != table.dtype:
        raise TypeError(
            f"sp_a and b must have the same dtype; got {sp_a.dtype.name} and {table.dtype.name}."
        )
    if not can_use_kernels(table):
        return matmul_fallback.multiply_matrices(sp_a, table, binary, adjoint_a, adjoint_b)

    a_inputs = sp_a.indices, sp_a.values, sp_a.dense_shape
    b_input = get_table_input(table)
    if binary and sp_a.dtype == b_input.dtype:  # This op takes no resource handle.
        product = kernels.binary_sparse_tensor_dense_mat_mul(
            *a_inputs, b_input, adjoint_a, adjoint_b, name
        )
    else:
        a = SparseOperand(*a_inputs, binary, adjoint_a)
        product = a.multiply(b_input, table.dtype, adjoint_b, name)
    if not tf.executing_eagerly() and sp_a.shape.rank == 2:
        product.set_shape([sp_a.shape[1 if adjoint_a else 0], None])
    return product
