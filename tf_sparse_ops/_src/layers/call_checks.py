"""Rejects calls of a layer that would silently give wrong results."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.framework_internals import (
    call_stack,
    densified_inputs,
    keras_internals,
)
from tf_sparse_ops._src.embedding.features import PoolingOptions


def check_not_in_keras2_model(layer: keras.Layer, arguments: Any) -> None:
    """Raises a `TypeError` if a Keras 2 model calls the trainable `layer`."""
    keras2 = keras_internals.get_loaded_keras2()
    if keras2 is None or not layer.trainable:
        return
    is_functional = any(map(keras_internals.is_keras2_tensor, tf.nest.flatten(arguments)))
    # A subclassed model passes ordinary tensors, so only the call stack shows it.
    callers = (call_locals.get("self") for call_locals in call_stack.iterate_layer_call_locals())
    if is_functional or any(isinstance(caller, keras2.layers.Layer) for caller in callers):
        raise TypeError(
            f"Layer '{layer.name}' is a Keras 3 layer, so a tf_keras model would neither train nor "
            "save its table. Call tso.embedding_bag or tso.sparse_dense_matmul on a weight of a "
            "tf_keras layer, or use tf_keras.layers.Embedding with tf_sparse_ops.keras2."
        )


def check_ids_not_densified(features: Mapping[str, tuple[Any, PoolingOptions]]) -> None:
    """Raises a `ValueError` if an `Input` without `sparse=True` has made sparse ids dense.

    Args:
        features: The ids and the pooling options of each feature, by name.
    """
    # A missing entry becomes id 0, which is harmless only if 0 is the padding id.
    dense_ids = {
        name: ids
        for name, (ids, pooling) in features.items()
        if isinstance(ids, tf.Tensor) and pooling.padding_id != 0
    }
    if not dense_ids:
        return
    calls = densified_inputs.list_calls_if_any_is_sparse()
    for name, ids in dense_ids.items():
        model = densified_inputs.find_densifying_model(ids, calls)
        if model is not None:
            raise ValueError(
                f"feature '{name}': model '{model.name}' has converted sparse ids to a dense "
                "tensor, so each missing entry would be read as id 0. Declare the input with "
                "keras.Input(..., sparse=True). For clone_model, pass such inputs as input_tensors."
            )


def check_feature_names(
    layer_name: str, feature_names: Sequence[str], all_names: Sequence[str]
) -> None:
    """Raises an error unless `feature_names` is an ordered, non-empty subset of `all_names`."""
    prefix = f"Layer '{layer_name}': feature_names"
    if not isinstance(feature_names, list | tuple):
        raise TypeError(f"{prefix} must be a list or a tuple of names; got {feature_names!r}.")
    names = list(feature_names)
    if not names:
        raise ValueError(f"{prefix} must not be empty; the features are {all_names}.")
    if unknown_names := [name for name in names if name not in all_names]:
        raise ValueError(
            f"{prefix} has the unknown names {unknown_names}; the features are {all_names}."
        )
    if repeated_names := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"{prefix} has the repeated names {repeated_names}; got {names}.")
