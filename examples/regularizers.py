"""Compares the final error of training with lazy and with whole-table regularization."""

import argparse
import csv
import functools
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso

BATCH_SIZE = 256
MOVIELENS_TRAIN_COUNT = 80_000
# Both variants use the same optimizer. With a whole-table penalty, it updates every row.
OPTIMIZERS = {
    "Adagrad": functools.partial(tso.optimizers.Adagrad, 0.15, 1e-4),
    "Adam": functools.partial(tso.optimizers.LazyAdam, 0.02),
    "SGD": functools.partial(tso.optimizers.SGD, 10.0),
    "momentum": functools.partial(tso.optimizers.SGD, 1.0, 0.9),
    "Adadelta": functools.partial(tso.optimizers.Adadelta, 10.0),
    "Ftrl": functools.partial(tso.optimizers.Ftrl, 0.15, -0.5, 1e-4),
}


def compile_model(model: keras.Model, optimizer: keras.Optimizer, is_lazy: bool) -> None:
    if is_lazy:
        optimizer.take_regularizers(model)
    model.compile(optimizer, "mse", metrics=["mse"], steps_per_execution=100)


def train_in_time_order(
    optimizer_name: str, regularizer: keras.Regularizer, is_lazy: bool
) -> float:
    """Fits a scalar per id, with 200 new ids every 100 steps. Returns the last epoch's MSE."""
    rng = np.random.default_rng(0)
    step_count = 4000
    first_ids = np.repeat(np.arange(step_count) // 100 * 200, BATCH_SIZE)
    ids = first_ids + rng.integers(0, 200, len(first_ids))
    targets = rng.normal(0, 0.5, ids.max() + 1)[ids] + rng.normal(0, 0.1, len(ids))
    table = keras.layers.Embedding(ids.max() + 1, 1, "zeros", regularizer)
    model = keras.Sequential([keras.Input((), dtype="int64"), table])
    compile_model(model, OPTIMIZERS[optimizer_name](), is_lazy)
    batches = [array.reshape(-1, BATCH_SIZE) for array in (ids, targets.astype(np.float32))]
    dataset = tf.data.Dataset.from_tensor_slices(tuple(batches)).repeat()
    history = model.fit(dataset, epochs=8, steps_per_epoch=500, shuffle=False, verbose=0).history
    return history["mse"][-1]


def train_on_movielens(
    path: Path, optimizer_name: str, regularizer: keras.Regularizer, is_lazy: bool
) -> float:
    """Fits 16 factors and a bias for each user and movie. Returns the test RMSE."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["userId"], row["movieId"], row["rating"]) for row in csv.DictReader(file)]
    *columns, ratings = np.random.default_rng(0).permutation(np.array(rows, float)).T
    ids = [np.unique(column, return_inverse=True)[1] for column in columns]
    train_split = slice(MOVIELENS_TRAIN_COUNT)
    test_split = slice(MOVIELENS_TRAIN_COUNT, None)
    ratings = ratings - ratings[train_split].mean()
    keras.utils.set_random_seed(0)
    inputs = [keras.Input((), dtype="int64") for _ in ids]
    users, movies = (
        keras.layers.Embedding(column.max() + 1, 17, embeddings_regularizer=regularizer)(id_input)
        for id_input, column in zip(inputs, ids, strict=True)
    )
    products = keras.ops.sum(users[:, 1:] * movies[:, 1:], 1, keepdims=True)
    model = keras.Model(inputs, products + users[:, :1] + movies[:, :1])
    optimizer = (
        tso.optimizers.LazyAdam(0.005) if optimizer_name == "Adam" else OPTIMIZERS[optimizer_name]()
    )
    compile_model(model, optimizer, is_lazy)
    model.fit(
        [column[train_split] for column in ids],
        ratings[train_split],
        BATCH_SIZE,
        epochs=12,
        verbose=0,
    )
    predictions = model([column[test_split] for column in ids]).numpy()[:, 0]
    return float(np.sqrt(np.mean((predictions - ratings[test_split]) ** 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--movielens", type=Path, help="the ratings.csv of MovieLens latest-small")
    args = parser.parse_args()

    l1, l2 = keras.regularizers.L1, keras.regularizers.L2
    cases = [("time order", train_in_time_order, list(OPTIMIZERS), [l2(1e-4), l1(1e-4)])]
    if args.movielens:
        train_model = functools.partial(train_on_movielens, args.movielens)
        cases.append(("MovieLens", train_model, ["Adagrad", "Adam"], [l2(1e-4), l1(2e-5)]))
    print(f"{'data':12}{'penalty':9}{'optimizer':10}{'whole table':>12}{'lazy':>8}")
    for dataset_name, train_model, optimizer_names, regularizers in cases:
        for regularizer in regularizers:
            for name in optimizer_names:
                whole_table_error = train_model(name, regularizer, is_lazy=False)
                lazy_error = train_model(name, regularizer, is_lazy=True)
                penalty = type(regularizer).__name__
                errors = f"{whole_table_error:12.3f}{lazy_error:8.3f}"
                print(f"{dataset_name:12}{penalty:9}{name:10}{errors}", flush=True)


if __name__ == "__main__":
    main()
