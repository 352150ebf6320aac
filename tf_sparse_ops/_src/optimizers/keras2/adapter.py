"""Implements `KerasAdapter` for Keras 2."""

import functools
from collections.abc import Sequence

import tensorflow as tf
import tf_keras

from tf_sparse_ops._src.common.dtypes import TensorLike, convert_number
from tf_sparse_ops._src.common.framework_internals import keras2_internals
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.common.variables import Variable, unwrap_variable
from tf_sparse_ops._src.ops.update_options import Penalty
from tf_sparse_ops._src.optimizers.regularization import PenaltyRequest
from tf_sparse_ops._src.optimizers.slots import LAST_STEP, SlotSpec, make_initial_tensor
from tf_sparse_ops._src.optimizers.taken_regularizers import (
    find_taken_penalty,
    list_partitions,
    record_layer_penalty,
)


class Keras2Adapter:
    averages_all_variables = False

    def create_slot(
        self, optimizer: tf_keras.optimizers.Optimizer, variable: Variable, spec: SlotSpec
    ) -> tf.Variable:
        shape, dtype = spec.get_shape(variable), spec.get_dtype(variable)
        # Legacy .h5 files store slots by name, which the index makes unique.
        name = f"{spec.name}_{len(optimizer.variables)}/{variable.name.partition(':')[0]}"
        initializer = functools.partial(make_initial_tensor, spec.initial_value)
        strategy = optimizer._distribution_strategy
        with strategy.extended.colocate_vars_with(unwrap_variable(variable)):
            if spec.name == LAST_STEP:
                # `add_variable` appends to a list that checkpoints restore by index, where one
                # that predates the regularizer has other slots.
                return tf.Variable(initializer(shape, dtype), trainable=False, name=name)
            return optimizer.add_variable(shape, dtype, initializer, name)

    def call_update_step(
        self, optimizer: tf_keras.optimizers.Optimizer, gradient: Gradient, variable: tf.Variable
    ) -> None:
        optimizer.update_step(gradient, variable)

    def get_average_rate(self, optimizer: tf_keras.optimizers.Optimizer) -> TensorLike:
        return 1 - convert_number(optimizer.ema_momentum)

    def take_layer_regularizers(self, layer: tf_keras.layers.Layer) -> list[PenaltyRequest]:
        """The config of a built layer keeps its regularizer, for a copy without the optimizer."""
        if not isinstance(layer, tf_keras.layers.Embedding):
            return []
        penalty = None
        if layer.embeddings_regularizer is None:
            table = layer.embeddings if layer.built else None
            penalty = find_taken_penalty(layer, "embeddings", table)
        elif layer.trainable:
            penalty = Penalty.from_regularizer(layer.embeddings_regularizer)
        if penalty is None:
            return []
        if layer.built:
            keras2_internals.remove_regularization_losses(layer)
        else:
            layer.embeddings_regularizer = None
        record_layer_penalty(layer, "embeddings", penalty)

        def get_table() -> Variable | None:
            return layer.embeddings if layer.built and layer.trainable else None

        return [PenaltyRequest(penalty, get_table)]

    def remove_regularizers(self, variables: Sequence[Variable]) -> None:
        for layer in keras2_internals.find_embedding_layers(variables):
            self.take_layer_regularizers(layer)

    def select_regularized_tables(self, variables: Sequence[Variable]) -> list[Variable]:
        # The layer search scans the heap, so skip it unless a variable is named like a table.
        if not any("embeddings" in variable.name for variable in variables):
            return []
        table_ids = {
            id(partition)
            for layer in keras2_internals.find_embedding_layers(variables)
            if layer.embeddings_regularizer
            for partition in list_partitions(layer.embeddings)
        }
        return [variable for variable in variables if id(variable) in table_ids]
