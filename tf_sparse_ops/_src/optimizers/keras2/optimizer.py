"""The methods of `tf_keras.optimizers.Optimizer`, implemented with `SparseOptimizerBase`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
import tf_keras

from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.common.framework_internals import keras2_internals, tf_internals
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.common.variables import Variable, get_variable_path, unwrap_variable
from tf_sparse_ops._src.dynamic.shard import DynamicTableShard
from tf_sparse_ops._src.optimizers.base import SparseOptimizerBase
from tf_sparse_ops._src.optimizers.keras2.adapter import Keras2Adapter
from tf_sparse_ops._src.optimizers.serialization import match_keys_by_index
from tf_sparse_ops._src.optimizers.slots import AVERAGE, LAST_STEP, SlotSpec, VariableSlots
from tf_sparse_ops._src.optimizers.validation import validate_range

# A `LearningRateSchedule` is a callable too.
LearningRate: TypeAlias = float | Callable[..., TensorLike]
GradientPairs: TypeAlias = Iterable[tuple[Gradient | None, Variable]]


class Keras2Optimizer(SparseOptimizerBase, tf_keras.optimizers.Optimizer):
    """The base class of the optimizers in `tf_sparse_ops.keras2`."""

    _adapter = Keras2Adapter()

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        learning_rate = arguments["learning_rate"]
        if not callable(learning_rate):
            learning_rate = validate_range("learning_rate", learning_rate)
        name = type(self).__name__ if arguments["name"] is None else arguments["name"]
        super().__init__(arguments, name=name, jit_compile=arguments["jit_compile"])
        self._learning_rate = self._build_learning_rate(learning_rate)

    @property
    def built(self) -> bool:  # type: ignore[override]
        return getattr(self, "_built", False)

    @property
    def variables(self) -> list[tf.Variable]:
        variables = super().variables
        variables += self._list_last_step_slots()  # Keras's list type is also callable.
        return variables

    @tf_internals.disable_autograph
    def build(self, var_list: Sequence[Variable]) -> None:
        if self.built:
            return
        for variable in var_list:
            if DynamicTableShard.from_variable(variable):
                raise TypeError(
                    f"A Keras 2 optimizer cannot train the dynamic table "
                    f"'{get_variable_path(variable)}', which belongs to Keras 3. Use an optimizer "
                    "of tso.optimizers."
                )
        variables = [variable for variable in var_list if not variable.dtype.is_integer]
        penalties = self._prepare_build(variables)
        super().build(variables)
        self._built = True
        states = [VariableSlots(variable) for variable in variables]
        if self.use_ema:
            for state, average in zip(states, self._model_variables_moving_average, strict=True):
                state.add_slot(SlotSpec(AVERAGE), average)
        self._create_slots(states, penalties)
        keras2_internals.clear_cached_children(self)

    def add_variable_from_reference(
        self,
        model_variable: Variable,
        variable_name: str,
        shape: Sequence[int] | None = None,
        initial_value: TensorLike | None = None,
    ) -> tf.Variable:
        initial_value = 0 if initial_value is None else unwrap_variable(initial_value)
        spec = SlotSpec(variable_name, initial_value, shape)
        return self._adapter.create_slot(self, model_variable, spec)

    @tf_internals.disable_autograph
    def apply_gradients(
        self,
        grads_and_vars: GradientPairs,
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
        experimental_aggregate_gradients: bool = True,
    ) -> tf.Variable:
        pairs = list(grads_and_vars)
        self._compute_current_learning_rate()
        if not pairs:
            return self.iterations
        with tf.name_scope(name or self.name or "optimizer"):
            with tf.init_scope():
                self.build([variable for _, variable in pairs])
            gradients, variables = zip(*keras2_internals.filter_empty_gradients(pairs), strict=True)

            def all_reduce(local_gradients: list[Gradient]) -> Sequence[Gradient]:
                if skip_gradients_aggregation or not experimental_aggregate_gradients:
                    return local_gradients
                reduced = self.aggregate_gradients(zip(local_gradients, variables, strict=True))
                return [gradient for gradient, _ in reduced]

            self._apply_gradients(gradients, variables, all_reduce)
        return self.iterations

    def aggregate_gradients(self, grads_and_vars: GradientPairs) -> GradientPairs:
        """With one replica, returns the same tensors, so that they can be fused."""
        if tf.distribute.get_strategy().num_replicas_in_sync == 1:
            return list(grads_and_vars)
        return super().aggregate_gradients(grads_and_vars)

    @tf_internals.disable_autograph
    def update_step(self, gradient: Gradient, variable: Variable) -> None:
        """Applies only the algorithm. An override gets `gradient` summed and clipped."""
        self._apply_algorithm(gradient, variable, self.learning_rate)

    _default_update_step = update_step

    def get_config(self) -> dict[str, Any]:
        learning_rate = self._serialize_hyperparameter(self._learning_rate)
        if not isinstance(learning_rate, dict):
            learning_rate = float(learning_rate)
        return {**super().get_config(), "learning_rate": learning_rate}

    def set_weights(self, weights: Sequence[TensorLike]) -> None:
        super().set_weights(weights)  # It assigns only `_variables`.
        last_steps = weights[len(self._variables) :]
        for slot, value in zip(self._list_last_step_slots(), last_steps, strict=False):
            slot.assign(value)

    def load_own_variables(self, store: Any) -> None:
        slot_maps = [state.slots for state in self._variable_slots.values()]
        keys = match_keys_by_index(len(store.keys()), self.variables, slot_maps)
        if not keys:
            super().load_own_variables(store)  # Keras reports the mismatch.
            return
        for variable in self.variables:
            if id(variable) in keys:
                variable.assign(store[keys[id(variable)]])
        self._reset_missing_slots(keys)

    def _list_last_step_slots(self) -> list[tf.Variable]:
        return [state.slots[LAST_STEP] for state in self._variable_slots.values() if state.penalty]
