"""Identifies a trained variable in an optimizer's config, and finds it again after a reload."""

import re
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

from tf_sparse_ops._src.common.variables import Variable, get_variable_path, unwrap_variable

# The entries of `make_reference` and `add_index`, and any of the caller. It is a stored format.
VariableReference: TypeAlias = dict[str, Any]


def make_reference(variable: Variable) -> VariableReference:
    return {"path": get_short_path(variable), "shape": _get_static_shape(variable)}


def add_index(reference: VariableReference, index: int, variable_count: int) -> VariableReference:
    """Returns `reference` with the index of its variable among those of the optimizer's build."""
    return {**reference, "place": index, "of": variable_count}


def match_references(
    references: Sequence[VariableReference], variables: Sequence[Variable], warning_template: str
) -> dict[int, VariableReference]:
    """Returns each reference by the index of its variable.

    Keras numbers the layers of a reloaded subclassed model again, so the paths may differ. A
    reference that matches no variable causes the warning `warning_template.format(path)`.
    """
    paths = [get_short_path(variable) for variable in variables]
    signatures = [
        _make_signature(path, _get_static_shape(variable))
        for path, variable in zip(paths, variables, strict=True)
    ]
    reference_signatures = [
        _make_signature(reference["path"], reference["shape"]) for reference in references
    ]
    references_by_index = {}
    for reference_index, reference in enumerate(references):
        signature = reference_signatures[reference_index]
        candidates = [i for i, other in enumerate(signatures) if other == signature]
        # In the order of preference.
        matches = []
        if reference.get("of") == len(variables) and reference.get("place") in candidates:
            matches.append(reference["place"])
        matches += [index for index in candidates if paths[index] == reference["path"]]
        if "place" not in reference:  # The optimizer was saved before it was built.
            if reference.get("likely_place") in candidates:
                matches.append(reference["likely_place"])
            if reference_signatures.count(signature) == len(candidates):  # Pair them in order.
                matches.append(candidates[reference_signatures[:reference_index].count(signature)])
        if matches:
            references_by_index[matches[0]] = reference
        else:
            warnings.warn(warning_template.format(reference["path"]), stacklevel=2)
    return references_by_index


def _make_signature(path: str, shape: Sequence[int | None]) -> tuple[str, list[int | None]]:
    """Returns `path` without the number that Keras appends to a layer's name, and `shape`."""
    return re.sub(r"_\d+(?=/)", "", path), list(shape)


def _get_static_shape(variable: Variable) -> list[int | None]:
    """Returns the shape, in which the row count of a dynamic table is None."""
    return list(unwrap_variable(variable).shape)


def get_short_path(variable: Variable) -> str:
    """Returns "<layer name>/<variable name>"."""
    return "/".join(get_variable_path(variable).split("/")[-2:])
