// Aligns optimizer slots with the rows of a dynamic table.
#ifndef TSO_CORE_DYNAMIC_SLOT_SYNC_H_
#define TSO_CORE_DYNAMIC_SLOT_SYNC_H_

#include "cc/core/dynamic/table_shard.h"

namespace tso {

struct Slot {
  ResizableArray* array;  // Has one row per slot key, or no rows.
  DType type;             // float32, float64 or int64.
  double initial_value;
  bool copies_row;  // Initialize from the table row instead of `initial_value`.
};

// Resizes and reorders each of `slots` to have one row per key of `table`, in the same order.
// `slot_keys` (int64) and `slot_digest` identify the slots' current rows. The caller must then
// store the table's digest as the new `slot_digest`. If it throws std::bad_alloc, nothing has
// changed.
void SyncSlots(const DynamicTableShard& table, DType table_type, ResizableArray& slot_keys,
               uint64_t slot_digest, absl::Span<const Slot> slots);

}  // namespace tso

#endif  // TSO_CORE_DYNAMIC_SLOT_SYNC_H_
