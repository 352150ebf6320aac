// The element-wise maximum of the rows in each segment, and its gradient.
//
// All matrices are contiguous, and either all float32 or all float64. Each of `segments.sources`
// must be a valid index into `rows`. The weights and scales of `segments` are ignored.
#ifndef TSO_CORE_SPARSE_SEGMENT_MAX_H_
#define TSO_CORE_SPARSE_SEGMENT_MAX_H_

#include "cc/core/sparse/segments.h"

namespace tso {

// Writes the maximum of segment s to maxima[s]. An empty segment gives zeros, and NaN propagates.
void ComputeSegmentMax(ParallelExecutor& executor, MatrixView rows, const Segments& segments,
                       MutableMatrixView maxima);

// Divides each element of gradient[s] equally among the rows of segment s that are not less than
// maxima[s] in that column, and writes 0 for its other rows. No row may occur twice in `segments`.
// Rows that are in no segment are not written.
void ComputeSegmentMaxGradient(ParallelExecutor& executor, MatrixView rows,
                               const Segments& segments, MatrixView maxima, MatrixView gradient,
                               MutableMatrixView row_gradients);

}  // namespace tso

#endif  // TSO_CORE_SPARSE_SEGMENT_MAX_H_
