#include "cc/core/dynamic/table_shard.h"

#include <atomic>
#include <cstring>
#include <numeric>

#include "cc/core/unique/unique.h"

namespace tso {
namespace {

constexpr Index kNotFound = KeyIndex::kNotFound;
constexpr Index kBlockSize = KeyIndex::kBlockSize;
constexpr Index kMissing = -2;  // Marks a missing key that Admit must count.

// A candidate's value holds its count in the low kCountBits bits, and the step in which it was last
// counted in the high bits. This is a stored format. Files of release 0.3.0 have step 0.
constexpr int kCountBits = 31;
constexpr Index kMaxCount = (Index{1} << kCountBits) - 1;
constexpr Index kMaxCandidateStep = INT64_MAX >> kCountBits;

Index PackCandidate(Index count, Index step) {
  return std::min(step, kMaxCandidateStep) << kCountBits | std::min(count, kMaxCount);
}
Index GetCandidateCount(KeyEntry entry) { return std::max<Index>(entry.value, 0) & kMaxCount; }
Index GetCandidateStep(KeyEntry entry) { return std::max<Index>(entry.value, 0) >> kCountBits; }

}  // namespace

TableCounters& DynamicTableShard::GetMutableCounters() {
  counters_->Reserve(0);
  return *static_cast<TableCounters*>(counters_->data());
}

bool DynamicTableShard::HasPrefix(Index key_count, uint64_t digest) const {
  return uint64_t(key_count) <= uint64_t(keys_.size()) &&
         digest + ComputeKeyDigest(keys_.entries(), key_count, keys_.size()) == keys_.digest();
}

Index DynamicTableShard::FindRowIndices(ParallelExecutor& executor,
                                        absl::Span<const KeyLookup> lookups,
                                        Index missing_row) const {
  std::atomic<Index> total_missing = 0;
  for (const KeyLookup& lookup : lookups) {
    executor.ParallelFor(lookup.key_count, 16 * kBlockSize, [&](Index begin, Index end) {
      const bool has_padding = lookup.padding_key.has_value();
      const int64_t padding_key_value = lookup.padding_key.value_or(0);
      Index missing_count = 0;
      for (; begin < end; begin += kBlockSize) {
        const Index count = std::min(kBlockSize, end - begin);
        Index* const rows = lookup.row_indices + begin;
        int64_t keys[kBlockSize];
        lookup.read_keys(begin, count, keys);
        keys_.Find(keys, count, rows);
        const auto all_bits = std::accumulate(rows, rows + count, Index{0}, std::bit_or());
        if (all_bits >= 0 && !has_padding) continue;
        // Branch-free, because padding and missing keys are unpredictable.
        for (Index i = 0; i < count; ++i) {
          const bool is_padding = has_padding & (keys[i] == padding_key_value);
          const bool is_missing = (rows[i] < 0) & !is_padding;
          rows[i] = (rows[i] | -Index{is_padding}) + is_missing * (missing_row - kNotFound);
          missing_count += is_missing;
        }
      }
      total_missing += missing_count;
    });
  }
  return total_missing;
}

void DynamicTableShard::Find(ParallelExecutor& executor,
                             absl::Span<const KeyLookup> lookups) const {
  FindRowIndices(executor, lookups, kNotFound);
}

void DynamicTableShard::Admit(ParallelExecutor& executor, absl::Span<const KeyLookup> lookups,
                              Index min_count) {
  const Index missing_count = FindRowIndices(executor, lookups, kMissing);
  if (missing_count == 0) return;

  const Buffer<int64_t> missing_keys(missing_count);
  const Buffer<Index*> outputs(missing_count);
  Index next = 0;
  for (const KeyLookup& lookup : lookups) {
    for (Index i = 0; i < lookup.key_count; ++i) {
      if (lookup.row_indices[i] != kMissing) continue;
      lookup.read_keys(i, 1, &missing_keys[next]);
      outputs[next++] = lookup.row_indices + i;
    }
  }
  const Buffer<Index> unique_ids(missing_count);
  UniqueResult<Index> unique{1, missing_count, unique_ids.data()};
  FindUnique(executor, NumericArray{missing_keys.data(), sizeof(int64_t), NumericArray::kSigned},
             unique);
  const Buffer<Index> counts = CountOccurrences(executor, unique);
  std::vector<int64_t> keys(unique.unique_count());
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = missing_keys[unique.first_positions[i]];
  std::vector<Index> candidate_indices(keys.size());
  std::vector<Index> rows(keys.size(), kNotFound);
  candidates_.Find(keys.data(), keys.size(), candidate_indices.data());

  TableCounters& counters = GetMutableCounters();
  const Index row_count = keys_.size();
  const Index step = counters.step + 1;
  std::vector<KeyEntry> admitted_entries, new_candidates;
  std::vector<int64_t> promoted_keys;
  for (size_t i = 0; i < keys.size(); ++i) {
    const bool is_candidate = candidate_indices[i] != kNotFound;
    if (is_candidate) counts[i] += GetCandidateCount(candidates_.entries()[candidate_indices[i]]);
    if (counts[i] >= min_count) {
      rows[i] = row_count + admitted_entries.size();
      admitted_entries.push_back({keys[i], step});
      if (is_candidate) promoted_keys.push_back(keys[i]);
    } else if (!is_candidate) {
      new_candidates.push_back({keys[i], PackCandidate(counts[i], step)});
    }
  }
  rows_->Reserve(row_count + admitted_entries.size());
  keys_.Reserve(row_count + admitted_entries.size());
  candidates_.Reserve(candidates_.size() + new_candidates.size());

  KeyEntry* const candidates = candidates_.entries();
  for (size_t i = 0; i < keys.size(); ++i) {
    if (candidate_indices[i] == kNotFound) continue;
    candidates[candidate_indices[i]].value = PackCandidate(counts[i], step);
  }
  candidates_.Erase(promoted_keys);
  candidates_.Append(new_candidates);
  keys_.Append(admitted_entries);
  rows_->Resize(keys_.size());
  counters.digest = keys_.digest();
  for (Index i = 0; i < missing_count; ++i) *outputs[i] = rows[unique_ids[i]];
}

void DynamicTableShard::Assign(ParallelExecutor& executor, const KeyLookup& lookup,
                               const void* values) {
  rows_->Reserve(0);
  keys_.Reserve(0);
  Admit(executor, {&lookup, 1}, 1);
  char* const data = rows_->GetRowAddress(0);
  KeyEntry* const entries = keys_.entries();
  const Index row_bytes = rows_->bytes_per_row();
  const Index step = counters().step + 1;
  for (Index i = 0; i < lookup.key_count; ++i) {
    std::memcpy(data + lookup.row_indices[i] * row_bytes,
                static_cast<const char*>(values) + i * row_bytes, row_bytes);
    entries[lookup.row_indices[i]].value = step;
  }
}

void DynamicTableShard::Remove(ParallelExecutor& executor, const KeyLookup& lookup) {
  Find(executor, {&lookup, 1});
  std::vector<bool> is_removed(keys_.size());
  for (const Index row : absl::MakeSpan(lookup.row_indices, lookup.key_count)) {
    if (row != kNotFound) is_removed[row] = true;
  }
  std::vector<Index> kept_rows;
  for (size_t row = 0; row < is_removed.size(); ++row) {
    if (!is_removed[row]) kept_rows.push_back(row);
  }
  if (kept_rows.size() == is_removed.size()) return;

  TableCounters& counters = GetMutableCounters();
  rows_->Reserve(0);
  keys_.Reserve(0);
  versions_->Retire({keys_.entries(), is_removed.size()});
  keys_.Compact(kept_rows);
  counters.digest = keys_.digest();
  char* const data = rows_->GetRowAddress(0);
  const Index row_bytes = rows_->bytes_per_row();
  for (Index row = 0; row < Index(kept_rows.size()); ++row) {
    if (kept_rows[row] != row) {
      std::memcpy(data + row * row_bytes, data + kept_rows[row] * row_bytes, row_bytes);
    }
  }
  rows_->Resize(keys_.size());
}

void DynamicTableShard::MarkRowsChanged(ParallelExecutor& executor, absl::Span<const Index> rows) {
  constexpr Index kPrefetchDistance = 32;
  TSO_ASSERT(std::all_of(rows.begin(), rows.end(), [&](Index row) { return row < keys_.size(); }));
  keys_.Reserve(0);
  KeyEntry* const entries = keys_.entries();
  const Index step = counters().step + 1;
  executor.ParallelFor(rows.size(), kMinElementsPerTask / 2, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      const Index prefetch_row = rows[std::min(i + kPrefetchDistance, end - 1)];
      __builtin_prefetch(entries + std::max<Index>(prefetch_row, 0), 1);
      // Atomic, since another thread may store the same value for a repeated row.
      if (rows[i] >= 0) __atomic_store_n(&entries[rows[i]].value, step, __ATOMIC_RELAXED);
    }
  });
}

void DynamicTableShard::MarkAllRowsChanged() {
  keys_.Reserve(0);
  const Index step = counters().step + 1;
  for (KeyEntry& entry : absl::MakeSpan(keys_.entries(), keys_.size())) entry.value = step;
}

void DynamicTableShard::PruneCandidates(Index last_stale_step, Index max_count) {
  const KeyEntry* const entries = candidates_.entries();
  std::vector<Index> kept_indices;
  for (Index i = 0, size = candidates_.size(); i < size; ++i) {
    if (GetCandidateStep(entries[i]) > last_stale_step) kept_indices.push_back(i);
  }
  if (Index(kept_indices.size()) > max_count) {
    // The key breaks ties, so that the result does not depend on the order of the entries.
    std::nth_element(kept_indices.begin(), kept_indices.begin() + max_count, kept_indices.end(),
                     [&](Index a, Index b) {
                       return std::pair(entries[a].value, entries[a].key) >
                              std::pair(entries[b].value, entries[b].key);
                     });
    kept_indices.resize(max_count);
    std::sort(kept_indices.begin(), kept_indices.end());
  }
  if (Index(kept_indices.size()) == candidates_.size()) return;
  candidates_.Reserve(0);
  candidates_.Compact(kept_indices);
}

}  // namespace tso
