#include "cc/core/sparse/segment_max.h"

#include "cc/core/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/core/sparse/segment_max.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "cc/core/simd/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {

// Both loops visit a segment once for each vector of columns, so that its state stays in registers.
template <class T>
void ComputeMaxRows(const T* rows, Index width, const Segments& segments, Index begin, Index end,
                    T* maxima) {
  const hn::ScalableTag<T> d;
  const IndexColumn sources = segments.sources;
  for (Index segment = begin; segment < end; ++segment) {
    const Index begin_entry = segments.splits[segment], end_entry = segments.splits[segment + 1];
    const auto initial_value = begin_entry < end_entry ? hn::Neg(hn::Inf(d)) : hn::Zero(d);
    ForEachVector(d, width, [&](Index column, auto extent) TSO_INLINE_LAMBDA {
      auto maximum = initial_value;
      auto has_nan = hn::FirstN(d, 0);  // The result of hn::Max for NaN depends on the target.
      for (Index entry = begin_entry; entry < end_entry; ++entry) {
        const auto value = Load(d, rows + sources[entry] * width + column, extent);
        maximum = hn::Max(maximum, value);
        has_nan = hn::Or(has_nan, hn::IsNaN(value));
      }
      Store(d, hn::IfThenElse(has_nan, hn::NaN(d), maximum), maxima + segment * width + column,
            extent);
    });
  }
}

template <class T>
void ComputeMaxGradientRows(const T* rows, Index width, const Segments& segments, Index begin,
                            Index end, const T* maxima, const T* gradient, T* row_gradients) {
  const hn::ScalableTag<T> d;
  const IndexColumn sources = segments.sources;
  for (Index segment = begin; segment < end; ++segment) {
    const Index begin_entry = segments.splits[segment], end_entry = segments.splits[segment + 1];
    ForEachVector(d, width, [&](Index column, auto extent) TSO_INLINE_LAMBDA {
      const auto maximum = Load(d, maxima + segment * width + column, extent);
      const auto zero_unless_tied = [&](Index offset,
                                        hn::Vec<decltype(d)> value) TSO_INLINE_LAMBDA {
        return hn::IfThenZeroElse(hn::Lt(Load(d, rows + offset, extent), maximum), value);
      };
      auto tie_count = hn::Zero(d);
      for (Index entry = begin_entry; entry < end_entry; ++entry) {
        tie_count += zero_unless_tied(sources[entry] * width + column, hn::Set(d, 1));
      }
      const auto share = Load(d, gradient + segment * width + column, extent) / tie_count;
      for (Index entry = begin_entry; entry < end_entry; ++entry) {
        const Index offset = sources[entry] * width + column;
        Store(d, zero_unless_tied(offset, share), row_gradients + offset, extent);
      }
    });
  }
}

void ComputeSegmentMaxRange(MatrixView rows, const Segments& segments, Index begin, Index end,
                            MutableMatrixView maxima) {
  DispatchAccumulatorType(rows.type, [&](auto zero) {
    using T = decltype(zero);
    ComputeMaxRows(rows.data_as<T>(), rows.stride, segments, begin, end, maxima.data_as<T>());
  });
}

void ComputeSegmentMaxGradientRange(MatrixView rows, const Segments& segments, Index begin,
                                    Index end, MatrixView maxima, MatrixView gradient,
                                    MutableMatrixView row_gradients) {
  DispatchAccumulatorType(rows.type, [&](auto zero) {
    using T = decltype(zero);
    ComputeMaxGradientRows(rows.data_as<T>(), rows.stride, segments, begin, end,
                           maxima.data_as<T>(), gradient.data_as<T>(), row_gradients.data_as<T>());
  });
}

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tso {

HWY_EXPORT(ComputeSegmentMaxRange);
HWY_EXPORT(ComputeSegmentMaxGradientRange);

namespace {

// Returns the number of segments per task, for rows of `width` elements.
Index GetGrainSize(const Segments& segments, Index width) {
  const Index mean_length = segments.splits[segments.count] / std::max<Index>(segments.count, 1);
  return GetRowsPerTask((mean_length + 1) * width);
}

}  // namespace

void ComputeSegmentMax(ParallelExecutor& executor, MatrixView rows, const Segments& segments,
                       MutableMatrixView maxima) {
  executor.ParallelFor(
      segments.count, GetGrainSize(segments, rows.stride), [&](Index begin, Index end) {
        HWY_DYNAMIC_DISPATCH(ComputeSegmentMaxRange)(rows, segments, begin, end, maxima);
      });
}

void ComputeSegmentMaxGradient(ParallelExecutor& executor, MatrixView rows,
                               const Segments& segments, MatrixView maxima, MatrixView gradient,
                               MutableMatrixView row_gradients) {
  executor.ParallelFor(segments.count, GetGrainSize(segments, rows.stride),
                       [&](Index begin, Index end) {
                         HWY_DYNAMIC_DISPATCH(ComputeSegmentMaxGradientRange)
                         (rows, segments, begin, end, maxima, gradient, row_gradients);
                       });
}

}  // namespace tso
#endif  // HWY_ONCE
