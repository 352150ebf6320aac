"""The layers and optimizer steps of ranking models, one at a time.

The comparisons use the same few implementation names, so that they share their worker processes.
"""

from functools import partial

from benchmarks.implementations import (
    dynamic,
    lookup,
    pytorch,
    pytorch_ranking,
    ranking,
    step,
    update,
)
from benchmarks.implementations.fit import OptimizerModule
from benchmarks.ranking_workloads import (
    ROW_COUNT,
    AttentionWorkload,
    InteractionWorkload,
    generate_random_attention,
    generate_random_embedding_step,
    generate_random_interactions,
)
from benchmarks.runner.harness import TSO, Comparison, Ratio
from benchmarks.suites.common import TF_KERAS_MODULES, make_pair
from benchmarks.workloads import BENCH_SEED, LookupWorkload

FIXED_INTERACTIONS = [
    InteractionWorkload(4096, 8, 8),
    InteractionWorkload(4096, 27, 16),
    InteractionWorkload(4096, 27, 64),
    InteractionWorkload(1024, 64, 128),
]
INTERACTIONS = {workload.label: workload for workload in FIXED_INTERACTIONS} | {
    f"drawn: {workload.label}": workload for workload in generate_random_interactions(BENCH_SEED)
}
ID_MATRIX = f"{TSO}, one id matrix"
NARROW_TABLE = LookupWorkload(4096, 1, ROW_COUNT, 16)
WIDE_TABLE = LookupWorkload(4096, 10, ROW_COUNT, 64)


def make_comparisons() -> list[Comparison]:
    return [
        _make_dot_interaction_comparison(),
        _make_factorization_machine_comparison(),
        _make_attention_comparison(),
        _make_embedding_step_comparison(),
        _make_adam_comparison(),
        _make_max_combiner_comparison(),
        _make_tracing_comparison(),
    ]


def _make_dot_interaction_comparison() -> Comparison:
    make_pytorch_case = pytorch_ranking.make_dot_interaction_case
    rows = {
        label: {
            **make_pair(ranking.make_dot_interaction_case, workload, baseline="Keras"),
            "PyTorch": partial(make_pytorch_case, workload),
            "PyTorch, compiled": partial(make_pytorch_case, workload, use_compile=True),
        }
        for label, workload in INTERACTIONS.items()
    }
    return Comparison(
        "DotInteraction, forward and backward",
        ("PyTorch", "PyTorch, compiled"),
        rows,
        baseline_label="PyTorch",
        extra_ratios={"ratio to keras-rs": Ratio(("Keras",))},
        flop_counts={label: workload.dot_flop_count for label, workload in INTERACTIONS.items()},
    )


def _make_factorization_machine_comparison() -> Comparison:
    rows = {
        label: make_pair(ranking.make_factorization_machine_case, workload, baseline="Keras")
        for label, workload in INTERACTIONS.items()
    }
    return Comparison("FactorizationMachine, forward and backward", ("Keras",), rows)


def _make_attention_comparison() -> Comparison:
    fixed_workloads = [AttentionWorkload(1024, 32), AttentionWorkload(1024, 32, history_length=23)]
    drawn_workload = generate_random_attention(BENCH_SEED)
    workloads = {workload.label: workload for workload in fixed_workloads}
    workloads[f"drawn: {drawn_workload.label}"] = drawn_workload
    rows = {
        label: {
            **make_pair(ranking.make_attention_case, workload, baseline="Keras, flat"),
            "Keras": partial(ranking.make_attention_case, workload, use_tso=False, is_padded=True),
        }
        for label, workload in workloads.items()
    }
    return Comparison(
        "TargetAttention, forward and backward",
        ("Keras",),
        rows,
        baseline_label="Keras, padded",
        extra_ratios={"ratio to flat values": Ratio(("Keras, flat",))},
    )


def _make_embedding_step_comparison() -> Comparison:
    def describe_workload(workload: LookupWorkload) -> str:
        table_shapes = f"{workload.table_count} tables of width {workload.width}"
        return f"{table_shapes}, batch {workload.batch_size:,}"

    fixed_workloads = [
        NARROW_TABLE._replace(table_count=table_count, batch_size=batch_size)
        for table_count in (26, 200)
        for batch_size in (256, 4096)
    ]
    drawn_workload = generate_random_embedding_step(BENCH_SEED)
    workloads = {describe_workload(workload): workload for workload in fixed_workloads}
    workloads[f"drawn: {describe_workload(drawn_workload)}"] = drawn_workload
    rows = {
        label: {
            TSO: partial(step.make_tso_step_case, workload, "dense"),
            ID_MATRIX: partial(step.make_id_matrix_step_case, workload),
            "PyTorch": partial(pytorch.make_fbgemm_step_case, workload, "Adagrad"),
        }
        for label, workload in workloads.items()
    }
    return Comparison(
        "Embedding step, one id a feature",
        ("PyTorch",),
        rows,
        baseline_label="FBGEMM",
        extra_ratios={"ratio with one id matrix": Ratio(("PyTorch",), ID_MATRIX)},
    )


def _make_adam_comparison() -> Comparison:
    baselines = {"Keras": OptimizerModule.KERAS, **TF_KERAS_MODULES}
    rows = {
        _describe_lookup(workload): {
            name: partial(update.make_sparse_adam_case, workload, module)
            for name, module in {TSO: OptimizerModule.TSO, **baselines}.items()
        }
        for workload in (NARROW_TABLE, WIDE_TABLE)
    }
    return Comparison(
        "Adam on a sparse gradient", tuple(baselines), rows, baseline_label="the fastest Keras"
    )


def _make_max_combiner_comparison() -> Comparison:
    rows = {
        _describe_lookup(workload): {
            TSO: partial(lookup.make_forward_case, workload, "max"),
            "PyTorch": partial(pytorch.make_forward_case, workload, "max"),
        }
        for workload in (NARROW_TABLE._replace(bag_size=50), WIDE_TABLE)
    }
    return Comparison('embedding_bag: combiner="max"', ("PyTorch",), rows)


def _make_tracing_comparison() -> Comparison:
    workload = NARROW_TABLE._replace(vocabulary_size=100, table_count=100)
    baseline = f"{TSO}, fixed tables"
    row = {
        TSO: partial(dynamic.make_tracing_case, workload, is_dynamic=True),
        baseline: partial(dynamic.make_tracing_case, workload, is_dynamic=False),
    }
    rows = {f"{workload.table_count} tables, time for each": row}
    return Comparison("Tracing a step on dynamic tables", (baseline,), rows)


def _describe_lookup(workload: LookupWorkload) -> str:
    bags = f"{workload.batch_size:,} x {workload.bag_size}"
    return f"{bags} of {workload.row_count:,} x {workload.width}"
