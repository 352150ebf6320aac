"""The same programs in a process that has called `tso.accelerate()` and in one that has not."""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.implementations import (
    accelerate,
    fit,
)
from benchmarks.implementations.fit import OptimizerModule
from benchmarks.runner.harness import (
    BenchmarkCase,
    Comparison,
    Row,
)
from benchmarks.suites.common import (
    TF_KERAS_MODULES,
    make_pair,
)
from benchmarks.workloads import (
    FIXED_LOOKUPS,
    MANY_TABLES,
    MODEL,
    RECSYS,
    TINY,
    LookupWorkload,
)

SEGMENT_OPS = [f"SparseSegment{combiner}" for combiner in ("Sum", "Mean", "SqrtN")]
UPDATE_RULES = ["Adagrad", "AdagradV2", "ProximalAdagrad", "Ftrl", "FtrlV2"]
OP_NAMES = [
    *("Unique", "UniqueWithCounts", "SparseTensorDenseMatMul", "UnsortedSegmentSum"),
    *(op + suffix for op in SEGMENT_OPS for suffix in ("", "WithNumSegments", "Grad", "GradV2")),
    *("GatherV2", "ResourceGather"),
    *(f"ResourceScatter{operation}" for operation in ("Add", "Sub", "Update")),
    *(f"ResourceSparseApply{rule}" for rule in UPDATE_RULES),
]
WORKLOADS = {
    "recsys": RECSYS,
    "one table of the model": MODEL._replace(table_count=1),
    "linear": FIXED_LOOKUPS["linear"],
    "tiny inputs": TINY,
    "8 ids": LookupWorkload(4, 2, 100, 16),
}
OPTIMIZER_MODULES = {"Keras 3": OptimizerModule.KERAS, **TF_KERAS_MODULES}


def make_comparisons() -> list[Comparison]:
    rows_by_title = {
        f"ops on {label}": {
            op_name: _make_row(accelerate.make_raw_op_case, op_name, workload)
            for op_name in OP_NAMES
        }
        for label, workload in WORKLOADS.items()
    }
    rows_by_title["training 26 tables"] = {
        **{
            label: _make_row(accelerate.make_keras_fit_case, MODEL, module)
            for label, module in OPTIMIZER_MODULES.items()
        },
        "feature columns in a Session": _make_row(accelerate.make_feature_column_case, MODEL),
    }
    make_serving_row = partial(_make_row, fit.make_signature_case, MANY_TABLES)
    rows_by_title["serving 26 tables"] = {
        "Keras 3": make_serving_row("Embedding", stock_ops=False),
        "stock_ops=True": make_serving_row("collection", stock_ops=True),
    }
    return [
        Comparison(f"accelerate(): {title}", ("TensorFlow",), rows)
        for title, rows in rows_by_title.items()
    ]


def _make_row(make_case: Callable[..., BenchmarkCase], *args: Any, **kwargs: Any) -> Row:
    return make_pair(accelerate.make_program_case, partial(make_case, *args, **kwargs))
