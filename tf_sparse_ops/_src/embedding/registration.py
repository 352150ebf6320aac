"""Registers the gradient, forward-mode rule and resource access of each bag op with TensorFlow.

`dynamic/lookup_registration.py` does the same for the ops that look up keys in dynamic tables.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common import forward_mode
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.embedding import gradients, max_combiner, second_order_gradients
from tf_sparse_ops._src.embedding.op_arguments import QUANTIZED_BAGS


class OpRegistration(NamedTuple):
    """The Python-side properties of one op type.

    Attributes:
        op_type: The name in `REGISTER_OP`.
        gradient: The gradient function. If None, differentiating the op is an error.
        has_forward_mode: Whether to derive a forward-mode rule from `gradient`.
        is_read_only: Whether the op only reads its resource inputs, so that a `tf.function` may run
            it concurrently with other reads.
    """

    op_type: str
    gradient: Callable[..., Sequence[Gradient | None]] | None = None
    has_forward_mode: bool = False
    is_read_only: bool = False

    def register(self) -> None:
        if self.gradient is not None:
            tf.RegisterGradient(self.op_type)(self.gradient)
        if self.has_forward_mode:
            forward_mode.register_ops(self.op_type)
        if self.is_read_only:
            tf_internals.register_read_only_resource_op(self.op_type)


_BAG_OPS = (
    OpRegistration(
        "SparseOps>EmbeddingBags",
        gradients.differentiate_embedding_bags,
        has_forward_mode=True,
        is_read_only=True,
    ),
    OpRegistration(
        QUANTIZED_BAGS,
        gradients.differentiate_quantized_bags,
        has_forward_mode=True,
        is_read_only=True,
    ),
    OpRegistration(
        "SparseOps>StatelessBagsGrad",
        second_order_gradients.differentiate_bags_grad,
        has_forward_mode=True,
        is_read_only=True,
    ),
    # Occurs only in graphs stored by older releases; see legacy_formats.py.
    OpRegistration(
        "SparseOps>EmbeddingBagsGrad",
        second_order_gradients.differentiate_bags_grad,
        has_forward_mode=True,
        is_read_only=True,
    ),
    OpRegistration(
        "SparseOps>BagWeightsGrad",
        second_order_gradients.differentiate_bag_weights_grad,
        has_forward_mode=True,
    ),
    OpRegistration("SparseOps>BagMax", max_combiner.differentiate_bag_max, has_forward_mode=True),
    OpRegistration(
        "SparseOps>BagMaxGrad", max_combiner.differentiate_bag_max_grad, has_forward_mode=True
    ),
    OpRegistration("SparseOps>DeferredBagsGrad", is_read_only=True),
    OpRegistration("SparseOps>QuantizeRows", is_read_only=True),
)


def register_bag_ops() -> None:
    """Registers each op of `_BAG_OPS`. TensorFlow rejects a second registration."""
    for registration in _BAG_OPS:
        registration.register()
