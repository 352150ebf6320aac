"""Dynamic tables: saving, loading and resuming training."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.dynamic_models import fit_on_day, make_day_data, make_model
from tests.testing.dynamic_tables import (
    DynamicEmbeddingBag,
    get_rows_by_key,
    make_sequential_model,
    make_train_step,
)
from tests.testing.parameters import ALL_CASES, parameterize_sampled_product
from tf_sparse_ops._src.dynamic.shard import VARIABLE_NAMES

CORRUPTIONS = {
    "truncate": lambda array: array[:-1],
    "duplicate": lambda array: np.concatenate([array, array[:1]]),
    "reverse": np.flipud,
}
# These leave a consistent table, and so cannot be detected.
UNDETECTABLE_CORRUPTIONS = [
    ("embeddings", "reverse"),
    ("candidates", "reverse"),
    ("candidates", "truncate"),
]
CORRUPT_TABLE_PATTERN = "table 'users' is corrupt"


def get_training_state(model):
    return model.get_weights(), [variable.numpy() for variable in model.optimizer.variables]


class ResumeTest(TestCase):
    def reload_model(self, model, model_type, method):
        if method == "pickle":
            return pickle.loads(pickle.dumps(model))
        if method == ".keras":
            path = self.make_temp_path("model.keras")
            model.save(path)
            return keras.models.load_model(path)
        target = make_model(model_type, run_eagerly=model.run_eagerly)
        if method != "checkpoint, unbuilt optimizer":
            for day in (7, 9):  # Gives the target's tables different keys and sizes.
                fit_on_day(target, day)
        if method == ".weights.h5":
            path = self.make_temp_path("model.weights.h5")
            model.save_weights(path)
            target.load_weights(path)
        else:
            path = tf.train.Checkpoint(model=model).write(self.make_temp_path("checkpoint"))
            tf.train.Checkpoint(model=target).read(path).expect_partial()
        return target

    @parameterize_sampled_product(
        model_type=["functional", "subclassed"],
        method=[".keras", "pickle", ".weights.h5", "checkpoint", "checkpoint, unbuilt optimizer"],
    )
    @pytest.mark.slow
    def test_training_resumes_bitwise_identically_after_load(self, model_type, method):
        model = make_model(model_type)
        fit_on_day(model, 0)
        fit_on_day(model, 1, callbacks=[tso.callbacks.Evict(keep=4, every=2)])
        fit_on_day(model, 2)
        reloaded = self.reload_model(model, model_type, method)
        fit_on_day(model, 1)
        fit_on_day(reloaded, 1)
        self.assertBitwiseEqual(get_training_state(reloaded), get_training_state(model))

    @pytest.mark.slow
    def test_backup_and_restore_matches_uninterrupted_training(self):
        class InterruptCallback(keras.callbacks.Callback):
            def on_epoch_begin(self, epoch, logs=None):
                if epoch == 2:
                    raise KeyboardInterrupt("interrupted by the test")

        def train_new_model(*callbacks):
            keras.utils.set_random_seed(0)
            model = make_model("functional", run_eagerly=not ALL_CASES)
            evict = tso.callbacks.Evict(keep=5, every=2)
            fit_on_day(model, 0, epochs=4, callbacks=[evict, *callbacks])
            return get_training_state(model)

        directory = self.make_temp_path("backup")
        with self.assertRaisesRegex(KeyboardInterrupt, "interrupted by the test"):
            train_new_model(keras.callbacks.BackupAndRestore(directory), InterruptCallback())
        resumed_state = train_new_model(keras.callbacks.BackupAndRestore(directory))
        self.assertBitwiseEqual(resumed_state, train_new_model())

    @pytest.mark.slow
    def test_early_stopping_restores_smaller_table(self):
        model = make_model("functional", run_eagerly=not ALL_CASES)
        datasets = [tf.data.Dataset.from_tensors(make_day_data(day)) for day in range(4)]
        dataset = tf.data.Dataset.from_tensor_slices(datasets).flat_map(lambda batches: batches)
        weights_by_epoch = []

        def record_epoch(epoch, logs):
            weights_by_epoch.append(model.get_weights())
            logs["score"] = [2, 1, 3, 4][epoch]

        callbacks = [
            keras.callbacks.LambdaCallback(on_epoch_end=record_epoch),
            keras.callbacks.EarlyStopping(
                "score", patience=2, mode="min", restore_best_weights=True
            ),
        ]
        model.fit(
            dataset, epochs=4, steps_per_epoch=1, callbacks=callbacks, verbose=0, shuffle=False
        )
        best_weights, last_weights = weights_by_epoch[1], weights_by_epoch[3]
        self.assertBitwiseEqual(model.get_weights(), best_weights)
        self.assertLess(len(best_weights[0]), len(last_weights[0]))
        self.assertEqual(model.count_params(), sum(weight.size for weight in best_weights))
        model.summary(print_fn=lambda *_, **__: None)

    def test_slots_are_realigned_after_set_weights_reorders_keys(self):
        def train_table(reorders_keys):
            layer = DynamicEmbeddingBag(2, seed=1)
            train_step = make_train_step(layer, tso.optimizers.Adagrad(0.5))
            for batch in ([1, 2, 3], [3], [3, 2]):
                train_step(tf.constant(batch))
            if reorders_keys:
                keys, rows = layer.table.items()
                reversed_layer = DynamicEmbeddingBag(2, seed=1)
                reversed_layer.table.assign(keys[::-1], rows[::-1])
                layer.set_weights(reversed_layer.get_weights())
            train_step(tf.constant([1, 2, 3, 4]))
            return get_rows_by_key(layer.table)

        self.assertEqual(train_table(reorders_keys=True), train_table(reorders_keys=False))

    def test_collection_loads_tables_by_name(self):
        source = make_model("functional", run_eagerly=not ALL_CASES)
        target = make_model(
            "functional", table_order=("words", "users", "cities"), run_eagerly=not ALL_CASES
        )
        fit_on_day(source, 0)
        path = self.make_temp_path("model.weights.h5")
        source.save_weights(path)
        target.optimizer.build(target.trainable_weights)
        target.load_weights(path)
        fit_on_day(source, 1)
        fit_on_day(target, 1)
        inputs, _ = make_day_data(1)
        self.assertBitwiseEqual(target(inputs), source(inputs))

    def test_large_table_loads_with_weights_added_by_subclass(self):
        class ScaledEmbeddingBag(DynamicEmbeddingBag):
            def build(self, input_shape=None):
                super().build()
                self.scale = self.add_weight(shape=(2,), initializer="random_normal")

        source = make_sequential_model(ScaledEmbeddingBag(64))
        target = make_sequential_model(ScaledEmbeddingBag(64))
        source(np.arange(70_000), training=True)
        path = self.make_temp_path("model.weights.h5")
        source.save_weights(path)
        target.load_weights(path)
        keys = np.arange(69_000, 71_000)
        self.assertBitwiseEqual(target(keys, training=True), source(keys, training=True))
        self.assertBitwiseEqual(target.get_weights(), source.get_weights())

    def test_loading_different_row_width_raises_and_leaves_table_unchanged(self):
        source = make_sequential_model(DynamicEmbeddingBag(2))
        target = make_sequential_model(DynamicEmbeddingBag(3))
        path = self.make_temp_path("model.weights.h5")
        source.save_weights(path)
        expected = target(np.arange(3), training=True)
        with self.assertRaisesRegex(ValueError, r"\(0, 2\)"):
            target.load_weights(path)
        self.assertBitwiseEqual(target(np.arange(3)), expected)

    @parameterized.product(variable_name=VARIABLE_NAMES, corruption=list(CORRUPTIONS))
    def test_corrupt_variable_raises_until_table_is_restored(self, variable_name, corruption):
        layer = DynamicEmbeddingBag(2, min_count=2, seed=-1, name="users")
        layer(tf.constant([1, 1, 2, 2, 3, 4]), training=True)
        weights = layer.get_weights()
        index = VARIABLE_NAMES.index(variable_name)
        corrupt_weights = list(weights)
        corrupt_weights[index] = CORRUPTIONS[corruption](weights[index])
        is_detectable = (variable_name, corruption) not in UNDETECTABLE_CORRUPTIONS

        layer.weights[index].assign(corrupt_weights[index])
        if is_detectable:
            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, CORRUPT_TABLE_PATTERN):
                layer.table.items()
            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, CORRUPT_TABLE_PATTERN):
                layer(tf.constant([1]), training=True)
        layer.set_weights(weights)
        if is_detectable:
            with self.assertRaisesRegex(ValueError, CORRUPT_TABLE_PATTERN):
                layer.set_weights(corrupt_weights)
            self.assertBitwiseEqual(layer.get_weights(), weights)
        self.assertAllEqual(layer(tf.constant([2])), weights[0][1:])
