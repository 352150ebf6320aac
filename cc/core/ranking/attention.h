// The steps of target attention between its matrix products, and their gradients.
//
// All matrices of one call are float32, or all are float64. A matrix has one row for each history
// row or for each segment, and its stride is its width. The exception is a `bias` or `vectors`
// input with stride 0, whose one row is shared by all segments. Its gradient has one row for each
// segment all the same. A segment is never split between tasks, so results do not depend on the
// thread count.
#ifndef TSO_CORE_RANKING_ATTENTION_H_
#define TSO_CORE_RANKING_ATTENTION_H_

#include "cc/core/base/parallel_executor.h"

namespace tso {

// Segment s is the history of example s: rows splits[s] to splits[s + 1] - 1.
struct HistorySegments {
  Index count = 0;
  const Index* splits = nullptr;

  Index row_count() const { return splits[count]; }
};

enum class Activation { kLinear, kRelu, kSigmoid, kTanh };

// Computes features[i] = [values[i], query[s] * values[i]] for each row i of each segment s.
void ComputeAttentionFeatures(ParallelExecutor& executor, HistorySegments segments,
                              MatrixView query, MatrixView values, MutableMatrixView features);

void ComputeAttentionFeaturesGradient(ParallelExecutor& executor, HistorySegments segments,
                                      MatrixView gradient, MatrixView query, MatrixView values,
                                      MutableMatrixView query_gradient,
                                      MutableMatrixView values_gradient);

// Computes outputs[i] = activation(inputs[i] + bias[s]). `outputs` may be `inputs`.
void ApplyActivation(ParallelExecutor& executor, HistorySegments segments, Activation activation,
                     MatrixView inputs, MatrixView bias, MutableMatrixView outputs);

// `inputs_gradient` may be `gradient`.
void ComputeActivationGradient(ParallelExecutor& executor, HistorySegments segments,
                               Activation activation, MatrixView gradient, MatrixView outputs,
                               MutableMatrixView inputs_gradient, MutableMatrixView bias_gradient);

// Row i of segment s has the score dot(keys[i], vectors[s]) + bias[s].
template <class View>
struct AttentionOperands {
  View keys, vectors, bias, values;
};

// Computes output[s] as the weighted sum of the segment's `values`. The weights are the scores or,
// if `normalize` is set, their softmax over the segment.
void PoolByAttention(ParallelExecutor& executor, HistorySegments segments, bool normalize,
                     const AttentionOperands<MatrixView>& operands, MutableMatrixView output);

// Recomputes the weights, which is cheap because it reads the same rows as the gradient.
void ComputeAttentionPoolGradient(ParallelExecutor& executor, HistorySegments segments,
                                  bool normalize, MatrixView gradient,
                                  const AttentionOperands<MatrixView>& operands,
                                  const AttentionOperands<MutableMatrixView>& gradients);

// Sets the one row of `sum` to the sum of `row_count` rows, accumulated in double.
void SumSegmentGradients(MatrixView gradients, Index row_count, MutableMatrixView sum);

}  // namespace tso

#endif  // TSO_CORE_RANKING_ATTENTION_H_
