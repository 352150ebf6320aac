"""Shows how the time of a training step depends on the row count of the table."""

from functools import partial
from typing import Any

from benchmarks.implementations import step
from benchmarks.runner.harness import TSO, Comparison, Row, disable_output_check
from benchmarks.workloads import RECSYS

LARGER_TABLE = f"{TSO}, 10x the table"
WORKLOAD = RECSYS._replace(width=32)


def make_comparisons() -> list[Comparison]:
    rows = {
        "plain": _make_row(),
        "global_clipnorm": _make_row(global_clipnorm=1.0),
        "LossScaleOptimizer": _make_row(use_loss_scaling=True),
    }
    return [Comparison("Step on 1,000,000 x 32", (LARGER_TABLE,), rows)]


def _make_row(**options: Any) -> Row:
    make_case = partial(step.make_tso_step_case, method="ragged", **options)
    return {
        TSO: partial(make_case, WORKLOAD),
        LARGER_TABLE: disable_output_check(partial(make_case, WORKLOAD._replace(id_stride=10))),
    }
