// Memory that can be resized without copying.
#ifndef TSO_CORE_BASE_MAPPED_BUFFER_H_
#define TSO_CORE_BASE_MAPPED_BUFFER_H_

#include <cstddef>
#include <utility>

namespace tso {

// An anonymous, zero-initialized memory mapping. Pages use no physical memory until accessed.
class MappedBuffer {
 public:
  MappedBuffer() = default;
  MappedBuffer(MappedBuffer&& other) noexcept { *this = std::move(other); }
  MappedBuffer& operator=(MappedBuffer&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(capacity_, other.capacity_);
    return *this;
  }
  ~MappedBuffer();

  // Grows the capacity to at least `bytes`. Preserves the contents, but may change raw_data(). If
  // it throws std::bad_alloc, the buffer is unchanged.
  void Reserve(size_t bytes);

  void* raw_data() const { return data_; }
  size_t capacity() const { return capacity_; }

 private:
  void* data_ = nullptr;
  size_t capacity_ = 0;
};

// Releases the physical pages that lie entirely within [data, data + bytes), discarding their
// contents. The range need not belong to a MappedBuffer.
void DiscardPages(void* data, size_t bytes);

}  // namespace tso

#endif  // TSO_CORE_BASE_MAPPED_BUFFER_H_
