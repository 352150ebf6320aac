// Both passes are bound by memory. They take a tile of examples at a time and read one input after
// another, so that accesses are sequential and the tile's sums stay in the first-level cache.
#include "cc/core/ranking/factorization_machine.h"

#include <algorithm>

#include "cc/core/base/aligned_buffer.h"
#include "cc/core/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/core/ranking/factorization_machine.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "cc/core/simd/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {
namespace {

// The number of elements of one feature in a tile.
constexpr Index kTileElements = 256;

// Consecutive examples of a chunk.
struct ExampleTile {
  Index begin, size;
  Index prefetch_distance;  // In examples. Shifted by this, the tile is still within the chunk.
};

Index GetMaxTileSize(Index width) { return CeilDiv(kTileElements, width); }

ExampleTile GetTile(const InteractionOperands& chunk, Index begin) {
  const Index size = std::min(GetMaxTileSize(chunk.width), chunk.example_count - begin);
  return {begin, size, std::min(size, chunk.example_count - begin - size)};
}

// Calls `body(tile_offset, begin, end, extent)` for each vector of a [tile.size, width] matrix. In
// an input with `stride`, that vector of each feature is at begin, begin + width, ... below `end`.
template <class D, class Body>
HWY_INLINE void ForEachTileVector(D d, ExampleTile tile, Index width, Index stride,
                                  const Body& body) {
  // The examples of an input with one feature are adjacent, so a vector may span several.
  const Index row_count = stride == width ? 1 : tile.size;
  const Index row_size = stride == width ? tile.size * width : width;
  for (Index i = 0; i < row_count; ++i) {
    const Index row_offset = (tile.begin + i) * stride;
    ForEachVector(d, row_size, [&](Index j, auto extent) TSO_INLINE_LAMBDA {
      body(i * width + j, row_offset + j, row_offset + j + stride, extent);
    });
  }
}

// Sets `sums` to the sum of each example's features and, if kHasProducts, `products` to the sum
// over their pairs. Multiplying each feature by the sum of the earlier ones avoids the cancellation
// in (square of the sum - sum of the squares) / 2.
template <bool kHasProducts, class T>
HWY_INLINE void AccumulateTile(const InteractionOperands& chunk, ExampleTile tile, T* sums,
                               T* products) {
  const hn::ScalableTag<T> d;
  const Index width = chunk.width;
  std::fill_n(sums, tile.size * width, T{0});
  if constexpr (kHasProducts) std::fill_n(products, tile.size * width, T{0});
  for (const MatrixView& input : chunk.inputs) {
    const T* const values = input.data_as<T>();
    const T* const next_values = values + tile.prefetch_distance * input.stride;
    const auto accumulate = [&](Index offset, Index begin, Index end,
                                auto extent) TSO_INLINE_LAMBDA {
      auto sum = Load(d, sums + offset, extent);
      auto product = kHasProducts ? Load(d, products + offset, extent) : hn::Zero(d);
      for (Index i = begin; i < end; i += width) {
        __builtin_prefetch(next_values + i);
        const auto value = Load(d, values + i, extent);
        product = hn::MulAdd(value, sum, product);
        sum = sum + value;
      }
      Store(d, sum, sums + offset, extent);
      if constexpr (kHasProducts) Store(d, product, products + offset, extent);
    };
    ForEachTileVector(d, tile, width, input.stride, accumulate);
  }
}

template <class T>
void ComputeOutputs(const InteractionOperands& chunk, bool reduce_sum) {
  const hn::ScalableTag<T> d;
  const Index width = chunk.width, max_tile_size = GetMaxTileSize(width);
  const Buffer<T> sums(max_tile_size * width), unreduced(reduce_sum ? max_tile_size * width : 0);
  T* const outputs = chunk.results[0].data_as<T>();
  for (Index begin = 0; begin < chunk.example_count; begin += max_tile_size) {
    const ExampleTile tile = GetTile(chunk, begin);
    T* const products = reduce_sum ? unreduced.data() : outputs + begin * width;
    AccumulateTile<true>(chunk, tile, sums.data(), products);
    if (!reduce_sum) continue;
    for (Index i = 0; i < tile.size; ++i) {
      auto total = hn::Zero(d);
      ForEachVector(d, width, [&](Index j, auto extent) TSO_INLINE_LAMBDA {
        total = total + Load(d, products + i * width + j, extent);
      });
      outputs[begin + i] = hn::ReduceSum(d, total);
    }
  }
}

// The gradient of a feature is the output gradient times the sum of the other features.
template <class T>
void ComputeGradients(const InteractionOperands& chunk, bool reduce_sum) {
  const hn::ScalableTag<T> d;
  const Index width = chunk.width, max_tile_size = GetMaxTileSize(width);
  const Buffer<T> sum_buffer(max_tile_size * width);
  const Buffer<T> broadcast(reduce_sum ? max_tile_size * width : 0);
  T* const sums = sum_buffer.data();
  const T* const output_gradients = chunk.output_gradient.data_as<T>();
  for (Index begin = 0; begin < chunk.example_count; begin += max_tile_size) {
    const ExampleTile tile = GetTile(chunk, begin);
    AccumulateTile<false, T>(chunk, tile, sums, nullptr);
    if (reduce_sum) {
      for (Index i = 0; i < tile.size; ++i) {
        const auto scale = hn::Set(d, output_gradients[begin + i]);
        ForEachVector(d, width, [&](Index j, auto extent) TSO_INLINE_LAMBDA {
          Store(d, scale, &broadcast[i * width + j], extent);
        });
      }
    }
    const T* const scales = reduce_sum ? broadcast.data() : output_gradients + begin * width;
    for (size_t input = 0; input < chunk.inputs.size(); ++input) {
      const Index stride = chunk.inputs[input].stride;
      const T* const values = chunk.inputs[input].data_as<T>();
      T* const gradients = chunk.results[input].data_as<T>();
      const T* const next_gradients = gradients + tile.prefetch_distance * stride;
      const auto store_gradients = [&](Index offset, Index first, Index end,
                                       auto extent) TSO_INLINE_LAMBDA {
        const auto sum = Load(d, sums + offset, extent);
        const auto scale = Load(d, scales + offset, extent);
        for (Index i = first; i < end; i += width) {
          __builtin_prefetch(next_gradients + i);
          Store(d, scale * (sum - Load(d, values + i, extent)), gradients + i, extent);
        }
      };
      ForEachTileVector(d, tile, width, stride, store_gradients);
    }
  }
}

}  // namespace

void ComputeFactorizationMachineChunk(const InteractionOperands& chunk, bool reduce_sum) {
  if (chunk.inputs[0].type == DType::kF64) return ComputeOutputs<double>(chunk, reduce_sum);
  ComputeOutputs<float>(chunk, reduce_sum);
}

void ComputeFactorizationMachineGradientChunk(const InteractionOperands& chunk, bool reduce_sum) {
  if (chunk.inputs[0].type == DType::kF64) return ComputeGradients<double>(chunk, reduce_sum);
  ComputeGradients<float>(chunk, reduce_sum);
}

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tso {

HWY_EXPORT(ComputeFactorizationMachineChunk);
HWY_EXPORT(ComputeFactorizationMachineGradientChunk);

void ComputeFactorizationMachine(ParallelExecutor& executor, const InteractionOperands& operands,
                                 bool reduce_sum) {
  ForEachExampleChunk(executor, operands, [&](const InteractionOperands& chunk) {
    HWY_DYNAMIC_DISPATCH(ComputeFactorizationMachineChunk)(chunk, reduce_sum);
  });
}

void ComputeFactorizationMachineGradient(ParallelExecutor& executor,
                                         const InteractionOperands& operands, bool reduce_sum) {
  ForEachExampleChunk(executor, operands, [&](const InteractionOperands& chunk) {
    HWY_DYNAMIC_DISPATCH(ComputeFactorizationMachineGradientChunk)(chunk, reduce_sum);
  });
}

}  // namespace tso
#endif  // HWY_ONCE
