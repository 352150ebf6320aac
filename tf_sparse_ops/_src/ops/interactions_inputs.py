"""The order and the validation of the inputs of a feature interaction."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import FLOAT_DTYPES, TensorLike
from tf_sparse_ops._src.common.framework_internals import keras_internals

Inputs: TypeAlias = TensorLike | Sequence["Inputs"] | Mapping[str, "Inputs"]


class Dimensions(NamedTuple):
    """The static sizes of the inputs. An unknown size is None."""

    batch_size: int | None
    feature_count: int | None
    width: int | None


def flatten_inputs(inputs: Any, name: str = "inputs") -> dict[str, Any]:
    """Returns the leaves of nested lists and dicts, by a name such as `inputs[1]['city']`.

    Keys are sorted as strings. Keras preserves neither the order of a dict in a call, nor that of
    an `OrderedDict` or the type of a key in a file.
    """
    if isinstance(inputs, Mapping):
        keys = sorted(inputs, key=str)
    elif isinstance(inputs, list | tuple):
        keys = list(range(len(inputs)))
    else:
        return {name: inputs}
    leaves = {}
    for key in keys:
        leaves.update(flatten_inputs(inputs[key], f"{name}[{key!r}]"))
    return leaves


def convert_inputs(inputs: Inputs) -> dict[str, tf.Tensor]:
    """Returns the validated tensors of `inputs` by name, in the order of their features."""
    tensors = {name: _convert_input(name, value) for name, value in flatten_inputs(inputs).items()}
    infer_dimensions({name: tensor.shape for name, tensor in tensors.items()})
    first_name, first = next(iter(tensors.items()))
    if first.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{first_name} must have a floating-point dtype; got {first.dtype.name}.")
    for name, tensor in tensors.items():
        if tensor.dtype != first.dtype:
            raise TypeError(
                f"{name} must have the same dtype as {first_name}; got {tensor.dtype.name} and "
                f"{first.dtype.name}."
            )
    return tensors


def _convert_input(name: str, value: TensorLike) -> tf.Tensor:
    if isinstance(value, tf.Tensor):
        return value
    if value is None or isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        raise TypeError(
            f"{name} must be a dense tensor; got {type(value).__name__}. Pool a feature of "
            "variable length with a combiner, or pad it."
        )
    if keras_internals.is_keras2_tensor(value):
        raise TypeError(
            f"{name} must be a tensor; got a symbolic tensor of tf_keras. Call this function in "
            "the `call` method of a layer, or in a tf_keras.layers.Lambda."
        )
    return tf.convert_to_tensor(value)


def infer_dimensions(shapes: Mapping[str, tf.TensorShape]) -> Dimensions:
    """Validates the static shape of each input, by name, and merges their sizes."""
    if not shapes:
        raise ValueError("inputs must hold at least one tensor; got none.")
    known_shapes = {name: tuple(shape) for name, shape in shapes.items() if shape.rank is not None}
    for name, shape in known_shapes.items():
        if len(shape) not in (2, 3):
            raise ValueError(
                f"{name} must have shape (batch, dim) or (batch, n, dim); got {shape}."
            )
    counts = [1 if len(shape) == 2 else shape[1] for shape in known_shapes.values()]
    is_count_known = len(counts) == len(shapes) and None not in counts
    return Dimensions(
        batch_size=_merge_sizes(known_shapes, 0, "batch size"),
        feature_count=sum(counts) if is_count_known else None,
        width=_merge_sizes(known_shapes, -1, "last dimension"),
    )


def _merge_sizes(
    shapes: Mapping[str, tuple[int | None, ...]], axis: int, description: str
) -> int | None:
    """Returns the size that all `shapes` have on `axis`, or None if it is unknown in all."""
    names = [name for name, shape in shapes.items() if shape[axis] is not None]
    if not names:
        return None
    expected_shape = shapes[names[0]]
    for name in names:
        if shapes[name][axis] != expected_shape[axis]:
            raise ValueError(
                f"{name} must have the same {description} as {names[0]}; got the shapes "
                f"{shapes[name]} and {expected_shape}."
            )
    return expected_shape[axis]
