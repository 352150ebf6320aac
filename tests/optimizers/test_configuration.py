"""Signatures, hyper-parameters and subclassing of all optimizers, under Keras 3 and Keras 2."""

import functools
import inspect

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.execution_modes import EXECUTION_MODES, wrap_for_mode
from tests.testing.optimizer_base import Keras2OptimizerTestCase, Keras3OptimizerTestCase
from tests.testing.optimizers import KERAS_EQUIVALENTS, OPTIMIZER_NAMES
from tests.testing.tensors import make_indexed_slices


def get_defaults(optimizer_class, kind=None):
    """Returns the default of each named parameter, or of each that has this `kind`."""
    return {
        name: parameter.default
        for name, parameter in inspect.signature(optimizer_class).parameters.items()
        if parameter.kind != parameter.VAR_KEYWORD and kind in (None, parameter.kind)
    }


class ConfigurationTests(metaclass=parameterized.TestGeneratorMetaclass):
    """One subclass for each Keras version runs these tests."""

    @parameterized.parameters(*OPTIMIZER_NAMES)
    def test_signature_lists_each_config_key_with_its_default(self, name):
        optimizer_class = getattr(self.optimizer_module, name)
        defaults = get_defaults(optimizer_class)
        self.assertEqual(defaults.pop("regularizers"), ())
        config = optimizer_class().get_config()
        config.pop("is_legacy_optimizer", None)
        self.assertCountEqual(defaults, config)  # This also rules out *args.
        self.assertAllClose(config["learning_rate"], defaults["learning_rate"])
        for key in defaults.keys() - {"learning_rate", "name", "jit_compile"}:
            self.assertEqual(config[key], defaults[key], key)
        for key, default in get_defaults(getattr(tso.optimizers, name)).items():
            self.assertEqual(defaults.get(key, default), default, key)

    @parameterized.parameters(*KERAS_EQUIVALENTS)
    def test_positional_parameters_match_keras(self, name):
        optimizer_class = getattr(self.optimizer_module, name)
        keras_class = getattr(self.keras.optimizers, KERAS_EQUIVALENTS[name])
        defaults = get_defaults(keras_class)
        actual = get_defaults(optimizer_class, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        self.assertEqual(list(actual.items()), list((defaults | {"name": None}).items()))

        changes = {"weight_decay": 0.5, "clipvalue": 2.0, "ema_momentum": 0.5, "name": "custom"}
        if "amsgrad" in defaults:
            changes["amsgrad"] = True
        for arguments in ([], list((defaults | changes).values())):
            expected = keras_class(*arguments).get_config()
            config = optimizer_class(*arguments).get_config()
            if not arguments:
                expected["name"] = config["name"]
                self.assertRegex(config["name"].replace("_", ""), f"(?i)^{name}[0-9]*$")
            self.assertEqual({key: config[key] for key in expected}, expected)

    @parameterized.parameters(*OPTIMIZER_NAMES)
    def test_config_round_trips(self, name):
        optimizer = self.make_optimizer(name)
        config = optimizer.get_config()
        self.assertEqual(type(optimizer).from_config(dict(config)).get_config(), config)

    @parameterized.parameters(*OPTIMIZER_NAMES)
    def test_out_of_range_hyperparameter_raises_value_error(self, name):
        optimizer_class = getattr(self.optimizer_module, name)
        config = optimizer_class().get_config()
        optional_keys = {"weight_decay", "clipnorm", "clipvalue", "loss_scale_factor"}
        cases = []
        for key, default in config.items():
            if key in optional_keys or (type(default) is float and key != "ema_momentum"):
                cases += [(key, float("nan")), (key, 1.0 if (default or 0) < 0 else -1.0)]
            if key in ("beta_1", "beta_2", "rho", "momentum", "beta_1_decay"):
                cases.append((key, 1.5))
        for key, value in cases:
            with self.assertRaisesRegex(ValueError, f"{key} must be in .*; got {value}"):
                optimizer_class(**{key: value})

    def test_warmup_init_requires_relative_step(self):
        with self.assertRaisesRegex(ValueError, "warmup_init=True.*got relative_step=False"):
            self.optimizer_module.Adafactor(relative_step=False, warmup_init=True)

    def test_assigned_hyperparameter_applies_to_next_step(self):
        table, optimizer = tf.Variable([0.0]), self.optimizer_module.SGD(1.0, momentum=0.5)
        self.apply_gradients(optimizer, [tf.ones(1)], [table])
        optimizer.momentum = 0.25
        self.apply_gradients(optimizer, [tf.zeros(1)], [table])
        self.assertAllEqual(table, [-1.25])
        self.assertEqual(optimizer.get_config()["momentum"], 0.25)

    @parameterized.parameters(*EXECUTION_MODES)
    @pytest.mark.slow
    def test_update_step_override_receives_prepared_gradient(self, mode):
        class CenteredSGD(self.optimizer_module.SGD):
            def update_step(self, gradient, *arguments):
                gradient = tf.convert_to_tensor(gradient)
                super().update_step(gradient - tf.reduce_mean(gradient), *arguments)

        slices = make_indexed_slices([1.0, 2, 1], [0, 1, 1], [2])
        for options, gradient, expected in [
            ({}, tf.constant([1.0, 3]), [2, 0]),
            ({"clipvalue": 2.0, "weight_decay": 0.5}, slices, [1, 0]),
        ]:
            table = self.make_variable(np.ones(2, np.float32))
            optimizer = CenteredSGD(1.0, **options)
            optimizer.build([table])
            run_step = functools.partial(self.apply_gradients, optimizer, [gradient], [table])
            wrap_for_mode(mode, run_step)()
            self.assertAllEqual(table.numpy(), expected)

    def test_subclass_can_add_slots_in_build(self):
        class SummingAdagrad(self.optimizer_module.Adagrad):
            def build(self, variables):
                super().build(variables)
                self.gradient_sum = self.add_variable_from_reference(variables[0], "sum")

            def update_step(self, gradient, *arguments):
                self.gradient_sum.assign_add(gradient)
                super().update_step(gradient, *arguments)

        table, optimizer = self.make_variable(np.ones(1, np.float32)), SummingAdagrad(0.5, 9.0)
        self.apply_gradients(optimizer, [tf.constant([4.0])], [table])
        self.assertAllClose([table.numpy(), optimizer.gradient_sum.numpy()], [[0.6], [4]])

    @parameterized.parameters(*EXECUTION_MODES)
    def test_weight_decay_variable_is_read_at_each_step(self, mode):
        table, weight_decay = self.make_variable(np.ones(1, np.float32)), self.make_variable(0.5)
        optimizer = self.optimizer_module.SGD(1.0, weight_decay=weight_decay)
        optimizer.build([table])
        run_step = wrap_for_mode(
            mode, lambda: self.apply_gradients(optimizer, [tf.zeros(1)], [table])
        )
        run_step()
        weight_decay.assign(0.1)
        run_step()
        self.assertAllClose(table.numpy(), [0.45])

    @parameterized.parameters(*OPTIMIZER_NAMES)
    @pytest.mark.slow
    def test_each_hyperparameter_can_be_a_variable(self, name):
        options = {"clipvalue": 0.5, "use_ema": True, "loss_scale_factor": 2.0}
        config = self.make_optimizer(name, **options).get_config()
        variables = {
            key: self.make_variable(value / 2, dtype="float64")
            for key, value in config.items()
            if type(value) is float and key not in ("learning_rate", "initial_accumulator_value")
        }
        optimizer_class = getattr(self.optimizer_module, name)
        optimizer = optimizer_class(**config | variables)
        for key, variable in variables.items():
            variable.assign(config[key])
        reloaded = optimizer_class.from_config(optimizer.get_config())
        steps = [self.make_gradients([3, 0, 3]) for _ in range(3)]
        expected = self.run_steps(optimizer_class(**config), steps)
        for candidate, mode in [(optimizer, "function"), (reloaded, "eager")]:
            actual = self.run_steps(candidate, steps, mode)
            self.assertAllWithinRoundingError(actual, expected, "float32")
        self.assertLen(reloaded.variables, len(optimizer.variables))


class Keras3ConfigurationTest(ConfigurationTests, Keras3OptimizerTestCase):
    pass


class Keras2ConfigurationTest(ConfigurationTests, Keras2OptimizerTestCase):
    pass
