// Element types and non-owning memory views.
#ifndef TSO_CORE_BASE_TYPES_H_
#define TSO_CORE_BASE_TYPES_H_

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <type_traits>

// Asserts a precondition that the kernels guarantee. Checked only with -DTSO_DEBUG.
#ifdef TSO_DEBUG
#define TSO_ASSERT(...) \
  ((__VA_ARGS__)        \
       ? void()         \
       : (std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #__VA_ARGS__), std::abort()))
#else
#define TSO_ASSERT(...) void()
#endif

namespace tso {

using Index = int64_t;

// A complex array is represented as a real array of twice the width. Quantized rows (see
// cc/core/sparse/quantized_rows.h) are represented as bytes, and only pooling reads them.
enum class DType { kF16, kBF16, kF32, kF64, kI32, kI64, kQ8, kQ4 };

constexpr bool IsHalfPrecision(DType type) { return type == DType::kF16 || type == DType::kBF16; }

constexpr bool IsQuantized(DType type) { return type == DType::kQ8 || type == DType::kQ4; }

constexpr Index GetElementSize(DType type) {
  if (IsQuantized(type)) return 1;
  return IsHalfPrecision(type) ? 2 : (type == DType::kF32 || type == DType::kI32 ? 4 : 8);
}

// Returns the type in which values of `type` are added and multiplied.
constexpr DType GetAccumulatorType(DType type) {
  return IsHalfPrecision(type) || IsQuantized(type) ? DType::kF32 : type;
}

// Calls `visitor` with a zero of the C++ accumulator type of the floating-point `type`.
template <class Visitor>
auto DispatchAccumulatorType(DType type, Visitor visitor) {
  return type == DType::kF64 ? visitor(0.0) : visitor(0.0f);
}

constexpr Index CeilDiv(Index a, Index b) { return a / b + (a % b != 0); }

// Returns the number of bits needed to represent `value`.
inline int BitWidth(uint64_t value) { return value == 0 ? 0 : 64 - __builtin_clzll(value); }

// A row-major matrix with a runtime element type and a row stride of `stride` elements.
template <class Void>
struct BasicMatrixView {
  DType type = DType::kF32;
  Void* data = nullptr;
  Index stride = 0;

  template <class T>
  auto* data_as() const {
    return static_cast<std::conditional_t<std::is_const_v<Void>, const T, T>*>(data);
  }
  Void* GetElementAddress(Index offset) const {
    return data_as<char>() + offset * GetElementSize(type);
  }
  // Returns the view that starts at element (row, column).
  BasicMatrixView Slice(Index row, Index column = 0) const {
    return {type, GetElementAddress(row * stride + column), stride};
  }
  operator BasicMatrixView<const void>() const { return {type, data, stride}; }
};
using MatrixView = BasicMatrixView<const void>;
using MutableMatrixView = BasicMatrixView<void>;

// A vector of ids, or one column of a matrix of coordinates.
struct IndexColumn {
  const Index* data = nullptr;
  Index stride = 1;

  Index operator[](Index i) const { return data[i * stride]; }
  IndexColumn Slice(Index i) const { return {data + i * stride, stride}; }
};

// Returns whether the first `size` ids are in [0, max_id]. For use in TSO_ASSERT.
inline bool AreAllAtMost(IndexColumn ids, Index size, uint64_t max_id) {
  while (size > 0 && uint64_t(ids[size - 1]) <= max_id) --size;
  return size == 0;
}

// Returns whether the first `size` ids are in non-decreasing order. For use in TSO_ASSERT.
inline bool IsSorted(IndexColumn ids, Index size) {
  while (size > 1 && ids[size - 2] <= ids[size - 1]) --size;
  return size <= 1;
}

}  // namespace tso

#endif  // TSO_CORE_BASE_TYPES_H_
