"""Dynamic loss scaling that keeps gradients sparse."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import cast, get_accumulation_dtype
from tf_sparse_ops._src.common.sparse_gradients import Gradient, get_values, replace_values
from tf_sparse_ops._src.common.variables import Variable
from tf_sparse_ops._src.layers import large_variables
from tf_sparse_ops._src.layers.base import register_class
from tf_sparse_ops._src.ops.indexed_slices import compute_sum_of_squares


@register_class
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Keras's `LossScaleOptimizer`, but it checks only the slices of a sparse gradient.

    Pass it to `compile` under `mixed_float16`. Otherwise `compile` adds that of Keras, which fills
    a mask of the table's size at each step.

    >>> table = tf.Variable([1.0, 1.0])
    >>> optimizer = tso.optimizers.LossScaleOptimizer(tso.optimizers.SGD(0.5), initial_scale=4.0)
    >>> optimizer.apply([tf.IndexedSlices(tf.constant([4.0]), tf.constant([1]))], [table])
    >>> table.numpy().tolist()
    [1.0, 0.5]

    Args:
        inner_optimizer: The optimizer that applies the unscaled gradients.
        initial_scale: The initial factor of the loss. An overflow halves it, and skips the step.
        dynamic_growth_steps: The factor doubles after this many consecutive finite gradients.
        **kwargs: The arguments of `keras.optimizers.Optimizer`.
    """

    def regularize(self, variables: Variable | Iterable[Variable], regularizer: object) -> None:
        """Calls `inner_optimizer.regularize`.

        Args:
            variables: A variable or a dynamic table, or a list or dict of them.
            regularizer: An `L1`, `L2` or `L1L2` of Keras.
        """
        self.inner_optimizer.regularize(variables, regularizer)

    def take_regularizers(self, model: keras.Layer) -> None:
        """Calls `inner_optimizer.take_regularizers`.

        Args:
            model: A model or a layer, built or not.
        """
        self.inner_optimizer.take_regularizers(model)

    def check_finite(self, grads: Sequence[Gradient | None]) -> tf.Tensor:
        checksums = [_compute_checksum(gradient) for gradient in grads if gradient is not None]
        total = tf.reduce_sum(checksums) if checksums else tf.constant(0.0)
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:  # All replicas must agree.
            total = tf.distribute.get_replica_context().all_reduce("SUM", total)
        return tf.math.is_finite(total)

    def _unscale_grads(
        self, grads: Sequence[Gradient | None], variables: Sequence[Variable]
    ) -> list[Gradient | None]:
        def unscale_gradient(gradient: Gradient | None, variable: Variable) -> Gradient | None:
            if gradient is None or self._overwrite_variable_with_gradient(variable):
                return gradient
            values = tf.convert_to_tensor(get_values(gradient))
            values = cast(values, get_accumulation_dtype(values.dtype))
            return replace_values(gradient, values / tf.cast(self.dynamic_scale, values.dtype))

        return [unscale_gradient(*pair) for pair in zip(grads, variables, strict=True)]

    def save_own_variables(self, store: Any) -> None:
        large_variables.save_variables(store, self.variables)

    def load_own_variables(self, store: Any) -> None:
        """Loads only this wrapper's scalars. `inner_optimizer` loads its own, possibly by name."""
        scalars = self.variables[: -len(self.inner_optimizer.variables)]
        stored_count = len(store.keys())
        values = [store[str(index)] for index in range(min(len(scalars), stored_count))]
        if stored_count <= len(scalars) or any(value.shape for value in values):
            super().load_own_variables(store)  # Keras reports that another optimizer wrote it.
            return
        for variable, value in zip(scalars, values, strict=True):
            variable.assign(value)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        """Omits the list of the model's variables, which would restore tables by index."""
        children = super()._trackable_children(save_type, **kwargs)
        return {name: child for name, child in children.items() if name != "_trainable_variables"}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        return self._trackable_children().get(name)


def _compute_checksum(gradient: Gradient) -> tf.Tensor:
    """Returns a float64 scalar that is finite if and only if all of `gradient` is."""
    values = tf.convert_to_tensor(get_values(gradient))
    if values.dtype == tf.float64:  # Only these squares can overflow the float64 sum.
        return tf.reduce_sum(values - values)
    return compute_sum_of_squares(values)
