// Kernels that atomically read or replace a dynamic table or its optimizer slots.

#include "cc/kernels/dynamic/table_kernels.h"
#include "tensorflow/core/framework/tensor_util.h"

namespace tso {
namespace {

// `value` may differ from `variable` only in dimension 0.
Status CheckReplacement(const Tensor& value, const Tensor& variable, int index) {
  bool is_compatible = value.dtype() == variable.dtype() && value.dims() == variable.dims();
  for (int axis = 1; is_compatible && axis < value.dims(); ++axis) {
    is_compatible = value.dim_size(axis) == variable.dim_size(axis);
  }
  TSO_REQUIRE(is_compatible, "values[", index, "] must match its variable, ",
              DescribeTensor(variable), ", in type and in all dimensions except the first, got ",
              DescribeTensor(value));
  return absl::OkStatus();
}

class SnapshotVariablesKernel : public Kernel {
 public:
  using Kernel::Kernel;

 private:
  Status Run(OpKernelContext* context, ParallelExecutor&) const override {
    TSO_REQUIRE(num_outputs() == num_inputs(), "dtypes must have N = ", num_inputs(),
                " entries, got ", num_outputs());
    LockedInputs locked_inputs(LockedInputs::kRead);
    ABSL_RETURN_IF_ERROR(locked_inputs.Lock(context, MakeIndexRange(0, num_inputs())));
    for (int i = 0; i < num_inputs(); ++i) {
      TSO_REQUIRE(locked_inputs[i].dtype() == output_type(i), "variables[", i,
                  "] must have type dtypes[", i, "] = ", tensorflow::DataTypeString(output_type(i)),
                  ", got ", DescribeTensor(locked_inputs[i]));
      context->set_output(i, locked_inputs[i]);
    }
    return absl::OkStatus();
  }
};

// The new tables are validated and indexed before any lock is taken, so lookups continue meanwhile.
class ReplaceTablesKernel : public Kernel {
 public:
  explicit ReplaceTablesKernel(OpKernelConstruction* context)
      : Kernel(context),
        table_names_(GetAttr<std::vector<std::string>>(context, "table_names")),
        variable_count_(GetAttr<int>(context, "N")),
        float_rows_count_(GetAttr<int>(context, "num_float_rows")),
        bits_(GetAttr<int>(context, "bits")),
        verifies_digest_(GetAttr<bool>(context, "verifies_digest")) {}

 private:
  struct Replacement {
    std::array<Tensor, kTableVariableCount> tensors;
    TableState state;
  };

  Status CheckAttrs() const {
    const int table_count = table_names_.size();
    TSO_REQUIRE(variable_count_ == table_count * kTableVariableCount &&
                    num_inputs() == 2 * variable_count_ + float_rows_count_,
                "tables and values must each have 4 * len(table_names) = ",
                table_count * kTableVariableCount, " entries, got ", variable_count_, " and ",
                num_inputs() - variable_count_ - float_rows_count_);
    TSO_REQUIRE(
        float_rows_count_ == 0 || (float_rows_count_ == table_count && (bits_ == 4 || bits_ == 8)),
        "float_rows must be empty, or have len(table_names) = ", table_count,
        " variables with bits = 4 or 8, got ", float_rows_count_, " variables and bits = ", bits_);
    return absl::OkStatus();
  }

  Status PrepareReplacement(OpKernelContext* context, int table, Replacement& replacement) const {
    LockedTable::Tensors tensor_pointers;
    for (int i = 0; i < kTableVariableCount; ++i) {
      const int input = variable_count_ + float_rows_count_ + table * kTableVariableCount + i;
      replacement.tensors[i] = context->input(input);
      tensor_pointers[i] = &replacement.tensors[i];
    }
    Tensor& counters = replacement.tensors[kCounters];
    if (!verifies_digest_ && counters.TotalBytes() == sizeof(TableCounters)) {
      KeyCache& cache = replacement.state.keys.cache;
      ABSL_RETURN_IF_ERROR(
          KeyTensor().Open(tensor_pointers[kKeys], "keys", &replacement.state.keys, nullptr));
      counters = tensorflow::tensor::DeepCopy(counters);
      static_cast<TableCounters*>(counters.data())->digest = cache.digest;
    }
    return LockedTable().Open(tensor_pointers, replacement.state, table_names_[table]);
  }

  Status Run(OpKernelContext* context, ParallelExecutor&) const override {
    ABSL_RETURN_IF_ERROR(CheckAttrs());
    const int table_count = table_names_.size();
    // Receives the old tables. Declared before the locks, so that they are freed after unlocking.
    std::vector<Replacement> replacements(table_count);
    for (int t = 0; t < table_count; ++t) {
      ABSL_RETURN_IF_ERROR(PrepareReplacement(context, t, replacements[t]));
    }
    const std::vector<int> keys_inputs = GetKeysInputIndices(table_count);
    std::shared_ptr<TableLease> lease;
    ABSL_RETURN_IF_ERROR(AcquireLease(context, keys_inputs, TableLease::kRenumber, &lease));
    LockedInputs locked_inputs(LockedInputs::kWrite);
    ABSL_RETURN_IF_ERROR(
        locked_inputs.Lock(context, MakeIndexRange(0, variable_count_ + float_rows_count_)));
    for (int i = 0; i < variable_count_; ++i) {
      const Tensor& value = replacements[i / kTableVariableCount].tensors[i % kTableVariableCount];
      ABSL_RETURN_IF_ERROR(CheckReplacement(value, locked_inputs[i], i));
    }
    std::vector<Tensor> empty_rows;
    for (int t = 0; t < float_rows_count_; ++t) {
      const Tensor& rows = locked_inputs[variable_count_ + t];
      TSO_REQUIRE(rows.dims() == 2, "float_rows[", t, "] must be a matrix, got ",
                  DescribeTensor(rows));
      empty_rows.emplace_back(rows.dtype(), tensorflow::TensorShape({0, rows.dim_size(1)}));
    }
    for (const int input : keys_inputs) {
      TableState& state = TableState::Get(locked_inputs.variable(input));
      if (state.keys.tensor) state.versions.Retire(GetKeyEntries(*state.keys.tensor));
    }

    for (int t = 0; t < table_count; ++t) {
      const int first_input = t * kTableVariableCount;
      for (int i = 0; i < kTableVariableCount; ++i) {
        std::swap(*locked_inputs.variable(first_input + i)->tensor(), replacements[t].tensors[i]);
      }
      TableState& state = TableState::Get(locked_inputs.variable(first_input + kKeys));
      std::swap(state.keys, replacements[t].state.keys);
      std::swap(state.candidates, replacements[t].state.candidates);
      if (float_rows_count_ == 0 || state.quantized_rows) continue;
      std::swap(*locked_inputs.variable(variable_count_ + t)->tensor(), empty_rows[t]);
      state.quantized_rows = context->input(first_input + kRows);
      state.bits = bits_;
    }
    return absl::OkStatus();
  }

  const std::vector<std::string> table_names_;
  const int variable_count_, float_rows_count_, bits_;
  const bool verifies_digest_;
};

class ReplaceSlotsKernel : public Kernel {
 public:
  explicit ReplaceSlotsKernel(OpKernelConstruction* context)
      : Kernel(context), slot_count_(GetAttr<int>(context, "N")) {}

 private:
  Status Run(OpKernelContext* context, ParallelExecutor&) const override {
    TSO_REQUIRE(num_inputs() == 1 + 2 * slot_count_, "values must have N = ", slot_count_,
                " entries, got ", num_inputs() - 1 - slot_count_);
    const auto get_value = [&](int i) -> const Tensor& {
      return context->input(1 + slot_count_ + i);
    };
    std::shared_ptr<TableLease> lease;
    ABSL_RETURN_IF_ERROR(AcquireLease(context, {0}, TableLease::kRenumber, &lease));
    LockedInputs locked_inputs(LockedInputs::kWrite);
    ABSL_RETURN_IF_ERROR(locked_inputs.Lock(context, MakeIndexRange(1, slot_count_)));
    for (int i = 0; i < slot_count_; ++i) {
      ABSL_RETURN_IF_ERROR(CheckReplacement(get_value(i), locked_inputs[i], i));
    }
    for (int i = 0; i < slot_count_; ++i) *locked_inputs.variable(i)->tensor() = get_value(i);
    return absl::OkStatus();
  }

  const int slot_count_;
};

TSO_REGISTER_KERNEL("SparseOps>SnapshotVariables", SnapshotVariablesKernel);
TSO_REGISTER_KERNEL("SparseOps>ReplaceTables", ReplaceTablesKernel);
TSO_REGISTER_KERNEL("SparseOps>ReplaceSlots", ReplaceSlotsKernel);

}  // namespace
}  // namespace tso
