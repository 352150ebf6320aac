"""Trains a dynamic table and a hashed table daily, on a generated log of short-lived items.

Each day loads the previous day's model, trains it, evicts unused keys, and copies the changed rows
to a serving model. The AUC is that of the serving model, on held-out clicks of the same day.
"""

import argparse
import tempfile
from pathlib import Path

import keras
import numpy as np
import sklearn.metrics
import tensorflow as tf

import tf_sparse_ops as tso

WIDTH = 16
BATCH_SIZE = 1024
ITEM_LIFETIME_DAYS = 3

ClickLog = tuple[np.ndarray, np.ndarray]  # Item ids and labels.


def generate_click_log(day: int, example_count: int, items_per_day: int, seed: int) -> ClickLog:
    """Each item has a 64-bit id and a fixed logit, and occurs on `ITEM_LIFETIME_DAYS` days."""
    rng = np.random.default_rng([day, seed])
    last_days = day + rng.integers(0, ITEM_LIFETIME_DAYS, example_count)
    ranks = (items_per_day * rng.random(example_count) ** 2).astype(np.int64)
    item_ids = (last_days * items_per_day + ranks) * 0x2545F4914F6CDD1D
    logits = 4 * ((item_ids >> 20) % 1000 / 1000 - 0.5)
    return item_ids, logits + rng.logistic(size=example_count) > 0


def make_model(bucket_count: int | None = None) -> keras.Model:
    """Uses a hashed table of `bucket_count` rows, or a dynamic table by default."""
    keras.utils.set_random_seed(0)
    lookup = [tso.layers.DynamicEmbeddingBag(WIDTH, min_count=2, name="items")]
    if bucket_count:
        lookup = [keras.layers.Hashing(bucket_count), tso.layers.EmbeddingBag(bucket_count, WIDTH)]
    head = keras.layers.Dense(1, name="head")
    model = keras.Sequential([keras.Input((1,), dtype="int64"), *lookup, head])
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(tso.optimizers.Adagrad(0.1, initial_accumulator_value=1e-5), loss)
    model.optimizer.build(model.trainable_weights)
    return model


def load_and_train(model_path: Path, log: ClickLog) -> keras.Model:
    model = keras.models.load_model(model_path)
    item_ids, labels = log
    for start in range(0, len(labels), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        model.train_on_batch(item_ids[batch, None], labels[batch, None])
    return model


def evaluate_model(model: keras.Model, log: ClickLog) -> str:
    """Returns the AUC and size columns of the report."""
    item_ids, labels = log
    auc = sklearn.metrics.roc_auc_score(labels, model(tf.constant(item_ids[:, None])))
    byte_count = sum(weight.nbytes for weight in model.get_weights())
    return f"{auc:>8.4f}{byte_count / 2**20:>7.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=6)
    parser.add_argument("--steps", type=int, default=300, help="training steps per day")
    parser.add_argument("--items", type=int, default=5000, help="new items per day")
    args = parser.parse_args()

    serving_model = make_model()
    serving_table = serving_model.get_layer("items").table
    last_sync_step = 0
    print(f"{'':3}{'dynamic':>31}{'hashed':>15}")
    print(f"{'day':3}{'keys':>8}{'shipped':>8}" + f"{'AUC':>8}{'MB':>7}" * 2)
    with tempfile.TemporaryDirectory() as model_directory:
        dynamic_path = Path(model_directory, "dynamic.keras")
        hashed_path = Path(model_directory, "hashed.keras")
        make_model().save(dynamic_path)
        make_model(bucket_count=5 * args.items).save(hashed_path)  # About the same size in bytes.
        for day in range(args.days):
            train_log = generate_click_log(day, args.steps * BATCH_SIZE, args.items, seed=0)
            test_log = generate_click_log(day, args.steps * BATCH_SIZE, args.items, seed=1)

            model = load_and_train(dynamic_path, train_log)
            table = model.get_layer("items").table
            serving_table.remove(table.evict(unused_for=2 * args.steps))
            changed_keys, changed_rows = table.items(since=last_sync_step)
            serving_table.assign(changed_keys, changed_rows)
            serving_model.get_layer("head").set_weights(model.get_layer("head").get_weights())
            last_sync_step = table.step
            model.save(dynamic_path)

            hashed_model = load_and_train(hashed_path, train_log)
            hashed_model.save(hashed_path)
            print(
                f"{day + 1:>3}{len(serving_table):>8,}{len(changed_keys):>8,}"
                f"{evaluate_model(serving_model, test_log)}{evaluate_model(hashed_model, test_log)}"
            )


if __name__ == "__main__":
    main()
