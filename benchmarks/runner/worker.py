"""The process that builds and times the cases of one implementation.

A worker imports this module before it configures its thread count and `sys.path`, so this module
must not import TensorFlow, even indirectly.
"""

import gc
import itertools
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Self
from unittest import mock

from benchmarks.runner.harness import (
    BATCH_COUNT,
    BenchmarkCase,
    CaseFactory,
    Fingerprints,
    RoundResult,
    compute_output_fingerprints,
    measure_round,
)


class WorkerConfig(NamedTuple):
    implementation_name: str
    package_directory: Path  # Contains the tf_sparse_ops to import.
    thread_count: int
    simd_target: str | None
    environment: tuple[tuple[str, str], ...]  # The names and values of environment variables.


class CaseOutput(NamedTuple):
    fingerprints: Fingerprints
    tolerance: float
    setup_cpu_seconds: float


class Worker:
    """A context manager for a worker process, which holds one case at a time."""

    def __init__(self, config: WorkerConfig) -> None:
        context = multiprocessing.get_context("spawn")
        self._name = config.implementation_name
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve_requests, args=(child_connection, config))
        # The C library reads its allocator settings once, when the process starts.
        with mock.patch.dict(os.environ, config.environment):
            self._process.start()
        child_connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.join()

    def load_case(self, make_case: CaseFactory) -> CaseOutput:
        """Replaces the current case, and runs the new one on each batch."""
        return self._send_request("load", make_case)

    def time_case(self, seconds: float) -> RoundResult:
        """Runs the current case for `seconds`."""
        return self._send_request("time", seconds)

    def profile_case(self, seconds: float) -> dict[str, float]:
        """Returns the milliseconds per step of each TensorFlow op type, if the case runs any."""
        return self._send_request("profile", seconds)

    def _send_request(self, command: str, argument: CaseFactory | float) -> Any:
        self._connection.send((command, argument))
        try:
            return self._connection.recv()
        except EOFError:
            self._process.join()
            raise RuntimeError(
                f"The worker for implementation {self._name!r} exited with code "
                f"{self._process.exitcode} during the {command!r} request."
            ) from None


def _serve_requests(connection: Connection, config: WorkerConfig) -> None:
    os.environ["TF_NUM_INTRAOP_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(config.thread_count)
    # `benchmarks` is already imported, so its modules still come from this checkout.
    sys.path.insert(0, str(config.package_directory))
    if config.simd_target:
        from tf_sparse_ops import _bindings

        _bindings.force_target(config.simd_target)
    batch_indices = itertools.cycle(range(BATCH_COUNT))
    while True:
        command, argument = connection.recv()
        if command == "load":
            case = None  # Free the previous tables before allocating the next.
            gc.collect()
            start_cpu_seconds = time.process_time()
            case = argument()
            fingerprints = compute_output_fingerprints(case)
            setup_cpu_seconds = time.process_time() - start_cpu_seconds
            connection.send(CaseOutput(fingerprints, case.tolerance, setup_cpu_seconds))
        elif command == "time":
            connection.send(measure_round(case, batch_indices, argument))
        else:
            connection.send(_profile_case(case, argument))


def _profile_case(case: BenchmarkCase, seconds: float) -> dict[str, float]:
    if "tensorflow" not in sys.modules:
        return {}
    from benchmarks.runner.profiler import measure_op_times

    return measure_op_times(case, seconds)
