#include "cc/core/base/id_summary.h"

#include <mutex>

#include "cc/core/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/core/base/id_summary.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "cc/core/simd/vector_ops-inl.h"

#ifndef TSO_CORE_BASE_ID_SUMMARY_CC_
#define TSO_CORE_BASE_ID_SUMMARY_CC_
namespace tso {

// Bitwise ORs over a column. A field is negative if its expression is negative for any id.
struct SignBits {
  Index ids = 0;
  Index margins = 0;  // limit - 1 - id
  Index deltas = 0;   // id - previous
  Index gaps = 0;     // id - previous - 1
};

}  // namespace tso
#endif

HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {

// Reduces even lanes into result[0] and odd lanes into result[1]. One row of `column_count` ids
// must be readable before `ids`.
std::array<SignBits, 2> ComputeSignBits(const Index* ids, Index size, Index column_count,
                                        std::array<Index, 2> limits) {
  const hn::ScalableTag<Index> d;
  const auto one = hn::Set(d, 1);
  const auto max_id = hn::OddEven(hn::Set(d, limits[1]), hn::Set(d, limits[0])) - one;
  auto id_bits = hn::Zero(d);
  auto margins = hn::Zero(d);
  auto deltas = hn::Zero(d);
  auto gaps = hn::Zero(d);
  ForEachVector(d, size, [&](Index i, auto extent) TSO_INLINE_LAMBDA {
    const auto id = Load(d, ids + i, extent);
    const auto delta = id - Load(d, ids + i - column_count, extent);
    auto gap = delta - one;
    if constexpr (std::is_same_v<decltype(extent), PartialVector>) {
      gap = hn::IfThenElseZero(hn::FirstN(d, extent.lanes), gap);
    }
    id_bits = id_bits | id;
    margins = margins | (max_id - id);
    deltas = deltas | delta;
    gaps = gaps | gap;
  });
  std::array<SignBits, 2> result;
  const auto reduce_lanes = [&](auto vector, Index SignBits::* field) TSO_INLINE_LAMBDA {
    Index lanes[hn::MaxLanes(d)];
    hn::StoreU(vector, d, lanes);
    for (size_t i = 0; i < hn::Lanes(d); ++i) result[i % 2].*field |= lanes[i];
  };
  reduce_lanes(id_bits, &SignBits::ids);
  reduce_lanes(margins, &SignBits::margins);
  reduce_lanes(deltas, &SignBits::deltas);
  reduce_lanes(gaps, &SignBits::gaps);
  return result;
}

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tso {

HWY_EXPORT(ComputeSignBits);

namespace {

std::array<IdSummary, 2> SummarizeColumns(ParallelExecutor& executor, const Index* ids, Index size,
                                          Index column_count, std::array<Index, 2> limits) {
  std::array<SignBits, 2> signs;
  if (size > 0) {
    for (Index column = 0; column < column_count; ++column) {
      signs[column] = {ids[column], ids[column] < limits[column] ? 0 : -1};
    }
    std::mutex mutex;
    executor.ParallelFor((size - 1) * column_count, kMinElementsPerTask,
                         [&](Index begin, Index end) {
                           const auto partial = HWY_DYNAMIC_DISPATCH(ComputeSignBits)(
                               ids + column_count + begin, end - begin, column_count, limits);
                           const std::lock_guard lock(mutex);
                           for (Index parity = 0; parity < 2; ++parity) {
                             SignBits& total = signs[parity % column_count];
                             total.ids |= partial[parity].ids;
                             total.margins |= partial[parity].margins;
                             total.deltas |= partial[parity].deltas;
                             total.gaps |= partial[parity].gaps;
                           }
                         });
  }
  const auto make_summary = [](const SignBits& bits) {
    return IdSummary{(bits.ids | bits.margins) >= 0, bits.deltas >= 0, bits.gaps >= 0,
                     BitWidth(bits.ids)};
  };
  return {make_summary(signs[0]), make_summary(signs[1])};
}

}  // namespace

Int64Ids::Int64Ids(ParallelExecutor& executor, MatrixView ids, Index size)
    : data_(ids.data_as<Index>()) {
  if (ids.type == DType::kI64) return;
  copy_ = Buffer<Index>(size);
  data_ = copy_.data();
  executor.ParallelFor(size, kMinElementsPerTask, [&](Index begin, Index end) {
    std::copy(ids.data_as<int32_t>() + begin, ids.data_as<int32_t>() + end, copy_.data() + begin);
  });
}

IdSummary SummarizeIds(ParallelExecutor& executor, const Index* ids, Index size, Index limit) {
  return SummarizeColumns(executor, ids, size, 1, {limit, limit})[0];
}

std::array<IdSummary, 2> SummarizeCoordinates(ParallelExecutor& executor, const Index* coordinates,
                                              Index size, std::array<Index, 2> limits) {
  return SummarizeColumns(executor, coordinates, size, 2, limits);
}

}  // namespace tso
#endif  // HWY_ONCE
