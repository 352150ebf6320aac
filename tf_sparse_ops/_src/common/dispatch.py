"""Chooses between the CPU kernels and their fallbacks, which use only TensorFlow's own ops."""

import contextlib
import contextvars
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.framework_internals import tf_internals


class FallbackMode(enum.Enum):
    """Which variant of the fallbacks to trace."""

    TRAINING = enum.auto()  # A table's gradient has one slice for each distinct row.
    SERVING = enum.auto()  # The fewest ops. A table is read whole, which shares its memory.
    # For a graph that gathers from variables elsewhere, after which a whole read is a copy.
    SERVING_BY_GATHERS = enum.auto()

    def create_variable(self, next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        """A variable creator that changes nothing, and so only marks the mode.

        `MirroredStrategy` runs replicas in threads that inherit the variable creators of the
        caller, but not its context variables.
        """
        return next_creator(**kwargs)


_fallback_mode = contextvars.ContextVar[FallbackMode | None]("fallback_mode", default=None)
# One element for each open scope of any thread. It is nearly always empty, which is a fast check.
_open_scopes: list[None] = []


@contextlib.contextmanager
def stock_ops() -> Iterator[None]:
    """Makes the code that this thread runs or traces inside use only TensorFlow's own ops.

    A `tf.function` keeps the ops with which it was first traced.

    >>> with tso.stock_ops():
    ...     tso.sum_duplicates(tf.IndexedSlices(tf.ones(2), tf.constant([4, 4]))).values.numpy()
    array([2.], dtype=float32)
    """
    with fallback_scope(get_fallback_mode() or FallbackMode.TRAINING):
        yield


@contextlib.contextmanager
def fallback_scope(mode: FallbackMode) -> Iterator[None]:
    """Selects the fallbacks for `mode` in this thread, and in the replica threads that it runs."""
    _open_scopes.append(None)
    token = _fallback_mode.set(mode)
    try:
        with tf.variable_creator_scope(mode.create_variable):
            yield
    finally:
        _fallback_mode.reset(token)
        _open_scopes.pop()


def get_fallback_mode() -> FallbackMode | None:
    """Returns the mode of the innermost `fallback_scope`, or None outside of any."""
    if not _open_scopes:
        return None
    if mode := _fallback_mode.get():
        return mode
    for creator in tf_internals.list_variable_creators():
        inherited_mode = getattr(creator, "__self__", None)
        if isinstance(inherited_mode, FallbackMode):
            return inherited_mode
    return None


def is_serving() -> bool:
    """Returns whether an export is being traced. False under XLA, which needs explicit checks."""
    mode = get_fallback_mode()
    return mode not in (None, FallbackMode.TRAINING) and not tf_internals.in_xla_context()


def can_use_kernels(*operands: tf.Variable | tf.Tensor) -> bool:
    """Returns False inside `stock_ops`, under XLA, and if an operand is not on a CPU."""
    if get_fallback_mode() or tf_internals.in_xla_context():
        return False
    return not operands or all(map(is_on_cpu, operands))


def is_on_cpu(operand: tf.Variable | tf.Tensor) -> bool:
    return _is_cpu_device(operand.device)


def get_op_for_session(update: tf.Operation | None) -> tf.Operation | None:
    """Returns `update` if a `Session` must run it, else None: a `tf.function` cannot return it."""
    return None if tf.compat.v1.executing_eagerly_outside_functions() else update


def require_tensorflow_backend(class_name: str) -> None:
    backend = keras.backend.backend()
    if backend != "tensorflow":
        raise RuntimeError(
            f"{class_name} requires the Keras backend 'tensorflow'; got '{backend}'. Set "
            "KERAS_BACKEND=tensorflow before Keras is imported."
        )


def has_accelerator() -> bool:
    """Returns whether Keras's `jit_compile="auto"` would consider XLA here."""
    return any(device.device_type != "CPU" for device in tf.config.list_physical_devices())


@functools.cache
def _is_cpu_device(device: str | None) -> bool:
    return tf.DeviceSpec.from_string(device or "").device_type in (None, "CPU")
