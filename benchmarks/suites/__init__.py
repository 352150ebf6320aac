"""The benchmark suites. Each module has a `make_comparisons` function."""

from collections.abc import Callable

from benchmarks.runner.harness import Comparison
from benchmarks.suites import (
    accelerate,
    adafactor,
    bags,
    dynamic,
    fit,
    growth,
    keras2,
    matmul,
    quantized,
    ranking,
    ranking_ops,
    ranking_serving,
    regularizers,
    schedule,
    serving,
    step,
    sweep,
    threads,
    tiny,
    unique,
    update,
)

SUITES: dict[str, Callable[[], list[Comparison]]] = {
    "ranking": ranking.make_comparisons,
    "ranking_serving": ranking_serving.make_comparisons,
    "ranking_ops": ranking_ops.make_comparisons,
    "step": step.make_comparisons,
    "matmul": matmul.make_comparisons,
    "bags": bags.make_comparisons,
    "update": update.make_comparisons,
    "adafactor": adafactor.make_comparisons,
    "unique": unique.make_comparisons,
    "fit": fit.make_comparisons,
    "keras2": keras2.make_comparisons,
    "regularizers": regularizers.make_comparisons,
    "dynamic": dynamic.make_comparisons,
    "serving": serving.make_comparisons,
    "quantized": quantized.make_comparisons,
    "accelerate": accelerate.make_comparisons,
    "growth": growth.make_comparisons,
    "threads": threads.make_comparisons,
    "schedule": schedule.make_comparisons,
    "tiny": tiny.make_comparisons,
    "sweep": sweep.make_comparisons,
}
DEFAULT_SUITE_NAMES = [name for name in SUITES if name != "sweep"]
