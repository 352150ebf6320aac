#include "cc/kernels/common/locked_inputs.h"

#include <cstring>

#include "cc/core/base/huge_pages.h"
#include "tensorflow/core/framework/resource_mgr.h"

namespace tso {
namespace {

const tensorflow::ResourceHandle& GetHandle(const Tensor& tensor) {
  return tensor.flat<tensorflow::ResourceHandle>()(0);
}

}  // namespace

Status FindVariable(OpKernelContext* context, const Tensor& handle, VariablePointer* variable) {
  TSO_REQUIRE(handle.NumElements() == 1,
              "a resource input must contain exactly 1 variable handle, got ",
              DescribeTensor(handle));
  const Status status = tensorflow::LookupResource(context, GetHandle(handle), variable);
  if (status.ok()) return status;
  return absl::FailedPreconditionError(
      absl::StrCat("variable ", GetHandle(handle).name(),
                   " is uninitialized, deleted or not on this device: ", status.message()));
}

void LockedInputs::Unlock() {
  for (const auto& [variable, access] : locks_) {
    if (access == kWrite) {
      variable->mu()->unlock();
    } else {
      variable->mu()->unlock_shared();
    }
  }
  locks_.clear();
  inputs_.clear();
}

Status LockedInputs::Lock(OpKernelContext* context, absl::Span<const int> inputs) {
  absl::InlinedVector<Request, 5> requests;
  for (const int index : inputs) requests.push_back({&context->input(index), access_});
  return LockEach(context, requests);
}

Status LockedInputs::LockEach(OpKernelContext* context, absl::Span<const Request> requests) {
  absl::InlinedVector<VariableLock, 5> locks;
  for (const auto& [input, access] : requests) {
    if (input->dtype() != tensorflow::DT_RESOURCE) {
      inputs_.push_back({input, nullptr});
      continue;
    }
    VariablePointer variable;
    ABSL_RETURN_IF_ERROR(FindVariable(context, *input, &variable));
    inputs_.push_back({variable->tensor(), variable.get()});
    locks.push_back({std::move(variable), access});
  }

  // Lock in address order, as TensorFlow's kernels do, to prevent deadlock.
  std::sort(locks.begin(), locks.end(),
            [](const auto& a, const auto& b) { return a.variable < b.variable; });
  for (size_t i = 1; i < locks.size(); ++i) {
    TSO_REQUIRE(locks[i - 1].variable != locks[i].variable ||
                    (locks[i - 1].access == kRead && locks[i].access == kRead),
                "the variable and its states must be distinct variables, got the same variable in "
                "two of the ",
                locks.size(), " resource inputs");
  }
  locks.erase(std::unique(locks.begin(), locks.end(),
                          [](const auto& a, const auto& b) { return a.variable == b.variable; }),
              locks.end());
  locks_ = std::move(locks);
  for (const auto& [variable, access] : locks_) {
    if (access == kWrite) {
      variable->mu()->lock();
    } else {
      variable->mu()->lock_shared();
    }
  }

  for (size_t i = 0; i < requests.size(); ++i) {
    const auto [tensor, variable] = inputs_[i];
    if (variable == nullptr) continue;
    const std::string& name = GetHandle(*requests[i].input).name();
    if (!variable->is_initialized || !tensor->IsInitialized()) {
      return absl::FailedPreconditionError(absl::StrCat("variable ", name, " is uninitialized"));
    }
    RecordTableAccess(std::hash<std::string>()(name) ^ std::hash<void*>()(variable), tensor->data(),
                      tensor->NumElements() * tensorflow::DataTypeSize(tensor->dtype()));
  }
  return absl::OkStatus();
}

Status LockedInputs::EnsureExclusiveBuffers(OpKernelContext* context) {
  for (const VariableLock& lock : locks_) {
    Tensor& tensor = *lock.variable->tensor();
    if (tensor.NumElements() == 0 || tensor.RefCountIsOne()) continue;
    Tensor copy;
    ABSL_RETURN_IF_ERROR(context->allocate_temp(tensor.dtype(), tensor.shape(), &copy));
    std::memcpy(copy.data(), tensor.data(), tensor.TotalBytes());
    tensor = std::move(copy);
  }
  return absl::OkStatus();
}

}  // namespace tso
