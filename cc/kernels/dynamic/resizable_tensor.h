// A variable's tensor as a ResizableArray. The caller holds the variable's lock.
#ifndef TSO_KERNELS_DYNAMIC_RESIZABLE_TENSOR_H_
#define TSO_KERNELS_DYNAMIC_RESIZABLE_TENSOR_H_

#include "cc/core/dynamic/resizable_array.h"
#include "cc/kernels/common/kernel.h"

namespace tso {

// Reserve copies the buffer only if it is shared, as with a snapshot, or TensorFlow allocated it.
class ResizableTensor : public ResizableArray {
 public:
  explicit ResizableTensor(Tensor* tensor = nullptr) : tensor_(tensor) {}

  const Tensor& tensor() const { return *tensor_; }

  void* data() const override { return tensor_->data(); }
  Index row_count() const override { return tensor_->dim_size(0); }
  Index bytes_per_row() const override;
  void Reserve(Index row_count) override;
  void Resize(Index row_count) override;

 private:
  Tensor* tensor_;
};

}  // namespace tso

#endif  // TSO_KERNELS_DYNAMIC_RESIZABLE_TENSOR_H_
