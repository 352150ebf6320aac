"""Training steps and requests of the ranking models in TensorFlow, and steps of their layers."""

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks.implementations.common import make_tf_case
from benchmarks.implementations.ranking_models import (
    ITEM_TABLE_NAME,
    LayerSet,
    StockAttention,
    get_layer_set,
    is_table,
    make_keras_rs_interaction,
    make_model,
)
from benchmarks.implementations.serving import ExportFormat, make_request_sender
from benchmarks.ranking_workloads import (
    ATTENTION_UNITS,
    LEARNING_RATE,
    TRAINING_TOLERANCE,
    AttentionWorkload,
    InteractionWorkload,
    RankingBatch,
    RankingWorkload,
    concatenate_by_shape,
    make_initial_weight,
    make_padding_mask,
    pad_values,
)
from benchmarks.runner.harness import BATCH_COUNT, BenchmarkCase, get_no_output
from benchmarks.workloads import generate_noise


def make_step_case(workload: RankingWorkload, use_tso: bool) -> BenchmarkCase:
    """Times a training step with Adagrad.

    Keras squares the slices of a repeated id before summing them. Its output still agrees where the
    squares are far smaller than the initial accumulator. They are not for a factorization machine
    on bags of several ids, so that output is not checked.
    """
    layers = get_layer_set(use_tso)
    model = make_model(workload, layers)
    variables = model.trainable_weights
    optimizer = layers.optimizer_class(LEARNING_RATE)
    optimizer.build(variables)

    def run_step(features: dict[str, tf.Tensor], labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            logits = model(features, training=True)
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))
        optimizer.apply(tape.gradient(loss, variables), variables)
        return logits

    inputs = [
        (_convert_feed(_make_feed(workload, batch, layers)), tf.constant(batch.labels))
        for batch in workload.make_batches()
    ]
    case = make_tf_case(run_step, inputs, tolerance=TRAINING_TOLERANCE)
    if not use_tso and workload.model_name == "DeepFM" and workload.bag_size > 1:
        return case._replace(get_output=get_no_output)
    table_name = (
        ITEM_TABLE_NAME if workload.model_name == "DIN" else workload.lookup.table_names[-1]
    )
    table = layers.get_table(model, table_name)

    def get_output() -> dict[str, np.ndarray]:
        logits = case.run(0)
        kernels = [
            variable.numpy()
            for variable in variables
            if variable.ndim == 2 and not is_table(variable)
        ]
        return {
            "logits": logits.numpy(),
            "table": table.numpy() - workload.make_table(),
            "kernels": concatenate_by_shape(
                [kernel - make_initial_weight(*kernel.shape) for kernel in kernels]
            ),
        }

    return case._replace(get_output=get_output)


def make_request_case(workload: RankingWorkload, export_format: ExportFormat) -> BenchmarkCase:
    """Times a request to the exported model, through a Session as in TensorFlow Serving."""
    layers = get_layer_set(use_tso=export_format != "keras")
    feeds = [_make_feed(workload, batch, layers) for batch in workload.make_batches()]
    model = make_model(workload, layers)
    return BenchmarkCase(make_request_sender(model, feeds, stock_ops=export_format == "stock_ops"))


def make_dot_interaction_case(workload: InteractionWorkload, use_tso: bool) -> BenchmarkCase:
    """Times the forward and backward pass. keras-rs accepts only a list of matrices."""
    layer = tso.layers.DotInteraction() if use_tso else make_keras_rs_interaction()
    return _make_interaction_case(workload, layer, workload.pair_count, unstack=not use_tso)


def make_factorization_machine_case(workload: InteractionWorkload, use_tso: bool) -> BenchmarkCase:
    """Times the forward and backward pass."""
    layer = get_layer_set(use_tso).make_factorization_machine()
    return _make_interaction_case(workload, layer, output_width=1)


def make_attention_case(
    workload: AttentionWorkload, use_tso: bool, is_padded: bool = False
) -> BenchmarkCase:
    """Times the forward and backward pass. `is_padded` applies only to TensorFlow's ops."""
    layer = tso.layers.TargetAttention(ATTENTION_UNITS) if use_tso else StockAttention()

    def attend(queries: tf.Tensor, history: tf.Tensor, layout: tf.Tensor) -> tf.Tensor:
        if is_padded:
            return layer(queries, history, layout)
        history = tf.RaggedTensor.from_row_splits(history, layout, validate=False)
        return layer([queries, history]) if use_tso else layer(queries, history)

    batches = workload.make_batches()
    inputs = []
    for queries, history, lengths in batches:
        if is_padded:
            history, layout = pad_values(history, lengths), make_padding_mask(lengths)
        else:
            layout = np.concatenate([[0], lengths.cumsum()])
        inputs.append([tf.constant(array) for array in (queries, history, layout)])
    attend(*inputs[0])  # Builds the layer.
    for variable in layer.weights:
        variable.assign(make_initial_weight(*variable.shape))
    output_gradient = tf.constant(generate_noise(workload.batch_size, workload.width))

    def run_step(queries: tf.Tensor, history: tf.Tensor, layout: tf.Tensor) -> tuple:
        with tf.GradientTape() as tape:
            tape.watch([queries, history])
            output = attend(queries, history, layout)
        sources = [queries, history, *layer.trainable_weights]
        gradients = tape.gradient(output, sources, output_gradient)
        return output, *map(tf.convert_to_tensor, gradients)

    case = make_tf_case(run_step, inputs)

    def get_output() -> dict[str, np.ndarray]:
        output, query_gradient, history_gradient, *weight_gradients = map(np.asarray, case.run(0))
        if is_padded:
            history_gradient = history_gradient[make_padding_mask(batches[0].history_lengths)]
        return {
            "output": output,
            "query gradient": query_gradient,
            "history gradient": history_gradient,
            "kernel gradients": concatenate_by_shape(
                [gradient for gradient in weight_gradients if gradient.ndim == 2]
            ),
        }

    return case._replace(get_output=get_output)


def _make_interaction_case(
    workload: InteractionWorkload, layer: keras.Layer, output_width: int, unstack: bool = False
) -> BenchmarkCase:
    """With `unstack`, the layer takes a list of one matrix for each feature."""
    output_gradient = tf.constant(generate_noise(workload.batch_size, output_width))

    def run_step(vectors: tf.Tensor | list[tf.Tensor]) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(vectors)
            output = layer(vectors)
        return {"output": output, "gradient": tape.gradient(output, vectors, output_gradient)}

    inputs = [
        (tf.unstack(vectors, axis=1) if unstack else tf.constant(vectors),)
        for vectors in workload.make_inputs()
    ]
    case = make_tf_case(run_step, inputs)

    def get_stacked_output() -> dict[str, tf.Tensor]:
        result = case.run(BATCH_COUNT - 1)
        return result | {"gradient": tf.stack(result["gradient"], 1)}

    return case._replace(get_output=get_stacked_output) if unstack else case


def _make_feed(
    workload: RankingWorkload, batch: RankingBatch, layers: LayerSet
) -> dict[str, np.ndarray]:
    """Returns the inputs of an exported model."""
    feed = {
        name: bags.dense_ids if workload.bag_size > 1 else bags.ids
        for name, bags in batch.bags.items()
    }
    feed["numeric"] = batch.numeric_features
    if workload.model_name == "DIN":
        feed["candidate"] = batch.candidate_ids
        if layers.has_ragged_history:
            feed["history_values"] = batch.history_ids
            feed["history_row_lengths"] = batch.history_lengths
        else:
            feed["history"] = pad_values(batch.history_ids, batch.history_lengths)
    return feed


def _convert_feed(feed: dict[str, np.ndarray]) -> dict[str, tf.Tensor | tf.RaggedTensor]:
    """Returns the inputs of a Keras model."""
    features = {name: tf.constant(array) for name, array in feed.items()}
    if "history_values" in features:
        values, lengths = features.pop("history_values"), features.pop("history_row_lengths")
        features["history"] = tf.RaggedTensor.from_row_lengths(values, lengths)
    return features
