#include "cc/kernels/common/input_checks.h"

#include <cmath>

#include "absl/strings/str_join.h"

namespace tso {

double GetElementAsDouble(const Tensor& tensor, Index i) {
  switch (tensor.dtype()) {
    case tensorflow::DT_HALF:
      return static_cast<float>(tensor.unaligned_flat<Eigen::half>()(i));
    case tensorflow::DT_BFLOAT16:
      return static_cast<float>(tensor.unaligned_flat<Eigen::bfloat16>()(i));
    case tensorflow::DT_FLOAT:
      return tensor.unaligned_flat<float>()(i);
    default:
      return tensor.unaligned_flat<double>()(i);
  }
}

Status ReadScalar(const Tensor& tensor, std::string_view name, double* value) {
  TSO_REQUIRE(tensor.dims() == 0, name, " must be a scalar, got ", DescribeTensor(tensor));
  *value = GetElementAsDouble(tensor, 0);
  return absl::OkStatus();
}

Status ReadNonNegativeScalar(const Tensor& tensor, std::string_view name, double* value,
                             double max_value) {
  ABSL_RETURN_IF_ERROR(ReadScalar(tensor, name, value));
  return CheckNonNegative(*value, name, max_value);
}

Status CheckNonNegative(double value, std::string_view name, double max_value) {
  TSO_REQUIRE(std::isfinite(value) && 0 <= value && value <= max_value, name, " = ", value,
              " is not in [0, ", max_value, std::isfinite(max_value) ? "]" : ")");
  return absl::OkStatus();
}

Status CheckFloating(const Tensor& tensor, std::string_view name) {
  const DataType type = tensor.dtype();
  TSO_REQUIRE(type == tensorflow::DT_FLOAT || type == tensorflow::DT_DOUBLE ||
                  type == tensorflow::DT_HALF || type == tensorflow::DT_BFLOAT16,
              name, " must be float16, bfloat16, float32 or float64, got ", DescribeTensor(tensor));
  return absl::OkStatus();
}

Status CheckMatrix(const Tensor& tensor, std::string_view name, DataType type) {
  TSO_REQUIRE(tensor.dims() == 2 && tensor.dtype() == type, name, " must be a matrix of ",
              tensorflow::DataTypeString(type), ", got ", DescribeTensor(tensor));
  return absl::OkStatus();
}

Status CheckMatchesVariable(const Tensor& tensor, std::string_view name, const Tensor& variable,
                            absl::Span<const Index> shape) {
  const bool is_half_precision = IsHalfPrecision(ToCoreType(variable.dtype()));
  TSO_REQUIRE(tensor.dtype() == variable.dtype() ||
                  (is_half_precision && tensor.dtype() == tensorflow::DT_FLOAT),
              name, " must have the type of its variable, ", DescribeTensor(variable),
              is_half_precision ? ", or float32" : "", ", got ", DescribeTensor(tensor));
  TSO_REQUIRE(absl::MakeConstSpan(tensor.shape().dim_sizes()) == shape, name, " must have shape [",
              absl::StrJoin(shape, ","), "] for a variable ", DescribeTensor(variable), ", got ",
              DescribeTensor(tensor));
  return absl::OkStatus();
}

Status CheckedIds::Read(ParallelExecutor& executor, const Tensor& tensor, std::string_view name,
                        Index limit) {
  TSO_REQUIRE(tensor.dims() == 1, name, " must be a vector, got ", DescribeTensor(tensor));
  return ReadFlat(executor, tensor, name, limit);
}

Status CheckedIds::ReadFlat(ParallelExecutor& executor, const Tensor& tensor, std::string_view name,
                            Index limit) {
  count = tensor.NumElements();
  ids = Int64Ids(executor, AsMatrixView(tensor), count);
  summary = SummarizeIds(executor, ids.data(), count, limit);
  if (summary.in_range) return absl::OkStatus();
  for (Index i = 0; i < count; ++i) {
    const Index id = ids.data()[i];
    TSO_REQUIRE(0 <= id && id < limit, name, "[", i, "] = ", id, " is not in [0, ", limit, ")");
  }
  return absl::OkStatus();
}

Status SetIdsOutput(OpKernelContext* context, int index, Buffer<Index> ids, Index count) {
  if (context->expected_output_dtype(index) == tensorflow::DT_INT64) {
    return SetOutput(context, index, std::move(ids), {count});
  }
  Buffer<int32_t> int32_ids(count);
  std::copy_n(ids.data(), count, int32_ids.data());
  return SetOutput(context, index, std::move(int32_ids), {count});
}

Status CheckGradient(ParallelExecutor& executor, const Tensor& gradient, const Tensor* indices,
                     std::string_view name, const Tensor& variable, CheckedIds* ids) {
  if (indices == nullptr) {
    return CheckMatchesVariable(gradient, name, variable, variable.shape().dim_sizes());
  }
  TSO_REQUIRE(variable.dims() >= 1,
              "indices requires a variable of rank 1 or higher, got a scalar variable, ",
              DescribeTensor(variable));
  ABSL_RETURN_IF_ERROR(ids->Read(executor, *indices, "indices", variable.dim_size(0)));
  return CheckMatchesVariable(gradient, name, variable, GetShapeWithRowCount(variable, ids->count));
}

Status CheckedCoordinates::Read(ParallelExecutor& executor, const Tensor& tensor,
                                std::string_view name, std::array<Index, 2> shape) {
  TSO_REQUIRE(tensor.dims() == 2 && tensor.dim_size(1) == 2, name, " must have shape [n,2], got ",
              DescribeTensor(tensor));
  count = tensor.dim_size(0);
  coordinates = Int64Ids(executor, AsMatrixView(tensor), 2 * count);
  summaries = SummarizeCoordinates(executor, coordinates.data(), count, shape);
  if (summaries[0].in_range && summaries[1].in_range) return absl::OkStatus();
  for (Index i = 0; i < 2 * count; ++i) {
    const Index id = coordinates.data()[i], limit = shape[i % 2];
    TSO_REQUIRE(0 <= id && id < limit, name, "[", i / 2, ",", i % 2, "] = ", id, " is not in [0, ",
                limit, ")");
  }
  return absl::OkStatus();
}

Status ReadMatrixShape(const Tensor& tensor, std::string_view name, std::array<Index, 2>* shape) {
  TSO_REQUIRE(
      tensor.dtype() == tensorflow::DT_INT64 && tensor.dims() == 1 && tensor.dim_size(0) == 2, name,
      " must be an int64 vector of 2 dimension sizes, got ", DescribeTensor(tensor));
  for (int axis = 0; axis < 2; ++axis) {
    (*shape)[axis] = tensor.unaligned_flat<Index>()(axis);
    TSO_REQUIRE((*shape)[axis] >= 0, name, "[", axis, "] = ", (*shape)[axis],
                " must not be negative");
  }
  return absl::OkStatus();
}

}  // namespace tso
