// Table versions, which map a gradient's row indices after a dynamic table is renumbered.
#ifndef TSO_CORE_DYNAMIC_TABLE_VERSION_H_
#define TSO_CORE_DYNAMIC_TABLE_VERSION_H_

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "cc/core/dynamic/key_list.h"

namespace tso {

// One numbering of a table's rows. Appending rows keeps it; a removal or a load retires it.
class TableVersion {
 public:
  bool is_retired() const { return is_retired_; }

  // Maps row indices of this retired version to those of `current_keys`. A removed key or an
  // out-of-range index maps to KeyIndex::kNotFound.
  void RemapRows(absl::Span<const Index> rows, const KeyList& current_keys, Index* result) const;

 private:
  friend class VersionHistory;

  std::atomic<bool> is_retired_ = false;
  std::vector<int64_t> keys_;  // By row index. Set on retirement.
};

// How a lookup was called, which decides whether its gradient may be applied.
enum class LookupMode {
  kTraining,   // May always be applied.
  kInference,  // May be applied unless the table is empty, since it would remain empty.
  kNoTape,     // Must not be applied: `training` was None, and the lookup could not admit keys.
};

// The lookup that a gradient comes from.
struct GradientOrigin {
  std::shared_ptr<const TableVersion> version;
  LookupMode mode = LookupMode::kTraining;
  std::optional<std::vector<Index>> rows = {};  // The gradient's indices, once it is computed.
};

// Consecutive slices of a gradient that share an origin.
struct GradientPart {
  std::shared_ptr<const GradientOrigin> origin;  // Null for indices of the current version.
  Index slice_count;
};

// A table's current version, and its gradients that are computed but not applied. Thread-safe.
class VersionHistory {
 public:
  std::shared_ptr<const TableVersion> current() const;

  // Must be called before `entries` are renumbered. Copies their keys only if the current version
  // is still referenced. If it throws std::bad_alloc, nothing has changed.
  void Retire(absl::Span<const KeyEntry> entries);

  void AddPending(std::shared_ptr<const GradientOrigin> origin);
  void ClearPending();

  // Finds the origins of a sparse gradient. TensorFlow sums such gradients by concatenation, and
  // keeps only one origin, `known_origin`, which may be null. Returns nullopt if the indices may
  // belong to more than one version.
  std::optional<std::vector<GradientPart>> SplitGradient(
      absl::Span<const Index> rows,
      const std::shared_ptr<const GradientOrigin>& known_origin) const;

  // Whether the table was renumbered after its newest pending gradient was computed.
  bool IsNewestPendingStale() const;

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<TableVersion> current_ = std::make_shared<TableVersion>();
  std::deque<std::shared_ptr<const GradientOrigin>> pending_;
};

}  // namespace tso

#endif  // TSO_CORE_DYNAMIC_TABLE_VERSION_H_
