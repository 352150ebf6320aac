// Owning buffers for temporary data and results.
#ifndef TSO_CORE_BASE_ALIGNED_BUFFER_H_
#define TSO_CORE_BASE_ALIGNED_BUFFER_H_

#include <utility>

#include "cc/core/base/types.h"

namespace tso {

// Uninitialized memory, aligned to a cache line. Large allocations are cached for reuse, because
// the page faults of a new allocation cost more than the computation on it.
class AlignedBuffer {
 public:
  AlignedBuffer() = default;
  // Throws std::bad_alloc if `count * element_size` bytes cannot be allocated.
  AlignedBuffer(Index count, Index element_size);
  AlignedBuffer(AlignedBuffer&& other) noexcept { *this = std::move(other); }
  AlignedBuffer& operator=(AlignedBuffer&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(capacity_, other.capacity_);
    return *this;
  }
  ~AlignedBuffer();

  void* raw_data() const { return data_; }

 private:
  void* data_ = nullptr;
  size_t capacity_ = 0;
};

// An AlignedBuffer of `count` elements of type T.
template <class T>
class Buffer : public AlignedBuffer {
 public:
  Buffer() = default;
  explicit Buffer(Index count) : AlignedBuffer(count, sizeof(T)) {}

  T* data() const { return static_cast<T*>(raw_data()); }
  T& operator[](Index i) const { return data()[i]; }
};

}  // namespace tso

#endif  // TSO_CORE_BASE_ALIGNED_BUFFER_H_
