"""Gradient accumulation that records which rows occurred in `indices`.

Such a row never holds +0, because the rule "accumulate" stores a zero sum as -0. The accumulators
are therefore the entire state, and a checkpoint has the same variables as Keras's.
"""

import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike, cast
from tf_sparse_ops._src.common.sparse_gradients import Gradient, get_values, replace_values
from tf_sparse_ops._src.common.variables import Variable, unwrap_variable
from tf_sparse_ops._src.ops.update import apply_update
from tf_sparse_ops._src.ops.update_options import UpdateOptions
from tf_sparse_ops._src.optimizers.slots import update_replicas


def add_gradient(accumulator: Variable, gradient: Gradient, scale: TensorLike) -> None:
    """Adds `scale * gradient` to `accumulator`."""

    def add_to_replica(replica: tf.Variable) -> None:
        addend = replace_values(gradient, cast(get_values(gradient), replica.dtype))
        apply_update("accumulate", [replica], addend, [], UpdateOptions(gradient_scale=scale))

    update_replicas([accumulator], add_to_replica)


def read_gradient_sum(accumulator: Variable, is_sparse: bool) -> Gradient:
    """Returns the accumulated sum. If `is_sparse`, it has only the rows that were added to."""
    sums = unwrap_variable(accumulator).read_value()
    if not is_sparse:
        return sums
    bits = tf.bitcast(sums, tf.int64 if sums.dtype == tf.float64 else tf.int32)
    indices = tf.where(tf.reduce_any(bits != 0, list(range(1, sums.shape.rank))))[:, 0]
    return tf.IndexedSlices(tf.gather(sums, indices), indices)


def clear_accumulator(accumulator: Variable, gradient_sum: Gradient) -> None:
    """Sets the rows of `gradient_sum` to +0."""
    update_replicas(
        [accumulator],
        lambda replica: apply_update("clear", [replica], gradient_sum, [], UpdateOptions()),
    )
