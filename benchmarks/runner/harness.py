"""The types that describe a benchmark, and the measurement of one case."""

import resource
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# Runs rotate through the batches, so that the previous run has not cached the rows of the next.
BATCH_COUNT = 4

# Implementation names that the runner interprets. `--simd` applies to names that start with TSO.
TSO = "tf_sparse_ops"
TSO_ONE_THREAD = f"{TSO}, one thread"
TSO_REFERENCE = f"{TSO}, reference"


class BenchmarkCase(NamedTuple):
    """One implementation of one workload, ready to be timed.

    Attributes:
        run: Processes the batch with the given index.
        get_output: Returns the array that must agree between implementations after one run of
            each batch, a dict of such arrays, which are checked separately, or `None` to skip the
            check. By default, the last result of `run` is used.
        steps_per_run: The divisor of the time of a run.
        tolerance: The allowed difference between outputs, relative to their magnitude.
        is_self_timed: Whether `run` returns the milliseconds to report.
    """

    run: Callable[[int], Any]
    get_output: Callable[[], Any] | None = None
    steps_per_run: int = 1
    tolerance: float = 1e-3
    is_self_timed: bool = False


# Pickled and sent to a worker, so it must be a module-level function or a `partial` of one.
CaseFactory = Callable[[], BenchmarkCase]
# The implementations of one workload, by name.
Row = dict[str, CaseFactory]
# A few numbers for each array of an output, by the array's name. Empty if it is not checked.
Fingerprints = dict[str, list[float]]


class Ratio(NamedTuple):
    """The time of the fastest of `baselines` divided by that of `implementation`."""

    baselines: tuple[str, ...]
    implementation: str = TSO


class RoundResult(NamedTuple):
    """The cost of one step in one round. The last two are means, summed over all threads."""

    median_ms: float
    page_fault_count: float  # Minor faults.
    system_cpu_ms: float


@dataclass
class Comparison:
    """One table of the report. A row's ratio is its fastest baseline's time over that of `TSO`.

    Attributes:
        title: The heading of the table.
        baselines: The names of the implementations that count as baselines.
        rows: The rows, by label.
        overhead: The name of an implementation whose time is subtracted from that of `TSO`.
        baseline_label: A short name for all of `baselines`.
        package_directories: For implementations that need a special build of the package, the
            directory to import it from, relative to the checkout.
        extra_ratios: Further ratios to report, by column heading.
        flop_counts: The floating-point operations in one step, by row label, to report GFLOP/s.
        environment: The environment variables with which the workers start.
    """

    title: str
    baselines: tuple[str, ...]
    rows: dict[str, Row]
    overhead: str | None = None
    baseline_label: str | None = None
    package_directories: dict[str, Path] = field(default_factory=dict)
    extra_ratios: dict[str, Ratio] = field(default_factory=dict)
    flop_counts: dict[str, int] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)

    def describe_baselines(self) -> str:
        label = self.baseline_label or " or ".join(self.baselines)
        return f"{label}; {self.overhead} subtracted" if self.overhead else label


def get_no_output() -> None:
    """The `get_output` of a case whose output is not checked."""


def disable_output_check(make_case: CaseFactory) -> CaseFactory:
    """Wraps the factory of a case that computes a different result than the rest of its row."""
    return partial(_make_unchecked_case, make_case)


def _make_unchecked_case(make_case: CaseFactory) -> BenchmarkCase:
    return make_case()._replace(get_output=get_no_output)


def compute_output_fingerprints(case: BenchmarkCase) -> Fingerprints:
    """Runs each batch once, and returns the fingerprint of each array of the output."""
    for batch_index in range(BATCH_COUNT if case.steps_per_run == 1 else 1):
        output = case.run(batch_index)
    if case.get_output is not None:
        output = case.get_output()
    if output is None:
        return {}
    arrays = output if isinstance(output, dict) else {"output": output}
    return {name: _compute_fingerprint(array) for name, array in arrays.items()}


def _compute_fingerprint(output: Any) -> list[float]:
    """Reduces an array to at most 128 numbers.

    For each chunk of the array, the fingerprint holds the root mean square and a sum with random
    signs. The sum has the same magnitude, and depends on the sign and index of every element.
    """
    values = np.asarray(output).ravel().astype(np.float64)
    signs = np.resize(np.random.default_rng(0).choice(np.int8([-1, 1]), 1_000_003), values.size)
    fingerprint = []
    for chunk in np.array_split(values * signs, min(64, values.size)):
        scale = np.sqrt(chunk.size)
        fingerprint += [float(np.linalg.norm(chunk) / scale), float(chunk.sum() / scale)]
    return fingerprint


def measure_round(case: BenchmarkCase, batch_indices: Iterator[int], seconds: float) -> RoundResult:
    """Runs `case` for `seconds`, after a warm-up of `seconds / 4`."""
    warm_up = _measure_runs(case, batch_indices, seconds / 4)
    if warm_up.median_ms * case.steps_per_run > 1e3 * seconds:
        return warm_up  # A run that takes longer than `seconds` needs no separate warm-up.
    return _measure_runs(case, batch_indices, seconds)


def _measure_runs(case: BenchmarkCase, batch_indices: Iterator[int], seconds: float) -> RoundResult:
    times_ms: list[float] = []
    start_usage = resource.getrusage(resource.RUSAGE_SELF)
    deadline = time.perf_counter() + seconds
    while not times_ms or time.perf_counter() < deadline:
        start_time = time.perf_counter()
        result = case.run(next(batch_indices))
        elapsed_ms = 1e3 * (time.perf_counter() - start_time) / case.steps_per_run
        times_ms.append(result if case.is_self_timed else elapsed_ms)
    end_usage = resource.getrusage(resource.RUSAGE_SELF)
    step_count = len(times_ms) * case.steps_per_run
    return RoundResult(
        median_ms=float(statistics.median(times_ms)),
        page_fault_count=(end_usage.ru_minflt - start_usage.ru_minflt) / step_count,
        system_cpu_ms=1e3 * (end_usage.ru_stime - start_usage.ru_stime) / step_count,
    )
