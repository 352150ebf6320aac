"""Decodes quantized rows with TensorFlow's own ops."""

import tensorflow as tf

from tf_sparse_ops._src.common.quantized_tables import RowFormat


def decode_rows(rows: tf.Tensor, row_format: RowFormat) -> tf.Tensor:
    """Converts uint8 `rows` of shape [..., row_bytes] to float32 of shape [..., width]."""
    scale_dtype = row_format.scale_dtype

    def decode_float(float_bytes: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.bitcast(float_bytes[..., None, :], scale_dtype), tf.float32)

    field_sizes = [row_format.code_bytes, scale_dtype.size, scale_dtype.size]
    codes, scale_bytes, offset_bytes = tf.split(rows, field_sizes, -1)
    scale, offset = decode_float(scale_bytes), decode_float(offset_bytes)
    codes = tf.cast(codes, tf.float32)
    if row_format.bits == 4:
        high_nibbles = tf.floor(codes * (1 / 16))  # TFLite has no bitwise AND.
        low_nibbles = codes - 16 * high_nibbles
        if row_format.width % 2:  # The middle column of an odd width is stored twice.
            high_nibbles = high_nibbles[..., 1:]
        codes = tf.concat([low_nibbles, high_nibbles], -1)
    return codes * scale + offset
