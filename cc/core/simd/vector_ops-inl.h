// Vector loads, stores and loops for each SIMD target, with conversion of half precision.
#if defined(TSO_CORE_SIMD_VECTOR_OPS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TSO_CORE_SIMD_VECTOR_OPS_INL_H_
#undef TSO_CORE_SIMD_VECTOR_OPS_INL_H_
#else
#define TSO_CORE_SIMD_VECTOR_OPS_INL_H_
#endif

#include "cc/core/base/types.h"
#include "hwy/cache_control.h"
#include "hwy/highway.h"

// A lambda inherits neither the target attribute nor `always_inline` from the enclosing function.
// TSO_INLINE_FUNCTION is the equivalent for the named steps of a loop. Neither forces inlining
// under AddressSanitizer, where g++ would take many minutes to instrument every copy.
#ifdef __SANITIZE_ADDRESS__
#define TSO_INLINE_LAMBDA HWY_ATTR
#define TSO_INLINE_FUNCTION inline
#else
#define TSO_INLINE_FUNCTION HWY_INLINE
#define TSO_INLINE_LAMBDA HWY_ATTR __attribute__((always_inline))
#endif

HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using AccumulatorType = hwy::If<hwy::IsSpecialFloat<T>(), float, T>;

// SSE2 is selected only on CPUs without AVX2, so it trades some speed for compile time.
inline constexpr bool kIsFallbackTarget = HWY_TARGET == HWY_SSE2;

// The extent of a load or store: all lanes of a vector, or only the first `lanes`.
struct FullVector {};
struct PartialVector {
  size_t lanes;
};

// Calls `body(i, extent)` for each vector of [0, size), so that the tail takes the body's
// arithmetic.
template <class D, class Body>
HWY_INLINE void ForEachVector(D d, Index size, const Body& body) {
  const Index lanes = hn::Lanes(d);
  Index i = 0;
  for (; i + lanes <= size; i += lanes) body(i, FullVector{});
  if (i < size) body(i, PartialVector{static_cast<size_t>(size - i)});
}

// Returns the number of elements that the loads of ForEachVector span for `size` elements,
// including masked lanes. Prefetch this many: a masked lane also stalls on its cache line.
template <class D>
HWY_INLINE Index GetLoadedElementCount(D d, Index size) {
  const Index tail_size = size % hn::Lanes(d);
  if (tail_size == 0) return size;
  return size - tail_size + (Index{1} << BitWidth(tail_size - 1));
}

// Lanes beyond `extent` are zero. A PartialVector is loaded with the narrowest vector that holds
// it; see GetLoadedElementCount.
template <class D, class T, class Extent>
HWY_INLINE hn::Vec<D> Load(D d, const T* source, Extent extent) {
  if constexpr (!std::is_same_v<T, hn::TFromD<D>>) {
    const hn::Rebind<uint16_t, D> bits;
    const auto half_bits = Load(bits, reinterpret_cast<const uint16_t*>(source), extent);
    const auto value = hn::PromoteTo(d, hn::BitCast(hn::Rebind<T, D>(), half_bits));
    if constexpr (HWY_TARGET == HWY_SSE2 && std::is_same_v<T, hwy::float16_t>) {
      // Highway's emulation converts infinity and NaN to finite values above the float16 maximum.
      const auto is_non_finite = hn::Gt(hn::Abs(value), hn::Set(d, 65504));
      return hn::Or(value, hn::IfThenElseZero(is_non_finite, hn::Inf(d)));
    }
    return value;
  } else if constexpr (std::is_same_v<Extent, FullVector>) {
    return hn::LoadU(d, source);
  } else {
    if constexpr (hn::MaxLanes(d) * sizeof(T) > 16) {
      const hn::Half<D> half;
      if (extent.lanes <= hn::MaxLanes(half)) {
        return hn::ZeroExtendVector(d, Load(half, source, extent));
      }
    }
    return hn::LoadN(d, source, extent.lanes);
  }
}

// Stores the first `lanes` lanes, which must be fewer than Lanes(d). AVX2 uses unmasked stores of
// decreasing size, because its masked store is slow on AMD CPUs.
template <class D>
HWY_INLINE void StoreFirstLanes(D d, hn::Vec<D> value, hn::TFromD<D>* destination, size_t lanes) {
  if constexpr (HWY_TARGET != HWY_AVX2) {
    if constexpr (hn::MaxLanes(d) * sizeof(*destination) > 16) {
      const hn::Half<D> half;
      if (lanes <= hn::MaxLanes(half)) {
        return StoreFirstLanes(half, hn::LowerHalf(half, value), destination, lanes);
      }
    }
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    // Prevents g++ from fusing LowerHalf and the store. The fused instruction faults on masked
    // lanes that lie in an unmapped page.
    asm("" : "+v"(value.raw));
#endif
    hn::StoreN(value, d, destination, lanes);
  } else if constexpr (hn::MaxLanes(d) > 1) {
    const hn::Half<D> half;
    constexpr size_t kHalfLanes = hn::MaxLanes(half);
    if (lanes < kHalfLanes)
      return StoreFirstLanes(half, hn::LowerHalf(half, value), destination, lanes);
    hn::StoreU(hn::LowerHalf(half, value), half, destination);
    StoreFirstLanes(half, hn::UpperHalf(half, value), destination + kHalfLanes, lanes - kHalfLanes);
  }
}

// Rounds to nearest if T is a half-precision type.
template <class D, class T, class Extent>
HWY_INLINE void Store(D d, hn::Vec<D> value, T* destination, Extent extent) {
  if constexpr (!std::is_same_v<T, hn::TFromD<D>>) {
    const hn::Rebind<uint16_t, D> bits;
    const auto demoted = hn::DemoteTo(hn::Rebind<T, D>(), value);
    Store(bits, hn::BitCast(bits, demoted), reinterpret_cast<uint16_t*>(destination), extent);
  } else if constexpr (std::is_same_v<Extent, FullVector>) {
    hn::StoreU(value, d, destination);
  } else {
    StoreFirstLanes(d, value, destination, extent.lanes);
  }
}

// Selects arithmetic in T for arrays whose element type is known at run time. Every array holds T,
// unless kMixedPrecision is set: then each may also hold float16 or bfloat16, which costs one
// predictable branch per access.
template <class T, bool kMixedPrecision, size_t kMaxLanes = HWY_LANES(T)>
struct Precision {
  using Scalar = T;
  using Tag = hn::CappedTag<T, kMaxLanes>;
  using Vector = hn::Vec<Tag>;
  using With128BitVectors =
      Precision<T, kMixedPrecision, 16 / sizeof(T)>;  // For rows of at most 16 bytes.
  static constexpr bool kIsMixedPrecision = kMixedPrecision;

  // Returns the vector at element `offset` of `source`, converted to T.
  template <class Extent>
  static HWY_INLINE Vector Read(const MatrixView& source, Index offset, Extent extent) {
    if constexpr (kMixedPrecision && kIsFallbackTarget) {
      return ReadOutOfLine(source.type, source.data, offset, extent);
    } else {
      return ReadInline(source, offset, extent);
    }
  }

  // Stores `value` at element `offset` of `destination`, converted to its type.
  template <class Extent>
  static HWY_INLINE void Write(Vector value, const MutableMatrixView& destination, Index offset,
                               Extent extent) {
    if constexpr (kMixedPrecision && kIsFallbackTarget) {
      WriteOutOfLine(value, destination.type, destination.data, offset, extent);
    } else {
      WriteInline(value, destination, offset, extent);
    }
  }

  // Read and Write as calls, for uncommon paths where inlining all conversions is slow to compile.
  // They take the fields of the view by value, so that the caller can keep it in registers.
  template <class Extent>
  static HWY_NOINLINE Vector ReadOutOfLine(DType type, const void* data, Index offset,
                                           Extent extent) {
    return ReadInline({type, data}, offset, extent);
  }
  template <class Extent>
  static HWY_NOINLINE void WriteOutOfLine(Vector value, DType type, void* data, Index offset,
                                          Extent extent) {
    WriteInline(value, {type, data}, offset, extent);
  }

  static HWY_INLINE const void* GetAddress(const MatrixView& matrix, Index offset) {
    return kMixedPrecision ? matrix.GetElementAddress(offset) : matrix.data_as<T>() + offset;
  }

 private:
  template <class Extent>
  static HWY_INLINE Vector ReadInline(const MatrixView& source, Index offset, Extent extent) {
    if constexpr (kMixedPrecision) {
      if (source.type == DType::kBF16) {
        return Load(Tag(), source.data_as<hwy::bfloat16_t>() + offset, extent);
      }
      if (source.type == DType::kF16) {
        return Load(Tag(), source.data_as<hwy::float16_t>() + offset, extent);
      }
    }
    return Load(Tag(), source.data_as<T>() + offset, extent);
  }

  template <class Extent>
  static HWY_INLINE void WriteInline(Vector value, const MutableMatrixView& destination,
                                     Index offset, Extent extent) {
    if constexpr (kMixedPrecision) {
      if (destination.type == DType::kBF16) {
        return Store(Tag(), value, destination.data_as<hwy::bfloat16_t>() + offset, extent);
      }
      if (destination.type == DType::kF16) {
        return Store(Tag(), value, destination.data_as<hwy::float16_t>() + offset, extent);
      }
    }
    Store(Tag(), value, destination.data_as<T>() + offset, extent);
  }
};

// Calls `visit` with the Precision for arrays of the floating-point `type`, which may be mixed with
// arrays of its accumulator type.
template <class Visit>
HWY_INLINE auto DispatchPrecision(DType type, const Visit& visit) {
  if (type == DType::kF64) return visit(Precision<double, false>());
  if (type == DType::kF32) return visit(Precision<float, false>());
  return visit(Precision<float, true>());
}

// Accumulates squares in double, so that large float32 values do not overflow and long sums stay
// accurate.
class SquareAccumulator {
 public:
  HWY_INLINE SquareAccumulator() : lower_sum_(hn::Zero(DoubleTag())), upper_sum_(lower_sum_) {}

  template <class V>
  HWY_INLINE void Add(V values) {
    const auto x =
        hn::ZeroExtendResizeBitCast(hn::ScalableTag<hn::TFromV<V>>(), hn::DFromV<V>(), values);
    if constexpr (std::is_same_v<hn::TFromV<V>, double>) {
      lower_sum_ = hn::MulAdd(x, x, lower_sum_);
    } else {
      const auto lower = hn::PromoteLowerTo(DoubleTag(), x);
      const auto upper = hn::PromoteUpperTo(DoubleTag(), x);
      lower_sum_ = hn::MulAdd(lower, lower, lower_sum_);
      upper_sum_ = hn::MulAdd(upper, upper, upper_sum_);
    }
  }
  HWY_INLINE double GetTotal() const { return hn::ReduceSum(DoubleTag(), lower_sum_ + upper_sum_); }

 private:
  using DoubleTag = hn::ScalableTag<double>;
  hn::Vec<DoubleTag> lower_sum_, upper_sum_;
};

// Calls `prefetch(i)` for one element in each cache line of an array of `size` elements of T. The
// first 8 lines are unrolled: a prefetch instruction in a loop has a constant stride, which the
// hardware prefetcher would follow past the end of the array.
template <class T, class Prefetch>
HWY_INLINE void ForEachCacheLine(Index size, const Prefetch& prefetch) {
  constexpr Index kElementsPerLine = 64 / sizeof(T);
  constexpr Index kUnrolledElements = 8 * kElementsPerLine;
  prefetch(size - 1);
  HWY_UNROLL(8)
  for (Index i = 0; i < kUnrolledElements; i += kElementsPerLine) {
    if (i >= size - 1) return;
    prefetch(i);
  }
  for (Index i = kUnrolledElements; i < size - 1; i += kElementsPerLine) prefetch(i);
}

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // TSO_CORE_SIMD_VECTOR_OPS_INL_H_
