// The base class of this library's OpKernels, and conversions between tensors and core views.
#ifndef TSO_KERNELS_COMMON_KERNEL_H_
#define TSO_KERNELS_COMMON_KERNEL_H_

#include <numeric>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "cc/core/base/aligned_buffer.h"
#include "cc/core/base/parallel_executor.h"
#include "tensorflow/core/framework/op_kernel.h"

// Returns InvalidArgument unless `condition` holds. The message is only built on failure.
#define TSO_REQUIRE(condition, ...) \
  if (ABSL_PREDICT_FALSE(!(condition))) return absl::InvalidArgumentError(absl::StrCat(__VA_ARGS__))

#define TSO_REGISTER_KERNEL(name, ...) \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tensorflow::DEVICE_CPU), __VA_ARGS__)

namespace tso {

using absl::Status;
using tensorflow::DataType;
using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;

// Passes Run a ParallelExecutor on the intra-op thread pool. Reports a failure to allocate memory
// or to start a thread as ResourceExhausted.
class Kernel : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* context) final;

 private:
  virtual Status Run(OpKernelContext* context, ParallelExecutor& executor) const = 0;
};

// Returns the value of attr `name`. If it is missing, sets an error status on `context`.
template <class T>
T GetAttr(OpKernelConstruction* context, const char* name) {
  T value{};
  if (const Status status = context->GetAttr(name, &value); !status.ok()) {
    context->SetStatus(status);
  }
  return value;
}

// Returns the DType of `type` or, if `type` is complex, of its components.
DType ToCoreType(DataType type);

// Returns 2 for a complex type, otherwise 1.
Index GetComponentCount(DataType type);

// Returns the number of real components in one slice along axis 0.
Index GetRowWidth(const Tensor& tensor);

// Returns a view of `tensor` with one row for each slice along axis 0.
MutableMatrixView AsMatrixView(const Tensor& tensor);

// Returns the type and shape for an error message, such as "float32 [2,3]".
std::string DescribeTensor(const Tensor& tensor);

// Returns a tensor that takes ownership of `buffer`.
Tensor MakeTensor(DataType type, const tensorflow::TensorShape& shape, AlignedBuffer buffer);

// Sets output `index` to a tensor that takes ownership of `buffer`, without a copy.
Status SetOutput(OpKernelContext* context, int index, AlignedBuffer buffer,
                 absl::Span<const Index> shape);

// Returns the dimensions of `tensor`, with dimension 0 replaced by `row_count`.
std::vector<Index> GetShapeWithRowCount(const Tensor& tensor, Index row_count);

// Returns the `count` consecutive indices that start at `begin`.
template <class Container = std::vector<int>>
Container MakeIndexRange(int begin, int count) {
  Container indices(count);
  std::iota(indices.begin(), indices.end(), begin);
  return indices;
}

}  // namespace tso

#endif  // TSO_KERNELS_COMMON_KERNEL_H_
