"""Presents the moving averages to `keras.callbacks.SwapEMAWeights`."""

from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike, cast
from tf_sparse_ops._src.common.variables import Variable, unwrap_variable
from tf_sparse_ops._src.optimizers.slot_sync import SlotSynchronizer
from tf_sparse_ops._src.optimizers.slots import AVERAGE, VariableSlots


class SwappableAverages(list):
    """The average of each variable, or None.

    The callback swaps whole arrays, so iteration first aligns the averages of dynamic tables.
    """

    def __init__(
        self, states: Iterable[VariableSlots], synchronizers: Iterable[SlotSynchronizer]
    ) -> None:
        super().__init__(map(_get_swappable_average, states))
        self._synchronizers = synchronizers

    def __iter__(self) -> Iterator[Variable]:
        for synchronizer in self._synchronizers:
            if synchronizer in synchronizer.shard.synchronizers:  # Quantization unregisters it.
                synchronizer.align_slots()
        return super().__iter__()


class _RoundedAverage:
    """A view of a float32 average in the half-precision dtype of its variable."""

    def __init__(self, average: tf.Variable, dtype: tf.DType) -> None:
        self._average = average
        self.dtype = dtype
        self.shape = average.shape

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(tf.cast(self._average, self.dtype), dtype, name=name)

    def numpy(self) -> np.ndarray:
        return self.__tf_tensor__().numpy()

    def assign(self, value: TensorLike) -> tf.Tensor:
        return self._average.assign(cast(tf.convert_to_tensor(value), self._average.dtype))


def _get_swappable_average(state: VariableSlots) -> Variable | _RoundedAverage | None:
    average = state.slots.get(AVERAGE)
    dtype = unwrap_variable(state.variable).dtype
    if average is None or average.dtype == dtype.name:
        return average
    return _RoundedAverage(unwrap_variable(average), dtype)
