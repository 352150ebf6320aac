// A deferred gradient: a table's gradient whose sums ApplyUpdates computes as it updates the rows.
#ifndef TSO_KERNELS_COMMON_DEFERRED_GRADIENT_H_
#define TSO_KERNELS_COMMON_DEFERRED_GRADIENT_H_

#include <memory>

#include "cc/core/sparse/pool.h"
#include "cc/kernels/common/kernel.h"

namespace tso {

// Sets output `index` to MakeDeferredTensor(sums, source).
void SetDeferredOutput(OpKernelContext* context, int index, PendingSums sums,
                       std::shared_ptr<const void> source);

// Wraps `sums` in a scalar variant tensor, which cannot be serialized. The tensor keeps a reference
// to `source`, which owns the rows to be summed.
Tensor MakeDeferredTensor(PendingSums sums, std::shared_ptr<const void> source);

// Returns the sums in `tensor`, or null if it is not a deferred gradient.
const PendingSums* FindDeferredSums(const Tensor& tensor);

// Reads the sums in `tensor`, which must be a deferred gradient that matches `variable`.
Status ReadDeferredSums(const Tensor& tensor, const Tensor& variable, const PendingSums** sums);

}  // namespace tso

#endif  // TSO_KERNELS_COMMON_DEFERRED_GRADIENT_H_
