"""Dynamic tables: lookups, training, maintenance and saving in concurrent threads."""

import concurrent.futures
import itertools
import threading
import time

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.dynamic_tables import DynamicEmbeddingBag, make_sequential_model
from tests.testing.execution_modes import wrap_for_mode
from tests.testing.parameters import ALL_CASES, parameterize_sampled_product

KEYS = np.arange(1, 3001)
ROW_WIDTH = 8
MIN_ITERATIONS_PER_THREAD = 30 if ALL_CASES else 8


def make_model(shards):
    layer = DynamicEmbeddingBag(
        ROW_WIDTH, None, embeddings_initializer="zeros", shards=shards, dtype="float64"
    )
    model = make_sequential_model(layer)
    model.compile(tso.optimizers.SGD(1.0, momentum=0.5))
    model.optimizer.build(model.trainable_weights)
    return model, layer.table


def encode_keys(keys):
    """Returns the row [1, ..., 1, key] for each key. No multiple of it encodes a different key."""
    rows = np.ones((len(keys), ROW_WIDTH))
    rows[:, -1] = keys
    return rows


def run_concurrently(*tasks):
    """Repeats each `task(iteration)` on its own thread, until all reach the minimum count."""
    iteration_counts = [0] * len(tasks)
    has_failed = threading.Event()

    def repeat_task(index):
        try:
            while min(iteration_counts) < MIN_ITERATIONS_PER_THREAD and not has_failed.is_set():
                tasks[index](iteration_counts[index])
                iteration_counts[index] += 1
        except BaseException:
            has_failed.set()
            raise

    with concurrent.futures.ThreadPoolExecutor(len(tasks)) as executor:
        list(executor.map(repeat_task, range(len(tasks))))


def save_state(model, file_format, path):
    """Returns the path of the new file or, for "get_weights", the arrays."""
    if file_format == "checkpoint":
        return tf.train.Checkpoint(model).write(path)
    if file_format == "get_weights":
        return model.get_weights()
    save_model = model.save if file_format == ".keras" else model.save_weights
    save_model(path + file_format)
    return path + file_format


def load_state(model, file_format, saved_state):
    if file_format == "checkpoint":
        tf.train.Checkpoint(model).read(saved_state).assert_consumed()
    elif file_format == "get_weights":
        model.set_weights(saved_state)
    else:
        model.load_weights(saved_state)


class ConcurrencyTest(TestCase):
    def assertRowsEncodeKeys(self, keys, rows):
        """Asserts that each row is a multiple of its key's encoding, as each gradient is."""
        rows = np.asarray(rows)
        np.testing.assert_allclose(rows, rows[:, :1] * encode_keys(keys), rtol=1e-9)

    @parameterized.parameters((1, "function", 1), (2, "function", 2), (1, "eager", 2))
    @pytest.mark.slow
    def test_concurrent_operations_preserve_key_to_row_mapping(
        self, shards, mode, lookups_per_step
    ):
        model, table = make_model(shards)
        look_up_all_keys = wrap_for_mode("function", lambda: model(KEYS, training=False))
        file_formats = [".weights.h5", "checkpoint", "get_weights", ".keras"]
        saved_states = []
        path_prefix = self.make_temp_path("model")
        export_path = self.make_temp_path("export")

        def apply_encodings(keys, encodings):
            with tf.GradientTape() as tape:
                batches = tf.split(keys, lookups_per_step)
                loss = tf.concat([model(batch, training=True) for batch in batches], 0) * encodings
            model.optimizer.apply(tape.gradient(loss, model.trainable_weights))

        train_step = wrap_for_mode(mode, apply_encodings)

        def check_lookup(_):
            self.assertRowsEncodeKeys(KEYS, look_up_all_keys())

        def train_on_random_keys(iteration):
            keys = np.random.default_rng(iteration).choice(KEYS, 600)
            train_step(tf.constant(keys), tf.constant(encode_keys(keys)))

        def run_maintenance(iteration):
            keys = np.random.default_rng(iteration).choice(KEYS, 200)
            table.remove(keys[:100])
            table.assign(keys[100:], -encode_keys(keys[100:]))
            table.evict(unused_for=20, keep=2000)
            self.assertRowsEncodeKeys(*table.items())
            if saved_states and iteration % 3 == 0:
                load_state(model, *saved_states[iteration % len(saved_states)])

        def save_or_export(iteration):
            if iteration == 5:
                model.export(export_path, verbose=False)
            elif iteration < 2 * MIN_ITERATIONS_PER_THREAD:
                file_format = file_formats[iteration % len(file_formats)]
                saved_state = save_state(model, file_format, f"{path_prefix}{iteration}")
                saved_states.append((file_format, saved_state))
            else:
                time.sleep(0.01)

        train_on_random_keys(0)
        run_concurrently(check_lookup, train_on_random_keys, run_maintenance, save_or_export)
        target, target_table = make_model(shards)
        for file_format, saved_state in saved_states:
            load_state(target, file_format, saved_state)
            # A zero gradient adds each momentum to its row, which exposes a misaligned slot.
            with tf.GradientTape() as tape:
                loss = 0 * target(KEYS, training=False)
            target.optimizer.apply(tape.gradient(loss, target.trainable_weights))
            self.assertNotEmpty(target_table)
            self.assertRowsEncodeKeys(*target_table.items())
        exported = tf.saved_model.load(export_path)
        self.assertRowsEncodeKeys(KEYS, exported.serve(KEYS))

    @parameterize_sampled_product(
        file_format=[".weights.h5", "checkpoint", "get_weights"], shards=[1, 3]
    )
    @pytest.mark.slow
    def test_load_is_atomic_for_concurrent_lookups(self, file_format, shards):
        table_versions = [encode_keys(KEYS), -encode_keys(KEYS)]
        saved_states = []
        for rows in table_versions:
            model, table = make_model(shards)
            order = self.rng.permutation(len(KEYS))
            table.assign(KEYS[order], rows[order])
            saved_states.append(save_state(model, file_format, self.make_temp_path("model")))
        look_up_all_keys = wrap_for_mode("function", lambda: model(KEYS))
        alternating_states = itertools.cycle(saved_states)

        def check_lookup(_):
            rows = look_up_all_keys().numpy()
            self.assertTrue(any(np.array_equal(rows, expected) for expected in table_versions))

        def load_next_state(_):
            load_state(model, file_format, next(alternating_states))

        check_lookup(0)
        run_concurrently(check_lookup, load_next_state)
