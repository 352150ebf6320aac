"""The raw ops for sparse matrix products, duplicate sums and unique values."""

from functools import partial

import numpy as np

from tests.testing import reference
from tests.testing.parameters import FLOAT_DTYPES
from tests.testing.raw_calls.values import (
    DeferredGradient,
    EmptyResult,
    OpSpec,
    assert_in_range,
    draw_bool,
    draw_float_dtype,
    draw_floats,
    draw_ids,
    draw_table,
    get_float64_value,
)
from tests.testing.tensors import to_float64

MATMUL_DTYPES = [*FLOAT_DTYPES, "int32", "complex64"]


def draw_matmul_arguments(rng, flags, dtypes=MATMUL_DTYPES, draw_b=draw_floats):
    """Draws the operands, `adjoint_a`, and the boolean attrs that `flags` lists."""
    dtype = str(rng.choice(dtypes))
    row_count, column_count, width = rng.integers(1, 5, 3)
    entry_count = rng.integers(6)
    arguments = {
        "a_indices": draw_ids(rng, [row_count, column_count], (entry_count, 2)),
        "a_values": draw_floats(rng, entry_count, dtype),
        "a_shape": np.array([row_count, column_count]),
        "adjoint_a": draw_bool(rng),
    }
    arguments |= {flag: draw_bool(rng) for flag in flags}
    b_shape = [row_count if arguments["adjoint_a"] else column_count, 3 * width]
    if arguments.get("adjoint_b"):
        b_shape.reverse()
    return arguments | {"b": draw_b(rng, b_shape, dtype)}


def draw_general_matmul_arguments(rng):
    arguments = draw_matmul_arguments(rng, ["adjoint_b", "binary"], draw_b=draw_table)
    return arguments | {"T": arguments["a_values"].dtype.name, "num_rows": int(draw_bool(rng))}


def compute_matmul_rows(a_indices, a_values, a_shape, b, adjoint_a, adjoint_b=False, binary=True):
    """Returns the indices of the product's rows that have entries, and those rows."""
    b = reference.apply_adjoint(get_float64_value(b), adjoint_b)
    assert a_shape.shape == (2,) and a_indices.shape == (*a_values.shape, 2) and b.ndim == 2
    assert a_shape.min() >= 0 and a_shape[0 if adjoint_a else 1] == len(b)
    assert_in_range(a_indices, a_shape)
    output_indices, b_indices = a_indices.T[::-1] if adjoint_a else a_indices.T
    unique_indices, positions = np.unique(output_indices, return_inverse=True)
    weights = np.ones(len(positions)) if binary else to_float64(a_values)
    rows = np.zeros((len(unique_indices), b.shape[1]), b.dtype)
    for position, b_index, weight in zip(positions, b_indices, weights, strict=True):
        rows[position] += weight * b[b_index]
    return [unique_indices, rows]


def compute_matmul(
    a_indices, a_values, a_shape, b, adjoint_a, adjoint_b, binary=True, T=None, num_rows=0
):
    """Returns the product and, if `num_rows` is 1, the unconjugated row of `b` for each entry."""
    indices, rows = compute_matmul_rows(
        a_indices, a_values, a_shape, b, adjoint_a, adjoint_b, binary
    )
    shape = (a_shape[1 if adjoint_a else 0], rows.shape[1])
    if 0 in shape:
        product = EmptyResult(shape)
    else:
        product = np.zeros(shape, rows.dtype)
        product[indices] = rows
    if not num_rows:
        return [product]
    b_rows = get_float64_value(b).T if adjoint_b else get_float64_value(b)
    return [product, b_rows[a_indices[:, 0 if adjoint_a else 1]]]


def compute_deferred_matmul_rows(**arguments):
    return [DeferredGradient(*compute_matmul_rows(**arguments))]


def draw_sampled_dots_arguments(rng):
    dtype = draw_float_dtype(rng)
    swap_indices = draw_bool(rng)
    return {
        "indices": draw_ids(rng, [2, 3] if swap_indices else [3, 2], (4, 2)),
        "swap_indices": swap_indices,
        "left": draw_floats(rng, (3, 9), dtype),
        "right": draw_table(rng, (2, 9), dtype),
    }


def compute_sampled_dots(indices, left, right, swap_indices):
    left = get_float64_value(left)
    right = get_float64_value(right)
    if swap_indices:
        indices = indices[:, ::-1]
    assert left.shape[1:] == right.shape[1:] and left.ndim == 2
    assert_in_range(indices, [len(left), len(right)])
    return [np.array([left[i] @ right[j] for i, j in indices])]


def draw_sum_duplicates_arguments(rng):
    dtype = draw_float_dtype(rng)
    index_count = rng.integers(5)
    rank = rng.integers(1, 4)
    return {
        "values": draw_floats(rng, (index_count, 2, 3)[:rank], dtype),
        "indices": draw_ids(rng, 3, index_count),
        "height": np.array(3),
        "Tsum": dtype,
    }


def compute_duplicate_sums(indices, values, height, Tsum=None):
    assert height.ndim == 0 and indices.shape == values.shape[:1]
    assert_in_range(indices, height)
    unique_indices, positions = np.unique(indices, return_inverse=True)
    sums = np.zeros((len(unique_indices), *values.shape[1:]))
    if sums.size:
        np.add.at(sums, positions, to_float64(values))
    return [unique_indices, sums]


def draw_unique_arguments(rng, batch_dims=0):
    values = draw_ids(rng, 4, rng.integers(0, 5, batch_dims + 1))
    dtype = rng.choice(["uint8", "int64", "float32"])
    arguments = {"x": values.astype(dtype), "sorted": draw_bool(rng)}
    if batch_dims:
        arguments["batch_dims"] = batch_dims
    return arguments


def compute_unique(x, sorted, batch_dims=0, *, output_count):
    """Returns the first `output_count` of y, idx, count and row_splits."""
    assert x.ndim == batch_dims + 1
    row_results = [reference.compute_unique(x[row], sorted) for row in np.ndindex(x.shape[:-1])]
    y, idx, count = (np.concatenate([[], *(result[i] for result in row_results)]) for i in range(3))
    row_splits = np.cumsum([0, *(len(result[0]) for result in row_results)])
    return [y, idx.reshape(x.shape), count, row_splits][:output_count]


OP_SPECS = {
    "BinarySparseTensorDenseMatMul": OpSpec(
        partial(draw_matmul_arguments, flags=["adjoint_b"]), compute_matmul
    ),
    "SparseOps_SparseDenseMatMul": OpSpec(draw_general_matmul_arguments, compute_matmul),
    "SparseOps_SparseDenseMatMulRows": OpSpec(
        partial(draw_matmul_arguments, flags=["binary"]), compute_matmul_rows
    ),
    "SparseOps_DeferredMatMulRows": OpSpec(
        partial(draw_matmul_arguments, flags=["binary"], dtypes=["float32", "float64"]),
        compute_deferred_matmul_rows,
    ),
    "SparseOps_SampledDots": OpSpec(draw_sampled_dots_arguments, compute_sampled_dots),
    "SparseOps_SumDuplicates": OpSpec(draw_sum_duplicates_arguments, compute_duplicate_sums),
    "SparseOps_Unique": OpSpec(draw_unique_arguments, partial(compute_unique, output_count=2)),
    "SparseOps_UniqueWithCounts": OpSpec(
        draw_unique_arguments, partial(compute_unique, output_count=3)
    ),
    "SparseOps_UniqueByRow": OpSpec(
        partial(draw_unique_arguments, batch_dims=2), partial(compute_unique, output_count=4)
    ),
}
