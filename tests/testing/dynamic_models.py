"""Models with several dynamic tables, and training data whose keys shift from day to day."""

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from tests.testing.dynamic_tables import DynamicEmbeddingBag, DynamicTable


@keras.saving.register_keras_serializable("dynamic_models")
class SubclassedModel(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.users = DynamicEmbeddingBag(3, min_count=2)
        self.words = DynamicEmbeddingBag(3, "mean", padding_id="")
        self.dense = keras.layers.Dense(1)

    def call(self, inputs):
        return self.dense(self.users(inputs["user"]) * self.words(inputs["text"]))


def make_collection(table_order):
    tables = {
        "users": DynamicTable(3, min_count=2),
        "cities": tso.layers.Table(10, 3),
        "words": DynamicTable(3, embeddings_initializer="random_normal"),
    }
    features = {
        "user": tso.layers.Feature("users"),
        "city": tso.layers.Feature("cities"),
        "text": tso.layers.Feature("words", "mean", padding_id=""),
    }
    ordered_tables = {name: tables[name] for name in table_order}
    return tso.layers.EmbeddingBagCollection(
        ordered_tables, features, concatenate=True, name="collection"
    )


def make_model(model_type, table_order=("users", "cities", "words"), run_eagerly=False):
    """Returns a compiled "functional" model with a collection, or a "subclassed" model."""
    if model_type == "subclassed":
        model = SubclassedModel()
        model(make_day_data(0)[0])
        user_table = model.users.table
    else:
        inputs = {name: keras.Input((), dtype="int64", name=name) for name in ("user", "city")}
        inputs["text"] = keras.Input((2,), dtype="string", name="text")
        collection = make_collection(table_order)
        model = keras.Model(inputs, keras.layers.Dense(1)(collection(inputs)))
        user_table = collection.tables["users"]
    optimizer = tso.optimizers.LazyAdam(0.1)
    optimizer.regularize(user_table, keras.regularizers.L2(0.01))
    model.compile(optimizer, "mse", run_eagerly=run_eagerly)
    return model


def make_day_data(day):
    """Returns the inputs and targets of 24 examples. Consecutive days share some keys."""
    rng = np.random.default_rng(day)
    words = rng.choice(["", *(f"w{i + 3 * day}" for i in range(6))], (24, 2))
    users = (rng.integers(0, 12, 24) + 4 * day) << 40
    inputs = {"user": users, "city": rng.integers(0, 10, 24), "text": words}
    return {name: tf.constant(array) for name, array in inputs.items()}, rng.random(24)


def fit_on_day(model, day, **fit_options):
    model.fit(*make_day_data(day), batch_size=8, shuffle=False, verbose=0, **fit_options)
