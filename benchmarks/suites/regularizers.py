"""Training steps with a regularizer, compared with unregularized steps and with Keras."""

from functools import partial

from benchmarks.implementations import step
from benchmarks.runner.harness import TSO, Comparison, Row
from benchmarks.workloads import FIXED_LOOKUPS, RECSYS, LookupWorkload

OPTIMIZER_NAMES = ("SGD", "Adagrad")
UNREGULARIZED = f"{TSO}, no regularizer"


def make_comparisons() -> list[Comparison]:
    return [
        Comparison(
            "A regularizer of strength 0",
            (UNREGULARIZED,),
            _make_overhead_rows("whole_table", l2=0),
        ),
        Comparison("A lazy L2", (UNREGULARIZED,), _make_overhead_rows("lazy", l2=1e-4)),
        Comparison("A whole-table regularizer", ("Keras",), _make_whole_table_rows()),
    ]


def _make_overhead_rows(variant: str, l2: float) -> dict[str, Row]:
    rows = {}
    for optimizer_name in OPTIMIZER_NAMES:
        for label in ("cached", "recsys", "cold"):
            workload = FIXED_LOOKUPS[label]
            rows[f"{optimizer_name}, {label}"] = {
                TSO: partial(
                    step.make_regularized_step_case, workload, optimizer_name, variant, l2=l2
                ),
                UNREGULARIZED: partial(step.make_tso_step_case, workload, "dense", optimizer_name),
            }
    return rows


def _make_whole_table_rows() -> dict[str, Row]:
    rows = {}
    for optimizer_name in OPTIMIZER_NAMES:
        for penalty, strength in [("L1", {"l1": 1e-4}), ("L2", {"l2": 1e-4})]:
            for workload in (RECSYS, LookupWorkload(2048, 1, 200_000, 16)):
                make_case = partial(
                    step.make_regularized_step_case, workload, optimizer_name, **strength
                )
                label = f"{optimizer_name}, {penalty}, {workload.row_count:,} x {workload.width}"
                rows[label] = {
                    TSO: partial(make_case, "whole_table"),
                    "Keras": partial(make_case, "keras"),
                }
    return rows
