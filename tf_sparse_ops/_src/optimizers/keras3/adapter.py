"""Implements `KerasAdapter` for Keras 3."""

import functools
from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike, convert_number
from tf_sparse_ops._src.common.variables import Variable, get_variable_path, unwrap_variable
from tf_sparse_ops._src.dynamic.resizable_variable import ResizableVariable
from tf_sparse_ops._src.dynamic.shard import DynamicTableShard
from tf_sparse_ops._src.dynamic.variable_groups import EmptyVariable, GroupMember
from tf_sparse_ops._src.optimizers.keras3 import layer_regularizers
from tf_sparse_ops._src.optimizers.regularization import PenaltyRequest
from tf_sparse_ops._src.optimizers.slot_sync import SlotSynchronizer
from tf_sparse_ops._src.optimizers.slots import SlotSpec, make_initial_tensor


class Keras3Adapter:
    averages_all_variables = True

    def create_slot(
        self, optimizer: keras.Optimizer, variable: Variable, spec: SlotSpec
    ) -> keras.Variable:
        prefix = get_variable_path(variable).replace("/", "_").replace(":", "_")
        name = f"{prefix}_{spec.name}"
        shape, dtype = spec.get_shape(variable), tf.as_dtype(spec.get_dtype(variable)).name
        shard = DynamicTableShard.from_variable(variable)
        strategy = optimizer._distribution_strategy
        with strategy.extended.colocate_vars_with(unwrap_variable(variable)):
            if shard and shape:
                with keras.name_scope(optimizer.name, caller=optimizer):
                    slot = ResizableVariable(
                        name, shape[1:], dtype, lambda: unwrap_variable(variable)
                    )
                optimizer._track_variable(slot)
            elif 0 in shape:
                with keras.name_scope(optimizer.name, caller=optimizer):
                    slot = EmptyVariable("zeros", shape, dtype, trainable=False, name=name)
                optimizer._track_variable(slot)
            else:
                initializer = spec.initial_value
                if not _is_initializer(initializer):
                    initializer = functools.partial(make_initial_tensor, spec.initial_value)
                slot = optimizer.add_variable(shape, initializer, dtype, name=name)
        if shard:
            key = optimizer._var_key(variable)
            if key not in optimizer._synchronizers:
                synchronizer = SlotSynchronizer(shard, lambda: optimizer.iterations)
                optimizer._synchronizers[key] = synchronizer
            _add_to_synchronizer(optimizer._synchronizers[key], spec, slot)
        return slot

    def call_update_step(
        self, optimizer: keras.Optimizer, gradient: TensorLike, variable: tf.Variable
    ) -> None:
        optimizer.update_step(gradient, variable, optimizer.learning_rate)

    def get_average_rate(self, optimizer: keras.Optimizer) -> TensorLike:
        # The first step copies the variables into their averages.
        is_first_step = tf.equal(convert_number(optimizer.iterations, tf.int64), 0)
        rate = 1 - convert_number(optimizer.ema_momentum)
        return tf.where(is_first_step, convert_number(1.0), rate)

    def take_layer_regularizers(self, layer: keras.Layer) -> list[PenaltyRequest]:
        return layer_regularizers.take_regularizers(layer)

    def remove_regularizers(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            variable.regularizer = None

    def select_regularized_tables(self, variables: Sequence[Variable]) -> list[Variable]:
        return list(filter(layer_regularizers.is_regularized_table, variables))


def _is_initializer(initial_value: object) -> bool:
    return callable(initial_value) or isinstance(initial_value, str)


def _add_to_synchronizer(
    synchronizer: SlotSynchronizer, spec: SlotSpec, slot: keras.Variable
) -> None:
    initial_value = spec.initial_value
    if _is_initializer(initial_value):  # BeginUpdate fills new rows with one number.
        with tf.init_scope():
            initial_value = keras.initializers.get(initial_value)((), slot.dtype)
    synchronizer.slots.append((SlotSpec(spec.name, initial_value), slot))
    GroupMember(slot, synchronizer).install()
