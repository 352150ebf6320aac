"""The `DotInteraction` and `FactorizationMachine` layers."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.dispatch import require_tensorflow_backend
from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.layers.base import register_class
from tf_sparse_ops._src.layers.output_specs import Shape
from tf_sparse_ops._src.ops.interactions import dot_interaction, factorization_machine
from tf_sparse_ops._src.ops.interactions_inputs import (
    Dimensions,
    Inputs,
    convert_inputs,
    flatten_inputs,
    infer_dimensions,
)


class _InteractionLayer(keras.layers.Layer):
    """A layer without weights that reduces the features of each example to one vector."""

    def __init__(self, **kwargs: Any) -> None:
        require_tensorflow_backend(type(self).__name__)
        super().__init__(**kwargs)
        self.supports_masking = True

    def compute_mask(self, inputs: Inputs, mask: Inputs | None = None) -> None:
        """Returns None: a mask on the output would drop the loss of whole examples."""

    def compute_output_shape(self, input_shape: Any) -> Shape:
        shapes = keras.tree.map_shape_structure(tf.TensorShape, input_shape)
        dimensions = infer_dimensions(flatten_inputs(shapes))
        return dimensions.batch_size, self._get_output_width(dimensions)

    def _get_output_width(self, dimensions: Dimensions) -> int | None:
        raise NotImplementedError


@register_class
class DotInteraction(_InteractionLayer):
    """Computes the dot product of each pair of an example's features, as in DLRM.

    It has the arguments and the output of `keras_rs.layers.DotInteraction`, and takes the inputs of
    `tso.dot_interaction`, such as the dict from an `EmbeddingBagCollection`. A masked feature
    counts as zeros.

    >>> dense, embeddings = tf.ones([32, 16]), tf.ones([32, 26, 16])
    >>> tso.layers.DotInteraction()([dense, embeddings]).shape
    TensorShape([32, 351])

    Args:
        self_interaction: Whether to include the product of each feature with itself.
        skip_gather: If true, return the whole flattened matrix of products, with zeros outside its
            lower triangle.
        **kwargs: The arguments of `keras.layers.Layer`.
    """

    def __init__(
        self, self_interaction: bool = False, skip_gather: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.self_interaction = self_interaction
        self.skip_gather = skip_gather

    @tf_internals.disable_autograph
    def call(self, inputs: Inputs, mask: Inputs | None = None) -> tf.Tensor:
        """Returns `tso.dot_interaction` of `inputs`.

        Args:
            inputs: A [batch, features, dim] tensor, or nested lists and dicts of [batch, dim] and
                [batch, n, dim] tensors. The values of a dict are taken in the order of its sorted
                keys.
            mask: For each input, None or a boolean tensor with its shape less the last axis.

        Returns:
            A matrix with one row for each example.
        """
        return dot_interaction(_apply_masks(inputs, mask), self.self_interaction, self.skip_gather)

    def _get_output_width(self, dimensions: Dimensions) -> int | None:
        count = dimensions.feature_count
        if count is None:
            return None
        if self.skip_gather:
            return count * count
        return count * (count + 1 if self.self_interaction else count - 1) // 2

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "self_interaction": self.self_interaction,
            "skip_gather": self.skip_gather,
        }


@register_class
class FactorizationMachine(_InteractionLayer):
    """Sums the element-wise products of all pairs of an example's features, as in DeepFM.

    It takes the inputs of `tso.factorization_machine`, such as the dict from an
    `EmbeddingBagCollection`. A masked feature counts as zeros.

    >>> tso.layers.FactorizationMachine()(tf.ones([1, 3, 2])).numpy().tolist()
    [[6.0]]

    Args:
        reduce_sum: If true, the output has shape [batch, 1], and otherwise [batch, dim].
        **kwargs: The arguments of `keras.layers.Layer`.
    """

    def __init__(self, reduce_sum: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.reduce_sum = reduce_sum

    @tf_internals.disable_autograph
    def call(self, inputs: Inputs, mask: Inputs | None = None) -> tf.Tensor:
        """Returns `tso.factorization_machine` of `inputs`.

        Args:
            inputs: As in `DotInteraction`.
            mask: As in `DotInteraction`.

        Returns:
            A matrix with one row for each example.
        """
        return factorization_machine(_apply_masks(inputs, mask), self.reduce_sum)

    def _get_output_width(self, dimensions: Dimensions) -> int | None:
        return 1 if self.reduce_sum else dimensions.width

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "reduce_sum": self.reduce_sum}


def _apply_masks(inputs: Inputs, masks: Inputs | None) -> Inputs:
    """Returns `inputs` or, if any has a mask, a list of them with zeros for the masked features."""
    if all(mask is None for mask in keras.tree.flatten(masks)):
        return inputs
    tensors, named_masks = convert_inputs(inputs), flatten_inputs(masks)
    if tensors.keys() != named_masks.keys():
        raise ValueError(
            f"mask must have one entry, which may be None, for each of {list(tensors)}; got "
            f"entries for {list(named_masks)}."
        )
    return [_apply_mask(name, tensor, named_masks[name]) for name, tensor in tensors.items()]


def _apply_mask(name: str, tensor: tf.Tensor, mask: TensorLike | None) -> tf.Tensor:
    if mask is None:
        return tensor
    mask = tf.cast(mask, tf.bool)
    if not mask.shape.is_compatible_with(tensor.shape[:-1]):
        raise ValueError(
            f"The mask of {name} must have the shape of {name} without its last axis; got the "
            f"shapes {mask.shape} and {tensor.shape}."
        )
    return tf.where(tf.expand_dims(mask, -1), tensor, tf.zeros([], tensor.dtype))
