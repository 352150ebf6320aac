#include "cc/core/dynamic/table_lease.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace tso {
namespace {

// The maximum time that an update yields to a waiting renumbering. It is bounded because the update
// may occupy the executor thread that another update needs in order to release its lease.
constexpr std::chrono::milliseconds kYieldTimeout{100};

struct Monitor {
  std::mutex mutex;
  std::condition_variable released;
};

// Never destroyed: a lease may outlive this library's static objects.
Monitor& GetMonitor() {
  static auto* const monitor = new Monitor;
  return *monitor;
}

}  // namespace

TableLease::TableLease(std::vector<std::shared_ptr<LeaseCounts>> tables, Purpose purpose)
    : tables_(std::move(tables)), purpose_(purpose) {
  const auto make_none_of_condition = [&](auto predicate) {
    return [this, predicate] { return std::none_of(tables_.begin(), tables_.end(), predicate); };
  };
  Monitor& monitor = GetMonitor();
  std::unique_lock lock(monitor.mutex);
  if (purpose == kUpdate) {
    monitor.released.wait_until(lock, std::chrono::system_clock::now() + kYieldTimeout,
                                make_none_of_condition([](const auto& table) {
                                  return table->waiting_renumber_count > 0;
                                }));
    monitor.released.wait(
        lock, make_none_of_condition([](const auto& table) { return table->is_renumbering; }));
    for (const auto& table : tables_) ++table->update_count;
    return;
  }
  for (const auto& table : tables_) ++table->waiting_renumber_count;
  monitor.released.wait(lock, make_none_of_condition([](const auto& table) {
                          return table->is_renumbering || table->update_count > 0;
                        }));
  for (const auto& table : tables_) {
    --table->waiting_renumber_count;
    table->is_renumbering = true;
  }
}

void TableLease::Release() {
  Monitor& monitor = GetMonitor();
  const std::lock_guard lock(monitor.mutex);
  for (const auto& table : tables_) {
    if (purpose_ == kUpdate) {
      --table->update_count;
    } else {
      table->is_renumbering = false;
    }
  }
  tables_.clear();
  monitor.released.notify_all();
}

}  // namespace tso
