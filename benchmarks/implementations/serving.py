"""Requests to an exported model of many tables, through a Session as in TensorFlow Serving."""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

import tf_sparse_ops as tso
from benchmarks.runner.harness import BenchmarkCase
from benchmarks.workloads import MLP_UNITS, Bags, LookupWorkload, generate_noise

REQUESTS_PER_RUN = 400  # The sample size for one percentile, summed over all clients.

InputFormat = Literal["dense", "padded", "ragged", "weighted"]
# Keras's layers, or tf_sparse_ops's layers exported with TensorFlow's ops or with custom ops.
ExportFormat = Literal["keras", "stock_ops", "library"]


def make_request_case(
    workload: LookupWorkload,
    input_format: InputFormat,
    export_format: ExportFormat,
    quantization: str | None = None,
    client_count: int = 1,
    percentile: int | None = None,
) -> BenchmarkCase:
    """Times one request, or the `percentile` of the latency with `client_count` client threads."""
    model = _make_model(workload, input_format, use_tso=export_format != "keras")
    if quantization:
        model.get_layer("tables").quantize(quantization)
    feeds = [
        _make_feed(workload, input_format, batch) for batch in workload.make_multi_table_batches()
    ]
    send_request = make_request_sender(model, feeds, stock_ops=export_format == "stock_ops")
    if percentile is None:
        return BenchmarkCase(send_request)
    clients = ThreadPoolExecutor(client_count)

    def time_request(index: int) -> float:
        start_time = time.perf_counter()
        send_request(index)
        return 1e3 * (time.perf_counter() - start_time)

    def measure_latency(_: int) -> float:
        return np.percentile(list(clients.map(time_request, range(REQUESTS_PER_RUN))), percentile)

    return BenchmarkCase(measure_latency, lambda: send_request(0), is_self_timed=True)


def make_request_sender(
    model: keras.Model, feeds: list[dict[str, np.ndarray]], stock_ops: bool
) -> Callable[[int], list[np.ndarray]]:
    """Exports and loads `model`. Returns a function that runs it on the feed with a given index."""
    session = tf.compat.v1.Session(graph=tf.Graph())
    with tempfile.TemporaryDirectory() as export_directory:
        tso.export(model, export_directory, stock_ops)
        with session.graph.as_default():
            meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], export_directory)
    signature = meta_graph.signature_def["serving_default"]
    # Unlike `Session.run`, a callable spends no Python time on each input.
    options = CallableOptions(
        feed=[signature.inputs[name].name for name in feeds[0]],
        fetch=[signature.outputs["output_0"].name],
    )
    run_session = session._make_callable_from_options(options)
    return lambda index: run_session(*feeds[index % len(feeds)].values())


def _make_model(workload: LookupWorkload, input_format: InputFormat, use_tso: bool) -> keras.Model:
    names = workload.table_names
    is_ragged = input_format == "ragged"
    shape = (None if is_ragged else workload.bag_size,)
    ids = {name: keras.Input(shape, dtype="int64", ragged=is_ragged, name=name) for name in names}
    weights = {}
    if input_format == "weighted":
        weights = {name: keras.Input(shape, name=f"{name}_weights") for name in names}
    if use_tso:
        pooling = {"combiner": "mean", "padding_id": 0} if input_format == "padded" else {}
        tables = {name: tso.layers.Table(workload.row_count, workload.width) for name in names}
        features = {name: tso.layers.Feature(name, **pooling) for name in names}
        layer = tso.layers.EmbeddingBagCollection(tables, features, concatenate=True, name="tables")
        hidden = layer(ids, weights=weights or None)
    else:
        hidden = keras.layers.Concatenate()(
            [
                _pool_with_keras(workload, input_format, ids[name], weights.get(name))
                for name in names
            ]
        )
    for units in MLP_UNITS:
        hidden = keras.layers.Dense(units, "relu")(hidden)
    inputs = ids | {f"{name}_weights": tensor for name, tensor in weights.items()}
    model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
    for variable in model.weights:
        variable.assign(generate_noise(*variable.shape))
    return model


def _pool_with_keras(
    workload: LookupWorkload,
    input_format: InputFormat,
    ids: keras.KerasTensor,
    weights: keras.KerasTensor | None,
) -> keras.KerasTensor:
    is_padded = input_format == "padded"
    rows = keras.layers.Embedding(workload.row_count, workload.width, mask_zero=is_padded)(ids)
    if is_padded:
        return keras.layers.GlobalAveragePooling1D()(rows)
    if input_format == "ragged":
        return keras.layers.Lambda(lambda x: tf.reduce_sum(x, 1), (workload.width,))(rows)
    if weights is not None:
        rows = rows * keras.ops.expand_dims(weights, 2)
    return keras.ops.sum(rows, 1)


def _make_feed(
    workload: LookupWorkload, input_format: InputFormat, batch: dict[str, Bags]
) -> dict[str, np.ndarray]:
    feed = {}
    for name, bags in batch.items():
        if input_format == "ragged":
            feed[f"{name}_values"] = bags.ids
            feed[f"{name}_row_lengths"] = np.diff(bags.row_splits)
        elif input_format == "padded":
            # Every bag keeps at least one id, because Keras divides by zero for an empty bag.
            max_size = workload.bag_size
            sizes = 1 + (np.arange(workload.batch_size)[:, None] * 7 + max_size // 2) % max_size
            feed[name] = np.where(np.arange(max_size) < sizes, np.maximum(bags.dense_ids, 1), 0)
        else:
            feed[name] = bags.dense_ids
        if input_format == "weighted":
            feed[f"{name}_weights"] = generate_noise(*bags.dense_ids.shape) + 1
    return feed
