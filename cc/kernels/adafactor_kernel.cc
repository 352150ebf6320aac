#include "cc/core/optimizers/adafactor.h"

#include "cc/core/base/array_ops.h"
#include "cc/core/sparse/pool.h"
#include "cc/kernels/common/input_checks.h"
#include "cc/kernels/common/locked_inputs.h"
#include "cc/ops/adafactor_inputs.h"

namespace tso {
namespace {

// A second moment in its accumulator type, because half precision cannot represent the values
// between the two passes. Load converts it, and Store writes it back.
class SecondMoment {
 public:
  void* Load(ParallelExecutor& executor, const Tensor& state) {
    state_ = &state;
    if (!IsHalfPrecision(ToCoreType(state.dtype()))) return state.data();
    float_values_ = ConvertToFloat(executor, AsMatrixView(state), state.NumElements());
    return float_values_.raw_data();
  }

  void Store() const {
    if (float_values_.raw_data() == nullptr) return;
    if (state_->dtype() == tensorflow::DT_HALF) {
      // Clamp, because an infinity would produce NaN in the next step.
      constexpr float kMaxFloat16 = 65504;
      float* const values = static_cast<float*>(float_values_.raw_data());
      std::replace_if(
          values, values + state_->NumElements(), [](float x) { return x > kMaxFloat16; },
          kMaxFloat16);
    }
    ConvertRows({DType::kF32, float_values_.raw_data()}, AsMatrixView(*state_), 1,
                state_->NumElements());
  }

 private:
  const Tensor* state_ = nullptr;
  AlignedBuffer float_values_;
};

// Implements the three Adafactor ops, which differ in their number of inputs.
class AdafactorKernel : public Kernel {
 public:
  explicit AdafactorKernel(OpKernelConstruction* context)
      : Kernel(context),
        enable_scale_parameter_(GetAttr<bool>(context, "enable_scale_parameter")),
        enable_first_moment_(GetAttr<bool>(context, "enable_first_moment")),
        enable_weight_decay_(GetAttr<bool>(context, "enable_weight_decay")) {}

 private:
  Status ReadHyperparameters(OpKernelContext* context, AdafactorStep& step) const {
    const Tensor& epsilon = context->input(kEpsilon);
    TSO_REQUIRE(epsilon.dims() == 1 && epsilon.dim_size(0) == 2,
                "epsilon must have shape [2], got ", DescribeTensor(epsilon));
    step.epsilon_1 = GetElementAsDouble(epsilon, 0);
    step.epsilon_2 = GetElementAsDouble(epsilon, 1);
    ABSL_RETURN_IF_ERROR(CheckNonNegative(step.epsilon_1, "epsilon[0]"));
    ABSL_RETURN_IF_ERROR(CheckNonNegative(step.epsilon_2, "epsilon[1]"));
    ABSL_RETURN_IF_ERROR(
        ReadScalar(context->input(kClipThreshold), "clip_threshold", &step.clip_threshold));
    TSO_REQUIRE(step.clip_threshold > 0, "clip_threshold = ", step.clip_threshold,
                " must be positive");
    ABSL_RETURN_IF_ERROR(ReadNonNegativeScalar(context->input(kBeta1), "beta1", &step.beta_1, 1));
    ABSL_RETURN_IF_ERROR(ReadNonNegativeScalar(context->input(kBeta2), "beta2t", &step.beta_2, 1));
    ABSL_RETURN_IF_ERROR(
        ReadNonNegativeScalar(context->input(kWeightDecay), "weight_decay", &step.weight_decay));
    ABSL_RETURN_IF_ERROR(
        ReadNonNegativeScalar(context->input(kLearningRate), "learning_rate", &step.learning_rate));
    double global_norm = 1;
    if (context->num_inputs() > kGlobalNorm) {
      ABSL_RETURN_IF_ERROR(ReadScalar(context->input(kGlobalNorm), "global_norm", &global_norm));
    }
    step.gradient.scale = global_norm >= kAdafactorMinValue ? 1 / global_norm : 1;
    step.scale_parameter = enable_scale_parameter_;
    if (!enable_weight_decay_) step.weight_decay = 0;
    return absl::OkStatus();
  }

  // Locks, in this order, `param`, its one or two second moments, and its first moment if enabled.
  Status LockAndCheckVariables(OpKernelContext* context, bool factored,
                               LockedInputs& locked_inputs) const {
    absl::InlinedVector<int, 4> inputs{kParam, factored ? kExpAvgSqRow : kExpAvgSq};
    if (factored) inputs.push_back(kExpAvgSqCol);
    if (enable_first_moment_) inputs.push_back(kExpAvg);
    ABSL_RETURN_IF_ERROR(locked_inputs.Lock(context, inputs));
    const Tensor &param = locked_inputs[0], &gradient = context->input(kGradient);
    ABSL_RETURN_IF_ERROR(CheckFloating(param, "param"));
    TSO_REQUIRE(gradient.dims() == param.dims(), "gradient must have the rank of param, ",
                DescribeTensor(param), ", got ", DescribeTensor(gradient));
    auto shape = param.shape().dim_sizes();
    if (enable_first_moment_) {
      ABSL_RETURN_IF_ERROR(
          CheckMatchesVariable(locked_inputs[inputs.size() - 1], "exp_avg", param, shape));
    }
    if (!factored) return CheckMatchesVariable(locked_inputs[1], "exp_avg_sq", param, shape);
    const Index width = shape.back();
    shape.pop_back();
    ABSL_RETURN_IF_ERROR(CheckMatchesVariable(locked_inputs[1], "exp_avg_sq_row", param, shape));
    shape.back() = width;
    return CheckMatchesVariable(locked_inputs[2], "exp_avg_sq_col", param, shape);
  }

  Status Run(OpKernelContext* context, ParallelExecutor& executor) const override {
    const Tensor& gradient = context->input(kGradient);
    AdafactorStep step{};
    step.factored = gradient.dims() >= 2;
    ABSL_RETURN_IF_ERROR(ReadHyperparameters(context, step));
    LockedInputs locked_inputs(LockedInputs::kWrite);
    ABSL_RETURN_IF_ERROR(LockAndCheckVariables(context, step.factored, locked_inputs));
    const Tensor& param = locked_inputs[0];
    AdafactorGradient& step_gradient = step.gradient;
    step_gradient.sparse = context->num_inputs() > kIndices;
    CheckedIds ids;
    ABSL_RETURN_IF_ERROR(CheckGradient(executor, gradient,
                                       step_gradient.sparse ? &context->input(kIndices) : nullptr,
                                       "gradient", param, &ids));
    if (param.NumElements() == 0) return absl::OkStatus();

    step.width = param.dims() == 0 ? 1 : param.dim_size(param.dims() - 1);
    step.row_count = step.factored ? param.dim_size(param.dims() - 2) : 1;
    step.matrix_count = param.NumElements() / step.width / step.row_count;
    step_gradient.rows = AsMatrixView(gradient);
    step_gradient.ids = ids.ids.data();
    step_gradient.slice_count = ids.count;
    step_gradient.rows_per_slice = step.factored ? GetRowWidth(param) / step.width : 1;
    KeyedSums summed;
    if (step_gradient.sparse && !ids.summary.strictly_increasing) {
      const DType type = GetAccumulatorType(step_gradient.rows.type);
      summed = ComputeSums(executor,
                           {step_gradient.rows, GetRowWidth(param),
                            SegmentByKey(executor, ids.count, ids.as_column())},
                           type);
      step_gradient.rows = {type, summed.sums.raw_data()};
      step_gradient.ids = summed.keys.data();
      step_gradient.slice_count = summed.count;
    }

    ABSL_RETURN_IF_ERROR(locked_inputs.EnsureExclusiveBuffers(context));
    step.parameter = AsMatrixView(param);
    if (enable_first_moment_) step.momentum = AsMatrixView(locked_inputs[step.factored ? 3 : 2]);
    SecondMoment second_moment, column_second_moment;
    if (step.factored) {
      step.row_squares = second_moment.Load(executor, locked_inputs[1]);
      step.column_squares = column_second_moment.Load(executor, locked_inputs[2]);
    } else {
      step.squares = second_moment.Load(executor, locked_inputs[1]);
    }
    ApplyAdafactor(executor, step);
    second_moment.Store();
    column_second_moment.Store();
    return absl::OkStatus();
  }

  const bool enable_scale_parameter_, enable_first_moment_, enable_weight_decay_;
};

TSO_REGISTER_KERNEL("FusedAdaFactor", AdafactorKernel);
TSO_REGISTER_KERNEL("FusedAdaFactorWithGlobalNorm", AdafactorKernel);
TSO_REGISTER_KERNEL("SparseOps>SparseFusedAdaFactor", AdafactorKernel);

}  // namespace
}  // namespace tso
