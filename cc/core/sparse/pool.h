// Pooling: the optionally weighted sum of the table rows in each segment.
#ifndef TSO_CORE_SPARSE_POOL_H_
#define TSO_CORE_SPARSE_POOL_H_

#include "cc/core/sparse/segments.h"

namespace tso {

// Writes the sum of segment s to output[targets[s]], or to output[s] if `targets` is null. `output`
// and `table` must have the same accumulator type. Returns false, leaving `output` incomplete, if a
// source is not below `segments.source_limit`.
bool PoolSegments(ParallelExecutor& executor, MatrixView table, Index width,
                  const Segments& segments, MutableMatrixView output,
                  const Index* targets = nullptr);

// Receives the sums of the segments [begin, end) in the accumulator type. May be called on any
// thread of the executor.
using PoolSink = absl::FunctionRef<void(Index begin, Index end, MatrixView sums)>;

// Declares that the sink accesses rows[keys[s]] for segment s, so that the row is prefetched while
// the sum is computed.
struct SinkPrefetch {
  const Index* keys = nullptr;
  MatrixView rows;
};

// Like PoolSegments, but passes each sum to `sink` once, while it is in cache, instead of storing
// it.
bool PoolIntoSink(ParallelExecutor& executor, MatrixView table, Index width,
                  const Segments& segments, PoolSink sink, SinkPrefetch sink_prefetch = {});

// The unevaluated sums of the rows of `source` for each unique key. An update can evaluate them in
// small batches, without materializing all of them.
struct PendingSums {
  MatrixView source;
  Index width = 0;
  KeyedSegments keyed;
  AlignedBuffer source_buffer = {};  // Owns the memory of `source`, unless the caller does.
};

struct KeyedSums {
  Index count = 0;
  Buffer<Index> keys;  // Ascending.
  AlignedBuffer sums;  // [count, width]
};

KeyedSums ComputeSums(ParallelExecutor& executor, PendingSums pending, DType output_type);

}  // namespace tso

#endif  // TSO_CORE_SPARSE_POOL_H_
