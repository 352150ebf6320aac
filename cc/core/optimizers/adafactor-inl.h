// Adafactor's two passes over a factored parameter.
//
// The unclipped update is U = g * a_i * b_j, where a_i = sqrt(mean R / R_i) and b_j = 1 /
// sqrt(C_j). The sum of U^2 is therefore mean R * sum_j Q_j / C_j with Q_j = sum_i g_ij^2 / R_i,
// and Q can be accumulated in the pass that updates R and C. Rows whose R is too close to zero to
// divide by are excluded from Q and summed separately.
#if defined(TSO_CORE_OPTIMIZERS_ADAFACTOR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TSO_CORE_OPTIMIZERS_ADAFACTOR_INL_H_
#undef TSO_CORE_OPTIMIZERS_ADAFACTOR_INL_H_
#else
#define TSO_CORE_OPTIMIZERS_ADAFACTOR_INL_H_
#endif

#include <cmath>
#include <numeric>

#include "cc/core/base/aligned_buffer.h"
#include "cc/core/optimizers/adafactor.h"
#include "cc/core/simd/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {

// The final stage of a step, for factored and unfactored parameters: updates the first moment, adds
// the weight decay and subtracts the result from the parameter.
template <class P>
struct ParameterUpdater {
  using T = typename P::Scalar;
  MutableMatrixView parameter, momentum;
  T beta_1, one_minus_beta_1, decay;

  ParameterUpdater(const AdafactorStep& step, double alpha)
      : parameter(step.parameter),
        momentum(step.momentum),
        beta_1(step.beta_1),
        one_minus_beta_1(1 - step.beta_1),
        decay(step.weight_decay * alpha) {}

  bool updates_every_row() const { return momentum.data != nullptr || decay != 0; }

  template <class Extent>
  HWY_INLINE void ApplyDelta(typename P::Vector delta, Index offset, Extent extent) const {
    const typename P::Tag d;
    const auto weights = P::Read(parameter, offset, extent);
    if (momentum.data != nullptr) {
      delta = hn::MulAdd(hn::Set(d, beta_1), P::Read(momentum, offset, extent),
                         hn::Set(d, one_minus_beta_1) * delta);
      P::Write(delta, momentum, offset, extent);
    }
    if (decay != 0) delta = hn::MulAdd(hn::Set(d, decay), weights, delta);
    P::Write(weights - delta, parameter, offset, extent);
  }
};

// Maps rows of the parameter to rows of the gradient. Rows must be queried in ascending order.
class GradientCursor {
 public:
  GradientCursor(const AdafactorGradient& gradient, Index first_row) : gradient_(gradient) {
    if (!gradient_.sparse) return;
    const Index first_id = first_row / gradient_.rows_per_slice;
    slice_ = std::lower_bound(gradient_.ids, gradient_.ids + gradient_.slice_count, first_id) -
             gradient_.ids;
  }

  // Returns the index of `row` in the gradient, or -1 if the row has no gradient.
  HWY_INLINE Index FindRow(Index row) {
    if (!gradient_.sparse) return row;
    while (slice_ < gradient_.slice_count &&
           (gradient_.ids[slice_] + 1) * gradient_.rows_per_slice <= row) {
      ++slice_;
    }
    if (slice_ == gradient_.slice_count || gradient_.ids[slice_] * gradient_.rows_per_slice > row) {
      return -1;
    }
    return row + (slice_ - gradient_.ids[slice_]) * gradient_.rows_per_slice;
  }

 private:
  const AdafactorGradient& gradient_;
  Index slice_ = 0;
};

template <class P>
class FactoredPasses {
  using T = typename P::Scalar;
  using V = typename P::Vector;
  using D = typename P::Tag;

 public:
  FactoredPasses(ParallelExecutor& executor, const AdafactorStep& step)
      : executor_(executor),
        step_(step),
        row_moments_(static_cast<T*>(step.row_squares)),
        column_moments_(static_cast<T*>(step.column_squares)),
        band_count_(CeilDiv(step.row_count, kPanelRows)),
        strip_count_(CeilDiv(step.width, kPanelColumns)),
        strip_width_(std::min(step.width, kPanelColumns)),
        padded_strip_width_(hwy::RoundUpTo(strip_width_, hn::Lanes(D()))),
        panel_count_(step.matrix_count * band_count_ * strip_count_),
        panels_per_task_(CeilDiv(2 * kMinElementsPerTask,
                                 std::min(step.row_count, kPanelRows) * (strip_width_ + 16))) {}

  // Updates R and C, and returns the sum of U^2.
  double UpdateSecondMoments() {
    if (strip_count_ > 1) UpdateWideRowMoments();
    if (band_count_ > 1) return UpdateMultiBandMoments();
    return SumOverPanels([&](const Panel& panel, T* scratch) TSO_INLINE_LAMBDA {
      T* const squares = scratch;
      T* const ratios = scratch + padded_strip_width_;
      const PanelSummary summary = AccumulatePanel(panel, squares, ratios);
      const double mean = std::max(summary.row_moment_sum / step_.row_count, kAdafactorMinValue);
      double sum = 0;
      for (Index j = 0; j < panel.width; ++j) {
        sum += UpdateColumnMoment(panel.matrix, panel.first_column + j, squares[j], ratios[j]);
      }
      return mean * sum + (summary.has_near_zero_rows ? SumNearZeroRows(panel, mean, scratch) : 0);
    });
  }

  // Applies `step_size` * U to the parameter.
  void UpdateParameter(const ParameterUpdater<P>& shared_updater, double step_size) {
    SumOverPanels([&](const Panel& panel, T* factors) TSO_INLINE_LAMBDA {
      const ParameterUpdater<P> updater = shared_updater;
      const V step_sizes = hn::Set(D(), step_size);
      const double mean =
          band_count_ > 1 ? row_moment_means_[panel.matrix] : ComputeBandMean(panel);
      const T root_mean = std::sqrt(T(mean));
      ComputeColumnFactors(panel, factors);
      GradientCursor cursor(step_.gradient, panel.begin_row);
      for (Index row = panel.begin_row; row < panel.end_row; ++row) {
        const Index gradient_row = cursor.FindRow(row);
        const Index offset = row * step_.width + panel.first_column;
        if (gradient_row >= 0) {
          ForEachUpdateVector(
              panel, gradient_row, root_mean / std::sqrt(row_moments_[row]), factors, step_sizes,
              [&](V delta, Index j, auto extent)
                  TSO_INLINE_LAMBDA { updater.ApplyDelta(delta, offset + j, extent); });
        } else if (updater.updates_every_row()) {
          ForEachRowVector(panel.width, [&](Index j, auto extent) TSO_INLINE_LAMBDA {
            updater.ApplyDelta(hn::Zero(D()), offset + j, extent);
          });
        }
      }
      return 0.0;
    });
  }

 private:
  // A sum in T covers at most kPanelRows rows, or kRowChunkSize elements of one row. Longer sums
  // are in double.
  static constexpr Index kPanelRows = 256;
  static constexpr Index kPanelColumns = 16384;
  static constexpr Index kRowChunkSize = 1024;
  static constexpr T kNearZero = 1e-20;
  static constexpr bool kRowFitsOneVector =
      std::is_same_v<P, typename P::With128BitVectors> && HWY_MAX_BYTES > 16;

  // ForEachVector, without the loop if a row is known to fit in one vector.
  template <class Body>
  HWY_INLINE static void ForEachRowVector(Index width, const Body& body) {
    if constexpr (!kRowFitsOneVector) return ForEachVector(D(), width, body);
    if (width == static_cast<Index>(hn::Lanes(D()))) return body(0, FullVector{});
    body(0, PartialVector{static_cast<size_t>(width)});
  }

  // The intersection of a band (up to kPanelRows rows) and a strip (up to kPanelColumns columns) of
  // one matrix. Row indices run across all matrices.
  struct Panel {
    Index index, matrix, band;
    Index begin_row, end_row;
    Index first_column, width;
  };

  struct PanelSummary {
    double row_moment_sum = 0;        // The sum of R.
    bool has_near_zero_rows = false;  // Whether a row with a gradient has R < kNearZero.
  };

  // Returns the sum of `visit(panel, scratch)` over all panels, computed in parallel. `scratch`
  // holds 2 * padded_strip_width_ elements.
  template <class Visit>
  double SumOverPanels(const Visit& visit) {
    return executor_.ParallelSum(
        panel_count_, panels_per_task_, [&](Index begin, Index end) HWY_ATTR {
          const Buffer<T> scratch(2 * padded_strip_width_);
          Index strip = begin % strip_count_;
          Index band = begin / strip_count_ % band_count_;
          Index matrix = begin / strip_count_ / band_count_;
          double sum = 0;
          for (Index index = begin; index < end; ++index) {
            const Index matrix_begin_row = matrix * step_.row_count;
            const Index begin_row = matrix_begin_row + band * kPanelRows;
            const Index end_row =
                std::min(begin_row + kPanelRows, matrix_begin_row + step_.row_count);
            const Index column = strip * strip_width_;
            const Index width = std::min(strip_width_, step_.width - column);
            sum += visit(Panel{index, matrix, band, begin_row, end_row, column, width},
                         scratch.data());
            if (++strip == strip_count_) {
              strip = 0;
              ++band;
            }
            if (band == band_count_) {
              band = 0;
              ++matrix;
            }
          }
          return sum;
        });
  }

  template <class Extent>
  HWY_INLINE static V ReadSquare(const MatrixView& gradient, Index offset, V scale, Extent extent) {
    const V g = P::Read(gradient, offset, extent) * scale;
    return g * g;
  }

  HWY_INLINE double SumRowSquares(Index offset, Index size) const {
    const D d;
    const MatrixView gradient = step_.gradient.rows;
    const V scale = hn::Set(d, scale_);
    double total = 0;
    for (Index chunk_begin = 0; chunk_begin < (kRowFitsOneVector ? 1 : size);
         chunk_begin += kRowChunkSize) {
      V sum = hn::Zero(d), other_sum = sum;
      ForEachRowVector(
          std::min(kRowChunkSize, size - chunk_begin), [&](Index j, auto extent) TSO_INLINE_LAMBDA {
            const V next_sum =
                other_sum + ReadSquare(gradient, offset + chunk_begin + j, scale, extent);
            other_sum = sum;
            sum = next_sum;
          });
      total += hn::ReduceSum(d, sum + other_sum);
    }
    return total;
  }

  HWY_INLINE T ComputeMovingAverage(T previous, double sum, double inverse_count) const {
    return beta_2_ * previous + one_minus_beta_2_ * (T(sum * inverse_count) + epsilon_1_);
  }

  // Updates R in a separate pass, which rows that span several strips require.
  void UpdateWideRowMoments() {
    const Index total_rows = step_.matrix_count * step_.row_count;
    std::vector<double> sums(total_rows * strip_count_);
    executor_.ParallelFor(sums.size(), 4, [&](Index begin, Index end) HWY_ATTR {
      GradientCursor cursor(step_.gradient, begin / strip_count_);
      for (Index i = begin; i < end; ++i) {
        const Index gradient_row = cursor.FindRow(i / strip_count_);
        const Index column = i % strip_count_ * strip_width_;
        if (gradient_row < 0) continue;
        sums[i] = SumRowSquares(gradient_row * step_.width + column,
                                std::min(strip_width_, step_.width - column));
      }
    });
    for (Index row = 0; row < total_rows; ++row) {
      const double* row_sums = &sums[row * strip_count_];
      row_moments_[row] = ComputeMovingAverage(
          row_moments_[row], std::accumulate(row_sums, row_sums + strip_count_, 0.0),
          inverse_width_);
    }
  }

  // Sums g^2 into `squares` and g^2 / R into `ratios` for each column of `panel`. Updates R first,
  // unless UpdateWideRowMoments has done so.
  HWY_INLINE PanelSummary AccumulatePanel(const Panel& panel, T* __restrict squares,
                                          T* __restrict ratios) const {
    const D d;
    const MatrixView gradient = step_.gradient.rows;
    const V scale = hn::Set(d, scale_);
    const Index prefetch_distance = std::max<Index>(step_.width, 256);
    for (Index j = 0; j < (kRowFitsOneVector ? 1 : padded_strip_width_); j += hn::Lanes(d)) {
      hn::StoreU(hn::Zero(d), d, squares + j);
      hn::StoreU(hn::Zero(d), d, ratios + j);
    }
    PanelSummary summary;
    GradientCursor cursor(step_.gradient, panel.begin_row);
    for (Index row = panel.begin_row; row < panel.end_row; ++row) {
      const Index gradient_row = cursor.FindRow(row);
      const Index offset = gradient_row * step_.width + panel.first_column;
      T row_moment = row_moments_[row];
      if (strip_count_ == 1) {
        const double square_sum = gradient_row < 0 ? 0 : SumRowSquares(offset, panel.width);
        row_moment = ComputeMovingAverage(row_moment, square_sum, inverse_width_);
        row_moments_[row] = row_moment;
      }
      summary.row_moment_sum += row_moment;
      if (gradient_row < 0) continue;
      summary.has_near_zero_rows |= row_moment < kNearZero;
      const V weight = hn::Set(d, row_moment < kNearZero ? 0 : 1 / row_moment);
      ForEachRowVector(panel.width, [&](Index j, auto extent) TSO_INLINE_LAMBDA {
        __builtin_prefetch(P::GetAddress(gradient, offset + j + prefetch_distance));
        const V square = ReadSquare(gradient, offset + j, scale, extent);
        hn::StoreU(hn::LoadU(d, squares + j) + square, d, squares + j);
        hn::StoreU(hn::MulAdd(square, weight, hn::LoadU(d, ratios + j)), d, ratios + j);
      });
    }
    return summary;
  }

  // Updates C for one column, and returns Q / C.
  HWY_INLINE double UpdateColumnMoment(Index matrix, Index column, double squares,
                                       double ratios) const {
    T& column_moment = column_moments_[matrix * step_.width + column];
    column_moment = std::max<T>(ComputeMovingAverage(column_moment, squares, inverse_row_count_),
                                kAdafactorMinValue);
    return ratios / column_moment;
  }

  // UpdateSecondMoments for several bands. The column sums of all panels are buffered, which takes
  // 1/128 of the parameter's size.
  double UpdateMultiBandMoments() {
    const Buffer<T> partial_sums(panel_count_ * 2 * padded_strip_width_);
    std::vector<PanelSummary> summaries(panel_count_);
    SumOverPanels([&](const Panel& panel, T*) TSO_INLINE_LAMBDA {
      T* const squares = &partial_sums[panel.index * 2 * padded_strip_width_];
      summaries[panel.index] = AccumulatePanel(panel, squares, squares + padded_strip_width_);
      return 0.0;
    });
    row_moment_means_.assign(step_.matrix_count, 0);
    for (Index i = 0; i < panel_count_; i += strip_count_) {
      row_moment_means_[i / strip_count_ / band_count_] += summaries[i].row_moment_sum;
    }
    for (double& mean : row_moment_means_)
      mean = std::max(mean * inverse_row_count_, kAdafactorMinValue);

    constexpr Index kColumnsPerChunk = 256;
    static_assert(kPanelColumns % kColumnsPerChunk == 0);
    const Index chunk_count = CeilDiv(step_.width, kColumnsPerChunk);
    const auto update_column_chunks = [&](Index begin, Index end) HWY_ATTR {
      double sum = 0;
      for (Index i = begin; i < end; ++i) {
        const Index matrix = i / chunk_count;
        const Index column = i % chunk_count * kColumnsPerChunk;
        const Index column_count = std::min(kColumnsPerChunk, step_.width - column);
        double squares[kColumnsPerChunk] = {}, ratios[kColumnsPerChunk] = {};
        for (Index band = 0; band < band_count_; ++band) {
          const Index panel = (matrix * band_count_ + band) * strip_count_ + column / strip_width_;
          const T* panel_sums =
              &partial_sums[panel * 2 * padded_strip_width_ + column % strip_width_];
          for (Index j = 0; j < column_count; ++j) {
            squares[j] += panel_sums[j];
            ratios[j] += panel_sums[padded_strip_width_ + j];
          }
        }
        for (Index j = 0; j < column_count; ++j) {
          sum += row_moment_means_[matrix] *
                 UpdateColumnMoment(matrix, column + j, squares[j], ratios[j]);
        }
      }
      return sum;
    };
    const double sum =
        executor_.ParallelSum(step_.matrix_count * chunk_count,
                              GetRowsPerTask(band_count_ * kColumnsPerChunk), update_column_chunks);
    const double near_zero_sum =
        SumOverPanels([&](const Panel& panel, T* scratch) TSO_INLINE_LAMBDA {
          if (!summaries[panel.index].has_near_zero_rows) return 0.0;
          return SumNearZeroRows(panel, row_moment_means_[panel.matrix], scratch);
        });
    return sum + near_zero_sum;
  }

  HWY_INLINE double ComputeBandMean(const Panel& panel) const {
    return std::max(
        std::accumulate(row_moments_ + panel.begin_row, row_moments_ + panel.end_row, 0.0) *
            inverse_row_count_,
        kAdafactorMinValue);
  }

  HWY_INLINE void ComputeColumnFactors(const Panel& panel, T* factors) const {
    const T* column_moments = column_moments_ + panel.matrix * step_.width + panel.first_column;
    ForEachRowVector(panel.width, [&](Index j, auto extent) TSO_INLINE_LAMBDA {
      hn::StoreU(hn::Set(D(), 1) / hn::Sqrt(Load(D(), column_moments + j, extent)), D(),
                 factors + j);
    });
  }

  // Calls `visit(step_size * U, j, extent)` for each vector of one row of `panel`.
  template <class Visit>
  HWY_INLINE void ForEachUpdateVector(const Panel& panel, Index gradient_row, T row_factor,
                                      const T* factors, V step_size, const Visit& visit) const {
    const D d;
    const MatrixView gradient = step_.gradient.rows;
    const Index offset = gradient_row * step_.width + panel.first_column;
    const V scale = hn::Set(d, scale_);
    const V max_factor = hn::Set(d, 1 / kAdafactorMinValue);
    ForEachRowVector(panel.width, [&](Index j, auto extent) TSO_INLINE_LAMBDA {
      V factor = hn::Set(d, row_factor) * hn::LoadU(d, factors + j);
      factor = hn::IfThenElse(hn::Gt(factor, max_factor), max_factor, factor);
      visit(P::Read(gradient, offset + j, extent) * scale * (factor * step_size), j, extent);
    });
  }

  // Returns the sum of U^2 over the rows of `panel` with R < kNearZero. `factors` is scratch space.
  HWY_NOINLINE double SumNearZeroRows(const Panel& panel, double mean, T* factors) const {
    ComputeColumnFactors(panel, factors);
    SquareAccumulator sum;
    GradientCursor cursor(step_.gradient, panel.begin_row);
    for (Index row = panel.begin_row; row < panel.end_row; ++row) {
      const Index gradient_row = cursor.FindRow(row);
      if (gradient_row < 0 || !(row_moments_[row] < kNearZero)) continue;
      ForEachUpdateVector(panel, gradient_row, T(std::sqrt(mean)) / std::sqrt(row_moments_[row]),
                          factors, hn::Set(D(), 1),
                          [&](V u, Index, auto) TSO_INLINE_LAMBDA { sum.Add(u); });
    }
    return sum.GetTotal();
  }

  ParallelExecutor& executor_;
  const AdafactorStep step_;
  T *const row_moments_, *const column_moments_;  // R and C.
  const Index band_count_, strip_count_;          // Per matrix.
  const Index strip_width_;
  const Index padded_strip_width_;  // Rounded up to whole vectors.
  const Index panel_count_, panels_per_task_;
  const double inverse_row_count_ = 1.0 / step_.row_count, inverse_width_ = 1.0 / step_.width;
  const T scale_ = step_.gradient.scale, epsilon_1_ = step_.epsilon_1;
  const T beta_2_ = step_.beta_2, one_minus_beta_2_ = 1 - step_.beta_2;
  std::vector<double> row_moment_means_;  // Per matrix. Empty unless band_count_ > 1.
};

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // TSO_CORE_OPTIMIZERS_ADAFACTOR_INL_H_
