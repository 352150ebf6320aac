"""Training steps on embedding tables, compared with FBGEMM."""

from functools import partial

from benchmarks.implementations import pytorch, step
from benchmarks.runner.harness import TSO, Comparison, Row
from benchmarks.workloads import (
    FIXED_LOOKUPS,
    MANY_TABLES,
    RANDOM_LOOKUPS,
    SINGLE_ID_BAGS,
    UNEVEN_BAGS,
    LookupWorkload,
)


def make_comparisons() -> list[Comparison]:
    rows_by_title = {
        f"{optimizer_name}, {group} shapes": _make_rows(workloads, "ragged", optimizer_name)
        for optimizer_name in ("SGD", "Adagrad", "RowwiseAdagrad")
        for group, workloads in [("fixed", FIXED_LOOKUPS), ("drawn", RANDOM_LOOKUPS)]
    }
    rows_by_title["Adagrad, other bags"] = {
        **_make_rows(
            {"26 tables": MANY_TABLES, "bags of one id": SINGLE_ID_BAGS}, "dense", "Adagrad"
        ),
        **_make_rows({"uneven bags": UNEVEN_BAGS}, "ragged", "Adagrad"),
    }
    rows_by_title["SparseDense and ProximalAdagrad"] = _make_rows(
        FIXED_LOOKUPS, "binary", "ProximalAdagrad"
    )
    return [
        Comparison(f"Training step: {title}", ("FBGEMM",), rows)
        for title, rows in rows_by_title.items()
    ]


def _make_rows(
    workloads: dict[str, LookupWorkload], method: str, optimizer_name: str
) -> dict[str, Row]:
    fbgemm_optimizer_name = optimizer_name.removeprefix("Proximal")  # FBGEMM has no proximal rule.
    rows = {}
    for label, workload in workloads.items():
        if workload.padded_width != workload.width:
            label += f" (FBGEMM: width {workload.padded_width})"
        rows[label] = {
            TSO: partial(step.make_tso_step_case, workload, method, optimizer_name),
            "FBGEMM": partial(pytorch.make_fbgemm_step_case, workload, fbgemm_optimizer_name),
        }
    return rows
