// The algorithms of a dynamic table, on one shard.
#ifndef TSO_CORE_DYNAMIC_TABLE_SHARD_H_
#define TSO_CORE_DYNAMIC_TABLE_SHARD_H_

#include <functional>
#include <optional>

#include "cc/core/base/parallel_executor.h"
#include "cc/core/dynamic/table_version.h"

namespace tso {

// The layout of the `counters` variable, which is a stored format. Steps count from 1.
struct TableCounters {
  Index step;               // Completed optimizer steps.
  Index all_changed_step;   // The last step that changed every row.
  Index open_lookup_count;  // Only graphs stored by release 0.3.0 use it.
  uint64_t digest;          // ComputeKeyDigest of all keys.
  uint64_t seed;
};

// A batch of keys, and the output for the row index of each.
struct KeyLookup {
  Index key_count;
  std::function<void(Index begin, Index count, int64_t* keys)> read_keys;
  std::optional<int64_t> padding_key;  // A key that never has a row.
  Index* row_indices;
};

// Row i belongs to key i, and new rows are appended. A key's value is the step that last changed
// its row. A candidate is a key that is counted but has no row yet.
//
// A view: the caller locks the arrays, exclusively for any method that is not const. A method that
// throws std::bad_alloc leaves the same keys, rows and counts.
class DynamicTableShard {
 public:
  DynamicTableShard() = default;
  DynamicTableShard(ResizableArray* rows, KeyList keys, KeyList candidates,
                    ResizableArray* counters, VersionHistory* versions)
      : rows_(rows),
        keys_(keys),
        candidates_(candidates),
        counters_(counters),
        versions_(versions) {}

  const ResizableArray& rows() const { return *rows_; }
  const KeyList& keys() const { return keys_; }
  const TableCounters& counters() const { return *static_cast<TableCounters*>(counters_->data()); }
  TableCounters& GetMutableCounters();
  VersionHistory& versions() const { return *versions_; }

  // Returns whether the first `key_count` keys have `digest`. Takes time proportional to the number
  // of remaining keys.
  bool HasPrefix(Index key_count, uint64_t digest) const;

  // Writes each key's row index, or KeyIndex::kNotFound.
  void Find(ParallelExecutor& executor, absl::Span<const KeyLookup> lookups) const;

  // Like Find, but counts the missing keys, and appends an uninitialized row for each key whose
  // count reaches `min_count`.
  void Admit(ParallelExecutor& executor, absl::Span<const KeyLookup> lookups, Index min_count);

  // Stores `values`, which has one row per key. For duplicate keys, the last row is stored.
  void Assign(ParallelExecutor& executor, const KeyLookup& lookup, const void* values);

  // Removes the keys, and starts a new version if any was present. The remaining rows keep their
  // order.
  void Remove(ParallelExecutor& executor, const KeyLookup& lookup);

  // Records that the next step changes these rows. Negative indices are skipped.
  void MarkRowsChanged(ParallelExecutor& executor, absl::Span<const Index> rows);
  void MarkAllRowsChanged();

  // Drops the candidates that were last counted in `last_stale_step` or earlier, and then all but
  // the `max_count` most recent.
  void PruneCandidates(Index last_stale_step, Index max_count);

 private:
  // Like Find, but writes `missing_row` for each missing key other than the padding key. Returns
  // the number of such keys.
  Index FindRowIndices(ParallelExecutor& executor, absl::Span<const KeyLookup> lookups,
                       Index missing_row) const;

  ResizableArray* rows_ = nullptr;
  KeyList keys_, candidates_;
  ResizableArray* counters_ = nullptr;
  VersionHistory* versions_ = nullptr;
};

}  // namespace tso

#endif  // TSO_CORE_DYNAMIC_TABLE_SHARD_H_
