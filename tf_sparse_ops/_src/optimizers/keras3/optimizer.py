"""The methods of `keras.optimizers.Optimizer`, implemented with `SparseOptimizerBase`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.dispatch import require_tensorflow_backend
from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.common.variables import Variable
from tf_sparse_ops._src.layers import large_variables
from tf_sparse_ops._src.optimizers.base import SparseOptimizerBase
from tf_sparse_ops._src.optimizers.keras3 import serialization
from tf_sparse_ops._src.optimizers.keras3.adapter import Keras3Adapter
from tf_sparse_ops._src.optimizers.keras3.slot_serialization import OptimizerLayout
from tf_sparse_ops._src.optimizers.keras3.swappable_averages import SwappableAverages
from tf_sparse_ops._src.optimizers.slots import (
    AVERAGE,
    GRADIENT_ACCUMULATOR,
    SlotSpec,
    VariableSlots,
)
from tf_sparse_ops._src.optimizers.validation import POSITIVE, validate_range

# A `LearningRateSchedule` is a callable too.
LearningRate: TypeAlias = float | Callable[..., TensorLike]


class Keras3Optimizer(SparseOptimizerBase, keras.optimizers.Optimizer):
    """The base class of `tso.optimizers`."""

    _adapter = Keras3Adapter()

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        require_tensorflow_backend(type(self).__name__)
        learning_rate = arguments["learning_rate"]
        if not callable(learning_rate):
            learning_rate = validate_range("learning_rate", learning_rate)
        super().__init__(
            arguments,
            learning_rate=learning_rate,
            loss_scale_factor=arguments["loss_scale_factor"],
            gradient_accumulation_steps=arguments["gradient_accumulation_steps"],
            name=arguments["name"],
        )
        if self.loss_scale_factor is not None:
            validate_range("loss_scale_factor", self.loss_scale_factor, POSITIVE)

    @tf_internals.disable_autograph
    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return
        penalties = self._prepare_build(variables)
        super().build(variables)
        states = [VariableSlots(variable) for variable in variables]
        if self.use_ema:
            _add_keras_slots(states, AVERAGE, self._model_variables_moving_average)
        if self.gradient_accumulation_steps:
            _add_keras_slots(states, GRADIENT_ACCUMULATOR, self._accumulated_gradients)
        self._create_slots(states, penalties)
        if self.use_ema:  # Bypasses tracking, so that checkpoints keep Keras's own list.
            averages = SwappableAverages(states, self._synchronizers.values())
            self.__dict__["_model_variables_moving_average"] = averages

    def add_variable_from_reference(
        self, reference_variable: Variable, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        spec = SlotSpec(name or "var", initializer)
        return self._adapter.create_slot(self, reference_variable, spec)

    @tf_internals.disable_autograph
    def apply(
        self,
        grads: Sequence[Gradient | None],
        trainable_variables: Sequence[Variable] | None = None,
    ) -> None:
        if len(grads) == 0:
            return
        if trainable_variables is None:
            if not self.built:
                raise ValueError(
                    "trainable_variables must be passed unless optimizer.build(variables) was "
                    "called; got trainable_variables=None."
                )
            trainable_variables = self._trainable_variables
        variables = list(trainable_variables)
        if len(grads) != len(variables):
            raise ValueError(
                f"len(grads) = {len(grads)} must equal len(trainable_variables) = {len(variables)}."
            )
        if not self.built:
            with keras.name_scope(self.name, caller=self):
                self.build(variables)
        self._check_variables_are_known(variables)
        pairs = zip(grads, variables, strict=True)
        unused_variables = [variable for gradient, variable in pairs if gradient is None]
        grads, variables = self._filter_empty_gradients(grads, variables)
        grads, variables = self._overwrite_variables_directly_with_gradients(grads, variables)
        self._apply_gradients(
            grads,
            variables,
            _all_reduce,
            loss_scale=self.loss_scale_factor,
            accumulation_steps=self.gradient_accumulation_steps or None,
            unused_variables=unused_variables,
        )

    @tf_internals.disable_autograph
    def update_step(
        self, gradient: Gradient, variable: Variable, learning_rate: TensorLike
    ) -> None:
        """Applies only the algorithm. An override gets `gradient` summed, unscaled and clipped."""
        self._apply_algorithm(gradient, variable, learning_rate)

    _default_update_step = update_step

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        # Keras saves a `keras.Variable` attribute with the slots, so loading must recreate it.
        for name in config.keys() - {"learning_rate"}:
            if isinstance(getattr(self, name, None), keras.Variable):
                config[name] = {"variable": config[name]}
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        for name, value in config.items():
            if isinstance(value, dict) and set(value) == {"variable"}:
                config[name] = keras.Variable(value["variable"], trainable=False)
        return super().from_config(config, custom_objects)

    def save_own_variables(self, store: Any) -> None:
        serialization.save_variables(store, self._describe_layout())

    def load_own_variables(self, store: Any) -> None:
        if self.built:
            layout = self._describe_layout()
            if loaded_ids := serialization.load_variables(store, layout, self._load_variable):
                self._reset_missing_slots(loaded_ids)
                return
        elif len(store.keys()) == len(self.variables):
            super().load_own_variables(store)
            return
        warnings.warn(
            f"Skipping variable loading for optimizer '{self.name}', because it is not built or "
            "the file holds the state of another optimizer.",
            stacklevel=2,
        )

    def _load_variable(self, variable: Variable, value: TensorLike) -> None:
        large_variables.load_variable(variable, value)

    def _describe_layout(self) -> OptimizerLayout:
        return OptimizerLayout(
            self.variables,
            list(self._variable_slots.values()),
            list(self._synchronizers.values()),
            self._make_algorithm(),
        )


def _add_keras_slots(
    states: Sequence[VariableSlots], name: str, slots: Sequence[Variable | None]
) -> None:
    """Adds slots that Keras's `build` has created. It omits those of overwritten variables."""
    for state, slot in zip(states, slots, strict=False):
        if slot is not None:
            state.add_slot(SlotSpec(name), slot)


def _all_reduce(gradients: list[Gradient]) -> Sequence[Gradient]:
    if tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return gradients
    return tf.distribute.get_replica_context().all_reduce("SUM", gradients)
