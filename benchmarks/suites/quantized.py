"""The forward pass of `embedding_bag` on int8 and int4 tables, compared with PyTorch."""

from functools import partial

from benchmarks.implementations import lookup, pytorch
from benchmarks.runner.harness import TSO, Comparison, Row
from benchmarks.suites.common import EMPTY_CALL
from benchmarks.workloads import FIXED_LOOKUPS, RANDOM_LOOKUPS, LookupWorkload


def make_comparisons() -> list[Comparison]:
    wide_lookups = {
        label: workload for label, workload in FIXED_LOOKUPS.items() if workload.width > 2
    }
    return [
        Comparison(
            f"embedding_bag, {quantization}: {group} shapes",
            ("PyTorch",),
            {label: _make_row(workload, quantization) for label, workload in workloads.items()},
            overhead=EMPTY_CALL,
        )
        for quantization in ("int8", "int4")
        for group, workloads in [("fixed", wide_lookups), ("drawn", RANDOM_LOOKUPS)]
    ]


def _make_row(workload: LookupWorkload, quantization: str) -> Row:
    # PyTorch's int4 kernel requires an even width.
    workload = workload._replace(width=workload.width + workload.width % 2)
    return {
        TSO: partial(lookup.make_quantized_forward_case, workload, quantization),
        EMPTY_CALL: partial(lookup.make_empty_call_case, workload, "dense"),
        "PyTorch": partial(pytorch.make_quantized_forward_case, workload, quantization),
    }
