// Lets the benchmark and the tests run kernels on a ScheduleModel, through ctypes.
#ifndef TSO_SCHEDULE_MODEL_KERNEL_SIMULATION_H_
#define TSO_SCHEDULE_MODEL_KERNEL_SIMULATION_H_

#include <string_view>

#include "cc/core/base/parallel_executor.h"

namespace tso {

// Runs `kernel` on a simulated executor and logs its timing. Returns false, without running it, if
// simulation is disabled.
bool SimulateKernel(std::string_view op_name, absl::FunctionRef<void(ParallelExecutor&)> kernel);

}  // namespace tso

// Simulates `thread_count` threads for subsequent kernels; 0 disables simulation. Returns and
// clears the log, which is valid until the next call. Each line holds one kernel's op name,
// measured seconds, simulated seconds and maximum concurrency.
extern "C" __attribute__((visibility("default"))) const char* TsoSetSimulatedThreadCount(
    int thread_count);

#endif  // TSO_SCHEDULE_MODEL_KERNEL_SIMULATION_H_
