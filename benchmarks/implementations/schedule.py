"""Estimates kernel times on more threads than the machine has, with the schedule simulator.

Each kernel runs on one thread and times its tasks, which the simulator assigns to modelled threads.
Only the build in `PACKAGE_DIRECTORY` contains the simulator.
"""

import ctypes
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tf_sparse_ops as tso
from benchmarks.runner.harness import BenchmarkCase, CaseFactory, get_no_output

PACKAGE_DIRECTORY = Path("build/schedule_model/tree")  # Relative to the checkout.


class KernelRecord(NamedTuple):
    op_name: str
    serial_seconds: float  # Measured on one thread.
    modelled_seconds: float
    max_parallelism: int  # The largest number of tasks that could run concurrently.


def record_kernels(function: Callable[[], object], thread_count: int) -> list[KernelRecord]:
    """Calls `function` with `thread_count` modelled threads, and returns the kernels that ran."""
    set_modelled_threads = _load_simulator()
    set_modelled_threads(thread_count)
    try:
        function()
    finally:
        log_lines = set_modelled_threads(0).decode().splitlines()
    return [
        KernelRecord(op_name, float(serial), float(modelled), int(parallelism))
        for op_name, serial, modelled, parallelism in map(str.split, log_lines)
    ]


def make_modelled_case(
    make_case: CaseFactory, thread_count: int, include_overhead: bool
) -> BenchmarkCase:
    """Reports the modelled kernel time. `include_overhead` adds the rest of a run, as serial."""
    case = make_case()

    def estimate_time(batch_index: int) -> float:
        start_time = time.perf_counter()
        kernels = record_kernels(lambda: case.run(batch_index), thread_count)
        elapsed_seconds = time.perf_counter() - start_time
        seconds = _estimate_kernel_seconds(kernels, thread_count)
        if include_overhead:
            seconds += elapsed_seconds - sum(kernel.serial_seconds for kernel in kernels)
        return 1e3 * seconds

    return BenchmarkCase(estimate_time, get_no_output, is_self_timed=True)


def _estimate_kernel_seconds(kernels: list[KernelRecord], thread_count: int) -> float:
    """TensorFlow runs the updates of different variables concurrently, and the rest in sequence."""
    updates = [kernel for kernel in kernels if kernel.op_name.endswith("ApplyUpdate")]
    balanced_seconds = sum(update.serial_seconds for update in updates) / thread_count
    longest_seconds = max((update.modelled_seconds for update in updates), default=0)
    other_seconds = sum(kernel.modelled_seconds for kernel in kernels if kernel not in updates)
    return max(balanced_seconds, longest_seconds) + other_seconds


@functools.cache
def _load_simulator() -> Callable[[int], bytes]:
    """Returns the function that sets the thread count (0 disables) and returns the log."""
    library = ctypes.CDLL(tso.library_path())
    if not hasattr(library, "TsoSetSimulatedThreadCount"):
        raise RuntimeError(
            f"{tso.library_path()} does not export TsoSetSimulatedThreadCount. Import "
            f"tf_sparse_ops from {PACKAGE_DIRECTORY}, which `make bench` builds with the simulator."
        )
    library.TsoSetSimulatedThreadCount.restype = ctypes.c_char_p
    return library.TsoSetSimulatedThreadCount
