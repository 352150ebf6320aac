"""The `DotInteraction` and `FactorizationMachine` layers, alone and in models."""

import collections
import contextlib

import keras
import keras_rs
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.execution_modes import wrap_for_mode
from tests.testing.graphs import get_op_types, has_custom_ops
from tests.testing.strategies import get_mirrored_strategy

LAYER_CLASSES = [tso.layers.DotInteraction, tso.layers.FactorizationMachine]
INPUTS = {
    "numbers": np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4),
    "user": np.array([1, 2, 3, 1]),
    "history": np.array([[1, 2, 0], [3, 0, 0], [0, 0, 0], [4, 5, 6]]),
}
LABELS = np.array([[1], [0], [2], [-1]], np.float32)


@keras.saving.register_keras_serializable("interaction_tests")
class RankingModel(keras.Model):
    """Combines a dense feature, a pooled feature and a masked sequence."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.collection = tso.layers.EmbeddingBagCollection(
            {"items": tso.layers.Table(8, 4, keras.initializers.RandomNormal(stddev=0.5, seed=1))},
            {
                "user": tso.layers.Feature("items"),
                "history": tso.layers.Feature("items", combiner=None, padding_id=0),
            },
        )
        self.dot = tso.layers.DotInteraction(self_interaction=True)
        self.machine = tso.layers.FactorizationMachine(reduce_sum=False)
        self.concatenate = keras.layers.Concatenate()
        self.head = keras.layers.Dense(1, kernel_initializer=keras.initializers.HeNormal(seed=2))

    def call(self, inputs):
        features = [inputs["numbers"], self.collection(inputs)]
        return self.head(self.concatenate([self.dot(features), self.machine(features)]))


def make_model(kind="functional"):
    model = RankingModel()
    if kind == "subclassed":
        model(INPUTS)
        return model
    inputs = {
        name: keras.Input(x.shape[1:], dtype=x.dtype.name, name=name) for name, x in INPUTS.items()
    }
    return keras.Model(inputs, model.call(inputs))


@pytest.mark.filterwarnings("error::UserWarning")
class LayerTest(TestCase):
    @parameterized.product(self_interaction=[False, True], skip_gather=[False, True])
    def test_dot_interaction_matches_keras_rs(self, **options):
        # Products of small integers are exact in any order of summation.
        inputs = [tf.constant(self.rng.integers(-9, 9, (3, 5)), tf.float32) for _ in range(11)]
        layer, stock_layer = (x.layers.DotInteraction(**options) for x in (tso, keras_rs))
        self.assertAllEqual(layer(inputs), stock_layer(inputs))
        shapes = [(None, 5)] * 11
        self.assertEqual(
            layer.compute_output_shape(shapes), stock_layer.compute_output_shape(shapes)
        )
        self.assertEqual(layer.get_config().keys(), stock_layer.get_config().keys())

    @parameterized.product(
        layer_class=LAYER_CLASSES,
        policy=["float64", "float16", "bfloat16", "mixed_float16", "mixed_bfloat16"],
    )
    def test_output_has_compute_dtype(self, layer_class, policy):
        layer = layer_class(dtype=policy)
        inputs = [self.rng.integers(-2, 3, (2, 4)).astype(x) for x in ("float16", "float64")]
        output = layer(inputs)
        self.assertEqual(output.dtype, layer.compute_dtype)
        self.assertAllEqual(tf.cast(output, tf.float32), layer_class()(inputs))
        self.assertEqual(layer(keras.Input((3, 4))).dtype, layer.compute_dtype)

    def test_symbolic_output_has_static_shape(self):
        fixed, variable = keras.Input((3, 4), batch_size=2), keras.Input((None, 4))
        self.assertEqual(tso.layers.DotInteraction()(fixed).shape, (2, 3))
        self.assertEqual(tso.layers.DotInteraction()([variable, fixed]).shape, (2, None))
        self.assertEqual(tso.layers.FactorizationMachine()(variable).shape, (None, 1))
        self.assertEqual(tso.layers.FactorizationMachine(False)({"a": variable}).shape, (None, 4))

    @parameterized.parameters(*LAYER_CLASSES)
    def test_mismatch_names_input_and_shapes(self, layer_class):
        inputs = [keras.Input((4,)), {"city": keras.Input((2, 5))}]
        message = r"inputs\[1\]\['city'\] .*\(None, 2, 5\) and \(None, 4\)"
        with self.assertRaisesRegex(ValueError, message):
            layer_class()(inputs)

    @parameterized.parameters(*LAYER_CLASSES)
    def test_masked_features_count_as_zeros(self, layer_class):
        embedding = keras.layers.Embedding(8, 4, mask_zero=True)
        for ids in (INPUTS["history"], INPUTS["history"][:, 0]):
            with tf.GradientTape() as tape:
                rows = embedding(ids)
                output = layer_class()([INPUTS["numbers"], rows])
            zeroed_rows = rows.numpy() * (ids != 0)[..., None]
            self.assertAllEqual(output, layer_class()([INPUTS["numbers"], zeroed_rows]))
            self.assertIsNone(getattr(output, "_keras_mask", None))
            gradient = tf.convert_to_tensor(tape.gradient(output, embedding.embeddings))
            self.assertAllEqual(gradient[0], np.zeros(4))

    @parameterized.parameters(*LAYER_CLASSES)
    def test_sequential_model_applies_mask(self, layer_class):
        embedding = keras.layers.Embedding(8, 4, "ones", mask_zero=True)
        model = keras.Sequential([keras.Input((3,), dtype="int64"), embedding, layer_class()])
        self.assertAllEqual(tf.reduce_sum(model(INPUTS["history"]), 1), [4, 0, 0, 12])

    def test_invalid_mask_raises_value_error(self):
        layer, x = tso.layers.FactorizationMachine(), tf.ones([2, 3, 4])
        with self.assertRaisesRegex(ValueError, r"mask of inputs .*\(2, 4\) and \(2, 3, 4\)"):
            layer(x, mask=tf.ones([2, 4], tf.bool))
        with self.assertRaisesRegex(ValueError, r"mask must have one entry.*inputs\[1\]"):
            layer([x, x], mask=tf.ones([2, 3], tf.bool))

    def test_dict_order_survives_saving(self):
        inputs = [keras.Input((2,)) for _ in range(3)]
        layer = tso.layers.DotInteraction(skip_gather=True)
        model = keras.Model(inputs, layer(collections.OrderedDict(zip("cab", inputs, strict=True))))
        path = self.make_temp_path("model.keras")
        model.save(path)
        c, a, b = self.make_random_array((3, 4, 2))
        for actual_model in (model, keras.saving.load_model(path)):
            self.assertAllEqual(actual_model([c, a, b]), layer([a, b, c]))

    def test_fallback_has_four_ops_on_features(self):
        function = wrap_for_mode("stock", tso.layers.DotInteraction())
        op_types = get_op_types(function.get_concrete_function([tf.TensorSpec([None, 4])] * 3))
        shape_op_types = {"Placeholder", "Const", "Identity", "Shape", "StridedSlice"}
        self.assertEqual(
            set(op_types) - shape_op_types, {"Pack", "BatchMatMulV2", "Reshape", "GatherV2"}
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
class ModelTest(TestCase):
    def train_model(self, kind="functional", strategy=None, jit_compile=False):
        """Returns the weights after three steps."""
        with strategy.scope() if strategy else contextlib.nullcontext():
            model = make_model(kind)
            model.compile(tso.optimizers.SGD(0.01), "mse", jit_compile=jit_compile)
        model.fit(
            tf.data.Dataset.from_tensors((INPUTS, LABELS)).repeat(3), shuffle=False, verbose=0
        )
        return model.get_weights()

    def test_training_is_equal_in_each_context(self):
        expected = self.train_model()
        self.assertNotAllClose(expected[0], make_model().get_weights()[0])
        for options in (
            {"kind": "subclassed"},
            {"jit_compile": True},
            {"strategy": get_mirrored_strategy()},
        ):
            for actual, weight in zip(self.train_model(**options), expected, strict=True):
                self.assertWithinRoundingError(actual, weight, "float32")

    @parameterized.parameters(("functional", "mixed_bfloat16"), ("subclassed", "mixed_float16"))
    def test_trained_model_reloads(self, kind, policy):
        keras.config.set_dtype_policy(policy)
        model = make_model(kind)
        model.compile(tso.optimizers.SGD(0.01), "mse")
        model.train_on_batch(INPUTS, LABELS)
        path = self.make_temp_path("model.keras")
        model.save(path)
        self.assertBitwiseEqual(keras.saving.load_model(path)(INPUTS), model(INPUTS))

    @parameterized.parameters(False, True)
    def test_export_matches_model(self, stock_ops):
        model, path = make_model(), self.make_temp_path("export")
        tso.export(model, path, stock_ops=stock_ops)
        self.assertEqual(has_custom_ops(path), not stock_ops)
        signature = tf.saved_model.load(path).signatures["serving_default"]
        (actual,) = signature(**tf.nest.map_structure(tf.constant, INPUTS)).values()
        self.assertWithinRoundingError(actual, model(INPUTS), "float32")
