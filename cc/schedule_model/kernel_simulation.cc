#include "cc/schedule_model/kernel_simulation.h"

#include <atomic>
#include <chrono>
#include <mutex>
#include <string>

#include "absl/strings/str_cat.h"

namespace tso {
namespace {

std::atomic<int> simulated_thread_count{0};
// Guards the log, and serializes kernels so that they do not affect each other's timing.
std::mutex simulation_mutex;
std::string& GetSimulationLog() {
  static auto* const log = new std::string;
  return *log;
}

}  // namespace

bool SimulateKernel(std::string_view op_name, absl::FunctionRef<void(ParallelExecutor&)> kernel) {
  const int thread_count = simulated_thread_count.load(std::memory_order_relaxed);
  if (thread_count <= 0) return false;
  const std::lock_guard lock(simulation_mutex);
  ScheduleModel model;
  ParallelExecutor executor(thread_count, &model);
  const auto start = std::chrono::steady_clock::now();
  kernel(executor);
  const double seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  absl::StrAppend(&GetSimulationLog(), op_name, " ", seconds, " ", seconds - model.seconds_saved(),
                  " ", model.max_concurrency(), "\n");
  return true;
}

}  // namespace tso

const char* TsoSetSimulatedThreadCount(int thread_count) {
  static auto* const returned_log = new std::string;
  const std::lock_guard lock(tso::simulation_mutex);
  tso::simulated_thread_count = thread_count;
  *returned_log = std::exchange(tso::GetSimulationLog(), {});
  return returned_log->c_str();
}
