"""Tracks which variables have a lazy regularizer, from the request to the optimizer's config."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.variables import (
    Variable,
    require_variable,
)
from tf_sparse_ops._src.dynamic.table import GrowingTable
from tf_sparse_ops._src.ops.update_options import Penalty
from tf_sparse_ops._src.optimizers.taken_regularizers import (
    get_taken_penalty,
    list_partitions,
    record_variable_penalty,
)
from tf_sparse_ops._src.optimizers.validation import validate_range
from tf_sparse_ops._src.optimizers.variable_references import (
    add_index,
    get_short_path,
    make_reference,
    match_references,
)

# An element of "regularizers" in an optimizer's config. Its keys are a stored format:
#   l1, l2        the strengths
#   path, shape   those of the variable
#   taken         whether the regularizer was its layer's, which has it again after a load
#   place, of     the variable's index and the number of variables, once the optimizer is built
#   likely_place  its index in the `trainable_variables` of the model that it was taken from
RegularizerConfig: TypeAlias = dict[str, Any]

_UNMATCHED_WARNING = (
    "The optimizer's config regularizes '{}', which is not a trainable variable of this model. To "
    "regularize another variable, call `regularize`."
)


class PenaltyRequest(NamedTuple):
    """A penalty for a table, whose variable may not exist yet."""

    penalty: Penalty
    get_table: Callable[[], Variable | None]  # Returns None while the layer is not built.
    source_model: Any = None  # The argument of `take_regularizers`. None for `regularize`.


class ResolvedPenalties(NamedTuple):
    by_index: dict[int, Penalty]
    # The variables of a loaded model that have the regularizer which was taken from them.
    reloaded_variables: list[Variable]


@dataclasses.dataclass
class _VariableRequests:
    """The last request of each kind for one variable. Their penalties add up."""

    variable: Variable
    explicit: PenaltyRequest | None = None
    taken: PenaltyRequest | None = None

    def make_config(self) -> RegularizerConfig:
        penalties = [request.penalty for request in (self.explicit, self.taken) if request]
        config = _make_config(self.variable, penalties)
        if self.taken is not None:
            # The optimizer's index is the same, unless it trains a subset of the variables.
            candidates = enumerate(self.taken.source_model.trainable_variables)
            index = next((i for i, variable in candidates if variable is self.variable), None)
            config |= {"taken": True, "likely_place": index}
        return config


class LazyRegularizers:
    """The lazy regularizers of one optimizer: requests until it is built, and configs after."""

    def __init__(self, configs: Sequence[Mapping[str, Any]] = ()) -> None:
        self._requests: list[PenaltyRequest] = []
        self._configs = [dict(config) for config in configs]

    def add_request(self, request: PenaltyRequest) -> None:
        self._requests.append(request)
        _record_if_taken(request)

    def get_config(self) -> list[RegularizerConfig]:
        configs = [dict(config) for config in self._configs]
        return configs + [requests.make_config() for requests in self._group_requests()]

    def resolve_penalties(
        self, variables: Sequence[Variable], get_key: Callable[[Variable], Hashable]
    ) -> ResolvedPenalties:
        """Matches the configs and the requests with the `variables` of the optimizer's build."""
        configs = match_references(self._configs, variables, _UNMATCHED_WARNING)
        reloaded_variables = []
        for index, config in configs.items():
            if config["taken"]:
                reloaded_variables.append(variables[index])
                record_variable_penalty(variables[index], _get_penalty(config))
        for request in self._requests:  # Its layer may have been built since `add_request`.
            _record_if_taken(request)

        index_by_key = {get_key(variable): index for index, variable in enumerate(variables)}
        for requests in self._group_requests():
            key = get_key(requests.variable)
            if key not in index_by_key:
                raise ValueError(
                    f"This optimizer regularizes '{get_short_path(requests.variable)}', but does "
                    f"not train it: it is not among the {len(variables)} variables passed to build."
                )
            configs[index_by_key[key]] = requests.make_config()
        for index, variable in enumerate(variables):  # An earlier optimizer may have taken one.
            if index not in configs and (penalty := get_taken_penalty(variable)):
                configs[index] = _make_config(variable, [penalty])

        self._requests = []
        self._configs = [
            add_index(configs[index], index, len(variables)) for index in sorted(configs)
        ]
        penalties = {index: _get_penalty(config) for index, config in configs.items()}
        return ResolvedPenalties(penalties, reloaded_variables)

    def _group_requests(self) -> list[_VariableRequests]:
        """Groups the requests by variable, without those for unbuilt or frozen tables."""
        by_variable_id: dict[int, _VariableRequests] = {}
        for request in self._requests:
            table = request.get_table()
            if table is None or not table.trainable:
                continue
            for variable in list_partitions(table):
                requests = by_variable_id.setdefault(id(variable), _VariableRequests(variable))
                if request.source_model is None:
                    requests.explicit = request
                else:
                    requests.taken = request
        return list(by_variable_id.values())


def make_requests(
    variables: Variable | Iterable[Variable], regularizer: object
) -> list[PenaltyRequest]:
    """Validates the arguments of `regularize`, and returns a request for each variable."""
    strengths = Penalty.from_regularizer(regularizer)
    if strengths is None:
        raise TypeError(f"regularizer must be Keras's L1, L2 or L1L2; got {regularizer!r}.")
    penalty = Penalty(validate_range("l1", strengths.l1), validate_range("l2", strengths.l2))

    def make_request(variable: Variable) -> PenaltyRequest:
        if not isinstance(variable, tf_internals.ShardedVariable):
            require_variable(variable, "each element of variables")
        return PenaltyRequest(penalty, lambda: variable)

    tables: Iterable[Variable]
    if tf.is_tensor(variables) or isinstance(
        variables, (tf_internals.ShardedVariable, GrowingTable)
    ):
        tables = [variables]
    else:
        tables = variables.values() if isinstance(variables, Mapping) else variables
    requests = []
    for table in tables:
        if isinstance(table, GrowingTable):
            requests += [make_request(shard.rows) for shard in table.shards]
        else:
            requests.append(make_request(table))
    return requests


def _record_if_taken(request: PenaltyRequest) -> None:
    if request.source_model is not None and (table := request.get_table()) is not None:
        for variable in list_partitions(table):
            record_variable_penalty(variable, request.penalty)


def _make_config(variable: Variable, penalties: Sequence[Penalty]) -> RegularizerConfig:
    return {
        **make_reference(variable),
        # A reloaded layer also has a regularizer again that an earlier optimizer took.
        "taken": get_taken_penalty(variable) is not None,
        "l1": sum(penalty.l1 for penalty in penalties),
        "l2": sum(penalty.l2 for penalty in penalties),
    }


def _get_penalty(config: RegularizerConfig) -> Penalty:
    return Penalty(config["l1"], config["l2"])
