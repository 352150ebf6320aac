#include "cc/core/sparse/sparse_matmul.h"

#include "cc/core/base/array_ops.h"
#include "cc/core/sparse/pool_loop.h"

namespace tso {
namespace {

// For an adjoint with more rows than this, transposing is cheaper than one pass per row.
constexpr Index kMaxSeparateColumns = 8;

// With few entries and short rows, grouping the entries costs more than a sequential scatter-add.
bool ShouldUseScatterAdd(const SparseMatrix& a, const DenseMatrix& b) {
  const bool is_accumulator_type = b.rows.type == DType::kF32 || b.rows.type == DType::kF64;
  return is_accumulator_type && !b.complex && a.entry_count <= kMinElementsPerTask && b.width <= 32;
}

// Transposes only the columns of `b` that occur in `a.columns`, so that the cost is proportional to
// the number of entries.
AlignedBuffer MultiplyByAdjoint(ParallelExecutor& executor, SparseMatrix a, const DenseMatrix& b) {
  const Index component_count = b.complex ? 2 : 1;
  const Groups used_columns = GroupByKey(executor, a.entry_count, a.columns);
  const AlignedBuffer rows =
      GatherColumns(executor, b.rows.data, component_count * GetElementSize(b.rows.type),
                    b.width / component_count, b.rows.stride / component_count,
                    {used_columns.keys.data()}, used_columns.count);
  if (b.complex) {
    // Conjugate by negating the imaginary components.
    DispatchAccumulatorType(b.rows.type, [&](auto zero) {
      auto* values = static_cast<decltype(zero)*>(rows.raw_data());
      executor.ParallelFor(used_columns.count * b.width, 4 * kMinElementsPerTask,
                           [&](Index begin, Index end) {
                             for (Index i = begin + 1; i < end; i += 2) values[i] = -values[i];
                           });
    });
  }
  const Buffer<Index> columns = ComputeGroupIndices(executor, used_columns);
  a.columns = {{columns.data()}, BitWidth(used_columns.count)};
  const DenseMatrix transposed{
      {b.rows.type, rows.raw_data(), b.width}, b.width, b.complex, /*adjoint=*/false};
  return MatMul(executor, a, transposed);
}

}  // namespace

AlignedBuffer MatMul(ParallelExecutor& executor, const SparseMatrix& a, const DenseMatrix& b) {
  if (a.row_count == 0 || b.width == 0) return AlignedBuffer(0, 0);
  const bool is_columnwise = b.adjoint && a.entry_count > 0;
  if (is_columnwise && (b.complex || b.width > kMaxSeparateColumns)) {
    return MultiplyByAdjoint(executor, a, b);
  }
  const Index row_bytes = b.width * GetElementSize(b.rows.type);
  AlignedBuffer product(a.row_count, row_bytes);
  const MutableMatrixView output{b.rows.type, product.raw_data(), b.width};
  // Each row of an adjoint is treated as a table of width 1, and yields one column of the product.
  const auto for_each_table = [&](const auto& multiply) {
    if (!is_columnwise) return multiply(b.rows, b.width, output);
    for (Index j = 0; j < b.width; ++j) {
      multiply({b.rows.type, b.rows.Slice(j).data, 1}, 1, output.Slice(0, j));
    }
  };
  const auto pool_segments = [&](const Segments& segments, const Index* targets) {
    for_each_table([&](MatrixView table, Index width, MutableMatrixView table_output) {
      PoolSegments(executor, table, width, segments, table_output, targets);
    });
  };
  if (a.rows_sorted && a.row_count / 4 < a.entry_count) {
    const Buffer<Index> splits =
        ComputeRowSplits(executor, a.rows.column, a.entry_count, a.row_count);
    pool_segments({a.row_count, splits.data(), a.columns.column, a.values}, nullptr);
  } else if (ShouldUseScatterAdd(a, b)) {
    FillZero(executor, output.data, a.row_count * row_bytes);
    for_each_table([&](MatrixView table, Index width, MutableMatrixView table_output) {
      RunScatterLoop(table, width, a.rows.column, a.columns.column, a.values.data, a.entry_count,
                     table_output);
    });
  } else {
    const KeyedSegments keyed = SegmentByKey(executor, a.entry_count, a.rows, a.columns, a.values);
    if (keyed.groups.count < a.row_count) FillZero(executor, output.data, a.row_count * row_bytes);
    pool_segments(keyed.segments, keyed.groups.keys.data());
  }
  return product;
}

PendingSums MatMulRows(ParallelExecutor& executor, const SparseMatrix& a, const DenseMatrix& b) {
  return {b.rows, b.width, SegmentByKey(executor, a.entry_count, a.rows, a.columns, a.values)};
}

}  // namespace tso
