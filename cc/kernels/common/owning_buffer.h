// A TensorBuffer that owns memory allocated by this library.
#ifndef TSO_KERNELS_COMMON_OWNING_BUFFER_H_
#define TSO_KERNELS_COMMON_OWNING_BUFFER_H_

#include "tensorflow/core/framework/allocation_description.pb.h"
#include "tensorflow/core/framework/tensor.h"

namespace tso {

using BufferOwner = tsl::core::RefCountPtr<tensorflow::TensorBuffer>;

// `Memory` has a raw_data() method, like AlignedBuffer and MappedBuffer. The tensor uses its first
// `byte_count` bytes.
template <class Memory>
class OwningBuffer : public tensorflow::TensorBuffer {
 public:
  OwningBuffer(Memory owned_memory, size_t used_byte_count)
      : TensorBuffer(owned_memory.raw_data()),
        memory(std::move(owned_memory)),
        byte_count(used_byte_count) {}

  size_t size() const override { return byte_count; }
  TensorBuffer* root_buffer() override { return this; }
  void FillAllocationDescription(tensorflow::AllocationDescription* proto) const override {
    proto->set_requested_bytes(byte_count);
  }

  Memory memory;
  size_t byte_count;
};

}  // namespace tso

#endif  // TSO_KERNELS_COMMON_OWNING_BUFFER_H_
