// An array of distinct keys with its hash index.
#ifndef TSO_CORE_DYNAMIC_KEY_LIST_H_
#define TSO_CORE_DYNAMIC_KEY_LIST_H_

#include "absl/types/span.h"
#include "cc/core/dynamic/key_index.h"
#include "cc/core/dynamic/resizable_array.h"

namespace tso {

// The state that is derived from an array of KeyEntry and cached between calls.
struct KeyCache {
  // Returns the index of the first duplicate key, or KeyIndex::kNotFound.
  Index Rebuild(const KeyEntry* entries, Index size);

  KeyIndex index;
  uint64_t digest = 0;  // ComputeKeyDigest of all entries. KeyList::Erase does not update it.
};

// A view that keeps an array of KeyEntry and its cache consistent.
class KeyList {
 public:
  KeyList() = default;
  KeyList(ResizableArray* array, KeyCache* cache) : array_(array), cache_(cache) {}

  Index size() const { return array_->row_count(); }
  KeyEntry* entries() const { return static_cast<KeyEntry*>(array_->data()); }
  uint64_t digest() const { return cache_->digest; }
  // Writes the index of each key, or KeyIndex::kNotFound.
  void Find(const int64_t* keys, Index count, Index* indices) const;

  // Must precede any write. If it throws std::bad_alloc, nothing has changed.
  void Reserve(Index capacity);
  // The keys must be absent.
  void Append(absl::Span<const KeyEntry> new_entries);
  // The keys must be present. The last entries move into the gaps.
  void Erase(absl::Span<const int64_t> keys);
  // Keeps the entries at the ascending `indices`. If it throws std::bad_alloc, nothing has changed.
  void Compact(absl::Span<const Index> indices);

 private:
  ResizableArray* array_ = nullptr;
  KeyCache* cache_ = nullptr;
};

}  // namespace tso

#endif  // TSO_CORE_DYNAMIC_KEY_LIST_H_
