// Overrides of the gather, scatter and sparse optimizer kernels.
//
// Kernels on variables handle small inputs too, because TensorFlow's kernel would permanently
// switch the variable to copy-on-read mode. In copy-on-write mode, a write copies the table only if
// an earlier read is still referenced, which never takes more copies than TensorFlow's reads would.
#include "cc/accelerate/kernel_override.h"
#include "cc/core/base/array_ops.h"
#include "cc/core/optimizers/update.h"
#include "cc/kernels/common/locked_inputs.h"

namespace tso {
namespace {

// Reads `indices` of any rank, and sets `shape` to that of the rows gathered from `table`.
Status ReadRowIds(ParallelExecutor& executor, const Tensor& indices, const Tensor& table,
                  CheckedIds* ids, tensorflow::TensorShape* shape) {
  TSO_FALL_BACK_UNLESS(table.dims() >= 1 && table.NumElements() > 0);
  TSO_FALL_BACK_UNLESS(indices.dtype() == tensorflow::DT_INT64 ||
                       std::max(table.dim_size(0), indices.NumElements()) <= INT32_MAX);
  ABSL_RETURN_IF_ERROR(ConcatenateShapes(indices.shape().dim_sizes(), table, 1, shape));
  return ids->ReadFlat(executor, indices, "indices", table.dim_size(0));
}

Status GatherToOutput(OpKernelContext* context, ParallelExecutor& executor, const Tensor& table) {
  CheckedIds ids;
  tensorflow::TensorShape shape;
  ABSL_RETURN_IF_ERROR(ReadRowIds(executor, context->input(1), table, &ids, &shape));
  AlignedBuffer rows =
      GatherRows(executor, AsMatrixView(table), table.dim_size(0), {ids.ids.data()}, ids.count);
  return SetOutput(context, 0, std::move(rows), shape.dim_sizes());
}

class GatherKernel : public KernelOverride {
 public:
  using KernelOverride::KernelOverride;

 private:
  Status TryRun(OpKernelContext* context, ParallelExecutor& executor) const override {
    const Tensor& table = context->input(0);
    Index axis;
    ABSL_RETURN_IF_ERROR(ReadInteger(context->input(2), &axis));
    if (axis <= INT32_MIN) {
      return FailWithInvalidArgument(context, "axis = ", axis, " is out of range for params, ",
                                     DescribeTensor(table));
    }
    TSO_FALL_BACK_UNLESS(axis == 0 || axis == -table.dims());
    TSO_FALL_BACK_UNLESS(!IsBelowMinWork(context->input(1).NumElements(), GetRowWidth(table)));
    RecordTensorAccess(table);
    return GatherToOutput(context, executor, table);
  }
};

class ResourceGatherKernel : public KernelOverride {
 public:
  using KernelOverride::KernelOverride;

 private:
  Status TryRun(OpKernelContext* context, ParallelExecutor& executor) const override {
    LockedInputs locked_inputs(LockedInputs::kRead);
    ABSL_RETURN_IF_ERROR(locked_inputs.Lock(context, {0}));
    TSO_FALL_BACK_UNLESS(locked_inputs[0].dtype() == output_type(0));
    return GatherToOutput(context, executor, locked_inputs[0]);
  }
};

// Validates `indices` and `slices` for `locked_inputs[0]`, and copies any shared variable buffer.
Status PrepareWrite(OpKernelContext* context, ParallelExecutor& executor,
                    LockedInputs& locked_inputs, const Tensor& indices, const Tensor& slices,
                    CheckedIds* ids) {
  tensorflow::TensorShape shape;
  ABSL_RETURN_IF_ERROR(ReadRowIds(executor, indices, locked_inputs[0], ids, &shape));
  TSO_FALL_BACK_UNLESS(slices.dtype() == locked_inputs[0].dtype() && slices.shape() == shape);
  return locked_inputs.EnsureExclusiveBuffers(context);
}

enum class ScatterMode { kAssign, kAdd, kSubtract };

template <ScatterMode kMode>
class ScatterKernel : public KernelOverride {
 public:
  using KernelOverride::KernelOverride;

 private:
  Status TryRun(OpKernelContext* context, ParallelExecutor& executor) const override {
    const Tensor &indices = context->input(1), &updates = context->input(2);
    LockedInputs locked_inputs(LockedInputs::kWrite);
    ABSL_RETURN_IF_ERROR(locked_inputs.Lock(context, {0}));
    if (locked_inputs[0].dims() >= 1 && locked_inputs[0].dim_size(0) == 0 &&
        indices.NumElements() > 0) {
      return FailWithInvalidArgument(context, "indices must be empty for a variable with 0 rows, ",
                                     DescribeTensor(locked_inputs[0]), ", got ",
                                     DescribeTensor(indices));
    }
    if (locked_inputs[0].NumElements() == 0 && indices.NumElements() > 0 && updates.dims() > 0 &&
        updates.NumElements() > 0) {
      return FailWithInvalidArgument(
          context, "updates must be empty for a variable with 0 elements, ",
          DescribeTensor(locked_inputs[0]), ", got ", DescribeTensor(updates));
    }
    CheckedIds ids;
    ABSL_RETURN_IF_ERROR(PrepareWrite(context, executor, locked_inputs, indices, updates, &ids));
    const MutableMatrixView table = AsMatrixView(locked_inputs[0]);
    const MatrixView slices{table.type, updates.data(), table.stride};
    if (kMode == ScatterMode::kAssign) {
      ScatterRows(executor, slices, ids.ids.data(), ids.count, table);
    } else {
      const double factor = kMode == ScatterMode::kAdd ? 1 : -1;
      ScatterAddRows(executor, factor, slices, ids.ids.data(), ids.count, table);
    }
    return absl::OkStatus();
  }
};

// The base of ops that take a variable, its slots, and a gradient followed by its indices.
class SparseApplyKernel : public KernelOverride {
 public:
  SparseApplyKernel(OpKernelConstruction* context, TensorFlowRule rule, int slot_count,
                    int gradient_input)
      : KernelOverride(context),
        rule_(rule),
        slot_count_(slot_count),
        gradient_input_(gradient_input) {}

 protected:
  // Reads consecutive scalar inputs from `first_input` on, which must be finite and non-negative.
  static Status ReadNonNegativeScalars(OpKernelContext* context, int first_input,
                                       absl::Span<double* const> values) {
    int input = first_input;
    for (double* value : values) {
      ABSL_RETURN_IF_ERROR(ReadNonNegativeScalar(context->input(input++), "", value));
    }
    return absl::OkStatus();
  }

 private:
  virtual Status ReadHyperparameters(OpKernelContext* context, Update& update) const = 0;

  Status TryRun(OpKernelContext* context, ParallelExecutor& executor) const final {
    const Tensor& gradient = context->input(gradient_input_);
    const Tensor& indices = context->input(gradient_input_ + 1);
    constexpr int kVariableInputs[] = {0, 1, 2};
    LockedInputs locked_inputs(LockedInputs::kWrite);
    ABSL_RETURN_IF_ERROR(
        locked_inputs.Lock(context, absl::MakeSpan(kVariableInputs, 1 + slot_count_)));
    for (int i = 0; i <= slot_count_; ++i) {
      if (locked_inputs[i].dtype() != gradient.dtype()) {
        return FailWithInvalidArgument(context, "input ", i, " must have the type of grad, ",
                                       DescribeTensor(gradient), ", got ",
                                       DescribeTensor(locked_inputs[i]));
      }
      TSO_FALL_BACK_UNLESS(locked_inputs[i].IsSameSize(locked_inputs[0]));
    }
    Update update;
    ABSL_RETURN_IF_ERROR(ReadHyperparameters(context, update));
    TSO_FALL_BACK_UNLESS(indices.dims() == 1);
    CheckedIds ids;
    ABSL_RETURN_IF_ERROR(PrepareWrite(context, executor, locked_inputs, indices, gradient, &ids));
    update.variable = AsMatrixView(locked_inputs[0]);
    update.width = update.variable.stride;
    for (int s = 0; s < slot_count_; ++s) update.slots[s] = AsMatrixView(locked_inputs[1 + s]);
    UpdateRowsInOrder(executor, rule_, update, AsMatrixView(gradient), ids.ids.data(), ids.count);
    return absl::OkStatus();
  }

  const TensorFlowRule rule_;
  const int slot_count_, gradient_input_;
};

template <bool kHasEpsilon>
class AdagradKernel : public SparseApplyKernel {
 public:
  explicit AdagradKernel(OpKernelConstruction* context)
      : SparseApplyKernel(context, TensorFlowRule::kAdagrad, /*slot_count=*/1,
                          /*gradient_input=*/kHasEpsilon ? 4 : 3),
        update_slots_(GetAttr<bool>(context, "update_slots")) {}

 private:
  Status ReadHyperparameters(OpKernelContext* context, Update& update) const override {
    update.hyperparameters[1] = update_slots_;
    if (!kHasEpsilon) return ReadNonNegativeScalars(context, 2, {&update.learning_rate});
    return ReadNonNegativeScalars(context, 2, {&update.learning_rate, &update.hyperparameters[0]});
  }

  const bool update_slots_;
};

class ProximalAdagradKernel : public SparseApplyKernel {
 public:
  explicit ProximalAdagradKernel(OpKernelConstruction* context)
      : SparseApplyKernel(context, TensorFlowRule::kProximalAdagrad, /*slot_count=*/1,
                          /*gradient_input=*/5) {}

 private:
  Status ReadHyperparameters(OpKernelContext* context, Update& update) const override {
    ABSL_RETURN_IF_ERROR(ReadNonNegativeScalars(
        context, 2,
        {&update.learning_rate, &update.hyperparameters[0], &update.hyperparameters[1]}));
    TSO_FALL_BACK_UNLESS(update.learning_rate > 0);
    return absl::OkStatus();
  }
};

template <bool kHasShrinkage>
class FtrlKernel : public SparseApplyKernel {
 public:
  explicit FtrlKernel(OpKernelConstruction* context)
      : SparseApplyKernel(context, TensorFlowRule::kFtrl, /*slot_count=*/2, /*gradient_input=*/3),
        multiply_linear_by_lr_(GetAttr<bool>(context, "multiply_linear_by_lr")) {}

 private:
  Status ReadHyperparameters(OpKernelContext* context, Update& update) const override {
    update.hyperparameters[3] = multiply_linear_by_lr_;
    ABSL_RETURN_IF_ERROR(ReadNonNegativeScalars(
        context, 5,
        {&update.learning_rate, &update.hyperparameters[0], &update.hyperparameters[1]}));
    if (kHasShrinkage) {
      ABSL_RETURN_IF_ERROR(ReadNonNegativeScalars(context, 8, {&update.hyperparameters[2]}));
    }
    double learning_rate_power;
    ABSL_RETURN_IF_ERROR(
        ReadScalar(context->input(kHasShrinkage ? 9 : 8), "lr_power", &learning_rate_power));
    // Any other lr_power needs a pow call for each element, which this kernel cannot speed up.
    TSO_FALL_BACK_UNLESS(learning_rate_power == -0.5 &&
                         (update.learning_rate > 0 || multiply_linear_by_lr_));
    return absl::OkStatus();
  }

  const bool multiply_linear_by_lr_;
};

}  // namespace

std::vector<OverriddenOp> GetRowOverrides() {
  return {
      {"GatherV2", CreateKernel<GatherKernel>},
      {"ResourceGather", CreateKernel<ResourceGatherKernel>},
      {"ResourceScatterAdd", CreateKernel<ScatterKernel<ScatterMode::kAdd>>},
      {"ResourceScatterSub", CreateKernel<ScatterKernel<ScatterMode::kSubtract>>},
      {"ResourceScatterUpdate", CreateKernel<ScatterKernel<ScatterMode::kAssign>>},
      {"ResourceSparseApplyAdagrad", CreateKernel<AdagradKernel<false>>},
      {"ResourceSparseApplyAdagradV2", CreateKernel<AdagradKernel<true>>},
      {"ResourceSparseApplyFtrl", CreateKernel<FtrlKernel<false>>},
      {"ResourceSparseApplyFtrlV2", CreateKernel<FtrlKernel<true>>},
      {"ResourceSparseApplyProximalAdagrad",
       CreateKernel<ProximalAdagradKernel>,
       {tensorflow::DT_FLOAT, tensorflow::DT_DOUBLE}},
  };
}

}  // namespace tso
