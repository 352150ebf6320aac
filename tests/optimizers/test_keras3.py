"""Optimizer features that only Keras 3 has."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.execution_modes import EXECUTION_MODES, wrap_for_mode
from tests.testing.optimizer_base import Keras3OptimizerTestCase
from tests.testing.optimizers import (
    BASE_OPTIONS,
    TABLE_SHAPE,
    fit_on_random_ids,
    make_optimizer,
    select_optimizer_names,
    train_on_random_ids,
)
from tests.testing.parameters import parameterize_sampled_product
from tests.testing.tensors import get_epsilon, make_indexed_slices, to_float64


class Keras3Test(Keras3OptimizerTestCase):
    def test_apply_with_mismatched_arguments_raises_value_error(self):
        optimizer, table, gradient = tso.optimizers.SGD(), tf.Variable([1.0]), tf.ones(1)
        with self.assertRaisesRegex(ValueError, "got trainable_variables=None"):
            optimizer.apply([gradient])
        with self.assertRaisesRegex(ValueError, r"len\(grads\) = 2 .*_variables\) = 1"):
            optimizer.apply([gradient, gradient], [table])

    @parameterized.parameters(*EXECUTION_MODES)
    @pytest.mark.slow
    def test_accumulation_updates_row_whose_gradients_sum_to_zero(self, mode):
        table = tf.Variable(tf.zeros(3))
        optimizer = tso.optimizers.SGD(1.0, momentum=0.5, gradient_accumulation_steps=2)
        optimizer.build([table])
        run_step = wrap_for_mode(mode, lambda gradient: optimizer.apply([gradient], [table]))
        for values, ids in [([1, 1], [0, 1])] * 2 + [([1, -1], [0, 0]), ([0, 0], [2, 2])]:
            run_step(make_indexed_slices(np.float32(values), ids))
        self.assertAllEqual(table, [-1.5, -1, 0])

    @parameterize_sampled_product(
        name=select_optimizer_names("LazyAdam", "Adafactor"),
        wrapper_module=[keras.optimizers, tso.optimizers],
    )
    @pytest.mark.slow
    def test_loss_scaling_skips_overflow_and_unscales(self, name, wrapper_module):
        gradients = self.make_gradients([1, 1, 2], "float32")
        overflowed = self.make_gradients([1], "float32")
        overflowed[0] = make_indexed_slices([[0, np.inf, 0, 0, 0]], [1], TABLE_SHAPE)
        slices, vector, scalar = gradients
        scale = 4  # Half of `initial_scale`, after the overflow.
        scaled_slices = make_indexed_slices(slices.values * scale, slices.indices, TABLE_SHAPE)
        scaled = [scaled_slices, vector * scale, scalar * scale]
        optimizer = wrapper_module.LossScaleOptimizer(
            make_optimizer(name, clipnorm=2.0), initial_scale=8.0
        )
        actual = self.run_steps(optimizer, [overflowed, scaled], "function", "float32")
        expected = self.run_steps(make_optimizer(name, clipnorm=2.0), [gradients], dtype="float32")
        self.assertBitwiseEqual(actual, expected)

    @parameterized.parameters(*(key for key in BASE_OPTIONS if key not in ("accumulation", "ema")))
    @pytest.mark.slow
    def test_step_creates_no_table_sized_tensor(self, options_key):
        table = keras.Variable(np.ones((1000, 4), np.float32))
        inner_optimizer = make_optimizer("LazyAdam", **BASE_OPTIONS[options_key])
        optimizer = tso.optimizers.LossScaleOptimizer(inner_optimizer)
        optimizer.build([table])

        @tf.function(autograph=False)
        def run_step(values, indices):
            optimizer.apply([make_indexed_slices(values, indices, table.shape)], [table])

        graph = run_step.get_concrete_function(tf.ones([3, 4]), tf.ones(3, tf.int32)).graph
        branches = [function.graph for function in graph._functions.values() if function.graph]
        ops = [op for subgraph in (graph, *branches) for op in subgraph.get_operations()]
        self.assertEqual([op.type for op in ops].count("SparseOps>ApplyUpdates"), 1)
        row_counts = [tensor.shape[0] for op in ops for tensor in op.outputs if tensor.shape.rank]
        self.assertNotIn(1000, row_counts)

    @parameterized.parameters(select_optimizer_names("AdamW", "LazyAdam", "Adafactor"))
    @pytest.mark.slow
    def test_training_resumes_bitwise_from_each_format(self, name):
        def make_compiled_model(builds_optimizer=True):
            model = self.make_model(keras.layers.Embedding(50, 4, dtype="bfloat16"))
            schedule = keras.optimizers.schedules.CosineDecay(0.1, 20)
            optimizer = make_optimizer(name, schedule, gradient_accumulation_steps=3, use_ema=True)
            model.compile(optimizer, "mse")
            if builds_optimizer:
                optimizer.build(model.trainable_variables)
            return model

        def make_checkpoint(model):
            return tf.train.Checkpoint(model=model, optimizer=model.optimizer)

        model = make_compiled_model()
        train_on_random_ids(model)  # After five steps, two gradients are accumulated.
        model.save(model_path := self.make_temp_path("model.keras"))
        model.save_weights(weights_path := self.make_temp_path("model.weights.h5"))
        checkpoint_path = make_checkpoint(model).write(self.make_temp_path("checkpoint"))
        train_on_random_ids(model)

        from_weights = make_compiled_model()
        from_weights.load_weights(weights_path)
        from_checkpoint = [make_compiled_model(), make_compiled_model(builds_optimizer=False)]
        for loaded in from_checkpoint:
            make_checkpoint(loaded).read(checkpoint_path).expect_partial()
        for loaded in (keras.models.load_model(model_path), from_weights, *from_checkpoint):
            train_on_random_ids(loaded)
            self.assertBitwiseEqual(
                [loaded.weights, loaded.optimizer.variables],
                [model.weights, model.optimizer.variables],
            )

    @parameterize_sampled_product(
        name=select_optimizer_names("SGD", "Adagrad", "LazyAdam", "Adafactor"),
        case=[
            ("mixed_float16", None),
            ("mixed_float16", "LossScaleOptimizer"),
            ("mixed_bfloat16", None),
            ("float32", "MultiOptimizer"),
        ],
    )
    @pytest.mark.slow
    def test_trains_and_saves_with_dtype_policy_and_wrapper(self, name, case):
        policy, wrapper_name = case
        optimizer = make_optimizer(name, 2.0 if name == "Adadelta" else 0.05)
        keras.config.set_dtype_policy(policy)
        if wrapper_name == "LossScaleOptimizer":
            optimizer = tso.optimizers.LossScaleOptimizer(optimizer)
        elif wrapper_name == "MultiOptimizer":
            optimizer_map = keras.optimizers.OptimizerMap(
                keras.optimizers.Adam(), {".*table.*": optimizer}
            )
            optimizer = keras.optimizers.MultiOptimizer(optimizer_map)
        model = self.make_model()
        model.compile(optimizer, "mse")
        losses = fit_on_random_ids(model, 12).history["loss"]
        self.assertLess(losses[-1], 0.8 * losses[0])
        model.save(path := self.make_temp_path("model.keras"))
        loaded = keras.models.load_model(path)
        self.assertBitwiseEqual(loaded.optimizer.variables, model.optimizer.variables)

    @parameterize_sampled_product(dtype=["bfloat16", "float16"], swap_on_epoch=[False, True])
    @pytest.mark.slow
    def test_swap_ema_weights_swaps_half_precision_table(self, dtype, swap_on_epoch):
        model = self.make_model(keras.layers.Embedding(50, 4, dtype=dtype))
        model.compile(make_optimizer("SGD", use_ema=True, ema_momentum=0.5), "mse")
        snapshots = []

        def record_snapshot(logs):
            average = next(slot for slot in model.optimizer.variables if "average" in slot.name)
            snapshots.append([to_float64(model.weights[0]), to_float64(average)])

        callbacks = [
            keras.callbacks.LambdaCallback(on_test_begin=record_snapshot),
            keras.callbacks.SwapEMAWeights(swap_on_epoch),
            keras.callbacks.LambdaCallback(on_test_begin=record_snapshot),
        ]
        fit_on_random_ids(model, validation_split=0.2, callbacks=callbacks)
        before, swapped = snapshots
        bound = 2 * get_epsilon(dtype) * np.max(np.abs(before))
        self.assertWithinBound(swapped, before[::-1], bound)
