// Locked access to inputs that may be resource variables.
#ifndef TSO_KERNELS_COMMON_LOCKED_INPUTS_H_
#define TSO_KERNELS_COMMON_LOCKED_INPUTS_H_

#include "absl/container/inlined_vector.h"
#include "cc/kernels/common/kernel.h"
#include "tensorflow/core/framework/resource_var.h"

namespace tso {

using VariablePointer = tsl::core::RefCountPtr<tensorflow::Var>;

// Looks up the variable of the resource tensor `handle`, without locking it.
Status FindVariable(OpKernelContext* context, const Tensor& handle, VariablePointer* variable);

// Holds the locks of the inputs' variables until it is destroyed, and exposes their tensors without
// a copy. An input that is not a resource handle is exposed unchanged.
//
// Variables stay in copy-on-write mode. TensorFlow's sparse ops switch them to copy-on-read mode,
// in which every dense read copies the variable. A buffer is never moved or freed unless it is
// shared, because TensorFlow's slice assignment writes to it without holding the lock.
class LockedInputs {
 public:
  enum Access { kRead, kWrite };

  explicit LockedInputs(Access access) : access_(access) {}
  LockedInputs(const LockedInputs&) = delete;
  ~LockedInputs() { Unlock(); }

  // Locks the variables at the input indices `inputs`. No locks may be held yet. Variables that are
  // written must be distinct.
  Status Lock(OpKernelContext* context, absl::Span<const int> inputs);

  struct Request {
    const Tensor* input;
    Access access;
  };
  // Like Lock, with a separate access mode for each input.
  Status LockEach(OpKernelContext* context, absl::Span<const Request> requests);

  // Releases all locks, after which Lock may be called again.
  void Unlock();

  // The tensor of `inputs[i]`, as passed to Lock.
  const Tensor& operator[](size_t i) const { return *inputs_[i].tensor; }

  // The variable of `inputs[i]`, or null if that input is not a resource handle.
  tensorflow::Var* variable(size_t i) const { return inputs_[i].variable; }

  // Copies each variable's buffer if it is shared, so that tensors read earlier keep their values.
  // Invalidates pointers to the variables' data.
  Status EnsureExclusiveBuffers(OpKernelContext* context);

 private:
  struct ResolvedInput {
    const Tensor* tensor;
    tensorflow::Var* variable;
  };
  struct VariableLock {
    VariablePointer variable;
    Access access;
  };

  const Access access_;
  absl::InlinedVector<ResolvedInput, 5> inputs_;
  absl::InlinedVector<VariableLock, 5> locks_;
};

}  // namespace tso

#endif  // TSO_KERNELS_COMMON_LOCKED_INPUTS_H_
