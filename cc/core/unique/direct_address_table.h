// The interface of IdHashTable for keys in a small range. A key is its slot index, so there are no
// collisions.
#ifndef TSO_CORE_UNIQUE_DIRECT_ADDRESS_TABLE_H_
#define TSO_CORE_UNIQUE_DIRECT_ADDRESS_TABLE_H_

#include "cc/core/base/array_ops.h"

namespace tso {

template <class Id>
class DirectAddressTable {
 public:
  static constexpr Id kNotFound = -1;

  // Holds at most `max_size` distinct keys in [0, range_size).
  DirectAddressTable(ParallelExecutor& executor, Index range_size, Index max_size)
      : slots_(range_size), first_positions_(std::min(range_size, max_size) + 1) {
    FillZero(executor, slots_.data(), range_size * sizeof(Id));
  }

  Index size() const { return size_; }
  // Returns the position of the first occurrence of each id. Invalidates the table.
  Buffer<Index> ReleaseFirstPositions() { return std::move(first_positions_); }

  template <class GetPosition>
  void Insert(const uint64_t* keys, Index count, GetPosition get_position, Id* __restrict ids) {
    Id* const slots = slots_.data();
    Index* const first_positions = first_positions_.data();
    Index size = size_;
    for (Index i = 0; i < count; ++i) {
      __builtin_prefetch(slots + keys[std::min(i + kPrefetchDistance, count - 1)]);
      Id& slot = slots[keys[i]];
      const Index is_new = slot == 0;
      const Index slot_value = slot | ((size + 1) & -is_new);
      first_positions[size] = get_position(i);
      slot = slot_value;
      ids[i] = slot_value - 1;
      size += is_new;
    }
    size_ = size;
  }

  void Lookup(const uint64_t* keys, Index count, Id* __restrict ids) const {
    const Id* const slots = slots_.data();
    for (Index i = 0; i < count; ++i) ids[i] = slots[keys[i]] - 1;
  }

 private:
  static constexpr Index kPrefetchDistance = 32;

  Buffer<Id> slots_;  // id + 1, or 0 if the slot is empty.
  Buffer<Index> first_positions_;
  Index size_ = 0;
};

}  // namespace tso

#endif  // TSO_CORE_UNIQUE_DIRECT_ADDRESS_TABLE_H_
