"""Uniform access to TensorFlow, Keras and distributed variables."""

from collections.abc import Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike, get_accumulation_dtype
from tf_sparse_ops._src.common.framework_internals import keras_internals, tf_internals

# The variables of Keras 2 are instances of tf.Variable.
Variable: TypeAlias = tf.Variable | keras.Variable


def unwrap_variable(
    table: TensorLike, dtype_hint: tf.DType | None = None
) -> tf.Variable | tf.Tensor:
    """Returns the resource variable behind `table`, without a read or a cast, or else a tensor."""
    table = keras_internals.unwrap_autocast(table)
    if tf_internals.is_resource_variable(table):
        return table
    return tf.convert_to_tensor(table, dtype_hint=dtype_hint)


def require_variable(variable: Variable | None, name: str) -> tf.Variable:
    """Returns the resource variable behind `variable`, for an op that updates it in place.

    Args:
        variable: The argument to check.
        name: The name of the argument in the error message.

    Raises:
        TypeError: If `variable` is not backed by a resource variable.
    """
    unwrapped = keras_internals.unwrap_autocast(variable)
    if not tf_internals.is_resource_variable(unwrapped):
        raise TypeError(
            f"{name} is updated in place and must be a tf.Variable or a keras.Variable; "
            f"got {type(variable).__name__}."
        )
    return unwrapped


def get_table_input(table: tf.Variable | tf.Tensor) -> tf.Tensor:
    """Returns a tensor unchanged. Returns a variable's handle, and records the access on tapes."""
    if not isinstance(table, tf.Variable):
        return table
    table = tf_internals.get_local_component(table)
    tf_internals.variable_accessed(table)
    return table.handle


def list_replica_variables(variable: Variable) -> tuple[tf.Variable, ...]:
    """Returns the local components of a mirrored variable, or else the one `tf.Variable`."""
    variable = unwrap_variable(variable)
    is_mirrored = isinstance(variable, tf.distribute.DistributedValues)
    return variable.values if is_mirrored else (variable,)


def get_variable_path(variable: Variable) -> str:
    """Returns the `path` of a Keras 3 variable, or the `name` of any other variable."""
    return getattr(variable, "path", variable.name)


def get_row_count(table: tf.Variable | tf.Tensor) -> int | tf.Tensor:
    """Returns the first dimension, as an int if it is static. It does not read a variable."""
    static_count = tf.compat.dimension_value(table.shape[0]) if table.shape.rank else None
    if static_count is not None:
        return static_count
    if isinstance(table, tf.Variable):
        handle = tf_internals.get_local_component(table).handle
        return tf_internals.variable_shape(handle, tf.int64)[0]
    return tf.shape(table, tf.int64)[0]


def check_matches_variable(
    tensor: tf.Variable | tf.Tensor,
    name: str,
    variable: tf.Variable,
    expected_shape: tf.TensorShape | Sequence[int | None],
) -> None:
    """Validates a slot or a gradient for a fallback, as the kernels do.

    Args:
        tensor: The slot or the gradient values.
        name: The name of `tensor` in error messages.
        variable: The variable to update.
        expected_shape: A shape with which that of `tensor` must be compatible.

    Raises:
        TypeError: If `tensor` has neither the dtype of `variable` nor its accumulation dtype.
        ValueError: If `tensor` is `variable` itself, or has an incompatible shape.
    """
    if tensor is variable:
        raise ValueError(
            f"{name} and the updated variable must be distinct variables; "
            f"got '{variable.name}' for both."
        )
    allowed_dtypes = {variable.dtype, get_accumulation_dtype(variable.dtype)}
    if tensor.dtype not in allowed_dtypes:
        dtype_names = " or ".join(sorted(dtype.name for dtype in allowed_dtypes))
        raise TypeError(
            f"{name} must have dtype {dtype_names} to update a {variable.dtype.name} variable; "
            f"got {tensor.dtype.name}."
        )
    if not tensor.shape.is_compatible_with(expected_shape):
        raise ValueError(f"{name} must have shape {list(expected_shape)}; got {tensor.shape}.")
