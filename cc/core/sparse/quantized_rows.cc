// The initial quantization parameters of a row span its minimum to its maximum. A candidate
// replaces them only if it has a lower squared error. Candidates come from clipped ranges, and from
// least-squares fits to the codes of earlier candidates.
#include "cc/core/sparse/quantized_rows.h"

#include <array>
#include <cmath>
#include <cstring>

#include "cc/core/base/array_ops.h"
#include "cc/core/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/core/sparse/quantized_rows.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "cc/core/simd/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {
namespace {

using D = hn::ScalableTag<float>;
using V = hn::Vec<D>;

constexpr int kRefitCount = 3;
// The number of quantization steps to clip from the low and the high end of the range.
constexpr std::array<float, 2> kClipSteps[] = {{0, 0},     {0.5, 0}, {0, 0.5},
                                               {0.5, 0.5}, {1, 1},   {2, 2}};

struct QuantizationParams {
  float scale;
  float offset;
};

struct FitResult {
  QuantizationParams params;
  float squared_error;
  float max_error;
  // The least-squares optimum for the codes that `params` produces.
  QuantizationParams refitted_params;
};

template <DType kType>
class RowQuantizer {
 public:
  RowQuantizer(const float* row, Index width) : row_(row), width_(width) {}

  // Returns false if the row is not representable. `codes` is scratch space for `width` elements.
  bool WriteRow(float* codes, uint8_t* output) const {
    const std::optional<QuantizationParams> params = FindBestParams();
    if (!params) return false;
    const D d;
    ForEachVector(d, width_, [&](Index i, auto extent) TSO_INLINE_LAMBDA {
      Store(d, ComputeCodes(Load(d, row_ + i, extent), *params), codes + i, extent);
    });
    const Index bytes = GetCodeBytes(kType, width_);
    for (Index j = 0; j < bytes; ++j) {
      output[j] = kType == DType::kQ8 ? codes[j] : codes[j] + 16 * codes[j + width_ / 2];
    }
    const StorageType stored_params[] = {ConvertToStorageType(params->scale),
                                         ConvertToStorageType(params->offset)};
    std::memcpy(output + bytes, stored_params, sizeof(stored_params));
    return true;
  }

 private:
  using StorageType = hwy::If<kType == DType::kQ8, float, hwy::float16_t>;
  static constexpr float kMaxCode = kType == DType::kQ8 ? 255 : 15;

  static StorageType ConvertToStorageType(float x) {
    StorageType stored;
    const hn::CappedTag<float, 1> single_lane;
    Store(single_lane, hn::Set(single_lane, x), &stored, FullVector{});
    return stored;
  }

  // Returns `x` rounded to StorageType, or NaN if it is out of range.
  static float RoundToStorageType(float x) {
    const float max_value = kType == DType::kQ8 ? hwy::HighestValue<float>() : 65504;
    if (!(std::abs(x) <= max_value)) return NAN;
    const StorageType stored = ConvertToStorageType(x);
    return hn::GetLane(Load(hn::CappedTag<float, 1>(), &stored, FullVector{}));
  }

  static QuantizationParams MakeParamsForRange(float low, float high) {
    const float offset = RoundToStorageType(low);
    return {RoundToStorageType((high - offset) / kMaxCode), offset};
  }

  static bool IsValid(QuantizationParams params) {
    return !std::isnan(params.scale) && !std::isnan(params.offset);
  }

  static HWY_INLINE V ComputeCodes(V x, QuantizationParams params) {
    const D d;
    const V steps =
        (x - hn::Set(d, params.offset)) * hn::Set(d, params.scale ? 1 / params.scale : 0);
    return hn::Round(hn::Clamp(steps, hn::Zero(d), hn::Set(d, kMaxCode)));
  }

  HWY_INLINE hn::Mask<D> GetValidLaneMask(Index i) const {
    return hn::FirstN(D(), std::min<Index>(width_ - i, hn::Lanes(D())));
  }

  FitResult EvaluateParams(QuantizationParams params) const {
    const D d;
    V code_sums = hn::Zero(d);
    V squared_code_sums = hn::Zero(d);
    V error_sums = hn::Zero(d);
    V product_sums = hn::Zero(d);
    V squared_error_sums = hn::Zero(d);
    V max_errors = hn::Zero(d);
    ForEachVector(d, width_, [&](Index i, auto extent) TSO_INLINE_LAMBDA {
      const V x = Load(d, row_ + i, extent);
      const V code = hn::IfThenElseZero(GetValidLaneMask(i), ComputeCodes(x, params));
      const V decoded = code * hn::Set(d, params.scale) + hn::Set(d, params.offset);
      const V error = hn::IfThenElseZero(GetValidLaneMask(i), x - decoded);
      code_sums = code_sums + code;
      squared_code_sums = hn::MulAdd(code, code, squared_code_sums);
      error_sums = error_sums + error;
      product_sums = hn::MulAdd(code, error, product_sums);
      squared_error_sums = hn::MulAdd(error, error, squared_error_sums);
      max_errors = hn::Max(max_errors, hn::Abs(error));
    });
    const double code_sum = hn::ReduceSum(d, code_sums);
    const double code_mean = code_sum / width_;
    const double error_sum = hn::ReduceSum(d, error_sums);
    const double centered_square_sum = hn::ReduceSum(d, squared_code_sums) - code_mean * code_sum;
    const double slope =
        centered_square_sum > 0
            ? (hn::ReduceSum(d, product_sums) - code_mean * error_sum) / centered_square_sum
            : 0;
    const QuantizationParams refitted_params{
        RoundToStorageType(params.scale + slope),
        RoundToStorageType(params.offset + error_sum / width_ - slope * code_mean)};
    return {params, hn::ReduceSum(d, squared_error_sums), hn::ReduceMax(d, max_errors),
            refitted_params};
  }

  std::optional<QuantizationParams> FindBestParams() const {
    float low = row_[0];
    float high = low;
    for (Index i = 0; i < width_; ++i) {
      if (!std::isfinite(row_[i])) return std::nullopt;
      low = std::min(low, row_[i]);
      high = std::max(high, row_[i]);
    }
    const QuantizationParams full_range = MakeParamsForRange(low, high);
    if (!IsValid(full_range)) return std::nullopt;
    FitResult best = EvaluateParams(full_range);
    // With 256 codes, clipping gains little, so kQ8 keeps each element within half a step.
    const float max_allowed_error = kType == DType::kQ8 ? best.max_error : INFINITY;
    for (const auto& [low_steps, high_steps] : kClipSteps) {
      QuantizationParams params = MakeParamsForRange(low + low_steps * full_range.scale,
                                                     high - high_steps * full_range.scale);
      for (int i = 0; i < kRefitCount && IsValid(params); ++i) {
        const FitResult fit = EvaluateParams(params);
        if (fit.squared_error < best.squared_error && fit.max_error <= max_allowed_error) {
          best = fit;
        }
        params = fit.refitted_params;
      }
      if (kType == DType::kQ8) break;
    }
    return best.params;
  }

  const float* row_;
  Index width_;
};

}  // namespace

bool QuantizeRow(const float* row, Index width, float* scratch, MutableMatrixView output) {
  uint8_t* const bytes = output.data_as<uint8_t>();
  return output.type == DType::kQ8 ? RowQuantizer<DType::kQ8>(row, width).WriteRow(scratch, bytes)
                                   : RowQuantizer<DType::kQ4>(row, width).WriteRow(scratch, bytes);
}

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tso {

HWY_EXPORT(QuantizeRow);

std::optional<Index> QuantizeRows(ParallelExecutor& executor, MatrixView input, Index row_count,
                                  Index width, MutableMatrixView output) {
  const Index rows_per_task = GetRowsPerTask(8 * width);
  std::vector<Index> first_invalid_rows(CeilDiv(row_count, rows_per_task), row_count);
  executor.ParallelFor(row_count, rows_per_task, [&](Index begin_row, Index end_row) {
    const Buffer<float> row(width);
    const Buffer<float> scratch(width);
    for (Index row_index = begin_row; row_index < end_row; ++row_index) {
      if (input.type == DType::kF64) {
        std::copy_n(input.Slice(row_index).data_as<double>(), width, row.data());
      } else {
        ConvertRows(input.Slice(row_index), {DType::kF32, row.data(), width}, 1, width);
      }
      if (!HWY_DYNAMIC_DISPATCH(QuantizeRow)(row.data(), width, scratch.data(),
                                             output.Slice(row_index))) {
        first_invalid_rows[begin_row / rows_per_task] = row_index;
        return;
      }
    }
  });
  for (const Index row : first_invalid_rows) {
    if (row < row_count) return row;
  }
  return std::nullopt;
}

}  // namespace tso
#endif  // HWY_ONCE
