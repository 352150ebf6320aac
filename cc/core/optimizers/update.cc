// Partitions an update into tasks, each of which runs the loop of update_loop.cc.
#include "cc/core/optimizers/update.h"

#include <cstring>

#include "cc/core/optimizers/update_loop.h"
#include "cc/core/sparse/ordered_scatter.h"

namespace tso {
namespace {

// A tile of the gradient stays in the second-level cache while the variable and its slots stream
// through it. The loop interleaves two streams per array from this size; see kMinTwoStreamWidth.
constexpr Index kGradientTileElements = Index{1} << 14;
constexpr Index kGradientTilesPerTask = 4;

// Returns a rule called `name` that applies the rule `loop_name` to all rows.
RuleSpec MakeAllRowsRule(std::string_view name, std::string_view loop_name) {
  RuleSpec rule = *FindLoopRule(loop_name);
  rule.name = name;
  rule.updates_all_rows = true;
  return rule;
}

bool HasPerRowState(const Update& update) {
  return update.rule->row_state != RowState::kNone || update.penalty.last_steps != nullptr;
}

// Describes the elements [begin, end) of the variable as one slice, whose gradient starts at
// `gradient`. Valid only without per-row state.
SliceRange MakeFlatSlice(MatrixView gradient, Index begin, Index end) {
  return {gradient, 0, 1, nullptr, 0, begin, end - begin};
}

// A row of fewer than 16 elements still costs one vector and one cache line.
Index GetSlicesPerTask(Index width) { return GetRowsPerTask(std::max<Index>(width, 16)); }

void UpdateUniqueRows(ParallelExecutor& executor, const Update& update, MatrixView slices,
                      const Index* ids, Index count) {
  executor.ParallelFor(count, GetSlicesPerTask(update.width), [&](Index begin, Index end) {
    RunUpdateLoop(update, {slices.Slice(begin), begin, end, ids, count, 0, update.width});
  });
}

// Updates the rows [begin_row, end_row), whose dense gradient starts at `gradient`.
void UpdateRowRange(const Update& update, MatrixView gradient, Index begin_row, Index end_row) {
  const Index width = update.width;
  RunUpdateLoop(update, HasPerRowState(update)
                            ? SliceRange{gradient, begin_row, end_row, nullptr, 0, 0, width}
                            : MakeFlatSlice(gradient, begin_row * width, end_row * width));
}

// Equals UpdateAllRows on the dense form of `slices`, of which a task holds one tile at a time.
// `ids` must be strictly increasing.
//
// The moments of a row without a gradient decay toward zero. They never become subnormal, which
// would slow the pass, because kernels run with subnormal results flushed to zero.
void UpdateAllRowsInTiles(ParallelExecutor& executor, const Update& update, MatrixView slices,
                          const Index* ids, Index count) {
  const Index row_bytes = update.width * GetElementSize(slices.type);
  const Index rows_per_tile = CeilDiv(kGradientTileElements, update.width);
  const auto run_task = [&](Index task_begin, Index task_end) {
    const Index tile_capacity = std::min(rows_per_tile, task_end - task_begin);
    const AlignedBuffer tile_buffer(tile_capacity, row_bytes);
    const MutableMatrixView tile{slices.type, tile_buffer.raw_data(), update.width};
    std::memset(tile.data, 0, tile_capacity * row_bytes);
    Index next_slice = std::lower_bound(ids, ids + count, task_begin) - ids;
    for (Index begin_row = task_begin; begin_row < task_end; begin_row += rows_per_tile) {
      const Index end_row = std::min(begin_row + rows_per_tile, task_end);
      const Index first_slice = next_slice;
      for (; next_slice < count && ids[next_slice] < end_row; ++next_slice) {
        std::memcpy(tile.Slice(ids[next_slice] - begin_row).data, slices.Slice(next_slice).data,
                    row_bytes);
      }
      UpdateRowRange(update, tile, begin_row, end_row);
      if (end_row == task_end) break;
      for (Index slice = first_slice; slice < next_slice; ++slice) {
        std::memset(tile.Slice(ids[slice] - begin_row).data, 0, row_bytes);
      }
    }
  };
  executor.ParallelFor(update.row_count, kGradientTilesPerTask * rows_per_tile, run_task);
}

}  // namespace

const RuleSpec* FindRule(std::string_view name) {
  static const RuleSpec kAllRowsRules[] = {MakeAllRowsRule("adam_all_rows", "adam"),
                                           MakeAllRowsRule("amsgrad_all_rows", "amsgrad")};
  for (const RuleSpec& rule : kAllRowsRules) {
    if (rule.name == name) return &rule;
  }
  return FindLoopRule(name);
}

void UpdateAllRows(ParallelExecutor& executor, const Update& update, MatrixView gradient) {
  if (update.width == 0) return;
  if (HasPerRowState(update)) {
    return UpdateUniqueRows(executor, update, gradient, nullptr, update.row_count);
  }
  executor.ParallelFor(update.row_count * update.width, 2 * kMinElementsPerTask,
                       [&](Index begin, Index end) {
                         RunUpdateLoop(update, MakeFlatSlice(gradient.Slice(0, begin), begin, end));
                       });
}

void UpdateRows(ParallelExecutor& executor, const Update& update, MatrixView slices,
                const Index* ids, Index count, const IdSummary& summary) {
  TSO_ASSERT(summary.in_range && AreAllAtMost({ids}, count, update.row_count - 1));
  if (update.width == 0) return;
  if (!summary.strictly_increasing) {
    UpdateRows(executor, update,
               {slices, update.width, SegmentByKey(executor, count, {{ids}, summary.bits})});
  } else if (update.rule->updates_all_rows) {
    UpdateAllRowsInTiles(executor, update, slices, ids, count);
  } else {
    UpdateUniqueRows(executor, update, slices, ids, count);
  }
}

void UpdateRows(ParallelExecutor& executor, const Update& update, const PendingSums& sums) {
  const Groups& rows = sums.keyed.groups;
  TSO_ASSERT(sums.width == update.width &&
             AreAllAtMost({rows.keys.data()}, rows.count, update.row_count - 1));
  if (update.width == 0) return;
  if (update.rule->updates_all_rows) {
    // The sums are stored, because pooling partitions the work by entries and the pass by rows.
    const DType type = GetAccumulatorType(sums.source.type);
    const AlignedBuffer buffer(rows.count, sums.width * GetElementSize(type));
    const MutableMatrixView slices{type, buffer.raw_data(), sums.width};
    PoolSegments(executor, sums.source, sums.width, sums.keyed.segments, slices);
    return UpdateAllRowsInTiles(executor, update, slices, rows.keys.data(), rows.count);
  }
  // Prefetching during pooling helps only wide rows without slots: a rule with slots has enough
  // work to hide the memory latency, and narrow rows have little latency to hide.
  const bool prefetches_rows = update.rule->slot_count == 0 && update.width >= 32;
  const SinkPrefetch sink_prefetch{prefetches_rows ? rows.keys.data() : nullptr, update.variable};
  PoolIntoSink(
      executor, sums.source, sums.width, sums.keyed.segments,
      [&](Index begin, Index end, MatrixView slices) {
        RunUpdateLoop(update, {slices, begin, end, rows.keys.data(), rows.count, 0, update.width});
      },
      sink_prefetch);
}

void UpdateRowsInOrder(ParallelExecutor& executor, TensorFlowRule rule, const Update& update,
                       MatrixView slices, const Index* ids, Index count) {
  ScatterInOrder(executor, ids, count, update.width * GetElementSize(slices.type),
                 [&](const ScatterEntries& entries) {
                   RunUpdateLoopInOrder(rule, update,
                                        {slices, 0, entries.count, entries.ids, entries.count, 0,
                                         update.width, entries.positions});
                 });
}

Update DecayAllRows(ParallelExecutor& executor, const Update& update) {
  if (update.rule->updates_all_rows) return update;
  Update decay = update;
  decay.rule = FindRule("decay");
  decay.penalty = {};
  UpdateAllRows(executor, decay, update.variable);  // The rule ignores its gradient.
  Update remaining_update = update;
  remaining_update.decay = 0;
  if (update.decay < 1) remaining_update.penalty.prior_decay_factor = 1 - update.decay;
  return remaining_update;
}

}  // namespace tso
