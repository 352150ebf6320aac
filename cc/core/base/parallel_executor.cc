#include "cc/core/base/parallel_executor.h"

#include <sched.h>

#include <atomic>
#include <chrono>
#include <cmath>
#include <exception>
#include <numeric>
#include <thread>

#include "hwy/cache_control.h"

namespace tso {
namespace {

// Approximately the latency of waking a sleeping thread.
constexpr std::chrono::microseconds kSpinTimeout{100};
constexpr std::chrono::microseconds kSleepInterval{10};
constexpr int kMaxSleepCount = 4;
// A job with this cost per thread has tasks for all threads in each of its phases.
constexpr Index kMinCostPerThread = Index{1} << 19;

// Spins until `condition()` is true or kSpinTimeout expires. Returns false on timeout.
template <class Condition>
bool SpinUntil(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTimeout;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    hwy::Pause();
  }
  return true;
}

}  // namespace

// Shared with the workers, which may start after the executor is destroyed. A thread reads `task`
// and `task_count` only while it holds an unfinished task, so RunTasks has not yet returned.
struct ParallelExecutor::LoopState {
  const absl::FunctionRef<void(Index)>* task = nullptr;
  Index task_count = 0;
  std::exception_ptr first_exception;
  std::atomic<bool> has_failed{false};
  std::atomic<bool> is_shut_down{false};
  std::atomic<int> worker_count{0};
  std::atomic<int> caller_cpu{-1};
  std::atomic<Index> unclaimed_count{0};
  std::atomic<Index> unfinished_count{0};

  void RunUnclaimedTasks() {
    for (Index remaining = unclaimed_count; remaining > 0;) {
      if (!unclaimed_count.compare_exchange_weak(remaining, remaining - 1)) continue;
      try {
        (*task)(task_count - remaining);
      } catch (...) {
        if (!has_failed.exchange(true)) first_exception = std::current_exception();
      }
      --unfinished_count;
      remaining = unclaimed_count;
    }
  }

  void RunWorkerLoop() {
    // If no core is idle at wake-up, Linux schedules the worker on the caller's core and takes
    // milliseconds to migrate it. Sleeping makes the scheduler select a core again.
    for (int attempt = 0; attempt < kMaxSleepCount && !is_shut_down && sched_getcpu() == caller_cpu;
         ++attempt) {
      std::this_thread::sleep_for(kSleepInterval);
    }
    const auto has_work_or_shutdown = [&] { return unclaimed_count > 0 || is_shut_down; };
    while (SpinUntil(has_work_or_shutdown) && !is_shut_down) RunUnclaimedTasks();
    --worker_count;
  }
};

ParallelExecutor::~ParallelExecutor() {
  if (loop_state_) loop_state_->is_shut_down = true;
}

void ParallelExecutor::RunTasks(Index task_count, absl::FunctionRef<void(Index)> task) {
  if (thread_count_ <= 1 || task_count <= 1) {
    for (Index i = 0; i < task_count; ++i) task(i);
    return;
  }
#ifdef TSO_SCHEDULE_MODEL
  if (model_ != nullptr) {
    return model_->RunTasks(thread_count_, simulated_worker_count_, task_count, task);
  }
#endif
  if (!loop_state_) loop_state_ = std::make_shared<LoopState>();
  LoopState& loop = *loop_state_;
  loop.caller_cpu = sched_getcpu();
  loop.task = &task;
  loop.task_count = task_count;
  loop.unfinished_count = task_count;
  loop.unclaimed_count = task_count;
  const Index required_workers = std::min<Index>(thread_count_, task_count) - 1;
  for (Index missing = required_workers - loop.worker_count; missing > 0; --missing) {
    ++loop.worker_count;
    try {
      schedule_([loop = loop_state_] { loop->RunWorkerLoop(); });
    } catch (...) {
      // Running workers use `task`, so the exception must wait until all tasks have finished.
      --loop.worker_count;
      if (!loop.has_failed.exchange(true)) loop.first_exception = std::current_exception();
      break;
    }
  }
  loop.RunUnclaimedTasks();
  const auto is_finished = [&] { return loop.unfinished_count == 0; };
  if (!SpinUntil(is_finished)) {
    while (!is_finished()) std::this_thread::yield();
  }
  if (loop.has_failed.exchange(false)) std::rethrow_exception(loop.first_exception);
}

void ParallelExecutor::RunJobs(const std::vector<Index>& costs,
                               absl::FunctionRef<void(ParallelExecutor&, Index)> job) {
  const Index total_cost = std::accumulate(costs.begin(), costs.end(), Index{0});
  std::vector<Index> small_jobs;
  double small_jobs_cost = 0;
  for (size_t i = 0; i < costs.size(); ++i) {
    const bool is_large =
        costs[i] > total_cost / (4 * thread_count_) && costs[i] / thread_count_ > kMinCostPerThread;
    if (total_cost < 2 * kMinElementsPerTask || is_large) {
      job(*this, i);
    } else {
      small_jobs.push_back(i);
      small_jobs_cost += costs[i];
    }
  }
  // Start the longest jobs first, to balance the load.
  std::stable_sort(small_jobs.begin(), small_jobs.end(),
                   [&](Index a, Index b) { return costs[a] > costs[b]; });
  RunTasks(small_jobs.size(), [&](Index i) {
    const double cost_fraction = costs[small_jobs[i]] / std::max(small_jobs_cost, 1.0);
    const int job_thread_count = std::lround(thread_count_ * cost_fraction);
    ParallelExecutor job_executor(std::max(job_thread_count, 1), schedule_);
#ifdef TSO_SCHEDULE_MODEL
    job_executor.model_ = model_;
#endif
    job(small_jobs.size() > 1 ? job_executor : *this, small_jobs[i]);
  });
}

}  // namespace tso
