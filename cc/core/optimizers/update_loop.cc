#include "cc/core/optimizers/update_loop.h"

#include "cc/core/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/core/optimizers/update_loop.cc"
#include "hwy/foreach_target.h"
// Per-target headers come after foreach_target.h.
#include "cc/core/optimizers/penalty-inl.h"
#include "cc/core/optimizers/update_rules-inl.h"
#include "cc/core/simd/stochastic_rounding-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {
namespace {

constexpr Index kPrefetchElements = 512;    // Per array, over all rows that are being prefetched.
constexpr Index kMaxPrefetchDistance = 32;  // In rows.
constexpr Index kMinTwoStreamWidth = Index{1} << 14;

// RowUpdater::RoundAndWrite as a function that all rules share.
template <class P, class Extent>
HWY_NOINLINE void RoundAndWriteOutOfLine(typename P::Vector value, DType type, void* data,
                                         Index offset, Extent extent, bool is_stochastic,
                                         uint32_t seed) {
  if (IsHalfPrecision(type) && is_stochastic)
    value = RoundStochastically(value, type, seed, offset);
  P::Write(value, {type, data}, offset, extent);
}

// The steps of ApplyRule. `kInOrder` is set for UpdateRowsInOrder, which has no gradient scaling,
// clipping, weight decay or stochastic rounding. A Precision P with one lane requires a width of 1.
//
// The rule and the penalty are held by reference: a member that is indexed at run time, such as
// Adam's cache, would keep the compiler from holding the other members in registers.
template <class P, class Rule, class Penalty, bool kInOrder>
class RowUpdater {
  using T = typename P::Scalar;
  using V = typename P::Vector;
  using D = typename P::Tag;
  static constexpr int kSlotCount = Rule::kSpec.slot_count;
  static constexpr Index kLanes = hn::MaxLanes(D());
  static constexpr bool kHasPenalty = Penalty::kIsActive;
  static constexpr bool kHasRowState = Rule::kSpec.row_state != RowState::kNone;
  static constexpr bool kShrinksPerRow = kHasPenalty && Rule::kSpec.has_row_step_size;
  static constexpr bool kHasFastPath =
      std::is_same_v<P, Precision<float, false>> && !kIsFallbackTarget;

 public:
  HWY_INLINE RowUpdater(const Update& update, const SliceRange& slices, Rule& rule,
                        Penalty& penalty)
      : update_(update),
        slices_(slices),
        rule_(rule),
        penalty_(penalty),
        scales_or_clips_(!kInOrder &&
                         (update.gradient_scale != 1 || std::isfinite(update.clip_value))),
        has_decay_(!kInOrder && update.decay != 0),
        fast_path_width_(scales_or_clips_ || has_decay_ ? 0 : slices.width),
        rounding_seed_(MakeRoundingSeed(update.step)),
        gradient_scale_(BroadcastScalar<T, V>(update.gradient_scale)),
        clip_value_(BroadcastScalar<T, V>(update.clip_value)),
        decay_(BroadcastScalar<T, V>(update.decay)) {}

  // Prefetches the row state and the first `element_count` elements of each array for a slice.
  TSO_INLINE_FUNCTION void PrefetchRow(Index slice, Index element_count) const {
    const Index row = slices_.ids[slice];
    ForEachCacheLine<T>(element_count, [&](Index column) TSO_INLINE_LAMBDA {
      const Index offset = row * update_.width + column;
      __builtin_prefetch(P::GetAddress(update_.variable, offset));
      if constexpr (kInOrder) {
        __builtin_prefetch(P::GetAddress(slices_.gradient, GetGradientOffset(slice) + column));
      }
      HWY_UNROLL(3)
      for (int slot = 0; slot < kSlotCount; ++slot) {
        __builtin_prefetch(P::GetAddress(update_.slots[slot], offset));
      }
    });
    if constexpr (kHasRowState) {
      using State = hwy::If<Rule::kSpec.row_state == RowState::kSteps, Index, T>;
      __builtin_prefetch(static_cast<const State*>(update_.row_state) + row);
    }
    if constexpr (kHasPenalty) __builtin_prefetch(update_.penalty.last_steps + row);
  }

  // Applies gradient slice `slice` to row `row`.
  TSO_INLINE_FUNCTION void UpdateRow(Index slice, Index row) {
    BeginRow(slice, row);
    if (slices_.width < kLanes) {
      return UpdateVector(0, PartialVector{static_cast<size_t>(slices_.width)});
    }
    // A masked tail would stall on a cache line past the end of the row. The tail is instead a full
    // vector that overlaps the previous one, and is computed before that one is stored.
    const Index tail_column = slices_.width - kLanes;
    const bool has_tail = tail_column % kLanes != 0;
    Values tail;
    tail.fill(hn::Zero(D()));
    if (has_tail) tail = ComputeValues(tail_column, FullVector{});
    Index column = 0;
    if constexpr (kHasFastPath) column = RunFastPath();
    for (; column <= tail_column; column += kLanes) UpdateVector(column, FullVector{});
    if (has_tail) StoreValues(tail, tail_column, FullVector{});
  }

 private:
  using Values = std::array<V, 1 + kSlotCount>;  // The weights, followed by each slot.

  TSO_INLINE_FUNCTION Index GetGradientOffset(Index slice) const {
    const Index gradient_row = kInOrder ? slices_.positions[slice] : slice - slices_.begin;
    return gradient_row * slices_.gradient.stride;
  }

  // Sets the members that describe the current row, and advances the row's state.
  TSO_INLINE_FUNCTION void BeginRow(Index slice, Index row) {
    if constexpr (kHasPenalty) penalty_.BeginRow(row);
    gradient_offset_ = GetGradientOffset(slice);
    row_offset_ = row * update_.width + slices_.first_column;
    if constexpr (kHasRowState) {
      rule_.BeginRow(update_, row, [&]() TSO_INLINE_LAMBDA { return ComputeMeanSquareGradient(); });
    }
    if constexpr (kShrinksPerRow)
      row_shrinkage_ = penalty_.ComputeShrinkage(rule_.GetRowStepSize());
  }

  TSO_INLINE_FUNCTION T ComputeMeanSquareGradient() const {
    const D d;
    V sum = hn::Zero(d);
    ForEachVector(d, slices_.width, [&](Index column, auto extent) TSO_INLINE_LAMBDA {
      const V w =
          kHasPenalty ? P::Read(update_.variable, row_offset_ + column, extent) : hn::Zero(d);
      V g = ReadGradient(column, w, extent);
      if constexpr (std::is_same_v<decltype(extent), PartialVector>) {
        // Lanes beyond the extent are NaN if they were multiplied by infinity.
        g = hn::IfThenElseZero(hn::FirstN(d, extent.lanes), g);
      }
      sum = hn::MulAdd(g, g, sum);
    });
    return hn::ReduceSum(d, sum) / static_cast<T>(slices_.width);
  }

  // Updates the leading columns of a row that needs no scaling, clipping or decay. Returns the
  // number of columns updated.
  TSO_INLINE_FUNCTION Index RunFastPath() {
    Index column = 0;
    // One core gets more memory bandwidth from up to eight sequential streams than from fewer, so
    // the two halves of a long row are interleaved.
    if constexpr (!kHasPenalty && kSlotCount <= 2) {
      if (fast_path_width_ >= kMinTwoStreamWidth) {
        const Index half_width = fast_path_width_ / (2 * kLanes) * kLanes;
        for (Index i = 0; i < half_width; i += kLanes) {
          UpdateVector</*kFastPath=*/true>(i, FullVector{});
          UpdateVector</*kFastPath=*/true>(half_width + i, FullVector{});
        }
        column = 2 * half_width;
      }
    }
    // With fewer instructions per row, the CPU overlaps the cache misses of more rows.
    constexpr Index kUnroll = kLanes <= 4 || kHasPenalty ? 1 : 32 / kLanes;
    for (; column + kUnroll * kLanes <= fast_path_width_; column += kUnroll * kLanes) {
      HWY_UNROLL(4)
      for (Index i = 0; i < kUnroll; ++i) {
        UpdateVector</*kFastPath=*/true>(column + i * kLanes, FullVector{});
      }
    }
    return column;
  }

  template <bool kFastPath = false, class Extent>
  TSO_INLINE_FUNCTION void UpdateVector(Index column, Extent extent) {
    StoreValues(ComputeValues<kFastPath>(column, extent), column, extent);
  }

  // Returns the scaled and clipped gradient plus the gradient of the penalty at `w`.
  template <bool kFastPath = false, class Extent>
  TSO_INLINE_FUNCTION V ReadGradient(Index column, [[maybe_unused]] V w, Extent extent) const {
    V g = P::Read(slices_.gradient, gradient_offset_ + column, extent);
    if (!kFastPath && scales_or_clips_) {
      g = g * gradient_scale_;
      g = hn::IfThenElse(hn::Gt(hn::Abs(g), clip_value_), hn::CopySignToAbs(clip_value_, g), g);
    }
    if constexpr (kHasPenalty) g = penalty_.AddGradient(g, w);
    return g;
  }

  // Returns the updated weights and slots at `column` of the current row, without storing them.
  template <bool kFastPath = false, class Extent>
  TSO_INLINE_FUNCTION Values ComputeValues(Index column, Extent extent) const {
    const Index offset = row_offset_ + column;
    V w = P::Read(update_.variable, offset, extent);
    const V g = ReadGradient<kFastPath>(column, w, extent);
    if (!kFastPath && has_decay_) w = hn::NegMulAdd(w, decay_, w);
    if constexpr (kShrinksPerRow) w = penalty_.ApplyShrinkage(w, row_shrinkage_);
    Values values;
    HWY_UNROLL(3)
    for (int slot = 0; slot < kSlotCount; ++slot) {
      values[1 + slot] = P::Read(update_.slots[slot], offset, extent);
    }
    values[0] = rule_(w, g, values.data() + 1, penalty_);
    return values;
  }

  template <class Extent>
  TSO_INLINE_FUNCTION void StoreValues(const Values& values, Index column, Extent extent) const {
    const Index offset = row_offset_ + column;
    RoundAndWrite(values[0], update_.variable, offset, extent);
    HWY_UNROLL(3)
    for (int slot = 0; slot < kSlotCount; ++slot) {
      RoundAndWrite(values[1 + slot], update_.slots[slot], offset, extent);
    }
  }

  // Whether the conversions of an access are calls. Inlined, they take most of the compile time.
  static constexpr bool kConvertsOutOfLine = P::kIsMixedPrecision && kIsFallbackTarget;

  template <class Extent>
  TSO_INLINE_FUNCTION void RoundAndWrite(V value, const MutableMatrixView& destination,
                                         Index offset, Extent extent) const {
    [[maybe_unused]] const bool is_stochastic =
        P::kIsMixedPrecision && !kInOrder && update_.step >= 0;
    if constexpr (kConvertsOutOfLine) {
      RoundAndWriteOutOfLine<P>(value, destination.type, destination.data, offset, extent,
                                is_stochastic, rounding_seed_);
    } else {
      if constexpr (P::kIsMixedPrecision && !kInOrder) {
        if (IsHalfPrecision(destination.type) && is_stochastic) {
          value = RoundStochastically(value, destination.type, rounding_seed_, offset);
        }
      }
      P::Write(value, destination, offset, extent);
    }
  }

  const Update& update_;
  const SliceRange& slices_;
  Rule& rule_;
  Penalty& penalty_;
  const bool scales_or_clips_;
  const bool has_decay_;
  const Index fast_path_width_;  // 0 if the fast path does not apply.
  const uint32_t rounding_seed_;
  V gradient_scale_, clip_value_, decay_;

  // The current row. Offsets are in elements.
  Index gradient_offset_ = 0;
  Index row_offset_ = 0;
  typename RowPenalty<T>::Shrinkage row_shrinkage_;  // Set only if kShrinksPerRow.
};

// Applies Rule to each slice of `shared_slices`.
template <class P, class Rule, class Penalty = NoPenalty, bool kInOrder = false>
HWY_NOINLINE void ApplyRule(const Update& shared_update, const SliceRange& shared_slices) {
  const typename P::Tag d;
  constexpr Index kLanes = hn::MaxLanes(d);
  // Local copies cannot alias the arrays, so their fields stay in registers.
  const Update update = shared_update;
  SliceRange slices = shared_slices;
  if (kInOrder && kLanes == 1) slices.width = 1;  // Makes the width a compile-time constant.
  Rule rule(update);
  Penalty penalty(update);
  RowUpdater<P, Rule, Penalty, kInOrder> updater(update, slices, rule, penalty);

  const Index prefetch_width = slices.width < kLanes ? GetLoadedElementCount(d, slices.width)
                                                     : std::min(slices.width, kPrefetchElements);
  const Index prefetch_distance =
      std::min(kPrefetchElements / prefetch_width, kMaxPrefetchDistance);
  for (Index slice = slices.begin; slice < slices.end; ++slice) {
    Index row = slice;
    if (slices.ids != nullptr) {
      row = slices.ids[slice];
      updater.PrefetchRow(std::min(slice + prefetch_distance, slices.id_count - 1), prefetch_width);
    }
    updater.UpdateRow(slice, row);
  }
}

// Applies Rule and returns true if it is the rule that `update` selects.
template <class P, class Rule>
bool ApplyRuleIfSelected(const Update& update, const SliceRange& slices) {
  if (update.rule->loop_name != Rule::kSpec.name) return false;
  if (update.penalty.last_steps != nullptr) {
    ApplyRule<P, Rule, RowPenalty<typename P::Scalar>>(update, slices);
  } else {
    ApplyRule<P, Rule>(update, slices);
  }
  return true;
}

template <class P, class... Rule>
void DispatchRule(const Update& update, const SliceRange& slices, std::tuple<Rule...>*) {
  (ApplyRuleIfSelected<P, Rule>(update, slices) || ...);
}

template <class P, class Rule>
void ApplyRuleInOrder(const Update& update, const SliceRange& slices) {
  ApplyRule<P, Rule, NoPenalty, /*kInOrder=*/true>(update, slices);
}

template <class P>
void DispatchTensorFlowRule(TensorFlowRule rule, const Update& update, const SliceRange& slices) {
  using T = typename P::Scalar;
  using V = typename P::Vector;
  switch (rule) {
    case TensorFlowRule::kSgd:
      return ApplyRuleInOrder<P, Sgd<T, V>>(update, slices);
    case TensorFlowRule::kAdagrad:
      return ApplyRuleInOrder<P, TensorFlowAdagrad<T, V>>(update, slices);
    case TensorFlowRule::kProximalAdagrad:
      return ApplyRuleInOrder<P, ProximalAdagrad<T, V, /*kMatchesTensorFlow=*/true>>(update,
                                                                                     slices);
    case TensorFlowRule::kFtrl:
      return ApplyRuleInOrder<P, TensorFlowFtrl<T, V>>(update, slices);
  }
}

template <class... Rule>
const RuleSpec* FindSpecByName(std::string_view name, std::tuple<Rule...>*) {
  for (const RuleSpec* spec : {&Rule::kSpec...}) {
    if (spec->name == name) return spec;
  }
  return nullptr;
}

}  // namespace

void UpdateSlices(const Update& update, const SliceRange& slices) {
  DispatchPrecision(update.variable.type, [&](auto precision) HWY_ATTR {
    using P = decltype(precision);
    DispatchRule<P>(update, slices, static_cast<Rules<typename P::Scalar>*>(nullptr));
  });
}

void UpdateSlicesInOrder(TensorFlowRule rule, const Update& update, const SliceRange& slices) {
  DispatchPrecision(update.variable.type, [&](auto precision) HWY_ATTR {
    using P = decltype(precision);
    using OneLane = Precision<typename P::Scalar, P::kIsMixedPrecision, 1>;
    if (slices.width == 1) return DispatchTensorFlowRule<OneLane>(rule, update, slices);
    DispatchTensorFlowRule<P>(rule, update, slices);
  });
}

const RuleSpec* FindRuleSpec(std::string_view name) {
  return FindSpecByName(name, static_cast<Rules<float>*>(nullptr));
}

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tso {

HWY_EXPORT(UpdateSlices);
HWY_EXPORT(UpdateSlicesInOrder);
HWY_EXPORT(FindRuleSpec);

void RunUpdateLoop(const Update& update, const SliceRange& slices) {
  HWY_DYNAMIC_DISPATCH(UpdateSlices)(update, slices);
}

void RunUpdateLoopInOrder(TensorFlowRule rule, const Update& update, const SliceRange& slices) {
  HWY_DYNAMIC_DISPATCH(UpdateSlicesInOrder)(rule, update, slices);
}

const RuleSpec* FindLoopRule(std::string_view name) {
  return HWY_DYNAMIC_DISPATCH(FindRuleSpec)(name);
}

}  // namespace tso
#endif  // HWY_ONCE
