#include "cc/core/dynamic/table_version.h"

#include <algorithm>
#include <tuple>

namespace tso {
namespace {

// Bounds the memory of gradients that are never applied, such as those of a skipped step.
constexpr size_t kMaxPendingGradients = 64;

bool StartsWith(absl::Span<const Index> rows, const std::vector<Index>& prefix) {
  return !prefix.empty() && prefix.size() <= rows.size() &&
         std::equal(prefix.begin(), prefix.end(), rows.begin());
}

}  // namespace

void TableVersion::RemapRows(absl::Span<const Index> rows, const KeyList& current_keys,
                             Index* result) const {
  TSO_ASSERT(is_retired_);
  const auto is_valid = [&](Index row) { return uint64_t(row) < keys_.size(); };
  std::vector<int64_t> keys;
  keys.reserve(rows.size());
  for (const Index row : rows) keys.push_back(is_valid(row) ? keys_[row] : 0);
  current_keys.Find(keys.data(), keys.size(), result);
  for (size_t i = 0; i < rows.size(); ++i) {
    if (!is_valid(rows[i])) result[i] = KeyIndex::kNotFound;
  }
}

std::shared_ptr<const TableVersion> VersionHistory::current() const {
  const std::lock_guard lock(mutex_);
  return current_;
}

void VersionHistory::Retire(absl::Span<const KeyEntry> entries) {
  const std::lock_guard lock(mutex_);
  if (current_.use_count() == 1) return;
  auto next = std::make_shared<TableVersion>();
  current_->keys_.reserve(entries.size());
  for (const KeyEntry& entry : entries) current_->keys_.push_back(entry.key);
  current_->is_retired_ = true;
  current_ = std::move(next);
}

void VersionHistory::AddPending(std::shared_ptr<const GradientOrigin> origin) {
  const std::lock_guard lock(mutex_);
  pending_.push_back(std::move(origin));
  if (pending_.size() > kMaxPendingGradients) pending_.pop_front();
}

void VersionHistory::ClearPending() {
  const std::lock_guard lock(mutex_);
  pending_.clear();
}

bool VersionHistory::IsNewestPendingStale() const {
  const std::lock_guard lock(mutex_);
  return !pending_.empty() && pending_.back()->version->is_retired();
}

std::optional<std::vector<GradientPart>> VersionHistory::SplitGradient(
    absl::Span<const Index> rows, const std::shared_ptr<const GradientOrigin>& known_origin) const {
  const std::lock_guard lock(mutex_);
  const std::vector<GradientPart> single_part{{known_origin, Index(rows.size())}};
  if (known_origin && known_origin->rows && absl::MakeConstSpan(*known_origin->rows) == rows) {
    return single_part;
  }
  const TableVersion* const version = known_origin ? known_origin->version.get() : current_.get();
  const bool has_one_version =
      std::all_of(pending_.begin(), pending_.end(),
                  [&](const auto& other) { return other->version.get() == version; });
  const bool has_no_tape = std::any_of(pending_.begin(), pending_.end(), [](const auto& other) {
    return other->mode == LookupMode::kNoTape;
  });
  if (has_one_version && !has_no_tape) return single_part;

  // Each part equals a pending gradient. Among equal gradients, those computed together with
  // `known_origin` have its version, or else are nearest to it in `pending_`. A tie goes to the
  // newer one, since the older may remain from a step that failed.
  const Index known_position =
      std::find(pending_.begin(), pending_.end(), known_origin) - pending_.begin();
  const auto rank_match = [&](Index i) {
    return std::tuple(pending_[i]->rows->size(), pending_[i]->version.get() == version,
                      -std::abs(i - known_position), i);
  };
  std::vector<bool> is_used(pending_.size());
  std::vector<GradientPart> parts;
  while (!rows.empty()) {
    std::vector<Index> matches;
    for (size_t i = 0; i < pending_.size(); ++i) {
      if (!is_used[i] && StartsWith(rows, *pending_[i]->rows)) matches.push_back(i);
    }
    if (matches.empty()) return has_one_version ? std::optional(single_part) : std::nullopt;
    const Index best = *std::max_element(matches.begin(), matches.end(), [&](Index a, Index b) {
      return rank_match(a) < rank_match(b);
    });
    const auto is_other_version = [&](Index i) {
      return pending_[i]->version != pending_[best]->version;
    };
    if (!known_origin && std::any_of(matches.begin(), matches.end(), is_other_version)) return {};
    is_used[best] = true;
    parts.push_back({pending_[best], Index(pending_[best]->rows->size())});
    rows.remove_prefix(parts.back().slice_count);
  }
  return parts;
}

}  // namespace tso
