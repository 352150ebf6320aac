// The base class of the kernels that operate on dynamic tables.
#ifndef TSO_KERNELS_DYNAMIC_TABLE_KERNELS_H_
#define TSO_KERNELS_DYNAMIC_TABLE_KERNELS_H_

#include "cc/kernels/dynamic/locked_table.h"

namespace tso {

// Returns the input index of the `keys` variable of each of the first `table_count` tables.
std::vector<int> GetKeysInputIndices(int table_count);

// Acquires a lease on the tables whose `keys` variables are at the input indices `keys_inputs`.
Status AcquireLease(OpKernelContext* context, absl::Span<const int> keys_inputs,
                    TableLease::Purpose purpose, std::shared_ptr<TableLease>* lease);

// An op whose first input is `tables`.
class DynamicKernel : public Kernel {
 public:
  // `extra_variable_count` variables follow the tables among the inputs, and are locked with them.
  explicit DynamicKernel(OpKernelConstruction* context, int extra_variable_count = 0);

 protected:
  struct CallState {
    CallState(OpKernelContext* kernel_context, LockedInputs::Access access, size_t table_count)
        : context(kernel_context), locked_inputs(access), tables(table_count) {}

    int table_input_count() const { return tables.size() * kTableVariableCount; }
    // For input() and variable(), `i` is relative to the first input after the tables.
    const Tensor& input(int i) const { return context->input(table_input_count() + i); }
    Tensor* variable(int i) const {
      return locked_inputs.variable(table_input_count() + i)->tensor();
    }

    template <class T>
    Status ReadScalar(int i, std::string_view name, T* value) const {
      TSO_REQUIRE(input(i).dims() == 0, name, " must be a scalar, got ", DescribeTensor(input(i)));
      *value = input(i).scalar<T>()();
      return absl::OkStatus();
    }

    OpKernelContext* const context;
    // Declared in the order of acquisition, so that they are released in reverse order.
    std::shared_ptr<TableLease> lease;
    LockedInputs locked_inputs;
    std::vector<LockedTable> tables;
  };

  const std::vector<std::string> table_names_;

 private:
  virtual std::optional<TableLease::Purpose> GetLeasePurpose() const { return {}; }
  virtual LockedInputs::Access GetAccess(OpKernelContext*) const { return LockedInputs::kWrite; }
  // Runs once the tables are locked and open.
  virtual Status RunLocked(ParallelExecutor& executor, CallState& call) const = 0;

  Status Run(OpKernelContext* context, ParallelExecutor& executor) const final;

  const int extra_variable_count_;
};

}  // namespace tso

#endif  // TSO_KERNELS_DYNAMIC_TABLE_KERNELS_H_
