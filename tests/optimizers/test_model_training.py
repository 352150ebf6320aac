"""Training, saving and resuming models with all optimizers, under Keras 3 and Keras 2."""

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from tests.testing.optimizer_base import Keras2OptimizerTestCase, Keras3OptimizerTestCase
from tests.testing.optimizers import (
    ELEMENTWISE_NAMES,
    KERAS_EQUIVALENTS,
    fit_on_random_ids,
    select_optimizer_names,
    train_on_random_ids,
)
from tests.testing.parameters import parameterize_sampled_product
from tests.testing.strategies import get_mirrored_strategy
from tests.testing.tensors import make_indexed_slices


class ModelTrainingTests(metaclass=parameterized.TestGeneratorMetaclass):
    """One subclass for each Keras version runs these tests."""

    def apply_dense_gradients(self, model):
        """Takes two steps that update every row, and so are the same for Keras's optimizers."""
        variables = model.trainable_variables
        for _ in range(2):
            gradients = [tf.sin(tf.convert_to_tensor(variable) + 1) for variable in variables]
            self.apply_gradients(model.optimizer, gradients, variables)

    def make_regularized_optimizer(self, table):
        optimizer = self.optimizer_module.SGD(0.5)
        optimizer.regularize(table, self.keras.regularizers.L2(0.25))
        optimizer.build([table])
        return optimizer

    @parameterized.parameters(
        *[(name, {}) for name in KERAS_EQUIVALENTS if name != "LazyAdam"],
        ("SGD", {"momentum": 0.5}),
        ("Adam", {"amsgrad": True}),
        ("LazyAdam", {"amsgrad": True}),
    )
    @pytest.mark.slow
    def test_training_resumes_from_slots_of_keras_optimizer(self, name, options):
        keras_model, model = self.make_model(), self.make_model()
        keras_class = getattr(self.keras.optimizers, KERAS_EQUIVALENTS[name])
        keras_model.compile(keras_class(0.05, **options), "mse")
        model.compile(getattr(self.optimizer_module, name)(0.05, **options), "mse")
        self.apply_dense_gradients(keras_model)
        keras_model.save_weights(path := self.make_temp_path("model.weights.h5"))
        model.optimizer.build(model.trainable_variables)
        model.load_weights(path)
        self.apply_dense_gradients(keras_model)
        self.apply_dense_gradients(model)
        self.assertEqual(int(model.optimizer.iterations), 4)
        self.assertAllWithinRoundingError(model.weights, keras_model.weights, "float32", 64)

    @parameterized.parameters(select_optimizer_names("LazyAdam", "Adafactor"))
    @pytest.mark.slow
    def test_steps_per_execution_with_reduce_lr_on_plateau(self, name):
        models = [self.make_model(), self.make_model()]
        for model, steps_per_execution in zip(models, (1, 3), strict=True):
            model.compile(self.make_optimizer(name), "mse", steps_per_execution=steps_per_execution)
            callback = self.keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=99)
            fit_on_random_ids(model, 3, callbacks=[callback])
            self.assertEqual(float(model.optimizer.learning_rate), 0.125 / 4)
        self.assertBitwiseEqual(*(model.weights for model in models))

    @parameterized.parameters(select_optimizer_names("LazyAdam", all_names=ELEMENTWISE_NAMES))
    @pytest.mark.slow
    def test_take_regularizers_matches_regularize_after_load(self, name):
        regularizer = self.keras.regularizers.L2(0.125)
        table = self.keras.layers.Embedding(50, 4, embeddings_regularizer=regularizer)
        reference_table = self.keras.layers.Embedding(50, 4)
        model, reference = self.make_model(table), self.make_model(reference_table)
        reference.set_weights(model.get_weights())
        model.compile(self.make_optimizer(name), "mse")
        reference.compile(self.make_optimizer(name), "mse")
        model.optimizer.take_regularizers(model)
        reference.optimizer.regularize(reference_table.embeddings, regularizer)
        self.assertEmpty(model.losses)
        # The config keeps the regularizer, for a copy that is loaded without the optimizer.
        self.assertEqual(table.get_config()["embeddings_regularizer"]["config"], {"l2": 0.125})
        train_on_random_ids(model)
        model.save(path := self.make_temp_path("model.keras"))
        train_on_random_ids(loaded := self.keras.models.load_model(path))
        for _ in range(2):
            train_on_random_ids(reference)
        self.assertBitwiseEqual(
            [loaded.weights, list(loaded.optimizer.variables)],
            [reference.weights, list(reference.optimizer.variables)],
        )
        (last_steps,) = (slot for slot in loaded.optimizer.variables if "last_step" in slot.name)
        self.assertEqual(int(tf.reduce_max(last_steps)), 10)

    @parameterize_sampled_product(
        name=["SGD", "Adagrad"], source_format=["weights", "checkpoint", "deferred_checkpoint"]
    )
    @pytest.mark.slow
    def test_regularizer_added_on_resume_has_no_missed_steps(self, name, source_format):
        source, target = self.make_model(), self.make_model()
        source.compile(getattr(self.keras.optimizers, name)(0.125), "mse")
        self.apply_dense_gradients(source)
        source.optimizer.iterations.assign(100_000)
        target.compile(getattr(self.optimizer_module, name)(0.125), "mse")
        table = target.trainable_variables[0]
        target.optimizer.regularize(table, self.keras.regularizers.L2(1e-4))
        if source_format != "deferred_checkpoint":
            target.optimizer.build(target.trainable_variables)
        if source_format == "weights":
            source.save_weights(path := self.make_temp_path("model.weights.h5"))
            target.load_weights(path)
        else:
            path = tf.train.Checkpoint(model=source).write(self.make_temp_path("checkpoint"))
            tf.train.Checkpoint(model=target).read(path).expect_partial()
        target.optimizer.build(target.trainable_variables)
        gradient = make_indexed_slices(tf.zeros([1, 4]), [40])
        self.apply_gradients(target.optimizer, [gradient], [table])
        self.assertEqual(int(target.optimizer.iterations), 100_001)
        self.assertAllClose(table.numpy(), source.trainable_variables[0].numpy(), rtol=1e-4)

    @parameterized.product(is_mirrored=[False, True], has_last_steps=[False, True])
    def test_checkpoint_resets_last_steps_only_if_it_lacks_them(self, is_mirrored, has_last_steps):
        strategy = get_mirrored_strategy() if is_mirrored else tf.distribute.get_strategy()
        with strategy.scope():
            table = self.make_variable(np.ones(2, np.float32))
            target = self.make_regularized_optimizer(table)
            if has_last_steps:
                source = self.make_regularized_optimizer(table)
                source.variables[-1].assign([3, 5])
            else:
                source = self.optimizer_module.SGD(0.5)
                source.build([table])
        source.iterations.assign(7)
        path = tf.train.Checkpoint(optimizer=source).write(self.make_temp_path("checkpoint"))
        tf.train.Checkpoint(optimizer=target).read(path).expect_partial()
        self.assertEqual(target.iterations.numpy(), 7)
        expected = [3, 5] if has_last_steps else [tf.int64.max] * 2
        self.assertAllEqual(target.variables[-1].numpy(), expected)

    def test_dependency_lookup_and_saved_model_keep_last_steps(self):
        module = tf.Module()
        module.optimizer = self.make_regularized_optimizer(tf.Variable([1.0, 1.0]))
        module.last_steps = module.optimizer.variables[-1]
        module.last_steps.assign([3, 5])
        module.optimizer._lookup_dependency("_iterations")
        tf.saved_model.save(module, path := self.make_temp_path("saved_model"))
        self.assertAllEqual(module.last_steps.numpy(), [3, 5])
        self.assertAllEqual(tf.saved_model.load(path).last_steps, [3, 5])


class Keras3ModelTrainingTest(ModelTrainingTests, Keras3OptimizerTestCase):
    pass


class Keras2ModelTrainingTest(ModelTrainingTests, Keras2OptimizerTestCase):
    pass
