"""The forward pass of `embedding_bag`, compared with PyTorch."""

from functools import partial

from benchmarks.implementations import lookup, pytorch
from benchmarks.runner.harness import TSO, Comparison, Row
from benchmarks.suites.common import EMPTY_CALL
from benchmarks.workloads import (
    FIXED_LOOKUPS,
    RANDOM_LOOKUPS,
    RECSYS,
    SINGLE_ID_BAGS,
    UNEVEN_BAGS,
    LookupWorkload,
)


def make_comparisons() -> list[Comparison]:
    rows_by_title = {
        "ragged ids": _make_rows(FIXED_LOOKUPS, "ragged"),
        "dense ids": _make_rows(FIXED_LOOKUPS, "dense"),
        "drawn shapes": _make_rows(RANDOM_LOOKUPS, "dense"),
        "other bags": {
            "bags of one id": _make_row(SINGLE_ID_BAGS, "dense"),
            "uneven bags": _make_row(UNEVEN_BAGS, "ragged"),
            "SparseTensor ids": _make_row(RECSYS, "sparse"),
        },
    }
    return [
        Comparison(f"embedding_bag: {title}", ("PyTorch",), rows, overhead=EMPTY_CALL)
        for title, rows in rows_by_title.items()
    ]


def _make_rows(workloads: dict[str, LookupWorkload], method: str) -> dict[str, Row]:
    return {label: _make_row(workload, method) for label, workload in workloads.items()}


def _make_row(workload: LookupWorkload, method: str) -> Row:
    return {
        TSO: partial(lookup.make_forward_case, workload, method),
        EMPTY_CALL: partial(lookup.make_empty_call_case, workload, method),
        "PyTorch": partial(pytorch.make_forward_case, workload),
    }
