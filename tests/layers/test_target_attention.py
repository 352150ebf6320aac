"""`TargetAttention` compared with stock Keras layers on a padded history."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.execution_modes import EXECUTION_MODES, KERNEL_MODES, wrap_for_mode
from tests.testing.graphs import has_custom_ops
from tests.testing.parameters import parameterize_sampled_product
from tests.testing.strategies import get_mirrored_strategy
from tests.testing.tensors import to_float64

WIDTH = 5
ID_COUNT = 30
# Histories with gaps, with no row, with all rows and with one row.
MASK = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1], [0, 0, 0, 1, 0]], bool)
LAYOUTS = ["ragged", "masked", "unmasked", "ragged_masked"]
OPTIONS = [
    {"hidden_units": (7, 3)},
    {"hidden_units": (9,), "activation": "relu", "normalize": False},
    {"hidden_units": (4, 4), "activation": "tanh"},
    {"hidden_units": (4,), "activation": "gelu"},
    {"hidden_units": (), "normalize": False},
    {"hidden_units": None},
    {"hidden_units": None, "normalize": False},
]
# The longest chain of sums, from an input through three layers to a weight's gradient.
OPERATION_COUNT = 256


class Dice(keras.layers.Layer):
    """An activation with batch statistics in a sublayer, and without a `mask` argument."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True
        self.normalization = keras.layers.BatchNormalization(dtype=self.dtype_policy)

    def build(self, input_shape):
        self.normalization.build(input_shape)

    def call(self, rows, training=None):
        return rows * keras.ops.sigmoid(self.normalization(rows, training=training))


class PaddedAttention(keras.layers.Layer):
    """The reference. It has the weights of `TargetAttention`, in the same order."""

    def __init__(self, hidden_units=(80, 40), activation="sigmoid", normalize=True, **kwargs):
        super().__init__(**kwargs)
        self.normalize = normalize
        self.dense_layers = []
        if hidden_units is not None:
            for units, function in [*((units, activation) for units in hidden_units), (1, None)]:
                self.dense_layers.append(keras.layers.Dense(units, function, dtype=self.dtype))

    def build(self, input_shape):
        shape = (None, 4 * input_shape[0][1])
        for layer in self.dense_layers:
            layer.build(shape)
            shape = (None, layer.units)

    def compute_mask(self, inputs, previous_mask=None):
        return None

    def call(self, inputs, mask=None):
        query, history = inputs
        mask = mask[1]
        query = tf.broadcast_to(query[:, None], tf.shape(history))
        scores = tf.reduce_sum(query * history, 2) / history.shape[2] ** 0.5
        if self.dense_layers:
            hidden = tf.concat([query, history, query - history, query * history], 2)
            for layer in self.dense_layers:
                hidden = layer(hidden)
            scores = hidden[:, :, 0]
        if self.normalize:
            scores = tf.nn.softmax(tf.where(mask, scores, -1e30))
        return tf.reduce_sum((scores * tf.cast(mask, scores.dtype))[:, :, None] * history, 1)


@keras.saving.register_keras_serializable("tests")
class SubclassedModel(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embedding = tso.layers.EmbeddingBag(ID_COUNT, WIDTH, None, padding_id=0)
        self.attention = tso.layers.TargetAttention((7, 3), keras.layers.PReLU())

    def call(self, inputs):
        return self.attention([self.embedding(inputs["item"]), self.embedding(inputs["history"])])


def call_with_layout(layer, layout, query, history):
    """Calls `layer` on a padded `history` that is converted to `layout`, with static shapes."""
    if layout == "unmasked":
        return layer([query, history])
    if layout == "masked":
        return layer([query, history], mask=tf.constant(MASK))
    rows = tf.reshape(history, [-1, WIDTH])
    if layout == "ragged":
        row_splits = np.cumsum([0, *MASK.sum(1)]).astype(np.int32)
        rows = tf.gather(rows, np.flatnonzero(MASK))
        return layer([query, tf.RaggedTensor.from_row_splits(rows, row_splits, validate=False)])
    history = tf.RaggedTensor.from_row_splits(rows, np.arange(5) * 5, validate=False)
    return layer([query, history], mask=history.with_values(tf.constant(MASK.ravel())))


def compute_derivatives(function, sources, order):
    """Returns the output, and the gradients of the sum of sines of the previous order's results."""
    if order == 0:
        return [function()]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        results = compute_derivatives(function, sources, order - 1)
        loss = tf.add_n([tf.reduce_sum(tf.sin(result)) for result in results])
    return [*results, *map(tf.convert_to_tensor, tape.gradient(loss, sources))]


def make_model(attention, embedding, ragged=False):
    inputs = {
        "item": keras.Input((), dtype="int64", name="item"),
        "history": keras.Input((None,), dtype="int64", ragged=ragged, name="history"),
    }
    query = embedding(inputs["item"])
    interest = attention([query, embedding(inputs["history"])])
    return keras.Model(inputs, keras.ops.sum(query * interest, 1, keepdims=True))


def make_embedding():
    return tso.layers.EmbeddingBag(
        ID_COUNT, WIDTH, None, padding_id=0, embeddings_initializer="orthogonal"
    )


def get_variables(layer):
    return [weight.value for weight in layer.weights]


class TargetAttentionTest(TestCase):
    def make_layers(self, options, dtype="float64"):
        """Returns a layer with random weights, and its float64 reference."""
        layer = tso.layers.TargetAttention(**options, dtype=dtype)
        reference = PaddedAttention(**options, dtype="float64")
        for each in (layer, reference):
            each.build([(None, WIDTH), (None, None, WIDTH)])
        layer.set_weights([self.make_random_array(w.shape, w.dtype) / 2 for w in layer.weights])
        reference.set_weights([to_float64(weight) for weight in layer.weights])
        return layer, reference

    def make_inputs(self, dtype="float64"):
        shapes = [(len(MASK), WIDTH), (*MASK.shape, WIDTH)]
        return [tf.constant(self.make_random_array(shape, dtype)) for shape in shapes]

    def make_ids(self, ragged=False):
        ids = self.rng.integers(1, ID_COUNT, MASK.shape) * MASK
        return {
            "item": tf.constant(self.rng.integers(1, ID_COUNT, len(MASK))),
            "history": tf.ragged.boolean_mask(ids, MASK) if ragged else tf.constant(ids),
        }

    def check_derivatives(self, mode, layout, options, order):
        layer, reference = self.make_layers(options)
        query, history = self.make_inputs()
        mask = tf.constant(MASK | (layout == "unmasked"))
        expected = compute_derivatives(
            lambda: reference([query, history], mask=[None, mask]),
            [query, history, *get_variables(reference)],
            order,
        )

        def compute_actual(query, history):
            return compute_derivatives(
                lambda: call_with_layout(layer, layout, query, history),
                [query, history, *get_variables(layer)],
                order,
            )

        nan_padded = tf.where(mask[:, :, None], history, np.nan)
        actual = wrap_for_mode(mode, compute_actual)(query, nan_padded)
        for left, right in zip(actual, expected, strict=True):
            self.assertWithinRoundingError(left, right, "float64", OPERATION_COUNT**order)

    @parameterize_sampled_product(layout=LAYOUTS, options=OPTIONS)
    def test_output_and_gradients_match_reference(self, layout, options):
        self.check_derivatives("eager", layout, options, order=1)

    @parameterize_sampled_product(layout=LAYOUTS, options=OPTIONS)
    def test_fallback_matches_reference(self, layout, options):
        with tso.stock_ops():
            self.check_derivatives("eager", layout, options, order=1)

    @parameterize_sampled_product(layout=LAYOUTS[::-1], mode=EXECUTION_MODES[:0:-1])
    @pytest.mark.slow
    def test_traced_function_matches_reference(self, mode, layout):
        self.check_derivatives(mode, layout, OPTIONS[0], order=1)

    @parameterize_sampled_product(mode=KERNEL_MODES, layout=LAYOUTS, options=OPTIONS)
    @pytest.mark.slow
    def test_second_order_gradients_match_reference(self, mode, layout, options):
        self.check_derivatives(mode, layout, options, order=2)

    @parameterized.parameters((OPTIONS[0],), (OPTIONS[-2],))
    @pytest.mark.slow
    def test_forward_mode_matches_reverse_mode(self, options):
        layer, _ = self.make_layers(options)
        inputs, tangents = self.make_inputs(), self.make_inputs()
        with (
            tf.autodiff.ForwardAccumulator(inputs, tangents) as accumulator,
            tf.GradientTape() as tape,
        ):
            tape.watch(inputs)
            output = call_with_layout(layer, "masked", *inputs)
        gradients = tape.gradient(output, inputs)
        expected = sum(np.vdot(*pair) for pair in zip(gradients, tangents, strict=True))
        actual = np.sum(accumulator.jvp(output))
        self.assertWithinRoundingError(actual, expected, "float64", OPERATION_COUNT)

    @parameterize_sampled_product(
        policy=["float32", "float16", "bfloat16", "mixed_float16", "mixed_bfloat16"],
        layout=["ragged", "masked"],
    )
    def test_output_is_rounded_once_in_each_dtype_policy(self, policy, layout):
        layer, reference = self.make_layers(OPTIONS[0], policy)
        inputs = self.make_inputs(layer.compute_dtype)
        expected = reference(list(map(to_float64, inputs)), mask=[None, tf.constant(MASK)])
        with tf.GradientTape() as tape:
            actual = call_with_layout(layer, layout, *inputs)
        self.assertEqual(actual.dtype, layer.compute_dtype)
        self.assertWithinRoundingError(actual, expected, layer.compute_dtype)
        for gradient in tape.gradient(actual, layer.weights):
            self.assertEqual(gradient.dtype, layer.variable_dtype)

    @parameterized.parameters(EXECUTION_MODES)
    def test_large_scores_select_one_row(self, mode):
        layer = tso.layers.TargetAttention(None)
        history = tf.constant([[[1e15], [-1e15], [2e15]], [[-1e15], [-2e15], [0.0]]])
        attend = wrap_for_mode(mode, lambda *inputs: layer(list(inputs[:2]), mask=inputs[2]))
        actual = attend(tf.fill((2, 1), 1e15), history, tf.constant([[True, True, False]] * 2))
        self.assertAllEqual(actual, history[:, 0])

    @parameterize_sampled_product(mode=EXECUTION_MODES, shape=[(0, 3), (2, 0), (2, 3)])
    def test_batch_without_rows_gives_zeros(self, mode, shape):
        layer, _ = self.make_layers(OPTIONS[0], "float32")

        def attend(query, history, mask):
            return compute_derivatives(
                lambda: layer([query, history], mask=mask), [query, *get_variables(layer)], 1
            )

        query = tf.ones((shape[0], WIDTH))
        results = wrap_for_mode(mode, attend)(
            query, tf.ones((*shape, WIDTH)), tf.zeros(shape, bool)
        )
        self.assertEqual(results[0].shape, query.shape)
        for result in results:
            self.assertFalse(np.any(result))

    def test_history_with_two_ragged_axes_requires_equal_widths(self):
        layer = tso.layers.TargetAttention(None)
        actual = layer([tf.ones((2, 2)), tf.ragged.constant([[[1.0, 2.0]], []])])
        self.assertAllEqual(actual, [[1, 2], [0, 0]])
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "history widths must equal"):
            layer([tf.ones((2, 2)), tf.ragged.constant([[[1.0, 2.0, 3.0]], [[4.0]]])])

    def test_activation_layer_is_copied_for_each_hidden_layer(self):
        activation = keras.layers.PReLU(keras.initializers.Constant(0.2))
        layer = tso.layers.TargetAttention((7, 3), activation)
        inputs = self.make_inputs("float32")
        actual = layer(inputs)
        self.assertEqual([tuple(w.shape) for w in layer.trainable_weights[6:]], [(7,), (3,)])
        reference = tso.layers.TargetAttention((7, 3), "leaky_relu")
        reference(inputs)
        reference.set_weights(layer.get_weights()[:6])
        self.assertWithinRoundingError(actual, reference(inputs), "float32")

    @parameterized.parameters("eager", "xla")
    @pytest.mark.slow
    def test_batch_statistics_of_activation_exclude_padding(self, mode):
        layer = tso.layers.TargetAttention((3,), Dice())
        query, history = self.make_inputs("float32")
        expected = layer([query, tf.ragged.boolean_mask(history, MASK)], training=True)
        attend = wrap_for_mode(mode, lambda *x: layer(list(x[:2]), mask=x[2], training=True))
        actual = attend(query, history, tf.constant(MASK))
        self.assertWithinRoundingError(actual, expected, "float32")

    @parameterized.parameters("float32", "mixed_bfloat16")
    def test_batch_without_history_rows_keeps_statistics_finite(self, policy):
        layer = tso.layers.TargetAttention((3,), Dice(dtype=policy), dtype=policy)
        query, history = self.make_inputs("float32")
        outputs = layer([query, history], mask=tf.zeros(MASK.shape, tf.bool), training=True)
        self.assertAllEqual(to_float64(outputs), np.zeros(query.shape))
        for weight in layer.weights:
            self.assertTrue(np.isfinite(weight.numpy()).all(), weight.path)

    @parameterized.product(source=["keras", "bag", "dynamic", "collection"], ragged=[False, True])
    def test_padding_of_embedding_layer_is_masked(self, source, ragged):
        if source == "collection":
            collection = tso.layers.EmbeddingBagCollection(
                {"items": tso.layers.Table(ID_COUNT, WIDTH)},
                {"history": tso.layers.Feature("items", None, 0)},
            )
            embed = lambda ids: collection({"history": ids})["history"]  # noqa: E731
        elif source == "dynamic":
            embed = tso.layers.DynamicEmbeddingBag(WIDTH, combiner=None, padding_id=0)
            embed(tf.range(1, ID_COUNT, 2, tf.int64)[None], training=True)  # Even keys are unknown.
        elif source == "keras" and not ragged:
            embed = keras.layers.Embedding(ID_COUNT, WIDTH, mask_zero=True)
        else:
            embed = make_embedding()
        layer, reference = self.make_layers(OPTIONS[0], "float32")
        inputs = [keras.Input((WIDTH,)), keras.Input((None,), dtype="int64", ragged=ragged)]
        model = keras.Model(inputs, layer([inputs[0], embed(inputs[1])]))
        query, ids = self.make_inputs("float32")[0], self.make_ids()["history"]
        actual = model([query, tf.RaggedTensor.from_tensor(ids, padding=0) if ragged else ids])
        expected = reference([query, to_float64(embed(ids))], mask=[None, tf.constant(MASK)])
        self.assertWithinRoundingError(actual, expected, "float32")
        self.assertIsNone(getattr(actual, "_keras_mask", None))

    def test_functional_model_takes_explicit_mask(self):
        layer, _ = self.make_layers(OPTIONS[0], "float32")
        inputs = [keras.Input((WIDTH,)), keras.Input((None, WIDTH)), keras.Input((None,))]
        model = keras.Model(inputs, layer(inputs[:2], mask=inputs[2]))
        query, history = self.make_inputs("float32")
        actual = model([query, history, tf.constant(MASK, tf.float32)])
        self.assertBitwiseEqual(actual, call_with_layout(layer, "masked", query, history))

    @parameterized.parameters(
        ((2, 1, 4), (2, 3, 4), None, r"query must .* \(2, 1, 4\) and history shape \(2, 3, 4\)"),
        ((2, 4), (2, 4), None, r"history must .* \(2, 4\) and history shape \(2, 4\)"),
        ((2, 4), (2, 3, 5), None, r"history must .* \(2, 4\) and history shape \(2, 3, 5\)"),
        ((1, 4), (2, 3, 4), None, r"history must .* \(1, 4\) and history shape \(2, 3, 4\)"),
        ((2, 5), (2, 3, 5), None, r"dim=4; got query shape \(2, 5\) and history shape \(2, 3, 5\)"),
        ((2, 4), (2, 3, 4), (3, 2), r"mask must .* \(3, 2\) and history shape \(2, 3, 4\)"),
    )
    def test_mismatched_static_shapes_raise(self, query_shape, history_shape, mask_shape, message):
        layer = tso.layers.TargetAttention()
        layer.build([(None, 4), (None, None, 4)])
        for make_tensor in (tf.ones, keras.KerasTensor):
            mask = mask_shape and make_tensor(mask_shape)
            with self.assertRaisesRegex(ValueError, message):
                layer([make_tensor(query_shape), make_tensor(history_shape)], mask=mask)

    @parameterized.parameters("function", "stock")
    def test_mismatched_dynamic_shapes_raise(self, mode):
        layer = tso.layers.TargetAttention(None)
        attend = wrap_for_mode(mode, lambda *inputs: layer(list(inputs[:2]), mask=inputs[2]))
        attend = attend.get_concrete_function(
            *map(tf.TensorSpec, [(None, 4), (None, None, 4), (None, None)])
        )
        error = tf.errors.InvalidArgumentError
        with self.assertRaisesRegex(error, r"query shape:\] \[1 4\] \[history shape:\] \[2 3 4\]"):
            attend(tf.ones((1, 4)), tf.ones((2, 3, 4)), tf.ones((2, 3)))
        with self.assertRaisesRegex(error, r"mask shape:\] \[2 2\] \[history shape:\] \[2 3 4\]"):
            attend(tf.ones((2, 4)), tf.ones((2, 3, 4)), tf.ones((2, 2)))

    def test_invalid_arguments_raise(self):
        for hidden_units in (8, (8, 0), "8"):
            with self.assertRaisesRegex(ValueError, "hidden_units must be a sequence"):
                tso.layers.TargetAttention(hidden_units)
        query, history = self.make_inputs("float32")
        layer = tso.layers.TargetAttention()
        with self.assertRaisesRegex(ValueError, r"inputs must be \[query, history\]"):
            layer(query)
        ragged = tf.ragged.boolean_mask(history, MASK)
        with self.assertRaisesRegex(ValueError, "mask must be ragged if and only if history is"):
            layer([query, ragged], mask=tf.constant(MASK))
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "mask row splits"):
            layer([query, ragged], mask=tf.ragged.boolean_mask(MASK[::-1], MASK[::-1]))

    @parameterized.parameters("functional", "subclassed")
    @pytest.mark.slow
    def test_reloaded_model_gives_equal_outputs(self, kind):
        ids = self.make_ids(ragged=True)
        if kind == "subclassed":
            model = SubclassedModel()
        else:
            attention = tso.layers.TargetAttention((4,), "tanh", normalize=False)
            model = make_model(attention, make_embedding(), ragged=True)
        model(ids)
        model.set_weights([self.make_random_array(weight.shape) for weight in model.weights])
        path = self.make_temp_path("model.keras")
        model.save(path)
        self.assertBitwiseEqual(keras.saving.load_model(path)(ids), model(ids))

    @parameterize_sampled_product(stock_ops=[False, True], ragged=[False, True])
    @pytest.mark.slow
    def test_export_matches_model(self, stock_ops, ragged):
        model = make_model(tso.layers.TargetAttention((7, 3)), make_embedding(), ragged)
        path = self.make_temp_path("export")
        tso.export(model, path, stock_ops)
        self.assertEqual(has_custom_ops(path), not stock_ops)
        ids = self.make_ids(ragged)
        request = dict(ids)
        if ragged:
            history = request.pop("history")
            request |= {"history_values": history.values}
            request |= {"history_row_lengths": history.row_lengths()}
        loaded = tf.saved_model.load(path)
        (actual,) = loaded.signatures["serving_default"](**request).values()
        self.assertWithinRoundingError(actual, model(ids), "float32")

    @pytest.mark.slow
    def test_training_matches_padded_model(self):
        """The label is whether the history contains the item."""
        history = self.rng.integers(1, ID_COUNT, (128, 12)) * (self.rng.random((128, 12)) < 0.7)
        ids = {"item": self.rng.integers(1, ID_COUNT, 128), "history": history}
        labels = np.any(history == ids["item"][:, None], 1).astype("float32")

        embedding = keras.layers.Embedding(ID_COUNT, WIDTH, "orthogonal", mask_zero=True)
        reference = make_model(PaddedAttention((7, 3)), embedding)
        initial_weights = reference.get_weights()

        def train_model(model, jit_compile=False):
            model.set_weights(initial_weights)
            loss = keras.losses.BinaryCrossentropy(from_logits=True)
            model.compile(keras.optimizers.SGD(1.0), loss, jit_compile=jit_compile)
            losses = model.fit(ids, labels, 32, epochs=3, shuffle=False, verbose=0).history["loss"]
            self.assertLess(losses[-1], losses[0])
            return model.get_weights()

        expected_weights = train_model(reference)
        for variant in ("default", "xla", "mirrored"):
            is_mirrored = variant == "mirrored"
            with get_mirrored_strategy().scope() if is_mirrored else contextlib.nullcontext():
                model = make_model(tso.layers.TargetAttention((7, 3)), make_embedding())
                actual_weights = train_model(model, jit_compile=variant == "xla")
            for actual, expected in zip(actual_weights, expected_weights, strict=True):
                self.assertWithinRoundingError(actual, expected, "float32", OPERATION_COUNT)
