// Parallelizes row writes such that those with the same id are applied in input order.
#ifndef TSO_CORE_SPARSE_ORDERED_SCATTER_H_
#define TSO_CORE_SPARSE_ORDERED_SCATTER_H_

#include "cc/core/base/parallel_executor.h"

namespace tso {

// A subsequence of a list of ids.
struct ScatterEntries {
  const Index* ids;
  const Index* positions;  // The index of each id in the list.
  Index count;
};

// Passes each non-negative id to `write_rows` exactly once. One thread receives all entries with
// the same id, in order, so the result does not depend on the thread count.
void ScatterInOrder(ParallelExecutor& executor, const Index* ids, Index count, Index row_bytes,
                    absl::FunctionRef<void(const ScatterEntries&)> write_rows);

}  // namespace tso

#endif  // TSO_CORE_SPARSE_ORDERED_SCATTER_H_
