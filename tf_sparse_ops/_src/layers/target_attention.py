"""The `TargetAttention` layer."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._src.common import dispatch
from tf_sparse_ops._src.common.dtypes import cast, get_accumulation_dtype
from tf_sparse_ops._src.common.framework_internals import keras_internals, tf_internals
from tf_sparse_ops._src.common.variables import unwrap_variable
from tf_sparse_ops._src.layers import call_checks
from tf_sparse_ops._src.layers.base import register_class
from tf_sparse_ops._src.layers.output_specs import Shape
from tf_sparse_ops._src.ops import attention
from tf_sparse_ops._src.ops.attention_fallback import ACTIVATIONS
from tf_sparse_ops._src.ops.attention_history import (
    DenseOrRagged,
    History,
    check_shapes,
    convert_history,
)
from tf_sparse_ops._src.ops.attention_ops import KernelHistory

_FUSED_ACTIVATION_NAMES = {keras.activations.get(name): name for name in ACTIVATIONS}


@register_class
class TargetAttention(keras.layers.Layer):
    """Sums each example's history, weighted by relevance to its query, as in DIN.

    Call it on `[query, history]`, of shapes `(batch, dim)` and `(batch, length, dim)`. The history
    is ragged, or padded with a mask. A network of dense layers scores each history row `h` from
    `concat([q, h, q - h, q * h])`. Masked rows are not read, and an empty history gives zeros.

    >>> history = tf.ragged.constant([[[1.0, 2.0]], []], ragged_rank=1)
    >>> tso.layers.TargetAttention()([tf.ones((2, 2)), history]).numpy()
    array([[1., 2.],
           [0., 0.]], dtype=float32)

    Args:
        hidden_units: The size of each hidden layer. With `None`, the score is
            `dot(q, h) / sqrt(dim)`, and the layer has no weights.
        activation: The activation of the hidden layers: a name, a function, or a layer such as
            `keras.layers.PReLU()`, of which each hidden layer gets a new copy.
        normalize: If true, the weights are the softmax of the scores over each history. Otherwise
            they are the scores.
        **kwargs: The arguments of `keras.layers.Layer`, such as `dtype` and `name`.

    Attributes:
        kernels: The kernel of each dense layer, with the shape that `keras.layers.Dense` has.
        biases: The bias of each dense layer.
        activation_layers: The copies of `activation`, if that is a layer.

    Raises:
        ValueError: If `hidden_units` is neither `None` nor a sequence of positive integers.
    """

    def __init__(
        self,
        hidden_units: Sequence[int] | None = (80, 40),
        activation: str | Callable[[tf.Tensor], tf.Tensor] | None = "sigmoid",
        normalize: bool = True,
        **kwargs: Any,
    ) -> None:
        dispatch.require_tensorflow_backend(type(self).__name__)
        super().__init__(**kwargs)
        self.autocast = False  # Padding is removed first, and half precision is only for storage.
        self.hidden_units = _validate_hidden_units(hidden_units)
        self.normalize = bool(normalize)
        self.kernels: list[keras.Variable] = []
        self.biases: list[keras.Variable] = []
        self.activation_layers: list[keras.Layer] = []
        self._arithmetic_dtype = get_accumulation_dtype(tf.as_dtype(self.compute_dtype))
        self._width: int | None = None

        function = keras.activations.get(activation)
        self.activation = None if isinstance(function, keras.Layer) else function
        if isinstance(function, keras.Layer):
            for index in range(len(self.hidden_units or ())):
                config = function.get_config() | {"name": f"activation_{index}"}
                self.activation_layers.append(function.from_config(config))

    @tf_internals.disable_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call_checks.check_not_in_keras2_model(self, [args, kwargs])
        return super().__call__(*args, **kwargs)

    def build(self, input_shape: Sequence[Shape]) -> None:
        _, width = self.compute_output_shape(input_shape)
        self._width = width
        if self.hidden_units is None:
            return
        input_width = 4 * width
        for index, units in enumerate([*self.hidden_units, 1]):
            self.kernels.append(
                self.add_weight((input_width, units), "glorot_uniform", name=f"kernel_{index}")
            )
            self.biases.append(self.add_weight((units,), "zeros", name=f"bias_{index}"))
            input_width = units
        for layer, units in zip(self.activation_layers, self.hidden_units, strict=False):
            layer(keras.KerasTensor((None, units), layer.compute_dtype))

    def call(
        self,
        inputs: Sequence[DenseOrRagged],
        mask: DenseOrRagged | Sequence[DenseOrRagged | None] | None = None,
        training: bool | None = None,
    ) -> tf.Tensor:
        """Computes the weighted sum of each history.

        Args:
            inputs: `[query, history]`.
            mask: The mask of the history, of shape `(batch, length)`, or a list of the masks of
                both inputs. The default is the Keras mask of the history.
            training: Passed to `activation_layers`.

        Returns:
            A tensor of shape `(batch, dim)`.

        Raises:
            ValueError: If the shapes of `query`, `history` and `mask` do not match.
        """
        self.compute_output_shape(keras.tree.map_structure(lambda x: tuple(x.shape), inputs))
        query, history = inputs
        query = tf.ensure_shape(cast(query, self._arithmetic_dtype), [None, self._width])
        variables = [unwrap_variable(weight) for weight in (*self.kernels, *self.biases)]
        rows = history.flat_values if isinstance(history, tf.RaggedTensor) else history
        use_kernels = dispatch.can_use_kernels(query, rows, *variables)
        history = convert_history(query, history, _get_history_mask(mask), use_kernels)
        if self.hidden_units is None:
            outputs = attention.attend_by_dot_product(query, history, self.normalize)
        else:
            weights = [cast(tf.convert_to_tensor(variable), query.dtype) for variable in variables]
            layer_count = len(self.kernels)
            network = attention.ScoringNetwork(
                weights[:layer_count],
                weights[layer_count:],
                self._list_activations(history, training),
            )
            outputs = attention.attend_by_network(query, history, network, self.normalize)
        outputs.set_shape(query.shape)
        return cast(outputs, tf.as_dtype(self.compute_dtype))

    def _list_activations(
        self, history: History, training: bool | None
    ) -> list[attention.Activation]:
        """Returns the activation of each hidden layer."""
        if self.activation is not None:
            activation = _FUSED_ACTIVATION_NAMES.get(self.activation, self.activation)
            return [activation] * (len(self.kernels) - 1)
        # Under XLA the masked rows remain, and must not count in a layer's batch statistics.
        mask = None if isinstance(history, KernelHistory) else history.mask
        return [
            functools.partial(_call_activation_layer, layer, mask=mask, training=training)
            for layer in self.activation_layers
        ]

    def compute_mask(self, inputs: object, previous_mask: object = None) -> None:
        """Returns no mask, since one would drop the loss of an example with an empty history."""

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> tuple[int | None, int]:
        is_pair = isinstance(input_shape, list | tuple) and len(input_shape) == 2
        if not is_pair or not all(isinstance(s, Sequence | tf.TensorShape) for s in input_shape):
            raise ValueError(f"inputs must be [query, history]; got the shapes {input_shape}.")
        query_shape, history_shape = map(tuple, input_shape)
        check_shapes(query_shape, history_shape)
        width = query_shape[1] or history_shape[2] or self._width
        if not width or self._width not in (None, width):
            raise ValueError(
                f"query and history must have shapes (batch, dim) and (batch, length, dim) with "
                f"{f'dim={self._width}' if self._width else 'a static, positive dim'}; got query "
                f"shape {query_shape} and history shape {history_shape}."
            )
        return (query_shape[0], width)

    def compute_output_spec(
        self, inputs: Sequence[keras.KerasTensor], mask: Any = None, training: bool | None = None
    ) -> keras.KerasTensor:
        shape = self.compute_output_shape(keras.tree.map_structure(lambda x: x.shape, inputs))
        if (mask := _get_history_mask(mask)) is not None:
            check_shapes(inputs[0].shape, inputs[1].shape, mask.shape)
        return keras.KerasTensor(shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        if self.activation_layers:
            activation = keras.saving.serialize_keras_object(self.activation_layers[0])
            activation.pop("build_config", None)
        else:
            activation = self.activation and keras.activations.serialize(self.activation)
        return {
            **super().get_config(),
            "hidden_units": self.hidden_units,
            "activation": activation,
            "normalize": self.normalize,
        }


def _call_activation_layer(
    layer: keras.Layer, rows: tf.Tensor, mask: tf.Tensor | None, training: bool | None
) -> tf.Tensor:
    """Applies `layer` to `rows`, or to one row of zeros if there are none.

    The batch statistics of no rows are NaN, and a layer would store them in its moving averages.
    """
    row_count = tf.shape(rows)[0]
    row_padding = [0, tf.maximum(1 - row_count, 0)]
    padded = tf.pad(cast(rows, tf.as_dtype(layer.compute_dtype)), [row_padding, [0, 0]])
    padded.set_shape([None, rows.shape[1]])
    if mask is not None:
        keras_internals.set_keras_mask(padded, tf.pad(mask, [row_padding]))
    return layer(padded, training=training)[:row_count]


def _validate_hidden_units(hidden_units: Sequence[int] | None) -> tuple[int, ...] | None:
    if hidden_units is None:
        return None
    if not isinstance(hidden_units, Sequence) or not all(
        isinstance(units, numbers.Integral) and units > 0 for units in hidden_units
    ):
        raise ValueError(
            f"hidden_units must be a sequence of positive integers, or None; got {hidden_units!r}."
        )
    return tuple(map(int, hidden_units))


def _get_history_mask(mask: Any) -> Any:
    """Returns the second of a list of two masks, and any other `mask` unchanged."""
    if not isinstance(mask, list | tuple):
        return mask
    if len(mask) != 2 or not (mask[1] is None or hasattr(mask[1], "shape")):
        raise ValueError(f"mask must be a tensor, or [query_mask, history_mask]; got {mask}.")
    return mask[1]
