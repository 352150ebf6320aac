"""Encodes the sparse and ragged inputs and outputs of a model as named dense tensors."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tf_sparse_ops._src.common.assertions import assert_true

InputSpec: TypeAlias = keras.KerasTensor | tf.TensorSpec | tf.SparseTensorSpec | tf.RaggedTensorSpec


class InputEncoding(abc.ABC):
    """The representation of one model input as dense tensors of a request.

    Attributes:
        specs: The specs of those tensors, in the order in which `decode` takes them.
    """

    def __init__(self, name: str, shape: list[int | None], dtype: tf.DType | str) -> None:
        self._name = name
        self._shape = shape
        self._dtype = dtype
        self.specs = self._make_specs()

    @abc.abstractmethod
    def decode(self, *tensors: tf.Tensor) -> tf.Tensor | tf.SparseTensor | tf.RaggedTensor:
        """Validates the tensors of a request, and returns the model input that they encode."""

    @abc.abstractmethod
    def _make_specs(self) -> list[tf.TensorSpec]: ...

    def _make_spec(
        self, suffix: str, shape: Sequence[int | None] | None, dtype: tf.DType | str = tf.int64
    ) -> tf.TensorSpec:
        return tf.TensorSpec(shape, dtype, self._name + suffix)


def make_encoding(name: str, spec: InputSpec, padded: bool) -> InputEncoding:
    """Returns the encoding of the input `name`. It accepts any batch size, whatever `spec` has."""
    shape = list(spec.shape)
    if shape:
        shape[0] = None
    encoding_class: type[InputEncoding] = _DenseEncoding
    if isinstance(spec, tf.SparseTensorSpec) or getattr(spec, "sparse", False):
        encoding_class = _PaddedSparseEncoding if padded else _SparseEncoding
    elif isinstance(spec, tf.RaggedTensorSpec) or getattr(spec, "ragged", False):
        encoding_class = _PaddedRaggedEncoding if padded else _RaggedEncoding
    return encoding_class(name, shape, spec.dtype)


def flatten_outputs(outputs: Any) -> dict[str, tf.Tensor]:
    """Names `outputs` as TensorFlow does, and splits ragged and sparse ones into dense tensors."""
    if not isinstance(outputs, Mapping):
        outputs = {
            f"output_{index}": output for index, output in enumerate(tf.nest.flatten(outputs))
        }
    tensors = {}
    for name, output in outputs.items():
        if isinstance(output, tf.RaggedTensor):
            tensors[f"{name}_values"] = output.flat_values
            for index, row_lengths in enumerate(output.nested_row_lengths()):
                tensors[_append_index(f"{name}_row_lengths", index)] = row_lengths
        elif isinstance(output, tf.SparseTensor):
            tensors[f"{name}_indices"] = output.indices
            tensors[f"{name}_values"] = output.values
            tensors[f"{name}_dense_shape"] = output.dense_shape
        else:
            tensors[name] = output
    return tensors


class _DenseEncoding(InputEncoding):
    def _make_specs(self) -> list[tf.TensorSpec]:
        return [self._make_spec("", self._shape, self._dtype)]

    def decode(self, *tensors: tf.Tensor) -> tf.Tensor:
        return tensors[0]


class _SparseEncoding(InputEncoding):
    """The components of a `SparseTensor`: indices, values and dense shape."""

    def _make_specs(self) -> list[tf.TensorSpec]:
        return [
            # The rank is unspecified, since a server parses an empty list as shape [0].
            self._make_spec("_indices", None),
            self._make_spec("_values", [None], self._dtype),
            self._make_spec("_dense_shape", [len(self._shape)]),
        ]

    def decode(self, *tensors: tf.Tensor) -> tf.SparseTensor:
        indices, values, dense_shape = tensors
        rank = len(self._shape)
        is_empty = tf.equal(tf.size(indices), 0)
        column_count = tf.shape(indices[None])[-1]  # The extra axis makes this defined at rank 0.
        has_valid_shape = tf.equal(tf.rank(indices), 2) & tf.equal(column_count, rank)
        message = f"input '{self._name}': indices must have shape [n, {rank}]; got"
        indices = assert_true(is_empty | has_valid_shape, indices, message, tf.shape(indices))
        sparse = tf.SparseTensor(tf.reshape(indices, [-1, rank]), values, dense_shape)
        sparse.set_shape(self._shape)
        return sparse


class _PaddedSparseEncoding(InputEncoding):
    """For each example: its padded indices without the batch axis, values, and entry count."""

    def _make_specs(self) -> list[tf.TensorSpec]:
        example_rank = len(self._shape[1:])
        if example_rank == 0:
            raise ValueError(
                f"With padded=True, sparse input '{self._name}' must have rank 2 or more; "
                f"got shape {self._shape}."
            )
        indices_shape = [None, None, example_rank] if example_rank > 1 else [None, None]
        return [
            self._make_spec("_indices", indices_shape),
            self._make_spec("_values", [None, None], self._dtype),
            self._make_spec("_lengths", [None]),
        ]

    def decode(self, *tensors: tf.Tensor) -> tf.SparseTensor:
        padded_indices, padded_values, lengths = tensors
        example_shape = self._shape[1:]
        positions = _find_unpadded_positions(self._name, lengths, [padded_indices, padded_values])
        indices = tf.reshape(tf.gather_nd(padded_indices, positions), [-1, len(example_shape)])
        # An axis without a static size gets the smallest size that contains all indices.
        min_sizes = tf.maximum(tf.reduce_max(indices, 0), 0) + 1
        sizes = [
            min_sizes[axis] if size is None else size for axis, size in enumerate(example_shape)
        ]
        sparse = tf.SparseTensor(
            indices=tf.concat([positions[:, :1], indices], 1),
            values=tf.gather_nd(padded_values, positions),
            dense_shape=tf.stack([tf.size(lengths, tf.int64), *sizes]),
        )
        sparse.set_shape(self._shape)
        return sparse


class _RaggedEncoding(InputEncoding):
    """The flat values, and the row lengths of each ragged axis, outermost first."""

    def _make_specs(self) -> list[tf.TensorSpec]:
        ragged_axes = _get_ragged_axes(self._shape)
        value_shape = self._shape[ragged_axes[-1] + 1 :]
        row_lengths_specs = [
            self._make_spec(_append_index("_row_lengths", index), [None])
            for index in range(len(ragged_axes))
        ]
        return [self._make_spec("_values", [None, *value_shape], self._dtype), *row_lengths_specs]

    def decode(self, *tensors: tf.Tensor) -> tf.RaggedTensor:
        values, *nested_row_lengths = tensors
        return _make_ragged(self._name, self._shape, values, nested_row_lengths, validate=True)


class _PaddedRaggedEncoding(InputEncoding):
    """The padded values, and the padded row lengths of each ragged axis, outermost first."""

    def _make_specs(self) -> list[tf.TensorSpec]:
        ragged_axes = _get_ragged_axes(self._shape)
        padded_shape = [
            None if axis in ragged_axes else size for axis, size in enumerate(self._shape)
        ]
        lengths_specs = [
            self._make_spec(_append_index("_lengths", index), padded_shape[:axis])
            for index, axis in enumerate(ragged_axes)
        ]
        return [self._make_spec("", padded_shape, self._dtype), *lengths_specs]

    def decode(self, *tensors: tf.Tensor) -> tf.RaggedTensor:
        padded_values, *padded_lengths = tensors
        ragged_axes = _get_ragged_axes(self._shape)
        # Each iteration removes the padding of `axis` and merges it into axis 0, in all tensors
        # that have the axis. The lengths of a ragged axis are a vector once it is reached.
        pending = [*padded_lengths, padded_values]
        nested_row_lengths = []
        for axis in range(1, ragged_axes[-1] + 1):
            if axis in ragged_axes:
                lengths = pending.pop(0)
                nested_row_lengths.append(lengths)
            else:
                uniform_length = tf.constant(self._shape[axis], tf.int64)
                lengths = tf.fill(tf.shape(pending[0])[:1], uniform_length)
            positions = _find_unpadded_positions(self._name, lengths, pending)
            pending = [tf.gather_nd(tensor, positions) for tensor in pending]
        (values,) = pending
        return _make_ragged(self._name, self._shape, values, nested_row_lengths, validate=False)


def _get_ragged_axes(shape: Sequence[int | None]) -> list[int]:
    """Returns the axes after the first that have no static size, or [1] if there is none."""
    return [axis for axis in range(1, len(shape)) if shape[axis] is None] or [1]


def _make_ragged(
    input_name: str,
    shape: Sequence[int | None],
    values: tf.Tensor,
    nested_row_lengths: Sequence[tf.Tensor],
    validate: bool,
) -> tf.RaggedTensor:
    """Partitions the flat `values`, from the innermost ragged axis of `shape` outwards."""
    ragged_axes = _get_ragged_axes(shape)
    row_lengths_by_axis = dict(zip(ragged_axes, nested_row_lengths, strict=True))
    for axis in range(ragged_axes[-1], 0, -1):
        if axis in row_lengths_by_axis:
            row_lengths = row_lengths_by_axis[axis]
            if validate:
                row_lengths = _assert_valid_row_lengths(input_name, row_lengths, values)
            values = tf.RaggedTensor.from_row_lengths(values, row_lengths, validate=False)
        else:
            values = tf.RaggedTensor.from_uniform_row_length(values, shape[axis])
    return values


def _assert_valid_row_lengths(
    input_name: str, row_lengths: tf.Tensor, values: tf.Tensor | tf.RaggedTensor
) -> tf.Tensor:
    """Returns `row_lengths` after a check that takes fewer ops than that of `RaggedTensor`."""
    if isinstance(values, tf.RaggedTensor):
        value_count = values.nrows()
    else:
        value_count = tf.shape(values, tf.int64)[0]
    # The upper bound rejects lengths whose sum overflows to `value_count`.
    is_in_range = tf.reduce_all((row_lengths >= 0) & (row_lengths <= value_count))
    is_valid = is_in_range & tf.equal(tf.reduce_sum(row_lengths), value_count)
    message = f"input '{input_name}': row lengths must be non-negative and sum to"
    return assert_true(is_valid, row_lengths, message, value_count, "but got", row_lengths)


def _find_unpadded_positions(
    input_name: str, lengths: tf.Tensor, padded_tensors: Sequence[tf.Tensor]
) -> tf.Tensor:
    """Returns each (row, column) with `column < lengths[row]`, as a tensor of shape [n, 2].

    Asserts that these positions lie within the first two axes of all `padded_tensors`.
    """
    shapes = tf.stack([tf.shape(tensor, tf.int64)[:2] for tensor in padded_tensors])
    max_length = tf.reduce_min(shapes[:, 1])
    is_in_range = tf.reduce_all((lengths >= 0) & (lengths <= max_length))
    has_one_length_per_row = tf.reduce_all(tf.equal(shapes[:, 0], tf.size(lengths, tf.int64)))
    message = f"input '{input_name}': lengths must have one element for each row, between 0 and"
    lengths = assert_true(
        is_in_range & has_one_length_per_row, lengths, message, max_length, "but got", lengths
    )
    return tf.where(tf.range(max_length) < tf.expand_dims(lengths, 1))


def _append_index(name: str, index: int) -> str:
    """Returns "x", "x_1", "x_2" and so on for the name "x"."""
    return f"{name}_{index}" if index else name
