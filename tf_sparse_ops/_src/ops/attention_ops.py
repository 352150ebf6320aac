"""The raw ops of target attention: wrappers, gradients and forward-mode rules."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common import forward_mode
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.ops.attention_fallback import FlatHistory

COMPACT_ROWS = "SparseOps>CompactRows"
EXPAND_ROWS = "SparseOps>ExpandRows"
FEATURES = "SparseOps>AttentionFeatures"
FEATURES_GRAD = "SparseOps>AttentionFeaturesGrad"
ACTIVATION = "SparseOps>AttentionActivation"
ACTIVATION_GRAD = "SparseOps>AttentionActivationGrad"
POOL = "SparseOps>AttentionPool"
POOL_GRAD = "SparseOps>AttentionPoolGrad"

# The derivative of each activation, as a function of its output.
_DERIVATIVES: dict[bytes, Callable[[tf.Tensor], tf.Tensor]] = {
    b"linear": tf.ones_like,
    b"relu": lambda y: tf.cast(y > 0, y.dtype),
    b"sigmoid": lambda y: y * (1 - y),
    b"tanh": lambda y: 1 - y * y,
}


class KernelHistory(NamedTuple):
    """A batch of histories, as the `values` and `row_splits` of a ragged tensor.

    `inputs` and `keys` have one row for each row of `values`. `bias` and `vectors` have one row for
    each example, or are vectors that all examples share.
    """

    values: tf.Tensor
    row_splits: tf.Tensor

    def compute_features(self, query: tf.Tensor) -> tf.Tensor:
        """Returns `concat([h, q * h])` for each history row `h`, with its example's query `q`."""
        return kernels.sparse_ops_attention_features(query, self.values, self.row_splits)

    def activate(self, inputs: tf.Tensor, bias: tf.Tensor, activation: str) -> tf.Tensor:
        """Returns `activation(inputs + bias)`."""
        return kernels.sparse_ops_attention_activation(inputs, bias, self.row_splits, activation)

    def pool(
        self, keys: tf.Tensor, vectors: tf.Tensor, bias: tf.Tensor, normalize: bool
    ) -> tf.Tensor:
        """Sums each history, weighted by `dot(keys, vectors) + bias` or by its softmax."""
        return kernels.sparse_ops_attention_pool(
            keys, vectors, bias, self.values, self.row_splits, normalize
        )


forward_mode.register_ops(
    COMPACT_ROWS, EXPAND_ROWS, FEATURES, FEATURES_GRAD, ACTIVATION, ACTIVATION_GRAD, POOL, POOL_GRAD
)


@tf.RegisterGradient(COMPACT_ROWS)
def _differentiate_compact_rows(
    op: tf.Operation, gradient: Gradient, _row_splits_gradient: None
) -> list[tf.Tensor | None]:
    _, mask, _ = op.inputs
    return [kernels.sparse_ops_expand_rows(tf.convert_to_tensor(gradient), mask), None, None]


@tf.RegisterGradient(EXPAND_ROWS)
def _differentiate_expand_rows(op: tf.Operation, gradient: Gradient) -> list[tf.Tensor | None]:
    _, mask = op.inputs
    row_splits = tf.stack([0, tf.size(mask, tf.int64)])
    rows, _ = kernels.sparse_ops_compact_rows(tf.convert_to_tensor(gradient), mask, row_splits)
    return [rows, None]


@tf.RegisterGradient(FEATURES)
def _differentiate_features(op: tf.Operation, gradient: Gradient) -> list[tf.Tensor | None]:
    gradient = tf.convert_to_tensor(gradient)
    return [*kernels.sparse_ops_attention_features_grad(gradient, *op.inputs), None]


@tf.RegisterGradient(ACTIVATION)
def _differentiate_activation(op: tf.Operation, gradient: Gradient) -> list[tf.Tensor | None]:
    _, bias, row_splits = op.inputs
    gradients = kernels.sparse_ops_attention_activation_grad(
        tf.convert_to_tensor(gradient), op.outputs[0], bias, row_splits, op.get_attr("activation")
    )
    return [*gradients, None]


@tf.RegisterGradient(POOL)
def _differentiate_pool(op: tf.Operation, gradient: Gradient) -> list[tf.Tensor | None]:
    gradients = kernels.sparse_ops_attention_pool_grad(
        tf.convert_to_tensor(gradient), *op.inputs, op.get_attr("normalize")
    )
    return [*gradients, None]


@tf.RegisterGradient(FEATURES_GRAD)
def _differentiate_features_grad(op: tf.Operation, *cotangents: Gradient) -> list[tf.Tensor | None]:
    def compute_features(query: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        return FlatHistory.from_row_splits(values, op.inputs[-1]).compute_features(query)

    return _differentiate_gradient_op(op, compute_features, cotangents)


@tf.RegisterGradient(POOL_GRAD)
def _differentiate_pool_grad(op: tf.Operation, *cotangents: Gradient) -> list[tf.Tensor | None]:
    def pool(keys: tf.Tensor, vectors: tf.Tensor, bias: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        history = FlatHistory.from_row_splits(values, op.inputs[-1])
        return history.pool(keys, vectors, bias, op.get_attr("normalize"))

    return _differentiate_gradient_op(op, pool, cotangents)


@tf.RegisterGradient(ACTIVATION_GRAD)
def _differentiate_activation_grad(
    op: tf.Operation, inputs_cotangent: Gradient, bias_cotangent: Gradient
) -> list[tf.Tensor | None]:
    gradient, outputs, _, row_splits = op.inputs
    compute_derivative = _DERIVATIVES[tf.compat.as_bytes(op.get_attr("activation"))]
    # The bias gradient sums rows of the inputs gradient, so its cotangent is added like a bias.
    cotangent = KernelHistory(outputs, row_splits).activate(
        tf.convert_to_tensor(inputs_cotangent), tf.convert_to_tensor(bias_cotangent), "linear"
    )
    gradients = _compute_vjp(lambda g, y: g * compute_derivative(y), cotangent, gradient, outputs)
    return [*gradients, None, None]


def _differentiate_gradient_op(
    op: tf.Operation, fallback: Callable[..., tf.Tensor], cotangents: Sequence[Gradient]
) -> list[tf.Tensor | None]:
    """Differentiates an op whose inputs are a gradient, the arguments of `fallback` and splits."""
    *inputs, _ = op.inputs
    dense_cotangents = [tf.convert_to_tensor(cotangent) for cotangent in cotangents]
    return [
        *_compute_vjp(functools.partial(_compute_vjp, fallback), dense_cotangents, *inputs),
        None,
    ]


def _compute_vjp(
    function: Callable[..., tf.Tensor | list[tf.Tensor]],
    cotangents: tf.Tensor | list[tf.Tensor],
    *inputs: tf.Tensor,
) -> list[tf.Tensor]:
    """Returns the dense gradient of each input, also if one tensor is passed as two inputs."""
    sources = [tf.identity(tensor) for tensor in inputs]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        outputs = function(*sources)
    gradients = tape.gradient(outputs, sources, cotangents, tf.UnconnectedGradients.ZERO)
    return [tf.convert_to_tensor(gradient) for gradient in gradients]
