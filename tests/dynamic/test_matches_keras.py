"""Compares a dynamic table with `IntegerLookup` and `Embedding`, on batches with unknown keys."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.dynamic_tables import DynamicEmbeddingBag, DynamicTable, make_sequential_model
from tests.testing.parameters import ALL_CASES, parameterize_sampled_product

VOCABULARY = [10, 20, 30, 40]
UNKNOWN = 99
PADDING = -1
# The third example has only unknown keys.
KEYS = np.array([[10, UNKNOWN, 20], [30, 40, PADDING], [UNKNOWN, 77, 78], [40, PADDING, PADDING]])
TARGETS = np.array([0.0, 1.0, 1.0, 0.0])
ROW_WIDTH = 4


def make_merge_head(layer):
    return lambda rows: layer([rows, layers.Dense(ROW_WIDTH, activation="tanh")(rows)])


def make_attention_head(layer):
    return lambda rows: layer([rows, rows])


def apply_masked_softmax(rows):
    sum_columns = layers.Lambda(lambda x: keras.ops.sum(x, -1), mask=lambda _, mask: mask)
    return layers.Softmax()(sum_columns(rows))


# Each value is a factory of a function that takes masked rows of shape [batch_size, 3, ROW_WIDTH].
MASK_CONSUMERS = {
    "average pooling": layers.GlobalAveragePooling1D,
    "max pooling": layers.GlobalMaxPooling1D,
    "SimpleRNN": lambda: layers.SimpleRNN(2),
    "GRU": lambda: layers.GRU(2),
    "LSTM": lambda: layers.Bidirectional(layers.LSTM(2, return_sequences=True)),
    "TimeDistributed": lambda: layers.TimeDistributed(layers.Dense(2)),
    "Attention": lambda: make_attention_head(layers.Attention()),
    "AdditiveAttention": lambda: make_attention_head(layers.AdditiveAttention()),
    "MultiHeadAttention": lambda: lambda rows: layers.MultiHeadAttention(2, 2)(rows, rows),
    "GroupQueryAttention": lambda: lambda rows: layers.GroupQueryAttention(2, 2, 1)(rows, rows),
    "BatchNormalization": layers.BatchNormalization,
    "GroupNormalization": lambda: layers.GroupNormalization(2),
    "LayerNormalization": layers.LayerNormalization,
    "Softmax": lambda: apply_masked_softmax,
    **{
        name: lambda name=name: make_merge_head(getattr(layers, name)())
        for name in ("Add", "Average", "Concatenate", "Maximum", "Multiply", "Subtract")
    },
}


def make_dynamic_lookup(rows, layer_type, padding_id):
    """Returns a function that looks up keys in a frozen table with `rows` for `VOCABULARY`."""
    if layer_type == "collection":
        tables = {"t": DynamicTable(ROW_WIDTH, shards=2)}
        features = {"f": tso.layers.Feature("t", None, padding_id)}
        collection = tso.layers.EmbeddingBagCollection(tables, features)
        collection.build()
        table = collection.tables["t"]

        def look_up_keys(keys):
            return collection({"f": keys})["f"]
    else:
        look_up_keys = DynamicEmbeddingBag(ROW_WIDTH, None, padding_id)
        table = look_up_keys.table
    table.assign(VOCABULARY, rows)
    table.trainable = False
    return look_up_keys


def make_keras_lookup(rows, padding_id):
    """Returns the equivalent of `make_dynamic_lookup` that uses only Keras layers."""
    has_padding = padding_id is not None
    integer_lookup = layers.IntegerLookup(
        vocabulary=VOCABULARY, mask_token=padding_id, oov_token=-2
    )
    reserved_row_count = 2 if has_padding else 1  # Zero rows for padding and for unknown keys.
    weights = np.pad(rows, [(reserved_row_count, 0), (0, 0)])
    embedding = layers.Embedding(*weights.shape, mask_zero=has_padding, weights=[weights])
    embedding.trainable = False
    return lambda keys: embedding(integer_lookup(keys))


def make_model_pair(make_head, layer_type, padding_id, sequence_length):
    """Returns a model with a dynamic table, and an equivalent model of Keras layers."""
    rows = np.random.default_rng(0).normal(size=(len(VOCABULARY), ROW_WIDTH))
    lookups = make_dynamic_lookup(rows, layer_type, padding_id), make_keras_lookup(rows, padding_id)
    models = []
    for look_up_keys in lookups:
        keras.utils.set_random_seed(0)
        keys = keras.Input((sequence_length,), dtype="int64")
        models.append(keras.Model(keys, make_head()(look_up_keys(keys))))
    return models


def make_metrics():
    names = "MeanSquaredError", "MeanAbsoluteError", "AUC", "BinaryAccuracy", "Precision"
    return [getattr(keras.metrics, name)(name=name) for name in names]


def make_callback(name, directory):
    callbacks = keras.callbacks
    # The loss decreases, so the first epoch is the best.
    monitor = {"monitor": "val_loss", "mode": "max"}
    factories = {
        "EarlyStopping": lambda: callbacks.EarlyStopping(
            restore_best_weights=True, patience=1, **monitor
        ),
        "ModelCheckpoint": lambda: callbacks.ModelCheckpoint(f"{directory}/m.keras", **monitor),
        "BackupAndRestore": lambda: callbacks.BackupAndRestore(directory, save_freq=1),
        "SwapEMAWeights": lambda: callbacks.SwapEMAWeights(swap_on_epoch=True),
        "ReduceLROnPlateau": lambda: callbacks.ReduceLROnPlateau(patience=1, **monitor),
        "TensorBoard": lambda: callbacks.TensorBoard(
            directory, histogram_freq=1, write_graph=False, write_images=True
        ),
        "TerminateOnNaN": callbacks.TerminateOnNaN,
    }
    return factories[name]()


class MaskTest(TestCase):
    @parameterize_sampled_product(
        name=MASK_CONSUMERS, layer_type=["layer", "collection"], padding_id=[None, PADDING]
    )
    @pytest.mark.slow
    @pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
    def test_mask_consumer_output_matches_keras(self, name, layer_type, padding_id):
        models = make_model_pair(MASK_CONSUMERS[name], layer_type, padding_id, sequence_length=3)
        actual, expected = (model(KEYS, training=True) for model in models)
        self.assertTrue(np.isfinite(actual).all())
        self.assertAllClose(actual, expected)

    @parameterize_sampled_product(
        loss=["mse", "mae", "huber", "binary_crossentropy"],
        padding_id=[None, PADDING],
        is_weighted=[False, True],
    )
    @pytest.mark.slow
    def test_evaluate_matches_keras_and_predictions(self, loss, padding_id, is_weighted):
        keys, targets = KEYS[:, :1], TARGETS[:, None, None]
        weights = np.array([[1.0], [2], [3], [4]]) if is_weighted else None
        models = make_model_pair(
            lambda: layers.Dense(1, "sigmoid"), "layer", padding_id, sequence_length=1
        )
        results = []
        for model in models:
            model.compile(loss=loss, weighted_metrics=make_metrics(), run_eagerly=not ALL_CASES)
            result = model.test_on_batch(keys, targets, weights, return_dict=True)
            predictions = model.predict_on_batch(keys)
            expected = {
                metric.name: metric(targets, predictions, weights) for metric in make_metrics()
            }
            losses = keras.losses.get(loss)(targets, predictions)
            expected["loss"] = keras.ops.mean(losses * weights if is_weighted else losses)
            self.assertAllClose(result, expected)
            results.append(result)
        self.assertAllClose(*results)

    def test_evaluate_includes_example_with_only_unknown_keys(self):
        layer = DynamicEmbeddingBag(1, None)
        layer.table.assign([1], [[0.0]])
        model = make_sequential_model(layer, layers.Dense(1), key_shape=(1,))
        model.compile(loss="mse")
        self.assertEqual(model.evaluate(np.array([[1], [2]]), np.array([0, 100]), verbose=0), 5000)

    def test_multiply_treats_unknown_key_as_zeros(self):
        users, items = DynamicEmbeddingBag(1, None), DynamicEmbeddingBag(1, None)
        items.table.assign([1], [[0.5]])
        keys = keras.Input((1,), dtype="int64")
        model = keras.Model(keys, layers.Multiply()([users(keys), items(keys)]))
        self.assertAllEqual(model(np.array([[1]])), [[[0]]])

    @pytest.mark.slow
    def test_sequence_of_unadmitted_keys_trains_without_nan(self):
        lookup = DynamicEmbeddingBag(2, None, min_count=3)
        head = [layers.GlobalAveragePooling1D(), layers.Dense(1)]
        model = keras.Sequential([keras.Input((2,), dtype="string"), lookup, *head])
        model.compile(tso.optimizers.Adagrad(0.1), "mse")
        model.fit(tf.constant([["a", "a"], ["a", "b"], ["rare", "word"]]), np.ones(3), verbose=0)
        self.assertTrue(all(np.isfinite(weight).all() for weight in model.get_weights()))


@pytest.mark.slow
class CallbackTest(TestCase):
    def fit_and_predict(self, lookup_layers, callback_name, run_eagerly):
        """Trains on keys in `VOCABULARY`, and validates and predicts on unknown keys too."""
        keys = np.array([[10, 20, PADDING], [30, 40, 10], [20, 20, 40], [30, 10, PADDING]])
        head = [layers.GlobalAveragePooling1D(), layers.Dense(1, kernel_initializer="ones")]
        model = make_sequential_model(*lookup_layers, *head, key_shape=(3,))
        optimizer = tso.optimizers.Adagrad(0.1, use_ema=True, ema_momentum=0.5)
        model.compile(optimizer, "mse", run_eagerly=run_eagerly)
        history = model.fit(
            tf.data.Dataset.from_tensors((keys, TARGETS)),
            validation_data=tf.data.Dataset.from_tensors((KEYS, TARGETS)),
            callbacks=[make_callback(callback_name, self.make_temp_path(""))],
            epochs=3,
            shuffle=False,
            verbose=0,
        )
        return history.history, model.predict_on_batch(KEYS)

    # The first two callbacks replace the weights that traced functions read, so they use graphs.
    @parameterized.parameters(
        ("EarlyStopping", True),
        ("SwapEMAWeights", True),
        ("ModelCheckpoint", ALL_CASES),
        ("BackupAndRestore", ALL_CASES),
        ("ReduceLROnPlateau", ALL_CASES),
        ("TensorBoard", ALL_CASES),
        ("TerminateOnNaN", ALL_CASES),
    )
    def test_fit_with_callback_matches_keras(self, callback_name, uses_graph):
        dynamic_layer = DynamicEmbeddingBag(
            ROW_WIDTH, None, PADDING, embeddings_initializer="zeros"
        )
        keras_layers = [
            layers.IntegerLookup(vocabulary=VOCABULARY, mask_token=PADDING, oov_token=-2),
            layers.Embedding(6, ROW_WIDTH, "zeros", mask_zero=True),
        ]
        actual = self.fit_and_predict([dynamic_layer], callback_name, run_eagerly=not uses_graph)
        expected = self.fit_and_predict(keras_layers, callback_name, run_eagerly=True)
        self.assertAllClose(actual, expected)
