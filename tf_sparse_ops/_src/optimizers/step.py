"""One optimizer step: unscale, accumulate, sum duplicates, clip, update, average, constrain.

Unscaling and clipping only compute scalars, which the update op applies as it reads the gradient.
"""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import (
    TensorLike,
    cast,
    convert_number,
    get_accumulation_dtype,
)
from tf_sparse_ops._src.common.sparse_gradients import Gradient, get_values, replace_values
from tf_sparse_ops._src.common.variables import unwrap_variable
from tf_sparse_ops._src.ops.indexed_slices import coalesce_gradient, compute_sum_of_squares
from tf_sparse_ops._src.ops.update import UpdateBatch
from tf_sparse_ops._src.ops.update_fallback import (
    apply_accumulated_penalty,
    compute_penalty_gradient,
    densify_gradient,
    scale_and_clip_gradient,
)
from tf_sparse_ops._src.ops.update_options import UpdateOptions
from tf_sparse_ops._src.optimizers import accumulation, moving_averages
from tf_sparse_ops._src.optimizers.algorithms import (
    Algorithm,
    ElementwiseAlgorithm,
    apply_weight_decay,
)
from tf_sparse_ops._src.optimizers.gradient_fusion import VersionedGradient, defer_gradients
from tf_sparse_ops._src.optimizers.slot_sync import SlotSynchronizer, TableUpdate, lease_tables
from tf_sparse_ops._src.optimizers.slots import (
    GRADIENT_ACCUMULATOR,
    VariableSlots,
    update_replicas,
)
from tf_sparse_ops._src.optimizers.taken_regularizers import get_user_constraint


class AveragingConfig(NamedTuple):
    """How a step updates the moving averages."""

    states: Sequence[VariableSlots]
    rate: TensorLike
    overwrites_variables: tf.Tensor | None  # None without `ema_overwrite_frequency`.


class StepConfig(NamedTuple):
    """The settings of one step. A disabled option is None."""

    algorithm: Algorithm
    update_step_override: Callable[[Gradient, tf.Variable], None] | None
    options: UpdateOptions  # For a variable with weight decay and without a penalty.
    clipnorm: TensorLike | None
    global_clipnorm: TensorLike | None
    accumulation_steps: int | None
    ends_accumulation: tf.Tensor | None  # Whether this step applies the accumulated gradients.
    averaging: AveragingConfig | None

    @property
    def clips_norm(self) -> bool:
        return self.clipnorm is not None or self.global_clipnorm is not None

    @property
    def can_fuse_gradients(self) -> bool:
        """Whether only ApplyUpdates reads the gradients."""
        return (
            isinstance(self.algorithm, ElementwiseAlgorithm)
            and self.update_step_override is None
            and self.accumulation_steps is None
            and not self.clips_norm
        )


class DynamicTableState(NamedTuple):
    """A shard of a dynamic table that a step changes or is counted by."""

    state: VariableSlots
    synchronizer: SlotSynchronizer
    counts_step: bool  # Whether the caller passed the variable, with or without a gradient.


def convert_gradient(gradient: TensorLike, variable: tf.Variable) -> Gradient:
    """Converts to a tensor or slices. As in Keras, a gradient of another dtype is cast."""
    accumulation_dtype = get_accumulation_dtype(variable.dtype)
    values = tf.convert_to_tensor(get_values(gradient), dtype_hint=accumulation_dtype)
    if values.dtype != variable.dtype:
        values = cast(values, accumulation_dtype)
    return replace_values(gradient, values)


def run_step(
    config: StepConfig,
    states: Sequence[VariableSlots],
    gradients: Sequence[Gradient],
    dynamic_tables: Sequence[DynamicTableState],
    count_step: Callable[[], object],
) -> None:
    """Applies `gradients` to `states` and calls `count_step`, with a lease on `dynamic_tables`."""
    _check_dynamic_tables_are_distinct(states, dynamic_tables)
    if config.can_fuse_gradients:
        variables = [unwrap_variable(state.variable) for state in states]
        gradients = defer_gradients(gradients, variables)
    gradient_by_state = dict(zip(states, gradients, strict=True))
    table_updates = [
        _describe_table_update(config, table, gradient_by_state.get(table.state))
        for table in dynamic_tables
    ]
    is_reduced = tf.distribute.get_strategy().num_replicas_in_sync > 1
    with lease_tables(table_updates, is_reduced) as remapped_gradients:
        leased_states = (table.state for table in dynamic_tables)
        remapped = dict(zip(leased_states, remapped_gradients, strict=True))
        gradients = list(map(remapped.get, states, gradients))
        if config.accumulation_steps is None:
            _clip_and_update(config, states, gradients)
        else:
            _accumulate_and_update(config, config.accumulation_steps, states, gradients)
        if config.averaging is not None:
            _apply_averaging(config.averaging)
        _apply_constraints(states)
        count_step()


def _check_dynamic_tables_are_distinct(
    states: Sequence[VariableSlots], dynamic_tables: Sequence[DynamicTableState]
) -> None:
    """BeginUpdate remaps one gradient for each table."""
    gradient_counts = collections.Counter(states)
    for table in dynamic_tables:
        if (count := gradient_counts[table.state]) > 1:
            raise ValueError(
                f"Dynamic table '{table.synchronizer.shard.name}' must have one gradient in a "
                f"step; got {count}. Add the losses, and differentiate their sum."
            )


def _describe_table_update(
    config: StepConfig, table: DynamicTableState, gradient: Gradient | VersionedGradient | None
) -> TableUpdate:
    options, state = config.options, table.state
    decays_all_rows = (
        state.uses_weight_decay and options.has_weight_decay and not options.lazy_weight_decay
    )
    changes_all_rows: TensorLike = False
    if gradient is not None and (
        config.algorithm.updates_all_rows or decays_all_rows or get_user_constraint(state.variable)
    ):
        changes_all_rows = True
    elif config.averaging is not None and config.averaging.overwrites_variables is not None:
        changes_all_rows = config.averaging.overwrites_variables
    ends_step: TensorLike = table.counts_step
    if table.counts_step and config.ends_accumulation is not None:
        ends_step = config.ends_accumulation
    return TableUpdate(table.synchronizer, gradient, changes_all_rows, ends_step)


def _accumulate_and_update(
    config: StepConfig,
    accumulation_steps: int,
    states: Sequence[VariableSlots],
    gradients: Sequence[Gradient],
) -> None:
    accumulators = [state.slots[GRADIENT_ACCUMULATOR] for state in states]
    for accumulator, gradient in zip(accumulators, gradients, strict=True):
        accumulation.add_gradient(accumulator, gradient, config.options.gradient_scale)

    def apply_mean_gradients() -> None:
        sums = [
            accumulation.read_gradient_sum(accumulator, isinstance(gradient, tf.IndexedSlices))
            for accumulator, gradient in zip(accumulators, gradients, strict=True)
        ]
        options = config.options._replace(gradient_scale=1 / accumulation_steps)
        _clip_and_update(config._replace(options=options), states, sums)
        for accumulator, gradient_sum in zip(accumulators, sums, strict=True):
            accumulation.clear_accumulator(accumulator, gradient_sum)

    tf.cond(config.ends_accumulation, apply_mean_gradients, lambda: None)


def _clip_and_update(
    config: StepConfig, states: Sequence[VariableSlots], gradients: Sequence[Gradient]
) -> None:
    if config.clips_norm:
        gradients, scales = _clip_by_norm(config, states, gradients)
    else:
        scales = [config.options.gradient_scale] * len(gradients)
    batch = UpdateBatch()
    for state, gradient, scale in zip(states, gradients, scales, strict=True):
        options = config.options._replace(
            gradient_scale=scale,
            weight_decay=config.options.weight_decay if state.uses_weight_decay else 0.0,
            penalty=state.penalty,
        )
        _update_variable(config, batch, state, gradient, options)
    batch.flush()


def _clip_by_norm(
    config: StepConfig, states: Sequence[VariableSlots], gradients: Sequence[Gradient]
) -> tuple[list[Gradient], list[TensorLike]]:
    """Returns the gradients without duplicates, and the factors that unscale and clip them."""
    coalesced, squared_norms = [], []
    for state, gradient in zip(states, gradients, strict=True):
        variable = unwrap_variable(state.variable)
        with tf.device(variable.device):
            gradient = coalesce_gradient(gradient, variable)
            squared_norms.append(compute_sum_of_squares(get_values(gradient)))
        coalesced.append(gradient)

    def compute_scale(squared_norm: tf.Tensor, max_norm: TensorLike) -> tf.Tensor:
        scale = config.options.gradient_scale
        norm = scale * tf.sqrt(squared_norm)
        return scale * max_norm / tf.maximum(norm, convert_number(max_norm))

    if config.clipnorm is not None or not squared_norms:
        return coalesced, [compute_scale(square, config.clipnorm) for square in squared_norms]
    global_scale = compute_scale(tf.add_n(squared_norms), config.global_clipnorm)
    return coalesced, [global_scale] * len(coalesced)


def _update_variable(
    config: StepConfig,
    batch: UpdateBatch,
    state: VariableSlots,
    gradient: Gradient,
    options: UpdateOptions,
) -> None:
    """Updates each replica of the variable, or adds its update to `batch`."""
    slots, algorithm = state.get_update_slots(), config.algorithm

    def update_replica(variable: tf.Variable, *slot_replicas: tf.Variable) -> None:
        local_slots = dict(zip(slots, slot_replicas, strict=True))
        if config.update_step_override is not None:
            prepared = _prepare_override(algorithm, variable, local_slots, gradient, options)
            config.update_step_override(prepared, variable)
        elif isinstance(algorithm, ElementwiseAlgorithm):
            batch.add_update(algorithm.describe_update(variable, local_slots, gradient, options))
        else:
            algorithm.update_variable(variable, local_slots, gradient, options)

    update_replicas([state.variable, *slots.values()], update_replica)


def _prepare_override(
    algorithm: Algorithm,
    variable: tf.Variable,
    slots: Mapping[str, tf.Variable],
    gradient: Gradient,
    options: UpdateOptions,
) -> Gradient:
    """Does the work of ApplyUpdates that precedes its rule, for an overridden `update_step`.

    Applies the weight decay and the penalty of the missed steps to `variable`. Returns the
    gradient summed, unscaled, clipped, and with the penalty of this step.
    """
    dtype = get_accumulation_dtype(variable.dtype)
    if options.penalty and algorithm.updates_all_rows:  # The penalty applies to every row.
        gradient = densify_gradient(gradient, variable, dtype)
    gradient = coalesce_gradient(gradient, variable)
    values = cast(get_values(gradient), dtype)
    values = scale_and_clip_gradient(values, options)
    indices = gradient.indices if isinstance(gradient, tf.IndexedSlices) else None
    if options.penalty:
        values += compute_penalty_gradient(variable, indices, options.penalty)
    apply_weight_decay(variable, gradient, options)
    if options.penalty and isinstance(algorithm, ElementwiseAlgorithm):
        rule = algorithm.get_rule(variable, options)
        hyperparameters = list(rule.hyperparameters.values())
        variables = [variable, *slots.values()]
        apply_accumulated_penalty(rule.name, variables, indices, values, hyperparameters, options)
    return replace_values(gradient, cast(values, variable.dtype))


def _apply_averaging(averaging: AveragingConfig) -> None:
    moving_averages.update_averages(averaging.states, averaging.rate)
    if averaging.overwrites_variables is not None:
        tf.cond(
            averaging.overwrites_variables,
            lambda: moving_averages.overwrite_variables(averaging.states),
            lambda: None,
        )


def _apply_constraints(states: Sequence[VariableSlots]) -> None:
    for state in states:
        constraint = get_user_constraint(state.variable)
        if constraint is not None:
            update_replicas([state.variable], functools.partial(_constrain_variable, constraint))


def _constrain_variable(constraint: Callable[..., tf.Tensor], variable: tf.Variable) -> None:
    variable.assign(constraint(variable))
