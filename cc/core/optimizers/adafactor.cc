#include "cc/core/optimizers/adafactor.h"

#include <cstring>

#include "cc/core/base/array_ops.h"
#include "cc/core/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/core/optimizers/adafactor.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "cc/core/optimizers/adafactor-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {
namespace {

// Returns elements [begin, end) of a vector's sparse gradient as a dense array.
AlignedBuffer DensifyRange(const AdafactorGradient& gradient, Index begin, Index end) {
  const Index element_size = GetElementSize(gradient.rows.type);
  AlignedBuffer dense(end - begin, element_size);
  char* const bytes = static_cast<char*>(dense.raw_data());
  std::memset(bytes, 0, (end - begin) * element_size);
  const Index* const ids = gradient.ids;
  const Index first_slice = std::lower_bound(ids, ids + gradient.slice_count, begin) - ids;
  for (Index i = first_slice; i < gradient.slice_count && ids[i] < end; ++i) {
    std::memcpy(bytes + (ids[i] - begin) * element_size, gradient.rows.GetElementAddress(i),
                element_size);
  }
  return dense;
}

// The two passes over a parameter of rank < 2, whose second moment V is not factored.
template <class P>
class UnfactoredPasses {
  using T = typename P::Scalar;
  using V = typename P::Vector;
  using D = typename P::Tag;

 public:
  UnfactoredPasses(ParallelExecutor& executor, const AdafactorStep& step)
      : executor_(executor), step_(step) {}

  // Updates V, and returns the sum of U^2.
  double UpdateSecondMoments() {
    return executor_.ParallelSum(
        step_.width, kMinElementsPerTask, [&](Index begin, Index end) HWY_ATTR {
          const D d;
          const V beta_2 = hn::Set(d, step_.beta_2);
          const V one_minus_beta_2 = hn::Set(d, 1 - step_.beta_2);
          const V epsilon = hn::Set(d, step_.epsilon_1);
          const V min_value = hn::Set(d, kAdafactorMinValue);
          SquareAccumulator sum;
          ForEachGradientVector(begin, end,
                                [&](V g, T* squares, Index, auto extent) TSO_INLINE_LAMBDA {
                                  V v = hn::MulAdd(beta_2, Load(d, squares, extent),
                                                   one_minus_beta_2 * hn::MulAdd(g, g, epsilon));
                                  v = hn::IfThenElse(hn::Lt(v, min_value), min_value, v);
                                  Store(d, v, squares, extent);
                                  sum.Add(g / hn::Sqrt(v));
                                });
          return sum.GetTotal();
        });
  }

  // Applies `step_size` * U to the parameter.
  void UpdateParameter(const ParameterUpdater<P>& shared_updater, double step_size) {
    executor_.ParallelFor(step_.width, kMinElementsPerTask, [&](Index begin, Index end) HWY_ATTR {
      const ParameterUpdater<P> updater = shared_updater;
      const V step_sizes = hn::Set(D(), step_size);
      ForEachGradientVector(
          begin, end, [&](V g, T* squares, Index offset, auto extent) TSO_INLINE_LAMBDA {
            updater.ApplyDelta(step_sizes * (g / hn::Sqrt(Load(D(), squares, extent))), offset,
                               extent);
          });
    });
  }

 private:
  // Calls `visit(g, address of V, offset, extent)` for each vector of elements [begin, end).
  template <class Visit>
  HWY_INLINE void ForEachGradientVector(Index begin, Index end, const Visit& visit) const {
    const AdafactorGradient& gradient = step_.gradient;
    AlignedBuffer dense;
    if (gradient.sparse) dense = DensifyRange(gradient, begin, end);
    const MatrixView range{gradient.rows.type, gradient.sparse
                                                   ? dense.raw_data()
                                                   : gradient.rows.GetElementAddress(begin)};
    const V scale = hn::Set(D(), gradient.scale);
    T* const squares = static_cast<T*>(step_.squares) + begin;
    ForEachVector(D(), end - begin, [&](Index j, auto extent) TSO_INLINE_LAMBDA {
      visit(P::Read(range, j, extent) * scale, squares + j, begin + j, extent);
    });
  }

  ParallelExecutor& executor_;
  const AdafactorStep& step_;
};

template <class P, template <class> class Passes>
HWY_NOINLINE void RunPasses(ParallelExecutor& executor, const AdafactorStep& step) {
  const Index element_count = step.matrix_count * step.row_count * step.width;
  double alpha = step.learning_rate;
  if (step.scale_parameter) {
    alpha *= std::max(
        std::sqrt(ComputeSumOfSquares(executor, step.parameter, element_count) / element_count),
        step.epsilon_2);
  }
  Passes<P> passes(executor, step);
  const double rms = std::sqrt(passes.UpdateSecondMoments() / element_count);
  passes.UpdateParameter(ParameterUpdater<P>(step, alpha),
                         alpha / std::max(rms / step.clip_threshold, 1.0));
}

}  // namespace

void RunAdafactor(ParallelExecutor& executor, const AdafactorStep& step) {
  DispatchPrecision(step.parameter.type, [&](auto precision) HWY_ATTR {
    using P = decltype(precision);
    if (!step.factored) return RunPasses<P, UnfactoredPasses>(executor, step);
    if (step.width * sizeof(typename P::Scalar) > 16) {
      return RunPasses<P, FactoredPasses>(executor, step);
    }
    RunPasses<typename P::With128BitVectors, FactoredPasses>(executor, step);
  });
}

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tso {

HWY_EXPORT(RunAdafactor);

void ApplyAdafactor(ParallelExecutor& executor, const AdafactorStep& step) {
  HWY_DYNAMIC_DISPATCH(RunAdafactor)(executor, step);
}

}  // namespace tso
#endif  // HWY_ONCE
