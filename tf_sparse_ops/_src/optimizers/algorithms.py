"""The optimization algorithms, independent of Keras. keras3/classes.py documents their arguments.

An algorithm is a dataclass whose fields are its hyper-parameters. The optimizer holds those as its
own attributes, where users can change them, and constructs the algorithm from them at each step.
"""

import abc
import dataclasses
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike, convert_number
from tf_sparse_ops._src.common.sparse_gradients import Gradient, get_values, replace_values
from tf_sparse_ops._src.common.variables import Variable
from tf_sparse_ops._src.ops.adafactor import fused_ada_factor
from tf_sparse_ops._src.ops.indexed_slices import coalesce_gradient
from tf_sparse_ops._src.ops.update import Update, apply_update
from tf_sparse_ops._src.ops.update_options import UpdateOptions
from tf_sparse_ops._src.optimizers.slots import SlotSpec
from tf_sparse_ops._src.optimizers.validation import (
    HALF_OPEN_UNIT_INTERVAL,
    NON_NEGATIVE,
    NON_POSITIVE,
    POSITIVE,
    UNIT_INTERVAL,
    Interval,
    Scalar,
    is_enabled,
    validate_range,
)

# The shape of a slot that exists only to keep the indices of Keras's variables.
UNUSED_SLOT_SHAPE = (0,)


@dataclasses.dataclass
class Algorithm(abc.ABC):
    """Declares the hyper-parameters and slots of an optimizer, and updates one variable.

    The order of the fields is a stored format: Keras 3 lists the hyper-parameters that are
    variables in that order.
    """

    # The interval of each numeric field, by name.
    valid_ranges: ClassVar[Mapping[str, Interval]] = {}
    # Whether the rule, weight decay and penalty always apply to the rows outside `indices` too.
    updates_all_rows: ClassVar[bool] = False

    @classmethod
    def list_hyperparameter_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    def validate(self) -> None:
        """Raises ValueError for an invalid hyper-parameter, and converts numbers to floats."""
        for name, interval in self.valid_ranges.items():
            setattr(self, name, validate_range(name, getattr(self, name), interval))

    @abc.abstractmethod
    def list_slot_groups(self, variable: Variable) -> list[list[SlotSpec]]:
        """Returns the slots of `variable`. Each group is created for all variables before the next.

        That gives the order of the corresponding Keras optimizer's variables, which files store.
        """

    @abc.abstractmethod
    def update_variable(
        self,
        variable: tf.Variable,
        slots: Mapping[str, tf.Variable],
        gradient: Gradient,
        options: UpdateOptions,
    ) -> None:
        """Updates `variable` and `slots`, which are as in `VariableSlots.get_update_slots`."""


class UpdateRule(NamedTuple):
    """A rule of the op ApplyUpdates, with its hyper-parameters in the order of the op's input."""

    name: str
    hyperparameters: dict[str, TensorLike]


class ElementwiseAlgorithm(Algorithm):
    """An algorithm that is one rule of ApplyUpdates, and so updates each row independently.

    Only these support gradient fusion, lazy regularizers and dynamic tables.
    """

    @abc.abstractmethod
    def get_rule(self, variable: tf.Variable, options: UpdateOptions) -> UpdateRule:
        """Returns the rule that updates `variable`."""

    def update_variable(
        self,
        variable: tf.Variable,
        slots: Mapping[str, tf.Variable],
        gradient: Gradient,
        options: UpdateOptions,
    ) -> None:
        apply_update(*self.describe_update(variable, slots, gradient, options))

    def describe_update(
        self,
        variable: tf.Variable,
        slots: Mapping[str, tf.Variable],
        gradient: Gradient,
        options: UpdateOptions,
    ) -> Update:
        """Returns the update that `update_variable` applies, for an `UpdateBatch`."""
        rule = self.get_rule(variable, options)
        hyperparameters = list(rule.hyperparameters.values())
        return Update(rule.name, [variable, *slots.values()], gradient, hyperparameters, options)


@dataclasses.dataclass
class SGD(ElementwiseAlgorithm):
    momentum: Scalar
    nesterov: bool

    valid_ranges: ClassVar = {"momentum": UNIT_INTERVAL}

    def list_slot_groups(self, variable: Variable) -> list[list[SlotSpec]]:
        return [[SlotSpec("momentum")]] if is_enabled(self.momentum) else []

    def get_rule(self, variable: tf.Variable, options: UpdateOptions) -> UpdateRule:
        if not is_enabled(self.momentum):
            return UpdateRule("sgd", {})
        return UpdateRule("momentum", {"momentum": self.momentum, "nesterov": float(self.nesterov)})


@dataclasses.dataclass
class Adagrad(ElementwiseAlgorithm):
    initial_accumulator_value: Scalar
    epsilon: Scalar

    valid_ranges: ClassVar = {"initial_accumulator_value": NON_NEGATIVE, "epsilon": NON_NEGATIVE}

    def list_slot_groups(self, variable: Variable) -> list[list[SlotSpec]]:
        return [[SlotSpec("accumulator", self.initial_accumulator_value)]]

    def get_rule(self, variable: tf.Variable, options: UpdateOptions) -> UpdateRule:
        return UpdateRule("adagrad", {"epsilon": self.epsilon})


class RowwiseAdagrad(Adagrad):
    def list_slot_groups(self, variable: Variable) -> list[list[SlotSpec]]:
        return [[SlotSpec("accumulator", self.initial_accumulator_value, variable.shape[:1])]]

    def get_rule(self, variable: tf.Variable, options: UpdateOptions) -> UpdateRule:
        name = "rowwise_adagrad" if variable.shape.rank >= 2 else "adagrad"
        return UpdateRule(name, {"epsilon": self.epsilon})


@dataclasses.dataclass
class ProximalAdagrad(ElementwiseAlgorithm):
    initial_accumulator_value: Scalar
    l1_regularization_strength: Scalar
    l2_regularization_strength: Scalar

    valid_ranges: ClassVar = {
        "initial_accumulator_value": NON_NEGATIVE,
        "l1_regularization_strength": NON_NEGATIVE,
        "l2_regularization_strength": NON_NEGATIVE,
    }

    def list_slot_groups(self, variable: Variable) -> list[list[SlotSpec]]:
        return [[SlotSpec("accumulator", self.initial_accumulator_value)]]

    def get_rule(self, variable: tf.Variable, options: UpdateOptions) -> UpdateRule:
        return UpdateRule(
            "proximal_adagrad",
            {"l1": self.l1_regularization_strength, "l2": self.l2_regularization_strength},
        )


@dataclasses.dataclass
class Ftrl(ElementwiseAlgorithm):
    initial_accumulator_value: Scalar
    learning_rate_power: Scalar
    l1_regularization_strength: Scalar
    l2_regularization_strength: Scalar
    l2_shrinkage_regularization_strength: Scalar
    beta: Scalar

    valid_ranges: ClassVar = {
        "initial_accumulator_value": NON_NEGATIVE,
        "learning_rate_power": NON_POSITIVE,
        "l1_regularization_strength": NON_NEGATIVE,
        "l2_regularization_strength": NON_NEGATIVE,
        "l2_shrinkage_regularization_strength": NON_NEGATIVE,
        "beta": NON_NEGATIVE,
    }

    def list_slot_groups(self, variable: Variable) -> list[list[SlotSpec]]:
        return [[SlotSpec("accumulator", self.initial_accumulator_value), SlotSpec("linear")]]

    def get_rule(self, variable: tf.Variable, options: UpdateOptions) -> UpdateRule:
        return UpdateRule(
            "ftrl",
            {
                "power": -self.learning_rate_power,
                "l1": self.l1_regularization_strength,
                "l2": self.l2_regularization_strength,
                "l2_shrinkage": self.l2_shrinkage_regularization_strength,
                "beta": self.beta,
            },
        )


@dataclasses.dataclass
class Adadelta(ElementwiseAlgorithm):
    rho: Scalar
    epsilon: Scalar

    valid_ranges: ClassVar = {"rho": UNIT_INTERVAL, "epsilon": NON_NEGATIVE}

    def list_slot_groups(self, variable: Variable) -> list[list[SlotSpec]]:
        return [[SlotSpec("accumulated_grad"), SlotSpec("accumulated_delta_var")]]

    def get_rule(self, variable: tf.Variable, options: UpdateOptions) -> UpdateRule:
        return UpdateRule("adadelta", {"rho": self.rho, "epsilon": self.epsilon})


@dataclasses.dataclass
class Adam(ElementwiseAlgorithm):
    beta_1: Scalar
    beta_2: Scalar
    epsilon: Scalar
    amsgrad: bool

    valid_ranges: ClassVar[Mapping[str, Interval]] = {
        "beta_1": HALF_OPEN_UNIT_INTERVAL,
        "beta_2": HALF_OPEN_UNIT_INTERVAL,
        "epsilon": NON_NEGATIVE,
    }
    updates_all_rows: ClassVar[bool] = True

    def list_slot_groups(self, variable: Variable) -> list[list[SlotSpec]]:
        groups = [[SlotSpec("momentum"), SlotSpec("velocity")]]
        if self.amsgrad:
            groups.append([SlotSpec("velocity_hat")])
        return groups

    def get_rule(self, variable: tf.Variable, options: UpdateOptions) -> UpdateRule:
        return self._make_rule("_all_rows", beta_1_decay=1.0)

    def _make_rule(self, name_suffix: str, beta_1_decay: Scalar) -> UpdateRule:
        name = "amsgrad" if self.amsgrad else "adam"
        return UpdateRule(
            name + name_suffix,
            {
                "beta_1": self.beta_1,
                "beta_2": self.beta_2,
                "epsilon": self.epsilon,
                "beta_1_decay": beta_1_decay,
            },
        )


@dataclasses.dataclass
class LazyAdam(Adam):
    per_row_steps: bool
    beta_1_decay: Scalar

    valid_ranges: ClassVar = {**Adam.valid_ranges, "beta_1_decay": UNIT_INTERVAL}
    updates_all_rows: ClassVar[bool] = False

    def list_slot_groups(self, variable: Variable) -> list[list[SlotSpec]]:
        groups = super().list_slot_groups(variable)
        if self.per_row_steps:
            groups.append([SlotSpec("steps", 0, variable.shape[:1], tf.int64)])
        return groups

    def get_rule(self, variable: tf.Variable, options: UpdateOptions) -> UpdateRule:
        return self._make_rule("_row_steps" if self.per_row_steps else "", self.beta_1_decay)


@dataclasses.dataclass
class Keras2Adam(Adam):
    """Adds the option of Keras 2's Adam that applies the bias correction to `epsilon` too."""

    adaptive_epsilon: bool

    def get_rule(self, variable: tf.Variable, options: UpdateOptions) -> UpdateRule:
        rule = super().get_rule(variable, options)
        if self.adaptive_epsilon:
            correction = 1 - convert_number(self.beta_2) ** convert_number(options.step_count + 1)
            rule.hyperparameters["epsilon"] = convert_number(self.epsilon) * tf.sqrt(correction)
        return rule


@dataclasses.dataclass
class Keras2LazyAdam(Keras2Adam, LazyAdam):
    def validate(self) -> None:
        super().validate()
        if self.adaptive_epsilon and self.per_row_steps:
            raise ValueError(
                "adaptive_epsilon=True requires per_row_steps=False, because it depends on the "
                f"global step; got per_row_steps={self.per_row_steps}."
            )


@dataclasses.dataclass
class Adafactor(Algorithm):
    beta_2_decay: Scalar
    epsilon_1: Scalar
    epsilon_2: Scalar
    clip_threshold: Scalar
    relative_step: bool
    beta_1: Scalar | None
    scale_parameter: bool
    warmup_init: bool

    valid_ranges: ClassVar = {
        "beta_2_decay": NON_POSITIVE,
        "epsilon_1": NON_NEGATIVE,
        "epsilon_2": NON_NEGATIVE,
        "clip_threshold": POSITIVE,
    }

    def validate(self) -> None:
        if self.warmup_init and not self.relative_step:
            raise ValueError(
                "warmup_init=True requires relative_step=True; got "
                f"relative_step={self.relative_step}."
            )
        super().validate()
        if self.beta_1 is not None:
            self.beta_1 = validate_range("beta_1", self.beta_1, HALF_OPEN_UNIT_INTERVAL)

    def list_slot_groups(self, variable: Variable) -> list[list[SlotSpec]]:
        shape = tuple(variable.shape)
        is_factored = len(shape) >= 2
        second_moments = [
            SlotSpec("row", 0, shape[:-1] if is_factored else UNUSED_SLOT_SHAPE),
            SlotSpec("column", 0, shape[:-2] + shape[-1:] if is_factored else UNUSED_SLOT_SHAPE),
            SlotSpec("velocity", 0, UNUSED_SLOT_SHAPE if is_factored else shape),
        ]
        if self.beta_1 is None:
            return [second_moments]
        return [second_moments, [SlotSpec("momentum")]]

    def update_variable(
        self,
        variable: tf.Variable,
        slots: Mapping[str, tf.Variable],
        gradient: Gradient,
        options: UpdateOptions,
    ) -> None:
        apply_weight_decay(
            variable, gradient, options._replace(step_count=-1)
        )  # Rounds to nearest.
        scale = options.gradient_scale
        if options.has_clip_value:
            gradient = coalesce_gradient(gradient, variable)
            values = get_values(gradient)
            limit = convert_number(options.clip_value / scale, values.dtype)
            gradient = replace_values(gradient, tf.clip_by_value(values, -limit, limit))

        step = tf.cast(options.step_count + 1, tf.float64)
        learning_rate = 1e-6 * step if self.warmup_init else options.learning_rate
        if self.relative_step:
            learning_rate = tf.minimum(learning_rate, tf.math.rsqrt(step))
        beta_1 = 0.0 if self.beta_1 is None else self.beta_1
        beta_2 = 1 - step ** convert_number(self.beta_2_decay)
        weight_decay = 0.0  # Applied above, where it may be lazy.
        fused_ada_factor(
            (self.epsilon_1, self.epsilon_2),
            self.clip_threshold,
            beta_1,
            beta_2,
            weight_decay,
            learning_rate,
            gradient,
            variable,
            slots.get("momentum"),
            slots["row"],
            slots["column"],
            slots["velocity"],
            global_norm=1 / scale if tf.is_tensor(scale) or scale != 1 else None,
            enable_scale_parameter=self.scale_parameter,
            enable_first_moment="momentum" in slots,
        )


def apply_weight_decay(variable: tf.Variable, gradient: Gradient, options: UpdateOptions) -> None:
    """Applies only `options.weight_decay`, for an update that does not run in ApplyUpdates."""
    if options.has_weight_decay:
        apply_update("decay", [variable], gradient, [], options._replace(penalty=None))
