"""Large workloads on all threads, compared with one thread."""

from functools import partial

from benchmarks.implementations import step, unique, update
from benchmarks.runner.harness import TSO, TSO_ONE_THREAD, Comparison
from benchmarks.workloads import DENSE_SHAPE, FIXED_LOOKUPS, UniqueWorkload


def make_comparisons() -> list[Comparison]:
    factories = {
        f"step, {label}": partial(step.make_tso_step_case, workload, "ragged")
        for label, workload in FIXED_LOOKUPS.items()
    }
    factories["unique, 10M"] = partial(unique.make_unique_case, UniqueWorkload(10**7), use_tso=True)
    for name in ("Adagrad", "Adafactor"):
        factories[f"dense {name}"] = partial(
            update.make_dense_update_case, DENSE_SHAPE, name, use_tso=True
        )
    rows = {
        label: {TSO: make_case, TSO_ONE_THREAD: make_case} for label, make_case in factories.items()
    }
    return [Comparison("Large workloads", (TSO_ONE_THREAD,), rows)]
