// The base classes of the bag kernels, which read the tables, the features and the output layout.
#ifndef TSO_KERNELS_EMBEDDING_BAG_KERNELS_H_
#define TSO_KERNELS_EMBEDDING_BAG_KERNELS_H_

#include "cc/kernels/common/bag_reader.h"
#include "cc/kernels/common/locked_inputs.h"

namespace tso {

class BagsKernel : public Kernel {
 public:
  explicit BagsKernel(OpKernelConstruction* context);

 protected:
  // The output index and the first column of a feature's pooled rows.
  struct OutputLocation {
    int output;
    Index column;
  };

  struct CallState {
    LockedInputs tables{LockedInputs::kRead};  // A backward op may get only the shapes.
    std::vector<int> bits;                     // For each table: 4 or 8 if it is quantized, else 0.
    std::vector<const Tensor*> ids;            // For each feature.
    std::vector<TableSpec> table_specs;
    std::vector<BagReader> readers;
    std::vector<OutputLocation> output_locations;
    std::vector<std::array<Index, 2>> shapes;  // The shapes of the pooled outputs.
  };

  // Reads the bags of each of `features`, and then calls `callback` for it. Returns the first error
  // in the order of `features`.
  static Status ForEachFeature(ParallelExecutor& executor, CallState& call,
                               absl::Span<const int> features,
                               absl::FunctionRef<Status(ParallelExecutor&, int)> callback);

  MatrixView GetTableView(const CallState& call, int feature) const {
    const int table = spec_.features[feature].table;
    return {call.table_specs[table].type, call.tables[table].data(),
            GetRowWidth(call.tables[table])};
  }

  // Locks the tables. An override may change `call.bits` and `call.ids`, which are initialized from
  // the attrs and inputs.
  virtual Status LockTables(OpKernelContext* context, ParallelExecutor& executor,
                            CallState& call) const;

  // Sets the remaining fields of `call` from the locked tables, and validates all shapes. May be
  // called more than once.
  Status ReadShapes(OpKernelContext* context, CallState& call) const;

  const DataType type_;
  const DType pooled_type_;
  BagFeatures spec_;

 private:
  // Runs once the tables are locked and all shapes are checked.
  virtual Status RunLocked(OpKernelContext* context, ParallelExecutor& executor,
                           CallState& call) const = 0;

  Status Run(OpKernelContext* context, ParallelExecutor& executor) const final;
};

class BagsForwardKernel : public BagsKernel {
 public:
  explicit BagsForwardKernel(OpKernelConstruction* context);

 private:
  Status RunLocked(OpKernelContext* context, ParallelExecutor& executor,
                   CallState& call) const final;
  // Sets the outputs that the backward ops read, if the graph uses them.
  Status SaveForBackward(OpKernelContext* context, ParallelExecutor& executor,
                         const CallState& call) const;

  BagSavedOutputs saved_outputs_;
};

}  // namespace tso

#endif  // TSO_KERNELS_EMBEDDING_BAG_KERNELS_H_
