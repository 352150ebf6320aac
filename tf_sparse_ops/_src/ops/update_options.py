"""The options of an update that do not depend on its rule."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import Scalar
from tf_sparse_ops._src.common.framework_internals import keras_internals

# The `UpdateOptions.step_count` that disables stochastic rounding.
ROUND_TO_NEAREST = -1


class Penalty(NamedTuple):
    """The strengths of the regularizer `l1 * abs(w) + l2 * w**2`."""

    l1: float = 0.0
    l2: float = 0.0

    @classmethod
    def from_regularizer(cls, regularizer: Any) -> "Penalty | None":
        """Returns the strengths of a regularizer, or None if it is not an L1 or L2 penalty.

        It recognizes an object whose `penalty` attribute is a `Penalty`, and `L1`, `L2` and `L1L2`
        of Keras 2 and 3, but not their subclasses.
        """
        penalty = getattr(regularizer, "penalty", None)
        if isinstance(penalty, cls):
            return penalty
        if type(regularizer) not in keras_internals.list_penalty_classes():
            return None
        return cls(**regularizer.get_config())


class UpdateOptions(NamedTuple):
    """Options for `apply_update`. A tensor must be a float64 scalar, or int64 for `step_count`.

    Attributes:
        learning_rate: The step size.
        step_count: The number of earlier updates, or `ROUND_TO_NEAREST`. It seeds the stochastic
            rounding of half precision.
        gradient_scale: A factor for the gradient, applied before clipping.
        clip_value: The maximum absolute value of a gradient element.
        weight_decay: The update subtracts `learning_rate * weight_decay` times the weights.
        lazy_weight_decay: Whether a sparse update decays only the rows in its `indices`.
        penalty: A lazy regularizer. It requires a final slot, `last_steps`, which holds the step
            count after the last update of each row.
    """

    learning_rate: Scalar = 0.0
    step_count: int | tf.Tensor = ROUND_TO_NEAREST
    gradient_scale: Scalar = 1.0
    clip_value: Scalar = math.inf
    weight_decay: Scalar = 0.0
    lazy_weight_decay: bool = False
    penalty: Penalty | None = None

    @property
    def has_weight_decay(self) -> bool:
        """Whether `weight_decay` may be nonzero."""
        return tf.is_tensor(self.weight_decay) or self.weight_decay != 0

    @property
    def has_clip_value(self) -> bool:
        """Whether `clip_value` may be finite."""
        return tf.is_tensor(self.clip_value) or self.clip_value < math.inf
