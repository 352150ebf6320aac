"""Training steps on dynamic tables, compared with fixed tables and Recommenders Addons."""

from functools import partial

from benchmarks.implementations import addons, dynamic, step
from benchmarks.runner.harness import TSO, Comparison, Row, disable_output_check
from benchmarks.workloads import FIXED_LOOKUPS, MANY_TABLES, RANDOM_LOOKUPS, RECSYS, LookupWorkload

FIXED_TABLE = f"{TSO}, fixed table"
RANDOM_KEYS = f"{TSO}, random keys"
ADDONS = "Recommenders Addons"
WORKLOADS = {"recsys": RECSYS, "cold": FIXED_LOOKUPS["cold"], "26 tables": MANY_TABLES}


def make_comparisons() -> list[Comparison]:
    rows_by_title = {
        "Step on a dynamic table": _make_fixed_table_rows(WORKLOADS),
        "The same, drawn shapes": _make_fixed_table_rows(RANDOM_LOOKUPS),
        "The same, string keys": _make_fixed_table_rows(WORKLOADS, key_pattern="string"),
        "The same, a tenth of the keys new": _make_fixed_table_rows(
            WORKLOADS, new_key_fraction=0.1
        ),
    }
    return [
        *(Comparison(title, (FIXED_TABLE,), rows) for title, rows in rows_by_title.items()),
        Comparison("The same, patterned keys", (RANDOM_KEYS,), _make_key_pattern_rows()),
        Comparison("Step on a dynamic table vs. another library", (ADDONS,), _make_addons_rows()),
    ]


def _make_fixed_table_rows(
    workloads: dict[str, LookupWorkload], key_pattern: str = "random", new_key_fraction: float = 0.0
) -> dict[str, Row]:
    rows = {}
    for label, workload in workloads.items():
        make_baseline = partial(step.make_tso_step_case, workload, "dense")
        rows[label] = {
            TSO: partial(dynamic.make_dynamic_step_case, workload, key_pattern, new_key_fraction),
            FIXED_TABLE: disable_output_check(make_baseline) if new_key_fraction else make_baseline,
        }
    return rows


def _make_key_pattern_rows() -> dict[str, Row]:
    make_case = partial(dynamic.make_dynamic_step_case, WORKLOADS["cold"])
    return {
        pattern: {TSO: partial(make_case, pattern), RANDOM_KEYS: make_case}
        for pattern in ("consecutive", "multiples of 2^32")
    }


def _make_addons_rows() -> dict[str, Row]:
    """Returns no rows unless `make .venv-addons` has run."""
    if not addons.ADDONS_PYTHON.exists():
        return {}
    return {
        label: {
            TSO: disable_output_check(partial(dynamic.make_dynamic_step_case, workload)),
            ADDONS: partial(addons.make_addons_step_case, workload),
        }
        for label, workload in WORKLOADS.items()
    }
