"""Optimizer features that only Keras 2 has."""

import gc
import json
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing import processes
from tests.testing.base import TestCase
from tests.testing.graphs import FUSED_GRADIENT_OPS, run_and_get_op_types
from tests.testing.optimizers import (
    OPTIMIZER_NAMES,
    fit_on_random_ids,
    make_optimizer,
    select_optimizer_names,
    train_on_random_ids,
)
from tests.testing.parameters import parameterize_sampled_product
from tests.testing.strategies import get_mirrored_strategy
from tf_sparse_ops import keras2
from tf_sparse_ops._src.common.framework_internals import keras2_internals

register_class = tf_keras.saving.register_keras_serializable("tests")
ignore_hdf5_warning = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")

# TensorFlow Recommenders needs its own process, in which `tf.keras` is Keras 2.
RECOMMENDERS_PROGRAM = """
import json
import numpy as np
import tensorflow as tf

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

import tensorflow_recommenders as tfrs
from tf_sparse_ops import keras2

class RetrievalModel(tfrs.Model):
    def __init__(self):
        super().__init__()
        self.users = tf.keras.layers.Embedding(40, 8)
        self.items = tf.keras.layers.Embedding(40, 8)
        self.task = tfrs.tasks.Retrieval()

    def compute_loss(self, batch, training=False):
        return self.task(self.users(batch["user"]), self.items(batch["item"]))

class PenaltyOnlyModel(tfrs.Model):
    def __init__(self):
        super().__init__()
        self.table = tf.keras.layers.Embedding(2, 1, "ones", tf.keras.regularizers.L2(0.125))

    def compute_loss(self, ids, training=False):
        return 0 * tf.reduce_sum(self.table(ids))

def train_retrieval_model(optimizer):
    users = np.arange(40)
    dataset = tf.data.Dataset.from_tensor_slices({"user": users, "item": users * 7 % 40})
    tf.keras.utils.set_random_seed(0)
    model = RetrievalModel()
    model.compile(optimizer)
    return model.fit(dataset.batch(20), epochs=5, verbose=0).history["loss"]

def measure_penalty_gradient(strategy, is_lazy):
    with strategy.scope():
        model, optimizer = PenaltyOnlyModel(), keras2.SGD(1.0)
        if is_lazy:
            optimizer.take_regularizers(model)
        model.compile(optimizer)
    model.fit(tf.data.Dataset.range(2).batch(2), verbose=0)
    return float(1 - model.table.get_weights()[0][0, 0])

report = {
    "keras_losses": train_retrieval_model(tf.keras.optimizers.Adagrad(0.5)),
    "losses": train_retrieval_model(keras2.Adagrad(0.5)),
    "whole_table_gradients": [],
    "lazy_gradients": [],
}
for devices in (["CPU:0"], ["CPU:0", "CPU:1"]):
    strategy = tf.distribute.MirroredStrategy(devices)
    report["whole_table_gradients"].append(measure_penalty_gradient(strategy, is_lazy=False))
    report["lazy_gradients"].append(measure_penalty_gradient(strategy, is_lazy=True))
print(json.dumps(report))
"""


@register_class
class MeanBag(tf_keras.layers.Layer):
    def build(self, input_shape):
        self.table = self.add_weight("table", (50, 4))

    def call(self, ids):
        return tso.embedding_bag(self.table, ids, combiner="mean")


@register_class
class SubclassedModel(tf_keras.Model):
    def __init__(self, row_count=50):
        super().__init__()
        self.table = tf_keras.layers.Embedding(row_count, 4, embeddings_regularizer="l2")
        self.head = tf_keras.layers.Dense(1)

    def call(self, ids):
        return self.head(tf.reduce_mean(self.table(ids), 1))


def build_and_freeze_heap(model, input_shape):
    tf_keras.Model.build(model, input_shape)
    gc.freeze()


def make_compiled_model(optimizer):
    """Returns a model with two tables. An element-wise `optimizer` takes the L2 of the first."""
    tf_keras.utils.set_random_seed(0)
    layers = tf_keras.layers
    ids = tf_keras.Input((3,), dtype="int32")
    table = layers.Embedding(50, 4, embeddings_regularizer="l2")
    pooled = layers.Add()([layers.GlobalAveragePooling1D()(table(ids)), MeanBag()(ids)])
    model = tf_keras.Model(ids, layers.Dense(1)(pooled))
    if not isinstance(optimizer, keras2.Adafactor):
        optimizer.take_regularizers(model)
    model.compile(optimizer, "mse")
    return model


def read_training_state(model):
    return [model.get_weights(), [variable.numpy() for variable in model.optimizer.variables]]


class Keras2Test(TestCase):
    def setUp(self):
        super().setUp()
        self.addCleanup(tf_keras.mixed_precision.set_global_policy, "float32")

    @parameterized.parameters(*OPTIMIZER_NAMES)
    def test_default_name_is_class_name(self, name):
        self.assertEqual(getattr(keras2, name)().name, name)

    @parameterized.parameters("Adam", "LazyAdam")
    def test_adaptive_epsilon_matches_keras(self, name):
        tables = []
        for optimizer_class in (getattr(keras2, name), tf_keras.optimizers.Adam):
            tables.append(table := tf.Variable([1.0]))
            optimizer = optimizer_class(0.1, epsilon=0.5, adaptive_epsilon=True)
            for _ in range(3):
                optimizer.minimize(lambda table=table: table * table, [table])
        self.assertWithinRoundingError(*tables, "float32", operation_count=64)

    def test_adaptive_epsilon_with_per_row_steps_raises_value_error(self):
        with self.assertRaisesRegex(ValueError, "adaptive_epsilon=True.*got per_row_steps=True"):
            keras2.LazyAdam(adaptive_epsilon=True, per_row_steps=True)

    def test_set_weights_assigns_last_steps(self):
        table, optimizer = tf.Variable([1.0, 1.0]), keras2.Adagrad()
        optimizer.regularize(table, tf_keras.regularizers.L2())
        optimizer.build([table])
        weights = [np.int64(7), np.float32([1, 2]), np.int64([3, 5])]
        optimizer.set_weights(weights)
        self.assertBitwiseEqual(list(optimizer.variables), weights)

    @parameterize_sampled_product(
        name=OPTIMIZER_NAMES, file_name=["model.keras", "model.h5", "checkpoint", "deferred"]
    )
    @pytest.mark.slow
    @ignore_hdf5_warning
    def test_training_resumes_bitwise_after_load(self, name, file_name):
        def make_model():
            schedule = tf_keras.optimizers.schedules.CosineDecay(0.1, 20)
            optimizer = make_optimizer(name, schedule, keras2, use_ema=True, clipnorm=1.0)
            return make_compiled_model(optimizer)

        train_on_random_ids(model := make_model())
        path = self.make_temp_path(file_name)
        if file_name in ("checkpoint", "deferred"):
            tf.train.Checkpoint(model).write(path)
            loaded = make_model()
            if file_name == "checkpoint":
                loaded.optimizer.build(loaded.trainable_variables)
            tf.train.Checkpoint(loaded).read(path).expect_partial()
        else:
            model.save(path)
            loaded = tf_keras.models.load_model(path)
        train_on_random_ids(model)
        train_on_random_ids(loaded)
        self.assertIsInstance(loaded.optimizer, getattr(keras2, name))
        self.assertBitwiseEqual(read_training_state(loaded), read_training_state(model))

    @parameterized.parameters(select_optimizer_names("LazyAdam"))
    @pytest.mark.slow
    def test_saved_model_keeps_weights_and_optimizer_config(self, name):
        """Keras 2 restores no slots from this format, for any optimizer."""
        train_on_random_ids(model := make_compiled_model(make_optimizer(name, module=keras2)))
        model.save(path := self.make_temp_path("saved_model"))
        loaded = tf_keras.models.load_model(path)
        self.assertBitwiseEqual(loaded.get_weights(), model.get_weights())
        train_on_random_ids(loaded)
        self.assertEqual(loaded.optimizer.get_config(), model.optimizer.get_config())

    @parameterize_sampled_product(
        optimizer_class=[keras2.Adagrad, keras2.Adam, keras2.LazyAdam, tf_keras.optimizers.Adagrad],
        file_name=["model.h5", "model.keras"],
    )
    @pytest.mark.slow
    @ignore_hdf5_warning
    def test_mixed_float16_model_loads_with_its_optimizer_class(self, optimizer_class, file_name):
        tf_keras.mixed_precision.set_global_policy("mixed_float16")
        model = tf_keras.Sequential(
            [tf_keras.Input((3,), dtype="int32"), MeanBag(), tf_keras.layers.Dense(1)]
        )
        model.compile(optimizer_class(), "mse")
        train_on_random_ids(model)
        model.save(path := self.make_temp_path(file_name))
        loaded = tf_keras.models.load_model(path)
        self.assertIs(type(loaded.optimizer.inner_optimizer), optimizer_class)
        self.assertBitwiseEqual(loaded.get_weights(), model.get_weights())
        train_on_random_ids(loaded)
        self.assertNotAllClose(loaded.get_weights()[0], model.get_weights()[0])

    @parameterized.parameters("model.keras", "saved_model")
    @pytest.mark.slow
    def test_loaded_model_applies_penalty_once_with_any_optimizer(self, file_name):
        table = tf_keras.layers.Embedding(1, 1, "ones", tf_keras.regularizers.L2(0.125))
        model = tf_keras.Sequential([tf_keras.Input((), dtype="int32"), table])
        optimizer = keras2.SGD(1.0)
        optimizer.take_regularizers(model)
        model.compile(optimizer, "mse", loss_weights=[0.0])
        model.train_on_batch(np.zeros(1), np.zeros(1))
        model.save(path := self.make_temp_path(file_name))
        for keeps_optimizer in (True, False):
            loaded = tf_keras.models.load_model(path)
            if not keeps_optimizer:
                loaded.compile(keras2.SGD(1.0), "mse", loss_weights=[0.0])
            loaded.train_on_batch(np.zeros(1), np.zeros(1))
            self.assertAllClose(loaded.get_weights(), [[[0.75**2]]])

    @pytest.mark.slow
    def test_later_optimizer_applies_taken_penalty_or_raises(self):
        train_on_random_ids(model := make_compiled_model(keras2.Adagrad(0.1)))
        for takes_regularizers in (False, True):
            optimizer = keras2.SGD()
            if takes_regularizers:
                optimizer.take_regularizers(model)
            model.compile(optimizer, "mse")
            train_on_random_ids(model)
            (config,) = optimizer.get_config()["regularizers"]
            self.assertAllClose(config["l2"], 0.01)
        model.compile(tf_keras.optimizers.SGD(), "mse")
        model.weights[0].regularizer = tf_keras.regularizers.L2()  # Keras 2 ignores this.
        with self.assertRaisesRegex(TypeError, "take_regularizers has removed.*embeddings"):
            train_on_random_ids(model)

    @parameterized.parameters(False, True)
    @pytest.mark.slow
    def test_loaded_subclassed_model_applies_penalty_once(self, freezes_heap):
        model, optimizer = SubclassedModel(), keras2.Adagrad(0.1)
        optimizer.take_regularizers(model)
        model.compile(optimizer, "mse")
        train_on_random_ids(model)
        model.save(path := self.make_temp_path("model.keras"))
        if freezes_heap:  # After the layers are created, and before the optimizer is built.
            if gc.get_freeze_count() == 0:
                self.addCleanup(gc.unfreeze)
            self.enter_context(mock.patch.object(SubclassedModel, "build", build_and_freeze_heap))
        loaded = tf_keras.models.load_model(path)
        train_on_random_ids(model)
        train_on_random_ids(loaded)
        self.assertEmpty(loaded.losses)
        self.assertBitwiseEqual(read_training_state(loaded), read_training_state(model))

    def test_find_embedding_layers_returns_only_owners(self):
        owner, other, unbuilt = (tf_keras.layers.Embedding(2, 1) for _ in range(3))
        owner.build([1])
        other.build([1])
        self.assertFalse(unbuilt.built)
        variables = [owner.embeddings, tf.Variable(1.0)]
        self.assertEqual(keras2_internals.find_embedding_layers(variables), [owner])

    @pytest.mark.slow
    def test_dense_table_gradient_warns_to_take_regularizers(self):
        model = SubclassedModel(2**18)
        model.compile(keras2.SGD(), "mse")
        with self.assertWarnsRegex(UserWarning, r"embeddings.*take_regularizers\(model\)"):
            train_on_random_ids(model)

    @parameterize_sampled_product(
        name=select_optimizer_names("Adafactor", "LazyAdam"), policy=["float32", "mixed_float16"]
    )
    @pytest.mark.slow
    def test_mirrored_strategy_matches_one_replica(self, name, policy):
        tf_keras.mixed_precision.set_global_policy(policy)
        options = {"global_clipnorm": 0.5, "use_ema": True, "ema_overwrite_frequency": 2}
        results = []
        for strategy in (get_mirrored_strategy(), tf.distribute.get_strategy()):
            with strategy.scope():
                model = make_compiled_model(make_optimizer(name, 0.01, keras2, **options))
                model.set_weights(
                    [
                        np.cos(np.arange(weight.size)).reshape(weight.shape) / 9
                        for weight in model.get_weights()
                    ]
                )
            fit_on_random_ids(model)
            results.append(model.get_weights())
        operation_count = 64 if policy == "float32" else 2**14
        for pair in zip(*results, strict=True):
            self.assertWithinRoundingError(*pair, "float32", operation_count=operation_count)

    def test_loss_scaling_skips_overflowed_step(self):
        table = tf.Variable([1.0, 1.0])
        optimizer = keras2.LossScaleOptimizer(keras2.SGD(1.0), initial_scale=8.0)
        for factor in (np.inf, 0.5):
            optimizer.minimize(lambda factor=factor: tf.gather(table, [1]) * factor, [table])
        self.assertAllEqual(table, [1, 0.5])

    @pytest.mark.slow
    def test_fit_fuses_embedding_bag_gradient(self):
        model = make_compiled_model(keras2.Adagrad(0.1))
        self.assertNotEmpty(run_and_get_op_types(fit_on_random_ids, model) & FUSED_GRADIENT_OPS)

    @pytest.mark.slow
    def test_tensorflow_recommenders_models_train(self):
        output = processes.run_python("-c", RECOMMENDERS_PROGRAM, TF_USE_LEGACY_KERAS="1")
        report = json.loads(output)
        self.assertLess(report["losses"][-1], report["losses"][0] / 2)
        self.assertAllClose(report["losses"], report["keras_losses"], rtol=1e-4)
        # With one replica and with two. It adds a whole-table penalty on each replica.
        self.assertAllClose(report["whole_table_gradients"], [0.25, 0.5])
        self.assertAllClose(report["lazy_gradients"], [0.25, 0.25])
