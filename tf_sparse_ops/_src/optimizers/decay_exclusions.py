"""Keeps the arguments of `exclude_from_weight_decay` in the config, which Keras does not."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

from tf_sparse_ops._src.common.variables import Variable
from tf_sparse_ops._src.optimizers.variable_references import (
    VariableReference,
    add_index,
    make_reference,
    match_references,
)

_UNMATCHED_WARNING = (
    "The optimizer's config excludes '{}' from weight decay, which is not a trainable variable of "
    "this model. To exclude another variable, call `exclude_from_weight_decay`."
)


@dataclasses.dataclass(eq=False)
class DecayExclusions:
    """The variables that have no weight decay.

    Attributes:
        name_patterns: Regular expressions for their names.
        references: Those from a config or, once the optimizer is built, for all of `variables` too.
        variables: Those that the user has passed, until the optimizer is built.
    """

    name_patterns: Sequence[str] = ()
    references: Sequence[VariableReference] = ()
    variables: Sequence[Variable] = ()

    def get_config(self) -> dict[str, object]:
        """Returns the constructor's arguments, or an empty dict if nothing is excluded."""
        config: dict[str, object] = {
            "name_patterns": list(self.name_patterns),
            "references": [*self.references, *map(make_reference, self.variables)],
        }
        return config if any(config.values()) else {}

    def resolve_variables(
        self, variables: Sequence[Variable], get_key: Callable[[Variable], Hashable]
    ) -> list[Variable]:
        """Returns the excluded ones among the `variables` of the optimizer's build."""
        keys = set(map(get_key, self.variables))
        matches = match_references(self.references, variables, _UNMATCHED_WARNING)
        indices = [i for i, v in enumerate(variables) if i in matches or get_key(v) in keys]
        self.references = [
            add_index(make_reference(variables[i]), i, len(variables)) for i in indices
        ]
        self.variables = ()
        return [variables[i] for i in indices]
