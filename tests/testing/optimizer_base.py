"""Base classes that run one optimizer test under Keras 3 and under Keras 2."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.execution_modes import wrap_for_mode
from tests.testing.optimizers import TABLE_SHAPE, make_optimizer
from tests.testing.tensors import make_indexed_slices
from tf_sparse_ops import keras2


class OptimizerTestCase(TestCase):
    """Helpers that do not depend on the Keras version.

    A subclass sets the modules `keras` and `optimizer_module`, and defines `make_variable`,
    `filter_supported_options` and `assertReportsMissingGradients`.
    """

    def make_optimizer(self, name, learning_rate=0.125, **options):
        return make_optimizer(
            name, learning_rate, self.optimizer_module, **self.filter_supported_options(options)
        )

    def apply_gradients(self, optimizer, gradients, variables):
        optimizer.apply_gradients(zip(gradients, variables, strict=True))

    def make_model(self, table=None):
        """Returns a model that looks up `table` twice, so that its gradient has two parts."""
        layers = self.keras.layers
        self.keras.utils.set_random_seed(0)
        ids = self.keras.Input((3,), dtype="int32")
        table = table or layers.Embedding(50, 4, name="table")
        pooled = layers.Add()([layers.GlobalAveragePooling1D()(table(ids)), table(ids[:, 0])])
        return self.keras.Model(ids, layers.Dense(1)(pooled))

    def run_steps(
        self, optimizer, steps, mode="eager", dtype="float64", shapes=(TABLE_SHAPE, (5,), ())
    ):
        """Returns the variables after each list of gradients in `steps` has been applied."""
        rng = np.random.default_rng(1)
        variables = [self.make_variable(rng.normal(size=shape), dtype=dtype) for shape in shapes]
        optimizer.build(variables)
        run_step = wrap_for_mode(
            mode, lambda gradients: self.apply_gradients(optimizer, gradients, variables)
        )
        for gradients in steps:
            run_step(gradients)
        optimizer.finalize_variable_values(variables)
        return variables

    def make_gradients(self, ids, dtype="float64"):
        """Returns gradients for a table, a vector and a scalar. `ids=None` gives dense ones."""
        if ids is None:
            table_gradient = tf.constant(self.make_random_array(TABLE_SHAPE, dtype))
        else:
            values = self.make_random_array((len(ids), TABLE_SHAPE[1]), dtype)
            table_gradient = make_indexed_slices(values, ids, TABLE_SHAPE)
        return [
            table_gradient,
            tf.constant(self.make_random_array(5, dtype)),
            tf.constant(self.make_random_array((), dtype)),
        ]

    def assertAllWithinRoundingError(self, actual, expected, dtype, operation_count=16):
        """Applies `assertWithinRoundingError` to each pair from two sequences of equal length."""
        for pair in zip(actual, expected, strict=True):
            self.assertWithinRoundingError(*pair, dtype, operation_count=operation_count)


class Keras3OptimizerTestCase(OptimizerTestCase):
    keras = keras
    optimizer_module = tso.optimizers

    def make_variable(self, value, constraint=None, **options):
        variable = keras.Variable(value, **options)
        variable.constraint = constraint
        return variable

    def filter_supported_options(self, options):
        return options

    def assertReportsMissingGradients(self):
        return self.assertWarnsRegex(UserWarning, "Gradients do not exist")


class Keras2OptimizerTestCase(OptimizerTestCase):
    keras = tf_keras
    optimizer_module = keras2

    def make_variable(self, value, dtype=None, **options):
        return tf.Variable(tf.cast(value, dtype) if dtype else value, **options)

    def filter_supported_options(self, options):
        unsupported = ("loss_scale_factor", "gradient_accumulation_steps")
        return {name: value for name, value in options.items() if name not in unsupported}

    def assertReportsMissingGradients(self):
        return self.assertLogs("tensorflow", "WARNING")
