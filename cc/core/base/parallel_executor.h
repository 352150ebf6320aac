// Parallel loops for one kernel call.
#ifndef TSO_CORE_BASE_PARALLEL_EXECUTOR_H_
#define TSO_CORE_BASE_PARALLEL_EXECUTOR_H_

#include <algorithm>
#include <functional>
#include <memory>
#include <numeric>
#include <vector>

#include "absl/functional/function_ref.h"
#include "cc/core/base/types.h"

#ifdef TSO_SCHEDULE_MODEL
#include "cc/schedule_model/schedule_model.h"
#endif

namespace tso {

// Runs tasks on the calling thread and on workers from a thread pool. The caller executes tasks too
// and never waits for a worker to start, so a busy pool cannot cause a deadlock. Workers spin
// briefly between loops, so a call with several phases wakes them only once.
//
// The assignment of tasks to threads is nondeterministic. If a result depends on how the work is
// partitioned, the partition must depend only on the input size, never on thread_count().
class ParallelExecutor {
 public:
  using ScheduleFunction = std::function<void(std::function<void()>)>;

  ParallelExecutor() = default;  // Runs all tasks on the calling thread.
  ParallelExecutor(int thread_count, ScheduleFunction schedule)
      : thread_count_(thread_count), schedule_(std::move(schedule)) {}
  ParallelExecutor(const ParallelExecutor&) = delete;
  ~ParallelExecutor();

#ifdef TSO_SCHEDULE_MODEL
  // Runs all tasks on the calling thread, and simulates `thread_count` threads in `model`.
  ParallelExecutor(int thread_count, ScheduleModel* model)
      : thread_count_(thread_count), model_(model) {}
#endif

  int thread_count() const { return thread_count_; }

  // Calls `task(i)` for each i in [0, task_count), then rethrows the first exception from a task or
  // from `schedule`. Tasks must not use this executor.
  void RunTasks(Index task_count, absl::FunctionRef<void(Index)> task);

  // Calls `task(begin, end)` for ranges that cover [0, size) and start at multiples of
  // `grain_size`.
  template <class Task>
  void ParallelFor(Index size, Index grain_size, const Task& task) {
    RunTasks(CeilDiv(size, grain_size), [&](Index i) {
      const Index begin = i * grain_size;
      task(begin, begin + std::min(grain_size, size - begin));
    });
  }

  // Like ParallelFor, but returns the sum of the tasks' results. The order of summation does not
  // depend on the thread count.
  template <class Task>
  double ParallelSum(Index size, Index grain_size, const Task& task) {
    std::vector<double> partial_sums(CeilDiv(size, grain_size));
    ParallelFor(size, grain_size, [&](Index begin, Index end) {
      partial_sums[begin / grain_size] = task(begin, end);
    });
    return std::accumulate(partial_sums.begin(), partial_sums.end(), 0.0);
  }

  // Calls `job(executor, i)` for each job, which may run parallel loops on that executor. Large
  // jobs run sequentially on this executor. The others run concurrently, each with a thread count
  // proportional to its cost. `costs[i]` is the number of elements that job i accesses.
  void RunJobs(const std::vector<Index>& costs,
               absl::FunctionRef<void(ParallelExecutor&, Index)> job);

 private:
  struct LoopState;

  int thread_count_ = 1;
  ScheduleFunction schedule_;
#ifdef TSO_SCHEDULE_MODEL
  ScheduleModel* model_ = nullptr;
  int simulated_worker_count_ = 0;
#endif
  std::shared_ptr<LoopState> loop_state_;
};

// The task size, for a loop with little work per element, that amortizes waking a worker.
inline constexpr Index kMinElementsPerTask = Index{1} << 15;

// Returns the number of rows of `width` elements that reach kMinElementsPerTask.
inline Index GetRowsPerTask(Index width) {
  return CeilDiv(kMinElementsPerTask, std::max<Index>(width, 1));
}

}  // namespace tso

#endif  // TSO_CORE_BASE_PARALLEL_EXECUTOR_H_
