// The dot products of all pairs of an example's features.
#ifndef TSO_CORE_RANKING_DOT_INTERACTION_H_
#define TSO_CORE_RANKING_DOT_INTERACTION_H_

#include "cc/core/ranking/interaction_operands.h"

namespace tso {

// The position in an example's output of the product of features i and j: a lower triangle, in
// row-major order.
struct PairLayout {
  bool self_interaction = false;  // Whether the triangle includes the diagonal.
  bool skip_gather = false;       // Whether zeros pad the triangle to a square.

  // Returns the number of products in row `row`.
  Index GetRowLength(Index row) const { return row + self_interaction; }

  Index GetRowOffset(Index row, Index feature_count) const {
    return skip_gather ? row * feature_count : GetRowLength(row) * (GetRowLength(row) - 1) / 2;
  }

  Index GetOutputWidth(Index feature_count) const {
    return GetRowOffset(feature_count, feature_count);
  }
};

void ComputeDotInteraction(ParallelExecutor& executor, const InteractionOperands& operands,
                           PairLayout layout);

void ComputeDotInteractionGradient(ParallelExecutor& executor, const InteractionOperands& operands,
                                   PairLayout layout);

}  // namespace tso

#endif  // TSO_CORE_RANKING_DOT_INTERACTION_H_
