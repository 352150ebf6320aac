// A hash table that assigns consecutive ids to 64-bit keys in order of first occurrence.
//
// Abseil's flat_hash_map, which tf.unique uses, branches on whether a key is new, which is
// unpredictable for real ids. This table branches only on a collision, and processes keys in blocks
// so that it can prefetch.
#ifndef TSO_CORE_UNIQUE_ID_HASH_TABLE_H_
#define TSO_CORE_UNIQUE_ID_HASH_TABLE_H_

#include <algorithm>

#include "cc/core/base/aligned_buffer.h"
#include "cc/core/base/batched_loop.h"

namespace tso {

// A bijective hash, so hashes can be compared instead of keys. Its high bits depend on all key
// bits.
inline uint64_t MixHash(uint64_t key) {
  key = (key ^ (key >> 32)) * 0x9E3779B97F4A7C15;
  return (key ^ (key >> 32)) * 0xD6E8FEB86659FD93;
}

// Applies MixHash to each of `keys`, with SIMD.
void MixHashInPlace(uint64_t* keys, Index count);

// Keys must be results of MixHash. No key value is reserved.
template <class Id>
class IdHashTable {
 public:
  static constexpr Id kNotFound = -1;
  static constexpr Index kBlockSize = 1024;

  Index size() const { return size_; }
  // The position of the first occurrence of each id.
  const Index* first_positions() const { return &first_positions_[1]; }

  // Clears the table and reserves capacity for `expected_size` keys, whose highest `prefix_bits`
  // bits are equal.
  void Reset(Index expected_size, int prefix_bits = 0) {
    size_ = 0;
    prefix_bits_ = prefix_bits;
    Rehash(expected_size);
  }

  // Writes the id of each of `count` <= kBlockSize keys to `ids`, and inserts the new keys.
  // `get_position(i)` returns the input position of keys[i].
  template <class GetPosition>
  void Insert(const uint64_t* keys, Index count, GetPosition get_position, Id* __restrict ids) {
    TSO_ASSERT(count <= kBlockSize);
    if (size_ + count > capacity_) Rehash(2 * (size_ + count));
    const Prober prober = prober_;
    uint64_t* const stored_keys = keys_.data();
    Index* const first_positions = first_positions_.data();
    Index next_slot_value = size_ + 1;
    for (Index i = 0; i < count; ++i) {
      __builtin_prefetch(prober.slots +
                         prober.GetHomeIndex(keys[std::min(i + kPrefetchDistance, count - 1)]));
      const uint64_t key = keys[i];
      Id* const slot = prober.FindSlot(key);
      const Index is_new = *slot == 0;
      const Index slot_value = *slot | (next_slot_value & -is_new);
      stored_keys[next_slot_value] = key;
      first_positions[next_slot_value] = get_position(i);
      *slot = slot_value;
      ids[i] = slot_value - 1;
      next_slot_value += is_new;
    }
    size_ = next_slot_value - 1;
  }

  // Like Insert, but read-only: writes kNotFound for a missing key.
  void Lookup(const uint64_t* keys, Index count, Id* __restrict ids) const {
    const Prober prober = prober_;
    for (Index i = 0; i < count; ++i) ids[i] = prober.slots[prober.GetHomeIndex(keys[i])] - 1;
    // Without branching, collect the keys whose home slot holds another key. Then probe for them.
    uint16_t collisions[kBlockSize];
    Index collision_count = 0;
    RunBatchedLoop(
        0, count,
        [=](Index i) {
          const bool is_collision = (prober.keys[ids[i] + 1] != keys[i]) & (ids[i] >= 0);
          return std::pair(i, is_collision);
        },
        [&](std::pair<Index, bool> entry) {
          const auto [index, is_collision] = entry;
          collisions[collision_count] = index;
          collision_count += is_collision;
        });
    for (Index i = 0; i < collision_count; ++i) {
      const Index index = collisions[i];
      ids[index] = *prober.FindSlot(keys[index]) - 1;
    }
  }

 private:
  static constexpr Index kPrefetchDistance = 16;
  // A low load factor, because each collision costs a branch misprediction.
  static constexpr Index kMinSlotsPerKey = 4;

  // Linear probing. A slot holds id + 1, or 0 if it is empty.
  struct Prober {
    Id* slots;
    const uint64_t* keys;
    int shift;
    uint64_t mask;

    uint64_t GetHomeIndex(uint64_t key) const { return (key >> shift) & mask; }
    // Returns the slot that holds `key`, or the empty slot where it would be inserted.
    Id* FindSlot(uint64_t key) const {
      uint64_t index = GetHomeIndex(key);
      // The mask merges "slot is occupied" and "key differs" into a single branch.
      while (
          __builtin_expect(((keys[slots[index]] ^ key) & -uint64_t{slots[index] != 0}) != 0, 0)) {
        index = (index + 1) & mask;
      }
      return slots + index;
    }
  };

  void Rehash(Index capacity) {
    const int slot_bits = BitWidth(std::max<Index>(capacity, 2) * kMinSlotsPerKey - 1);
    const Index slot_count = Index{1} << slot_bits;
    capacity_ = slot_count / kMinSlotsPerKey;
    if (slot_count > allocated_slot_count_) {
      allocated_slot_count_ = slot_count;
      slots_ = Buffer<Id>(slot_count);
      GrowBuffer(keys_);
      GrowBuffer(first_positions_);
    }
    std::fill_n(slots_.data(), slot_count, 0);
    prober_ = {slots_.data(), keys_.data(), 64 - prefix_bits_ - slot_bits,
               uint64_t(slot_count - 1)};
    for (Index slot_value = 1; slot_value <= size_; ++slot_value) {
      *prober_.FindSlot(keys_[slot_value]) = slot_value;
    }
  }

  template <class T>
  void GrowBuffer(Buffer<T>& buffer) const {
    Buffer<T> new_buffer(capacity_ + 2);
    new_buffer[0] = 0;
    if (size_ > 0) std::copy_n(&buffer[1], size_, &new_buffer[1]);
    buffer = std::move(new_buffer);
  }

  Buffer<Id> slots_;
  Buffer<uint64_t> keys_;  // `keys_` and `first_positions_` are indexed by id + 1.
  Buffer<Index> first_positions_;
  Prober prober_{};
  Index size_ = 0;
  Index capacity_ = 0;
  Index allocated_slot_count_ = 0;
  int prefix_bits_ = 0;
};

}  // namespace tso

#endif  // TSO_CORE_UNIQUE_ID_HASH_TABLE_H_
