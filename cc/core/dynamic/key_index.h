// The hash index of a dynamic table: maps a key to its index in an externally owned entry array.
#ifndef TSO_CORE_DYNAMIC_KEY_INDEX_H_
#define TSO_CORE_DYNAMIC_KEY_INDEX_H_

#include "cc/core/base/mapped_buffer.h"
#include "cc/core/base/types.h"

namespace tso {

struct KeyEntry {
  int64_t key;
  int64_t value;
};

// Returns a checksum of the keys of entries [begin, end). Digests of adjacent ranges are additive.
uint64_t ComputeKeyDigest(const KeyEntry* entries, Index begin, Index end);

// Uses 8 to 16 bytes per key. No key value is reserved. Each method takes the current `entries`.
class KeyIndex {
 public:
  static constexpr Index kNotFound = -1;
  static constexpr Index kBlockSize = 256;

  // Rebuilds the index from `size` entries, with space for `capacity` keys. Returns the index of
  // the first duplicate key, or kNotFound. If it throws std::bad_alloc, the index is unchanged.
  Index Rebuild(const KeyEntry* entries, Index size, Index capacity);

  Index capacity() const { return (mask_ + 1) / 2; }

  // Writes the entry index, or kNotFound, of each of `count` <= kBlockSize keys to `indices`.
  void Find(const KeyEntry* entries, const int64_t* keys, Index count, Index* indices) const;

  // Adds entries [begin, end); requires end <= capacity(). Returns the index of the first duplicate
  // key, or kNotFound.
  Index Add(const KeyEntry* entries, Index begin, Index end);

  // Removes `key`, which must be among the `size` entries, and moves the last entry to its index.
  void Erase(KeyEntry* entries, Index size, int64_t key);

 private:
  // An empty slot is 0. Any other slot holds the entry index + 1 in its low bits and a hash tag in
  // its high bits, so that a probe rarely reads the entry of another key.
  uint32_t* slots() const { return static_cast<uint32_t*>(slot_buffer_.raw_data()); }
  uint64_t GetHomeIndex(uint64_t hash) const { return hash >> shift_; }
  uint32_t EncodeSlot(uint64_t hash, Index entry_index) const {
    return (hash & ~mask_) | (entry_index + 1);
  }
  Index DecodeEntryIndex(uint32_t slot) const { return Index(slot & mask_) - 1; }
  // Returns the first slot index from `slot_index` on whose slot is empty or has the tag of `hash`.
  uint64_t FindCandidateSlot(uint64_t slot_index, uint64_t hash) const;
  // Returns the index of the slot that holds `key`, or of the empty slot where it would be
  // inserted.
  uint64_t FindSlot(const KeyEntry* entries, int64_t key, uint64_t hash) const;

  MappedBuffer slot_buffer_;
  uint64_t mask_ = 0;
  int shift_ = 0;
};

}  // namespace tso

#endif  // TSO_CORE_DYNAMIC_KEY_INDEX_H_
