#include "cc/core/base/array_ops.h"

#include <array>
#include <cstring>

#include "cc/core/simd/targets.h"
#include "cc/core/sparse/ordered_scatter.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/core/base/array_ops.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "cc/core/simd/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {

DType GetNarrowerType(DType a, DType b) { return IsHalfPrecision(a) ? a : b; }

void ConvertRowRange(MatrixView input, MutableMatrixView output, Index count, Index width,
                     const void* scales) {
  if (scales == nullptr && input.stride == width && output.stride == width) {
    // Process contiguous rows as a single row.
    width *= count;
    count = 1;
  }
  DispatchPrecision(GetNarrowerType(input.type, output.type), [&](auto precision) HWY_ATTR {
    using T = typename decltype(precision)::Scalar;
    const typename decltype(precision)::Tag d;
    for (Index i = 0; i < count; ++i) {
      const auto scale = hn::Set(d, scales ? static_cast<const T*>(scales)[i] : T{1});
      ForEachVector(d, width, [&](Index j, auto extent) TSO_INLINE_LAMBDA {
        precision.Write(precision.Read(input, i * input.stride + j, extent) * scale, output,
                        i * output.stride + j, extent);
      });
    }
  });
}

// Uses the widest vector that fits in a row. The last vector of a row overlaps the previous one.
template <size_t kVectorBytes = HWY_LANES(uint8_t)>
void CopyRowBytes(const uint8_t* input, uint64_t row_count, IndexColumn sources, Index count,
                  Index row_bytes, uint8_t* output, const Index* targets) {
  if constexpr (kVectorBytes > 1) {
    if (row_bytes < Index{kVectorBytes}) {
      return CopyRowBytes<kVectorBytes / 2>(input, row_count, sources, count, row_bytes, output,
                                            targets);
    }
  }
  constexpr Index kMaxPrefetchBytesPerRow = 512;
  constexpr Index kPrefetchDistanceBytes = 4096;
  const hn::CappedTag<uint8_t, kVectorBytes> d;
  const Index prefetch_bytes = std::min(row_bytes, kMaxPrefetchBytesPerRow);
  const Index last_vector_offset = row_bytes - kVectorBytes;
  const Index prefetch_distance = kPrefetchDistanceBytes / std::max<Index>(prefetch_bytes, 64);
  for (Index i = 0; i < count; ++i) {
    const Index prefetch_index = std::min(i + prefetch_distance, count - 1);
    if (const uint64_t source = sources[prefetch_index]; source < row_count) {
      ForEachCacheLine<uint8_t>(prefetch_bytes, [&](Index j) TSO_INLINE_LAMBDA {
        __builtin_prefetch(input + source * row_bytes + j);
        if (targets != nullptr) {
          __builtin_prefetch(output + targets[prefetch_index] * row_bytes + j);
        }
      });
    }
    uint8_t* const output_row = output + (targets ? targets[i] : i) * row_bytes;
    if (HWY_UNLIKELY(static_cast<uint64_t>(sources[i]) >= row_count)) {
      std::memset(output_row, 0, row_bytes);
      continue;
    }
    const uint8_t* const row = input + sources[i] * row_bytes;
    for (Index j = 0; j < last_vector_offset; j += kVectorBytes) {
      hn::StoreU(hn::LoadU(d, row + j), d, output_row + j);
    }
    hn::StoreU(hn::LoadU(d, row + last_vector_offset), d, output_row + last_vector_offset);
  }
}

// Copies input[sources[i]] to output[targets[i]], or to output[i] if `targets` is null. A source
// outside [0, row_count) produces a row of zeros.
void CopyRowRange(MatrixView input, Index row_count, IndexColumn sources, Index count,
                  MutableMatrixView output, const Index* targets) {
  CopyRowBytes(input.data_as<uint8_t>(), row_count, sources, count,
               input.stride * GetElementSize(input.type), output.data_as<uint8_t>(), targets);
}

double ComputeSumOfSquaresRange(MatrixView values, Index size) {
  return DispatchPrecision(values.type, [&](auto precision) HWY_ATTR {
    SquareAccumulator sum;
    ForEachVector(typename decltype(precision)::Tag(), size,
                  [&](Index i, auto extent)
                      TSO_INLINE_LAMBDA { sum.Add(precision.Read(values, i, extent)); });
    return sum.GetTotal();
  });
}

void ComputeSampledDotsRange(MatrixView left, IndexColumn left_ids, MatrixView right,
                             IndexColumn right_ids, Index begin, Index end, Index width,
                             void* output) {
  constexpr Index kPrefetchDistance = 12;
  constexpr Index kMaxPrefetchElements = 128;
  DispatchPrecision(GetNarrowerType(left.type, right.type), [&](auto precision) HWY_ATTR {
    const typename decltype(precision)::Tag d;
    for (Index i = begin; i < end; ++i) {
      const Index prefetch_offset =
          right_ids[std::min(i + kPrefetchDistance, end - 1)] * right.stride;
      ForEachCacheLine<typename decltype(precision)::Scalar>(
          std::clamp<Index>(GetLoadedElementCount(d, width), 1, kMaxPrefetchElements),
          [&](Index j) TSO_INLINE_LAMBDA {
            __builtin_prefetch(precision.GetAddress(right, prefetch_offset + j));
          });
      const Index left_offset = left_ids[i] * left.stride;
      const Index right_offset = right_ids[i] * right.stride;
      auto sum = hn::Zero(d);
      ForEachVector(d, width, [&](Index j, auto extent) TSO_INLINE_LAMBDA {
        sum = hn::MulAdd(precision.Read(left, left_offset + j, extent),
                         precision.Read(right, right_offset + j, extent), sum);
      });
      static_cast<typename decltype(precision)::Scalar*>(output)[i] = hn::ReduceSum(d, sum);
    }
  });
}

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tso {

HWY_EXPORT(ConvertRowRange);
HWY_EXPORT(CopyRowRange);
HWY_EXPORT(ComputeSumOfSquaresRange);
HWY_EXPORT(ComputeSampledDotsRange);

namespace {

// Calls `visitor` with a value of a trivially copyable type of `size` bytes.
template <class Visitor>
void DispatchElementSize(Index size, const Visitor& visitor) {
  if (size == 1) return visitor(std::array<char, 1>());
  if (size == 2) return visitor(std::array<char, 2>());
  if (size == 4) return visitor(std::array<char, 4>());
  if (size == 8) return visitor(std::array<char, 8>());
  visitor(std::array<char, 16>());
}

// Gathers `columns` from `row`, and prefetches the same columns of `next_row`.
template <class T>
void GatherFromRow(const T* row, const T* next_row, IndexColumn columns, Index count, T* output,
                   Index output_stride) {
  for (Index i = 0; i < count; ++i) {
    __builtin_prefetch(next_row + columns[i]);
    output[i * output_stride] = row[columns[i]];
  }
}

}  // namespace

void ConvertRows(MatrixView input, MutableMatrixView output, Index count, Index width,
                 const void* scales) {
  HWY_DYNAMIC_DISPATCH(ConvertRowRange)(input, output, count, width, scales);
}

AlignedBuffer ConvertToFloat(ParallelExecutor& executor, MatrixView input, Index size) {
  AlignedBuffer result(size, sizeof(float));
  const MutableMatrixView output{DType::kF32, result.raw_data(), 0};
  executor.ParallelFor(size, 4 * kMinElementsPerTask, [&](Index begin, Index end) {
    ConvertRows(input.Slice(0, begin), output.Slice(0, begin), 1, end - begin);
  });
  return result;
}

void FillZero(ParallelExecutor& executor, void* data, Index bytes) {
  executor.ParallelFor(bytes, Index{2} << 20, [&](Index begin, Index end) {
    std::memset(static_cast<char*>(data) + begin, 0, end - begin);
  });
}

AlignedBuffer GatherElements(ParallelExecutor& executor, const void* input, Index element_size,
                             const Index* indices, Index count) {
  AlignedBuffer result(count, element_size);
  DispatchElementSize(element_size, [&](auto element) {
    executor.ParallelFor(count, kMinElementsPerTask, [&](Index begin, Index end) {
      const auto* source = static_cast<const decltype(element)*>(input);
      std::transform(indices + begin, indices + end,
                     static_cast<decltype(element)*>(result.raw_data()) + begin,
                     [source](Index i) { return source[i]; });
    });
  });
  return result;
}

AlignedBuffer GatherRows(ParallelExecutor& executor, MatrixView table, Index row_count,
                         IndexColumn ids, Index count) {
  const Index row_bytes = table.stride * GetElementSize(table.type);
  AlignedBuffer result(count, row_bytes);
  if (row_bytes == 0) return result;
  const MutableMatrixView output{table.type, result.raw_data(), table.stride};
  executor.ParallelFor(count, GetRowsPerTask(table.stride / 4 + 8), [&](Index begin, Index end) {
    HWY_DYNAMIC_DISPATCH(CopyRowRange)(table, row_count, ids.Slice(begin), end - begin,
                                       output.Slice(begin), nullptr);
  });
  return result;
}

void ScatterRows(ParallelExecutor& executor, MatrixView rows, const Index* ids, Index count,
                 MutableMatrixView table) {
  ScatterInOrder(executor, ids, count, table.stride * GetElementSize(table.type),
                 [&](const ScatterEntries& entries) {
                   HWY_DYNAMIC_DISPATCH(CopyRowRange)(rows, count, {entries.positions},
                                                      entries.count, table, entries.ids);
                 });
}

AlignedBuffer GatherColumns(ParallelExecutor& executor, const void* input, Index element_size,
                            Index row_count, Index stride, IndexColumn columns, Index count) {
  constexpr Index kTileColumns = 64;  // Columns per tile, so that their output rows stay in cache.
  AlignedBuffer result(count, row_count * element_size);
  DispatchElementSize(element_size, [&](auto element) {
    // The factor 4 accounts for one cache miss per element.
    executor.ParallelFor(
        count, std::max(kTileColumns, GetRowsPerTask(4 * row_count)), [&](Index begin, Index end) {
          const auto* source = static_cast<const decltype(element)*>(input);
          auto* output = static_cast<decltype(element)*>(result.raw_data());
          for (Index tile_begin = begin; tile_begin < end; tile_begin += kTileColumns) {
            const Index tile_end = std::min(tile_begin + kTileColumns, end);
            for (Index j = 0; j < row_count; ++j) {
              const auto* row = source + j * stride;
              const auto* next_row = j + 1 < row_count ? row + stride : row;
              GatherFromRow(row, next_row, columns.Slice(tile_begin), tile_end - tile_begin,
                            output + tile_begin * row_count + j, row_count);
            }
          }
        });
  });
  return result;
}

double ComputeSumOfSquares(ParallelExecutor& executor, MatrixView values, Index size) {
  return executor.ParallelSum(size, 4 * kMinElementsPerTask, [&](Index begin, Index end) {
    return HWY_DYNAMIC_DISPATCH(ComputeSumOfSquaresRange)(values.Slice(0, begin), end - begin);
  });
}

AlignedBuffer ComputeSampledDots(ParallelExecutor& executor, MatrixView left, IndexColumn left_ids,
                                 MatrixView right, IndexColumn right_ids, Index count, Index width,
                                 DType result_type) {
  AlignedBuffer result(count, GetElementSize(GetAccumulatorType(result_type)));
  executor.ParallelFor(count, 4 * GetRowsPerTask(width + 16), [&](Index begin, Index end) {
    HWY_DYNAMIC_DISPATCH(ComputeSampledDotsRange)
    (left, left_ids, right, right_ids, begin, end, width, result.raw_data());
  });
  if (!IsHalfPrecision(result_type)) return result;
  AlignedBuffer narrowed(count, GetElementSize(result_type));
  ConvertRows({DType::kF32, result.raw_data()}, {result_type, narrowed.raw_data()}, 1, count);
  return narrowed;
}

}  // namespace tso
#endif  // HWY_ONCE
