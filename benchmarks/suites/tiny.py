"""Inputs so small that call overhead dominates, compared with TensorFlow."""

from functools import partial

from benchmarks.implementations import lookup, unique, update
from benchmarks.implementations.common import ExecutionMode
from benchmarks.runner.harness import (
    TSO,
    Comparison,
    Row,
)
from benchmarks.suites.common import make_pair, make_step_row
from benchmarks.workloads import TINY, UniqueWorkload


def make_comparisons() -> list[Comparison]:
    return [
        Comparison("Tiny inputs, in tf.function", ("TensorFlow",), _make_rows("function")),
        Comparison("Tiny inputs, eagerly", ("TensorFlow",), _make_rows("eager")),
    ]


def _make_rows(mode: ExecutionMode) -> dict[str, Row]:
    return {
        "binary matmul": _make_forward_row("binary", "sparse_dense_matmul", mode),
        "weighted matmul": make_pair(lookup.make_weighted_matmul_case, TINY, mode=mode),
        "embedding_bag": _make_forward_row("sparse", "embedding_lookup_sparse", mode),
        "proximal Adagrad": make_pair(update.make_proximal_adagrad_case, TINY, mode=mode),
        "sum_duplicates": make_pair(update.make_sum_duplicates_case, TINY, mode=mode),
        "unique": make_pair(unique.make_unique_case, UniqueWorkload(1280, "zipf"), mode=mode),
        "Adafactor": make_pair(update.make_dense_update_case, (16, 16), "Adafactor", mode=mode),
        "training step": make_step_row(TINY, "dense", mode),
    }


def _make_forward_row(method: str, baseline_method: str, mode: ExecutionMode) -> Row:
    return {
        TSO: partial(lookup.make_forward_case, TINY, method, mode),
        "TensorFlow": partial(lookup.make_forward_case, TINY, baseline_method, mode),
    }
