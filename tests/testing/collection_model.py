"""A model with an `EmbeddingBagCollection`, and a batch of ragged, sparse and dense features."""

import keras
import tensorflow as tf

from tf_sparse_ops.layers import EmbeddingBagCollection, Feature, Table

# "cities" and "tags" cover the dict form of a spec.
COLLECTION_TABLES = {"items": Table(30, 5), "cities": {"input_dim": 7, "output_dim": 17}}
COLLECTION_FEATURES = {
    "history": Feature("items", "mean"),
    "city": Feature("cities", out_of_range="skip"),
    "tags": {"table": "items", "combiner": "sqrtn", "padding_id": -1},
    "candidate": Feature("items"),
}
COLLECTION_IDS = {
    "history": tf.ragged.constant([[1, 2, 2], [], [29]], tf.int64),
    "city": tf.SparseTensor([[2, 0], [0, 1], [0, 0]], [6, 7, 3], [3, 2]),
    "tags": tf.constant([[4, -1], [-1, -1], [2, 9]]),
    "candidate": tf.constant([2, 5, 2]),
}
COLLECTION_WEIGHTS = {"history": COLLECTION_IDS["history"].with_values([0.5, 1.0, 2.0, 3.0])}
# The input of `make_collection_model`, in which "recency" holds the weights of "history".
COLLECTION_BATCH = {**COLLECTION_IDS, "recency": COLLECTION_WEIGHTS["history"]}


def make_collection_model(**layer_options):
    """Returns a functional model. `layer_options` are passed to its collection."""
    ids = {
        "history": keras.Input((None,), dtype="int64", ragged=True, name="history"),
        "city": keras.Input((None,), dtype="int32", sparse=True, name="city"),
        "tags": keras.Input((2,), dtype="int32", name="tags"),
        "candidate": keras.Input((), dtype="int32", name="candidate"),
    }
    recency = keras.Input((None,), ragged=True, name="recency")
    layer = EmbeddingBagCollection(
        COLLECTION_TABLES, COLLECTION_FEATURES, concatenate=True, **layer_options
    )
    pooled = layer(ids, weights={"history": recency})
    return keras.Model({**ids, "recency": recency}, keras.layers.Dense(1)(pooled))
