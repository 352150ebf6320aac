"""Dense and sparse Adafactor updates, compared with Keras."""

from benchmarks.implementations import update
from benchmarks.runner.harness import Comparison
from benchmarks.suites.common import make_pair, make_xla_update_row
from benchmarks.workloads import DENSE_SHAPE, SPARSE_GRADIENT

SHAPES = [DENSE_SHAPE, (10**6, 16), (16, 10**6), (3, 3, 256, 256), (10**5, 4, 4), (2**24,)]


def make_comparisons() -> list[Comparison]:
    dense_rows = {
        " x ".join(f"{size:,}" for size in shape): make_xla_update_row(shape, "Adafactor")
        for shape in SHAPES
    }
    sparse_row = make_pair(
        update.make_sparse_update_case, SPARSE_GRADIENT, "Adafactor", baseline="Keras"
    )
    return [
        Comparison("Adafactor, dense", ("Keras, XLA",), dense_rows),
        Comparison("Adafactor, sparse", ("Keras",), {"200,000 Zipf slices": sparse_row}),
    ]
