#include "cc/kernels/dynamic/resizable_tensor.h"

#include <cstring>

#include "cc/core/base/mapped_buffer.h"
#include "cc/kernels/common/owning_buffer.h"
#include "tensorflow/core/common_runtime/dma_helper.h"

namespace tso {
namespace {

using MappedTensorBuffer = OwningBuffer<MappedBuffer>;

MappedTensorBuffer* GetMappedBuffer(Tensor& tensor) {
  return dynamic_cast<MappedTensorBuffer*>(tensorflow::DMAHelper::buffer(&tensor));
}

// Copies `source` to `destination`. If `source` is not shared, discards its pages after each chunk,
// so that a loaded table is never resident twice.
void MoveValues(const Tensor& source, void* destination) {
  constexpr size_t kChunkBytes = size_t{16} << 20;
  const size_t total_bytes = source.TotalBytes();
  for (size_t offset = 0; offset < total_bytes; offset += kChunkBytes) {
    char* const chunk = static_cast<char*>(source.data()) + offset;
    const size_t chunk_bytes = std::min(kChunkBytes, total_bytes - offset);
    std::memcpy(static_cast<char*>(destination) + offset, chunk, chunk_bytes);
    if (source.RefCountIsOne()) DiscardPages(chunk, chunk_bytes);
  }
}

}  // namespace

Index ResizableTensor::bytes_per_row() const {
  return GetRowWidth(*tensor_) * tensorflow::DataTypeSize(tensor_->dtype());
}

void ResizableTensor::Reserve(Index row_count) {
  Tensor& tensor = *tensor_;
  Index required_bytes;
  if (__builtin_mul_overflow(std::max(row_count, tensor.dim_size(0)), bytes_per_row(),
                             &required_bytes)) {
    throw std::bad_alloc();
  }
  MappedTensorBuffer* const exclusive_buffer =
      tensor.RefCountIsOne() ? GetMappedBuffer(tensor) : nullptr;
  if (exclusive_buffer != nullptr &&
      size_t(required_bytes) <= exclusive_buffer->memory.capacity()) {
    return;
  }
  const auto move_to_reserved_memory = [&] {
    if (exclusive_buffer != nullptr) {
      exclusive_buffer->memory.Reserve(required_bytes);
      return std::move(exclusive_buffer->memory);
    }
    MappedBuffer new_memory;
    new_memory.Reserve(required_bytes);
    MoveValues(tensor, new_memory.raw_data());
    return new_memory;
  };
  // `new` allocates before its arguments are evaluated, so nothing can throw after the values move.
  tensor =
      Tensor(tensor.dtype(), tensor.shape(),
             BufferOwner(new MappedTensorBuffer(move_to_reserved_memory(), tensor.TotalBytes())));
}

void ResizableTensor::Resize(Index row_count) {
  Tensor& tensor = *tensor_;
  const Index removed_row_count = tensor.dim_size(0) - row_count;
  if (removed_row_count == 0) return;
  MappedTensorBuffer* const buffer = GetMappedBuffer(tensor);
  TSO_ASSERT(tensor.RefCountIsOne() &&
             size_t(row_count * bytes_per_row()) <= buffer->memory.capacity());
  if (removed_row_count > 0) {
    DiscardPages(GetRowAddress(row_count), removed_row_count * bytes_per_row());
  }
  tensorflow::TensorShape shape = tensor.shape();
  shape.set_dim(0, row_count);
  buffer->byte_count = row_count * bytes_per_row();
  buffer->Ref();
  tensor = Tensor(tensor.dtype(), std::move(shape), BufferOwner(buffer));
}

}  // namespace tso
