"""The interface through which `SparseOptimizerBase` uses Keras 3 or Keras 2."""

from collections.abc import Sequence
from typing import Any, Protocol

import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.common.variables import Variable
from tf_sparse_ops._src.optimizers.regularization import PenaltyRequest
from tf_sparse_ops._src.optimizers.slots import SlotSpec


class KerasAdapter(Protocol):
    """What differs between the Keras versions. `optimizer` and `layer` are of that version."""

    # Whether a step also updates the moving averages of the variables that have no gradient.
    averages_all_variables: bool

    def create_slot(self, optimizer: Any, variable: Variable, spec: SlotSpec) -> Variable:
        """Creates a slot for `variable`, on its device."""

    def call_update_step(self, optimizer: Any, gradient: Gradient, variable: tf.Variable) -> None:
        """Calls `optimizer.update_step` with the arguments that this Keras version passes."""

    def get_average_rate(self, optimizer: Any) -> TensorLike:
        """Returns the weight of a variable's current value in its moving average."""

    def take_layer_regularizers(self, layer: Any) -> list[PenaltyRequest]:
        """Removes each L1, L2 and L1L2 from the trainable tables that `layer` itself owns."""

    def remove_regularizers(self, variables: Sequence[Variable]) -> None:
        """Removes the regularizers that loading a model has set on `variables` again."""

    def select_regularized_tables(self, variables: Sequence[Variable]) -> list[Variable]:
        """Returns those of `variables` that are tables with a whole-table regularizer."""
