// The arrays of a feature interaction, and their division into tasks.
#ifndef TSO_CORE_RANKING_INTERACTION_OPERANDS_H_
#define TSO_CORE_RANKING_INTERACTION_OPERANDS_H_

#include <vector>

#include "cc/core/base/parallel_executor.h"

namespace tso {

// With at most this many features, the size in bytes of all their pairs does not overflow.
inline constexpr Index kMaxFeatureCount = Index{1} << 28;

// Each matrix is contiguous and has one row for each example. All have one floating-point type.
struct InteractionOperands {
  Index example_count = 0;
  Index feature_count = 0;  // The total over `inputs`.
  Index width = 0;          // The number of elements of a feature.
  // A row holds zero or more consecutive features.
  std::vector<MatrixView> inputs;
  // Has no columns in the forward pass.
  MatrixView output_gradient;
  // The output in the forward pass, and the gradient of each input in the backward pass.
  std::vector<MutableMatrixView> results;
};

// Calls `compute(chunk)` in parallel for chunks of consecutive examples. A chunk is float32 or
// float64, since half precision is converted around the call, and its three sizes are positive:
// if an example has no elements, its results are zeros.
void ForEachExampleChunk(ParallelExecutor& executor, const InteractionOperands& operands,
                         absl::FunctionRef<void(const InteractionOperands&)> compute);

}  // namespace tso

#endif  // TSO_CORE_RANKING_INTERACTION_OPERANDS_H_
