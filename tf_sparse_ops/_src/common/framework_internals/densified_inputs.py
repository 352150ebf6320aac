"""Detects that a functional model has converted a sparse input to a dense tensor.

Keras converts without a warning, and a layer then receives an ordinary tensor. Only the arguments
of the enclosing calls, on the call stack, still show the `SparseTensor`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.framework_internals import call_stack, keras_internals

_Path: TypeAlias = tuple[str | int, ...]  # Of a leaf in a nested structure.


class LayerCall(NamedTuple):
    layer: keras.Layer
    inputs: Any  # The first argument, which may be a nested structure.


def list_calls_if_any_is_sparse() -> list[LayerCall]:
    """Returns the running layer calls, innermost first, if an input may have been densified.

    That takes a functional model and a `SparseTensor` among the calls. Otherwise the list is empty.
    """
    if not any(map(_get_declared_inputs, keras_internals.list_name_scope_callers())):
        return []
    inputs_by_layer: dict[keras.Layer, Any] = {}
    for call_locals in call_stack.iterate_layer_call_locals():
        layer = call_locals.get("self")
        if isinstance(layer, keras.Layer) and "args" in call_locals:
            inputs = _get_first_argument(call_locals["args"], call_locals.get("kwargs", {}))
            inputs_by_layer.setdefault(layer, inputs)
    leaves = tf.nest.flatten(list(inputs_by_layer.values()))
    if not any(isinstance(leaf, tf.SparseTensor) for leaf in leaves):
        return []
    return [LayerCall(layer, inputs) for layer, inputs in inputs_by_layer.items()]


def find_densifying_model(ids: tf.Tensor, calls: Sequence[LayerCall]) -> keras.Model | None:
    """Follows `ids` outward through `calls`, to a model whose dense `Input` got a sparse value."""
    sources: list[keras.KerasTensor] = []  # The arguments of the inner call that `ids` come from.
    is_origin_known = True  # False once `ids` have passed through code that is not a Keras graph.
    for layer, inputs in calls:
        leaves = keras.tree.flatten_with_path(inputs)
        if declared_inputs := _get_declared_inputs(layer):
            ancestor_ids = _collect_ancestor_ids(sources)
            ordered_leaves = _order_like_model_inputs(layer, leaves)
            paths = []
            for declared, (path, value) in zip(declared_inputs, ordered_leaves, strict=False):
                if id(declared) not in ancestor_ids:
                    continue
                is_densified = isinstance(value, tf.SparseTensor) and not declared.sparse
                if is_densified and (is_origin_known or not value.dtype.is_floating):
                    return layer
                paths.append(path)
                ids = value
        else:
            paths = [path for path, value in leaves if value is ids]
            if not paths:
                is_origin_known = False
                paths = [path for path, _ in leaves]
        sources = _list_symbolic_arguments(layer, paths)
    return None


def _get_declared_inputs(caller: object) -> list[keras.KerasTensor] | None:
    """Returns the `Input` tensors of a functional or sequential model, and otherwise None."""
    return getattr(caller, "inputs", None) if isinstance(caller, keras.Model) else None


def _list_symbolic_arguments(layer: keras.Layer, paths: Sequence[_Path]) -> list[keras.KerasTensor]:
    """Returns the tensors at `paths` of the first argument, for each symbolic call of `layer`."""
    tensors = []
    for args, kwargs in keras_internals.list_call_arguments(layer):
        for path, leaf in keras.tree.flatten_with_path(_get_first_argument(args, kwargs)):
            if path in paths and isinstance(leaf, keras.KerasTensor):
                tensors.append(leaf)
    return tensors


def _order_like_model_inputs(
    model: keras.Model, leaves: Sequence[tuple[_Path, Any]]
) -> list[tuple[_Path, Any]]:
    """Returns the paths and values of a call's inputs, in the order of `model.inputs`."""
    values_by_path = dict(leaves)
    declared_leaves = keras.tree.flatten_with_path(getattr(model, "input", model.inputs))
    structure_paths = [path for path, _ in declared_leaves]
    name_paths = [(tensor.name,) for tensor in model.inputs]
    for paths in (structure_paths, name_paths):
        if values_by_path.keys() >= set(paths):
            return [(path, values_by_path[path]) for path in paths]
    return list(leaves)


def _collect_ancestor_ids(tensors: Sequence[keras.KerasTensor]) -> set[int]:
    """Returns the `id` of `tensors`, and of the tensors that they derive from without weights."""
    pending = list(tensors)
    ancestor_ids = set()
    while pending:
        tensor = pending.pop()
        if id(tensor) in ancestor_ids:
            continue
        ancestor_ids.add(id(tensor))
        operation = keras_internals.get_producing_operation(tensor)
        if operation is not None and not getattr(operation, "trainable_weights", None):
            pending += keras_internals.list_symbolic_inputs(tensor)
    return ancestor_ids


def _get_first_argument(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return args[0] if args else kwargs.get("inputs")
