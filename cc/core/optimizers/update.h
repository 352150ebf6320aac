// The update primitive: applies an element-wise rule to selected rows of a variable, or to all.
#ifndef TSO_CORE_OPTIMIZERS_UPDATE_H_
#define TSO_CORE_OPTIMIZERS_UPDATE_H_

#include <array>
#include <limits>
#include <string_view>

#include "cc/core/base/id_summary.h"
#include "cc/core/sparse/pool.h"

namespace tso {

inline constexpr int kMaxSlots = 3;
inline constexpr int kMaxHyperparameters = 5;

// The kind of optimizer state that has one value per row instead of one per element.
enum class RowState { kNone, kAccumulator, kSteps };

// The name and the inputs of a rule. update_rules-inl.h has its arithmetic.
struct RuleSpec {
  std::string_view name;
  int slot_count;
  int hyperparameter_count;
  RowState row_state;
  bool has_row_step_size = false;
  // Whether a sparse gradient has the effect of its dense form, in which the other rows are zero.
  // Weight decay and a penalty then apply to every row too.
  bool updates_all_rows = false;
  std::string_view loop_name = name;  // Rules with the same `loop_name` share their compiled loop.
};

// Returns the rule called `name`, or null if there is none.
const RuleSpec* FindRule(std::string_view name);

// A lazy regularizer. l1 * sign(w) + 2 * l2 * w is added to the scaled and clipped gradient. Before
// the rule is applied, w is shrunk toward zero for the steps since the row's last update; see
// RowPenalty.
struct LazyPenalty {
  Index* last_steps = nullptr;  // [row_count], 1-based. Null disables the penalty.
  double l1 = 0, l2 = 0;
  double prior_decay_factor = 1;  // The factor that DecayAllRows has already applied to w.
};

// The arguments of one update. Each array has the variable's type or its accumulator type.
struct Update {
  const RuleSpec* rule = nullptr;
  Index row_count = 0, width = 0;
  MutableMatrixView variable;
  std::array<MutableMatrixView, kMaxSlots> slots;
  void* row_state = nullptr;  // [row_count], of the accumulator type, or int64 for kSteps.

  double learning_rate = 0;
  std::array<double, kMaxHyperparameters> hyperparameters{};
  // The number of updates before this one. It seeds the stochastic rounding of half precision; if
  // it is negative, rounding is to nearest.
  Index step = -1;

  // Before the rule: g = clamp(g * gradient_scale, +-clip_value) and w -= w * decay.
  double gradient_scale = 1;
  double clip_value = std::numeric_limits<double>::infinity();
  double decay = 0;
  LazyPenalty penalty;  // Computed from w before the decay. Requires `step` >= 0.
};

// Updates every row with a dense `gradient`.
void UpdateAllRows(ParallelExecutor& executor, const Update& update, MatrixView gradient);

// Updates each row in `ids` with the sum of its `slices`. `summary` describes `ids`, which must be
// in range. With `updates_all_rows`, both overloads update the other rows in the same pass.
void UpdateRows(ParallelExecutor& executor, const Update& update, MatrixView slices,
                const Index* ids, Index count, const IdSummary& summary);

// Updates the row of each key in `sums` with the sum for that key. The keys must be in range.
void UpdateRows(ParallelExecutor& executor, const Update& update, const PendingSums& sums);

// The rules of TensorFlow's own sparse kernels. update_rules-inl.h has their hyper-parameters.
enum class TensorFlowRule { kSgd, kAdagrad, kProximalAdagrad, kFtrl };

// Applies the `slices` to their rows sequentially, without summing duplicates. Negative ids are
// skipped, and the others must be in range. Uses only the arrays, `width`, `learning_rate` and
// `hyperparameters` of `update`.
void UpdateRowsInOrder(ParallelExecutor& executor, TensorFlowRule rule, const Update& update,
                       MatrixView slices, const Index* ids, Index count);

// table[ids[i]] += factor * rows[i], with the ordering and id rules of UpdateRowsInOrder.
inline void ScatterAddRows(ParallelExecutor& executor, double factor, MatrixView rows,
                           const Index* ids, Index count, MutableMatrixView table) {
  Update add;
  add.width = table.stride;
  add.variable = table;
  add.learning_rate = -factor;
  UpdateRowsInOrder(executor, TensorFlowRule::kSgd, add, rows, ids, count);
}

// Applies `update.decay` to every row, and returns the remaining update, without the decay. With
// `updates_all_rows` it only returns `update`, whose single pass applies the decay.
Update DecayAllRows(ParallelExecutor& executor, const Update& update);

}  // namespace tso

#endif  // TSO_CORE_OPTIMIZERS_UPDATE_H_
