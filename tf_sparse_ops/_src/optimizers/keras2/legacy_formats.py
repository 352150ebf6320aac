"""Reads legacy `.h5` files and SavedModels, and the slots that Keras 2's own optimizers saved."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tf_keras

from tf_sparse_ops._src.optimizers.algorithms import UNUSED_SLOT_SHAPE

# The variables of one optimizer in a Keras file, by index as a string. The first is `iterations`.
Store = Mapping[str, np.ndarray]


class LossScaleOptimizerLoader:
    """Loads a `LossScaleOptimizer` whose inner optimizer may be from tf_sparse_ops.

    The legacy loader uses only the class name, and so would load Keras's `Adagrad` instead.
    """

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> tf_keras.mixed_precision.LossScaleOptimizer:
        config = dict(config)
        inner_optimizer = config.pop("inner_optimizer")
        if isinstance(inner_optimizer, dict):
            class_name = inner_optimizer.get("registered_name") or inner_optimizer["class_name"]
            inner_optimizer = tf_keras.optimizers.deserialize(
                inner_optimizer | {"class_name": class_name}, custom_objects
            )
        return tf_keras.mixed_precision.LossScaleOptimizer(inner_optimizer, **config)


# Keras looks up a built-in optimizer by its lower-case name, among the custom objects first.
tf_keras.saving.get_custom_objects()["lossscaleoptimizerv3"] = LossScaleOptimizerLoader


def drop_unused_momentums(store: Store, variable_count: int, use_ema: bool) -> Store:
    """Removes the momentum slots that Keras's SGD saves even if `momentum` is 0."""
    values = _list_values(store)
    kept_count = 1 + variable_count if use_ema else 1
    if len(values) != kept_count + variable_count:
        return store
    # This package's SGD saves as many variables if all have a LAST_STEP, which is an integer.
    has_last_steps = any(value.dtype.kind == "i" for value in values[kept_count:])
    return store if has_last_steps else _make_store(values[:kept_count])


def convert_adafactor_slots(store: Store, variable_ranks: Sequence[int]) -> Store:
    """Converts the slots of Keras's Adafactor to a row, a column and a velocity for each variable.

    Keras saves all three for a variable of rank 2 or more, and otherwise only the velocity.
    """
    values = _list_values(store)
    if len(values) != 1 + sum(3 if rank >= 2 else 1 for rank in variable_ranks):
        return store
    remaining = iter(values)
    converted = [next(remaining)]
    unused = np.zeros(UNUSED_SLOT_SHAPE)
    for rank in variable_ranks:
        if rank >= 2:
            row, column, _ = next(remaining), next(remaining), next(remaining)
            converted += [row, column, unused]
        else:
            converted += [unused, unused, next(remaining)]
    return _make_store(converted)


def _list_values(store: Store) -> list[np.ndarray]:
    return [store[str(index)] for index in range(len(store.keys()))]


def _make_store(values: Sequence[np.ndarray]) -> Store:
    return {str(index): value for index, value in enumerate(values)}
