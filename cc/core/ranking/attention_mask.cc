#include "cc/core/ranking/attention_mask.h"

#include <cstring>

namespace tso {

RowSelection::RowSelection(const uint8_t* mask, Index row_count)
    : mask_(mask), row_count_(row_count), offsets_{0} {
  for (Index begin = 0; begin < row_count; begin += kRowsPerBlock) {
    const Index end = std::min(begin + kRowsPerBlock, row_count);
    offsets_.push_back(offsets_.back() + CountSelected(begin, end));
  }
}

Index RowSelection::CountSelected(Index begin, Index end) const {
  uint8_t count = 0;  // Holds kRowsPerBlock, and lets the compiler add one vector of bytes at once.
  for (Index row = begin; row < end; ++row) count += mask_[row] != 0;
  return count;
}

Index RowSelection::CountSelectedBefore(Index row) const {
  const Index block = row / kRowsPerBlock;
  return offsets_[block] + CountSelected(block * kRowsPerBlock, row);
}

template <class Visit>
void RowSelection::ForEachRun(ParallelExecutor& executor, Index bytes_per_row,
                              const Visit& visit) const {
  if (bytes_per_row == 0) return;
  const Index rows_per_task = GetRowsPerTask(bytes_per_row / sizeof(double));
  executor.ParallelFor(row_count_, rows_per_task, [&](Index row, Index end) {
    Index compact_row = CountSelectedBefore(row);
    while (row < end) {
      const bool is_selected = mask_[row] != 0;
      Index length = 1;
      while (row + length < end && (mask_[row + length] != 0) == is_selected) ++length;
      visit(row, compact_row, length, is_selected);
      row += length;
      if (is_selected) compact_row += length;
    }
  });
}

AlignedBuffer RowSelection::Compact(ParallelExecutor& executor, const void* rows,
                                    Index bytes_per_row) const {
  AlignedBuffer result(selected_count(), bytes_per_row);
  ForEachRun(
      executor, bytes_per_row, [&](Index row, Index compact_row, Index length, bool is_selected) {
        if (!is_selected) return;
        std::memcpy(static_cast<char*>(result.raw_data()) + compact_row * bytes_per_row,
                    static_cast<const char*>(rows) + row * bytes_per_row, length * bytes_per_row);
      });
  return result;
}

AlignedBuffer RowSelection::Expand(ParallelExecutor& executor, const void* selected_rows,
                                   Index bytes_per_row) const {
  AlignedBuffer result(row_count_, bytes_per_row);
  ForEachRun(
      executor, bytes_per_row, [&](Index row, Index compact_row, Index length, bool is_selected) {
        char* const destination = static_cast<char*>(result.raw_data()) + row * bytes_per_row;
        if (is_selected) {
          std::memcpy(destination,
                      static_cast<const char*>(selected_rows) + compact_row * bytes_per_row,
                      length * bytes_per_row);
        } else {
          std::memset(destination, 0, length * bytes_per_row);
        }
      });
  return result;
}

}  // namespace tso
