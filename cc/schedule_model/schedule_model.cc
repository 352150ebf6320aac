#include "cc/schedule_model/schedule_model.h"

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

namespace tso {
namespace {

// Assumed costs: the caller's time to wake a worker, and the latency until that worker starts.
constexpr double kWakeSeconds = 3e-6;
constexpr double kStartLatencySeconds = 30e-6;

double GetTimeSeconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

void ScheduleModel::RunTasks(int thread_count, int& worker_count, Index task_count,
                             absl::FunctionRef<void(Index)> task) {
  std::vector<double> finish_times(std::min<Index>(thread_count, task_count));
  for (; worker_count + 1 < Index(finish_times.size()); ++worker_count) {
    finish_times[0] += kWakeSeconds;
    finish_times[worker_count + 1] = finish_times[0] + kStartLatencySeconds;
  }
  const double start_time = GetTimeSeconds();
  const double previous_seconds_saved = seconds_saved_;
  const Index previous_max_concurrency = max_concurrency_;
  double simulated_seconds = 0;
  Index concurrency = 0;
  for (Index i = 0; i < task_count; ++i) {
    // Subtracting `seconds_saved_` accounts for parallel loops nested in the task.
    const double task_start_time = GetTimeSeconds() - seconds_saved_;
    max_concurrency_ = 1;
    task(i);
    double& finish_time = *std::min_element(finish_times.begin(), finish_times.end());
    finish_time += GetTimeSeconds() - seconds_saved_ - task_start_time;
    simulated_seconds = std::max(simulated_seconds, finish_time);
    concurrency += i < thread_count ? max_concurrency_ : 0;
  }
  seconds_saved_ = previous_seconds_saved + (GetTimeSeconds() - start_time) - simulated_seconds;
  max_concurrency_ = std::max(previous_max_concurrency, concurrency);
}

}  // namespace tso
