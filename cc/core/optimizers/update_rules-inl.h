// The element-wise rules. docs/optimizers.md has their equations.
//
// A rule is constructed from the Update once per task. Its operator() takes one vector each of the
// weights `w`, the gradient `g` and every slot, updates the slots, and returns the new weights.
// Before its step it calls `penalty` to shrink the weights, passing its step size per unit of
// gradient. If that step size is constant within a row, the rule defines GetRowStepSize instead. A
// rule with row state also defines BeginRow. Its Hyperparameter enum gives the indices into
// Update::hyperparameters. To add a rule, list it in Rules below.
#if defined(TSO_CORE_OPTIMIZERS_UPDATE_RULES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TSO_CORE_OPTIMIZERS_UPDATE_RULES_INL_H_
#undef TSO_CORE_OPTIMIZERS_UPDATE_RULES_INL_H_
#else
#define TSO_CORE_OPTIMIZERS_UPDATE_RULES_INL_H_
#endif

#include <cmath>
#include <tuple>

#include "cc/core/optimizers/penalty-inl.h"
#include "cc/core/optimizers/update.h"

HWY_BEFORE_NAMESPACE();
namespace tso::HWY_NAMESPACE {

template <class T>
using Vector = hn::Vec<hn::ScalableTag<T>>;

template <class T, class V = Vector<T>>
HWY_INLINE V BroadcastScalar(double value) {
  return hn::Set(hn::DFromV<V>(), static_cast<T>(value));
}

// The identity: only the weight decay that precedes every rule has an effect.
template <class T, class V = Vector<T>>
struct Decay {
  static constexpr RuleSpec kSpec{"decay", 0, 0, RowState::kNone};

  explicit Decay(const Update&) {}
  template <class Penalty>
  HWY_INLINE V operator()(V w, V, V*, const Penalty&) const {
    return w;
  }
};

// Sums gradients. A zero sum is stored as -0, so that +0 marks rows that received no gradient.
template <class T, class V = Vector<T>>
struct Accumulate {
  static constexpr RuleSpec kSpec{"accumulate", 0, 0, RowState::kNone};

  explicit Accumulate(const Update&) {}
  template <class Penalty>
  HWY_INLINE V operator()(V w, V g, V*, const Penalty&) const {
    return hn::IfThenElse(IsZero(w + g), BroadcastScalar<T>(-0.0), w + g);
  }
};

// Resets the sums of Accumulate to +0.
template <class T, class V = Vector<T>>
struct Clear {
  static constexpr RuleSpec kSpec{"clear", 0, 0, RowState::kNone};

  explicit Clear(const Update&) {}
  template <class Penalty>
  HWY_INLINE V operator()(V, V, V*, const Penalty&) const {
    return BroadcastScalar<T>(0);
  }
};

template <class T, class V = Vector<T>>
struct Sgd {
  static constexpr RuleSpec kSpec{"sgd", 0, 0, RowState::kNone, true};
  V learning_rate;

  explicit Sgd(const Update& update) : learning_rate(BroadcastScalar<T, V>(update.learning_rate)) {}
  HWY_INLINE V GetRowStepSize() const { return learning_rate; }
  template <class Penalty>
  HWY_INLINE V operator()(V w, V g, V*, const Penalty&) const {
    return hn::NegMulAdd(learning_rate, g, w);
  }
};

template <class T, class V = Vector<T>>
struct Momentum {
  enum Hyperparameter { kMomentum, kNesterov };
  static constexpr RuleSpec kSpec{"momentum", 1, 2, RowState::kNone, true};
  V learning_rate, momentum, step_size;
  bool nesterov;

  explicit Momentum(const Update& update)
      : learning_rate(BroadcastScalar<T>(update.learning_rate)),
        momentum(BroadcastScalar<T>(update.hyperparameters[kMomentum])),
        // The sum of the geometric series of velocities, kept finite.
        step_size(BroadcastScalar<T>(update.learning_rate /
                                     std::max(1 - update.hyperparameters[kMomentum], 1e-9))),
        nesterov(update.hyperparameters[kNesterov]) {}
  HWY_INLINE V GetRowStepSize() const { return step_size; }
  template <class Penalty>
  HWY_INLINE V operator()(V w, V g, V* velocity, const Penalty&) const {
    const V step = learning_rate * g;
    *velocity = hn::MulSub(momentum, *velocity, step);
    return w + (nesterov ? hn::MulSub(momentum, *velocity, step) : *velocity);
  }
};

template <class T, class V = Vector<T>>
struct Adagrad {
  enum Hyperparameter { kEpsilon };
  static constexpr RuleSpec kSpec{"adagrad", 1, 1, RowState::kNone};
  V learning_rate, epsilon;

  explicit Adagrad(const Update& update)
      : learning_rate(BroadcastScalar<T>(update.learning_rate)),
        epsilon(BroadcastScalar<T>(update.hyperparameters[kEpsilon])) {}
  template <class Penalty>
  HWY_INLINE V operator()(V w, V g, V* accumulator, const Penalty& penalty) const {
    *accumulator = hn::MulAdd(g, g, *accumulator);
    return penalty.ShrinkAndStep(w, learning_rate, g, hn::Sqrt(*accumulator + epsilon));
  }
};

template <class T>
struct RowwiseAdagrad : Sgd<T> {
  enum Hyperparameter { kEpsilon };
  static constexpr RuleSpec kSpec{"rowwise_adagrad", 0, 1, RowState::kAccumulator, true};

  explicit RowwiseAdagrad(const Update& update) : Sgd<T>(update) {}
  template <class MeanSquareFunction>
  HWY_INLINE void BeginRow(const Update& update, Index row,
                           const MeanSquareFunction& compute_mean_square) {
    T& accumulator = static_cast<T*>(update.row_state)[row];
    accumulator += compute_mean_square();
    this->learning_rate =
        DivideOrZero(BroadcastScalar<T>(update.learning_rate),
                     hn::Sqrt(BroadcastScalar<T>(accumulator) +
                              BroadcastScalar<T>(update.hyperparameters[kEpsilon])));
  }
};

template <class T, class V = Vector<T>, bool kMatchesTensorFlow = false>
struct ProximalAdagrad {
  enum Hyperparameter { kL1, kL2 };
  static constexpr RuleSpec kSpec{"proximal_adagrad", 1, 2, RowState::kNone};
  V learning_rate, l1, l2;

  explicit ProximalAdagrad(const Update& update)
      : learning_rate(BroadcastScalar<T, V>(update.learning_rate)),
        l1(BroadcastScalar<T, V>(update.hyperparameters[kL1])),
        l2(BroadcastScalar<T, V>(update.hyperparameters[kL2])) {}
  template <class Penalty>
  HWY_INLINE V operator()(V w, V g, V* accumulator, const Penalty& penalty) const {
    *accumulator = hn::MulAdd(g, g, *accumulator);
    const V root = hn::Sqrt(*accumulator);
    const V step_size =
        kMatchesTensorFlow ? learning_rate / root : DivideOrZero(learning_rate, root);
    w = hn::NegMulAdd(step_size, g, penalty.ApplyShrinkage(w, step_size));
    return SoftThreshold(w, step_size * l1) / hn::MulAdd(step_size, l2, BroadcastScalar<T, V>(1));
  }
};

template <class T, class V = Vector<T>>
struct Adadelta {
  enum Hyperparameter { kRho, kEpsilon };
  static constexpr RuleSpec kSpec{"adadelta", 2, 2, RowState::kNone};
  V learning_rate, rho, one_minus_rho, epsilon;

  explicit Adadelta(const Update& update)
      : learning_rate(BroadcastScalar<T>(update.learning_rate)),
        rho(BroadcastScalar<T>(update.hyperparameters[kRho])),
        one_minus_rho(BroadcastScalar<T>(1 - update.hyperparameters[kRho])),
        epsilon(BroadcastScalar<T>(update.hyperparameters[kEpsilon])) {}
  template <class Penalty>
  HWY_INLINE V operator()(V w, V g, V* slots, const Penalty& penalty) const {
    V &mean_square_gradient = slots[0], &mean_square_delta = slots[1];
    mean_square_gradient = hn::MulAdd(rho, mean_square_gradient, one_minus_rho * (g * g));
    const V delta_root = hn::Sqrt(mean_square_delta + epsilon);
    const V gradient_root = hn::Sqrt(mean_square_gradient + epsilon);
    const V delta = DivideOrZero(delta_root * g, gradient_root);
    w = penalty.ApplyShrinkage(w, DivideOrZero(learning_rate * delta_root, gradient_root));
    mean_square_delta = hn::MulAdd(rho, mean_square_delta, one_minus_rho * (delta * delta));
    return hn::NegMulAdd(learning_rate, delta, w);
  }
};

// With kRowSteps, the bias correction uses a step count per row instead of Update::step.
template <class T, bool kAmsgrad, bool kRowSteps, class V = Vector<T>>
struct Adam {
  enum Hyperparameter { kBeta1, kBeta2, kEpsilon, kBeta1Decay };
  static constexpr RuleSpec kSpec{kAmsgrad ? (kRowSteps ? "amsgrad_row_steps" : "amsgrad")
                                           : (kRowSteps ? "adam_row_steps" : "adam"),
                                  kAmsgrad ? 3 : 2, 4,
                                  kRowSteps ? RowState::kSteps : RowState::kNone};
  struct StepCoefficients {
    Index step = -1;
    T learning_rate = 0, one_minus_beta_1 = 0;
  };
  V learning_rate, one_minus_beta_1, one_minus_beta_2, epsilon;
  StepCoefficients coefficient_cache[kRowSteps ? 64 : 1];  // Indexed by step: pow is slow.

  explicit Adam(const Update& update)
      : one_minus_beta_2(BroadcastScalar<T>(1 - update.hyperparameters[kBeta2])),
        epsilon(BroadcastScalar<T>(update.hyperparameters[kEpsilon])) {
    SetStep(update, update.step);
  }
  template <class MeanSquareFunction>
  HWY_INLINE void BeginRow(const Update& update, Index row, const MeanSquareFunction&) {
    Index& steps = static_cast<Index*>(update.row_state)[row];
    SetStep(update, steps);
    steps += steps < std::numeric_limits<Index>::max();
  }
  HWY_INLINE void SetStep(const Update& update, Index step) {
    step = std::max<Index>(step, 0);
    StepCoefficients& cached = coefficient_cache[step % std::size(coefficient_cache)];
    if (cached.step != step) {
      const double beta_1 = update.hyperparameters[kBeta1];
      const double beta_2 = update.hyperparameters[kBeta2];
      const double t = step + 1.0;
      const double correction = std::sqrt(1 - std::pow(beta_2, t)) / (1 - std::pow(beta_1, t));
      cached = {step, static_cast<T>(update.learning_rate * correction),
                static_cast<T>(1 - beta_1 * std::pow(update.hyperparameters[kBeta1Decay], t - 1))};
    }
    learning_rate = BroadcastScalar<T>(cached.learning_rate);
    one_minus_beta_1 = BroadcastScalar<T>(cached.one_minus_beta_1);
  }
  template <class Penalty>
  HWY_INLINE V operator()(V w, V g, V* slots, const Penalty& penalty) const {
    V &mean = slots[0], &variance = slots[1];
    mean = hn::MulAdd(g - mean, one_minus_beta_1, mean);
    variance = hn::MulAdd(hn::MulSub(g, g, variance), one_minus_beta_2, variance);
    if constexpr (kAmsgrad) slots[2] = hn::Max(slots[2], variance);
    return penalty.ShrinkAndStep(w, learning_rate, mean,
                                 hn::Sqrt(slots[kSpec.slot_count - 1]) + epsilon);
  }
};

// Follow The Regularized Leader. kPower is -learning_rate_power.
template <class T, class V = Vector<T>>
struct Ftrl {
  enum Hyperparameter { kPower, kL1, kL2, kL2Shrinkage, kBeta };
  static constexpr RuleSpec kSpec{"ftrl", 2, 5, RowState::kNone};
  V learning_rate, inverse_learning_rate, l1, quadratic_offset, twice_l2_shrinkage;
  T power;

  explicit Ftrl(const Update& update)
      : learning_rate(BroadcastScalar<T>(update.learning_rate)),
        inverse_learning_rate(BroadcastScalar<T>(1 / update.learning_rate)),
        l1(BroadcastScalar<T>(update.hyperparameters[kL1])),
        quadratic_offset(BroadcastScalar<T>(2 * update.hyperparameters[kL2] +
                                            update.hyperparameters[kBeta] / update.learning_rate)),
        twice_l2_shrinkage(BroadcastScalar<T>(2 * update.hyperparameters[kL2Shrinkage])),
        power(update.hyperparameters[kPower]) {}
  HWY_NOINLINE V ComputeGeneralPower(V x) const {
    const hn::ScalableTag<T> d;
    T lanes[hn::MaxLanes(d)];
    hn::StoreU(x, d, lanes);
    for (T& lane : lanes) lane = std::pow(lane, power);
    return hn::LoadU(d, lanes);
  }
  HWY_INLINE V ComputePower(V x) const {
    return power == T{0.5} ? hn::Sqrt(x) : ComputeGeneralPower(x);
  }
  template <class Penalty>
  HWY_INLINE V operator()(V w, V g, V* slots, const Penalty& penalty) const {
    V &accumulator = slots[0], &linear = slots[1];
    const V old_power = ComputePower(accumulator);
    accumulator = hn::MulAdd(g, g, accumulator);
    const V new_power = ComputePower(accumulator);
    const V divisor = hn::MulAdd(new_power, inverse_learning_rate, quadratic_offset);
    const auto skips_update = hn::Or(IsZero(learning_rate), IsZero(accumulator));
    V shrunk_weight = w, shrunk_linear = linear;
    if constexpr (Penalty::kIsActive) {
      // w is recomputed from `linear`, so the weight that `linear` implies must be shrunk too.
      const V step_size = DivideOrZero(BroadcastScalar<T>(1), divisor);
      const V old_divisor = hn::MulAdd(old_power, inverse_learning_rate, quadratic_offset);
      const V implied_weight = DivideOrZero(SoftThreshold(hn::Neg(linear), l1), old_divisor);
      shrunk_linear = hn::MulAdd(implied_weight - penalty.ApplyShrinkage(implied_weight, step_size),
                                 old_divisor, linear);
      shrunk_weight = penalty.ApplyShrinkage(w, step_size);
    }
    const V linear_increment =
        hn::NegMulAdd((new_power - old_power) * inverse_learning_rate, shrunk_weight,
                      hn::MulAdd(twice_l2_shrinkage, shrunk_weight, g));
    linear = hn::IfThenElse(skips_update, linear, shrunk_linear + linear_increment);
    return hn::IfThenElse(skips_update, w, SoftThreshold(hn::Neg(linear), l1) / divisor);
  }
};

template <class T>
using Rules = std::tuple<Decay<T>, Accumulate<T>, Clear<T>, Sgd<T>, Momentum<T>, Adagrad<T>,
                         RowwiseAdagrad<T>, ProximalAdagrad<T>, Adadelta<T>, Adam<T, false, false>,
                         Adam<T, true, false>, Adam<T, false, true>, Adam<T, true, true>, Ftrl<T>>;

// The rules below match TensorFlow's kernels, which divide by zero where the rules above skip the
// step.

// Unlike in Adagrad, epsilon is added outside the square root.
template <class T, class V>
struct TensorFlowAdagrad {
  enum Hyperparameter { kEpsilon, kUpdateSlots };
  static constexpr RuleSpec kSpec{"tensorflow_adagrad", 1, 2, RowState::kNone};
  V learning_rate, epsilon;
  bool updates_accumulator;

  explicit TensorFlowAdagrad(const Update& update)
      : learning_rate(BroadcastScalar<T, V>(update.learning_rate)),
        epsilon(BroadcastScalar<T, V>(update.hyperparameters[kEpsilon])),
        updates_accumulator(update.hyperparameters[kUpdateSlots]) {}
  template <class Penalty>
  HWY_INLINE V operator()(V w, V g, V* accumulator, const Penalty&) const {
    if (updates_accumulator) *accumulator = hn::MulAdd(g, g, *accumulator);
    return w - learning_rate * g / (hn::Sqrt(*accumulator) + epsilon);
  }
};

// Requires learning_rate_power = -0.5. If kMultiplyLinearByLearningRate is set, the linear slot is
// stored multiplied by the learning rate.
template <class T, class V>
struct TensorFlowFtrl {
  enum Hyperparameter { kL1, kL2, kL2Shrinkage, kMultiplyLinearByLearningRate };
  static constexpr RuleSpec kSpec{"tensorflow_ftrl", 2, 4, RowState::kNone};
  V linear_scale, inverse_learning_rate, l1, quadratic_offset, twice_l2_shrinkage;

  explicit TensorFlowFtrl(const Update& update)
      : linear_scale(BroadcastScalar<T, V>(
            update.hyperparameters[kMultiplyLinearByLearningRate] ? update.learning_rate : 1)),
        inverse_learning_rate(BroadcastScalar<T, V>(
            update.hyperparameters[kMultiplyLinearByLearningRate] ? 1 : 1 / update.learning_rate)),
        l1(linear_scale * BroadcastScalar<T, V>(update.hyperparameters[kL1])),
        quadratic_offset(linear_scale * BroadcastScalar<T, V>(2 * update.hyperparameters[kL2])),
        twice_l2_shrinkage(BroadcastScalar<T, V>(2 * update.hyperparameters[kL2Shrinkage])) {}
  template <class Penalty>
  HWY_INLINE V operator()(V w, V g, V* slots, const Penalty&) const {
    V &accumulator = slots[0], &linear = slots[1];
    const V old_power = hn::Sqrt(accumulator);
    accumulator = hn::MulAdd(g, g, accumulator);
    const V new_power = hn::Sqrt(accumulator);
    const V linear_increment = linear_scale * hn::MulAdd(twice_l2_shrinkage, w, g);
    linear = linear +
             hn::NegMulAdd((new_power - old_power) * inverse_learning_rate, w, linear_increment);
    return SoftThreshold(hn::Neg(linear), l1) /
           hn::MulAdd(new_power, inverse_learning_rate, quadratic_offset);
  }
};

}  // namespace tso::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // TSO_CORE_OPTIMIZERS_UPDATE_RULES_INL_H_
