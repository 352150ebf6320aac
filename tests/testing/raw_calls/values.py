"""Random arguments of raw ops, and the types of their expected results."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tests.testing.parameters import FLOAT_DTYPES
from tests.testing.tensors import to_float64

# The `shared_name` that makes TensorFlow create an anonymous resource.
_ANONYMOUS_RESOURCE_NAME = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"


class OpSpec(NamedTuple):
    """How to call a raw op, and what to expect of it.

    Attributes:
        draw_arguments: Takes a NumPy random generator, and returns valid keyword arguments.
        compute_expected: Takes keyword arguments, and raises if they are invalid. Returns the list
            of outputs or, for an update, a dict from each `RawVariable` to its new value. An output
            is an array, an `EmptyResult`, a `DeferredGradient`, or a function that checks it.
    """

    draw_arguments: Callable
    compute_expected: Callable


class RawVariable:
    """A resource variable with the initial `value`. It is uninitialized if `value` is None."""

    def __init__(self, value):
        self.value = value

    @functools.cached_property
    def handle(self):
        if self.value is None:
            return tf.raw_ops.VarHandleOp(
                dtype=tf.float32, shape=None, shared_name=_ANONYMOUS_RESOURCE_NAME
            )
        self._variable = tf.Variable(self.value.copy())
        return self._variable.handle

    def read_value(self):
        """Returns the current value. Requires that `handle` has been accessed."""
        return self._variable.read_value()


class EmptyResult:
    """An output without elements, whose other dimension may exceed NumPy's size limit."""

    size = 0

    def __init__(self, shape):
        self.shape = shape


class DeferredGradient:
    """The row indices and sums that a variant output encodes. Only an update can read them."""

    def __init__(self, indices, sums):
        self.indices = indices
        self.sums = sums


def draw_bool(rng):
    return bool(rng.integers(2))


def draw_float_dtype(rng):
    return str(rng.choice(FLOAT_DTYPES))


def draw_floats(rng, shape, dtype):
    """Returns multiples of 1/16 in [0.5, 2), which are exact in every floating-point type."""
    return np.asarray(rng.integers(8, 32, shape) / 16).astype(tf.as_dtype(dtype).as_numpy_dtype)


def draw_ids(rng, bound, shape):
    """Returns int32 or int64 values in [0, bound)."""
    return rng.integers(0, bound, shape).astype(rng.choice(["int32", "int64"]))


def draw_table(rng, shape, dtype):
    """Returns a `RawVariable` or an array."""
    values = draw_floats(rng, shape, dtype)
    return RawVariable(values) if draw_bool(rng) else values


def get_array(argument):
    """Returns the initial value of a `RawVariable`, or an array unchanged."""
    return argument.value if isinstance(argument, RawVariable) else argument


def get_float64_value(argument):
    return to_float64(get_array(argument))


def get_accumulator_dtype(dtype):
    return "float64" if dtype == "float64" else "float32"


def assert_in_range(indices, bounds):
    assert indices.dtype.kind == "i"
    assert np.all((indices >= 0) & (indices < bounds))


def assert_distinct(variables):
    assert len(set(variables)) == len(variables)


def validate_hyperparameters(*scalars):
    """Asserts that `scalars` are finite, non-negative and of rank 0. Returns them as floats."""
    assert all(scalar.ndim == 0 and 0 <= scalar < np.inf for scalar in scalars)
    return [float(scalar) for scalar in scalars]
