"""The optimizers of `tf_sparse_ops.keras2` in a `tf_keras` model, compared with its own."""

from functools import partial

from benchmarks.implementations import fit
from benchmarks.implementations.fit import OptimizerModule
from benchmarks.runner.harness import TSO, Comparison
from benchmarks.suites.common import TF_KERAS_MODULES, make_tf_keras_baselines
from benchmarks.workloads import MODELS


def make_comparisons() -> list[Comparison]:
    return [_make_comparison("Adagrad", "Adagrad"), _make_comparison("LazyAdam", "Adam")]


def _make_comparison(optimizer_name: str, baseline_name: str) -> Comparison:
    rows = {
        label: {
            TSO: partial(
                fit.make_fit_case, workload, "Embedding", OptimizerModule.TSO_KERAS2, optimizer_name
            ),
            **make_tf_keras_baselines(workload, baseline_name),
        }
        for label, workload in MODELS.items()
    }
    title = f"keras2.{optimizer_name} in a tf_keras model"
    return Comparison(
        title, tuple(TF_KERAS_MODULES), rows, baseline_label=f"its faster {baseline_name}"
    )
