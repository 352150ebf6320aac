"""Training steps of whole ranking models, compared with PyTorch and with Keras and keras-rs.

A row's label gives batch size x feature count x embedding width.
"""

from functools import partial

from benchmarks.implementations import pytorch_ranking, ranking
from benchmarks.ranking_workloads import FIXED_MODELS, RANDOM_MODELS, RankingWorkload
from benchmarks.runner.harness import TSO, Comparison, Row
from benchmarks.suites.common import (
    make_default_malloc_comparison,
    make_pytorch_baselines,
    make_tuned_malloc_comparison,
)


def make_comparisons() -> list[Comparison]:
    return [
        make_comparison(
            f"Ranking step: {group} shapes",
            {workload.label: _make_row(workload) for workload in workloads},
        )
        for make_comparison in (make_default_malloc_comparison, make_tuned_malloc_comparison)
        for group, workloads in [("fixed", FIXED_MODELS), ("drawn", RANDOM_MODELS)]
    ]


def _make_row(workload: RankingWorkload) -> Row:
    return {
        TSO: partial(ranking.make_step_case, workload, use_tso=True),
        "Keras": partial(ranking.make_step_case, workload, use_tso=False),
        **make_pytorch_baselines(pytorch_ranking.make_step_case, workload),
    }
