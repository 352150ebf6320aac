"""Target attention: a weighted sum of each example's history, scored against its query."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import cast
from tf_sparse_ops._src.ops.attention_history import History

# A key of `ACTIVATIONS` in ops/attention_fallback.py, or a function of a matrix.
Activation: TypeAlias = str | Callable[[tf.Tensor], tf.Tensor]


class ScoringNetwork(NamedTuple):
    """Dense layers on `concat([q, h, q - h, q * h])`. The last has one unit and no activation."""

    kernels: Sequence[tf.Tensor]
    biases: Sequence[tf.Tensor]
    activations: Sequence[Activation]


def attend_by_dot_product(query: tf.Tensor, history: History, normalize: bool) -> tf.Tensor:
    """Pools `history` with the scores `dot(q, h) / sqrt(dim)`."""
    vectors = query * query.shape[1] ** -0.5
    return history.pool(history.values, vectors, tf.zeros([1], query.dtype), normalize)


def attend_by_network(
    query: tf.Tensor, history: History, network: ScoringNetwork, normalize: bool
) -> tf.Tensor:
    """Pools `history` with the scores of `network`."""
    # The first layer is q (Wq + Wd) + b, once for each example, plus [h, q * h] [Wh - Wd; Wp].
    query_kernel, history_kernel, difference_kernel, product_kernel = tf.split(
        network.kernels[0], 4
    )
    kernel = tf.concat([history_kernel - difference_kernel, product_kernel], 0)
    bias = tf.matmul(query, query_kernel + difference_kernel) + network.biases[0]
    hidden = history.compute_features(query)
    for index, activation in enumerate(network.activations, 1):
        hidden = tf.matmul(hidden, kernel)
        if isinstance(activation, str):
            hidden = history.activate(hidden, bias, activation)
        else:
            hidden = cast(activation(history.activate(hidden, bias, "linear")), query.dtype)
        kernel, bias = network.kernels[index], network.biases[index]
    return history.pool(hidden, tf.squeeze(kernel, 1), bias, normalize)
