// Open addressing with linear probing and a load factor of at most 0.5.
#include "cc/core/dynamic/key_index.h"

#include <new>

#include "cc/core/unique/id_hash_table.h"

namespace tso {

uint64_t ComputeKeyDigest(const KeyEntry* entries, Index begin, Index end) {
  uint64_t sum = 0;
  for (Index i = begin; i < end; ++i) sum += MixHash(entries[i].key ^ MixHash(i + 1));
  return sum;
}

inline uint64_t KeyIndex::FindCandidateSlot(uint64_t slot_index, uint64_t hash) const {
  for (;; slot_index = (slot_index + 1) & mask_) {
    const uint32_t slot = slots()[slot_index];
    const bool tag_matches = (slot ^ uint32_t(hash)) <= mask_;
    if ((slot == 0) | tag_matches) return slot_index;
  }
}

uint64_t KeyIndex::FindSlot(const KeyEntry* entries, int64_t key, uint64_t hash) const {
  uint64_t slot_index = FindCandidateSlot(GetHomeIndex(hash), hash);
  while (slots()[slot_index] != 0 && entries[DecodeEntryIndex(slots()[slot_index])].key != key) {
    slot_index = FindCandidateSlot((slot_index + 1) & mask_, hash);
  }
  return slot_index;
}

Index KeyIndex::Rebuild(const KeyEntry* entries, Index size, Index capacity) {
  const int slot_bits = BitWidth(2 * std::max<Index>(capacity, 512) - 1);
  if (slot_bits > 32) throw std::bad_alloc();
  {  // This scope unmaps the old slots before the new pages are accessed, to limit peak memory.
    MappedBuffer new_buffer;
    new_buffer.Reserve(sizeof(uint32_t) << slot_bits);
    slot_buffer_ = std::move(new_buffer);
  }
  mask_ = (uint64_t{1} << slot_bits) - 1;
  shift_ = 64 - slot_bits;
  return Add(entries, 0, size);
}

// Each pass prefetches what the next pass reads, so that the block's cache misses overlap.
void KeyIndex::Find(const KeyEntry* entries, const int64_t* keys, Index count,
                    Index* __restrict indices) const {
  TSO_ASSERT(count <= kBlockSize);
  uint64_t hashes[kBlockSize];
  std::copy_n(keys, count, hashes);
  MixHashInPlace(hashes, count);
  for (Index i = 0; i < count; ++i) __builtin_prefetch(slots() + GetHomeIndex(hashes[i]));
  for (Index i = 0; i < count; ++i) {
    const uint64_t slot_index = FindCandidateSlot(GetHomeIndex(hashes[i]), hashes[i]);
    indices[i] = DecodeEntryIndex(slots()[slot_index]);
    __builtin_prefetch(entries + std::max<Index>(indices[i], 0));
  }
  for (Index i = 0; i < count; ++i) {
    if (indices[i] == kNotFound || entries[indices[i]].key == keys[i]) continue;
    indices[i] = DecodeEntryIndex(slots()[FindSlot(entries, keys[i], hashes[i])]);
  }
}

Index KeyIndex::Add(const KeyEntry* entries, Index begin, Index end) {
  TSO_ASSERT(end <= capacity());
  constexpr Index kPrefetchDistance = 32;
  for (Index i = begin; i < end; ++i) {
    const int64_t prefetch_key = entries[std::min(i + kPrefetchDistance, end - 1)].key;
    __builtin_prefetch(slots() + GetHomeIndex(MixHash(prefetch_key)), 1);
    const uint64_t hash = MixHash(entries[i].key);
    uint32_t& slot = slots()[FindSlot(entries, entries[i].key, hash)];
    if (slot != 0) return i;
    slot = EncodeSlot(hash, i);
  }
  return kNotFound;
}

void KeyIndex::Erase(KeyEntry* entries, Index size, int64_t key) {
  uint64_t gap_index = FindSlot(entries, key, MixHash(key));
  const Index entry_index = DecodeEntryIndex(slots()[gap_index]);
  TSO_ASSERT(0 <= entry_index && entry_index < size);
  // Backward-shift deletion: move each later slot of the cluster into the gap, unless that would
  // put it before its home index.
  for (uint64_t slot_index = (gap_index + 1) & mask_; slots()[slot_index] != 0;
       slot_index = (slot_index + 1) & mask_) {
    const uint64_t home_index =
        GetHomeIndex(MixHash(entries[DecodeEntryIndex(slots()[slot_index])].key));
    if (((slot_index - home_index) & mask_) >= ((slot_index - gap_index) & mask_)) {
      slots()[gap_index] = slots()[slot_index];
      gap_index = slot_index;
    }
  }
  slots()[gap_index] = 0;
  if (entry_index == size - 1) return;
  const KeyEntry last_entry = entries[size - 1];
  const uint64_t last_hash = MixHash(last_entry.key);
  slots()[FindSlot(entries, last_entry.key, last_hash)] = EncodeSlot(last_hash, entry_index);
  entries[entry_index] = last_entry;
}

}  // namespace tso
