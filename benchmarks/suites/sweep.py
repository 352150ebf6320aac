"""Every op compared with TensorFlow, at sizes that the other suites do not use.

Each workload changes one property of `BASE`. Run it with `make bench FILTER=sweep`.
"""

from functools import partial

from benchmarks.implementations import fit, lookup, unique, update
from benchmarks.implementations.common import ExecutionMode
from benchmarks.implementations.fit import OptimizerModule
from benchmarks.runner.harness import TSO, Comparison, Row
from benchmarks.suites.common import make_pair, make_step_row
from benchmarks.workloads import LookupWorkload, UniqueWorkload

BASE = LookupWorkload(700, 23, 150_000, 24)
WORKLOADS = {
    "base": BASE,
    "small": BASE._replace(batch_size=9),
    "batch x 10": BASE._replace(batch_size=7000),
    "batch x 100": BASE._replace(batch_size=70_000),
    **{f"width {width}": BASE._replace(width=width) for width in (1, 3, 7, 100)},
    **{
        f"width {width}": BASE._replace(width=width, vocabulary_size=20_000)
        for width in (333, 1024)
    },
    **{skew: BASE._replace(skew=skew) for skew in ("uniform", "hot")},
    **{dtype: BASE._replace(dtype=dtype) for dtype in ("float16", "bfloat16", "float64")},
}
WORKLOAD_SUBSET = {
    label: WORKLOADS[label] for label in ("small", "width 3", "width 333", "hot", "bfloat16")
}
OPTIMIZER_NAMES = [
    "SGD",
    "Adagrad",
    "RowwiseAdagrad",
    "ProximalAdagrad",
    "Adadelta",
    "LazyAdam",
    "Ftrl",
    "Adafactor",
]
UNIQUE_SIZES = (50, 7000, 70_000)
BASELINES = ("TensorFlow", "TensorFlow's other op")


def make_comparisons() -> list[Comparison]:
    comparisons = []
    for mode, workloads in [("function", WORKLOADS), ("eager", WORKLOAD_SUBSET)]:
        rows_by_title: dict[str, dict[str, Row]] = {}
        for label, workload in workloads.items():
            for title, row in _make_workload_rows(workload, mode).items():
                rows_by_title.setdefault(title, {})[label] = row
        rows_by_title |= _make_optimizer_rows(mode) | _make_unique_rows(mode)
        comparisons += [
            Comparison(f"{title}, {mode}", BASELINES, rows, baseline_label="TensorFlow")
            for title, rows in rows_by_title.items()
        ]
    fit_rows = {
        "small": _make_fit_row(LookupWorkload(32, 5, 1000, 7, table_count=3)),
        "base": _make_fit_row(BASE._replace(table_count=5)),
    }
    return [*comparisons, Comparison("model.fit", ("TensorFlow",), fit_rows)]


def _make_workload_rows(workload: LookupWorkload, mode: ExecutionMode) -> dict[str, Row]:
    """Returns the row of `workload` in each comparison, by title."""

    def make_forward_row(*methods: str) -> Row:
        return {
            name: partial(lookup.make_forward_case, workload, method, mode)
            for name, method in zip((TSO, *BASELINES), methods, strict=False)
        }

    make_matmul_row = partial(make_pair, lookup.make_weighted_matmul_case, workload, mode=mode)
    rows = {
        "binary matmul": make_forward_row("binary", "segment_sum", "sparse_dense_matmul"),
        "embedding_bag": make_forward_row("dense", "segment_sum", "sparse_dense_matmul"),
        "weighted mean of padded bags": make_forward_row("padded", "masked_mean"),
        "weighted matmul": make_matmul_row(),
        "adjoint_b": make_matmul_row(adjoint_b=True),
        "shuffled matmul": make_matmul_row(is_shuffled=True),
        "adjoint_a": make_matmul_row(adjoint_a=True),
        "sum_duplicates": make_pair(update.make_sum_duplicates_case, workload, mode=mode),
        "proximal Adagrad": make_pair(update.make_proximal_adagrad_case, workload, mode=mode),
        "SparseDense step": make_step_row(workload, "binary", mode),
        "EmbeddingBag step": make_step_row(workload, "ragged", mode),
        "collection step": make_step_row(workload._replace(table_count=3), "dense", mode),
    }
    if workload.dtype in ("float16", "bfloat16"):
        del rows["proximal Adagrad"]  # TensorFlow has no kernel for these dtypes.
    return rows


def _make_optimizer_rows(mode: ExecutionMode) -> dict[str, dict[str, Row]]:
    return {
        "sparse optimizers": {
            f"{name}, {label}": make_pair(update.make_sparse_update_case, workload, name, mode=mode)
            for name in OPTIMIZER_NAMES
            for label, workload in WORKLOAD_SUBSET.items()
        },
        "dense optimizers": {
            f"{name}, {shape}": make_pair(update.make_dense_update_case, shape, name, mode=mode)
            for name in OPTIMIZER_NAMES
            for shape in [(77,), (50_000, 3), (700, 333)]
        },
    }


def _make_unique_rows(mode: ExecutionMode) -> dict[str, dict[str, Row]]:
    make_row = partial(make_pair, unique.make_unique_case, mode=mode)
    return {
        "unique": {
            f"{size:,} {dtype}": make_row(UniqueWorkload(size, "zipf", dtype=dtype))
            for size in UNIQUE_SIZES
            for dtype in ("int16", "int64", "float32", "string")
        },
        "unique_with_counts": {
            f"{size:,}": make_row(UniqueWorkload(size, "zipf"), with_counts=True)
            for size in UNIQUE_SIZES
        },
    }


def _make_fit_row(workload: LookupWorkload) -> Row:
    return {
        TSO: partial(fit.make_fit_case, workload, "collection", OptimizerModule.TSO),
        "TensorFlow": partial(fit.make_fit_case, workload, "Embedding", OptimizerModule.KERAS),
    }
