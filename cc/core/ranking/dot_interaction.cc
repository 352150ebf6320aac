// With X the matrix of an example's features, the output is the lower triangle of X X^T, and the
// gradient of X is (G + G^T) X for the triangular output gradient G. Both products run on one
// register-blocked loop, over scratch matrices that stay in the first-level cache.
#include "cc/core/ranking/dot_interaction.h"

#include <algorithm>

#include "cc/core/base/aligned_buffer.h"
#include "cc/core/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/core/ranking/dot_interaction.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "cc/core/simd/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {
namespace {

// A register tile has kTileRows rows of 2 or 3 vectors, or kNarrowTileRows rows of one vector. Its
// 8 or 12 independent accumulators hide the latency of a multiply-add, and fit in 16 registers.
constexpr Index kTileRows = 4;
constexpr Index kNarrowTileRows = 8;
// Each input is a separate stream, and a model has more of them than the hardware prefetcher
// tracks.
constexpr Index kPrefetchDistanceBytes = 4096;

template <class T>
constexpr Index kLanes = HWY_LANES(T);
template <class T>
constexpr Index kBlockLanes = 16 / sizeof(T);  // Shuffles are cheapest within 128-bit blocks.
template <class T>
constexpr Index kElementsPerLine = 64 / sizeof(T);

constexpr Index RoundUp(Index size, Index multiple) { return CeilDiv(size, multiple) * multiple; }

// Rows at a constant distance: those of a scratch matrix, or one feature of successive examples.
template <class T>
struct StridedRows {
  T* data;
  Index stride;

  T* operator[](Index row) const { return data + row * stride; }
};

// A zero-initialized matrix. Its stride is an odd number of cache lines, so that a column is
// distributed over all cache sets, and a row can be accessed in whole vectors.
template <class T>
class ScratchMatrix {
 public:
  ScratchMatrix(Index row_count, Index column_count)
      : stride_((CeilDiv(column_count, kElementsPerLine<T>) | 1) * kElementsPerLine<T>),
        buffer_(row_count * stride_) {
    std::fill_n(buffer_.data(), row_count * stride_, T{0});
  }

  StridedRows<T> rows() const { return {buffer_.data(), stride_}; }

 private:
  Index stride_;
  Buffer<T> buffer_;
};

// Returns the rows of each feature in `matrices`.
template <class T, class View>
std::vector<StridedRows<T>> ListFeatures(const std::vector<View>& matrices, Index width) {
  std::vector<StridedRows<T>> features;
  features.reserve(matrices.size());
  for (const View& matrix : matrices) {
    for (Index offset = 0; offset < matrix.stride; offset += width) {
      features.push_back({static_cast<T*>(matrix.data) + offset, matrix.stride});
    }
  }
  return features;
}

// Returns the number of examples that span kPrefetchDistanceBytes.
template <class T>
Index GetPrefetchDistance(const InteractionOperands& chunk) {
  return CeilDiv(kPrefetchDistanceBytes, chunk.feature_count * chunk.width * sizeof(T));
}

// Prefetches those of the features [begin, end) of `example` that exist.
template <class T>
HWY_INLINE void PrefetchFeatures(const std::vector<StridedRows<T>>& features, Index begin,
                                 Index end, Index example, Index width) {
  end = std::min<Index>(end, features.size());
  for (Index i = begin; i < end; ++i) {
    const T* const row = features[i][example];
    for (Index j = 0; j < width; j += kElementsPerLine<T>) __builtin_prefetch(row + j);
  }
}

template <class T>
HWY_INLINE void CopyRow(const T* source, Index width, T* destination) {
  const hn::ScalableTag<T> d;
  ForEachVector(d, width, [&](Index j, auto extent) TSO_INLINE_LAMBDA {
    Store(d, Load(d, source + j, extent), destination + j, extent);
  });
}

// Returns the vector whose block b is loaded from `rows[b * kBlockLanes] + column`.
template <class D, class T, class Extent>
HWY_INLINE hn::Vec<D> LoadBlocks(D d, const T* const* rows, Index column, Extent extent) {
  if constexpr (hn::MaxLanes(d) == kBlockLanes<T>) {
    return Load(d, rows[0] + column, extent);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, LoadBlocks(half, rows + hn::MaxLanes(half), column, extent),
                       LoadBlocks(half, rows, column, extent));
  }
}

// Sets output[j][i] = get_row(i)[j] for j in [0, width) and the kLanes indices i from `first_row`.
// Row `row_count - 1` replaces any later row. `output` is padded to a multiple of kBlockLanes rows.
template <class T, class GetRow>
HWY_INLINE void TransposePanel(const GetRow& get_row, Index first_row, Index row_count, Index width,
                               StridedRows<T> output) {
  const hn::ScalableTag<T> d;
  const T* rows[kLanes<T>];
  HWY_UNROLL(16)
  for (Index i = 0; i < kLanes<T>; ++i) rows[i] = get_row(std::min(first_row + i, row_count - 1));
  ForEachVector(hn::Full128<T>(), width, [&](Index j, auto extent) TSO_INLINE_LAMBDA {
    const auto store_pair = [&](Index row, auto even, auto odd) TSO_INLINE_LAMBDA {
      hn::Store(hn::InterleaveLower(d, even, odd), d, output[row] + first_row);
      hn::Store(hn::InterleaveUpper(d, even, odd), d, output[row + 1] + first_row);
    };
    const auto row0 = LoadBlocks(d, rows, j, extent);
    const auto row1 = LoadBlocks(d, rows + 1, j, extent);
    if constexpr (kBlockLanes<T> == 2) {
      store_pair(j, row0, row1);
    } else {
      const auto row2 = LoadBlocks(d, rows + 2, j, extent);
      const auto row3 = LoadBlocks(d, rows + 3, j, extent);
      store_pair(j, hn::InterleaveLower(d, row0, row2), hn::InterleaveLower(d, row1, row3));
      store_pair(j + 2, hn::InterleaveUpper(d, row0, row2), hn::InterleaveUpper(d, row1, row3));
    }
  });
}

// The matrix whose element (i, j) is the sum of left[k][i] * right[k][j] over k in [0, depth).
template <class T>
struct Product {
  StridedRows<T> left, right;
  Index depth;
};

// Stores the tile of `product` that starts at (row, column), in ascending order of rows. Row i goes
// to `outputs[i][example]`. If this is inlined, g++ spills the addresses that it hoists from it.
template <Index kRows, Index kVectors, class T>
HWY_NOINLINE void MultiplyTile(const Product<T>& product, Index row, Index column,
                               const StridedRows<T>* outputs, Index example) {
  const hn::ScalableTag<T> d;
  hn::Vec<decltype(d)> sums[kRows * kVectors];
  HWY_UNROLL(12)
  for (Index i = 0; i < kRows * kVectors; ++i) sums[i] = hn::Zero(d);
  const T* left = product.left.data + row;
  const T* right = product.right.data + column;
  for (Index k = 0; k < product.depth; ++k) {
    HWY_UNROLL(12)
    for (Index i = 0; i < kRows * kVectors; ++i) {
      sums[i] = hn::MulAdd(hn::Set(d, left[i / kVectors]),
                           hn::Load(d, right + i % kVectors * kLanes<T>), sums[i]);
    }
    left += product.left.stride;
    right += product.right.stride;
  }
  HWY_UNROLL(8)
  for (Index i = 0; i < kRows; ++i) {
    T* const output = outputs[row + i][example] + column;
    HWY_UNROLL(3)
    for (Index j = 0; j < kVectors; ++j) {
      hn::StoreU(sums[i * kVectors + j], d, output + j * kLanes<T>);
    }
  }
}

// Stores the first `vector_count` vectors of one tile's rows of `product`, from `row`, and returns
// the end of those rows. Tiles are stored from right to left. So if output rows are shorter than
// their vectors, the excess lanes land only on elements of later rows that are stored afterwards.
template <class T>
HWY_INLINE Index MultiplyRows(const Product<T>& product, Index row, Index vector_count,
                              const StridedRows<T>* outputs, Index example) {
  if (vector_count == 1) {
    MultiplyTile<kNarrowTileRows, 1>(product, row, 0, outputs, example);
    return row + kNarrowTileRows;
  }
  while (vector_count > 0) {
    if (vector_count == 2 || vector_count == 4) {
      vector_count -= 2;
      MultiplyTile<kTileRows, 2>(product, row, vector_count * kLanes<T>, outputs, example);
    } else {
      vector_count -= 3;
      MultiplyTile<kTileRows, 3>(product, row, vector_count * kLanes<T>, outputs, example);
    }
  }
  return row + kTileRows;
}

// Returns the number of vectors that MultiplyRows needs from `row` of a triangle of `row_count`
// rows, in which row i has i + 1 elements.
template <class T>
HWY_INLINE Index CountTriangleVectors(Index row, Index row_count) {
  if (std::min(row + kNarrowTileRows, row_count) <= kLanes<T>) return 1;
  return std::max<Index>(2, CeilDiv(std::min(row + kTileRows, row_count), kLanes<T>));
}

// Returns the first `row_count` rows of the packed `triangles`, in which row i has i + 1 elements.
template <class T>
std::vector<StridedRows<T>> ListTriangleRows(StridedRows<T> triangles, Index row_count) {
  std::vector<StridedRows<T>> rows(row_count, triangles);
  for (Index i = 1; i < row_count; ++i) rows[i].data = rows[i - 1].data + i;
  return rows;
}

// Copies a packed `triangle` to an example's `output`, which has `layout`.
template <class T>
void UnpackTriangle(const T* triangle, PairLayout layout, Index feature_count, T* output) {
  const Index output_width = layout.GetOutputWidth(feature_count);
  if (!layout.skip_gather) return CopyRow(triangle, output_width, output);
  std::fill_n(output, output_width, T{0});
  for (Index i = 0; i < feature_count; ++i) {
    CopyRow(triangle, layout.GetRowLength(i), output + layout.GetRowOffset(i, feature_count));
    triangle += layout.GetRowLength(i);
  }
}

template <class T>
void ComputeOutputs(const InteractionOperands& chunk, PairLayout layout) {
  const Index example_count = chunk.example_count, feature_count = chunk.feature_count;
  const Index width = chunk.width, prefetch_distance = GetPrefetchDistance<T>(chunk);
  const auto features = ListFeatures<const T>(chunk.inputs, width);
  const StridedRows<T> outputs{chunk.results[0].data_as<T>(), chunk.results[0].stride};

  // Without the diagonal, row 0 is empty. Skipping it gives row i of the triangle i + 1 elements.
  const Index row_count = layout.GetRowLength(feature_count - 1);
  const Index max_row_count = row_count + kNarrowTileRows;  // Includes the excess rows of a tile.
  const ScratchMatrix<T> transposed(RoundUp(width, kBlockLanes<T>), max_row_count + 1);
  const StridedRows<T> columns = transposed.rows();
  const Product<T> product{
      {columns.data + feature_count - row_count, columns.stride}, columns, width};

  // The stores of an example span at most `stored_size` elements. Their excess may land on later
  // examples of this chunk but not beyond it, so the last examples go through `staged_triangle`.
  const Index stored_size = max_row_count * (max_row_count + 1) / 2 + 2 * kLanes<T>;
  const Buffer<T> staged_triangle(stored_size);
  const auto staged_rows = ListTriangleRows<T>({staged_triangle.data(), 0}, max_row_count);
  const auto is_in_place = [&](Index example) {
    return !layout.skip_gather && (example_count - example) * outputs.stride >= stored_size;
  };
  const auto output_rows = is_in_place(0) ? ListTriangleRows(outputs, max_row_count) : staged_rows;

  for (Index example = 0; example < example_count; ++example) {
    const auto get_feature = [&](Index i) TSO_INLINE_LAMBDA { return features[i][example]; };
    for (Index i = 0; i < feature_count; i += kLanes<T>) {
      TransposePanel(get_feature, i, feature_count, width, columns);
    }
    const auto* destinations = (is_in_place(example) ? output_rows : staged_rows).data();
    const Index prefetch_example = std::min(example + prefetch_distance, example_count - 1);
    for (Index row = 0, end; row < row_count; row = end) {
      end = MultiplyRows(product, row, CountTriangleVectors<T>(row, row_count), destinations,
                         example);
      PrefetchFeatures(features, row, end < row_count ? end : feature_count, prefetch_example,
                       width);
    }
    if (!is_in_place(example)) {
      UnpackTriangle(staged_triangle.data(), layout, feature_count, outputs[example]);
    }
  }
}

// Sets `symmetric` to G + G^T, where G is the triangle in `gradient`. Reads up to kLanes elements
// beyond the end of `gradient`.
template <class T>
HWY_INLINE void SymmetrizeGradient(const T* gradient, const Index* row_offsets, PairLayout layout,
                                   Index feature_count, StridedRows<T> symmetric) {
  const hn::ScalableTag<T> d;
  const auto get_row = [&](Index i) TSO_INLINE_LAMBDA { return gradient + row_offsets[i]; };
  for (Index panel = 0; panel < feature_count; panel += kLanes<T>) {
    const Index end = std::min(panel + kLanes<T>, feature_count);
    TransposePanel(get_row, panel, feature_count, RoundUp(end, kBlockLanes<T>), symmetric);
    for (Index i = panel; i < end; ++i) {
      const T* const source = get_row(i);
      T* const destination = symmetric[i];
      for (Index j = 0; j < panel; j += kLanes<T>) {
        hn::Store(hn::LoadU(d, source + j), d, destination + j);
      }
      // In the vector on the diagonal, G and G^T both have lanes from outside the triangle.
      const auto lower = hn::IfThenElseZero(hn::FirstN(d, layout.GetRowLength(i) - panel),
                                            hn::LoadU(d, source + panel));
      const auto upper = hn::IfThenZeroElse(hn::FirstN(d, i + !layout.self_interaction - panel),
                                            hn::Load(d, destination + panel));
      hn::Store(lower + upper, d, destination + panel);
    }
  }
}

template <class T>
void ComputeGradients(const InteractionOperands& chunk, PairLayout layout) {
  const hn::ScalableTag<T> d;
  const Index example_count = chunk.example_count, feature_count = chunk.feature_count;
  const Index width = chunk.width, prefetch_distance = GetPrefetchDistance<T>(chunk);
  const auto features = ListFeatures<const T>(chunk.inputs, width);
  const auto gradients = ListFeatures<T>(chunk.results, width);
  const StridedRows<const T> output_gradients{chunk.output_gradient.data_as<T>(),
                                              chunk.output_gradient.stride};
  std::vector<Index> row_offsets(feature_count);
  for (Index i = 0; i < feature_count; ++i) row_offsets[i] = layout.GetRowOffset(i, feature_count);

  const Index padded_count = RoundUp(feature_count, kNarrowTileRows);
  const ScratchMatrix<T> symmetric(padded_count, padded_count);
  const ScratchMatrix<T> packed_features(feature_count, width);
  const Product<T> product{symmetric.rows(), packed_features.rows(), feature_count};
  const Index loaded_size = output_gradients.stride + kLanes<T>;
  const ScratchMatrix<T> padded_output_gradient(1, loaded_size);

  // Tiles store whole vectors, so rows that end within a vector go through `staged_rows`. Its last
  // row receives the excess rows of a tile.
  const bool is_in_place = width % kLanes<T> == 0;
  const Index staged_count = is_in_place ? 0 : feature_count;
  const ScratchMatrix<T> staged_rows(staged_count + 1, width);
  std::vector<StridedRows<T>> destinations(padded_count, {staged_rows.rows()[staged_count], 0});
  for (Index i = 0; i < feature_count; ++i) {
    destinations[i] = is_in_place ? gradients[i] : StridedRows<T>{staged_rows.rows()[i], 0};
  }

  for (Index example = 0; example < example_count; ++example) {
    for (Index i = 0; i < feature_count; ++i) {
      const T* const source = features[i][example];
      T* const destination = product.right[i];
      ForEachVector(d, width, [&](Index j, auto extent) TSO_INLINE_LAMBDA {
        hn::Store(Load(d, source + j, extent), d, destination + j);
      });
    }
    const T* output_gradient = output_gradients[example];
    if ((example_count - example) * output_gradients.stride < loaded_size) {
      std::copy_n(output_gradient, output_gradients.stride, padded_output_gradient.rows()[0]);
      output_gradient = padded_output_gradient.rows()[0];
    }
    SymmetrizeGradient(output_gradient, row_offsets.data(), layout, feature_count, product.left);

    const Index prefetch_example = std::min(example + prefetch_distance, example_count - 1);
    for (Index row = 0, end; row < feature_count; row = end) {
      end = MultiplyRows(product, row, CeilDiv(width, kLanes<T>), destinations.data(), example);
      PrefetchFeatures(features, row, end, prefetch_example, width);
      PrefetchFeatures(gradients, row, end, prefetch_example, width);
    }
    for (Index i = 0; i < staged_count; ++i) {
      CopyRow(destinations[i].data, width, gradients[i][example]);
    }
  }
}

}  // namespace

void ComputeDotInteractionChunk(const InteractionOperands& chunk, PairLayout layout) {
  if (chunk.inputs[0].type == DType::kF64) return ComputeOutputs<double>(chunk, layout);
  ComputeOutputs<float>(chunk, layout);
}

void ComputeDotInteractionGradientChunk(const InteractionOperands& chunk, PairLayout layout) {
  if (chunk.inputs[0].type == DType::kF64) return ComputeGradients<double>(chunk, layout);
  ComputeGradients<float>(chunk, layout);
}

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tso {

HWY_EXPORT(ComputeDotInteractionChunk);
HWY_EXPORT(ComputeDotInteractionGradientChunk);

void ComputeDotInteraction(ParallelExecutor& executor, const InteractionOperands& operands,
                           PairLayout layout) {
  ForEachExampleChunk(executor, operands, [&](const InteractionOperands& chunk) {
    HWY_DYNAMIC_DISPATCH(ComputeDotInteractionChunk)(chunk, layout);
  });
}

void ComputeDotInteractionGradient(ParallelExecutor& executor, const InteractionOperands& operands,
                                   PairLayout layout) {
  ForEachExampleChunk(executor, operands, [&](const InteractionOperands& chunk) {
    HWY_DYNAMIC_DISPATCH(ComputeDotInteractionGradientChunk)(chunk, layout);
  });
}

}  // namespace tso
#endif  // HWY_ONCE
