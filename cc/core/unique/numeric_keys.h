// Maps numbers of any type to order-preserving 64-bit keys.
#ifndef TSO_CORE_UNIQUE_NUMERIC_KEYS_H_
#define TSO_CORE_UNIQUE_NUMERIC_KEYS_H_

#include "cc/core/base/types.h"

namespace tso {

struct NumericArray {
  enum Kind { kUnsigned, kSigned, kFloat };

  const void* data;
  int element_size;
  Kind kind;
  int mantissa_bits = 0;  // Only for kFloat.
};

// Calls `visitor` with a function that maps a position to its key. Keys have the same order as the
// values, and -0 equals 0. Each NaN has a distinct key that is greater than those of all numbers;
// NaNs are ordered by position.
template <class Visitor>
void DispatchKeyReader(const NumericArray& numbers, const Visitor& visitor) {
  const auto dispatch_kind = [&](auto zero) {
    const auto* data = static_cast<const decltype(zero)*>(numbers.data);
    constexpr uint64_t kSignBit = uint64_t{1} << (8 * sizeof(zero) - 1);
    if (numbers.kind != NumericArray::kFloat) {
      const uint64_t sign_flip = numbers.kind == NumericArray::kSigned ? kSignBit : 0;
      return visitor([=](Index i) -> uint64_t { return data[i] ^ sign_flip; });
    }
    const uint64_t infinity = kSignBit - (uint64_t{1} << numbers.mantissa_bits);
    visitor([=](Index i) -> uint64_t {
      const uint64_t magnitude = data[i] & (kSignBit - 1);
      const uint64_t negative_mask = -uint64_t{data[i] >= kSignBit};
      if (magnitude > infinity) return kSignBit + infinity + 1 + i;
      return kSignBit + ((magnitude ^ negative_mask) - negative_mask);
    });
  };
  if (numbers.element_size == 1) return dispatch_kind(uint8_t{});
  if (numbers.element_size == 2) return dispatch_kind(uint16_t{});
  if (numbers.element_size == 4) return dispatch_kind(uint32_t{});
  dispatch_kind(uint64_t{});
}

}  // namespace tso

#endif  // TSO_CORE_UNIQUE_NUMERIC_KEYS_H_
