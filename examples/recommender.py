"""Trains a DLRM on generated clicks, with tf_sparse_ops and with Keras alone.

The model embeds each feature, takes the dot product of every pair of embeddings, and passes those
to an MLP. The candidate item and the user's history share a table. Other fields do not share.
With --quantize, also compares exports of the trained model with float32, int8 and int4 tables.
"""

import argparse
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import sklearn.metrics
import tensorflow as tf

import tf_sparse_ops as tso

WIDTH = 32
MAX_HISTORY_LENGTH = 20
PADDING_ID = 0
BATCH_SIZE = 2048
REQUEST_SIZE = 16
TEST_BATCH_COUNT = 20
FIELDS = [f"field_{i}" for i in range(6)]
FEATURE_TO_TABLE = {"candidate": "items", "history": "items", **{field: field for field in FIELDS}}
TABLES = ["items", *FIELDS]
# The pairs of features whose interaction determines the labels. The model is not given them.
INTERACTING_PAIRS = [
    ("candidate", "history"),
    ("candidate", "field_0"),
    ("field_1", "field_2"),
    ("field_3", "field_4"),
    ("field_5", "numbers"),
]
FACTOR_MEAN = 0.5


def generate_clicks(example_count: int, row_count: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each id has a latent factor, and a logit sums the products of the factors of some pairs."""
    rng = np.random.default_rng(0)
    features = {}
    for name in FEATURE_TO_TABLE:
        shape = (example_count, MAX_HISTORY_LENGTH if name == "history" else 1)
        features[name] = np.exp(rng.random(shape) * np.log(row_count)).astype(np.int64)
    history = features["history"]
    history_lengths = rng.integers(1, MAX_HISTORY_LENGTH + 1, (example_count, 1))
    history[np.arange(MAX_HISTORY_LENGTH) >= history_lengths] = PADDING_ID
    features["numbers"] = rng.normal(size=(example_count, 4)).astype(np.float32)
    table_factors = {name: rng.normal(FACTOR_MEAN, size=row_count) for name in TABLES}
    factors = {"numbers": features["numbers"][:, 0]}
    for name, table_name in FEATURE_TO_TABLE.items():
        ids = features[name]
        factors[name] = table_factors[table_name][ids].mean(1, where=ids != PADDING_ID)
    logits = 2 * sum(factors[first] * factors[second] for first, second in INTERACTING_PAIRS)
    return features, logits - np.median(logits) + rng.logistic(size=example_count) > 0


def make_initializer(table_name: str) -> keras.Initializer:
    """Gives a table the same initial rows in both models."""
    return keras.initializers.RandomUniform(-0.05, 0.05, seed=TABLES.index(table_name))


def embed_with_tso(ids: dict[str, keras.KerasTensor], row_count: int) -> keras.KerasTensor:
    tables = {name: tso.layers.Table(row_count, WIDTH, make_initializer(name)) for name in TABLES}
    features = {
        name: tso.layers.Feature(table_name, "mean", PADDING_ID)
        for name, table_name in FEATURE_TO_TABLE.items()
    }
    return tso.layers.EmbeddingBagCollection(tables, features, concatenate=True, name="tables")(ids)


def embed_with_keras(ids: dict[str, keras.KerasTensor], row_count: int) -> keras.KerasTensor:
    tables = {
        name: keras.layers.Embedding(row_count, WIDTH, make_initializer(name), mask_zero=True)
        for name in TABLES
    }
    pooled = [
        keras.layers.GlobalAveragePooling1D()(tables[table_name](ids[name]))
        for name, table_name in FEATURE_TO_TABLE.items()
    ]
    return keras.layers.Concatenate()(pooled)


def interact_with_keras(inputs: list[keras.KerasTensor]) -> keras.KerasTensor:
    """Computes the output of `tso.layers.DotInteraction` with Keras's ops."""
    bottom, embeddings = inputs
    vectors = keras.layers.Concatenate(1)([keras.ops.expand_dims(bottom, 1), embeddings])
    products = keras.layers.Flatten()(keras.layers.Dot(2)([vectors, vectors]))
    is_below_diagonal = np.tri(vectors.shape[1], k=-1)
    return keras.ops.take(products, np.flatnonzero(is_below_diagonal), axis=1)


class KerasAdagrad(keras.optimizers.Adagrad):
    """Sums the gradients of a repeated id before it squares them, as `tso.optimizers` does."""

    def update_step(
        self,
        gradient: tf.Tensor | tf.IndexedSlices,
        variable: keras.Variable,
        learning_rate: tf.Tensor,
    ) -> None:
        if isinstance(gradient, tf.IndexedSlices):
            ids, segment_ids = tf.unique(gradient.indices)
            sums = tf.math.unsorted_segment_sum(gradient.values, segment_ids, tf.size(ids))
            gradient = tf.IndexedSlices(sums, ids, gradient.dense_shape)
        super().update_step(gradient, variable, learning_rate)


def make_model(use_tso: bool, row_count: int) -> keras.Model:
    embed = embed_with_tso if use_tso else embed_with_keras
    interact = tso.layers.DotInteraction() if use_tso else interact_with_keras
    ids = {name: keras.Input((None,), dtype="int64", name=name) for name in FEATURE_TO_TABLE}
    numbers = keras.Input((4,), name="numbers")
    embeddings = keras.layers.Reshape((len(ids), WIDTH))(embed(ids, row_count))
    keras.utils.set_random_seed(0)  # Gives both models the same dense weights.
    bottom = keras.layers.Dense(WIDTH, "relu")(keras.layers.Dense(64, "relu")(numbers))
    hidden = keras.layers.Concatenate()([bottom, interact([bottom, embeddings])])
    for units in (64, 32):
        hidden = keras.layers.Dense(units, "relu")(hidden)
    model = keras.Model({**ids, "numbers": numbers}, keras.layers.Dense(1)(hidden))
    optimizer_class = tso.optimizers.Adagrad if use_tso else KerasAdagrad
    optimizer = optimizer_class(0.05, initial_accumulator_value=1e-8)
    model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def evaluate_export(trained_model: keras.Model, mode: str, test_dataset: tf.data.Dataset) -> str:
    """Returns a report line: the portable export's size, test AUC and median request latency."""
    model = keras.models.clone_model(trained_model)
    model.set_weights(trained_model.get_weights())
    if mode != "float32":
        # `model.quantize` would also quantize the Dense layers.
        model.get_layer("tables").quantize(mode)
    with tempfile.TemporaryDirectory() as export_directory:
        tso.export(model, export_directory, stock_ops=True)
        paths = Path(export_directory).rglob("*")
        byte_count = sum(path.stat().st_size for path in paths if path.is_file())
        loaded = tf.saved_model.load(export_directory)
    signature = loaded.signatures["serving_default"]
    scores, labels = [], []
    for batch_features, batch_labels in test_dataset:
        scores.append(signature(**batch_features)["output_0"])
        labels.append(batch_labels)
    auc = sklearn.metrics.roc_auc_score(np.concatenate(labels), np.concatenate(scores))
    latencies = []
    for request, _ in test_dataset.unbatch().batch(REQUEST_SIZE).take(200):
        start_time = time.perf_counter()
        signature(**request)
        latencies.append(time.perf_counter() - start_time)
    return f"{mode:<14}{byte_count / 1e6:>9.1f}{auc:>10.4f}{1e3 * np.median(latencies):>14.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rows", type=int, default=200_000, help="rows per table")
    parser.add_argument("--quantize", action="store_true", help="compare quantized exports")
    args = parser.parse_args()

    features, labels = generate_clicks((TEST_BATCH_COUNT + 1 + args.steps) * BATCH_SIZE, args.rows)
    batches = keras.tree.map_structure(
        lambda array: array.reshape(-1, BATCH_SIZE, *array.shape[1:]), (features, labels)
    )
    options = tf.data.Options()
    options.autotune.enabled = False  # The autotuning thread can delay the end of `fit` by seconds.
    dataset = tf.data.Dataset.from_tensor_slices(batches).with_options(options)
    test_dataset, train_dataset = dataset.take(TEST_BATCH_COUNT), dataset.skip(TEST_BATCH_COUNT)
    training_lines, export_lines = [], []
    for title, use_tso in [("tf_sparse_ops", True), ("stock Keras", False)]:
        print(title)
        model = make_model(use_tso, args.rows)
        model.fit(train_dataset.take(1), shuffle=False, verbose=0)  # Excludes tracing from timing.
        start_time = time.perf_counter()
        model.fit(train_dataset.skip(1), shuffle=False, verbose=2)
        examples_per_second = args.steps * BATCH_SIZE / (time.perf_counter() - start_time)
        scores = model.predict(test_dataset, verbose=0)
        auc = sklearn.metrics.roc_auc_score(labels[: len(scores)], scores)
        training_lines.append(f"{title:<14}{auc:>9.4f}{examples_per_second:>12,.0f}")
        if use_tso and args.quantize:
            for mode in ("float32", "int8", "int4"):
                export_lines.append(evaluate_export(model, mode, test_dataset))
    print(f"\n{'':14}{'test AUC':>9}{'examples/s':>12}", *training_lines, sep="\n")
    if export_lines:
        print(f"\n{'':14}{'MB':>9}{'test AUC':>10}{'ms a request':>14}", *export_lines, sep="\n")


if __name__ == "__main__":
    main()
