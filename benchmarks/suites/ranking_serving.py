"""Requests to whole ranking models, compared with PyTorch and with Keras and keras-rs."""

from functools import partial

from benchmarks.implementations import pytorch_ranking, ranking
from benchmarks.ranking_workloads import FIXED_MODELS, RankingWorkload
from benchmarks.runner.harness import TSO, Comparison, Row
from benchmarks.suites.common import (
    make_default_malloc_comparison,
    make_pytorch_baselines,
    make_tuned_malloc_comparison,
)

REQUESTS = [workload._replace(batch_size=256) for workload in FIXED_MODELS]


def make_comparisons() -> list[Comparison]:
    rows = {workload.label: _make_row(workload) for workload in REQUESTS}
    portable_rows = {
        workload.label: {
            TSO: partial(ranking.make_request_case, workload, "stock_ops"),
            "Keras": rows[workload.label]["Keras"],
        }
        for workload in REQUESTS
        if workload.model_name in ("DLRM", "DIN")
    }
    return [
        Comparison("Portable export: ranking models", ("Keras",), portable_rows),
        make_default_malloc_comparison("Ranking request", rows),
        make_tuned_malloc_comparison("Ranking request", rows),
    ]


def _make_row(workload: RankingWorkload) -> Row:
    return {
        TSO: partial(ranking.make_request_case, workload, "library"),
        "Keras": partial(ranking.make_request_case, workload, "keras"),
        **make_pytorch_baselines(pytorch_ranking.make_request_case, workload),
    }
