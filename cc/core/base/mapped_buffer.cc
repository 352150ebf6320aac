#include "cc/core/base/mapped_buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <new>

#include "cc/core/base/huge_pages.h"

namespace tso {
namespace {

size_t RoundUp(size_t size, size_t multiple) { return (size + multiple - 1) / multiple * multiple; }

}  // namespace

MappedBuffer::~MappedBuffer() {
  if (data_ != nullptr) munmap(data_, capacity_);
}

void MappedBuffer::Reserve(size_t bytes) {
  if (bytes <= capacity_ && data_ != nullptr) return;
  bytes = std::max<size_t>({bytes, capacity_ + capacity_ / 4, 1});
  // Linux aligns a mapping whose size is a multiple of kHugePageBytes. A small buffer would waste
  // most of a huge page.
  const bool use_huge_pages = bytes >= kHugePageBytes / 2;
  const size_t capacity = RoundUp(bytes, use_huge_pages ? kHugePageBytes : getpagesize());
  void* data = data_ == nullptr ? MAP_FAILED : mremap(data_, capacity_, capacity, MREMAP_MAYMOVE);
  if (data == MAP_FAILED) {
    // mremap also fails if an madvise on a part of the range has split its mapping.
    data = mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
    if (data_ != nullptr) {
      std::memcpy(data, data_, capacity_);
      munmap(data_, capacity_);
    }
  }
  if (use_huge_pages) madvise(data, capacity, MADV_HUGEPAGE);
  data_ = data;
  capacity_ = capacity;
}

void DiscardPages(void* data, size_t bytes) {
  const uintptr_t page_bytes = getpagesize();
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = RoundUp(address, page_bytes);
  const uintptr_t end = (address + bytes) / page_bytes * page_bytes;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
}

}  // namespace tso
