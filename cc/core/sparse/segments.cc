#include "cc/core/sparse/segments.h"

#include "cc/core/base/array_ops.h"

namespace tso {
namespace {

// Returns the first position in [begin, size] whose key is at least `key`, by exponential search.
// Probes `begin + expected_length` first, because adjacent segments often have the same length.
Index FindLowerBound(IndexColumn keys, Index begin, Index size, Index key, Index expected_length) {
  const auto is_at_or_after_bound = [&](Index i) { return i >= size || keys[i] >= key; };
  if (is_at_or_after_bound(begin)) return begin;
  Index low = begin;
  Index high = begin + std::max<Index>(expected_length, 1);
  for (Index step = 8; !is_at_or_after_bound(high); step *= 2) {
    low = high;
    high += step;
  }
  if (!is_at_or_after_bound(high - 1)) return high;
  for (Index span = high - low; span > 1;) {
    const Index half = span / 2;
    low += is_at_or_after_bound(low + half) ? 0 : half;
    span -= half;
  }
  return low + 1;
}

}  // namespace

KeyedSegments SegmentByKey(ParallelExecutor& executor, Index size, BoundedColumn keys,
                           BoundedColumn sources, Weights weights) {
  KeyedSegments result;
  const bool is_weighted = weights.kind != Weights::kNone;
  result.groups = GroupByKey(executor, size, keys, is_weighted ? BoundedColumn{} : sources);
  Index* const members = result.groups.members.data();
  if (is_weighted) {
    result.weights = GatherElements(executor, weights.data, weights.element_size, members, size);
    weights.data = result.weights.raw_data();
    executor.ParallelFor(size, kMinElementsPerTask, [&](Index begin, Index end) {
      const IndexColumn column = sources.column;
      if (column.data == nullptr) return;
      for (Index i = begin; i < end; ++i) members[i] = column[members[i]];
    });
  }
  result.segments = {result.groups.count, result.groups.splits.data(), {members}, weights};
  return result;
}

Buffer<Index> ComputeRowSplits(ParallelExecutor& executor, IndexColumn keys, Index entry_count,
                               Index segment_count) {
  TSO_ASSERT(IsSorted(keys, entry_count) && AreAllAtMost(keys, entry_count, segment_count - 1));
  Buffer<Index> splits(segment_count + 1);
  executor.ParallelFor(segment_count + 1, GetSegmentsPerTask(segment_count, entry_count),
                       [&](Index begin, Index end) {
                         Index position = 0;
                         Index previous_length = 0;
                         for (Index key = begin; key < end; ++key) {
                           splits[key] =
                               FindLowerBound(keys, position, entry_count, key, previous_length);
                           previous_length = key == begin ? 0 : splits[key] - position;
                           position = splits[key];
                         }
                       });
  return splits;
}

void FillSegmentIds(ParallelExecutor& executor, const Segments& segments, Index first_id,
                    Index* segment_ids) {
  const Index* splits = segments.splits;
  ParallelForSegments(executor, segments, [&](Index begin, Index end) {
    for (Index segment = begin; segment < end; ++segment) {
      std::fill(segment_ids + splits[segment], segment_ids + splits[segment + 1],
                first_id + segment);
    }
  });
}

}  // namespace tso
