// Each task scans all ids and selects those that hash to its shard, which is cheaper than grouping.
#include "cc/core/sparse/ordered_scatter.h"

#include <utility>

namespace tso {
namespace {

constexpr Index kBatchSize = 1024;
// Below this many bytes per shard, waking a worker takes longer than the work.
constexpr Index kMinBytesPerShard = Index{512} << 10;
constexpr Index kCacheLineBytes = 64;

}  // namespace

void ScatterInOrder(ParallelExecutor& executor, const Index* ids, Index count, Index row_bytes,
                    absl::FunctionRef<void(const ScatterEntries&)> write_rows) {
  if (row_bytes == 0) return;
  const Index min_rows_per_shard = CeilDiv(kMinBytesPerShard, std::max(row_bytes, kCacheLineBytes));
  const uint64_t shard_count =
      std::clamp<Index>(count / min_rows_per_shard, 1, std::max(executor.thread_count(), 1));
  // Assign adjacent short rows to the same shard, to avoid false sharing.
  const int ignored_low_bits = BitWidth((2 * kCacheLineBytes - 1) / row_bytes);
  executor.RunTasks(shard_count, [=](uint64_t shard) {
    Index batch_ids[kBatchSize];
    Index positions[kBatchSize];
    Index batch_size = 0;
    for (Index i = 0; i < count; ++i) {
      const Index id = ids[i];
      const uint32_t hash = static_cast<uint32_t>(id >> ignored_low_bits) * 0x9E3779B1u;
      batch_ids[batch_size] = id;
      positions[batch_size] = i;
      const bool is_in_shard = ((hash * shard_count) >> 32) == shard;
      batch_size += (id >= 0) & is_in_shard;
      if (batch_size == kBatchSize) {
        write_rows({batch_ids, positions, std::exchange(batch_size, 0)});
      }
    }
    if (batch_size > 0) write_rows({batch_ids, positions, batch_size});
  });
}

}  // namespace tso
