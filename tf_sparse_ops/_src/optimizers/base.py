"""The base class of the optimizers, for Keras 3 and Keras 2."""

import functools
import math
import warnings
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import FLOAT_DTYPES, TensorLike, convert_number
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.replicas import sum_over_replicas
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.common.variables import Variable, get_variable_path, unwrap_variable
from tf_sparse_ops._src.dynamic.shard import DynamicTableShard
from tf_sparse_ops._src.ops.update_options import Penalty, UpdateOptions
from tf_sparse_ops._src.optimizers import moving_averages, serialization, step
from tf_sparse_ops._src.optimizers.adapter import KerasAdapter
from tf_sparse_ops._src.optimizers.algorithms import Algorithm, ElementwiseAlgorithm
from tf_sparse_ops._src.optimizers.decay_exclusions import DecayExclusions
from tf_sparse_ops._src.optimizers.regularization import LazyRegularizers, make_requests
from tf_sparse_ops._src.optimizers.slot_sync import SlotSynchronizer, TableUpdate, lease_tables
from tf_sparse_ops._src.optimizers.slots import (
    KEYS,
    KEYS_CHECKSUM,
    LAST_STEP,
    SlotSpec,
    VariableSlots,
)
from tf_sparse_ops._src.optimizers.taken_regularizers import make_dropped_penalty_error
from tf_sparse_ops._src.optimizers.validation import Scalar, is_enabled, validate_range

_NON_NEGATIVE_OPTIONS = ("weight_decay", "clipnorm", "global_clipnorm", "clipvalue")
# The arguments that the base optimizers of both Keras versions take.
_KERAS_OPTIONS = (*_NON_NEGATIVE_OPTIONS, "use_ema", "ema_momentum", "ema_overwrite_frequency")
# A dense gradient of a regularized table with this many elements causes a warning.
_MIN_LARGE_TABLE_SIZE = 2**20
_EXCLUSIONS_KEY = "weight_decay_exclusions"  # In the config.


class SparseOptimizerBase:
    """The methods that all optimizers of tf_sparse_ops have, in Keras 3 and Keras 2."""

    # Set by the subclass for each Keras version, which also derives from that Keras's optimizer.
    _adapter: ClassVar[KerasAdapter]
    _default_update_step: ClassVar[Callable[..., None]]  # Identifies an override by a user.
    # Set by each public class.
    _algorithm_class: ClassVar[type[Algorithm]]

    # Inherited from the Keras optimizer.
    built: bool
    iterations: TensorLike
    learning_rate: TensorLike
    weight_decay: Scalar | None
    clipnorm: Scalar | None
    global_clipnorm: Scalar | None
    clipvalue: Scalar | None
    use_ema: bool
    ema_overwrite_frequency: int | None
    update_step: Callable[..., None]
    _iterations: Variable  # Unlike `iterations`, it also counts the steps that only accumulate.
    _var_key: Callable[[Variable], Hashable]
    _use_weight_decay: Callable[[Variable], bool]

    # By `_var_key`. `_synchronizers` has an entry for each shard of a dynamic table.
    _variable_slots: dict[Hashable, VariableSlots]
    _synchronizers: dict[Hashable, SlotSynchronizer]
    _merged_slots: dict[str, Variable] | None = None
    _decay_exclusions = DecayExclusions()  # For an optimizer that an earlier release pickled.

    def __init__(self, arguments: Mapping[str, Any], **keras_arguments: Any) -> None:
        # `arguments` is the `locals()` of a public constructor, which only declares a signature.
        # `keras_arguments` are those that differ between the Keras versions.
        keras_arguments |= {name: arguments[name] for name in _KERAS_OPTIONS}
        other_arguments = dict(arguments["kwargs"])
        exclusions = DecayExclusions(**other_arguments.pop(_EXCLUSIONS_KEY, {}))
        super().__init__(**keras_arguments, **other_arguments)
        self._decay_exclusions = exclusions
        for name in _NON_NEGATIVE_OPTIONS:
            if arguments[name] is not None:
                validate_range(name, arguments[name])
        self.lazy_weight_decay = arguments.get("lazy_weight_decay", False)
        self._regularizers = LazyRegularizers(arguments["regularizers"])
        self._has_checked_gradients = False
        vars(self).update(_variable_slots={}, _synchronizers={})  # Bypasses Keras's tracking.

        names = self._algorithm_class.list_hyperparameter_names()
        algorithm = self._algorithm_class(**{name: arguments[name] for name in names})
        algorithm.validate()
        for name in names:
            setattr(self, name, getattr(algorithm, name))

    def regularize(self, variables: Variable | Iterable[Variable], regularizer: object) -> None:
        """Gives `variables` a lazy L1, L2 or L1L2, whose cost depends only on the batch's rows.

        After clipping, `l1 * sign(w) + 2 * l2 * w` is added to a row's gradient. The steps since
        the row's last update first shrink it toward zero. The reported loss excludes the penalty.
        `Adam` and `AdamW` update every row, and so apply the penalty to every row at each step.

        >>> table, optimizer = tf.Variable([1.0, 1.0]), tso.optimizers.SGD(0.5)
        >>> optimizer.regularize([table], keras.regularizers.L2(0.25))
        >>> for row in (0, 1):
        ...     optimizer.apply([tf.IndexedSlices(tf.zeros(1), tf.constant([row]))], [table])
        >>> table.numpy().astype(float).round(3).tolist()
        [0.75, 0.529]

        Args:
            variables: A variable or a dynamic table, or a list or dict of them.
            regularizer: An `L1`, `L2` or `L1L2` of Keras.

        Raises:
            TypeError: If an argument has another type, or the optimizer is `Adafactor`.
            ValueError: If the optimizer is already built, or a strength is negative.
        """
        self._check_can_regularize("regularize")
        for request in make_requests(variables, regularizer):
            self._regularizers.add_request(request)

    def take_regularizers(self, model: Any) -> None:
        """Moves each table's L1, L2 or L1L2 from `model` into this optimizer, as by `regularize`.

        The tables are those of `Embedding` and of the layers of tf_sparse_ops, at any depth. Other
        regularizers stay. A later element-wise optimizer of tf_sparse_ops applies the penalties
        too, and any other optimizer raises an error.

        >>> table = keras.layers.Embedding(1000, 8, embeddings_regularizer="l2")
        >>> model = keras.Sequential([keras.Input((5,), dtype="int64"), table])
        >>> tso.optimizers.Adagrad().take_regularizers(model)
        >>> model.losses
        []

        Args:
            model: A model or a layer, built or not.

        Raises:
            TypeError: If the optimizer is `Adafactor`.
            ValueError: If the optimizer is already built.
        """
        self._check_can_regularize("take_regularizers")
        for layer in model._flatten_layers():
            for request in self._adapter.take_layer_regularizers(layer):
                self._regularizers.add_request(request._replace(source_model=model))

    def exclude_from_weight_decay(
        self, var_list: Iterable[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Excludes variables from weight decay, as in Keras. The config keeps the exclusions.

        Args:
            var_list: The variables to exclude.
            var_names: Regular expressions for the names of variables to exclude.

        Raises:
            ValueError: If the optimizer is already built.
        """
        variables, name_patterns = list(var_list or ()), list(var_names or ())
        super().exclude_from_weight_decay(variables, name_patterns)  # type: ignore[misc]
        self._decay_exclusions = DecayExclusions(name_patterns, variables=variables)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """With `use_ema`, overwrites variables with their moving averages.

        Args:
            var_list: The variables to overwrite.
        """
        if not self.use_ema:
            return
        updates = [
            TableUpdate(self._synchronizers[key], changes_all_rows=True)
            for key in map(self._var_key, var_list)
            if key in self._synchronizers
        ]
        with lease_tables(updates):
            moving_averages.overwrite_variables(self._get_states(var_list))

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments, with the current value of each variable."""
        config = super().get_config()  # type: ignore[misc]
        if not self._algorithm_class.updates_all_rows:
            config["lazy_weight_decay"] = self.lazy_weight_decay
        config |= self._get_hyperparameters()
        if regularizers := self._regularizers.get_config():
            config["regularizers"] = regularizers
        if exclusions := self._decay_exclusions.get_config():
            config[_EXCLUSIONS_KEY] = exclusions
        return {
            name: float(value.numpy()) if tf.is_tensor(value) else value
            for name, value in config.items()
        }

    def _get_hyperparameters(self) -> dict[str, Any]:
        names = self._algorithm_class.list_hyperparameter_names()
        return {name: getattr(self, name) for name in names}

    def _make_algorithm(self) -> Algorithm:
        """Returns the algorithm with the current values of this optimizer's attributes."""
        return self._algorithm_class(**self._get_hyperparameters())

    def _is_elementwise(self) -> bool:
        return issubclass(self._algorithm_class, ElementwiseAlgorithm)

    def _check_can_regularize(self, method_name: str) -> None:
        if not self._is_elementwise():
            raise TypeError(
                f"{type(self).__name__} does not support {method_name}, because it reads every row "
                "at each step. Set the regularizer on the layer instead."
            )
        if self.built:
            raise ValueError(
                f"{method_name} must be called before the optimizer is built, which the first "
                "training step does; got optimizer.built=True."
            )

    # Building. A subclass's `build` calls `_prepare_build`, Keras's `build`, and `_create_slots`.

    def _prepare_build(self, variables: Sequence[Variable]) -> dict[int, Penalty]:
        """Validates `variables` before any slot exists, and returns their penalties by index."""
        for variable in variables:
            path = get_variable_path(variable)
            if unwrap_variable(variable).dtype not in FLOAT_DTYPES:
                raise TypeError(
                    f"Variable '{path}' must have a real floating dtype; got {variable.dtype}."
                )
            if DynamicTableShard.from_variable(variable) and not self._is_elementwise():
                raise TypeError(
                    f"{type(self).__name__} cannot train the dynamic table '{path}', because its "
                    "slots are shared between rows. Use an element-wise optimizer of "
                    "tso.optimizers, such as RowwiseAdagrad."
                )
        penalties, reloaded = self._regularizers.resolve_penalties(variables, self._var_key)
        if penalties and not self._is_elementwise():
            raise make_dropped_penalty_error(variables[min(penalties)])
        if self._decay_exclusions.get_config():
            excluded = self._decay_exclusions.resolve_variables(variables, self._var_key)
            name_patterns = self._decay_exclusions.name_patterns
            super().exclude_from_weight_decay(excluded, name_patterns)  # type: ignore[misc]
        # A dynamic table rejects an unregistered optimizer when Keras's `build` reads its variable.
        for variable in variables:
            if shard := DynamicTableShard.from_variable(variable):
                shard.optimizers.add(self)
        if reloaded:
            self._adapter.remove_regularizers(reloaded)
        return {index: penalty for index, penalty in penalties.items() if any(penalty)}

    def _create_slots(
        self, states: Sequence[VariableSlots], penalties: Mapping[int, Penalty]
    ) -> None:
        """Adds the remaining slots to `states`, which hold those from Keras's `build`.

        The order of creation is a stored format.
        """

        def create_slot(state: VariableSlots, spec: SlotSpec) -> None:
            state.add_slot(spec, self._adapter.create_slot(self, state.variable, spec))

        algorithm = self._make_algorithm()
        groups_by_variable = [algorithm.list_slot_groups(state.variable) for state in states]
        for specs_by_variable in zip(*groups_by_variable, strict=True):
            for state, specs in zip(states, specs_by_variable, strict=True):
                # Keras creates no slot of the variable's shape for such a variable.
                is_overwritten = getattr(state.variable, "overwrite_with_gradient", False)
                for spec in specs:
                    if spec.shape is not None or not is_overwritten:
                        create_slot(state, spec)
        for index, state in enumerate(states):
            state.uses_weight_decay = self._use_weight_decay(state.variable)
            state.penalty = penalties.get(index)
            if state.penalty:
                shape = state.variable.shape[:1]
                create_slot(state, SlotSpec(LAST_STEP, self._read_step_count(), shape, tf.int64))
            if DynamicTableShard.from_variable(state.variable):
                create_slot(state, SlotSpec(KEYS, 0, [0], tf.int64))
                create_slot(state, SlotSpec(KEYS_CHECKSUM, 0, [], tf.int64))
            self._variable_slots[self._var_key(state.variable)] = state
        self._track_slots(states)

    def _read_step_count(self) -> int:
        with tf.init_scope():
            return int(convert_number(self.iterations, tf.int64)) if tf.executing_eagerly() else 0

    def _get_states(self, variables: Iterable[Variable]) -> list[VariableSlots]:
        try:
            return [self._variable_slots[self._var_key(variable)] for variable in variables]
        except KeyError as error:
            raise ValueError(
                f"Unknown variable {error}: this optimizer was built for other variables. Call "
                "optimizer.build with all variables first, or use one optimizer for each set."
            ) from None

    # Training.

    def _apply_gradients(
        self,
        gradients: Sequence[TensorLike],
        variables: Sequence[Variable],
        all_reduce: Callable[[list[Gradient]], Sequence[Gradient]],
        loss_scale: Scalar | None = None,
        accumulation_steps: int | None = None,
        unused_variables: Sequence[Variable] = (),
    ) -> None:
        """Sums `gradients` over the replicas, and runs one step.

        `unused_variables` have no gradient, but a dynamic table among them counts the step too.
        """
        states = self._get_states(variables)
        dynamic_tables = self._list_dynamic_tables([*variables, *unused_variables])
        gradients = [
            step.convert_gradient(gradient, unwrap_variable(variable))
            for gradient, variable in zip(gradients, variables, strict=True)
        ]
        if not self._has_checked_gradients:
            self._has_checked_gradients = True
            self._warn_of_dense_gradients(gradients, variables)

        @tf_internals.disable_autograph
        def run_step(summed_gradients: Sequence[Gradient]) -> None:
            config = self._make_step_config(states, loss_scale, accumulation_steps)
            step.run_step(config, states, summed_gradients, dynamic_tables, self._count_step)

        def run_merged_step(strategy: tf.distribute.Strategy, per_replica: list[Any]) -> None:
            # After the all-reduce, every replica holds the same gradients.
            run_step([strategy.experimental_local_results(value)[0] for value in per_replica])

        if tf.distribute.in_cross_replica_context():
            run_step(gradients)
        elif tf.distribute.has_strategy():
            summed = sum_over_replicas(gradients, all_reduce)
            tf_internals.maybe_merge_call(run_merged_step, tf.distribute.get_strategy(), summed)
        else:
            run_step(sum_over_replicas(gradients, all_reduce))

    def _apply_algorithm(
        self, gradient: Gradient, variable: Variable, learning_rate: TensorLike
    ) -> None:
        """Implements `update_step`: the algorithm without clipping, weight decay or penalty."""
        (state,) = self._get_states([variable])
        slots = {
            name: unwrap_variable(slot)
            for name, slot in state.get_update_slots().items()
            if name != LAST_STEP
        }
        variable = unwrap_variable(variable)
        gradient = step.convert_gradient(gradient, variable)
        options = self._make_default_options(learning_rate)
        self._make_algorithm().update_variable(variable, slots, gradient, options)

    def _count_step(self) -> None:
        self._iterations.assign_add(1)

    def _list_dynamic_tables(self, variables: Sequence[Variable]) -> list[step.DynamicTableState]:
        """Returns those among `variables`, or all with `use_ema`, which updates all averages."""
        if not self._synchronizers:
            return []
        keys = set(map(self._var_key, variables))
        return [
            step.DynamicTableState(self._variable_slots[key], synchronizer, key in keys)
            for key, synchronizer in self._synchronizers.items()
            if key in keys or self.use_ema
        ]

    def _make_default_options(self, learning_rate: TensorLike) -> UpdateOptions:
        return UpdateOptions(
            convert_number(learning_rate), convert_number(self.iterations, tf.int64)
        )

    def _make_step_config(
        self,
        states: Sequence[VariableSlots],
        loss_scale: Scalar | None,
        accumulation_steps: int | None,
    ) -> step.StepConfig:
        clipnorm = _read_option(self.clipnorm)
        global_clipnorm = _read_option(self.global_clipnorm)
        clips_norm = clipnorm is not None or global_clipnorm is not None
        options = self._make_default_options(self.learning_rate)._replace(
            gradient_scale=1 / _read_option(loss_scale, 1.0),
            clip_value=math.inf if clips_norm else _read_option(self.clipvalue, math.inf),
            weight_decay=_read_option(self.weight_decay, 0.0),
            lazy_weight_decay=self.lazy_weight_decay,
        )
        ends_accumulation = None
        if accumulation_steps is not None:
            ends_accumulation = tf.equal((self._iterations + 1) % accumulation_steps, 0)
        update_step_override = None
        if getattr(self.update_step, "__func__", None) is not type(self)._default_update_step:
            update_step_override = functools.partial(self._adapter.call_update_step, self)
        return step.StepConfig(
            algorithm=self._make_algorithm(),
            update_step_override=update_step_override,
            options=options,
            clipnorm=clipnorm,
            global_clipnorm=global_clipnorm,
            accumulation_steps=accumulation_steps,
            ends_accumulation=ends_accumulation,
            averaging=self._make_averaging_config(states, options.step_count)
            if self.use_ema
            else None,
        )

    def _make_averaging_config(
        self, states: Sequence[VariableSlots], step_count: TensorLike
    ) -> step.AveragingConfig:
        if self._adapter.averages_all_variables:
            states = list(self._variable_slots.values())
        overwrites_variables = None
        if self.ema_overwrite_frequency:
            overwrites_variables = tf.equal((step_count + 1) % self.ema_overwrite_frequency, 0)
        rate = self._adapter.get_average_rate(self)
        return step.AveragingConfig(states, rate, overwrites_variables)

    def _warn_of_dense_gradients(
        self, gradients: Sequence[Gradient], variables: Sequence[Variable]
    ) -> None:
        candidates = [
            variable
            for gradient, variable in zip(gradients, variables, strict=True)
            if not isinstance(gradient, tf.IndexedSlices)
            and (variable.shape.num_elements() or 0) >= _MIN_LARGE_TABLE_SIZE
        ]
        is_lazy = self._is_elementwise() and not self._algorithm_class.updates_all_rows
        if not (candidates and is_lazy):
            return
        if tables := self._adapter.select_regularized_tables(candidates):
            others = f" and of {len(tables) - 1} more" if len(tables) > 1 else ""
            warnings.warn(
                f"A regularizer makes the gradient of table '{get_variable_path(tables[0])}'"
                f"{others} dense, so each step updates every row. For an L1, L2 or L1L2, call "
                "optimizer.take_regularizers(model) before training.",
                stacklevel=3,
            )

    # Saving and loading.

    def _track_slots(self, states: Sequence[VariableSlots]) -> None:
        """Adds the slots to checkpoints, which also restores them from one that was read before."""
        # `_states` and `_states_by_name` are checkpoint keys.
        self._states = [list(state.get_update_slots().values()) for state in states]
        if slots_by_name := serialization.group_slots_by_name(states):
            tf_internals.add_to_checkpoints(self, "_states_by_name", slots_by_name)
        # `vars` bypasses Keras's tracking.
        vars(self)["_merged_slots"] = serialization.merge_partitioned_slots(states)
        if regularized_states := [state for state in states if state.penalty]:
            serialization.reset_missing_last_steps_on_restore(self._iterations, regularized_states)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)  # type: ignore[misc]
        return serialization.select_checkpoint_children(children, self._merged_slots)

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        if self._merged_slots:
            return self._trackable_children().get(name)
        # This also finds the lists by index, which checkpoints up to release 0.2.0 use.
        return super()._lookup_dependency(name)  # type: ignore[misc]

    def _reset_missing_slots(self, loaded_ids: Container[int]) -> None:
        """Initializes each slot whose id is not in `loaded_ids`, after a Keras file was loaded."""
        paths = set()
        for state in self._variable_slots.values():
            for name, slot in state.slots.items():
                if id(slot) in loaded_ids:
                    continue
                state.reset_slot(name, self._read_step_count())
                if name != LAST_STEP:
                    paths.add(get_variable_path(state.variable))
        if paths:
            warnings.warn(
                f"The file has no optimizer state for {sorted(paths)}, so their slots are reset to "
                "the initial values.",
                stacklevel=3,
            )


def _read_option(option: Scalar | None, disabled_value: float | None = None) -> TensorLike:
    """Returns the option as a float64 tensor or a float, or `disabled_value` for None and 0."""
    if tf.is_tensor(option):
        return convert_number(option)
    return float(option) if option is not None and is_enabled(option) else disabled_value
