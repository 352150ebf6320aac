"""Slots: the variables that an optimizer keeps for each variable that it trains."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike, convert_number, get_accumulation_dtype
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.variables import Variable, unwrap_variable
from tf_sparse_ops._src.ops.update_options import Penalty

# The names of the slots that no algorithm declares. Files store them.
AVERAGE = "average"  # With `use_ema`.
GRADIENT_ACCUMULATOR = "gradient_accumulator"  # With `gradient_accumulation_steps`.
LAST_STEP = "last_step"  # With a lazy regularizer: the step that last updated each row.
KEYS = "keys"  # For a dynamic table: the key of each row of the other slots.
KEYS_CHECKSUM = "keys_digest"  # For a dynamic table: the checksum of KEYS.
# The slots that are not inputs of an update.
AUXILIARY_SLOTS = (AVERAGE, GRADIENT_ACCUMULATOR, KEYS, KEYS_CHECKSUM)


class SlotSpec(NamedTuple):
    """Describes a slot to create for a variable."""

    name: str
    initial_value: Any = 0  # A number, an array or, in Keras 3, an initializer.
    shape: Sequence[int] | None = None  # By default, the variable's.
    dtype: tf.DType | None = None  # By default, the variable's accumulation dtype.

    def get_shape(self, variable: Variable) -> tuple[int, ...]:
        return tuple(variable.shape if self.shape is None else self.shape)

    def get_dtype(self, variable: Variable) -> tf.DType:
        return self.dtype or get_accumulation_dtype(unwrap_variable(variable).dtype)


@dataclasses.dataclass(eq=False)
class VariableSlots:
    """A trained variable, as Keras passes it, with its options and its slots by name."""

    variable: Variable
    uses_weight_decay: bool = True
    penalty: Penalty | None = None
    slots: dict[str, Variable] = dataclasses.field(default_factory=dict)
    initial_values: dict[str, Any] = dataclasses.field(default_factory=dict)

    def add_slot(self, spec: SlotSpec, slot: Variable) -> None:
        self.slots[spec.name] = slot
        self.initial_values[spec.name] = spec.initial_value

    def get_update_slots(self) -> dict[str, Variable]:
        """Returns the algorithm's slots in the order of their declaration, then any LAST_STEP."""
        return {name: slot for name, slot in self.slots.items() if name not in AUXILIARY_SLOTS}

    def reset_slot(self, name: str, step_count: int) -> None:
        """Initializes a slot again, for an optimizer that has taken `step_count` steps."""
        slot = unwrap_variable(self.slots[name])
        if not slot.shape.is_fully_defined():
            # The next step initializes the missing rows of a dynamic table's slot.
            slot.assign(tf.zeros([0, *slot.shape[1:]], slot.dtype))
            return
        if name == LAST_STEP:  # No penalty accumulates for earlier steps.
            initial_value = step_count
        elif name == AVERAGE:
            initial_value = unwrap_variable(self.variable)
        else:
            initial_value = self.initial_values[name]
        slot.assign(make_initial_tensor(initial_value, slot.shape, slot.dtype))


def make_initial_tensor(
    value: TensorLike, shape: Sequence[int], dtype: tf.DType | str
) -> tf.Tensor:
    """Converts `value` to `dtype`, and broadcasts a scalar to `shape`."""
    tensor = convert_number(value, tf.as_dtype(dtype))
    return tf.fill(tuple(shape), tensor) if tensor.shape.rank == 0 else tensor


def update_replicas(variables: Sequence[Variable], update: Callable[..., object]) -> None:
    """Calls `update(*variables)`, under a strategy once for each device that has a replica.

    The strategy also places the ops, and unwraps the variables of a parameter server.
    """
    first, *others = map(unwrap_variable, variables)
    if not (tf.distribute.has_strategy() or isinstance(first, tf.distribute.DistributedValues)):
        update(first, *others)
        return

    def update_replica(*replicas: tf.Variable) -> None:
        # The strategy passes `others` as mirrored variables, which have no handle once this call
        # has returned. It would also try to group a result.
        update(*map(tf_internals.get_local_component, replicas))

    strategy = getattr(first, "distribute_strategy", None) or tf.distribute.get_strategy()
    strategy.extended.update(first, update_replica, args=tuple(others), group=False)
