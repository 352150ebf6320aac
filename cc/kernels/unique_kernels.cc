#include "cc/kernels/unique_kernels.h"

#include "cc/core/base/array_ops.h"
#include "cc/core/unique/unique.h"

namespace tso {
namespace {

int GetMantissaBits(DataType type) {
  switch (type) {
    case tensorflow::DT_DOUBLE:
      return 52;
    case tensorflow::DT_FLOAT:
      return 23;
    case tensorflow::DT_HALF:
      return 10;
    default:  // DT_BFLOAT16
      return 7;
  }
}

NumericArray AsNumericArray(const Tensor& x) {
  const DataType type = x.dtype();
  const int element_size = tensorflow::DataTypeSize(type);
  if (tensorflow::DataTypeIsFloating(type)) {
    return {x.data(), element_size, NumericArray::kFloat, GetMantissaBits(type)};
  }
  return {x.data(), element_size,
          tensorflow::DataTypeIsSigned(type) ? NumericArray::kSigned : NumericArray::kUnsigned};
}

template <class Id>
Status ComputeUnique(OpKernelContext* context, ParallelExecutor& executor, bool sorted,
                     int batch_dims) {
  const Tensor& x = context->input(0);
  TSO_REQUIRE(x.dims() - 1 == batch_dims,
              "x must have rank batch_dims + 1 = ", Index{batch_dims} + 1, ", got ",
              DescribeTensor(x));
  const Index row_length = x.dim_size(batch_dims);
  TSO_REQUIRE(row_length <= std::numeric_limits<Id>::max(), "x has rows of ", row_length,
              " elements, which exceeds the range of out_idx = int32; use out_idx = int64");
  __int128_t row_count = 1;
  for (int axis = 0; axis < batch_dims; ++axis) {
    row_count = std::min<__int128_t>(row_count * x.dim_size(axis), Index{1} << 62);
  }

  Buffer<Id> ids(x.NumElements());
  UniqueResult<Id> result{static_cast<Index>(row_count), row_length, ids.data()};
  const auto find_unique = [&](const auto& values) {
    FindUnique(executor, values, result);
    if (sorted) SortUnique(executor, values, result);
  };
  if (x.dtype() == tensorflow::DT_STRING) {
    const auto* strings = static_cast<const tensorflow::tstring*>(x.data());
    find_unique(StringReader([strings](Index i) { return std::string_view(strings[i]); }));
    Tensor* y;
    ABSL_RETURN_IF_ERROR(context->allocate_output(0, {result.unique_count()}, &y));
    executor.ParallelFor(result.unique_count(), kMinElementsPerTask / 8,
                         [&](Index begin, Index end) {
                           auto* output = static_cast<tensorflow::tstring*>(y->data());
                           for (Index i = begin; i < end; ++i) {
                             output[i] = std::string_view(strings[result.first_positions[i]]);
                           }
                         });
  } else {
    const NumericArray array = AsNumericArray(x);
    find_unique(array);
    AlignedBuffer y = GatherElements(executor, array.data, array.element_size,
                                     result.first_positions.data(), result.unique_count());
    ABSL_RETURN_IF_ERROR(SetOutput(context, 0, std::move(y), {result.unique_count()}));
  }
  if (context->num_outputs() > 2) {
    ABSL_RETURN_IF_ERROR(
        SetOutput(context, 2, CountOccurrences(executor, result), {result.unique_count()}));
  }
  if (context->num_outputs() > 3) {
    ABSL_RETURN_IF_ERROR(
        SetOutput(context, 3, std::move(result.row_splits), {result.row_count + 1}));
  }
  return SetOutput(context, 1, std::move(ids), x.shape().dim_sizes());
}

class UniqueKernel : public Kernel {
 public:
  explicit UniqueKernel(OpKernelConstruction* context)
      : Kernel(context),
        sorted_(GetAttr<bool>(context, "sorted")),
        batch_dims_(context->HasAttr("batch_dims") ? GetAttr<int>(context, "batch_dims") : 0) {}

 private:
  Status Run(OpKernelContext* context, ParallelExecutor& executor) const override {
    return RunUnique(context, executor, sorted_, batch_dims_);
  }

  const bool sorted_;
  const int batch_dims_;
};

TSO_REGISTER_KERNEL("SparseOps>Unique", UniqueKernel);
TSO_REGISTER_KERNEL("SparseOps>UniqueWithCounts", UniqueKernel);
TSO_REGISTER_KERNEL("SparseOps>UniqueByRow", UniqueKernel);

}  // namespace

Status RunUnique(OpKernelContext* context, ParallelExecutor& executor, bool sorted,
                 int batch_dims) {
  if (context->expected_output_dtype(1) == tensorflow::DT_INT32) {
    return ComputeUnique<int32_t>(context, executor, sorted, batch_dims);
  }
  return ComputeUnique<int64_t>(context, executor, sorted, batch_dims);
}

}  // namespace tso
