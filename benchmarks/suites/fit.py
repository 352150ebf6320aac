"""`model.fit` of many tables and an MLP, compared with Keras 3 and Keras 2."""

from functools import partial

from benchmarks.implementations import fit
from benchmarks.implementations.fit import OptimizerModule
from benchmarks.runner.harness import TSO, Comparison, Row
from benchmarks.suites.common import TF_KERAS_MODULES, make_tf_keras_baselines
from benchmarks.workloads import MODELS, LookupWorkload


def make_comparisons() -> list[Comparison]:
    baselines = ("Keras 3", *TF_KERAS_MODULES)
    rows = {label: _make_row(workload) for label, workload in MODELS.items()}
    return [
        Comparison(
            "model.fit of 26 tables and an MLP", baselines, rows, baseline_label="the fastest Keras"
        )
    ]


def _make_row(workload: LookupWorkload) -> Row:
    make_case = partial(fit.make_fit_case, workload)
    return {
        TSO: partial(make_case, "collection", OptimizerModule.TSO),
        f"{TSO}, optimizer only": partial(make_case, "Embedding", OptimizerModule.TSO),
        "Keras 3": partial(make_case, "Embedding", OptimizerModule.KERAS, step_count=12),
        **make_tf_keras_baselines(workload, "Adagrad"),
    }
