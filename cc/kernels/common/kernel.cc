#include "cc/kernels/common/kernel.h"

#include <system_error>

#include "cc/kernels/common/owning_buffer.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/util/work_sharder.h"

#ifdef TSO_SCHEDULE_MODEL
#include "cc/schedule_model/kernel_simulation.h"
#endif

namespace tso {
namespace {

// Returns the Python name of `type`.
std::string GetTypeName(DataType type) {
  switch (type) {
    case tensorflow::DT_HALF:
      return "float16";
    case tensorflow::DT_FLOAT:
      return "float32";
    case tensorflow::DT_DOUBLE:
      return "float64";
    default:
      return tensorflow::DataTypeString(type);
  }
}

}  // namespace

void Kernel::Compute(OpKernelContext* context) {
  // The pool's threads flush denormals. The calling thread must too, or results would depend on
  // which thread ran each task.
  const tsl::port::ScopedFlushDenormal flush_denormals;
  const auto* pool = context->device()->tensorflow_cpu_worker_threads();
  ParallelExecutor executor(
      std::min(pool->num_threads, tensorflow::GetPerThreadMaxParallelism()),
      [pool](std::function<void()> task) { pool->workers->Schedule(std::move(task)); });
  try {
    const auto run_kernel = [&](ParallelExecutor& workers) {
      OP_REQUIRES_OK(context, Run(context, workers));
    };
#ifdef TSO_SCHEDULE_MODEL
    if (SimulateKernel(type_string_view(), run_kernel)) return;
#endif
    run_kernel(executor);
  } catch (const std::bad_alloc&) {
    context->SetStatus(absl::ResourceExhaustedError(
        absl::StrCat(type_string(),
                     " is out of memory: a buffer for these input shapes could not be allocated")));
  } catch (const std::system_error& error) {
    context->SetStatus(absl::ResourceExhaustedError(
        absl::StrCat(type_string(), " could not start a worker thread: ", error.what())));
  }
}

DType ToCoreType(DataType type) {
  switch (type) {
    case tensorflow::DT_HALF:
      return DType::kF16;
    case tensorflow::DT_BFLOAT16:
      return DType::kBF16;
    case tensorflow::DT_DOUBLE:
    case tensorflow::DT_COMPLEX128:
      return DType::kF64;
    case tensorflow::DT_INT32:
      return DType::kI32;
    case tensorflow::DT_INT64:
      return DType::kI64;
    default:
      return DType::kF32;
  }
}

Index GetComponentCount(DataType type) { return tensorflow::DataTypeIsComplex(type) ? 2 : 1; }

Index GetRowWidth(const Tensor& tensor) {
  // An empty tensor may have dimensions whose product overflows, as a count or in bytes.
  constexpr Index kMaxWidth = Index{1} << 56;
  __int128_t width = GetComponentCount(tensor.dtype());
  for (int axis = 1; axis < tensor.dims(); ++axis) {
    width = std::min<__int128_t>(width * tensor.dim_size(axis), kMaxWidth);
  }
  return width;
}

MutableMatrixView AsMatrixView(const Tensor& tensor) {
  return {ToCoreType(tensor.dtype()), tensor.data(), GetRowWidth(tensor)};
}

std::string DescribeTensor(const Tensor& tensor) {
  return absl::StrCat(GetTypeName(tensor.dtype()), " ", tensor.shape().DebugString());
}

Tensor MakeTensor(DataType type, const tensorflow::TensorShape& shape, AlignedBuffer buffer) {
  const size_t byte_count = shape.num_elements() * tensorflow::DataTypeSize(type);
  return Tensor(type, shape, BufferOwner(new OwningBuffer(std::move(buffer), byte_count)));
}

Status SetOutput(OpKernelContext* context, int index, AlignedBuffer buffer,
                 absl::Span<const Index> shape) {
  tensorflow::TensorShape tensor_shape;
  ABSL_RETURN_IF_ERROR(tensorflow::TensorShape::BuildTensorShape(shape, &tensor_shape));
  context->set_output(
      index, MakeTensor(context->expected_output_dtype(index), tensor_shape, std::move(buffer)));
  return absl::OkStatus();
}

std::vector<Index> GetShapeWithRowCount(const Tensor& tensor, Index row_count) {
  const auto dimensions = tensor.shape().dim_sizes();
  std::vector<Index> shape(dimensions.begin(), dimensions.end());
  shape[0] = row_count;
  return shape;
}

}  // namespace tso
