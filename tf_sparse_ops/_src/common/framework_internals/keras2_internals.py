"""Private names of Keras 2, and the search for a variable's layer.

Importing this module imports `tf_keras`, so only the Keras 2 optimizers may do that.
"""

import gc
from collections.abc import Container, Sequence

import tensorflow as tf
import tf_keras
from tf_keras.src.optimizers.utils import filter_empty_gradients

from tf_sparse_ops._src.common.framework_internals.tf_internals import ShardedVariable

__all__ = ["filter_empty_gradients"]


def clear_cached_children(optimizer: tf_keras.optimizers.Optimizer) -> None:
    """Discards the checkpoint children that Keras 2 has cached in a save before the build."""
    vars(optimizer).pop("_coalesced_children", None)


def remove_regularization_losses(layer: tf_keras.layers.Embedding) -> None:
    """Removes the losses that `embeddings_regularizer` has added to a built layer."""
    table_ids = _get_table_ids(layer)
    losses = layer._callable_losses
    losses[:] = [loss for loss in losses if not _is_bound_to(loss, table_ids)]


def find_embedding_layers(variables: Sequence[tf.Variable]) -> list[tf_keras.layers.Embedding]:
    """Returns the `Embedding` layers that own any of `variables`, by scanning the heap.

    `load_model` runs the constructor of a subclassed model, which sets a taken regularizer again,
    and then builds the optimizer with the variables alone. A Keras 2 variable refers to neither its
    layer nor its regularizer, so without this search the penalty would silently apply twice.
    """
    variable_ids = set(map(id, variables))
    # `isinstance` would read `__class__`, which runs arbitrary code in proxy objects.
    layers = [
        candidate
        for candidate in _list_all_objects()
        if issubclass(type(candidate), tf_keras.layers.Embedding)
    ]
    return [
        layer
        for layer in layers
        if getattr(layer, "built", False) and not variable_ids.isdisjoint(_get_table_ids(layer))
    ]


def _list_all_objects() -> list[object]:
    """Returns `gc.get_objects()`, and also the objects that `gc.freeze` has hidden from it."""
    if gc.get_freeze_count() == 0:
        return gc.get_objects()
    gc.collect()  # Otherwise the second freeze would retain this garbage permanently.
    gc.unfreeze()
    try:
        return gc.get_objects()
    finally:
        gc.freeze()


def _get_table_ids(layer: tf_keras.layers.Embedding) -> set[int]:
    table = layer.embeddings
    return set(map(id, table.variables if isinstance(table, ShardedVariable) else [table]))


def _is_bound_to(loss: object, variable_ids: Container[int]) -> bool:
    """A regularizer's loss is a nest of `functools.partial` around its variable."""
    arguments = getattr(loss, "args", ())
    return id(loss) in variable_ids or any(_is_bound_to(arg, variable_ids) for arg in arguments)
