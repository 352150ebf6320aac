#include "cc/core/base/aligned_buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <new>

#include "cc/core/base/huge_pages.h"

namespace tso {
namespace {

constexpr size_t kCacheLineBytes = 64;
#ifdef TSO_DEBUG  // Disables the cache, so that sanitizers see exact bounds and lifetimes.
constexpr size_t kMinCacheableBytes = SIZE_MAX;
#else
constexpr size_t kMinCacheableBytes = size_t{64} << 10;
#endif
constexpr size_t kMaxCachedBytes = size_t{512} << 20;
constexpr size_t kMaxCachedAllocations = 256;

// A thread-safe cache of freed allocations. Evicts the oldest first.
class AllocationCache {
 public:
  struct Entry {
    void* data;
    size_t capacity;
  };

  // Removes and returns the most recently freed allocation with a capacity between `bytes` and 1.5
  // * `bytes`. Returns a null entry if there is none.
  Entry AcquireEntry(size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto match = std::find_if(entries_.rbegin(), entries_.rend(), [&](const Entry& entry) {
      return bytes <= entry.capacity && entry.capacity <= bytes + bytes / 2;
    });
    if (match == entries_.rend()) return {nullptr, 0};
    const Entry entry = *match;
    entries_.erase(std::next(match).base());
    cached_bytes_ -= entry.capacity;
    return entry;
  }

  void InsertEntry(Entry entry) {
    const std::lock_guard lock(mutex_);
    entries_.push_back(entry);
    cached_bytes_ += entry.capacity;
    while (cached_bytes_ > kMaxCachedBytes || entries_.size() > kMaxCachedAllocations) {
      cached_bytes_ -= entries_.front().capacity;
      std::free(entries_.front().data);
      entries_.pop_front();
    }
  }

 private:
  std::mutex mutex_;
  std::deque<Entry> entries_;
  size_t cached_bytes_ = 0;
};

// Never destroyed: a tensor may outlive this library's static objects.
AllocationCache& GetAllocationCache() {
  static auto* const cache = new AllocationCache;
  return *cache;
}

bool IsCacheable(size_t bytes) { return kMinCacheableBytes <= bytes && bytes <= kMaxCachedBytes; }

}  // namespace

AlignedBuffer::AlignedBuffer(Index count, Index element_size) {
  Index bytes;
  if (__builtin_mul_overflow(count, element_size, &bytes) || bytes < 0) throw std::bad_alloc();
  capacity_ = std::max<Index>(bytes, 1);
  if (IsCacheable(capacity_)) {
    const AllocationCache::Entry cached = GetAllocationCache().AcquireEntry(capacity_);
    if (cached.data != nullptr) {
      data_ = cached.data;
      capacity_ = cached.capacity;
      return;
    }
    capacity_ += capacity_ / 16;  // Lets a slightly larger batch reuse the allocation.
  }
  const size_t alignment = capacity_ >= kHugePageBytes ? kHugePageBytes : kCacheLineBytes;
  if (posix_memalign(&data_, alignment, capacity_) != 0) throw std::bad_alloc();
  if (alignment == kHugePageBytes) {
    madvise(data_, capacity_ / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
  }
}

AlignedBuffer::~AlignedBuffer() {
  if (IsCacheable(capacity_)) {
    GetAllocationCache().InsertEntry({data_, capacity_});
  } else {
    std::free(data_);
  }
}

}  // namespace tso
