"""Sparse and dense variable updates, compared with TensorFlow, Keras and PyTorch."""

from functools import partial

from benchmarks.implementations import pytorch, update
from benchmarks.runner.harness import TSO, Comparison
from benchmarks.suites.common import make_pair, make_xla_update_row
from benchmarks.workloads import DENSE_SHAPE, SPARSE_GRADIENT

OPTIMIZER_NAMES = ["SGD", "Adagrad", "Adadelta", "LazyAdam", "Ftrl"]  # Keras has the same rules.
PYTORCH_EQUIVALENTS = {"SGD": "SGD", "Adagrad": "Adagrad", "LazyAdam": "Adam"}


def make_comparisons() -> list[Comparison]:
    op_rows = {
        "sparse_apply_proximal_adagrad": make_pair(
            update.make_proximal_adagrad_case, SPARSE_GRADIENT
        ),
        "sum_duplicates": make_pair(update.make_sum_duplicates_case, SPARSE_GRADIENT),
    }
    sparse_rows = {
        name: make_pair(update.make_sparse_update_case, SPARSE_GRADIENT, name, baseline="Keras")
        for name in OPTIMIZER_NAMES
    }
    dense_rows = {name: make_xla_update_row(DENSE_SHAPE, name) for name in OPTIMIZER_NAMES}
    dense_rows["SGD, momentum"] = make_xla_update_row(DENSE_SHAPE, "SGD", momentum=0.9)
    pytorch_rows = {
        name: {
            TSO: dense_rows[name][TSO],
            "PyTorch, fused": partial(pytorch.make_dense_update_case, DENSE_SHAPE, pytorch_name),
        }
        for name, pytorch_name in PYTORCH_EQUIVALENTS.items()
    }
    small_variable_rows = {
        name: make_pair(
            update.make_dense_update_case, (32, 32), name, baseline="Keras", variable_count=200
        )
        for name in ["SGD", "Adagrad", "LazyAdam", "Adafactor"]
    }
    return [
        Comparison("200,000 Zipf slices into 1,000,000 x 64: ops", ("TensorFlow",), op_rows),
        Comparison("200,000 Zipf slices into 1,000,000 x 64: optimizers", ("Keras",), sparse_rows),
        Comparison("Dense update of 4,096 x 4,096", ("Keras, XLA",), dense_rows),
        Comparison("Dense SGD, Adagrad and Adam", ("PyTorch, fused",), pytorch_rows),
        Comparison("200 variables of 32 x 32", ("Keras",), small_variable_rows),
    ]
