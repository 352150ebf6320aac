// Partitions segments into tasks of equal cost. A long segment is summed in chunks of kChunkSize
// entries, which distributes a frequent id over the threads and bounds its rounding error.
#include "cc/core/sparse/pool.h"

#include <atomic>
#include <vector>

#include "cc/core/base/array_ops.h"
#include "cc/core/sparse/pool_loop.h"

namespace tso {
namespace {

constexpr Index kChunkSize = 4096;
constexpr Index kTaskBytes = Index{512} << 10;
// Below kMinParallelBytes, waking a worker takes longer than the work.
constexpr Index kMinParallelBytes = Index{1} << 20;
constexpr Index kSinkBatchBytes = Index{32} << 10;
constexpr Index kPrefetchDistance = 8;

// Each entry reads one row and each segment writes one, so both have a cost of 1.
class SegmentCosts {
 public:
  explicit SegmentCosts(const Segments& segments)
      : splits_(segments.splits), count_(segments.count) {}

  // Returns the total cost of the segments before `segment`.
  Index GetStartCost(Index segment) const { return splits_[segment] + segment; }
  // Returns the first segment whose start cost is at least `cost`.
  Index FindSegment(Index cost) const {
    const auto is_earlier = [&](const Index& split) {
      return GetStartCost(&split - splits_) < cost;
    };
    return std::partition_point(splits_, splits_ + count_, is_earlier) - splits_;
  }

 private:
  const Index* splits_;
  Index count_;
};

// Calls `pool_range(range, segment_offset)` for all segments, where `segment_offset` is the index
// in `segments` of the range's segment 0. Returns whether all sources were in range.
bool RunPoolTasks(ParallelExecutor& executor, MatrixView table, Index width,
                  const Segments& segments, absl::FunctionRef<bool(PoolRange, Index)> pool_range) {
  TSO_ASSERT(IsSorted({segments.splits}, segments.count + 1));
  if (width == 0) return true;
  const DType accumulator_type = GetAccumulatorType(table.type);
  const Index* const splits = segments.splits;
  const Index entry_count = splits[segments.count];
  const auto is_long_segment = [&](Index segment) {
    return splits[segment + 1] - splits[segment] > kChunkSize;
  };
  // At most one long segment and one subsequent chunk start in each window of kChunkSize entries,
  // so a window needs two slots for partial sums.
  const Index window_count = entry_count > kChunkSize ? CeilDiv(entry_count, kChunkSize) : 0;
  std::vector<Index> long_segments(window_count, -1);
  const auto get_partial_sum_slot = [&](Index segment, Index entry) {
    const bool is_first_chunk = entry == splits[segment];
    return entry / kChunkSize * 2 + is_first_chunk;
  };
  const AlignedBuffer partial_sum_buffer(2 * window_count,
                                         width * GetElementSize(accumulator_type));
  const MutableMatrixView partial_sums{accumulator_type, partial_sum_buffer.raw_data(), width};

  // A task sums the segments and chunks that start in its cost range. That range is at most
  // kChunkSize long, so only its last segment can be long.
  const SegmentCosts costs(segments);
  const auto pool_chunk = [&](Index segment, Index begin_cost, Index end_cost) {
    const Index cost_offset = std::max<Index>(begin_cost - costs.GetStartCost(segment), 0);
    const Index offset = CeilDiv(cost_offset, kChunkSize) * kChunkSize;
    const Index entry = splits[segment] + offset;
    if (costs.GetStartCost(segment) + offset >= end_cost || entry >= splits[segment + 1]) {
      return true;
    }
    if (offset == 0) long_segments[entry / kChunkSize] = segment;
    const Index chunk_splits[] = {entry, std::min(entry + kChunkSize, splits[segment + 1])};
    Segments chunk{1, chunk_splits, segments.sources, segments.weights};
    chunk.source_limit = segments.source_limit;
    return RunPoolLoop({table, width, chunk, 0, 1, entry_count,
                        partial_sums.Slice(get_partial_sum_slot(segment, entry))});
  };
  const auto run_task = [&](Index begin_cost, Index end_cost) {
    Index begin_segment = costs.FindSegment(begin_cost);
    Index end_segment = costs.FindSegment(end_cost);
    if (begin_segment > 0 && is_long_segment(begin_segment - 1) &&
        !pool_chunk(begin_segment - 1, begin_cost, end_cost)) {
      return false;
    }
    if (begin_segment < end_segment && is_long_segment(end_segment - 1)) {
      --end_segment;
      if (!pool_chunk(end_segment, begin_cost, end_cost)) return false;
    }
    return begin_segment == end_segment ||
           pool_range({table, width, segments, begin_segment, end_segment, entry_count}, 0);
  };
  ParallelExecutor serial_executor;
  std::atomic<bool> in_range = true;
  const Index total_cost = costs.GetStartCost(segments.count);
  const Index cost_per_task =
      std::clamp<Index>(kTaskBytes / (width * GetElementSize(table.type)), 16, kChunkSize);
  const double total_bytes =
      1.0 * total_cost * std::max<Index>(width * GetElementSize(accumulator_type), 32);
  ParallelExecutor& selected_executor =
      total_bytes < kMinParallelBytes ? serial_executor : executor;
  selected_executor.ParallelFor(total_cost, cost_per_task, [&](Index begin_cost, Index end_cost) {
    if (!run_task(begin_cost, end_cost)) in_range = false;
  });
  if (!in_range) return false;

  // Add the partial sums of each long segment.
  std::vector<Index> slots;
  for (const Index segment : long_segments) {
    if (segment < 0) continue;
    slots.clear();
    for (Index entry = splits[segment]; entry < splits[segment + 1]; entry += kChunkSize) {
      slots.push_back(get_partial_sum_slot(segment, entry));
    }
    const Index slot_splits[] = {0, Index(slots.size())};
    Segments reduction{1, slot_splits, {slots.data()}, {}};
    if (segments.scales) {
      reduction.scales = MatrixView{accumulator_type, segments.scales}.GetElementAddress(segment);
    }
    pool_range({partial_sums, width, reduction, 0, 1, slot_splits[1]}, segment);
  }
  return true;
}

}  // namespace

bool PoolSegments(ParallelExecutor& executor, MatrixView table, Index width,
                  const Segments& segments, MutableMatrixView output, const Index* targets) {
  TSO_ASSERT(GetAccumulatorType(output.type) == GetAccumulatorType(table.type));
  if (IsHalfPrecision(output.type)) {
    const auto convert_sums = [&](Index begin_segment, Index end_segment, MatrixView sums) {
      if (targets == nullptr) {
        return ConvertRows(sums, output.Slice(begin_segment), end_segment - begin_segment, width);
      }
      for (Index segment = begin_segment; segment < end_segment; ++segment) {
        __builtin_prefetch(
            output.Slice(targets[std::min(segment + kPrefetchDistance, end_segment - 1)]).data);
        ConvertRows(sums.Slice(segment - begin_segment), output.Slice(targets[segment]), 1, width);
      }
    };
    return PoolIntoSink(executor, table, width, segments, convert_sums);
  }
  return RunPoolTasks(executor, table, width, segments, [&](PoolRange range, Index segment_offset) {
    range.targets = targets ? targets + segment_offset : nullptr;
    range.output = targets ? output : output.Slice(segment_offset + range.begin_segment);
    return RunPoolLoop(range);
  });
}

bool PoolIntoSink(ParallelExecutor& executor, MatrixView table, Index width,
                  const Segments& segments, PoolSink sink, SinkPrefetch sink_prefetch) {
  const DType accumulator_type = GetAccumulatorType(table.type);
  return RunPoolTasks(executor, table, width, segments, [&](PoolRange range, Index segment_offset) {
    const Index row_bytes = width * GetElementSize(accumulator_type);
    const Index end = range.end_segment;
    const Index batch_size =
        std::min(CeilDiv(kSinkBatchBytes, row_bytes), end - range.begin_segment);
    const AlignedBuffer batch_sums(batch_size, row_bytes);
    range.output = {accumulator_type, batch_sums.raw_data(), width};
    if (sink_prefetch.keys != nullptr) {
      range.sink_prefetch = {sink_prefetch.keys + segment_offset, sink_prefetch.rows};
    }
    for (; range.begin_segment < end; range.begin_segment = range.end_segment) {
      range.end_segment = std::min(range.begin_segment + batch_size, end);
      if (!RunPoolLoop(range)) return false;
      sink(segment_offset + range.begin_segment, segment_offset + range.end_segment, range.output);
      range.is_continuation = true;
    }
    return true;
  });
}

KeyedSums ComputeSums(ParallelExecutor& executor, PendingSums pending, DType output_type) {
  const Index count = pending.keyed.segments.count;
  const Index width = pending.width;
  AlignedBuffer sums(count, width * GetElementSize(output_type));
  PoolSegments(executor, pending.source, width, pending.keyed.segments,
               {output_type, sums.raw_data(), width});
  return {count, std::move(pending.keyed.groups.keys), std::move(sums)};
}

}  // namespace tso
