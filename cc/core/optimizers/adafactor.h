// Adafactor in two passes over the gradient. docs/adafactor.md has the equations.
#ifndef TSO_CORE_OPTIMIZERS_ADAFACTOR_H_
#define TSO_CORE_OPTIMIZERS_ADAFACTOR_H_

#include "cc/core/base/parallel_executor.h"

namespace tso {

inline constexpr double kAdafactorMinValue = 1e-30;

// A gradient, viewed as rows along the parameter's last axis. Each element of a vector is a row.
struct AdafactorGradient {
  MatrixView rows;
  bool sparse = false;
  // If `sparse`, slice i holds `rows_per_slice` rows, starting at row ids[i] * rows_per_slice.
  // `ids` is strictly increasing.
  const Index* ids = nullptr;
  Index slice_count = 0, rows_per_slice = 1;
  double scale = 1;
};

// The arguments of one step. The parameter has shape [matrix_count, row_count, width], with no zero
// dimension. A parameter of rank < 2 is not `factored`, and has shape [1, 1, width].
struct AdafactorStep {
  bool factored;
  Index matrix_count, row_count, width;
  MutableMatrixView parameter;
  MutableMatrixView momentum;  // Null without a first moment.
  // The second moments, in the parameter's accumulator type: R and C if `factored`, otherwise V.
  void *row_squares, *column_squares, *squares;
  AdafactorGradient gradient;

  double epsilon_1, epsilon_2, clip_threshold, beta_1, beta_2, weight_decay, learning_rate;
  bool scale_parameter;
};

void ApplyAdafactor(ParallelExecutor& executor, const AdafactorStep& step);

}  // namespace tso

#endif  // TSO_CORE_OPTIMIZERS_ADAFACTOR_H_
