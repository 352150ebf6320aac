// Copies and reductions over rows.
#ifndef TSO_CORE_BASE_ARRAY_OPS_H_
#define TSO_CORE_BASE_ARRAY_OPS_H_

#include "cc/core/base/aligned_buffer.h"
#include "cc/core/base/parallel_executor.h"

namespace tso {

// Computes output[i] = input[i] * scales[i] for `count` floating-point rows. `input` and `output`
// must have the same accumulator type, which is also the type of `scales`. Null `scales` means 1.
void ConvertRows(MatrixView input, MutableMatrixView output, Index count, Index width,
                 const void* scales = nullptr);

// Returns a float32 copy of `size` half-precision elements.
AlignedBuffer ConvertToFloat(ParallelExecutor& executor, MatrixView input, Index size);

void FillZero(ParallelExecutor& executor, void* data, Index bytes);

// Returns result[i] = input[indices[i]]. `element_size` must be 1, 2, 4, 8 or 16.
AlignedBuffer GatherElements(ParallelExecutor& executor, const void* input, Index element_size,
                             const Index* indices, Index count);

// Returns result[i] = table[ids[i]], or a row of zeros for an id outside [0, row_count).
AlignedBuffer GatherRows(ParallelExecutor& executor, MatrixView table, Index row_count,
                         IndexColumn ids, Index count);

// Assigns table[ids[i]] = rows[i]. Ids must be in range. For duplicate ids, the last row is stored.
void ScatterRows(ParallelExecutor& executor, MatrixView rows, const Index* ids, Index count,
                 MutableMatrixView table);

// Returns result[i][j] = input[j][columns[i]]. `input` has `row_count` rows and a row stride of
// `stride` elements.
AlignedBuffer GatherColumns(ParallelExecutor& executor, const void* input, Index element_size,
                            Index row_count, Index stride, IndexColumn columns, Index count);

// Returns the sum of the squares of `size` floating-point elements, accumulated in double.
double ComputeSumOfSquares(ParallelExecutor& executor, MatrixView values, Index size);

// Returns result[i] = dot(left[left_ids[i]], right[right_ids[i]]) in `result_type`, which must have
// the same accumulator type as `left` and `right`.
AlignedBuffer ComputeSampledDots(ParallelExecutor& executor, MatrixView left, IndexColumn left_ids,
                                 MatrixView right, IndexColumn right_ids, Index count, Index width,
                                 DType result_type);

}  // namespace tso

#endif  // TSO_CORE_BASE_ARRAY_OPS_H_
