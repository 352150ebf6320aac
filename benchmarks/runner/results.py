"""The measurements of a comparison, and the ratios and output checks that derive from them."""

import math
import statistics
import sys
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from benchmarks.runner.harness import TSO, Comparison, Fingerprints, Ratio, RoundResult
from benchmarks.runner.worker import CaseOutput


class Estimate(NamedTuple):
    """A time or a ratio, with its lowest and highest value in any round."""

    value: float
    min_value: float
    max_value: float

    @classmethod
    def from_rounds(cls, values: list[float]) -> Self:
        return cls(statistics.median(values), min(values), max(values))


@dataclass
class Measurement:
    """The results of one implementation on one workload."""

    output: CaseOutput
    rounds: list[RoundResult] = field(default_factory=list)
    op_times_ms: dict[str, float] = field(default_factory=dict)  # By op type, with `--profile`.

    @property
    def round_times_ms(self) -> list[float]:
        return [result.median_ms for result in self.rounds]

    @property
    def time_ms(self) -> Estimate:
        return Estimate.from_rounds(self.round_times_ms)

    @property
    def page_fault_count(self) -> float:
        return statistics.fmean(result.page_fault_count for result in self.rounds)

    @property
    def system_cpu_ms(self) -> float:
        return statistics.fmean(result.system_cpu_ms for result in self.rounds)


@dataclass
class ComparisonResult:
    """The measurements of a comparison, by row label and implementation name."""

    comparison: Comparison
    rows: dict[str, dict[str, Measurement]]

    @property
    def ratios(self) -> dict[str, Ratio]:
        """The ratios to report, by column heading."""
        return {"ratio": Ratio(self.comparison.baselines), **self.comparison.extra_ratios}

    def compute_ratio(self, label: str, heading: str = "ratio") -> Estimate:
        """Returns a ratio of median times, or NaN if either side did not run."""
        row = self.rows[label]
        baseline_names, name = self.ratios[heading]
        baselines = [row[baseline_name] for baseline_name in baseline_names if baseline_name in row]
        if name not in row or not baselines:
            return Estimate(math.nan, math.nan, math.nan)
        baseline = min(baselines, key=lambda measurement: measurement.time_ms.value)
        overhead = row.get(self.comparison.overhead)
        overhead_ms = overhead.time_ms.value if overhead else 0
        net_times_ms = np.subtract(row[name].round_times_ms, overhead_ms)
        round_ratios = np.divide(baseline.round_times_ms, net_times_ms).tolist()
        ratio = baseline.time_ms.value / float(np.median(net_times_ms))
        return Estimate(ratio, min(round_ratios), max(round_ratios))

    def compute_mean_ratio(self, heading: str = "ratio") -> float:
        """Returns the geometric mean of a ratio over the rows, or NaN unless all are positive."""
        ratios = [self.compute_ratio(label, heading).value for label in self.rows]
        return statistics.geometric_mean(ratios) if np.min(ratios) > 0 else math.nan

    def compute_gflops(self, label: str) -> float:
        """Returns the GFLOP/s of `TSO`, or NaN if it did not run or the row has no flop count."""
        if TSO not in self.rows[label]:
            return math.nan
        flop_count = self.comparison.flop_counts.get(label, math.nan)
        return flop_count / self.rows[label][TSO].time_ms.value / 1e6

    def compute_output_errors(self, label: str) -> dict[str, float]:
        """Returns the largest relative difference of each checked output from the expected one."""
        expected = self._get_expected_output(label).fingerprints
        return {
            name: _compute_relative_error(measurement.output.fingerprints, expected)
            for name, measurement in self.rows[label].items()
            if expected and measurement.output.fingerprints
        }

    def find_mismatches(self, label: str) -> list[str]:
        """Returns the names of the implementations whose output error exceeds the tolerance."""
        tolerance = self._get_expected_output(label).tolerance
        errors = self.compute_output_errors(label)
        return [name for name, error in errors.items() if math.isnan(error) or error > tolerance]

    def _get_expected_output(self, label: str) -> CaseOutput:
        """Returns the output of `TSO` or, if it did not run, that of the first implementation."""
        row = self.rows[label]
        return row.get(TSO, next(iter(row.values()))).output


def _compute_relative_error(actual: Fingerprints, expected: Fingerprints) -> float:
    errors = [
        np.abs(np.subtract(actual[name], values)).max() / max(*values, sys.float_info.min)
        for name, values in expected.items()
    ]
    return float(np.max(errors))
