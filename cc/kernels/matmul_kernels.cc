#include "cc/core/sparse/sparse_matmul.h"

#include "cc/core/base/array_ops.h"
#include "cc/kernels/common/deferred_gradient.h"
#include "cc/kernels/common/input_checks.h"
#include "cc/kernels/common/locked_inputs.h"

namespace tso {
namespace {

enum class MatMulOutput {
  kProduct,
  kRows,      // The rows of the product for which A has entries.
  kDeferred,  // The same rows as a deferred gradient.
};

// Implements the four matmul ops, which differ only in their attrs and their output.
template <MatMulOutput kOutput>
class MatMulKernel : public Kernel {
 public:
  explicit MatMulKernel(OpKernelConstruction* context)
      : Kernel(context),
        type_(GetAttr<DataType>(context, "T")),
        is_binary_(!context->HasAttr("binary") || GetAttr<bool>(context, "binary")),
        adjoint_a_(GetAttr<bool>(context, "adjoint_a")),
        adjoint_b_(context->HasAttr("adjoint_b") && GetAttr<bool>(context, "adjoint_b")),
        saves_rows_(context->HasAttr("num_rows") && GetAttr<int>(context, "num_rows") > 0) {
    OP_REQUIRES(context, !saves_rows_ || GetAttr<int>(context, "num_rows") == 1,
                absl::InvalidArgumentError(absl::StrCat("num_rows must be 0 or 1, got ",
                                                        GetAttr<int>(context, "num_rows"))));
  }

 private:
  Status Run(OpKernelContext* context, ParallelExecutor& executor) const override {
    std::array<Index, 2> a_shape;
    ABSL_RETURN_IF_ERROR(ReadMatrixShape(context->input(2), "a_shape", &a_shape));
    CheckedCoordinates entries;
    ABSL_RETURN_IF_ERROR(entries.Read(executor, context->input(0), "a_indices", a_shape));
    const Tensor& values = context->input(1);
    TSO_REQUIRE(values.dims() == 1 && values.dim_size(0) == entries.count,
                "a_values must have shape [", entries.count,
                "], one for each row of a_indices, got ", DescribeTensor(values));
    TSO_REQUIRE(is_binary_ || values.dtype() == type_, "a_values must have the type of b, ",
                tensorflow::DataTypeString(type_), ", got ", DescribeTensor(values));

    LockedInputs locked_inputs(LockedInputs::kRead);
    ABSL_RETURN_IF_ERROR(locked_inputs.Lock(context, {3}));
    const Tensor& b = locked_inputs[0];
    ABSL_RETURN_IF_ERROR(CheckMatrix(b, "b", type_));
    const int row_axis = adjoint_a_, column_axis = !adjoint_a_;
    TSO_REQUIRE(a_shape[column_axis] == b.dim_size(adjoint_b_), "inner dimensions differ: a_shape[",
                column_axis, "] = ", a_shape[column_axis], " but b is ", DescribeTensor(b));
    const Index width = b.dim_size(!adjoint_b_), component_count = GetComponentCount(type_);
    if (width > std::numeric_limits<Index>::max() / 16) throw std::bad_alloc();

    AlignedBuffer float_values;
    const SparseMatrix a{a_shape[row_axis],
                         entries.count,
                         entries.as_column(row_axis),
                         entries.as_column(column_axis),
                         entries.summaries[row_axis].sorted,
                         is_binary_ ? Weights{} : MakeWeights(executor, values, &float_values)};
    const DenseMatrix dense{AsMatrixView(b), width * component_count, component_count == 2,
                            adjoint_b_};
    if (kOutput == MatMulOutput::kDeferred) {
      SetDeferredOutput(context, 0, MatMulRows(executor, a, dense), std::make_shared<Tensor>(b));
      return absl::OkStatus();
    }
    if (kOutput == MatMulOutput::kProduct) {
      ABSL_RETURN_IF_ERROR(SetOutput(context, 0, MatMul(executor, a, dense), {a.row_count, width}));
      if (!saves_rows_ || !context->output_required(1)) return absl::OkStatus();
      return SetOutput(context, 1, GatherOperandRows(executor, b, a.columns.column, a.entry_count),
                       {a.entry_count, width});
    }
    KeyedSums rows = ComputeSums(executor, MatMulRows(executor, a, dense), dense.rows.type);
    ABSL_RETURN_IF_ERROR(SetOutput(context, 0, std::move(rows.keys), {rows.count}));
    return SetOutput(context, 1, std::move(rows.sums), {rows.count, width});
  }

  // Gathers the rows (with adjoint_b, the columns) of `b` at `ids`, for the gradient of a_values.
  AlignedBuffer GatherOperandRows(ParallelExecutor& executor, const Tensor& b, IndexColumn ids,
                                  Index count) const {
    if (!adjoint_b_) return GatherRows(executor, AsMatrixView(b), b.dim_size(0), ids, count);
    return GatherColumns(executor, b.data(), tensorflow::DataTypeSize(type_), b.dim_size(0),
                         b.dim_size(1), ids, count);
  }

  // Half-precision `values` are converted into `float_values`, which must outlive the result.
  Weights MakeWeights(ParallelExecutor& executor, const Tensor& values,
                      AlignedBuffer* float_values) const {
    const MatrixView rows = AsMatrixView(values);
    if (IsHalfPrecision(rows.type)) {
      *float_values = ConvertToFloat(executor, rows, values.NumElements());
      return {Weights::kReal, float_values->raw_data(), sizeof(float)};
    }
    const Weights::Kind complex_kind = adjoint_a_ ? Weights::kConjugate : Weights::kComplex;
    return {GetComponentCount(type_) == 2 ? complex_kind : Weights::kReal, rows.data,
            tensorflow::DataTypeSize(type_)};
  }

  const DataType type_;
  const bool is_binary_, adjoint_a_, adjoint_b_, saves_rows_;
};

class SampledDotsKernel : public Kernel {
 public:
  explicit SampledDotsKernel(OpKernelConstruction* context)
      : Kernel(context), swap_indices_(GetAttr<bool>(context, "swap_indices")) {}

 private:
  Status Run(OpKernelContext* context, ParallelExecutor& executor) const override {
    LockedInputs locked_inputs(LockedInputs::kRead);
    ABSL_RETURN_IF_ERROR(locked_inputs.Lock(context, {1, 2}));
    const Tensor &left = locked_inputs[0], &right = locked_inputs[1];
    ABSL_RETURN_IF_ERROR(CheckMatrix(left, "left", left.dtype()));
    ABSL_RETURN_IF_ERROR(CheckMatrix(right, "right", left.dtype()));
    TSO_REQUIRE(left.dim_size(1) == right.dim_size(1),
                "left and right must have the same number of columns, got ", DescribeTensor(left),
                " and ", DescribeTensor(right));
    CheckedCoordinates entries;
    ABSL_RETURN_IF_ERROR(entries.Read(
        executor, context->input(0), "indices",
        {locked_inputs[swap_indices_].dim_size(0), locked_inputs[!swap_indices_].dim_size(0)}));
    AlignedBuffer dots =
        ComputeSampledDots(executor, AsMatrixView(left), entries.as_column(swap_indices_).column,
                           AsMatrixView(right), entries.as_column(!swap_indices_).column,
                           entries.count, GetRowWidth(left), ToCoreType(left.dtype()));
    return SetOutput(context, 0, std::move(dots), {entries.count});
  }

  const bool swap_indices_;
};

TSO_REGISTER_KERNEL("BinarySparseTensorDenseMatMul", MatMulKernel<MatMulOutput::kProduct>);
TSO_REGISTER_KERNEL("SparseOps>SparseDenseMatMul", MatMulKernel<MatMulOutput::kProduct>);
TSO_REGISTER_KERNEL("SparseOps>SparseDenseMatMulRows", MatMulKernel<MatMulOutput::kRows>);
TSO_REGISTER_KERNEL("SparseOps>DeferredMatMulRows", MatMulKernel<MatMulOutput::kDeferred>);
TSO_REGISTER_KERNEL("SparseOps>SampledDots", SampledDotsKernel);

}  // namespace
}  // namespace tso
