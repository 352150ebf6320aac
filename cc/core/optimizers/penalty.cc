#include "cc/core/optimizers/penalty.h"

#include "cc/core/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/core/optimizers/penalty.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "cc/core/optimizers/penalty-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {

double ComputeRangePenalty(MatrixView values, Index size, double l1, double l2) {
  // A chunk is summed in the lane type, in which a longer sum would lose accuracy.
  constexpr Index kChunkSize = 512;
  return DispatchPrecision(values.type, [&](auto precision) HWY_ATTR {
    const typename decltype(precision)::Tag d;
    const auto offset = hn::Set(d, l1), slope = hn::Set(d, l2);
    double total = 0;
    for (Index chunk_begin = 0; chunk_begin < size; chunk_begin += kChunkSize) {
      auto sum = hn::Zero(d);
      ForEachVector(
          d, std::min(kChunkSize, size - chunk_begin), [&](Index i, auto extent) TSO_INLINE_LAMBDA {
            const auto magnitude = hn::Abs(precision.Read(values, chunk_begin + i, extent));
            sum = hn::MulAdd(hn::MulAdd(slope, magnitude, offset), magnitude, sum);
          });
      total += hn::ReduceSum(d, sum);
    }
    return total;
  });
}

void ComputeRangePenaltyGradient(MatrixView values, MutableMatrixView gradient, Index size,
                                 double l1, double l2) {
  DispatchPrecision(values.type, [&](auto precision) HWY_ATTR {
    const typename decltype(precision)::Tag d;
    const auto offset = hn::Set(d, l1), slope = hn::Set(d, 2 * l2);
    ForEachVector(d, size, [&](Index i, auto extent) TSO_INLINE_LAMBDA {
      const auto w = precision.Read(values, i, extent);
      precision.Write(MultiplyBySign(hn::MulAdd(slope, hn::Abs(w), offset), w), gradient, i,
                      extent);
    });
  });
}

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tso {

HWY_EXPORT(ComputeRangePenalty);
HWY_EXPORT(ComputeRangePenaltyGradient);

double ComputePenalty(ParallelExecutor& executor, MatrixView values, Index size, double l1,
                      double l2) {
  return executor.ParallelSum(size, 4 * kMinElementsPerTask, [&](Index begin, Index end) {
    return HWY_DYNAMIC_DISPATCH(ComputeRangePenalty)(values.Slice(0, begin), end - begin, l1, l2);
  });
}

AlignedBuffer ComputePenaltyGradient(ParallelExecutor& executor, MatrixView values, Index size,
                                     double l1, double l2) {
  AlignedBuffer result(size, GetElementSize(values.type));
  const MutableMatrixView gradient{values.type, result.raw_data()};
  executor.ParallelFor(size, 4 * kMinElementsPerTask, [&](Index begin, Index end) {
    HWY_DYNAMIC_DISPATCH(ComputeRangePenaltyGradient)
    (values.Slice(0, begin), gradient.Slice(0, begin), end - begin, l1, l2);
  });
  return result;
}

}  // namespace tso
#endif  // HWY_ONCE
