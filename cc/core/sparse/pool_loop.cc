// Each sum is accumulated in registers, one tile of columns at a time. No load is masked: the last
// vector of a row overlaps the previous one, and both store the same values in the overlap. A row
// narrower than a full vector uses a narrower vector type.
//
// The codes of a quantized row are multiplied by the row's scale times its weight. The offsets are
// summed separately, and added once to each sum.
#include "cc/core/sparse/pool_loop.h"

#include "cc/core/simd/targets.h"
#include "cc/core/sparse/quantized_rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/core/sparse/pool_loop.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "cc/core/simd/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {
namespace {

// The element types of 8-bit and 4-bit quantized rows.
enum class Q8 : uint8_t {};
enum class Q4 : uint8_t {};

template <class T>
constexpr bool kIsQuantized = std::is_enum_v<T>;
template <class T>
using PooledType = hwy::If<kIsQuantized<T>, float, AccumulatorType<T>>;
// The number of columns that one element of type T holds.
template <class T>
constexpr int kColumnsPerElement = std::is_same_v<T, Q4> ? 2 : 1;

using FactorsTag = hn::Full64<float>;

// Loads a quantized row's scale and offset from an `address` that may be unaligned.
template <class T>
HWY_INLINE hn::Vec<FactorsTag> LoadFactors(const T* address) {
  const hn::Rebind<hwy::If<std::is_same_v<T, Q8>, float, hwy::float16_t>, FactorsTag> stored;
  const hn::Repartition<uint8_t, decltype(stored)> bytes;
  const auto factors =
      hn::BitCast(stored, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(address)));
  if constexpr (std::is_same_v<T, Q8>) {
    return factors;
  } else {
    return hn::PromoteTo(FactorsTag(), factors);
  }
}

// Adds `multiplier` times a vector of codes to `sums`, which has kColumnsPerElement<T> vectors.
template <class D, class T>
HWY_INLINE void AddCodes(D d, const T* address, hn::Vec<D> multiplier, hn::Vec<D>* sums) {
  const hn::RebindToSigned<D> integers;
  auto codes = hn::PromoteTo(
      integers, hn::LoadU(hn::Rebind<uint8_t, D>(), reinterpret_cast<const uint8_t*>(address)));
  if constexpr (kColumnsPerElement<T> == 2) {
    sums[1] = hn::MulAdd(multiplier, hn::ConvertTo(d, hn::ShiftRight<4>(codes)), sums[1]);
    codes = hn::And(codes, hn::Set(integers, 15));
  }
  sums[0] = hn::MulAdd(multiplier, hn::ConvertTo(d, codes), sums[0]);
}

// Returns the number of elements of type T in a row, excluding the scale and offset.
template <class T>
Index GetStoredWidth(const PoolRange& range) {
  return kIsQuantized<T> ? GetCodeBytes(range.table.type, range.width) : range.width;
}

// A tile uses at most half of the vector registers. Each tile size is a separate instantiation, so
// only the most common types use the additional registers of AVX-512.
template <class T, Weights::Kind kKind>
constexpr int GetMaxTileSums() {
  if (kIsFallbackTarget) return 4;
  const bool is_common_type =
      (std::is_same_v<T, float> || kIsQuantized<T>) && kKind != Weights::kComplex;
  return HWY_TARGET <= HWY_AVX3 && is_common_type ? 16 : 8;
}
template <class T, Weights::Kind kKind>
constexpr int kMaxTileVectors = GetMaxTileSums<T, kKind>() / kColumnsPerElement<T>;

// Far more than the cache misses that a core can have outstanding, because with skewed ids most
// rows are already cached. Tuned on Zen 5 (48 KiB of L1 data cache) and Zen 3 (32 KiB).
constexpr Index kPrefetchCacheLines = HWY_TARGET <= HWY_AVX3 ? 256 : 128;

// Takes an integer, because the address may derive from an id that is not validated yet.
HWY_INLINE void Prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<void*>(address));
}

// Prefetches `count` elements. kLocality is the third argument of __builtin_prefetch.
template <int kLocality, class T>
HWY_INLINE void PrefetchArray(const T* array, Index count) {
  ForEachCacheLine<T>(
      count, [&](Index i) TSO_INLINE_LAMBDA { __builtin_prefetch(array + i, 0, kLocality); });
}

// Implements RunPoolLoop for one tile size. `kMultipleTiles` is false if every row that uses this
// size fits in one tile. Many segments have only one or two entries, so the overhead per segment
// matters as much as the overhead per entry. Split into helpers, this loop keeps fewer values in
// registers and is measurably slower on short segments.
template <class T, class D, int kVectors, Weights::Kind kKind, bool kMultipleTiles>
HWY_NOINLINE bool PoolTiles(const PoolRange& shared_range) {
  using Sum = hn::TFromD<D>;
  using V = hn::Vec<D>;
  const D d;
  constexpr Index kLanes = hn::MaxLanes(d);
  constexpr Index kTileWidth = kVectors * kLanes;
  constexpr Index kLinesPerTile = CeilDiv(kTileWidth * sizeof(T), 64);
  // In entries. The scale and offset of a quantized row count as one more cache line.
  constexpr Index kPrefetchDistance = kPrefetchCacheLines / (kLinesPerTile + kIsQuantized<T>);
  constexpr Index kLinesPerOutputTile = CeilDiv(kTileWidth * sizeof(Sum), 64);
  constexpr Index kOutputPrefetchDistance = 8;  // In segments.
  constexpr Index kMaxSinkPrefetchBytes = 512;
  constexpr int kSumCount = kVectors * kColumnsPerElement<T>;

  // A local copy cannot alias the output, so its fields stay in registers. The unlikely branches
  // read `shared_range` instead, so that they occupy no registers.
  const PoolRange range = shared_range;
  const Segments& segments = range.segments;
  const IndexColumn sources = segments.sources;
  const auto* weights = static_cast<const Sum*>(segments.weights.data);
  const auto* scales = static_cast<const Sum*>(segments.scales);
  const Index width = GetStoredWidth<T>(range);
  const Index stride = range.table.stride;
  const size_t row_bytes = stride * sizeof(T);
  const Index tile_width = std::min(width, kTileWidth);
  const Index last_vector_column = tile_width - kLanes;  // That vector may overlap another.
  const size_t address_bits =
      reinterpret_cast<uintptr_t>(range.table.data) | row_bytes | (width * sizeof(T));
  const bool may_span_extra_line =
      kTileWidth > 1 && address_bits % std::min<size_t>(64, kTileWidth * sizeof(T)) != 0;
  const auto get_column = [&](int v) { return v + 1 < kVectors ? v * kLanes : last_vector_column; };
  // The signs that turn (y, x) into (-y, x), for (a + bi)(x + yi) = a(x, y) + b(-y, x).
  const V sign = hn::Set(d, segments.weights.kind == Weights::kConjugate ? -1 : 1);
  const V rotation = hn::OddEven(sign, hn::Zero(d) - sign);

  const auto prefetch_tile = [&](Index source, Index first_column) TSO_INLINE_LAMBDA {
    const uintptr_t tile =
        reinterpret_cast<uintptr_t>(range.table.data_as<T>() + first_column) + source * row_bytes;
    HWY_UNROLL(16)
    for (Index line = 0; line < kLinesPerTile; ++line) Prefetch(tile + line * 64);
    // The scale and offset of a quantized row are at its end.
    const Index element_count = kIsQuantized<T> ? stride - first_column : tile_width;
    if (kIsQuantized<T> || may_span_extra_line) Prefetch(tile + element_count * sizeof(T) - 1);
  };
  if (!range.is_continuation) {
    const Index begin = segments.splits[range.begin_segment];
    const Index end = std::min(begin + kPrefetchDistance, range.source_count);
    for (Index entry = begin; entry < end; ++entry) prefetch_tile(sources[entry], 0);
  }

  const bool has_keys = range.targets != nullptr || range.sink_prefetch.keys != nullptr;
  const char* const sink_rows = range.sink_prefetch.rows.data_as<char>();
  const Index sink_element_size = GetElementSize(range.sink_prefetch.rows.type);
  const Index sink_row_bytes = range.sink_prefetch.rows.stride * sink_element_size;
  const Index sink_prefetch_bytes = std::min(width * sink_element_size, kMaxSinkPrefetchBytes);
  // Beyond this entry, the full prefetch distance would read past the end of `sources`.
  const Index prefetch_limit = range.source_count - kPrefetchDistance;
  Index prefetch_offset = kPrefetchDistance * sources.stride;
  Sum* output_row = range.output.data_as<Sum>();

  for (Index segment = range.begin_segment; segment < range.end_segment;
       ++segment, output_row += range.output.stride) {
    const Index begin = segments.splits[segment];
    const Index end = segments.splits[segment + 1];
    if (HWY_UNLIKELY(end > prefetch_limit)) {
      prefetch_offset = (shared_range.source_count - end) * sources.stride;
    }
    if (HWY_UNLIKELY(has_keys)) {
      if (const Index* targets = shared_range.targets) {
        Sum* const output = shared_range.output.data_as<Sum>();
        output_row = output + targets[segment] * range.output.stride;
        const Index next_segment =
            std::min(segment + kOutputPrefetchDistance, range.end_segment - 1);
        PrefetchArray<3>(output + targets[next_segment] * range.output.stride, tile_width);
      } else {
        const Index key = shared_range.sink_prefetch.keys[segment];
        PrefetchArray<2>(sink_rows + key * sink_row_bytes, sink_prefetch_bytes);
      }
    } else {
      // The rows of a concatenated output are too far apart for the hardware prefetcher.
      const uintptr_t next_row = reinterpret_cast<uintptr_t>(output_row) +
                                 kOutputPrefetchDistance * range.output.stride * sizeof(Sum);
      HWY_UNROLL(16)
      for (Index line = 0; line < kLinesPerOutputTile; ++line) Prefetch(next_row + line * 64);
    }
    for (Index column = 0; column < (kMultipleTiles ? width : 1); column += kTileWidth) {
      // The last tile may overlap the previous one.
      const Index first_column = kMultipleTiles ? std::min(column, width - tile_width) : 0;
      const T* table = range.table.data_as<T>() + first_column;
      V sums[kSumCount];
      HWY_UNROLL(16)
      for (int v = 0; v < kSumCount; ++v) sums[v] = hn::Zero(d);
      [[maybe_unused]] auto factor_sums = hn::Zero(FactorsTag());

      // Accumulate the tile over the entries of the segment.
      const Index* source = sources.data + begin * sources.stride;
      for (Index entry = begin; entry < end; ++entry, source += sources.stride) {
        prefetch_tile(source[prefetch_offset], first_column);
        if (HWY_UNLIKELY(static_cast<uint64_t>(*source) >= segments.source_limit)) return false;
        const T* tile = table + *source * stride;
        if constexpr (kIsQuantized<T>) {
          auto factors = LoadFactors(tile + (width - first_column));
          if constexpr (kKind == Weights::kReal) factors *= hn::Set(FactorsTag(), weights[entry]);
          factor_sums += factors;
          const V multiplier = hn::Set(d, hn::GetLane(factors));
          HWY_UNROLL(16)
          for (int v = 0; v < kVectors; ++v) {
            AddCodes(d, tile + get_column(v), multiplier, sums + v * kColumnsPerElement<T>);
          }
        } else {
          HWY_UNROLL(16)
          for (int v = 0; v < kVectors; ++v) {
            const V values = Load(d, tile + get_column(v), FullVector{});
            if constexpr (kKind == Weights::kNone) {
              sums[v] = sums[v] + values;
            } else if constexpr (kKind == Weights::kReal) {
              sums[v] = hn::MulAdd(hn::Set(d, weights[entry]), values, sums[v]);
            } else {
              sums[v] = hn::MulAdd(hn::Set(d, weights[2 * entry]), values, sums[v]);
              const V imaginary = hn::Set(d, weights[2 * entry + 1]) * rotation;
              sums[v] = hn::MulAdd(imaginary, hn::Reverse2(d, values), sums[v]);
            }
          }
        }
      }

      // Add the quantization offsets, scale, and store.
      if constexpr (kIsQuantized<T>) {
        const V offset_sum = hn::Set(d, hn::ExtractLane(factor_sums, 1));
        HWY_UNROLL(16)
        for (int v = 0; v < kSumCount; ++v) sums[v] = sums[v] + offset_sum;
      }
      if (scales != nullptr) {
        HWY_UNROLL(16)
        for (int v = 0; v < kSumCount; ++v) sums[v] = sums[v] * hn::Set(d, scales[segment]);
      }
      Sum* output_tile = output_row + first_column;
      HWY_UNROLL(16)
      for (int v = 0; v < kSumCount; ++v) {
        // The high nibbles of 4-bit codes hold the second half of the row.
        const Index half_offset = v % kColumnsPerElement<T> * (range.width / 2);
        hn::StoreU(sums[v], d, output_tile + get_column(v / kColumnsPerElement<T>) + half_offset);
      }
    }
  }
  return true;
}

// Calls the instantiation of PoolTiles for tiles of `vector_count` vectors.
template <class T, class D, Weights::Kind kKind, int kMaxVectors, int kVectors = kMaxVectors>
bool DispatchTileSize(const PoolRange& range, Index vector_count) {
  if constexpr (kVectors > 1) {
    if (vector_count < kVectors) {
      return DispatchTileSize<T, D, kKind, kMaxVectors, kVectors - 1>(range, vector_count);
    }
  }
  constexpr bool kMultipleTiles =
      hn::MaxLanes(D()) == HWY_LANES(PooledType<T>) && 2 * kVectors > kMaxVectors;
  return PoolTiles<T, D, kVectors, kKind, kMultipleTiles>(range);
}

// Selects the widest vector that fits in a row, and the smallest tile that needs no extra pass.
template <class T, Weights::Kind kKind, size_t kLanes = HWY_LANES(PooledType<T>)>
bool DispatchLaneCount(const PoolRange& range) {
  const Index width = GetStoredWidth<T>(range);
  if constexpr (kLanes > (kKind == Weights::kComplex ? 2 : 1)) {
    if (width < Index{kLanes}) return DispatchLaneCount<T, kKind, kLanes / 2>(range);
  }
  // A row that uses a narrower vector than the widest spans at most two of them.
  constexpr int kMaxNarrowVectors = kLanes == 1 ? 1 : 2;
  constexpr int kMaxVectors =
      kLanes == HWY_LANES(PooledType<T>) ? kMaxTileVectors<T, kKind> : kMaxNarrowVectors;
  const Index vector_count = CeilDiv(width, kLanes);
  const Index tile_count = CeilDiv(vector_count, kMaxVectors);
  return DispatchTileSize<T, hn::CappedTag<PooledType<T>, kLanes>, kKind, kMaxVectors>(
      range, CeilDiv(vector_count, tile_count));
}

template <class T>
bool DispatchWeightKind(const PoolRange& range) {
  const Weights::Kind kind = range.segments.weights.kind;
  if (kind == Weights::kNone) return DispatchLaneCount<T, Weights::kNone>(range);
  if constexpr (std::is_floating_point_v<T>) {
    if (kind != Weights::kReal) return DispatchLaneCount<T, Weights::kComplex>(range);
  }
  return DispatchLaneCount<T, Weights::kReal>(range);
}

template <class T, size_t kLanes = HWY_LANES(T)>
HWY_NOINLINE void ScatterWeightedRows(MatrixView table, Index width, IndexColumn keys,
                                      IndexColumn sources, const T* weights, Index entry_count,
                                      MutableMatrixView output) {
  if constexpr (kLanes > 1) {
    if (width < Index{kLanes}) {
      return ScatterWeightedRows<T, kLanes / 2>(table, width, keys, sources, weights, entry_count,
                                                output);
    }
  }
  constexpr Index kPrefetchDistance = 12;
  const hn::CappedTag<T, kLanes> d;
  const Index tail_column = width - kLanes;
  for (Index entry = 0; entry < entry_count; ++entry) {
    const Index next_entry = std::min(entry + kPrefetchDistance, entry_count - 1);
    const T* next_source_row = table.data_as<T>() + sources[next_entry] * table.stride;
    const T* next_output_row = output.data_as<T>() + keys[next_entry] * output.stride;
    ForEachCacheLine<T>(kLanes == 1 ? 1 : width, [&](Index i) TSO_INLINE_LAMBDA {
      __builtin_prefetch(next_source_row + i);
      __builtin_prefetch(next_output_row + i);
    });
    const T* source_row = table.data_as<T>() + sources[entry] * table.stride;
    T* output_row = output.data_as<T>() + keys[entry] * output.stride;
    const auto weight = hn::Set(d, weights ? weights[entry] : 1);
    const auto compute_sum = [&](Index j) TSO_INLINE_LAMBDA {
      return hn::MulAdd(weight, hn::LoadU(d, source_row + j), hn::LoadU(d, output_row + j));
    };
    const auto tail = compute_sum(tail_column);  // Computed before a store overlaps it.
    for (Index j = 0; j < tail_column; j += kLanes) hn::StoreU(compute_sum(j), d, output_row + j);
    hn::StoreU(tail, d, output_row + tail_column);
  }
}

}  // namespace

void DispatchScatterLoop(MatrixView table, Index width, IndexColumn keys, IndexColumn sources,
                         const void* weights, Index entry_count, MutableMatrixView output) {
  DispatchAccumulatorType(table.type, [&](auto zero) {
    ScatterWeightedRows(table, width, keys, sources, static_cast<const decltype(zero)*>(weights),
                        entry_count, output);
  });
}

bool DispatchPoolLoop(const PoolRange& range) {
  switch (range.table.type) {
    case DType::kF16:
      return DispatchWeightKind<hwy::float16_t>(range);
    case DType::kBF16:
      return DispatchWeightKind<hwy::bfloat16_t>(range);
    case DType::kF32:
      return DispatchWeightKind<float>(range);
    case DType::kF64:
      return DispatchWeightKind<double>(range);
    case DType::kQ8:
      return DispatchWeightKind<Q8>(range);
    case DType::kQ4:
      return DispatchWeightKind<Q4>(range);
    default:
      return DispatchWeightKind<uint32_t>(range);  // Wraps on overflow, with the bits of int32.
  }
}

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tso {

HWY_EXPORT(DispatchPoolLoop);
HWY_EXPORT(DispatchScatterLoop);

void RunScatterLoop(MatrixView table, Index width, IndexColumn keys, IndexColumn sources,
                    const void* weights, Index entry_count, MutableMatrixView output) {
  HWY_DYNAMIC_DISPATCH(DispatchScatterLoop)(table, width, keys, sources, weights, entry_count,
                                            output);
}

bool RunPoolLoop(const PoolRange& range) {
  TSO_ASSERT(range.width > 0 && range.end_segment <= range.segments.count);
  return HWY_DYNAMIC_DISPATCH(DispatchPoolLoop)(range);
}

}  // namespace tso
#endif  // HWY_ONCE
