"""Rows and implementation names that several suites share."""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.implementations import (
    accelerate,
    fit,
    step,
    update,
)
from benchmarks.implementations.common import ExecutionMode
from benchmarks.implementations.fit import OptimizerModule
from benchmarks.ranking_workloads import RankingWorkload
from benchmarks.runner.harness import (
    TSO,
    BenchmarkCase,
    Comparison,
    Ratio,
    Row,
)
from benchmarks.workloads import (
    LookupWorkload,
)

EMPTY_CALL = "empty call"
TSO_ACCELERATED = f"{TSO}, accelerate()"
PYTORCH_NAMES = ("PyTorch", "PyTorch, compiled", "PyTorch, padded")
MODEL_BASELINES = (*PYTORCH_NAMES, "Keras")
# Makes glibc keep freed memory, so that a new buffer causes no page faults.
TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "2000000000", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
TF_KERAS_MODULES = {
    "tf_keras": OptimizerModule.TF_KERAS,
    "tf_keras, legacy": OptimizerModule.TF_KERAS_LEGACY,
}


def make_pair(
    make_case: Callable[..., BenchmarkCase], *args: Any, baseline: str = "TensorFlow", **kwargs: Any
) -> Row:
    """Returns a row that calls `make_case` with `use_tso=True` and with `use_tso=False`."""
    return {
        TSO: partial(make_case, *args, use_tso=True, **kwargs),
        baseline: partial(make_case, *args, use_tso=False, **kwargs),
    }


def make_pytorch_baselines(
    make_case: Callable[..., BenchmarkCase], workload: RankingWorkload
) -> Row:
    """Returns an eager and a compiled model. DIN has flat histories in both, and a padded form."""
    eager_name, compiled_name, padded_name = PYTORCH_NAMES
    row = {
        eager_name: partial(make_case, workload),
        compiled_name: partial(make_case, workload, use_compile=True),
    }
    if workload.model_name == "DIN":
        row[padded_name] = partial(make_case, workload, is_padded=True)
    return row


def make_default_malloc_comparison(title: str, rows: dict[str, Row]) -> Comparison:
    """Compares whole models with the fastest baseline, also after `tso.accelerate()`."""
    rows = {
        label: {
            TSO: row[TSO],
            TSO_ACCELERATED: partial(accelerate.make_program_case, row[TSO], use_tso=True),
            **row,
        }
        for label, row in rows.items()
    }
    return Comparison(
        title,
        MODEL_BASELINES,
        rows,
        baseline_label="the fastest baseline",
        extra_ratios={"ratio after accelerate()": Ratio(MODEL_BASELINES, TSO_ACCELERATED)},
    )


def make_tuned_malloc_comparison(title: str, rows: dict[str, Row]) -> Comparison:
    """Compares whole models with the fastest baseline, with `TUNED_MALLOC` in every process."""
    return Comparison(
        f"{title}, tuned malloc",
        MODEL_BASELINES,
        rows,
        baseline_label="the fastest baseline",
        environment=TUNED_MALLOC,
    )


def make_step_row(workload: LookupWorkload, method: str, mode: ExecutionMode) -> Row:
    """Returns an Adagrad training step, with TensorFlow's ops and Keras as the baseline."""
    return {
        TSO: partial(step.make_tso_step_case, workload, method, mode=mode),
        "TensorFlow": partial(step.make_keras_step_case, workload, mode),
    }


def make_xla_update_row(shape: tuple[int, ...], optimizer_name: str, **options: Any) -> Row:
    """Returns a dense update, with the Keras optimizer under XLA as the baseline."""
    make_case = partial(update.make_dense_update_case, shape, optimizer_name, **options)
    return {
        TSO: partial(make_case, use_tso=True),
        "Keras, XLA": partial(make_case, use_tso=False, mode="xla"),
    }


def make_tf_keras_baselines(workload: LookupWorkload, optimizer_name: str) -> Row:
    """Returns both Keras 2 versions of an optimizer, since either can be the faster one."""
    return {
        name: partial(
            fit.make_fit_case, workload, "Embedding", module, optimizer_name, step_count=24
        )
        for name, module in TF_KERAS_MODULES.items()
    }
