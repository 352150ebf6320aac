// Conversion and validation of ids.
#ifndef TSO_CORE_BASE_ID_SUMMARY_H_
#define TSO_CORE_BASE_ID_SUMMARY_H_

#include <array>

#include "cc/core/base/aligned_buffer.h"
#include "cc/core/base/parallel_executor.h"

namespace tso {

// An int64 view of int32 or int64 ids. Only int32 ids are copied.
class Int64Ids {
 public:
  Int64Ids() = default;
  Int64Ids(ParallelExecutor& executor, MatrixView ids, Index size);

  const Index* data() const { return data_; }

 private:
  Buffer<Index> copy_;
  const Index* data_ = nullptr;
};

// Properties of a column of ids, computed in one pass. The other fields are valid only if
// `in_range` is true.
struct IdSummary {
  bool in_range;             // All ids are in [0, limit).
  bool sorted;               // ids[i - 1] <= ids[i] for all i.
  bool strictly_increasing;  // ids[i - 1] < ids[i] for all i.
  int bits;                  // The bit width of the largest id.
};

IdSummary SummarizeIds(ParallelExecutor& executor, const Index* ids, Index size, Index limit);

// Summarizes both columns of the [size, 2] matrix `coordinates`.
std::array<IdSummary, 2> SummarizeCoordinates(ParallelExecutor& executor, const Index* coordinates,
                                              Index size, std::array<Index, 2> limits);

}  // namespace tso

#endif  // TSO_CORE_BASE_ID_SUMMARY_H_
