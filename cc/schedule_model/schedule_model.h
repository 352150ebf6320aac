// Estimates, on one thread, the duration of a kernel's tasks on multiple threads. It does not model
// contention for memory bandwidth or caches.
#ifndef TSO_SCHEDULE_MODEL_SCHEDULE_MODEL_H_
#define TSO_SCHEDULE_MODEL_SCHEDULE_MODEL_H_

#include "absl/functional/function_ref.h"
#include "cc/core/base/types.h"

namespace tso {

class ScheduleModel {
 public:
  // Runs and times each task, and assigns it to the simulated thread that becomes idle first.
  // `worker_count` is the number of workers that the executor has woken so far, and is updated.
  void RunTasks(int thread_count, int& worker_count, Index task_count,
                absl::FunctionRef<void(Index)> task);

  // The serial duration minus the simulated duration of all loops so far.
  double seconds_saved() const { return seconds_saved_; }
  // The maximum number of tasks that could have run concurrently.
  Index max_concurrency() const { return max_concurrency_; }

 private:
  double seconds_saved_ = 0;
  Index max_concurrency_ = 1;
};

}  // namespace tso

#endif  // TSO_SCHEDULE_MODEL_SCHEDULE_MODEL_H_
