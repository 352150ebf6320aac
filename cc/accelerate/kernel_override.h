// The base class of the kernels that override TensorFlow's.
#ifndef TSO_ACCELERATE_KERNEL_OVERRIDE_H_
#define TSO_ACCELERATE_KERNEL_OVERRIDE_H_

#include <vector>

#include "cc/kernels/common/input_checks.h"

// Falls back to TensorFlow's kernel unless `condition` holds. A status without a message does not
// allocate.
#define TSO_FALL_BACK_UNLESS(condition) \
  if (!(condition)) return absl::CancelledError()

namespace tso {

// Runs the valid calls for which it is faster, and delegates all others to TensorFlow's kernel, the
// fallback. Errors, and any writes that precede them, are therefore the same as TensorFlow's.
class KernelOverride : public Kernel {
 public:
  explicit KernelOverride(OpKernelConstruction* context);

 private:
  Status Run(OpKernelContext* context, ParallelExecutor& executor) const final;

  // Any status except OK selects the fallback, and must be returned before the first write or
  // output.
  virtual Status TryRun(OpKernelContext* context, ParallelExecutor& executor) const = 0;

  tensorflow::OpKernel* fallback_kernel_ = nullptr;  // Shared by all nodes with the same attrs.
};

// An op to override, for the value types `types` and for int32 and int64 ids.
struct OverriddenOp {
  std::string name;
  tensorflow::OpKernel* (*create_kernel)(OpKernelConstruction*);
  std::vector<DataType> types = {tensorflow::DT_HALF, tensorflow::DT_BFLOAT16, tensorflow::DT_FLOAT,
                                 tensorflow::DT_DOUBLE};
};

template <class KernelClass>
tensorflow::OpKernel* CreateKernel(OpKernelConstruction* context) {
  return new KernelClass(context);
}

std::vector<OverriddenOp> GetRowOverrides();        // Ops that read or write rows by id.
std::vector<OverriddenOp> GetReductionOverrides();  // Ops that sum or count by key.

// Returns whether TensorFlow's simpler loop is faster for `row_count` rows of `width` elements.
inline bool IsBelowMinWork(Index row_count, Index width) {
  constexpr Index kMinElementCount = 4096, kOverheadPerRow = 8;
  return row_count < CeilDiv(kMinElementCount, width + kOverheadPerRow);
}

// Fails the call without the fallback, for input on which TensorFlow's kernel would abort.
template <class... Parts>
Status FailWithInvalidArgument(OpKernelContext* context, const Parts&... parts) {
  context->SetStatus(absl::InvalidArgumentError(absl::StrCat(parts...)));
  return absl::OkStatus();
}

// Reads an int32 or int64 scalar.
Status ReadInteger(const Tensor& tensor, Index* value);

// Appends to `shape` the dimensions `leading`, and then those of `tensor` from `axis` on.
Status ConcatenateShapes(absl::Span<const Index> leading, const Tensor& tensor, int axis,
                         tensorflow::TensorShape* shape);

// Records an access, so that a large input with a stable address, such as a variable's value, is
// promoted to huge pages.
void RecordTensorAccess(const Tensor& tensor);

}  // namespace tso

#endif  // TSO_ACCELERATE_KERNEL_OVERRIDE_H_
