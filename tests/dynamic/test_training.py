"""Dynamic tables: training, and the rejection of unsupported optimizers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.dynamic_tables import (
    DynamicEmbeddingBag,
    DynamicTable,
    get_rows_by_key,
    make_sequential_model,
    make_train_step,
)
from tests.testing.execution_modes import KERNEL_MODES
from tests.testing.graphs import get_op_types
from tests.testing.parameters import select_pairwise_cases
from tests.testing.tensors import to_float64
from tf_sparse_ops import keras2

ALGORITHM_OPTIONS = {
    "SGD": {"momentum": 0.9},
    "Adagrad": {"initial_accumulator_value": 0.3},
    "RowwiseAdagrad": {},
    "ProximalAdagrad": {"l1_regularization_strength": 0.01},
    "Ftrl": {},
    "Adadelta": {},
    "LazyAdam": {"amsgrad": True, "per_row_steps": True},
}
BASE_OPTION_CASES = [
    {},
    {"clipnorm": 0.5},
    {"global_clipnorm": 0.5},
    {"gradient_accumulation_steps": 2},
    {"weight_decay": 0.1, "lazy_weight_decay": True},
    {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 3},
]
UNSUPPORTED_OPTIMIZERS = {
    "Keras SGD": keras.optimizers.SGD,
    "Keras Adam": keras.optimizers.Adam,
    "Keras Adafactor": keras.optimizers.Adafactor,
    "loss-scaled Keras SGD": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()),
    "tso Adafactor": tso.optimizers.Adafactor,
}
UNSUPPORTED_OPTIMIZER_PATTERN = r"tso\.optimizers"


def make_multi_optimizer(table_optimizer):
    """Returns an optimizer that applies `table_optimizer` to tables, and Adam to other weights."""
    routes = keras.optimizers.OptimizerMap(
        keras.optimizers.Adam(), {".*embeddings": table_optimizer}
    )
    return keras.optimizers.MultiOptimizer(routes)


class TrainingTest(TestCase):
    @parameterized.parameters(
        select_pairwise_cases([ALGORITHM_OPTIONS, BASE_OPTION_CASES, KERNEL_MODES, [False, True]])
    )
    @pytest.mark.slow
    def test_training_matches_fixed_table(self, name, base_options, mode, scales_loss):
        def make_optimizer():
            optimizer_class = getattr(tso.optimizers, name)
            optimizer = optimizer_class(0.1, **ALGORITHM_OPTIONS[name], **base_options)
            return tso.optimizers.LossScaleOptimizer(optimizer, 4.0) if scales_loss else optimizer

        keys = self.rng.integers(-(2**63), 2**63 - 1, 30)
        initial_rows = DynamicEmbeddingBag(5, seed=3)(keys, training=True)
        dynamic = DynamicEmbeddingBag(5, "mean", seed=3)
        fixed = tso.layers.EmbeddingBag(30, 5, "mean", weights=[initial_rows])
        train_dynamic = make_train_step(dynamic, make_optimizer(), mode)
        train_fixed = make_train_step(fixed, make_optimizer(), mode)
        for key_count in range(5, 31, 5):
            new_ids = range(key_count - 5, key_count)
            ids = np.append(self.rng.integers(0, key_count, 7), new_ids).reshape(4, 3)
            train_dynamic(tf.constant(keys[ids]))
            train_fixed(tf.constant(ids))
        self.assertBitwiseEqual(dynamic(keys), fixed.embeddings)
        accumulation_steps = base_options.get("gradient_accumulation_steps", 1)
        self.assertEqual(dynamic.table.step, 6 // accumulation_steps)
        if mode == "function":
            self.assertEqual(
                train_dynamic.experimental_get_tracing_count(),
                train_fixed.experimental_get_tracing_count(),
            )

    def test_collection_step_uses_one_fused_op_per_phase(self):
        tables = {"a": DynamicTable(2), "fixed": tso.layers.Table(9, 2), "b": DynamicTable(3)}
        features = {name: tso.layers.Feature(name) for name in tables}
        layer = tso.layers.EmbeddingBagCollection(tables, features, concatenate=True)
        train_step = make_train_step(layer, tso.optimizers.Adagrad(), "function")
        inputs = dict.fromkeys(tables, tf.constant([[1, 2]]))
        train_step(inputs)
        op_types = get_op_types(train_step.get_concrete_function(inputs))
        for op_name in ("DynamicBags", "DeferredBagsGrad", "BeginUpdate", "EndUpdate"):
            self.assertEqual(op_types.count(f"SparseOps>{op_name}"), 1)
        self.assertEqual([len(layer.tables[name]) for name in ("a", "b")], [2, 2])

    def test_new_row_accumulates_no_penalty_for_earlier_steps(self):
        layer = DynamicEmbeddingBag(1, embeddings_initializer="ones")
        optimizer = tso.optimizers.SGD(1)
        optimizer.regularize(layer.table, keras.regularizers.L2(1 / 16))
        for key in (1, 2, 2, 1):
            with tf.GradientTape() as tape:
                loss = 0 * layer(tf.constant([key]))
            optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
        expected = {1: [7 / 8 * (np.exp(-2 / 8) - 1 / 8)], 2: [7 / 8 * 7 / 8]}
        self.assertAllClose(get_rows_by_key(layer.table), expected)

    @parameterized.parameters(KERNEL_MODES)
    def test_shared_layer_sums_gradients_and_counts_one_step(self, mode):
        layer = DynamicEmbeddingBag(1, embeddings_initializer="zeros")
        inputs = [keras.Input((), dtype="int64") for _ in range(2)]
        model = keras.Model(inputs, layer(inputs[0]) + 2 * layer(inputs[1]))
        train_step = make_train_step(model, tso.optimizers.SGD(1 / np.cos(1)), mode)
        train_step([tf.constant([1, 2]), tf.constant([2, 3])])
        self.assertAllClose(get_rows_by_key(layer.table), {1: [-1], 2: [-3], 3: [-2]})
        self.assertEqual(layer.table.step, 1)

    @parameterized.parameters(1, 2)
    @pytest.mark.slow
    def test_shared_layer_trains_under_mixed_float16(self, shards):
        keras.config.set_dtype_policy("mixed_float16")
        layer = DynamicEmbeddingBag(4, shards=shards)
        inputs = [keras.Input((), dtype="int64") for _ in range(2)]
        concatenated = keras.layers.Concatenate()([layer(keys) for keys in inputs])
        model = keras.Model(inputs, keras.layers.Dense(1)(concatenated))
        model.compile(tso.optimizers.Adagrad(0.5), "mse")  # Keras adds its LossScaleOptimizer.
        keys = [np.arange(32), np.arange(32) + 100]
        callbacks = [tso.callbacks.Evict(keep=60, every=3)]
        history = model.fit(keys, np.ones(32), 8, epochs=5, callbacks=callbacks, verbose=0).history
        self.assertLess(history["loss"][-1], history["loss"][0] / 2)

    def test_second_order_and_forward_mode_gradients_match_fixed_table(self):
        rows = self.make_random_array((3, 2))
        ids = tf.constant([[0, 2, 2], [1, 0, 1]])

        def compute_derivatives(layer):
            table = layer.weights[0].value
            with tf.GradientTape() as outer_tape:
                with tf.GradientTape() as inner_tape:
                    loss = tf.sin(layer(ids))
                squared_gradient = inner_tape.gradient(loss, table).values ** 2
            with tf.autodiff.ForwardAccumulator(table, tf.constant(rows)) as accumulator:
                pooled = layer(ids)
            return to_float64(outer_tape.gradient(squared_gradient, table)), accumulator.jvp(pooled)

        dynamic = DynamicEmbeddingBag(2, "mean")
        dynamic.table.assign(range(3), rows)
        fixed = tso.layers.EmbeddingBag(3, 2, "mean", weights=[rows])
        self.assertAllClose(compute_derivatives(dynamic), compute_derivatives(fixed))

    def test_weight_gradient_is_zero_for_unknown_key(self):
        layer = DynamicEmbeddingBag(1)
        layer.table.assign([4], [[3.0]])
        weights = tf.Variable([[1.0, 1.0]])
        with tf.GradientTape() as tape:
            pooled = layer(tf.constant([[4, 5]]), weights, training=False)
        self.assertAllEqual(tape.gradient(pooled, weights), [[3, 0]])

    def test_slot_added_by_optimizer_subclass_grows_with_table(self):
        class CountingOptimizer(tso.optimizers.SGD):
            def build(self, variables):
                super().build(variables)
                self.counts = self.add_variable_from_reference(variables[0], "counts", "ones")

            def update_step(self, gradient, variable, learning_rate):
                self.counts.assign(self.counts + 1)

        optimizer = CountingOptimizer()
        train_step = make_train_step(DynamicEmbeddingBag(1), optimizer)
        train_step(tf.constant([1]))
        train_step(tf.constant([2]))
        self.assertAllEqual(optimizer.counts.numpy(), [[3], [2]])

    def test_gradient_through_while_loop_raises_value_error(self):
        layer = DynamicEmbeddingBag(1)
        layer.build()

        @tf.function
        def look_up_in_loop(keys):
            return tf.map_fn(layer, keys, fn_output_signature=tf.float32)

        with self.assertRaisesRegex(ValueError, r"tf\.while_loop"), tf.GradientTape():
            look_up_in_loop(tf.constant([[1], [2]]))

    @parameterized.parameters("stock", "xla")
    def test_training_without_kernels_raises_value_error(self, mode):
        layer = DynamicEmbeddingBag(1)
        layer.build()
        train_step = make_train_step(layer, tso.optimizers.SGD(), mode)
        with self.assertRaisesRegex(ValueError, "jit_compile=False"):
            train_step(tf.constant([1]))

    @parameterized.parameters(("mixed_float16", False), ("bfloat16", False), ("float32", True))
    @pytest.mark.slow
    def test_fit_converges_on_ragged_string_keys(self, dtype_policy, uses_multi_optimizer):
        keras.config.set_dtype_policy(dtype_policy)
        keys = keras.Input((None,), dtype="string", ragged=True)
        layer = DynamicEmbeddingBag(4, "mean")
        model = keras.Model(keys, keras.layers.Dense(1, dtype="float32")(layer(keys)))
        optimizer = tso.optimizers.LazyAdam(0.05)
        model.compile(make_multi_optimizer(optimizer) if uses_multi_optimizer else optimizer, "mse")
        words = tf.ragged.constant([[f"word {i % 8}"] * (1 + i % 3) for i in range(64)])
        # Unlike arrays, a repeated dataset needs no new iterator in each epoch.
        dataset = tf.data.Dataset.from_tensor_slices((words, np.arange(64) % 2)).batch(16).repeat()
        history = model.fit(dataset, epochs=25, steps_per_epoch=4, shuffle=False, verbose=0).history
        self.assertLess(history["loss"][-1], 0.01)
        self.assertLen(layer.table, 8)


class OptimizerSupportTest(TestCase):
    def assertFitRaisesTypeError(self, model, optimizer):
        table = model.layers[0].table
        expected_rows = get_rows_by_key(table)
        model.compile(optimizer, "mse")
        with self.assertRaisesRegex(TypeError, UNSUPPORTED_OPTIMIZER_PATTERN):
            model.fit(np.arange(4), np.ones(4), verbose=0)
        self.assertEqual(get_rows_by_key(table), expected_rows)

    @parameterized.parameters(list(UNSUPPORTED_OPTIMIZERS))
    @pytest.mark.slow
    def test_fit_rejects_unsupported_optimizer(self, name):
        model = make_sequential_model(DynamicEmbeddingBag(1))
        self.assertFitRaisesTypeError(model, UNSUPPORTED_OPTIMIZERS[name]())

    @pytest.mark.slow
    def test_fit_rejects_keras_optimizer_after_supported_optimizer(self):
        model = make_sequential_model(DynamicEmbeddingBag(1))
        model.compile(tso.optimizers.SGD(), "mse")
        model.train_on_batch(np.arange(4), np.ones(4))
        self.assertFitRaisesTypeError(model, keras.optimizers.SGD())

    @parameterized.parameters("Keras SGD", "Keras Adam", "loss-scaled Keras SGD")
    def test_eager_loop_rejects_keras_optimizer_after_supported_optimizer(self, name):
        layer = DynamicEmbeddingBag(1)
        keys = tf.constant([1, 2])
        supported_optimizer = tso.optimizers.SGD()  # Stays registered while it is referenced.
        make_train_step(layer, supported_optimizer)(keys)
        expected_weights = layer.get_weights()
        train_step = make_train_step(layer, UNSUPPORTED_OPTIMIZERS[name]())
        with self.assertRaisesRegex(TypeError, "cannot train the dynamic table .*tso.optimizers"):
            train_step(keys)
        self.assertBitwiseEqual(layer.get_weights(), expected_weights)

    @parameterized.product(
        wrap_optimizer=[keras.optimizers.LossScaleOptimizer, make_multi_optimizer],
        mode=KERNEL_MODES,
    )
    def test_keras_wrapper_around_supported_optimizer_trains_table(self, wrap_optimizer, mode):
        def train_table(optimizer, mode):
            layer = DynamicEmbeddingBag(2, seed=1)
            model = make_sequential_model(layer, keras.layers.Dense(1, kernel_initializer="ones"))
            make_train_step(model, optimizer, mode)(tf.constant([1, 2]))
            return get_rows_by_key(layer.table)

        actual = train_table(wrap_optimizer(tso.optimizers.Adagrad(0.5)), mode)
        self.assertAllClose(actual, train_table(tso.optimizers.Adagrad(0.5), "eager"))

    def test_keras2_and_v1_optimizers_raise_type_error(self):
        for optimizer in (
            tf_keras.optimizers.SGD(),
            tf_keras.optimizers.legacy.SGD(),
            tf.compat.v1.train.GradientDescentOptimizer(0.1),
        ):
            layer = DynamicEmbeddingBag(1)
            with tf.GradientTape() as tape:
                pooled = layer(tf.constant([1]))
            rows = layer.weights[0]
            gradient = tape.gradient(pooled, rows)
            with self.assertRaisesRegex(TypeError, UNSUPPORTED_OPTIMIZER_PATTERN):
                optimizer.apply_gradients([(gradient, rows)])
        with self.assertRaisesRegex(TypeError, UNSUPPORTED_OPTIMIZER_PATTERN):
            keras2.SGD().build([rows.value])

    def test_only_tso_optimizers_train_inner_tf_variable(self):
        layer = DynamicEmbeddingBag(1, embeddings_initializer="ones")
        with tf.GradientTape() as tape:
            pooled = layer(tf.constant([1]))
        rows = layer.weights[0].value
        gradients_and_variables = [(tape.gradient(pooled, rows), rows)]
        for optimizer in (
            tf_keras.optimizers.legacy.SGD(),
            tf.compat.v1.train.GradientDescentOptimizer(0.1),
        ):
            with self.assertRaisesRegex(RuntimeError, "constraint function on a sparse variable"):
                optimizer.apply_gradients(gradients_and_variables)
        tso.optimizers.SGD(0.25).apply_gradients(gradients_and_variables)
        self.assertEqual((layer.table.step, rows.numpy().tolist()), (1, [[0.75]]))

    def test_hasattr_returns_false_for_device(self):
        layer = DynamicEmbeddingBag(1)
        layer.build()
        for variable in layer.weights:
            self.assertFalse(hasattr(variable, "device"))
