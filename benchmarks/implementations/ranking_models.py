"""The ranking models in Keras, on the layers of tf_sparse_ops or on those of Keras and keras-rs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf
from keras import KerasTensor

import tf_sparse_ops as tso
from benchmarks.implementations.common import make_collection
from benchmarks.ranking_workloads import (
    ATTENTION_UNITS,
    BOTTOM_UNITS,
    CROSS_LAYER_COUNT,
    CROSS_RANK,
    NUMERIC_FEATURE_COUNT,
    PADDING_ID,
    ROW_COUNT,
    RankingWorkload,
    make_initial_weight,
)
from benchmarks.workloads import MLP_UNITS

ITEM_TABLE_NAME = "items"


class StockFactorizationMachine(keras.Layer):
    def call(self, vectors: tf.Tensor) -> tf.Tensor:
        squared_sums = tf.reduce_sum(tf.square(tf.reduce_sum(vectors, 1)), 1)
        return 0.5 * (squared_sums - tf.reduce_sum(tf.square(vectors), [1, 2]))[:, None]


class StockAttention(keras.Layer):
    """DIN's attention in TensorFlow's ops, on a padded history or on a ragged one's values."""

    def build(self, query_shape: tuple[int, ...]) -> None:
        hidden_layers = [keras.layers.Dense(units, "sigmoid") for units in ATTENTION_UNITS]
        self.score_mlp = keras.Sequential([*hidden_layers, keras.layers.Dense(1)])
        self.score_mlp.build((None, 4 * query_shape[-1]))

    def compute_output_shape(self, query_shape: tuple[int, ...]) -> tuple[int, ...]:
        return query_shape

    def call(
        self,
        query: tf.Tensor,
        history: tf.Tensor | tf.RaggedTensor,
        is_valid: tf.Tensor | None = None,
    ) -> tf.Tensor:
        if isinstance(history, tf.RaggedTensor):
            return self._attend_flat(query, history.values, history.value_rowids())
        scores = self._score(tf.broadcast_to(query[:, None], tf.shape(history)), history)
        weights = tf.nn.softmax(tf.where(is_valid, scores, -math.inf))
        return tf.squeeze(tf.matmul(weights[:, None], history), 1)

    def _attend_flat(self, query: tf.Tensor, rows: tf.Tensor, segment_ids: tf.Tensor) -> tf.Tensor:
        """Requires that the last history is not empty."""
        scores = self._score(tf.gather(query, segment_ids), rows)
        maxima = tf.stop_gradient(tf.math.segment_max(scores, segment_ids))
        weights = tf.exp(scores - tf.gather(maxima, segment_ids))[:, None]
        sums = tf.math.segment_sum(rows * weights, segment_ids)
        return sums / tf.math.segment_sum(weights, segment_ids)

    def _score(self, queries: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        features = tf.concat([queries, rows, queries - rows, queries * rows], -1)
        scores = self.score_mlp(tf.reshape(features, [-1, features.shape[-1]]))
        return tf.reshape(scores, tf.shape(rows)[:-1])


class LayerSet(NamedTuple):
    """The parts of a model that differ between implementations.

    Attributes:
        embed: Maps the ids of each feature to matrices, whose columns hold the pooled rows.
        interact: Maps such matrices and the rows' width to the dot product of each pair of rows.
        make_factorization_machine: Returns a layer that takes [batch, features, width].
        attend: Maps candidate ids, history ids and a width to the candidates' rows and the
            attention's output.
        has_ragged_history: Whether `attend` takes ragged ids instead of padded ones.
        get_table: Returns the table of a model that has the given name.
        optimizer_class: The Adagrad to train with.
    """

    embed: Callable[[dict[str, KerasTensor], RankingWorkload], list[KerasTensor]]
    interact: Callable[[list[KerasTensor], int], KerasTensor]
    make_factorization_machine: Callable[[], keras.Layer]
    attend: Callable[[KerasTensor, KerasTensor, int], list[KerasTensor]]
    has_ragged_history: bool
    get_table: Callable[[keras.Model, str], keras.Variable]
    optimizer_class: type[keras.Optimizer]


def get_layer_set(use_tso: bool) -> LayerSet:
    if use_tso:
        return LayerSet(
            embed=lambda ids, workload: [make_collection(workload.lookup)(ids)],
            interact=_interact_with_tso,
            make_factorization_machine=lambda: tso.layers.FactorizationMachine(),
            attend=_attend_with_tso,
            has_ragged_history=True,
            get_table=_get_collection_table,
            optimizer_class=tso.optimizers.Adagrad,
        )
    return LayerSet(
        embed=_embed_with_keras,
        interact=lambda matrices, _: make_keras_rs_interaction()(matrices),
        make_factorization_machine=StockFactorizationMachine,
        attend=_attend_with_keras,
        has_ragged_history=False,
        get_table=lambda model, name: model.get_layer(f"{name}_table").embeddings,
        optimizer_class=keras.optimizers.Adagrad,
    )


def make_model(workload: RankingWorkload, layers: LayerSet) -> keras.Model:
    """Returns a model with its initial weights, which maps a dict of inputs to logits.

    Every model embeds the numeric features with an MLP, as one more feature. DeepFM has no
    first-order tables, DCN has low-rank cross layers, and all end in the same MLP.
    """
    width = workload.width
    bag_shape = (workload.bag_size,) if workload.bag_size > 1 else ()
    inputs = {name: _make_id_input(name, bag_shape) for name in workload.lookup.table_names}
    pooled = layers.embed(dict(inputs), workload)
    inputs["numeric"] = keras.Input((NUMERIC_FEATURE_COUNT,), name="numeric")
    bottom = _apply_hidden_layers(inputs["numeric"], (BOTTOM_UNITS, width))
    embeddings = [bottom, *pooled]

    if workload.model_name == "DLRM":
        logits = _apply_top_mlp(_concatenate([bottom, layers.interact(embeddings, width)]))
    elif workload.model_name == "DeepFM":
        features = _concatenate(embeddings)
        pair_sums = layers.make_factorization_machine()(_split_columns(features, width))
        logits = _apply_top_mlp(features) + pair_sums
    elif workload.model_name == "DCN":
        logits = _apply_top_mlp(_apply_cross_layers(_concatenate(embeddings)))
    else:
        inputs["candidate"] = _make_id_input("candidate", ())
        inputs["history"] = _make_id_input("history", (None,), layers.has_ragged_history)
        attended = layers.attend(inputs["candidate"], inputs["history"], width)
        logits = _apply_top_mlp(_concatenate(embeddings + attended))

    model = keras.Model(inputs, logits)
    initial_table = workload.make_table()
    for variable in model.weights:
        variable.assign(
            initial_table if is_table(variable) else make_initial_weight(*variable.shape)
        )
    return model


def is_table(variable: keras.Variable) -> bool:
    return variable.shape[0] == ROW_COUNT


def make_keras_rs_interaction() -> keras.Layer:
    import keras_rs

    return keras_rs.layers.DotInteraction()


def _make_id_input(name: str, shape: tuple[int | None, ...], ragged: bool = False) -> KerasTensor:
    return keras.Input(shape, dtype="int64", ragged=ragged, name=name)


def _concatenate(matrices: list[KerasTensor]) -> KerasTensor:
    return keras.layers.Concatenate()(matrices)


def _split_columns(matrix: KerasTensor, width: int) -> KerasTensor:
    return keras.layers.Reshape((matrix.shape[1] // width, width))(matrix)


def _apply_hidden_layers(hidden: KerasTensor, layer_units: Sequence[int]) -> KerasTensor:
    for units in layer_units:
        hidden = keras.layers.Dense(units, "relu")(hidden)
    return hidden


def _apply_top_mlp(features: KerasTensor) -> KerasTensor:
    return keras.layers.Dense(1)(_apply_hidden_layers(features, MLP_UNITS))


def _apply_cross_layers(features: KerasTensor) -> KerasTensor:
    import keras_rs

    crossed = features
    for _ in range(CROSS_LAYER_COUNT):
        crossed = keras_rs.layers.FeatureCross(CROSS_RANK)(features, crossed)
    return crossed


def _interact_with_tso(matrices: list[KerasTensor], width: int) -> KerasTensor:
    bottom, pooled = matrices
    return tso.layers.DotInteraction()([bottom, _split_columns(pooled, width)])


def _attend_with_tso(candidate: KerasTensor, history: KerasTensor, width: int) -> list[KerasTensor]:
    features = {
        "candidate": tso.layers.Feature(ITEM_TABLE_NAME),
        "history": tso.layers.Feature(ITEM_TABLE_NAME, combiner=None),
    }
    tables = {ITEM_TABLE_NAME: tso.layers.Table(ROW_COUNT, width)}
    collection = tso.layers.EmbeddingBagCollection(tables, features)
    rows = collection({"candidate": candidate, "history": history})
    attention = tso.layers.TargetAttention(ATTENTION_UNITS)
    return [rows["candidate"], attention([rows["candidate"], rows["history"]])]


def _get_collection_table(model: keras.Model, name: str) -> keras.Variable:
    return next(
        layer.tables[name]
        for layer in model.layers
        if isinstance(layer, tso.layers.EmbeddingBagCollection) and name in layer.tables
    )


def _make_keras_table(name: str, width: int) -> keras.Layer:
    return keras.layers.Embedding(ROW_COUNT, width, "zeros", name=f"{name}_table")


def _embed_with_keras(ids: dict[str, KerasTensor], workload: RankingWorkload) -> list[KerasTensor]:
    """Does not use keras-rs's `EmbedReduce`, which also multiplies each row by a weight of 1."""
    embeddings = [_make_keras_table(name, workload.width)(ids[name]) for name in ids]
    return [keras.ops.sum(rows, 1) if rows.ndim == 3 else rows for rows in embeddings]


def _attend_with_keras(
    candidate: KerasTensor, history: KerasTensor, width: int
) -> list[KerasTensor]:
    items = _make_keras_table(ITEM_TABLE_NAME, width)
    query = items(candidate)
    is_valid = keras.ops.not_equal(history, PADDING_ID)
    return [query, StockAttention()(query, items(history), is_valid)]
