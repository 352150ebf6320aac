#include "cc/core/sparse/quantized_rows.h"

#include "cc/kernels/common/input_checks.h"
#include "cc/kernels/common/locked_inputs.h"

namespace tso {
namespace {

class QuantizeRowsKernel : public Kernel {
 public:
  explicit QuantizeRowsKernel(OpKernelConstruction* context)
      : Kernel(context), bits_(GetAttr<int>(context, "bits")) {}

 private:
  Status Run(OpKernelContext* context, ParallelExecutor& executor) const override {
    TSO_REQUIRE(bits_ == 4 || bits_ == 8, "bits must be 4 or 8, got ", bits_);
    LockedInputs locked_inputs(LockedInputs::kRead);
    ABSL_RETURN_IF_ERROR(locked_inputs.Lock(context, {0}));
    const Tensor& table = locked_inputs[0];
    ABSL_RETURN_IF_ERROR(CheckFloating(table, "table"));
    TSO_REQUIRE(table.dims() == 2 && table.dim_size(1) > 0,
                "table must be a matrix with at least one column, got ", DescribeTensor(table));
    const DType type = GetQuantizedType(bits_);
    const Index row_count = table.dim_size(0), width = table.dim_size(1);
    if (width > kMaxTableWidth) throw std::bad_alloc();
    const Index bytes_per_row = GetQuantizedRowBytes(type, width);
    AlignedBuffer rows(row_count, bytes_per_row);
    const std::optional<Index> invalid_row = QuantizeRows(
        executor, AsMatrixView(table), row_count, width, {type, rows.raw_data(), bytes_per_row});
    TSO_REQUIRE(!invalid_row, "row ", *invalid_row, " of table cannot be quantized to int", bits_,
                ": its values must be finite, and ",
                bits_ == 8 ? "max - min must be finite in float32"
                           : "min and (max - min) / 15 must be in [-65504, 65504]");
    return SetOutput(context, 0, std::move(rows), {row_count, bytes_per_row});
  }

  const int bits_;
};

TSO_REGISTER_KERNEL("SparseOps>QuantizeRows", QuantizeRowsKernel);

}  // namespace
}  // namespace tso
