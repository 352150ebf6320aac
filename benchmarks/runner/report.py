"""Formats results as Markdown tables, and as JSON."""

import json
import math
from collections.abc import Callable
from typing import Any

from benchmarks.runner.harness import TSO
from benchmarks.runner.results import ComparisonResult, Estimate, Measurement

MIN_OP_SHARE = 0.01  # A profile sums the op types that take less than this fraction of its time.


def format_details(result: ComparisonResult) -> str:
    """Returns the tables of one comparison: times, page faults, and any profiles."""
    tables = [_format_times(result), _format_page_faults(result)]
    for label, row in result.rows.items():
        tables += [
            _format_profile(f"{label}: {name}", measurement)
            for name, measurement in row.items()
            if measurement.op_times_ms
        ]
    return f"\n### {result.comparison.title}\n\n" + "\n\n".join(tables)


def format_summary(results: list[ComparisonResult]) -> str:
    lines = [
        ["benchmark", "baseline", f"{TSO}, ms", "mean ratio", "lowest ratio"],
        ["---", "---", "--:", "--:", "---"],
    ]
    for result in results:
        lines.append(
            [
                result.comparison.title,
                result.comparison.describe_baselines(),
                _format_time_range(result),
                f"{result.compute_mean_ratio():.2f}",
                _format_lowest_ratio(result),
            ]
        )
    return "\n### Summary\n\n" + _format_lines(lines)


def format_json(settings: dict[str, Any], results: list[ComparisonResult]) -> str:
    """Returns all measurements. A value that was not measured is `null`."""
    comparisons = [
        {
            "title": result.comparison.title,
            "baselines": result.comparison.baselines,
            "environment": result.comparison.environment,
            "mean_ratios": {name: result.compute_mean_ratio(name) for name in result.ratios},
            "rows": {label: _serialize_row(result, label) for label in result.rows},
        }
        for result in results
    ]
    text = json.dumps({"settings": settings, "comparisons": comparisons}, default=str)
    # Standard JSON has no NaN, and only the decoder has a hook to replace it.
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=1) + "\n"


def _serialize_row(result: ComparisonResult, label: str) -> dict[str, Any]:
    output_errors = result.compute_output_errors(label)
    return {
        "ratios": {name: result.compute_ratio(label, name)._asdict() for name in result.ratios},
        "gflops": result.compute_gflops(label),
        "mismatches": result.find_mismatches(label),
        "implementations": {
            name: {
                "time_ms": measurement.time_ms._asdict(),
                "rounds": [round_result._asdict() for round_result in measurement.rounds],
                "op_times_ms": measurement.op_times_ms,
                "output_error": output_errors.get(name),
                "setup_cpu_seconds": measurement.output.setup_cpu_seconds,
            }
            for name, measurement in result.rows[label].items()
        },
    }


def _format_times(result: ComparisonResult) -> str:
    lines = _format_measurements(
        result, "ms", lambda measurement: _format_estimate(measurement.time_ms, _format_number)
    )
    header, *rows = lines
    mean_row = ["**geometric mean**", *[""] * (len(header) - 1)]
    if result.comparison.flop_counts:
        header.append(f"{TSO}, GFLOP/s")
        mean_row.append("")
        for label, cells in zip(result.rows, rows, strict=True):
            cells.append(_format_number(result.compute_gflops(label)))
    for heading in result.ratios:
        header.append(heading)
        mean_row.append(f"**{result.compute_mean_ratio(heading):.2f}**")
        for label, cells in zip(result.rows, rows, strict=True):
            cells.append(_format_estimate(result.compute_ratio(label, heading), "{:.2f}".format))
    for label, cells in zip(result.rows, rows, strict=True):
        cells[-1] += "".join(f" MISMATCH with {name}" for name in result.find_mismatches(label))
    return _format_numeric_table([*lines, mean_row] if len(rows) > 1 else lines)


def _format_page_faults(result: ComparisonResult) -> str:
    def format_cell(measurement: Measurement) -> str:
        return f"{measurement.page_fault_count:,.0f}; {measurement.system_cpu_ms:,.2f}"

    heading = "minor page faults; system CPU ms"
    return _format_numeric_table(_format_measurements(result, heading, format_cell))


def _format_measurements(
    result: ComparisonResult, heading: str, format_cell: Callable[[Measurement], str]
) -> list[list[str]]:
    """Returns the cells of a header and of each row, with one column for each implementation."""
    names = list(dict.fromkeys(name for row in result.rows.values() for name in row))
    lines = [[heading, *names]]
    for label, row in result.rows.items():
        lines.append([label, *(format_cell(row[name]) if name in row else "" for name in names)])
    return lines


def _format_profile(heading: str, measurement: Measurement) -> str:
    total_ms = sum(measurement.op_times_ms.values())
    times_ms = {
        op_type: time_ms
        for op_type, time_ms in measurement.op_times_ms.items()
        if time_ms >= MIN_OP_SHARE * total_ms
    }
    times_ms["other op types"] = max(total_ms - sum(times_ms.values()), 0)
    times_ms["**all ops, summed over concurrent ones**"] = total_ms
    lines = [[heading, "ms", "share"]]
    for op_type, time_ms in times_ms.items():
        lines.append([op_type, f"{time_ms:,.3f}", f"{time_ms / total_ms:.0%}"])
    return _format_numeric_table(lines)


def _format_time_range(result: ComparisonResult) -> str:
    times_ms = [row[TSO].time_ms.value for row in result.rows.values() if TSO in row] or [math.nan]
    shortest, longest = _format_number(min(times_ms)), _format_number(max(times_ms))
    return shortest if shortest == longest else f"{shortest} to {longest}"


def _format_lowest_ratio(result: ComparisonResult) -> str:
    if len(result.rows) == 1:
        return ""
    ratio, label = min((result.compute_ratio(label).value, label) for label in result.rows)
    return f"{ratio:.2f} ({label})"


def _format_estimate(estimate: Estimate, format_number: Callable[[float], str]) -> str:
    if math.isnan(estimate.value):
        return ""
    return "{} ({} to {})".format(*map(format_number, estimate))


def _format_number(value: float) -> str:
    """Rounds to three significant digits, with thousands separators."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,g}"


def _format_numeric_table(lines: list[list[str]]) -> str:
    """Aligns all columns but the first to the right. `lines[0]` is the header."""
    header, *rows = lines
    return _format_lines([header, ["---", *["--:"] * (len(header) - 1)], *rows])


def _format_lines(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
