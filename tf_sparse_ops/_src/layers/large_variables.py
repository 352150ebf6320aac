"""Initializes, saves and loads a large variable without a second copy, in Keras's file format."""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._src.common.framework_internals import keras_internals, tf_internals
from tf_sparse_ops._src.common.variables import Variable, list_replica_variables, unwrap_variable

InitializerLike: TypeAlias = str | dict[str, Any] | Callable[..., tf.Tensor]

# A variable of up to this size takes Keras's own code path.
_MAX_SMALL_ELEMENTS = 2**22
# The size of one read from a file. It is small because malloc may retain a dozen freed chunks.
_ELEMENTS_PER_CHUNK = 2**19
_RANDOM_INITIALIZERS = (
    keras.initializers.RandomUniform,
    keras.initializers.RandomNormal,
    keras.initializers.TruncatedNormal,
    keras.initializers.VarianceScaling,
    keras.initializers.GlorotNormal,
    keras.initializers.GlorotUniform,
    keras.initializers.HeNormal,
    keras.initializers.HeUniform,
    keras.initializers.LecunNormal,
    keras.initializers.LecunUniform,
)


class StoredArray(Protocol):
    """A NumPy array, or an HDF5 dataset whose values are read when it is indexed."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class WeightStore(Protocol):
    """The mapping that Keras passes to `save_own_variables` and `load_own_variables`."""

    def keys(self) -> Collection[str]: ...

    def __getitem__(self, key: str, /) -> StoredArray: ...

    def __setitem__(self, key: str, value: np.ndarray, /) -> None: ...


class _TensorSeedGenerator(keras.random.SeedGenerator):
    """Passes a seed tensor to a Keras initializer, which otherwise takes only an integer."""

    def __init__(self, seed: tf.Tensor) -> None:
        self._seed = seed

    def next(self, ordered: bool = True) -> tf.Tensor:
        return self._seed


def wrap_initializer(identifier: InitializerLike, shape: Sequence[int]) -> Callable[..., tf.Tensor]:
    """Returns an equivalent initializer that, if possible, allocates only its result."""
    initializer = keras.initializers.get(identifier)
    if not _is_large(shape):
        return initializer
    # The types must match exactly: a subclass may use NumPy, or have state other than its seed.
    if type(initializer) is keras.initializers.Constant and np.ndim(initializer.value) == 0:
        return lambda shape, dtype: tf.fill(shape, tf.cast(initializer.value, dtype))
    if not (type(initializer) in _RANDOM_INITIALIZERS and isinstance(initializer.seed, int)):
        return initializer

    # In a graph, each op reuses the buffer of its input. `seed` is an argument to prevent constant
    # folding.
    @tf.function(autograph=False)
    def generate_values(seed: tf.Tensor, dtype: str) -> tf.Tensor:
        seeded_initializer = copy.copy(initializer)
        seeded_initializer.seed = _TensorSeedGenerator(seed)
        return seeded_initializer(shape, dtype)

    def initialize_in_graph(_: Sequence[int], dtype: str) -> tf.Tensor:
        seed = tf.constant([initializer.seed, 0], tf.int64)
        # Calling `generate_values` directly would log a retracing warning for many tables.
        concrete_function = generate_values.get_concrete_function(seed, dtype)
        return concrete_function(seed)

    return initialize_in_graph


def save_variables(store: WeightStore, variables: Sequence[Variable]) -> None:
    """Writes each variable under its index, as Keras does."""
    for index, variable in enumerate(variables):
        save_variable(store, str(index), variable)


def save_variable(store: WeightStore, key: str, variable: Variable) -> None:
    tf_variable = unwrap_variable(variable)
    if isinstance(tf_variable, tf.Variable) and _is_large(variable.shape):
        save_tensor(store, key, tf_internals.get_local_component(tf_variable).read_value_no_copy())
    else:
        store[key] = variable.numpy()


def save_tensor(store: WeightStore, key: str, value: tf.Tensor) -> None:
    if _is_large(value.shape) and keras_internals.is_single_h5_file(store):
        keras_internals.write_h5_dataset(store, key, np.asarray(value))
    else:
        store[key] = value.numpy()


def get_stored_array(store: WeightStore, key: str) -> StoredArray:
    """Returns `store[key]`, if possible without reading its values from the file."""
    if keras_internals.is_single_h5_file(store):
        return keras_internals.get_h5_dataset(store, key)
    return store[key]


def load_variables(store: WeightStore, variables: Sequence[Variable]) -> None:
    """Reads the variables that `save_variables` wrote."""
    for index, variable in enumerate(variables):
        load_variable(variable, get_stored_array(store, str(index)))


def load_variable(variable: Variable, array: StoredArray) -> None:
    """Assigns `array` to `variable`, in chunks if it is large."""
    tf_variable = unwrap_variable(variable)
    _check_quantization_matches(variable, array)
    if (
        isinstance(tf_variable, tf.Variable)
        and _is_large(array.shape)
        and tf_variable.shape == array.shape
    ):
        _assign_in_chunks(list_replica_variables(tf_variable), array)
    else:
        variable.assign(_read_rows(array))


def read_tensor(variable: Variable, array: StoredArray) -> tf.Tensor:
    """Returns `array` as a tensor with the dtype of `variable`."""
    _check_quantization_matches(variable, array)
    if not _is_large(array.shape):
        return tf.cast(_read_rows(array), variable.dtype)
    # Unlike `tf.Variable`, this constructor ignores the distribution strategy.
    buffer = tf_internals.ResourceVariable(tf.zeros(array.shape, variable.dtype), trainable=False)
    _assign_in_chunks([buffer], array)
    return buffer.read_value()


def _check_quantization_matches(variable: Variable, array: StoredArray) -> None:
    """Compares the dtypes, since a quantized table may have the shape of a floating-point one."""
    is_variable_quantized = unwrap_variable(variable).dtype == tf.uint8
    is_array_quantized = array.dtype == np.uint8
    if is_variable_quantized != is_array_quantized:
        raise ValueError(
            f"Variable '{variable.path}' has dtype {variable.dtype}, but dtype {array.dtype} in "
            "the file. The layer must be quantized if and only if the saved layer was."
        )


def _assign_in_chunks(replicas: Sequence[tf.Variable], array: StoredArray) -> None:
    rows_per_chunk = max(_ELEMENTS_PER_CHUNK // math.prod(array.shape[1:]), 1)
    for start in range(0, array.shape[0], rows_per_chunk):
        end = start + rows_per_chunk
        chunk = tf.cast(_read_rows(array, slice(start, end)), replicas[0].dtype)
        for replica in replicas:
            tf.raw_ops.ResourceStridedSliceAssign(
                ref=replica.handle, begin=[start], end=[end], strides=[1], value=chunk
            )
    # A slice assignment enables copy-on-read mode, in which every read copies the variable.
    for replica in replicas:
        tf.raw_ops.DisableCopyOnRead(resource=replica.handle)


def _is_large(shape: Sequence[int]) -> bool:
    return math.prod(shape) > _MAX_SMALL_ELEMENTS


def _read_rows(array: StoredArray, rows: slice | tuple[()] = ()) -> np.ndarray:
    """Reads a slice of `array`, or by default all of it."""
    values = np.asarray(array[rows])
    # HDF5 has no bfloat16 type, so Keras records it in an attribute.
    is_bfloat16 = getattr(array, "attrs", {}).get("dtype") == "bfloat16"
    return values.view(tf.bfloat16.as_numpy_dtype) if is_bfloat16 else values
