// Segments describe a list of sums: the rows that each sum includes, and their weights.
#ifndef TSO_CORE_SPARSE_SEGMENTS_H_
#define TSO_CORE_SPARSE_SEGMENTS_H_

#include "cc/core/sparse/group_by_key.h"

namespace tso {

// One weight per entry, in the accumulator type of the rows that it multiplies.
struct Weights {
  enum Kind { kNone, kReal, kComplex, kConjugate };

  Kind kind = kNone;
  const void* data = nullptr;
  Index element_size = 0;
};

// Segment s sums the rows sources[splits[s]] to sources[splits[s + 1] - 1].
struct Segments {
  Index count = 0;
  const Index* splits = nullptr;
  IndexColumn sources;
  Weights weights;
  const void* scales = nullptr;  // One factor per segment, in the accumulator type. Null means 1.
  // The row count of the table, if `sources` have not been validated yet.
  uint64_t source_limit = UINT64_MAX;
};

// Returns the number of segments per task for a loop with little work per entry.
inline Index GetSegmentsPerTask(Index segment_count, Index entry_count) {
  return GetRowsPerTask(8 + entry_count / std::max<Index>(segment_count, 1));
}

// Calls `task(begin_segment, end_segment)` for ranges that cover `segments`.
template <class Task>
void ParallelForSegments(ParallelExecutor& executor, const Segments& segments, const Task& task) {
  executor.ParallelFor(segments.count,
                       GetSegmentsPerTask(segments.count, segments.splits[segments.count]), task);
}

// Entries grouped into one segment per unique key.
struct KeyedSegments {
  Groups groups;
  AlignedBuffer weights;
  Segments segments;  // Points into `groups` and `weights`.
};

// Groups `size` entries by `keys`. Without `sources`, the source of entry i is row i.
KeyedSegments SegmentByKey(ParallelExecutor& executor, Index size, BoundedColumn keys,
                           BoundedColumn sources = {}, Weights weights = {});

// Returns the `segment_count` + 1 row splits of `entry_count` entries, whose `keys` must be sorted
// and in [0, segment_count).
Buffer<Index> ComputeRowSplits(ParallelExecutor& executor, IndexColumn keys, Index entry_count,
                               Index segment_count);

// Sets segment_ids[entry] = first_id + s for each entry of each segment s.
void FillSegmentIds(ParallelExecutor& executor, const Segments& segments, Index first_id,
                    Index* segment_ids);

}  // namespace tso

#endif  // TSO_CORE_SPARSE_SEGMENTS_H_
