#include "cc/core/base/huge_pages.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <unordered_map>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25  // Added in Linux 6.1. Older C libraries do not define it.
#endif

namespace tso {
namespace {

using Clock = std::chrono::steady_clock;

// A table that is reallocated at every step never reaches this count.
constexpr int kMinAccessCount = 4;
// Pages that were shared or not resident in one pass may be eligible in the next.
constexpr std::chrono::minutes kPassInterval{1};
constexpr size_t kMaxTrackedTables = 4096;
constexpr size_t kMinPageBytes = 4096;

// Returns whether all of the huge page range at `address` is resident and mapped only by this
// process. Collapsing pages that are shared after a fork would copy them.
bool IsResidentAndPrivate(int pagemap_fd, uintptr_t address) {
  constexpr uint64_t kPresentAndExclusive = uint64_t{1} << 63 | uint64_t{1} << 56;
  uint64_t page_flags[kHugePageBytes / kMinPageBytes];
  const size_t page_bytes = getpagesize();
  const size_t page_count = kHugePageBytes / page_bytes;
  const ssize_t bytes = page_count * sizeof(uint64_t);
  const off_t offset = address / page_bytes * sizeof(uint64_t);
  if (pread(pagemap_fd, page_flags, bytes, offset) != bytes) return false;
  return std::all_of(page_flags, page_flags + page_count, [](uint64_t entry) {
    return (entry & kPresentAndExclusive) == kPresentAndExclusive;
  });
}

// Does not modify memory contents, so it is safe even if the range has been freed or reused.
void PromoteRange(uintptr_t begin, uintptr_t end) {
  const int pagemap_fd = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (pagemap_fd < 0) return;
  // The first and last huge pages include adjacent memory, if that is resident too.
  for (uintptr_t address = begin / kHugePageBytes * kHugePageBytes; address < end;
       address += kHugePageBytes) {
    void* const range = reinterpret_cast<void*>(address);
    if (!IsResidentAndPrivate(pagemap_fd, address)) continue;
    if (madvise(range, kHugePageBytes, MADV_COLLAPSE) == 0) continue;
    const bool is_inside_table = begin <= address && address + kHugePageBytes <= end;
    if (errno == EINVAL && is_inside_table) {
      // Without MADV_COLLAPSE, khugepaged promotes the range eventually. Outside the table, this
      // call would split another mapping.
      madvise(range, kHugePageBytes, MADV_HUGEPAGE);
    }
  }
  close(pagemap_fd);
}

// Counts table accesses, and promotes the queued address ranges on one background thread.
class HugePagePromoter {
 public:
  void RecordAccess(size_t table_id, uintptr_t begin, uintptr_t end) {
    // try_to_lock never blocks, even in a child process forked while the mutex was held.
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return;
    if (histories_.size() > kMaxTrackedTables) histories_.clear();
    AccessHistory& history = histories_[table_id];
    if (history.begin != begin) history = {begin, 0, {}};
    if (history.access_count < kMinAccessCount) ++history.access_count;
    if (history.access_count < kMinAccessCount) return;
    const Clock::time_point now = Clock::now();
    if (now < history.next_pass_time) return;
    history.next_pass_time = now + kPassInterval;
    pending_ranges_.emplace_back(begin, end);
    if (worker_pid_ == getpid()) return;
    try {
      std::thread(&HugePagePromoter::ProcessPendingRanges, this).detach();
      worker_pid_ = getpid();
    } catch (const std::system_error&) {
      pending_ranges_.clear();  // Promotion is optional: the tables keep their current pages.
    }
  }

 private:
  struct AccessHistory {
    uintptr_t begin = 0;
    int access_count = 0;
    Clock::time_point next_pass_time;
  };

  void ProcessPendingRanges() {
    // At normal priority, this thread would preempt a worker for which a whole kernel then waits.
    const sched_param no_priority{};
    sched_setscheduler(0, SCHED_IDLE, &no_priority);
    std::unique_lock lock(mutex_);
    while (!pending_ranges_.empty()) {
      const auto [begin, end] = pending_ranges_.front();
      pending_ranges_.pop_front();
      lock.unlock();
      PromoteRange(begin, end);
      lock.lock();
    }
    worker_pid_ = 0;
  }

  std::mutex mutex_;
  std::unordered_map<size_t, AccessHistory> histories_;
  std::deque<std::pair<uintptr_t, uintptr_t>> pending_ranges_;
  // The process that runs the thread, or 0. Not a flag, because a forked child inherits this field
  // but not the thread.
  pid_t worker_pid_ = 0;
};

}  // namespace

void RecordTableAccess(size_t table_id, const void* data, size_t bytes) {
  if (bytes < 2 * kHugePageBytes) return;
  static auto* const promoter =
      new HugePagePromoter;  // Never destroyed: its thread may outlive main.
  const auto begin = reinterpret_cast<uintptr_t>(data);
  promoter->RecordAccess(table_id, begin, begin + bytes);
}

}  // namespace tso
