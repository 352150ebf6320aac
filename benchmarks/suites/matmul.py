"""Sparse-dense matrix products, compared with TensorFlow's ops."""

from functools import partial

from benchmarks.implementations import lookup
from benchmarks.runner.harness import TSO, Comparison, Row, disable_output_check
from benchmarks.suites.common import make_pair
from benchmarks.workloads import FIXED_LOOKUPS, RECSYS, LookupWorkload

BINARY_BASELINES = ("sparse_dense_matmul", "embedding_lookup_sparse", "segment_sum")
WEIGHTED_BASELINES = ("sparse_dense_matmul", "segment_sum, unweighted")
BASELINE_LABEL = "TensorFlow's fastest op"


def make_comparisons() -> list[Comparison]:
    binary_rows = {label: _make_binary_row(workload) for label, workload in FIXED_LOOKUPS.items()}
    weighted_rows = {
        label: _make_weighted_row(workload) for label, workload in FIXED_LOOKUPS.items()
    }
    make_variant = partial(make_pair, lookup.make_weighted_matmul_case)
    variant_rows = {
        "adjoint_a": make_variant(RECSYS, adjoint_a=True),
        "adjoint_b": make_variant(RECSYS, adjoint_b=True),
        "both adjoints": make_variant(RECSYS, adjoint_a=True, adjoint_b=True),
        "shuffled entries": make_variant(RECSYS, is_shuffled=True),
    }
    for dtype in ["float16", "bfloat16", "float64", "int32", "complex64", "complex128"]:
        variant_rows[dtype] = make_variant(RECSYS._replace(dtype=dtype))
    return [
        Comparison("Binary matmul", BINARY_BASELINES, binary_rows, baseline_label=BASELINE_LABEL),
        Comparison(
            "Weighted matmul", WEIGHTED_BASELINES, weighted_rows, baseline_label=BASELINE_LABEL
        ),
        Comparison("Matmul variants on recsys", ("TensorFlow",), variant_rows),
    ]


def _make_binary_row(workload: LookupWorkload) -> Row:
    make_case = partial(lookup.make_forward_case, workload)
    return {
        TSO: partial(make_case, "binary"),
        f"{TSO}, eager": partial(make_case, "binary", "eager"),
        **{method: partial(make_case, method) for method in BINARY_BASELINES},
    }


def _make_weighted_row(workload: LookupWorkload) -> Row:
    """`segment_sum` takes no weights, but counts as a baseline: it is TensorFlow's fastest op."""
    row = make_pair(lookup.make_weighted_matmul_case, workload, baseline="sparse_dense_matmul")
    row["segment_sum, unweighted"] = disable_output_check(
        partial(lookup.make_forward_case, workload, "segment_sum")
    )
    return row
