// Input validation shared by the kernels. Each error message includes the parameter's `name`.
#ifndef TSO_KERNELS_COMMON_INPUT_CHECKS_H_
#define TSO_KERNELS_COMMON_INPUT_CHECKS_H_

#include <limits>

#include "cc/core/base/id_summary.h"
#include "cc/core/sparse/group_by_key.h"
#include "cc/kernels/common/kernel.h"

namespace tso {

inline constexpr double kUnbounded = std::numeric_limits<double>::infinity();

// A wider table is reported as out of memory, so that sizes in bytes cannot overflow.
inline constexpr Index kMaxTableWidth = Index{1} << 40;

// Reads a floating-point scalar.
Status ReadScalar(const Tensor& tensor, std::string_view name, double* value);

// Reads a floating-point scalar that must be finite and in [0, `max_value`].
Status ReadNonNegativeScalar(const Tensor& tensor, std::string_view name, double* value,
                             double max_value = kUnbounded);

Status CheckNonNegative(double value, std::string_view name, double max_value = kUnbounded);

// Returns element `i` of a floating-point tensor.
double GetElementAsDouble(const Tensor& tensor, Index i);

Status CheckFloating(const Tensor& tensor, std::string_view name);

Status CheckMatrix(const Tensor& tensor, std::string_view name, DataType type);

// `tensor` must have `shape`, and the type of `variable` or, if that is half precision, float32.
Status CheckMatchesVariable(const Tensor& tensor, std::string_view name, const Tensor& variable,
                            absl::Span<const Index> shape);

// A vector of ids, validated to be in [0, `limit`).
struct CheckedIds {
  Int64Ids ids;
  Index count = 0;
  IdSummary summary{};

  Status Read(ParallelExecutor& executor, const Tensor& tensor, std::string_view name, Index limit);
  // Like Read, for a tensor of any rank, which is treated as flattened.
  Status ReadFlat(ParallelExecutor& executor, const Tensor& tensor, std::string_view name,
                  Index limit);
  BoundedColumn as_column() const { return {{ids.data()}, summary.bits}; }
};

// Sets output `index`, of type int32 or int64, to the first `count` elements of `ids`.
Status SetIdsOutput(OpKernelContext* context, int index, Buffer<Index> ids, Index count);

// Validates a gradient of `variable`: dense if `indices` is null, and otherwise sparse, in which
// case it reads `indices` into `ids`.
Status CheckGradient(ParallelExecutor& executor, const Tensor& gradient, const Tensor* indices,
                     std::string_view name, const Tensor& variable, CheckedIds* ids);

// An [n, 2] matrix of coordinates, validated to be within `shape`.
struct CheckedCoordinates {
  Int64Ids coordinates;
  Index count = 0;
  std::array<IdSummary, 2> summaries{};

  Status Read(ParallelExecutor& executor, const Tensor& tensor, std::string_view name,
              std::array<Index, 2> shape);
  BoundedColumn as_column(int axis) const {
    const int offset = count > 0 ? axis : 0;  // An empty tensor may have no buffer.
    return {{coordinates.data() + offset, 2}, summaries[axis].bits};
  }
};

// Reads the dense shape of a sparse matrix.
Status ReadMatrixShape(const Tensor& tensor, std::string_view name, std::array<Index, 2>* shape);

}  // namespace tso

#endif  // TSO_KERNELS_COMMON_INPUT_CHECKS_H_
