// The sum of the element-wise products of all pairs of an example's features.
#ifndef TSO_CORE_RANKING_FACTORIZATION_MACHINE_H_
#define TSO_CORE_RANKING_FACTORIZATION_MACHINE_H_

#include "cc/core/ranking/interaction_operands.h"

namespace tso {

// The output has `operands.width` columns or, with `reduce_sum`, one column with their sum.
void ComputeFactorizationMachine(ParallelExecutor& executor, const InteractionOperands& operands,
                                 bool reduce_sum);

void ComputeFactorizationMachineGradient(ParallelExecutor& executor,
                                         const InteractionOperands& operands, bool reduce_sum);

}  // namespace tso

#endif  // TSO_CORE_RANKING_FACTORIZATION_MACHINE_H_
