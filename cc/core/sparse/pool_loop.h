// The SIMD loops that implement the pool primitive.
#ifndef TSO_CORE_SPARSE_POOL_LOOP_H_
#define TSO_CORE_SPARSE_POOL_LOOP_H_

#include "cc/core/sparse/pool.h"

namespace tso {

// The segments that one call of RunPoolLoop sums.
struct PoolRange {
  MatrixView table;
  Index width;
  Segments segments;
  Index begin_segment, end_segment;  // The segments to sum.
  Index source_count;                // The number of readable entries in `segments.sources`.
  MutableMatrixView output = {};     // Of the table's accumulator type.
  // Sum s is written to row targets[s] of `output`, or to row s - begin_segment if this is null.
  const Index* targets = nullptr;
  SinkPrefetch sink_prefetch = {};
  bool is_continuation = false;  // Whether this thread has just summed the preceding segments.
};

// Sums the rows of each segment in order. Returns false at the first source that is not less than
// `segments.source_limit`. `width` must be positive.
bool RunPoolLoop(const PoolRange& range);

// Computes output[keys[e]] += weights[e] * table[sources[e]] sequentially for e in [0,
// entry_count). The rows are float32 or float64. `weights` is real, or null for weights of 1.
void RunScatterLoop(MatrixView table, Index width, IndexColumn keys, IndexColumn sources,
                    const void* weights, Index entry_count, MutableMatrixView output);

}  // namespace tso

#endif  // TSO_CORE_SPARSE_POOL_LOOP_H_
