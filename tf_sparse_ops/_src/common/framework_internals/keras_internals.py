"""Private names of Keras."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import AutocastScope
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.backend.common.masking import set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.saving.saving_lib import H5IOStore, safe_get_h5_dataset

from tf_sparse_ops._src.common.framework_internals.tf_internals import get_local_component

__all__ = ["get_stateless_scope", "set_keras_mask"]


def unwrap_autocast(value: Any) -> Any:
    """Returns the uncast variable inside a variable of Keras 3 or Keras 2, or else `value`."""
    if isinstance(value, keras.Variable):
        with AutocastScope(None):
            return value.value
    keras2 = get_loaded_keras2()
    if keras2 and isinstance(value, keras2.src.mixed_precision.autocast_variable.AutoCastVariable):
        return value._variable
    return value


def get_loaded_keras2() -> ModuleType | None:
    """Returns `tf_keras` if it is imported. Otherwise none of its objects can exist."""
    return sys.modules.get("tf_keras")


def is_keras2_tensor(value: object) -> bool:
    """Returns whether `value` is a symbolic tensor of a Keras 2 functional model."""
    keras2 = get_loaded_keras2()
    return keras2 is not None and isinstance(value, keras2.src.engine.keras_tensor.KerasTensor)


def list_penalty_classes() -> list[type]:
    """Returns L1, L2 and L1L2 of each Keras that is imported."""
    modules = [package.regularizers for package in (keras, get_loaded_keras2()) if package]
    return [cls for module in modules for cls in (module.L1, module.L2, module.L1L2)]


def list_name_scope_callers() -> list[object]:
    """Returns the layers and optimizers whose name scopes are open, outermost first."""
    return [scope.caller for scope in get_global_attribute("name_scope_stack") or ()]


def get_running_optimizer() -> keras.optimizers.Optimizer | None:
    """Returns the Keras 3 optimizer whose name scope is innermost, as it is during `apply`."""
    callers = list_name_scope_callers()
    return callers[-1] if callers and isinstance(callers[-1], keras.optimizers.Optimizer) else None


def get_producing_operation(tensor: keras.KerasTensor | None) -> keras.Operation | None:
    """Returns the layer or op of a functional model whose output is `tensor`."""
    history = getattr(tensor, "_keras_history", None)
    return None if history is None else history.operation


def list_symbolic_inputs(tensor: keras.KerasTensor) -> list[keras.KerasTensor]:
    """Returns the inputs of the call whose output is `tensor`."""
    operation, node_index, _ = tensor._keras_history
    return operation._inbound_nodes[node_index].input_tensors


def list_call_arguments(layer: keras.Layer) -> list[tuple[Any, dict[str, Any]]]:
    """Returns the positional and keyword arguments of each symbolic call of `layer`."""
    return [(node.arguments.args, node.arguments.kwargs) for node in layer._inbound_nodes]


def set_constraint(variable: Any, constraint: Callable[..., Any] | None) -> None:
    """Sets the constraint of a variable of any kind. A `tf.Variable` has no setter."""
    if isinstance(variable, keras.Variable):
        variable.constraint = constraint
    else:
        get_local_component(unwrap_autocast(variable))._constraint = constraint


def set_variable_path(variable: keras.Variable, path: str) -> None:
    variable._path = path


def get_restore_id(variable: keras.Variable) -> int:
    """Returns the id of the last `Checkpoint.restore` that matched `variable`, or -1."""
    trackables = variable, unwrap_autocast(variable)
    return max(vars(trackable).get("_self_update_uid", -1) for trackable in trackables)


def is_single_h5_file(store: Any) -> bool:
    """Returns False for a dict, and for a sharded store, which must count each write."""
    return type(store) is H5IOStore


def get_h5_dataset(store: H5IOStore, key: str) -> Any:
    """Returns the HDF5 dataset behind `store[key]`, without reading its values."""
    return safe_get_h5_dataset(store._h5_entry_group, key)


def write_h5_dataset(store: H5IOStore, key: str, array: np.ndarray) -> None:
    """Does `store[key] = array` without copying `array`."""
    store[key] = array[:0]  # Creates the group, and Keras's attributes for this dtype.
    group = store._h5_entry_group
    attributes = dict(group.pop(key).attrs)
    # Unlike `create_dataset`, this leaves no dataset open if the disk is full, which would crash.
    group[key] = array
    group[key].attrs.update(attributes)
