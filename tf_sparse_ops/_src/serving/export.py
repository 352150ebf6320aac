"""Writes SavedModels whose signature takes sparse and ragged inputs as dense tensors."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_ops._src.common import dispatch
from tf_sparse_ops._src.common.dispatch import FallbackMode
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.serving.signatures import InputEncoding, flatten_outputs, make_encoding

# The prefixes of the op types that switch a variable to copy-on-read mode.
_SPARSE_ACCESS_PREFIXES = ("ResourceGather", "ResourceScatter")


def export(
    model: keras.Model,
    path: str | os.PathLike[str],
    stock_ops: bool = False,
    *,
    input_signature: Any = None,
    padded: bool = False,
) -> None:
    """Writes a SavedModel whose `serving_default` takes named dense tensors of any batch size.

    The name of an input is its key if the model takes a dict, and otherwise the name of its
    `Input`. A dense input `x` stays `x`. A sparse input becomes `x_indices`, `x_values` and
    `x_dense_shape`. A ragged input becomes `x_values` and `x_row_lengths`, plus `x_row_lengths_1`
    and so on for further ragged axes, outermost first. Ragged and sparse outputs are split in the
    same way.

    >>> import tempfile
    >>> ids = keras.Input((None,), dtype="int64", ragged=True, name="x")
    >>> model = keras.Model(ids, tso.layers.EmbeddingBag(10, 2)(ids))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     tso.export(model, directory, stock_ops=True)
    ...     signature = tf.saved_model.load(directory).signatures["serving_default"]
    >>> sorted(signature.structured_input_signature[1])
    ['x_row_lengths', 'x_values']

    Args:
        model: A built Keras model.
        path: The output directory.
        stock_ops: If true, use only TensorFlow's built-in ops, so that serving does not require
            tf_sparse_ops.
        input_signature: For a subclassed model, the structure of its input, with a `tf.TensorSpec`,
            `tf.SparseTensorSpec` or `tf.RaggedTensorSpec` for each tensor.
        padded: If true, the first axis of every input tensor is the batch, which a server requires
            to merge requests. A ragged `x` becomes a padded `x` with `x_lengths`, `x_lengths_1` and
            so on. A sparse `x` becomes padded `x_indices` and `x_values`, with `x_lengths`.

    Raises:
        ValueError: If `model` has no `keras.Input` and `input_signature` is `None`, two tensors of
            the signature have the same name, a sparse input has rank 1 with `padded=True`, or
            `stock_ops` is true and an already traced function contains custom ops.
    """
    input_structure = _get_model_inputs(model) if input_signature is None else input_signature
    encodings = _make_input_encodings(input_structure, padded)
    signature = [spec for encoding in encodings for spec in encoding.specs]
    names = [spec.name for spec in signature]
    if len(set(names)) < len(names):
        raise ValueError(f"The input names of the signature must be unique; got {names}.")

    def call_model(*tensors: tf.Tensor) -> Any:
        remaining_tensors = iter(tensors)
        inputs = [
            encoding.decode(*itertools.islice(remaining_tensors, len(encoding.specs)))
            for encoding in encodings
        ]
        return model(keras.tree.pack_sequence_as(input_structure, inputs), training=False)

    if stock_ops or dispatch.get_fallback_mode():
        serve = _wrap_in_fallback_scope(call_model, FallbackMode.SERVING)
        archive, op_types = _trace_endpoints(model, serve, signature)
        # In copy-on-read mode, reading a whole table would copy it for each request.
        if any(op_type.startswith(_SPARSE_ACCESS_PREFIXES) for op_type in op_types):
            serve = _wrap_in_fallback_scope(call_model, FallbackMode.SERVING_BY_GATHERS)
            archive, _ = _trace_endpoints(model, serve, signature)
    else:
        archive, _ = _trace_endpoints(model, call_model, signature)
    archive.write_out(os.fspath(path), verbose=False)


def _get_model_inputs(model: keras.Model) -> Any:
    """Returns the structure of symbolic inputs of a functional or Sequential `model`."""
    functional = getattr(model, "_functional", None) or model  # A Sequential wraps a Functional.
    if not hasattr(functional, "inputs") or isinstance(functional, keras.Sequential):
        raise ValueError(
            f"Model '{model.name}' has no keras.Input, so input_signature must be set; got None."
        )
    return functional.input


def _make_input_encodings(input_structure: Any, padded: bool) -> list[InputEncoding]:
    """Returns the encoding of each input, in the order of `keras.tree.flatten`."""
    encodings = []
    for index, (key_path, spec) in enumerate(keras.tree.flatten_with_path(input_structure)):
        if isinstance(input_structure, Mapping):
            name = "_".join(map(str, key_path))
        else:
            name = getattr(spec, "name", None) or f"input_{index}"
        encodings.append(make_encoding(name, spec, padded))
    return encodings


def _trace_endpoints(
    model: keras.Model, serve: Callable[..., Any], signature: Sequence[tf.TensorSpec]
) -> tuple[keras.export.ExportArchive, set[str]]:
    """Returns an archive with `serve` as its endpoint, and the op types in the traced graph."""
    archive = keras.export.ExportArchive()
    archive.track(model)
    serve = tf.autograph.experimental.do_not_convert(serve)
    function = archive.add_endpoint("serve", serve, signature).get_concrete_function()
    outputs = tf.nest.flatten(function.structured_outputs)
    if any(isinstance(output, tf.RaggedTensor | tf.SparseTensor) for output in outputs):

        @tf.autograph.experimental.do_not_convert
        def serve_dense_outputs(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
            return flatten_outputs(serve(*tensors))

        archive.add_endpoint("serving_default", serve_dense_outputs, signature)
    return archive, _get_op_types(function.graph)


def _wrap_in_fallback_scope(function: Callable[..., Any], mode: FallbackMode) -> Callable[..., Any]:
    def call_with_fallbacks(*tensors: tf.Tensor) -> Any:
        with dispatch.fallback_scope(mode):
            outputs = function(*tensors)
        # Checked in each trace, since saving retraces and may then use other cached functions.
        _check_no_custom_ops(tf.compat.v1.get_default_graph())
        return outputs

    return call_with_fallbacks


def _check_no_custom_ops(graph: tf.Graph) -> None:
    custom_op_types = sorted(filter(_is_custom_op, _get_op_types(graph)))
    if custom_op_types:
        raise ValueError(
            f"stock_ops=True cannot replace {', '.join(custom_op_types)} in a tf.function that is "
            "already traced, or in a loaded SavedModel. Remove the tf.function decorator, or "
            "export a new copy of the model, for example from keras.saving.load_model."
        )


def _is_custom_op(op_type: str) -> bool:
    # The generated module also imports `typing.Any`, which has the name of one of TensorFlow's ops.
    function = getattr(kernels, op_type.replace(">", "_"), None)
    return function is not None and function.__module__ == kernels.__name__


def _get_op_types(graph: tf.Graph) -> set[str]:
    """Returns the op types in `graph` and in the functions that it calls."""
    graph_def = graph.as_graph_def()
    node_lists = [graph_def.node, *(function.node_def for function in graph_def.library.function)]
    return {node.op for nodes in node_lists for node in nodes}
