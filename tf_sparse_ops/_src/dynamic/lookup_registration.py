"""Registers the gradient and forward-mode rule of each op that looks up keys with TensorFlow."""

import tensorflow as tf

from tf_sparse_ops._src.dynamic import lookup_gradients
from tf_sparse_ops._src.dynamic.lookup_op import DYNAMIC_BAGS
from tf_sparse_ops._src.dynamic.replica_admission import FIND_ROWS
from tf_sparse_ops._src.embedding.gradients import REMAP_GRADIENT
from tf_sparse_ops._src.embedding.registration import OpRegistration


def register_lookup_ops() -> None:
    """Registers the ops. `DynamicBags` and `FindRows` admit keys, so neither is read-only."""
    OpRegistration(
        DYNAMIC_BAGS, lookup_gradients.differentiate_dynamic_bags, has_forward_mode=True
    ).register()
    OpRegistration(REMAP_GRADIENT, lookup_gradients.differentiate_remap_gradient).register()
    tf.no_gradient(FIND_ROWS)
