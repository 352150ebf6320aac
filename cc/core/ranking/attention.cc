#include "cc/core/ranking/attention.h"

#include "cc/core/base/aligned_buffer.h"
#include "cc/core/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/core/ranking/attention.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "cc/core/ranking/attention_math-inl.h"

// Each function with a `begin` and an `end` processes that range of segments.
HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {
namespace {

template <class T, class View>
HWY_INLINE auto* GetRow(const View& matrix, Index row) {
  return matrix.template data_as<T>() + row * matrix.stride;
}

// Calls `visit` with `activation` as a compile-time constant.
template <class Visit>
HWY_INLINE void DispatchActivation(Activation activation, const Visit& visit) {
  switch (activation) {
    case Activation::kLinear:
      return visit(std::integral_constant<Activation, Activation::kLinear>());
    case Activation::kRelu:
      return visit(std::integral_constant<Activation, Activation::kRelu>());
    case Activation::kSigmoid:
      return visit(std::integral_constant<Activation, Activation::kSigmoid>());
    case Activation::kTanh:
      return visit(std::integral_constant<Activation, Activation::kTanh>());
  }
}

template <class T>
HWY_INLINE T ComputeDot(const T* left, const T* right, Index width) {
  const hn::ScalableTag<T> d;
  auto sum = hn::Zero(d);
  ForEachVector(d, width, [&](Index i, auto extent) TSO_INLINE_LAMBDA {
    sum = hn::MulAdd(Load(d, left + i, extent), Load(d, right + i, extent), sum);
  });
  return hn::ReduceSum(d, sum);
}

// Computes output = factor * row.
template <class T>
HWY_INLINE void ScaleRow(T factor, const T* row, T* output, Index width) {
  const hn::ScalableTag<T> d;
  ForEachVector(d, width, [&](Index i, auto extent) TSO_INLINE_LAMBDA {
    Store(d, hn::Set(d, factor) * Load(d, row + i, extent), output + i, extent);
  });
}

// Sets `output` to the sum of weights[row] * rows[row] for `row_count` contiguous rows.
template <class T>
void SumWeightedRows(const T* weights, const T* rows, Index row_count, Index width, T* output) {
  const hn::ScalableTag<T> d;
  ForEachVector(d, width, [&](Index i, auto extent) TSO_INLINE_LAMBDA {
    auto sum = hn::Zero(d);
    for (Index row = 0; row < row_count; ++row) {
      sum = hn::MulAdd(hn::Set(d, weights[row]), Load(d, rows + row * width + i, extent), sum);
    }
    Store(d, sum, output + i, extent);
  });
}

template <class T>
void ApplySoftmax(T* scores, Index count) {
  if (count == 0) return;
  const hn::ScalableTag<T> d;
  const auto max_score = hn::Set(d, *std::max_element(scores, scores + count));
  ForEachVector(d, count, [&](Index i, auto extent) TSO_INLINE_LAMBDA {
    Store(d, ComputeExp(Load(d, scores + i, extent) - max_score), scores + i, extent);
  });
  ScaleRow(T(1 / std::accumulate(scores, scores + count, 0.0)), scores, scores, count);
}

// Sets `weights` for the `row_count` rows of `segment`, which start at `first_row`.
template <class T>
void ComputeWeights(const AttentionOperands<MatrixView>& operands, bool normalize, Index segment,
                    Index first_row, Index row_count, T* weights) {
  const MatrixView keys = operands.keys;
  const T* const vector = GetRow<T>(operands.vectors, segment);
  // The softmax does not depend on the bias.
  const T bias = normalize ? 0 : *GetRow<T>(operands.bias, segment);
  for (Index i = 0; i < row_count; ++i) {
    weights[i] = ComputeDot(GetRow<T>(keys, first_row + i), vector, keys.stride) + bias;
  }
  if (normalize) ApplySoftmax(weights, row_count);
}

}  // namespace

void ComputeRangeFeatures(const Index* splits, Index begin, Index end, MatrixView query,
                          MatrixView values, MutableMatrixView features) {
  DispatchAccumulatorType(values.type, [&](auto zero) HWY_ATTR {
    using T = decltype(zero);
    const hn::ScalableTag<T> d;
    const Index width = values.stride;
    for (Index segment = begin; segment < end; ++segment) {
      const T* const query_row = GetRow<T>(query, segment);
      for (Index row = splits[segment]; row < splits[segment + 1]; ++row) {
        const T* const value_row = GetRow<T>(values, row);
        T* const feature_row = GetRow<T>(features, row);
        ForEachVector(d, width, [&](Index i, auto extent) TSO_INLINE_LAMBDA {
          const auto value = Load(d, value_row + i, extent);
          Store(d, value, feature_row + i, extent);
          Store(d, value * Load(d, query_row + i, extent), feature_row + width + i, extent);
        });
      }
    }
  });
}

void ComputeRangeFeaturesGradient(const Index* splits, Index begin, Index end, MatrixView gradient,
                                  MatrixView query, MatrixView values,
                                  MutableMatrixView query_gradient,
                                  MutableMatrixView values_gradient) {
  DispatchAccumulatorType(values.type, [&](auto zero) HWY_ATTR {
    using T = decltype(zero);
    const hn::ScalableTag<T> d;
    const Index width = values.stride;
    for (Index segment = begin; segment < end; ++segment) {
      const T* const query_row = GetRow<T>(query, segment);
      T* const sum = GetRow<T>(query_gradient, segment);
      std::fill_n(sum, width, zero);
      for (Index row = splits[segment]; row < splits[segment + 1]; ++row) {
        const T* const gradient_row = GetRow<T>(gradient, row);
        const T* const value_row = GetRow<T>(values, row);
        T* const output_row = GetRow<T>(values_gradient, row);
        ForEachVector(d, width, [&](Index i, auto extent) TSO_INLINE_LAMBDA {
          const auto load = [&](const T* source)
                                TSO_INLINE_LAMBDA { return Load(d, source + i, extent); };
          const auto product_gradient = load(gradient_row + width);
          Store(d, hn::MulAdd(product_gradient, load(query_row), load(gradient_row)),
                output_row + i, extent);
          Store(d, hn::MulAdd(product_gradient, load(value_row), load(sum)), sum + i, extent);
        });
      }
    }
  });
}

void ApplyRangeActivation(const Index* splits, Index begin, Index end, Activation activation,
                          MatrixView inputs, MatrixView bias, MutableMatrixView outputs) {
  DispatchAccumulatorType(inputs.type, [&](auto zero) HWY_ATTR {
    using T = decltype(zero);
    DispatchActivation(activation, [&](auto constant) HWY_ATTR {
      const hn::ScalableTag<T> d;
      const Index width = inputs.stride;
      for (Index segment = begin; segment < end; ++segment) {
        const T* const bias_row = GetRow<T>(bias, segment);
        for (Index row = splits[segment]; row < splits[segment + 1]; ++row) {
          const T* const input_row = GetRow<T>(inputs, row);
          T* const output_row = GetRow<T>(outputs, row);
          ForEachVector(d, width, [&](Index i, auto extent) TSO_INLINE_LAMBDA {
            const auto x = Load(d, input_row + i, extent) + Load(d, bias_row + i, extent);
            Store(d, Activate<decltype(constant)::value>(x), output_row + i, extent);
          });
        }
      }
    });
  });
}

void ComputeRangeActivationGradient(const Index* splits, Index begin, Index end,
                                    Activation activation, MatrixView gradient, MatrixView outputs,
                                    MutableMatrixView inputs_gradient,
                                    MutableMatrixView bias_gradient) {
  DispatchAccumulatorType(outputs.type, [&](auto zero) HWY_ATTR {
    using T = decltype(zero);
    DispatchActivation(activation, [&](auto constant) HWY_ATTR {
      const hn::ScalableTag<T> d;
      const Index width = outputs.stride;
      for (Index segment = begin; segment < end; ++segment) {
        T* const sum = GetRow<T>(bias_gradient, segment);
        std::fill_n(sum, width, T{0});
        for (Index row = splits[segment]; row < splits[segment + 1]; ++row) {
          const T* const gradient_row = GetRow<T>(gradient, row);
          const T* const output_row = GetRow<T>(outputs, row);
          T* const result_row = GetRow<T>(inputs_gradient, row);
          ForEachVector(d, width, [&](Index i, auto extent) TSO_INLINE_LAMBDA {
            const auto result = MultiplyByDerivative<decltype(constant)::value>(
                Load(d, gradient_row + i, extent), Load(d, output_row + i, extent));
            Store(d, result, result_row + i, extent);
            Store(d, result + Load(d, sum + i, extent), sum + i, extent);
          });
        }
      }
    });
  });
}

void PoolRange(const Index* splits, Index begin, Index end, bool normalize,
               const AttentionOperands<MatrixView>& operands, MutableMatrixView output) {
  DispatchAccumulatorType(output.type, [&](auto zero) HWY_ATTR {
    using T = decltype(zero);
    const Buffer<T> weights(splits[end] - splits[begin]);
    for (Index segment = begin; segment < end; ++segment) {
      const Index first_row = splits[segment], row_count = splits[segment + 1] - first_row;
      ComputeWeights(operands, normalize, segment, first_row, row_count, weights.data());
      SumWeightedRows(weights.data(), GetRow<T>(operands.values, first_row), row_count,
                      output.stride, GetRow<T>(output, segment));
    }
  });
}

void ComputeRangePoolGradient(const Index* splits, Index begin, Index end, bool normalize,
                              MatrixView gradient, const AttentionOperands<MatrixView>& operands,
                              const AttentionOperands<MutableMatrixView>& gradients) {
  DispatchAccumulatorType(gradient.type, [&](auto zero) HWY_ATTR {
    using T = decltype(zero);
    const Index key_width = operands.keys.stride, value_width = operands.values.stride;
    const Buffer<T> weights(splits[end] - splits[begin]);
    const Buffer<T> score_gradients(splits[end] - splits[begin]);
    for (Index segment = begin; segment < end; ++segment) {
      const Index first_row = splits[segment], row_count = splits[segment + 1] - first_row;
      ComputeWeights(operands, normalize, segment, first_row, row_count, weights.data());

      const T* const gradient_row = GetRow<T>(gradient, segment);
      for (Index i = 0; i < row_count; ++i) {
        const Index row = first_row + i;
        score_gradients[i] = ComputeDot(gradient_row, GetRow<T>(operands.values, row), value_width);
        ScaleRow(weights[i], gradient_row, GetRow<T>(gradients.values, row), value_width);
      }
      T* const scores_begin = score_gradients.data();
      if (normalize) {
        const T mean = ComputeDot(weights.data(), scores_begin, row_count);
        for (Index i = 0; i < row_count; ++i) {
          score_gradients[i] = weights[i] * (score_gradients[i] - mean);
        }
      }
      *GetRow<T>(gradients.bias, segment) =
          normalize ? 0 : std::accumulate(scores_begin, scores_begin + row_count, 0.0);

      const T* const vector = GetRow<T>(operands.vectors, segment);
      for (Index i = 0; i < row_count; ++i) {
        ScaleRow(score_gradients[i], vector, GetRow<T>(gradients.keys, first_row + i), key_width);
      }
      SumWeightedRows(scores_begin, GetRow<T>(operands.keys, first_row), row_count, key_width,
                      GetRow<T>(gradients.vectors, segment));
    }
  });
}

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tso {
namespace {

// Calls `function(splits, begin, end, arguments...)` for ranges that cover `segments`. `width` is
// the number of elements that it processes for each row.
template <class Function, class... Arguments>
void RunOnSegmentRanges(ParallelExecutor& executor, HistorySegments segments, Index width,
                        Function function, const Arguments&... arguments) {
  const Index mean_length = segments.row_count() / std::max<Index>(segments.count, 1);
  executor.ParallelFor(
      segments.count, CeilDiv(GetRowsPerTask(width), mean_length + 1),
      [&](Index begin, Index end) { function(segments.splits, begin, end, arguments...); });
}

}  // namespace

HWY_EXPORT(ComputeRangeFeatures);
HWY_EXPORT(ComputeRangeFeaturesGradient);
HWY_EXPORT(ApplyRangeActivation);
HWY_EXPORT(ComputeRangeActivationGradient);
HWY_EXPORT(PoolRange);
HWY_EXPORT(ComputeRangePoolGradient);

void ComputeAttentionFeatures(ParallelExecutor& executor, HistorySegments segments,
                              MatrixView query, MatrixView values, MutableMatrixView features) {
  RunOnSegmentRanges(executor, segments, values.stride, HWY_DYNAMIC_POINTER(ComputeRangeFeatures),
                     query, values, features);
}

void ComputeAttentionFeaturesGradient(ParallelExecutor& executor, HistorySegments segments,
                                      MatrixView gradient, MatrixView query, MatrixView values,
                                      MutableMatrixView query_gradient,
                                      MutableMatrixView values_gradient) {
  RunOnSegmentRanges(executor, segments, values.stride,
                     HWY_DYNAMIC_POINTER(ComputeRangeFeaturesGradient), gradient, query, values,
                     query_gradient, values_gradient);
}

void ApplyActivation(ParallelExecutor& executor, HistorySegments segments, Activation activation,
                     MatrixView inputs, MatrixView bias, MutableMatrixView outputs) {
  RunOnSegmentRanges(executor, segments, inputs.stride, HWY_DYNAMIC_POINTER(ApplyRangeActivation),
                     activation, inputs, bias, outputs);
}

void ComputeActivationGradient(ParallelExecutor& executor, HistorySegments segments,
                               Activation activation, MatrixView gradient, MatrixView outputs,
                               MutableMatrixView inputs_gradient, MutableMatrixView bias_gradient) {
  RunOnSegmentRanges(executor, segments, outputs.stride,
                     HWY_DYNAMIC_POINTER(ComputeRangeActivationGradient), activation, gradient,
                     outputs, inputs_gradient, bias_gradient);
}

void PoolByAttention(ParallelExecutor& executor, HistorySegments segments, bool normalize,
                     const AttentionOperands<MatrixView>& operands, MutableMatrixView output) {
  RunOnSegmentRanges(executor, segments, operands.keys.stride + operands.values.stride,
                     HWY_DYNAMIC_POINTER(PoolRange), normalize, operands, output);
}

void ComputeAttentionPoolGradient(ParallelExecutor& executor, HistorySegments segments,
                                  bool normalize, MatrixView gradient,
                                  const AttentionOperands<MatrixView>& operands,
                                  const AttentionOperands<MutableMatrixView>& gradients) {
  RunOnSegmentRanges(executor, segments, operands.keys.stride + operands.values.stride,
                     HWY_DYNAMIC_POINTER(ComputeRangePoolGradient), normalize, gradient, operands,
                     gradients);
}

void SumSegmentGradients(MatrixView gradients, Index row_count, MutableMatrixView sum) {
  DispatchAccumulatorType(gradients.type, [&](auto zero) {
    using T = decltype(zero);
    const Index width = gradients.stride;
    std::vector<double> totals(width);
    for (Index row = 0; row < row_count; ++row) {
      for (Index i = 0; i < width; ++i) totals[i] += gradients.data_as<T>()[row * width + i];
    }
    std::copy(totals.begin(), totals.end(), sum.data_as<T>());
  });
}

}  // namespace tso
#endif  // HWY_ONCE
