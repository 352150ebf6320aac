"""`unique`, compared with TensorFlow, pandas, Arrow and NumPy."""

from collections.abc import Callable
from functools import partial

from benchmarks.implementations import (
    unique,
    unique_baselines,
)
from benchmarks.runner.harness import (
    TSO,
    Comparison,
    Row,
)
from benchmarks.suites.common import (
    make_pair,
)
from benchmarks.workloads import (
    UniqueWorkload,
)

WORKLOADS = {
    "200k Zipf": UniqueWorkload(200_000, "zipf"),
    "1M, half distinct": UniqueWorkload(10**6, population_size=628_000),
    "10M, all distinct": UniqueWorkload(10**7),
    "10M, 1,000 distinct": UniqueWorkload(10**7, population_size=1000),
}


def make_comparisons() -> list[Comparison]:
    libraries = ("pandas", "Arrow")
    return [
        Comparison("unique", ("tf.unique",), _make_rows(_make_tensorflow_row)),
        Comparison("unique, by the share of distinct values", libraries, _make_cardinality_rows()),
        Comparison("unique vs. other libraries", libraries, _make_rows(_make_library_row)),
        Comparison("unique, sorted", ("NumPy",), _make_rows(_make_sorted_row)),
        Comparison(
            "unique of 1M: patterns, and types of Zipf ids", ("tf.unique",), _make_pattern_rows()
        ),
    ]


def _make_rows(make_row: Callable[[UniqueWorkload], Row]) -> dict[str, Row]:
    return {label: make_row(workload) for label, workload in WORKLOADS.items()}


def _make_cardinality_rows() -> dict[str, Row]:
    sizes = [(300_000, 30_000), (300_000, 250_000), (3_000_000, 100_000), (3_000_000, 200_000)]
    workloads = {
        f"{size:,} of {population_size:,} {description}": UniqueWorkload(
            size, pattern, population_size
        )
        for size, population_size in sizes
        for description, pattern in [("values", "random"), ("small integers", "range")]
    }
    workloads |= {f"{size:,} Zipf": UniqueWorkload(size, "zipf") for size in (100_000, 1_000_000)}
    return {label: _make_library_row(workload) for label, workload in workloads.items()}


def _make_pattern_rows() -> dict[str, Row]:
    patterns = ["random", "consecutive", "sorted", "strided", "equal", "dominant"]
    workloads = {pattern: UniqueWorkload(10**6, pattern) for pattern in patterns}
    for dtype in ["string", "float32", "float64", "int32"]:
        workloads[dtype] = UniqueWorkload(10**6, "zipf", dtype=dtype)
    rows = {label: _make_tensorflow_row(workload) for label, workload in workloads.items()}
    rows["with counts"] = _make_tensorflow_row(workloads["int32"], with_counts=True)
    return rows


def _make_tensorflow_row(workload: UniqueWorkload, with_counts: bool = False) -> Row:
    return make_pair(
        unique.make_unique_case, workload, baseline="tf.unique", with_counts=with_counts
    )


def _make_library_row(workload: UniqueWorkload) -> Row:
    return {
        TSO: partial(unique.make_unique_case, workload, use_tso=True),
        "pandas": partial(unique_baselines.make_pandas_case, workload),
        "Arrow": partial(unique_baselines.make_arrow_case, workload),
    }


def _make_sorted_row(workload: UniqueWorkload) -> Row:
    return {
        TSO: partial(unique.make_unique_case, workload, use_tso=True, sorted=True),
        "NumPy": partial(unique_baselines.make_numpy_case, workload),
    }
