"""Common test parameters, and the selection of a subset of their combinations."""

import collections
import itertools
import os

from absl.testing import parameterized

ALL_CASES = "ALL_CASES" in os.environ
FUZZ_CALL_COUNT = int(os.environ.get("FUZZ_CALLS", 300 if ALL_CASES else 120))
FLOAT_DTYPES = ["float16", "bfloat16", "float32", "float64"]
ROW_WIDTHS = [1, 2, 3, 5, 15, 16, 17, 50, 64, 129, 208, 300]


def select_covering_cases(axes, strength, is_valid=lambda *_: True):
    """Selects a small covering array from the product of `axes`, greedily.

    Args:
        axes: For each parameter, its values.
        strength: Each combination of values of this many axes occurs in a selected case, if it
            occurs in any valid case.
        is_valid: Takes one value of each axis, and returns whether that case may be selected.

    Returns:
        A list of tuples, each with one value of each axis.
    """
    axes = [list(axis) for axis in axes]

    def get_case(indices):
        return tuple(axis[index] for axis, index in zip(axes, indices, strict=True))

    # Maps the value indices of a case to the combinations of (axis, value index) that it covers.
    candidates = {
        indices: set(itertools.combinations(enumerate(indices), strength))
        for indices in itertools.product(*(range(len(axis)) for axis in axes))
        if is_valid(*get_case(indices))
    }
    uncovered = set().union(*candidates.values())
    use_counts = collections.Counter()

    def get_priority(indices):
        """Prefers the most new combinations, and then the least used values."""
        use_count = sum(use_counts[axis_and_index] for axis_and_index in enumerate(indices))
        return len(candidates[indices] & uncovered), -use_count

    cases = []
    while uncovered:
        best_indices = max(candidates, key=get_priority)
        cases.append(get_case(best_indices))
        uncovered -= candidates.pop(best_indices)
        use_counts.update(enumerate(best_indices))
    return cases


def select_pairwise_cases(axes, is_valid=lambda *_: True):
    """Covers each pair of values if ALL_CASES is set, and otherwise each value."""
    return select_covering_cases(axes, 2 if ALL_CASES else 1, is_valid)


def parameterize_sampled_product(**axes):
    """A `parameterized.product` for slow tests: without ALL_CASES, it only covers each value."""
    cases = select_covering_cases(axes.values(), len(axes) if ALL_CASES else 1)
    return parameterized.parameters(*(dict(zip(axes, case, strict=True)) for case in cases))
