// The exponential function and the activations, for vectors of float or double. All propagate NaN.
#if defined(TSO_CORE_RANKING_ATTENTION_MATH_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TSO_CORE_RANKING_ATTENTION_MATH_INL_H_
#undef TSO_CORE_RANKING_ATTENTION_MATH_INL_H_
#else
#define TSO_CORE_RANKING_ATTENTION_MATH_INL_H_
#endif

#include <limits>

#include "cc/core/ranking/attention.h"
#include "cc/core/simd/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {

// exp(x) = scale * (1 + fraction), where `scale` is a power of two, 0 or infinity.
template <class V>
struct ExpFactors {
  V scale, fraction;
};

// Returns the sum of r^(k - kOrder) / k! for k from kOrder to kDegree, by Horner's method.
template <int kOrder, int kDegree, class V>
HWY_INLINE V SumExpSeries(V r, double previous_coefficient = 1) {
  const double coefficient = previous_coefficient / kOrder;
  const V term = hn::Set(hn::DFromV<V>(), static_cast<hn::TFromV<V>>(coefficient));
  if constexpr (kOrder == kDegree) {
    return term;
  } else {
    return hn::MulAdd(SumExpSeries<kOrder + 1, kDegree>(r, coefficient), r, term);
  }
}

// Writes x as n * ln(2) + r with an integer n and |r| <= ln(2) / 2, and expands exp(r) - 1.
template <class V>
HWY_INLINE ExpFactors<V> FactorizeExp(V x) {
  using T = hn::TFromV<V>;
  const hn::DFromV<V> d;
  const hn::RebindToUnsigned<decltype(d)> bits;
  constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
  constexpr int kExponentBias = std::numeric_limits<T>::max_exponent - 1;
  constexpr int kDegree = sizeof(T) == 4 ? 7 : 13;  // The first omitted term is below 0.1 ulp.
  // kLn2High has so few bits that its product with n is exact.
  constexpr double kLn2High = 0x1.62ep-1, kLn2Low = 3.19461849453094172321e-5;
  constexpr double kLn2 = kLn2High + kLn2Low;

  // At these bounds, the exponent field of `scale` is that of 0 and that of infinity.
  const V min_x = hn::Set(d, T(-kExponentBias * kLn2));
  const V max_x = hn::Set(d, T((kExponentBias + 1) * kLn2));
  x = hn::IfThenElse(hn::Lt(x, min_x), min_x, hn::IfThenElse(hn::Gt(x, max_x), max_x, x));

  // Adding `offset` rounds to an integer, and leaves the biased exponent in the lowest bits.
  const V offset = hn::Set(d, T((uint64_t{1} << kMantissaBits) + kExponentBias));
  const V shifted = hn::MulAdd(x, hn::Set(d, T(1 / kLn2)), offset);
  const V n = shifted - offset;
  const V r =
      hn::NegMulAdd(n, hn::Set(d, T(kLn2Low)), hn::NegMulAdd(n, hn::Set(d, T(kLn2High)), x));
  return {hn::BitCast(d, hn::ShiftLeft<kMantissaBits>(hn::BitCast(bits, shifted))),
          r * SumExpSeries<1, kDegree>(r)};
}

template <class V>
HWY_INLINE V ComputeExp(V x) {
  const ExpFactors<V> factors = FactorizeExp(x);
  return factors.scale * (hn::Set(hn::DFromV<V>(), 1) + factors.fraction);
}

template <Activation kActivation, class V>
HWY_INLINE V Activate(V x) {
  const hn::DFromV<V> d;
  [[maybe_unused]] const V one = hn::Set(d, 1);
  if constexpr (kActivation == Activation::kRelu) {
    return hn::IfThenZeroElse(hn::Lt(x, hn::Zero(d)), x);
  } else if constexpr (kActivation == Activation::kSigmoid) {
    return one / (one + ComputeExp(hn::Neg(x)));
  } else if constexpr (kActivation == Activation::kTanh) {
    // With m = exp(-2 |x|) - 1, |tanh(x)| = |m / (m + 2)|, which has no cancellation near 0.
    const ExpFactors<V> factors = FactorizeExp(hn::Abs(x) * hn::Set(d, -2));
    const V m = hn::MulAdd(factors.scale, factors.fraction, factors.scale - one);
    return hn::CopySign(m / (m + hn::Set(d, 2)), x);
  } else {
    return x;
  }
}

// Returns `gradient` times the derivative of the activation at the point where its value is `y`.
template <Activation kActivation, class V>
HWY_INLINE V MultiplyByDerivative(V gradient, [[maybe_unused]] V y) {
  const hn::DFromV<V> d;
  [[maybe_unused]] const V one = hn::Set(d, 1);
  if constexpr (kActivation == Activation::kRelu) {
    return hn::IfThenElseZero(hn::Gt(y, hn::Zero(d)), gradient);
  } else if constexpr (kActivation == Activation::kSigmoid) {
    return gradient * y * (one - y);
  } else if constexpr (kActivation == Activation::kTanh) {
    return gradient * hn::NegMulAdd(y, y, one);
  } else {
    return gradient;
  }
}

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // TSO_CORE_RANKING_ATTENTION_MATH_INL_H_
