#include "cc/core/dynamic/slot_sync.h"

#include <cstring>

#include "cc/core/base/array_ops.h"

namespace tso {
namespace {

constexpr Index kNotFound = KeyIndex::kNotFound;

// Maps each table row to its previous slot row.
struct RowSources {
  Index aligned_count = 0;  // The number of leading rows whose slot rows do not move.
  // For each table row, a slot row or kNotFound. Empty if all rows after the aligned ones are new.
  std::vector<Index> rows;
  bool moves_in_place = true;  // Whether no slot row moves to a higher index.
};

RowSources FindRowSources(const DynamicTableShard& table, const ResizableArray& slot_keys,
                          uint64_t slot_digest) {
  const Index key_count = slot_keys.row_count();
  if (table.HasPrefix(key_count, slot_digest)) return {key_count, {}};
  std::vector<Index> table_rows(key_count);
  table.keys().Find(static_cast<const int64_t*>(slot_keys.data()), key_count, table_rows.data());
  RowSources sources{0, std::vector<Index>(table.keys().size(), kNotFound)};
  for (Index i = 0; i < key_count; ++i) {
    if (table_rows[i] == kNotFound) continue;
    sources.rows[table_rows[i]] = i;
    sources.moves_in_place &= table_rows[i] <= i;
  }
  return sources;
}

void InitializeSlotRow(const Slot& slot, MatrixView table_row, MutableMatrixView slot_row) {
  const Index width = slot_row.stride;
  if (slot.copies_row) {
    ConvertRows(table_row, slot_row, 1, width);
  } else if (slot.type == DType::kI64) {
    std::fill_n(slot_row.data_as<Index>(), width, slot.initial_value);
  } else {
    DispatchAccumulatorType(slot.type, [&](auto zero) {
      std::fill_n(slot_row.data_as<decltype(zero)>(), width, slot.initial_value);
    });
  }
}

// `scratch` has capacity for the slot's old rows, unless they move in place.
void SyncSlot(const Slot& slot, MatrixView table_rows, Index row_count, const RowSources& sources,
              void* scratch) {
  const Index row_bytes = slot.array->bytes_per_row();
  const Index old_row_count = slot.array->row_count();
  const MutableMatrixView rows{slot.type, slot.array->data(),
                               row_bytes / GetElementSize(slot.type)};
  const void* old_rows = rows.data;
  if (!sources.moves_in_place) {
    old_rows = std::memcpy(scratch, rows.data, old_row_count * row_bytes);
  }
  const Index first_row = old_row_count == 0 ? 0 : sources.aligned_count;
  for (Index row = first_row; row < row_count; ++row) {
    if (old_row_count == 0 || sources.rows.empty() || sources.rows[row] == kNotFound) {
      InitializeSlotRow(slot, table_rows.Slice(row), rows.Slice(row));
    } else {
      std::memmove(rows.Slice(row).data,
                   static_cast<const char*>(old_rows) + sources.rows[row] * row_bytes, row_bytes);
    }
  }
  slot.array->Resize(row_count);
}

}  // namespace

void SyncSlots(const DynamicTableShard& table, DType table_type, ResizableArray& slot_keys,
               uint64_t slot_digest, absl::Span<const Slot> slots) {
  const RowSources sources = FindRowSources(table, slot_keys, slot_digest);
  const Index row_count = table.keys().size();
  MappedBuffer scratch;
  slot_keys.Reserve(row_count);
  for (const Slot& slot : slots) {
    slot.array->Reserve(row_count);
    if (!sources.moves_in_place) {
      scratch.Reserve(slot.array->row_count() * slot.array->bytes_per_row());
    }
  }

  const MatrixView table_rows{table_type, table.rows().data(),
                              table.rows().bytes_per_row() / GetElementSize(table_type)};
  for (const Slot& slot : slots) SyncSlot(slot, table_rows, row_count, sources, scratch.raw_data());
  int64_t* const keys = static_cast<int64_t*>(slot_keys.data());
  const KeyEntry* const entries = table.keys().entries();
  for (Index row = sources.aligned_count; row < row_count; ++row) keys[row] = entries[row].key;
  slot_keys.Resize(row_count);
}

}  // namespace tso
