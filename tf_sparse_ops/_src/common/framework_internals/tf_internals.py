"""Private names of TensorFlow."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import remove_dynamic_dimension_size
from tensorflow.python.autograph.impl.api import autograph_artifact
from tensorflow.python.checkpoint.tensor_callable import Callable as LazyTensor
from tensorflow.python.distribute.sharded_variable import ShardedVariable
from tensorflow.python.eager.context import context as eager_context
from tensorflow.python.eager.forwardprop import _SPECIAL_CASES as forward_mode_rules
from tensorflow.python.eager.forwardprop_util import push_forwardprop_state
from tensorflow.python.eager.record import should_record_backprop
from tensorflow.python.framework.auto_control_deps_utils import register_read_only_resource_op
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext
from tensorflow.python.ops.resource_variable_ops import (
    ResourceVariable,
    get_eager_safe_handle_data,
    variable_accessed,
    variable_shape,
)

__all__ = [
    "ResourceVariable",
    "ShardedVariable",
    "eager_context",
    "forward_mode_rules",
    "push_forwardprop_state",
    "register_read_only_resource_op",
    "remove_dynamic_dimension_size",
    "should_record_backprop",
    "variable_accessed",
    "variable_shape",
]

Trackable = tf.__internal__.tracking.Trackable
add_to_checkpoints = tf.__internal__.tracking.sticky_attribute_assignment
record_gradient = tf.__internal__.record_gradient
maybe_merge_call = tf.__internal__.distribute.interim.maybe_merge_call


Function = TypeVar("Function", bound=Callable[..., Any])


def disable_autograph(function: Function) -> Function:
    """Disables AutoGraph for `function` and its callees, without a wrapper around each call."""
    return autograph_artifact(function)


def list_variable_creators() -> list[Callable[..., Any]]:
    """Returns the open `tf.variable_creator_scope` functions of this thread, innermost first."""
    stack = tf.compat.v1.get_default_graph()._variable_creator_stack
    return [creator for _, creator in reversed(stack)]


def in_xla_context() -> bool:
    """Returns whether XLA will compile the graph that is being traced."""
    return not tf.executing_eagerly() and GraphOrParentsInXlaContext(
        tf.compat.v1.get_default_graph()
    )


def is_resource_variable(value: Any) -> bool:
    """Returns False for the reference variables of TensorFlow 1, which have no handle."""
    return isinstance(value, tf.Variable) and hasattr(type(value), "handle")


def get_static_shape(table: tf.Tensor) -> tf.TensorShape:
    """Returns the static shape of a tensor, or of the variable behind a resource handle."""
    if table.dtype != tf.resource:
        return table.shape
    handle_data = get_eager_safe_handle_data(table).shape_and_type
    return tf.TensorShape(handle_data[0].shape if handle_data else None)


def get_local_component(variable: tf.Variable) -> tf.Variable:
    """Returns this replica's copy of a mirrored variable, or else `variable`."""
    if isinstance(variable, tf.distribute.DistributedValues):
        return variable._get_on_device_or_primary()
    return variable


def hide_shape_from_workers(variable: tf.Variable) -> None:
    """Removes the shape from a remote handle: a worker aborts if that is partially defined."""
    if tf.DeviceSpec.from_string(variable.device).job in (None, "localhost"):
        return
    while "_v" in vars(variable):  # ParameterServerStrategy's wrappers.
        variable = variable._v
    if not isinstance(variable, tf.distribute.DistributedValues):
        with tf.device(variable.device):  # Only a handle straight from VarHandleOp carries it.
            variable._handle = tf.identity(variable.handle)


def get_sharded_container(variable: tf.Variable) -> ShardedVariable | None:
    container = getattr(variable, "_sharded_container", None)
    return None if container is None else container()


def needs_gradient(op: Any, input_index: int) -> bool:
    """Returns False if the tape that differentiates `op` skips the input at `input_index`."""
    return input_index not in (getattr(op, "skip_input_indices", None) or ())


class _EmptyTensor:
    """Wraps an empty tensor and reports a scalar shape, so that no sharding policy omits it."""

    def __init__(self, tensor: tf.Tensor) -> None:
        self._tensor, self.dtype, self.device = tensor, tensor.dtype, tensor.device
        self.shape = tf.TensorShape([])

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return self._tensor


def override_serialization(
    variable: tf.Variable,
    read_value: Callable[[], tf.Tensor],
    restore_value: Callable[[tf.Tensor], Any],
    get_shape: Callable[[], tf.TensorShape | None],
) -> None:
    """Sets how checkpoints and SavedModels read and restore `variable`, under the same keys.

    A SavedModel declares the shape from `get_shape`, unless that is None. A strategy chooses the
    class of a variable, so the methods are set on the instance.
    """
    key, device = "VARIABLE_VALUE", get_local_component(variable).device

    def read_for_file() -> tf.Tensor | _EmptyTensor:
        value = read_value()
        return _EmptyTensor(value) if value.shape.num_elements() == 0 else value

    def write_object_proto(proto: Any, options: Any) -> None:
        type(variable)._write_object_proto(variable, proto, options)
        if (shape := get_shape()) is not None:
            proto.variable.shape.CopyFrom(shape.as_proto())

    vars(variable).update(
        _serialize_to_tensors=lambda: {key: LazyTensor(read_for_file, variable.dtype, device)},
        _restore_from_tensors=lambda tensors: restore_value(tensors[key]),
        _write_object_proto=write_object_proto,
    )
