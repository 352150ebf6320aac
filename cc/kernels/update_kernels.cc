#include "cc/core/optimizers/update.h"

#include "cc/kernels/common/deferred_gradient.h"
#include "cc/kernels/common/input_checks.h"
#include "cc/kernels/common/locked_inputs.h"
#include "cc/ops/update_layout.h"

namespace tso {
namespace {

// Constants, so that a call with valid inputs formats no string.
constexpr std::string_view kHyperparameterNames[] = {"hyper[0]", "hyper[1]", "hyper[2]", "hyper[3]",
                                                     "hyper[4]"};
static_assert(std::size(kHyperparameterNames) == kMaxHyperparameters);

int GetStateCount(const RuleSpec& rule) {
  const int row_state_count = rule.row_state == RowState::kNone ? 0 : 1;
  return rule.slot_count + row_state_count;
}

Status ReadStep(const Tensor& tensor, Index* step) {
  TSO_REQUIRE(tensor.dims() == 0, "step must be a scalar, got ", DescribeTensor(tensor));
  *step = tensor.scalar<Index>()();
  return absl::OkStatus();
}

Status ReadPenalty(const Tensor& tensor, Update* update) {
  TSO_REQUIRE(tensor.dims() == 1 && tensor.dim_size(0) == 2,
              "penalty must have shape [2], for l1 and l2, got ", DescribeTensor(tensor));
  TSO_REQUIRE(0 <= update->step && update->step < std::numeric_limits<Index>::max(),
              "step = ", update->step, " must be in [0, 2^63 - 1) when penalty is set");
  update->penalty.l1 = GetElementAsDouble(tensor, 0);
  update->penalty.l2 = GetElementAsDouble(tensor, 1);
  ABSL_RETURN_IF_ERROR(CheckNonNegative(update->penalty.l1, "l1"));
  return CheckNonNegative(update->penalty.l2, "l2");
}

Status CheckRowState(const Tensor& state, std::string_view name, RowState kind,
                     const Tensor& variable) {
  const DataType accumulator_type =
      variable.dtype() == tensorflow::DT_DOUBLE ? tensorflow::DT_DOUBLE : tensorflow::DT_FLOAT;
  const DataType type = kind == RowState::kSteps ? tensorflow::DT_INT64 : accumulator_type;
  const int rank = std::min(variable.dims(), 1);
  TSO_REQUIRE(state.dtype() == type && state.dims() == rank &&
                  (rank == 0 || state.dim_size(0) == variable.dim_size(0)),
              name, " must have one ", tensorflow::DataTypeString(type),
              " element for each row of the variable, ", DescribeTensor(variable), ", got ",
              DescribeTensor(state));
  return absl::OkStatus();
}

// The options of an op that Update does not hold.
struct UpdateOptions {
  std::string_view state_name;  // For error messages.
  bool lazy_weight_decay = true;
  bool states_may_lag = false;
};

// The update of one variable. The variable and its states are consecutive locked inputs.
class VariableUpdate {
 public:
  VariableUpdate(const Update& update, const UpdateOptions& options, const LockedInputs& locked,
                 int first_resource, int resource_count)
      : update_(update),
        options_(options),
        locked_(locked),
        first_resource_(first_resource),
        resource_count_(resource_count) {}

  // Keeps no reference to a variable's buffer, which would force a copy of it.
  Status Validate(ParallelExecutor& executor, const Tensor& gradient, const Tensor* indices) {
    Tensor rows = GetResource(0);
    if (options_.states_may_lag && resource_count_ > 1 && rows.dims() > 0 &&
        GetResource(1).dims() > 0) {
      rows = rows.Slice(0, std::min(rows.dim_size(0), GetResource(1).dim_size(0)));
    }
    ABSL_RETURN_IF_ERROR(CheckStates(rows));
    update_.row_count = rows.dims() == 0 ? 1 : rows.dim_size(0);
    update_.width = GetRowWidth(rows);
    gradient_ = &gradient;
    has_indices_ = indices != nullptr;
    if (gradient.dtype() == tensorflow::DT_VARIANT && !has_indices_) {
      return ReadDeferredSums(gradient, rows, &sums_);
    }
    return CheckGradient(executor, gradient, indices, "grad", rows, &ids_);
  }

  // Returns the approximate number of elements that Apply accesses.
  Index GetCost() const {
    const Index slice_count =
        sums_ != nullptr ? sums_->keyed.groups.splits[sums_->keyed.groups.count] : ids_.count;
    const Index row_count = ChangesAllRows() ? update_.row_count : slice_count;
    return (slice_count + row_count * resource_count_) * update_.width;
  }

  // Requires a successful Validate, and exclusive buffers.
  void Apply(ParallelExecutor& executor) const {
    Update update = update_;
    const RuleSpec& rule = *update.rule;
    update.variable = AsMatrixView(GetResource(0));
    for (int s = 0; s < rule.slot_count; ++s) update.slots[s] = AsMatrixView(GetResource(1 + s));
    if (rule.row_state != RowState::kNone) {
      update.row_state = GetResource(1 + rule.slot_count).data();
    }
    if (HasPenalty()) {
      update.penalty.last_steps = static_cast<Index*>(GetResource(resource_count_ - 1).data());
    }
    if (IsDense()) return UpdateAllRows(executor, update, AsMatrixView(*gradient_));
    if (DecaysAllRows()) update = DecayAllRows(executor, update);
    if (sums_ != nullptr) return UpdateRows(executor, update, *sums_);
    UpdateRows(executor, update, AsMatrixView(*gradient_), ids_.ids.data(), ids_.count,
               ids_.summary);
  }

 private:
  const Tensor& GetResource(int index) const { return locked_[first_resource_ + index]; }
  bool HasPenalty() const { return resource_count_ > 1 + GetStateCount(*update_.rule); }
  bool IsDense() const { return !has_indices_ && sums_ == nullptr; }
  bool DecaysAllRows() const { return update_.decay != 0 && !options_.lazy_weight_decay; }
  bool ChangesAllRows() const {
    return IsDense() || DecaysAllRows() || update_.rule->updates_all_rows;
  }

  // `rows` is the variable, or the prefix of its rows that may be updated.
  Status CheckStates(const Tensor& rows) const {
    const RuleSpec& rule = *update_.rule;
    ABSL_RETURN_IF_ERROR(CheckFloating(rows, "var"));
    for (int s = 0; s < rule.slot_count; ++s) {
      ABSL_RETURN_IF_ERROR(CheckMatchesVariable(GetResource(1 + s), options_.state_name, rows,
                                                rows.shape().dim_sizes()));
    }
    if (rule.row_state != RowState::kNone) {
      ABSL_RETURN_IF_ERROR(
          CheckRowState(GetResource(1 + rule.slot_count), "states[-1]", rule.row_state, rows));
    }
    if (!HasPenalty()) return absl::OkStatus();
    return CheckRowState(GetResource(resource_count_ - 1), "last_steps", RowState::kSteps, rows);
  }

  Update update_;
  const UpdateOptions& options_;
  const LockedInputs& locked_;
  int first_resource_, resource_count_;
  const Tensor* gradient_ = nullptr;
  bool has_indices_ = false;
  CheckedIds ids_;
  const PendingSums* sums_ = nullptr;
};

// Validates the inputs of all `variables`, and then applies `update` to each. `update` needs only
// its rule and its scalars.
Status UpdateVariables(OpKernelContext* context, ParallelExecutor& executor, const Update& update,
                       const UpdateOptions& options, absl::Span<const VariableInputs> variables) {
  std::vector<int> resources;
  for (const VariableInputs& inputs : variables) {
    resources.insert(resources.end(), inputs.resources.begin(), inputs.resources.end());
  }
  LockedInputs locked_inputs(LockedInputs::kWrite);
  ABSL_RETURN_IF_ERROR(locked_inputs.Lock(context, resources));

  std::vector<VariableUpdate> updates;
  std::vector<Index> costs;
  updates.reserve(variables.size());
  int first_resource = 0;
  for (const VariableInputs& inputs : variables) {
    VariableUpdate& variable_update = updates.emplace_back(update, options, locked_inputs,
                                                           first_resource, inputs.resources.size());
    const Status status =
        variable_update.Validate(executor, context->input(inputs.gradient),
                                 inputs.indices ? &context->input(*inputs.indices) : nullptr);
    if (!status.ok()) {
      const auto handle = context->input(inputs.resources[0]).flat<tensorflow::ResourceHandle>();
      return {status.code(), absl::StrCat("variable ", handle(0).name(), ": ", status.message())};
    }
    costs.push_back(variable_update.GetCost());
    first_resource += inputs.resources.size();
  }
  ABSL_RETURN_IF_ERROR(locked_inputs.EnsureExclusiveBuffers(context));
  executor.RunJobs(costs, [&](ParallelExecutor& workers, Index i) { updates[i].Apply(workers); });
  return absl::OkStatus();
}

class ProximalAdagradKernel : public Kernel {
 public:
  explicit ProximalAdagradKernel(OpKernelConstruction* context)
      : Kernel(context), rule_(FindRule("proximal_adagrad")) {}

 private:
  Status Run(OpKernelContext* context, ParallelExecutor& executor) const override {
    Update update;
    update.rule = rule_;
    ABSL_RETURN_IF_ERROR(ReadNonNegativeScalar(context->input(2), "lr", &update.learning_rate));
    ABSL_RETURN_IF_ERROR(
        ReadNonNegativeScalar(context->input(3), "l1", &update.hyperparameters[0]));
    ABSL_RETURN_IF_ERROR(
        ReadNonNegativeScalar(context->input(4), "l2", &update.hyperparameters[1]));
    ABSL_RETURN_IF_ERROR(ReadStep(context->input(7), &update.step));
    return UpdateVariables(context, executor, update, {"accum"},
                           {VariableInputs{{0, 1}, /*gradient=*/5, /*indices=*/6}});
  }

  const RuleSpec* const rule_;
};

// The kernel of ApplyUpdates and of ApplyUpdate.
class ApplyUpdatesKernel : public Kernel {
 public:
  explicit ApplyUpdatesKernel(OpKernelConstruction* context)
      : Kernel(context),
        rule_(FindRule(GetAttr<std::string>(context, "rule"))),
        options_{"each state", GetAttr<bool>(context, "lazy_weight_decay"),
                 GetAttr<bool>(context, "states_may_lag")} {
    OP_REQUIRES(context, rule_ != nullptr,
                absl::InvalidArgumentError(
                    absl::StrCat("rule must be the name of an update rule, got unknown rule '",
                                 GetAttr<std::string>(context, "rule"), "'")));
    OP_REQUIRES_OK(context, layout_.Read(context));
    OP_REQUIRES(context, layout_.state_count == GetStateCount(*rule_),
                absl::InvalidArgumentError(
                    absl::StrCat("rule '", rule_->name, "' requires ", GetStateCount(*rule_),
                                 " states for each variable, got ", layout_.state_count)));
  }

 private:
  Status Run(OpKernelContext* context, ParallelExecutor& executor) const override {
    int input_index = layout_.learning_rate;
    const auto read_next_input = [&]() -> const Tensor& { return context->input(input_index++); };
    Update update;
    update.rule = rule_;
    ABSL_RETURN_IF_ERROR(
        ReadNonNegativeScalar(read_next_input(), "learning_rate", &update.learning_rate));
    const Tensor& hyperparameters = read_next_input();
    TSO_REQUIRE(
        hyperparameters.dims() == 1 && hyperparameters.dim_size(0) == rule_->hyperparameter_count,
        "hyper must have shape [", rule_->hyperparameter_count, "] for rule '", rule_->name,
        "', got ", DescribeTensor(hyperparameters));
    for (int i = 0; i < rule_->hyperparameter_count; ++i) {
      update.hyperparameters[i] = GetElementAsDouble(hyperparameters, i);
      ABSL_RETURN_IF_ERROR(CheckNonNegative(update.hyperparameters[i], kHyperparameterNames[i]));
    }
    ABSL_RETURN_IF_ERROR(ReadStep(read_next_input(), &update.step));
    ABSL_RETURN_IF_ERROR(ReadScalar(read_next_input(), "gradient_scale", &update.gradient_scale));
    ABSL_RETURN_IF_ERROR(ReadScalar(read_next_input(), "clip_value", &update.clip_value));
    TSO_REQUIRE(update.clip_value > 0, "clip_value = ", update.clip_value, " must be positive");
    if (update.clip_value == std::numeric_limits<double>::max()) update.clip_value = kUnbounded;
    ABSL_RETURN_IF_ERROR(ReadNonNegativeScalar(read_next_input(), "weight_decay", &update.decay));
    update.decay *= update.learning_rate;
    if (layout_.penalty) {
      ABSL_RETURN_IF_ERROR(ReadPenalty(context->input(*layout_.penalty), &update));
    }
    return UpdateVariables(context, executor, update, options_, layout_.variables);
  }

  const RuleSpec* const rule_;
  const UpdateOptions options_;
  UpdateLayout layout_;
};

TSO_REGISTER_KERNEL("SparseOps>SparseApplyProximalAdagrad", ProximalAdagradKernel);
TSO_REGISTER_KERNEL("SparseOps>ApplyUpdate", ApplyUpdatesKernel);
TSO_REGISTER_KERNEL("SparseOps>ApplyUpdates", ApplyUpdatesKernel);

}  // namespace
}  // namespace tso
