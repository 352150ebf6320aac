"""Finds the tables of Keras 3 layers, and removes their regularizers."""

import functools
from collections.abc import Callable

import keras

from tf_sparse_ops._src.common.table_variable import TableVariable
from tf_sparse_ops._src.common.variables import Variable
from tf_sparse_ops._src.layers.base import FusedRegularizer
from tf_sparse_ops._src.layers.collection import EmbeddingBagCollection
from tf_sparse_ops._src.layers.collection_specs import Table
from tf_sparse_ops._src.layers.sparse_dense import SparseDense
from tf_sparse_ops._src.ops.update_options import Penalty
from tf_sparse_ops._src.optimizers.regularization import PenaltyRequest
from tf_sparse_ops._src.optimizers.taken_regularizers import (
    find_taken_penalty,
    record_layer_penalty,
)

# The name of the weight of `keras.layers.Embedding`.
_EMBEDDING_WEIGHT_NAME = "embeddings"


def take_regularizers(layer: keras.Layer) -> list[PenaltyRequest]:
    """Removes each L1, L2 and L1L2 from the trainable tables that `layer` itself owns.

    The config of a built layer keeps them, for a copy that is loaded without the optimizer.
    """
    if isinstance(layer, EmbeddingBagCollection):
        return _take_from_collection(layer)
    if isinstance(layer, SparseDense):
        return _take_from_weight(layer, "kernel")
    if isinstance(layer, keras.layers.Embedding):
        return _take_from_weight(layer, _EMBEDDING_WEIGHT_NAME)
    return []


def is_regularized_table(variable: Variable) -> bool:
    if not isinstance(variable, keras.Variable) or variable.regularizer is None:
        return False
    return (
        isinstance(variable, TableVariable)
        or isinstance(variable.regularizer, FusedRegularizer)
        # Keras's layer has a plain `keras.Variable`, which has no reference to its layer.
        or variable.name == _EMBEDDING_WEIGHT_NAME
    )


def _take_from_collection(layer: EmbeddingBagCollection) -> list[PenaltyRequest]:
    def get_table(name: str) -> Variable:
        return layer.tables[name]

    requests = []
    for name, spec in list(layer.table_specs.items()):
        if not isinstance(spec, Table):
            continue
        is_trainable = layer.trainable and spec.trainable
        get_variable = functools.partial(get_table, name)
        request = _take_penalty(
            layer, name, spec.embeddings_regularizer, is_trainable, get_variable
        )
        if request is not None:
            requests.append(request)
            if not layer.built:
                layer.replace_table_spec(name, embeddings_regularizer=None)
    return requests


def _take_from_weight(layer: keras.Layer, name: str) -> list[PenaltyRequest]:
    if layer.lora_rank or layer.quantization_mode:  # The table itself is not trained.
        return []
    attribute = f"{name}_regularizer"
    request = _take_penalty(
        layer, name, getattr(layer, attribute), layer.trainable, lambda: getattr(layer, name)
    )
    if request is None:
        return []
    if not layer.built:
        setattr(layer, attribute, None)
    return [request]


def _take_penalty(
    layer: keras.Layer,
    table_name: str,
    regularizer: object,
    is_trainable: bool,
    get_variable: Callable[[], Variable],
) -> PenaltyRequest | None:
    """Returns the request for one table, and removes the regularizer of its variable, if built.

    `regularizer` and `is_trainable` are from the layer's config. Those of a variable override them.
    """

    def get_table() -> Variable | None:
        return get_variable() if layer.built and not layer.lora_enabled else None

    if layer.built:
        regularizer, is_trainable = get_variable().regularizer, get_variable().trainable
    penalty = None
    if regularizer is None:
        penalty = find_taken_penalty(layer, table_name, get_table())
    elif is_trainable:
        penalty = Penalty.from_regularizer(keras.regularizers.get(regularizer))
    if penalty is None:
        return None
    if layer.built:
        get_variable().regularizer = None
    record_layer_penalty(layer, table_name, penalty)
    return PenaltyRequest(penalty, get_table)
