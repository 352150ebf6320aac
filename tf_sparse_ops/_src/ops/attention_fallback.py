"""The steps of target attention in TensorFlow's own ops.

Both classes have the methods of `KernelHistory` in ops/attention_ops.py. A matrix has one row for
each row of the history. A `bias` or `vectors` argument has one row for each example, or is a vector
that all examples share.
"""

import abc
import dataclasses

import tensorflow as tf

# The activations that the kernels compute, by the name in their `activation` attr.
ACTIVATIONS = {"linear": tf.identity, "relu": tf.nn.relu, "sigmoid": tf.sigmoid, "tanh": tf.tanh}


@dataclasses.dataclass
class FallbackHistory(abc.ABC):
    """A batch of histories.

    Attributes:
        values: The rows of all histories, as a matrix.
        mask: None, or a vector that is false for the rows to ignore. They are zeros in `values`.
    """

    values: tf.Tensor
    mask: tf.Tensor | None

    def compute_features(self, query: tf.Tensor) -> tf.Tensor:
        return tf.concat([self.values, self.values * self.repeat_rows(query)], 1)

    def activate(self, inputs: tf.Tensor, bias: tf.Tensor, activation: str) -> tf.Tensor:
        return ACTIVATIONS[activation](self.add_bias(inputs, bias))

    def add_bias(self, inputs: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        if bias.shape.rank == 1:
            return tf.nn.bias_add(inputs, bias)
        return inputs + self.repeat_rows(bias)

    @abc.abstractmethod
    def repeat_rows(self, rows: tf.Tensor) -> tf.Tensor:
        """Repeats the row of each example for each row of its history."""

    @abc.abstractmethod
    def pool(
        self, keys: tf.Tensor, vectors: tf.Tensor, bias: tf.Tensor, normalize: bool
    ) -> tf.Tensor:
        """See `KernelHistory.pool`."""


@dataclasses.dataclass
class FlatHistory(FallbackHistory):
    """Histories of any lengths. Row i belongs to example `segment_ids[i]`."""

    segment_ids: tf.Tensor
    batch_size: tf.Tensor

    @classmethod
    def from_row_splits(
        cls, values: tf.Tensor, row_splits: tf.Tensor, mask: tf.Tensor | None = None
    ) -> "FlatHistory":
        """Uses only ops whose output shapes follow from their input shapes, as XLA requires."""
        segment_ends = row_splits[1:]
        row_count = tf.shape(values)[0]
        end_counts = tf.math.unsorted_segment_sum(
            tf.ones_like(segment_ends), segment_ends, row_count + 1
        )
        return cls(values, mask, tf.cumsum(end_counts[:-1]), tf.size(segment_ends))

    def repeat_rows(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.gather(rows, self.segment_ids)

    def sum_rows(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns the sum of `rows` for each example."""
        return tf.math.unsorted_segment_sum(rows, self.segment_ids, self.batch_size)

    def pool(
        self, keys: tf.Tensor, vectors: tf.Tensor, bias: tf.Tensor, normalize: bool
    ) -> tf.Tensor:
        if vectors.shape.rank == 1:
            weights = tf.matmul(keys, tf.expand_dims(vectors, 1))
        else:
            weights = tf.reduce_sum(keys * self.repeat_rows(vectors), 1, keepdims=True)
        weights = self.add_bias(weights, bias)
        if normalize:
            scores = _mask_scores(weights, self.mask)
            max_scores = tf.math.unsorted_segment_max(scores, self.segment_ids, self.batch_size)
            weights = tf.exp(scores - tf.stop_gradient(self.repeat_rows(max_scores)))
            weights /= self.repeat_rows(self.sum_rows(weights))
        return self.sum_rows(weights * self.values)


@dataclasses.dataclass
class PaddedHistory(FallbackHistory):
    """Histories of equal length, which need no gather and no scatter."""

    batch_size: tf.Tensor
    length: tf.Tensor

    def repeat_rows(self, rows: tf.Tensor) -> tf.Tensor:
        width = _get_width(rows)
        repeated = tf.broadcast_to(tf.expand_dims(rows, 1), [self.batch_size, self.length, width])
        return tf.reshape(repeated, [self.batch_size * self.length, width])

    def pool(
        self, keys: tf.Tensor, vectors: tf.Tensor, bias: tf.Tensor, normalize: bool
    ) -> tf.Tensor:
        if vectors.shape.rank == 1:
            scores = tf.matmul(keys, tf.expand_dims(vectors, 1))
        else:
            scores = tf.matmul(self._split_by_example(keys), tf.expand_dims(vectors, 2))
        weights = tf.reshape(scores, [self.batch_size, self.length]) + bias
        if normalize:
            weights = tf.nn.softmax(_mask_scores(weights, self.mask))
        return tf.squeeze(
            tf.matmul(tf.expand_dims(weights, 1), self._split_by_example(self.values)), 1
        )

    def _split_by_example(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.reshape(rows, [self.batch_size, self.length, _get_width(rows)])


def _get_width(matrix: tf.Tensor) -> int | tf.Tensor:
    return matrix.shape[1] or tf.shape(matrix)[1]


def _mask_scores(scores: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Gives masked rows the lowest finite score. Minus infinity would make an empty history NaN."""
    if mask is None:
        return scores
    return tf.where(tf.reshape(mask, tf.shape(scores)), scores, scores.dtype.min)
