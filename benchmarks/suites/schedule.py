"""Modelled times on up to 64 threads. The ratio is the speedup of 16 threads over one."""

from functools import partial

from benchmarks.implementations import schedule, step, unique, update
from benchmarks.runner.harness import TSO, CaseFactory, Comparison, Row, disable_output_check
from benchmarks.workloads import DENSE_SHAPE, FIXED_LOOKUPS, MANY_TABLES, RECSYS, UniqueWorkload

STEP_WORKLOADS = {
    **FIXED_LOOKUPS,
    "ids by frequency": RECSYS._replace(skew="zipf by frequency"),
    "26 tables": MANY_TABLES,
}


def make_comparisons() -> list[Comparison]:
    # Each thread count has its own worker and tables, and more workers would not fit in 24 GiB.
    return [
        _make_comparison("Modelled kernels on 16 threads", (1, 4, 16, 64), include_overhead=False),
        _make_comparison("The same with their call", (1, 2, 16), include_overhead=True),
    ]


def _make_comparison(
    title: str, thread_counts: tuple[int, ...], include_overhead: bool
) -> Comparison:
    names = {count: TSO if count == 16 else f"{TSO}, {count}" for count in thread_counts}
    rows: dict[str, Row] = {}
    for label, make_case in _make_factories().items():
        rows[label] = {
            name: partial(schedule.make_modelled_case, make_case, thread_count, include_overhead)
            for thread_count, name in names.items()
        }
        if include_overhead:
            rows[label][f"{TSO}, 2, measured"] = disable_output_check(make_case)
    directories = dict.fromkeys(names.values(), schedule.PACKAGE_DIRECTORY)
    return Comparison(title, (names[1],), rows, package_directories=directories)


def _make_factories() -> dict[str, CaseFactory]:
    factories = {
        f"step, {label}": partial(step.make_tso_step_case, workload, "dense")
        for label, workload in STEP_WORKLOADS.items()
    }
    factories["unique, 10M"] = partial(unique.make_unique_case, UniqueWorkload(10**7), use_tso=True)
    factories["dense Adafactor"] = partial(
        update.make_dense_update_case, DENSE_SHAPE, "Adafactor", use_tso=True
    )
    return factories
