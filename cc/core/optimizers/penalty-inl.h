// The penalty l1 * |w| + l2 * w * w, for each SIMD target.
#if defined(TSO_CORE_OPTIMIZERS_PENALTY_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TSO_CORE_OPTIMIZERS_PENALTY_INL_H_
#undef TSO_CORE_OPTIMIZERS_PENALTY_INL_H_
#else
#define TSO_CORE_OPTIMIZERS_PENALTY_INL_H_
#endif

#include "cc/core/optimizers/update.h"
#include "cc/core/simd/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {

template <class V>
HWY_INLINE auto IsZero(V value) {
  return hn::Eq(value, hn::Zero(hn::DFromV<V>()));
}

// Returns 0 where `divisor` is 0: the element has had no gradient, so it must not be updated.
template <class V>
HWY_INLINE V DivideOrZero(V dividend, V divisor) {
  return hn::IfThenZeroElse(IsZero(divisor), dividend / divisor);
}

// Returns magnitude * sign(w), where sign(0) is 0.
template <class V>
HWY_INLINE V MultiplyBySign(V magnitude, V w) {
  const auto zero = hn::Zero(hn::DFromV<V>());
  return hn::IfThenZeroElse(hn::Eq(w, zero), hn::Xor(magnitude, hn::CopySignToAbs(zero, w)));
}

// Moves `x` toward zero by `amount`, stopping at zero. NaN stays NaN.
template <class V>
HWY_INLINE V SoftThreshold(V x, V amount) {
  return hn::IfThenZeroElse(hn::Le(hn::Abs(x), amount), x - hn::CopySign(amount, x));
}

// exp(-x) for x >= 0. It is exactly 1 at 0, and never below the smallest normal number.
template <class V, class T = hn::TFromV<V>>
HWY_INLINE V ComputeNegativeExpFullRange(V x) {
  const hn::DFromV<V> d;
  const hn::RebindToUnsigned<decltype(d)> bits;
  constexpr bool kIsFloat = sizeof(T) == 4;
  constexpr int kMantissaBits = hwy::MantissaBits<T>();
  constexpr int kDegree = kIsFloat ? 6 : 12;
  constexpr double kLn2 = 0.6931471805599453;
  // Adding this rounds a value to an integer, and leaves it in the low mantissa bits of the sum.
  const V rounding_bias = hn::Set(d, 1.5 * (uint64_t{1} << kMantissaBits));
  x = hn::Min(x, hn::Set(d, kIsFloat ? 86 : 707));
  const V rounded = hn::MulAdd(x, hn::Set(d, 1 / kLn2), rounding_bias);
  // exp(-x) = 2^-n * exp(r), with |r| <= ln(2) / 2 in a Taylor series.
  const V r = hn::MulSub(rounded - rounding_bias, hn::Set(d, kLn2), x);
  double factorial = kIsFloat ? 720 : 479001600;
  V sum = hn::Set(d, 1 / factorial);
  HWY_UNROLL(12)
  for (int i = kDegree; i > 0; --i) {
    factorial /= i;
    sum = hn::MulAdd(sum, r, hn::Set(d, 1 / factorial));
  }
  const auto exponent = hn::ShiftLeft<kMantissaBits>(hn::BitCast(bits, rounded));
  return hn::BitCast(d, hn::BitCast(bits, sum) - exponent);
}

// exp(-x) for x >= 0, with a three-operation fast path for the small x typical of a penalty.
template <class V, class T = hn::TFromV<V>>
HWY_INLINE V ComputeNegativeExp(V x) {
  const hn::DFromV<V> d;
  // Below this, the first omitted term, x^4 / 24, is under half an ulp.
  const V max_value = hn::Set(d, sizeof(T) == 4 ? 0x1p-5 : 0x1p-13);
  const V one = hn::Set(d, 1);
  if (HWY_UNLIKELY(!hn::AllTrue(d, hn::Lt(x, max_value)))) return ComputeNegativeExpFullRange(x);
  const V higher_terms = hn::NegMulAdd(x, hn::Set(d, 1.0 / 6), hn::Set(d, 0.5));
  return hn::NegMulAdd(x, hn::NegMulAdd(x, higher_terms, one), one);
}

// Applies a LazyPenalty row by row. Call BeginRow before the other methods for each row.
template <class T, class D = hn::ScalableTag<T>, class V = hn::Vec<D>>
class RowPenalty {
 public:
  static constexpr bool kIsActive = true;

  // The effect of a row's skipped steps on a weight: SoftThreshold, then multiplication by
  // `factor`.
  struct Shrinkage {
    V threshold, factor;
  };

  HWY_INLINE explicit RowPenalty(const Update& update)
      : last_steps_(update.penalty.last_steps),
        step_(update.step),
        has_l1_(update.penalty.l1 != 0),
        l1_(hn::Set(D(), update.penalty.l1)),
        twice_l2_(hn::Set(D(), 2 * update.penalty.l2)),
        l2_gradient_factor_(
            hn::Set(D(), 2 * update.penalty.l2 / update.penalty.prior_decay_factor)),
        accumulated_l1_(hn::Zero(D())),
        accumulated_l2_(accumulated_l1_) {}

  HWY_INLINE void BeginRow(Index row) {
    const Index last_step = std::exchange(last_steps_[row], step_ + 1);
    const V skipped_steps =
        hn::Set(D(), static_cast<T>(step_ - std::clamp<Index>(last_step, 0, step_)));
    accumulated_l1_ = skipped_steps * l1_;
    accumulated_l2_ = skipped_steps * twice_l2_;
  }

  // Returns `g` plus the penalty's gradient for one step.
  HWY_INLINE V AddGradient(V g, V w) const {
    g = hn::MulAdd(l2_gradient_factor_, w, g);
    return has_l1_ ? g + MultiplyBySign(l1_, w) : g;
  }

  // Each skipped step changes a weight by `step_size` times the gradient of the penalty.
  HWY_INLINE Shrinkage ComputeShrinkage(V step_size) const {
    return {accumulated_l1_ * step_size, ComputeNegativeExp(accumulated_l2_ * step_size)};
  }
  HWY_INLINE V ApplyShrinkage(V w, const Shrinkage& shrinkage) const {
    return (has_l1_ ? SoftThreshold(w, shrinkage.threshold) : w) * shrinkage.factor;
  }
  HWY_INLINE V ApplyShrinkage(V w, V step_size) const {
    return ApplyShrinkage(w, ComputeShrinkage(step_size));
  }

  // Applies the shrinkage, then returns w - learning_rate * g / divisor. The step is 0 where
  // `divisor` is 0.
  HWY_INLINE V ShrinkAndStep(V w, V learning_rate, V g, V divisor) const {
    const V step_size = DivideOrZero(learning_rate, divisor);
    return hn::NegMulAdd(step_size, g, ApplyShrinkage(w, step_size));
  }

 private:
  Index* const last_steps_;
  const Index step_;
  const bool has_l1_;
  V l1_, twice_l2_, l2_gradient_factor_, accumulated_l1_, accumulated_l2_;
};

// Replaces RowPenalty in an update without a penalty.
struct NoPenalty {
  static constexpr bool kIsActive = false;

  explicit NoPenalty(const Update&) {}
  template <class V>
  HWY_INLINE V ApplyShrinkage(V w, V) const {
    return w;
  }
  template <class V>
  HWY_INLINE V ShrinkAndStep(V w, V learning_rate, V g, V divisor) const {
    return w - DivideOrZero(learning_rate * g, divisor);
  }
};

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // TSO_CORE_OPTIMIZERS_PENALTY_INL_H_
