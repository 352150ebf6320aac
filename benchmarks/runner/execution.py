"""Selects the cases of a suite, and runs them interleaved in worker processes."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.runner.harness import TSO, TSO_ONE_THREAD, TSO_REFERENCE, Comparison, Row
from benchmarks.runner.results import ComparisonResult, Measurement
from benchmarks.runner.worker import Worker, WorkerConfig

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]


@dataclasses.dataclass(frozen=True)
class RunOptions:
    row_pattern: str
    implementation_pattern: str
    thread_count: int
    simd_target: str | None
    seconds_per_case: float
    round_count: int
    profile_ops: bool
    reference_checkout: Path | None  # If set, its package replaces the baselines.


def select_cases(comparisons: list[Comparison], options: RunOptions) -> list[Comparison]:
    """Returns the comparisons with only the rows and implementations that `options` selects."""
    selected = []
    for comparison in comparisons:
        if options.reference_checkout:
            comparison = _replace_baselines_with_reference(comparison)
        rows = {
            label: _filter_implementations(row, options.implementation_pattern)
            for label, row in comparison.rows.items()
            if re.search(options.row_pattern, f"{comparison.title}: {label}")
        }
        if rows:
            selected.append(dataclasses.replace(comparison, rows=rows))
    return selected


def check_packages(comparisons: list[Comparison], options: RunOptions) -> None:
    """Raises `FileNotFoundError` if a worker's package directory has no built library."""
    for comparison in comparisons:
        for name in {name for row in comparison.rows.values() for name in row}:
            directory = _make_worker_config(comparison, name, options).package_directory
            library_path = directory / "tf_sparse_ops" / "libtf_sparse_ops.so"
            if not library_path.exists():
                target = "bench" if name in comparison.package_directories else "library"
                raise FileNotFoundError(
                    f"Implementation {name!r} of {comparison.title!r} requires {library_path}, "
                    f"which does not exist. Run `make {target}` in that checkout."
                )


def run_suite(comparisons: list[Comparison], options: RunOptions) -> Iterator[ComparisonResult]:
    """Yields the result of each comparison. An implementation keeps its worker for the suite."""
    with contextlib.ExitStack() as exit_stack:

        @functools.cache
        def get_worker(config: WorkerConfig) -> Worker:
            return exit_stack.enter_context(Worker(config))

        for comparison in comparisons:
            measurements = {}
            for label, row in comparison.rows.items():
                workers = {
                    name: get_worker(_make_worker_config(comparison, name, options)) for name in row
                }
                measurements[label] = _measure_row(row, workers, options)
            yield ComparisonResult(comparison, measurements)


def _measure_row(
    row: Row, workers: dict[str, Worker], options: RunOptions
) -> dict[str, Measurement]:
    """Interleaves the implementations, so that a drift in machine speed affects all equally."""
    # Tracing and compiling use one core each, so the cases are loaded concurrently.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
        outputs = executor.map(Worker.load_case, workers.values(), row.values())
        measurements = dict(zip(row, map(Measurement, outputs), strict=True))
    seconds_per_round = options.seconds_per_case / options.round_count
    for _ in range(options.round_count):
        for name, worker in workers.items():
            measurements[name].rounds.append(worker.time_case(seconds_per_round))
    if options.profile_ops:
        for name, worker in workers.items():
            measurements[name].op_times_ms = worker.profile_case(options.seconds_per_case)
    return measurements


def _filter_implementations(row: Row, pattern: str) -> Row:
    return {name: make_case for name, make_case in row.items() if re.search(pattern, name)}


def _replace_baselines_with_reference(comparison: Comparison) -> Comparison:
    names = (TSO, TSO_REFERENCE)
    rows = {label: dict.fromkeys(names, row[TSO]) for label, row in comparison.rows.items()}
    directory = comparison.package_directories.get(TSO)
    directories = dict.fromkeys(names, directory) if directory else {}
    return Comparison(
        comparison.title,
        (TSO_REFERENCE,),
        rows,
        package_directories=directories,
        flop_counts=comparison.flop_counts,
        environment=comparison.environment,
    )


def _make_worker_config(comparison: Comparison, name: str, options: RunOptions) -> WorkerConfig:
    checkout = REPOSITORY_ROOT
    if name == TSO_REFERENCE and options.reference_checkout:
        checkout = options.reference_checkout.resolve()
    return WorkerConfig(
        implementation_name=name,
        package_directory=checkout / comparison.package_directories.get(name, ""),
        thread_count=1 if name == TSO_ONE_THREAD else options.thread_count,
        simd_target=options.simd_target if name.startswith(TSO) else None,
        environment=tuple(comparison.environment.items()),
    )
