"""The tables of a collection, and their optimizer slots, are saved and loaded by name."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tf_sparse_ops.layers import EmbeddingBagCollection, Feature, Table


def make_model(table_names, frozen_names="", optimizer=None):
    """Returns a compiled model whose tables have one shape, but are read at different ids.

    Each character of `table_names` and of `frozen_names` is the name of a table.
    """
    tables = {name: Table(5, 2, trainable=name not in frozen_names) for name in table_names}
    features = {name: Feature(name) for name in table_names}
    layer = EmbeddingBagCollection(tables, features, name="collection")
    ids = keras.Input((), dtype="int64")
    pooled = layer({name: (ids + ord(name)) % 5 for name in table_names})
    total = sum(pooled[name] for name in sorted(table_names))
    model = keras.Model(ids, keras.layers.Dense(1)(total))
    optimizer = optimizer or tso.optimizers.LazyAdam(0.1, use_ema=True)
    model.compile(optimizer, "mse", run_eagerly=True)
    model.optimizer.build(model.trainable_variables)
    return model


def train_one_step(model):
    model.train_on_batch(np.array([0, 1]), np.ones(2))
    return model


def get_tables(model):
    return model.get_layer("collection").tables


def get_tables_with_slots(model):
    """Returns, by table name, a list of the table followed by its optimizer variables."""
    return {
        name: [
            table,
            *(slot for slot in model.optimizer.variables if f"_{table.name}_" in slot.name),
        ]
        for name, table in get_tables(model).items()
    }


class CollectionSerializationTest(TestCase):
    def save_and_load(self, source, target, file_format, **load_options):
        if file_format == "checkpoint":
            path = tf.train.Checkpoint(model=source).write(self.make_temp_path("checkpoint"))
            tf.train.Checkpoint(model=target).read(path).expect_partial()
            return
        path = self.make_temp_path(f"model.{file_format}")
        if file_format == "keras":
            source.save(path)
        else:
            source.save_weights(path)
        target.load_weights(path, **load_options)

    @parameterized.product(
        [
            {"target_names": "ba", "source_frozen": "", "target_frozen": ""},
            {"target_names": "ab", "source_frozen": "", "target_frozen": "a"},
            {"target_names": "ab", "source_frozen": "a", "target_frozen": ""},
            {"target_names": "ba", "source_frozen": "b", "target_frozen": "a"},
        ],
        file_format=["weights.h5", "keras", "checkpoint"],
    )
    @pytest.mark.slow
    @pytest.mark.filterwarnings("ignore:.*no optimizer state")
    def test_loads_into_reordered_frozen_or_unfrozen_tables(
        self, target_names, source_frozen, target_frozen, file_format
    ):
        source = train_one_step(make_model("ab", source_frozen))
        target = make_model(target_names, target_frozen)
        initial_slots = {
            name: [slot.numpy() for slot in slots]
            for name, (_, *slots) in get_tables_with_slots(target).items()
        }
        self.save_and_load(source, target, file_format)
        for name, (table, *slots) in get_tables_with_slots(target).items():
            saved_table, *saved_slots = get_tables_with_slots(source)[name]
            self.assertBitwiseEqual(table, saved_table)
            self.assertLen(slots, 0 if name in target_frozen else 3)
            if name in source_frozen:
                expected_slots = initial_slots[name]
                if file_format != "checkpoint":
                    expected_slots[0] = table  # The moving average starts at the loaded table.
            else:
                expected_slots = saved_slots[: len(slots)]
            self.assertBitwiseEqual(slots, expected_slots)
        self.assertEqual(int(target.optimizer.iterations), 1)

    def test_reordered_checkpoint_of_keras_optimizer_raises_value_error(self):
        source, same_order, reordered = (
            train_one_step(make_model(names, optimizer=keras.optimizers.Adam()))
            for names in ("ab", "ab", "ba")
        )

        def make_checkpoint(model):
            return tf.train.Checkpoint(model=model, optimizer=model.optimizer)

        path = make_checkpoint(source).write(self.make_temp_path("checkpoint"))
        make_checkpoint(same_order).read(path).assert_consumed()
        self.assertBitwiseEqual(same_order.get_weights(), source.get_weights())

        weights_before = reordered.get_weights()
        with self.assertRaisesRegex(ValueError, "table 'a' into table 'b'"):
            make_checkpoint(reordered).read(path)
        self.assertBitwiseEqual(reordered.get_weights(), weights_before)

    @parameterized.parameters(
        (keras.optimizers, "weights.h5"),
        (tso.optimizers, "weights.h5"),
        (tso.optimizers, "checkpoint"),
    )
    @pytest.mark.slow
    def test_loads_reordered_tables_with_loss_scaling(self, optimizer_module, file_format):
        def make_optimizer():
            return optimizer_module.LossScaleOptimizer(tso.optimizers.Adagrad(0.1), 4.0)

        source = train_one_step(make_model("ab", optimizer=make_optimizer()))
        target = make_model("ba", optimizer=make_optimizer())
        self.save_and_load(source, target, file_format)
        self.assertBitwiseEqual(
            get_tables_with_slots(train_one_step(source)),
            get_tables_with_slots(train_one_step(target)),
        )

    def test_slots_of_different_optimizer_are_skipped(self):
        source = train_one_step(make_model("ab", optimizer=tso.optimizers.SGD(0.5, momentum=0.9)))
        target = make_model("ab", optimizer=tso.optimizers.LazyAdam(0.125))
        values_before = [variable.numpy() for variable in target.optimizer.variables]
        with self.assertWarnsRegex(UserWarning, "Skipping"):
            self.save_and_load(source, target, "weights.h5")
        self.assertBitwiseEqual(target.optimizer.variables, values_before)

    @pytest.mark.filterwarnings("ignore:Skipping nested container")
    @pytest.mark.filterwarnings("ignore:.*no optimizer state")
    def test_table_missing_from_file_requires_skip_mismatch(self):
        source = train_one_step(make_model("ac"))
        with self.assertRaisesRegex(ValueError, "no fixed-size table 'b'"):
            self.save_and_load(source, make_model("abc"), "keras")

        target = make_model("abc")
        with self.assertWarnsRegex(UserWarning, "no fixed-size table 'b'"):
            self.save_and_load(source, target, "weights.h5", skip_mismatch=True)
        loaded = get_tables_with_slots(target)
        del loaded["b"]
        self.assertBitwiseEqual(loaded, get_tables_with_slots(source))

    def test_positional_file_with_different_table_count_raises_value_error(self):
        layer = make_model("ab").get_layer("collection")
        with self.assertRaisesRegex(ValueError, "has 2 tables, but the file has 1 tables"):
            layer.load_own_variables({"0": np.zeros((5, 2), np.float32)})

    def test_frozen_table_keeps_its_position_in_set_weights(self):
        source = make_model("ab")
        target = make_model("ab", frozen_names="a")
        target.set_weights(source.get_weights())
        self.assertBitwiseEqual(get_tables(target), get_tables(source))

    def test_frozen_table_stays_frozen_after_load_and_model_unfreeze(self):
        model = make_model("ab", frozen_names="b")
        tables = get_tables(model)
        tables["a"].trainable = False
        tables["b"].trainable = True
        model.compile(tso.optimizers.Adagrad(0.1), "mse")
        values_before = tables["b"].numpy()
        train_one_step(model).save(path := self.make_temp_path("model.keras"))
        self.assertNotAllEqual(tables["b"], values_before)

        loaded = keras.saving.load_model(path)
        self.assertBitwiseEqual(get_tables_with_slots(loaded), get_tables_with_slots(model))
        loaded.trainable = False
        loaded.trainable = True
        loaded_weights = loaded.get_layer("collection").weights
        self.assertEqual([weight.trainable for weight in loaded_weights], [False, True])

    def test_optimizer_map_pattern_for_embeddings_matches_tables(self):
        table_optimizer = tso.optimizers.RowwiseAdagrad(0.05)
        optimizer_map = keras.optimizers.OptimizerMap(
            keras.optimizers.Adam(), {".*embeddings": table_optimizer}
        )
        make_model("ab", optimizer=keras.optimizers.MultiOptimizer(optimizer_map))
        slots = table_optimizer.variables[2:]  # After the iterations and the learning rate.
        self.assertEqual([tuple(slot.shape) for slot in slots], [(5,), (5,)])
