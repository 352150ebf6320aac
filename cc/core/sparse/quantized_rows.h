// A quantized row stores its codes, followed by a scale and an offset. An element's value is code *
// scale + offset.
//
// kQ8 has one byte per column, and a float32 scale and offset. kQ4 has a float16 scale and offset,
// and byte j holds column j in its low nibble and column j + width / 2 in its high nibble, so that
// one load yields two vectors without a shuffle. If the width is odd, the middle column is
// therefore stored twice.
#ifndef TSO_CORE_SPARSE_QUANTIZED_ROWS_H_
#define TSO_CORE_SPARSE_QUANTIZED_ROWS_H_

#include <optional>

#include "cc/core/base/parallel_executor.h"

namespace tso {

constexpr DType GetQuantizedType(int bits) { return bits == 8 ? DType::kQ8 : DType::kQ4; }

constexpr Index GetCodeBytes(DType type, Index width) {
  return type == DType::kQ8 ? width : CeilDiv(width, 2);
}

constexpr Index GetQuantizedRowBytes(DType type, Index width) {
  return GetCodeBytes(type, width) + (type == DType::kQ8 ? 8 : 4);
}

// Quantizes floating-point rows; `width` must be positive. Returns the index of the first row that
// the format cannot represent, if any, in which case `output` is incomplete.
std::optional<Index> QuantizeRows(ParallelExecutor& executor, MatrixView input, Index row_count,
                                  Index width, MutableMatrixView output);

}  // namespace tso

#endif  // TSO_CORE_SPARSE_QUANTIZED_ROWS_H_
