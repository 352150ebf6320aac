#include "cc/core/base/array_ops.h"
#include "cc/core/sparse/pool.h"
#include "cc/kernels/common/input_checks.h"

namespace tso {
namespace {

class SumDuplicatesKernel : public Kernel {
 public:
  using Kernel::Kernel;

 private:
  Status Run(OpKernelContext* context, ParallelExecutor& executor) const override {
    const Tensor &indices = context->input(0), &values = context->input(1);
    const Tensor& row_count = context->input(2);
    TSO_REQUIRE(row_count.dims() == 0 && row_count.scalar<Index>()() >= 0,
                "height must be a non-negative scalar, got ", row_count.DebugString());
    CheckedIds ids;
    ABSL_RETURN_IF_ERROR(ids.Read(executor, indices, "indices", row_count.scalar<Index>()()));
    TSO_REQUIRE(values.dims() >= 1 && values.dim_size(0) == ids.count, "values must have ",
                ids.count, " slices, one for each index, got ", DescribeTensor(values));
    const DataType type = context->expected_output_dtype(1);
    TSO_REQUIRE(type == values.dtype() ||
                    (type == tensorflow::DT_FLOAT && IsHalfPrecision(ToCoreType(values.dtype()))),
                "Tsum must be the type of values, or float32 for half precision, got Tsum = ",
                tensorflow::DataTypeString(type), " and values ", DescribeTensor(values));

    if (ids.summary.strictly_increasing && type == values.dtype()) {
      context->set_output(0, indices);
      context->set_output(1, values);
      return absl::OkStatus();
    }
    KeyedSums rows = ComputeSums(executor,
                                 {AsMatrixView(values), GetRowWidth(values),
                                  SegmentByKey(executor, ids.count, ids.as_column())},
                                 ToCoreType(type));
    ABSL_RETURN_IF_ERROR(SetIdsOutput(context, 0, std::move(rows.keys), rows.count));
    return SetOutput(context, 1, std::move(rows.sums), GetShapeWithRowCount(values, rows.count));
  }
};

class SumOfSquaresKernel : public Kernel {
 public:
  using Kernel::Kernel;

 private:
  Status Run(OpKernelContext* context, ParallelExecutor& executor) const override {
    const Tensor& values = context->input(0);
    context->set_output(
        0, Tensor(ComputeSumOfSquares(executor, AsMatrixView(values), values.NumElements())));
    return absl::OkStatus();
  }
};

TSO_REGISTER_KERNEL("SparseOps>SumDuplicates", SumDuplicatesKernel);
TSO_REGISTER_KERNEL("SparseOps>SumOfSquares", SumOfSquaresKernel);

}  // namespace
}  // namespace tso
