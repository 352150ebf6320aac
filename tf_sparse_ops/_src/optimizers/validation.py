"""Validation of hyper-parameters."""

import math
import numbers
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_sparse_ops._src.common.variables import Variable

# A Python number, or a scalar variable that each step reads.
Scalar: TypeAlias = float | Variable


class Interval(NamedTuple):
    """The finite numbers from `min_value` to `max_value`, without the endpoint `excluded`."""

    min_value: float = 0
    max_value: float = math.inf
    excluded: float | None = None

    def contains(self, value: float) -> bool:
        is_in_range = self.min_value <= value <= self.max_value
        return math.isfinite(value) and is_in_range and value != self.excluded

    def __str__(self) -> str:
        left = "(" if self.min_value in (self.excluded, -math.inf) else "["
        right = ")" if self.max_value in (self.excluded, math.inf) else "]"
        return f"{left}{self.min_value}, {self.max_value}{right}"


NON_NEGATIVE = Interval()
NON_POSITIVE = Interval(-math.inf, 0)
POSITIVE = Interval(excluded=0)
UNIT_INTERVAL = Interval(0, 1)
HALF_OPEN_UNIT_INTERVAL = Interval(0, 1, excluded=1)


def validate_range(name: str, value: Scalar, interval: Interval = NON_NEGATIVE) -> Scalar:
    """Returns a number as a float and a variable unchanged, if its value is in `interval`."""
    if tf.is_tensor(value) and tuple(value.shape) == ():  # type: ignore[union-attr]
        if tf.executing_eagerly():
            validate_range(name, float(value.numpy()), interval)  # type: ignore[union-attr]
        return value
    if not isinstance(value, numbers.Real):
        raise ValueError(f"{name} must be a number or a scalar variable; got {value!r}.")
    if not interval.contains(float(value)):
        raise ValueError(f"{name} must be in {interval}; got {value}.")
    return float(value)


def is_enabled(option: Scalar | None) -> bool:
    """Returns False for None and for a Python 0, which both disable an option."""
    return tf.is_tensor(option) or bool(option)
