// The regularizer l1 * |w| + l2 * w * w over `size` floating-point elements.
#ifndef TSO_CORE_OPTIMIZERS_PENALTY_H_
#define TSO_CORE_OPTIMIZERS_PENALTY_H_

#include "cc/core/base/aligned_buffer.h"
#include "cc/core/base/parallel_executor.h"

namespace tso {

// Returns the penalty summed over `values`.
double ComputePenalty(ParallelExecutor& executor, MatrixView values, Index size, double l1,
                      double l2);

// Returns the gradient of ComputePenalty, with the element type of `values`.
AlignedBuffer ComputePenaltyGradient(ParallelExecutor& executor, MatrixView values, Index size,
                                     double l1, double l2);

}  // namespace tso

#endif  // TSO_CORE_OPTIMIZERS_PENALTY_H_
