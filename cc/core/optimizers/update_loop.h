// The SIMD loop of the update primitive, which runs on one thread. update.cc partitions the work.
#ifndef TSO_CORE_OPTIMIZERS_UPDATE_LOOP_H_
#define TSO_CORE_OPTIMIZERS_UPDATE_LOOP_H_

#include "cc/core/optimizers/update.h"

namespace tso {

// The gradient slices [begin, end) that one task applies.
struct SliceRange {
  MatrixView gradient;  // Row 0 is slice `begin`, unless `positions` is set.
  Index begin, end;
  const Index* ids = nullptr;  // Slice i updates row ids[i], or row i if this is null.
  Index id_count = 0;
  Index first_column = 0;  // A slice covers columns [first_column, first_column + width).
  Index width = 0;
  // For UpdateRowsInOrder only: slice i is row positions[i] of `gradient`.
  const Index* positions = nullptr;
};

// Applies `update.rule` to the rows of `slices`, which must be distinct.
void RunUpdateLoop(const Update& update, const SliceRange& slices);

// Applies `rule` to each of `slices` sequentially; see UpdateRowsInOrder.
void RunUpdateLoopInOrder(TensorFlowRule rule, const Update& update, const SliceRange& slices);

// Returns the rule of update_rules-inl.h called `name`, or null if there is none.
const RuleSpec* FindLoopRule(std::string_view name);

}  // namespace tso

#endif  // TSO_CORE_OPTIMIZERS_UPDATE_LOOP_H_
