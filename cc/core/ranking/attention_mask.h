// Removes the masked rows of a history, and restores their positions in its gradient.
#ifndef TSO_CORE_RANKING_ATTENTION_MASK_H_
#define TSO_CORE_RANKING_ATTENTION_MASK_H_

#include "cc/core/base/aligned_buffer.h"
#include "cc/core/base/parallel_executor.h"

namespace tso {

// Selects the rows whose byte in `mask` is nonzero. `mask` must outlive this object.
class RowSelection {
 public:
  RowSelection(const uint8_t* mask, Index row_count);

  Index selected_count() const { return offsets_.back(); }

  // Returns the number of selected rows before `row`, which is in [0, row_count].
  Index CountSelectedBefore(Index row) const;

  // Returns the selected rows of `rows`.
  AlignedBuffer Compact(ParallelExecutor& executor, const void* rows, Index bytes_per_row) const;

  // Returns all rows: `selected_rows` at the selected positions, and zeros elsewhere.
  AlignedBuffer Expand(ParallelExecutor& executor, const void* selected_rows,
                       Index bytes_per_row) const;

 private:
  static constexpr Index kRowsPerBlock = 64;

  Index CountSelected(Index begin, Index end) const;

  // Calls `visit(row, compact_row, length, is_selected)` for runs of rows that cover the mask.
  template <class Visit>
  void ForEachRun(ParallelExecutor& executor, Index bytes_per_row, const Visit& visit) const;

  const uint8_t* mask_;
  Index row_count_;
  std::vector<Index> offsets_;  // The number of selected rows before each block, and the total.
};

}  // namespace tso

#endif  // TSO_CORE_RANKING_ATTENTION_MASK_H_
