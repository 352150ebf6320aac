// Stable grouping of entries by key.
#ifndef TSO_CORE_SPARSE_GROUP_BY_KEY_H_
#define TSO_CORE_SPARSE_GROUP_BY_KEY_H_

#include "cc/core/base/aligned_buffer.h"
#include "cc/core/base/parallel_executor.h"

namespace tso {

// A column whose values, interpreted as unsigned, fit in `bits` bits.
struct BoundedColumn {
  IndexColumn column;
  int bits = 0;
};

// Group g has the key keys[g] and the members members[splits[g]] to members[splits[g + 1] - 1].
struct Groups {
  Index count = 0;
  Buffer<Index> keys;  // Unique and ascending.
  Buffer<Index> splits;
  Buffer<Index> members;  // In input order within each group.
};

// Groups `size` entries by `keys`. An entry's member value is its `payload`, or its position if
// there is no payload. Time and memory depend on `size`, not on the range of the keys.
Groups GroupByKey(ParallelExecutor& executor, Index size, BoundedColumn keys,
                  BoundedColumn payload = {});

// Returns the positions in stable order of `keys`. Uses less memory than GroupByKey.
Buffer<Index> ArgSort(ParallelExecutor& executor, Index size, BoundedColumn keys);

// Returns result[position] = group index, for `groups` whose members are positions.
Buffer<Index> ComputeGroupIndices(ParallelExecutor& executor, const Groups& groups);

}  // namespace tso

#endif  // TSO_CORE_SPARSE_GROUP_BY_KEY_H_
