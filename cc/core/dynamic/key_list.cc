#include "cc/core/dynamic/key_list.h"

#include <algorithm>

namespace tso {

Index KeyCache::Rebuild(const KeyEntry* entries, Index size) {
  const Index duplicate = index.Rebuild(entries, size, size);
  digest = ComputeKeyDigest(entries, 0, size);
  return duplicate;
}

void KeyList::Find(const int64_t* keys, Index count, Index* indices) const {
  const KeyEntry* const all_entries = entries();
  for (Index offset = 0; offset < count; offset += KeyIndex::kBlockSize) {
    cache_->index.Find(all_entries, keys + offset, std::min(KeyIndex::kBlockSize, count - offset),
                       indices + offset);
  }
}

void KeyList::Reserve(Index capacity) {
  array_->Reserve(capacity);
  if (capacity > cache_->index.capacity()) cache_->index.Rebuild(entries(), size(), capacity);
}

void KeyList::Append(absl::Span<const KeyEntry> new_entries) {
  const Index begin = size();
  array_->Resize(begin + new_entries.size());
  std::copy(new_entries.begin(), new_entries.end(), entries() + begin);
  cache_->index.Add(entries(), begin, size());
  cache_->digest += ComputeKeyDigest(entries(), begin, size());
}

void KeyList::Erase(absl::Span<const int64_t> keys) {
  Index remaining = size();
  for (const int64_t key : keys) cache_->index.Erase(entries(), remaining--, key);
  array_->Resize(remaining);
}

void KeyList::Compact(absl::Span<const Index> indices) {
  KeyEntry* const all_entries = entries();
  cache_->index.Rebuild(all_entries, 0, indices.size());
  for (size_t i = 0; i < indices.size(); ++i) all_entries[i] = all_entries[indices[i]];
  array_->Resize(indices.size());
  cache_->index.Add(all_entries, 0, size());
  cache_->digest = ComputeKeyDigest(all_entries, 0, size());
}

}  // namespace tso
