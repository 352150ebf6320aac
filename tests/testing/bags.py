"""Builds the inputs and the quantized tables of pooled lookups."""

import numpy as np
import tensorflow as tf

from tests.testing.raw_calls.bags import dequantize_rows
from tf_sparse_ops.layers import EmbeddingBag

COMBINERS = ["sum", "mean", "sqrtn"]
# "padded" is a dense matrix, and "shuffled" is a SparseTensor with unordered indices.
INPUT_FORMATS = ["ragged", "padded", "sparse", "shuffled"]


def make_bag_tensor(input_format, bags, dtype, padding_value):
    """Converts `bags`, a list of lists of ids or weights, to one of `INPUT_FORMATS`."""
    values = tf.cast(np.concatenate([[], *bags]), dtype)
    lengths = np.array([len(bag) for bag in bags], np.int64)
    ragged = tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
    if input_format == "ragged":
        return ragged
    if input_format == "padded":
        return ragged.to_tensor(padding_value)
    sparse = ragged.to_sparse()
    if input_format == "sparse":
        return sparse
    order = np.random.default_rng(0).permutation(len(values))
    return tf.SparseTensor(sparse.indices.numpy()[order], values.numpy()[order], sparse.dense_shape)


def make_quantized_bag(values, bits, **options):
    """Returns an `EmbeddingBag` with the quantized table `values`, and that table dequantized."""
    layer = EmbeddingBag(*values.shape, weights=[values], **options)
    layer.quantize(f"int{bits}")
    return layer, dequantize_rows(layer.embeddings.numpy(), bits, values.shape[1])
