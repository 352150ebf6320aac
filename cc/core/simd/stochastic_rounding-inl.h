// Stochastic rounding to half precision, so that updates below half an ulp are not lost.
#if defined(TSO_CORE_SIMD_STOCHASTIC_ROUNDING_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TSO_CORE_SIMD_STOCHASTIC_ROUNDING_INL_H_
#undef TSO_CORE_SIMD_STOCHASTIC_ROUNDING_INL_H_
#else
#define TSO_CORE_SIMD_STOCHASTIC_ROUNDING_INL_H_
#endif

#include "cc/core/simd/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {

HWY_INLINE uint32_t MakeRoundingSeed(Index step) {
  uint64_t hash = (static_cast<uint64_t>(step) + 1) * 0x9E3779B97F4A7C15;
  hash = (hash ^ (hash >> 31)) * 0xD6E8FEB86659FD93;
  return hash >> 32;
}

// Rounds each lane up or down to a value that `type` represents exactly, with probabilities that
// make the result unbiased. The noise is a hash of `seed` and of `offset` plus the lane index.
template <class V>
HWY_INLINE V RoundStochastically(V value, DType type, uint32_t seed, Index offset) {
  const hn::DFromV<V> d;
  const hn::RebindToUnsigned<decltype(d)> bits;
  auto noise =
      (hn::Iota(bits, 0) + hn::Set(bits, static_cast<uint32_t>(offset))) ^ hn::Set(bits, seed);
  noise = noise * hn::Set(bits, 0x9E3779B1);
  noise = (noise ^ hn::ShiftRight<15>(noise)) * hn::Set(bits, 0x85EBCA6B);
  noise = hn::ShiftRight<16>(noise);

  const auto round_magnitude = [&](V x, uint32_t discarded_bits) TSO_INLINE_LAMBDA {
    const auto mask = hn::Set(bits, discarded_bits);
    return hn::BitCast(d, hn::AndNot(mask, hn::BitCast(bits, x) + (noise & mask)));
  };
  V rounded;
  if (type == DType::kBF16) {
    rounded = round_magnitude(value, 0xFFFF);
  } else {
    // Subnormal float16 values have the spacing of the lowest normal binade, so `bias` shifts them
    // into that binade for rounding.
    const V min_normal = hn::Set(d, 0x1p-14f);
    const V bias = hn::IfThenElseZero(hn::Lt(hn::Abs(value), min_normal), min_normal);
    rounded = hn::CopySignToAbs(round_magnitude(hn::Abs(value) + bias, 0x1FFF) - bias, value);
  }
  return hn::IfThenElse(hn::IsNaN(value), value, rounded);
}

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // TSO_CORE_SIMD_STOCHASTIC_ROUNDING_INL_H_
