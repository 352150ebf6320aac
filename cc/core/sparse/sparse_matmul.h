// Products of a sparse matrix and a dense one.
#ifndef TSO_CORE_SPARSE_SPARSE_MATMUL_H_
#define TSO_CORE_SPARSE_SPARSE_MATMUL_H_

#include "cc/core/sparse/pool.h"

namespace tso {

// A matrix in coordinate format. Entries may be in any order, and must be within the shape.
// Duplicate entries are summed.
struct SparseMatrix {
  Index row_count;
  Index entry_count;
  BoundedColumn rows, columns;
  bool rows_sorted;
  Weights values;
};

// The dense right operand. `width` and `rows.stride` count a complex number as two elements.
struct DenseMatrix {
  MatrixView rows;
  Index width;  // The width of the product.
  bool complex;
  bool adjoint;  // `rows` holds the conjugate transpose.
};

// Returns a * b, with the type of `b` and the shape [a.row_count, b.width].
AlignedBuffer MatMul(ParallelExecutor& executor, const SparseMatrix& a, const DenseMatrix& b);

// Returns the rows of a * b for which `a` has entries. `b.adjoint` must be false.
PendingSums MatMulRows(ParallelExecutor& executor, const SparseMatrix& a, const DenseMatrix& b);

}  // namespace tso

#endif  // TSO_CORE_SPARSE_SPARSE_MATMUL_H_
