// Finds the unique values in each row of a matrix.
#ifndef TSO_CORE_UNIQUE_UNIQUE_H_
#define TSO_CORE_UNIQUE_UNIQUE_H_

#include <string_view>

#include "cc/core/base/aligned_buffer.h"
#include "cc/core/base/parallel_executor.h"
#include "cc/core/unique/numeric_keys.h"

namespace tso {

// Id is int32_t or int64_t, and must be able to represent `row_length`.
template <class Id>
struct UniqueResult {
  Index row_count, row_length;
  Id* ids;  // [row_count, row_length]: each element's index among the unique values of its row.
  // For i in [row_splits[r], row_splits[r + 1]), first_positions[i] is the flat position of the
  // first occurrence of a unique value of row r.
  Buffer<Index> row_splits{}, first_positions{};

  Index unique_count() const { return row_splits[row_count]; }
};

using StringReader = absl::FunctionRef<std::string_view(Index)>;

// Fills `result`, assigning ids in order of first occurrence.
template <class Id>
void FindUnique(ParallelExecutor& executor, const NumericArray& input, UniqueResult<Id>& result);
template <class Id>
void FindUnique(ParallelExecutor& executor, StringReader input, UniqueResult<Id>& result);

// Reassigns the ids in `result` in ascending order of value.
template <class Id>
void SortUnique(ParallelExecutor& executor, const NumericArray& input, UniqueResult<Id>& result);
template <class Id>
void SortUnique(ParallelExecutor& executor, StringReader input, UniqueResult<Id>& result);

// Returns the number of occurrences of each unique value.
template <class Id>
Buffer<Id> CountOccurrences(ParallelExecutor& executor, const UniqueResult<Id>& result);

// Returns the number of rows per task. A few long rows form a single task, which uses all threads.
inline Index GetUniqueRowsPerTask(const ParallelExecutor& executor, Index row_count,
                                  Index row_length) {
  const bool has_few_long_rows =
      row_length >= 2 * kMinElementsPerTask && row_count < 4 * executor.thread_count();
  return has_few_long_rows ? std::max<Index>(row_count, 1) : GetRowsPerTask(4 * (row_length + 8));
}

// Calls `task(row_executor, begin_row, end_row)` for ranges of GetUniqueRowsPerTask rows.
template <class Task>
void ParallelForRows(ParallelExecutor& executor, Index row_count, Index row_length,
                     const Task& task) {
  const Index rows_per_task = GetUniqueRowsPerTask(executor, row_count, row_length);
  if (0 < row_count && row_count <= rows_per_task) return task(executor, 0, row_count);
  executor.ParallelFor(row_count, rows_per_task, [&](Index begin_row, Index end_row) {
    ParallelExecutor serial_executor;
    task(serial_executor, begin_row, end_row);
  });
}

}  // namespace tso

#endif  // TSO_CORE_UNIQUE_UNIQUE_H_
