"""`model.fit` and serving of many tables followed by an MLP, in Keras 3 and Keras 2."""

import enum
import importlib
import tempfile
from types import ModuleType
from typing import Literal

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks.implementations.common import make_collection
from benchmarks.runner.harness import BATCH_COUNT, BenchmarkCase, get_no_output
from benchmarks.workloads import MLP_UNITS, LookupWorkload, generate_noise

# One `EmbeddingBagCollection`, or a Keras `Embedding` for each table.
TableLayer = Literal["collection", "Embedding"]


class OptimizerModule(enum.Enum):
    """The name of a module of optimizers, which only the workers that use it import."""

    TSO = "tf_sparse_ops.optimizers"
    TSO_KERAS2 = "tf_sparse_ops.keras2"
    KERAS = "keras.optimizers"
    TF_KERAS = "tf_keras.optimizers"
    TF_KERAS_LEGACY = "tf_keras.optimizers.legacy"

    def import_keras(self) -> ModuleType:
        """Returns the Keras package that these optimizers work with."""
        if self in (OptimizerModule.TSO, OptimizerModule.KERAS):
            return keras
        import tf_keras

        return tf_keras


def make_model(
    workload: LookupWorkload, table_layer: TableLayer, keras_package: ModuleType = keras
) -> keras.Model:
    layers = keras_package.layers
    inputs = {
        name: keras_package.Input((workload.bag_size,), dtype="int64", name=name)
        for name in workload.table_names
    }
    if table_layer == "collection":
        hidden = make_collection(workload)(inputs)
    else:
        reduce_sum = keras.ops.sum if keras_package is keras else tf.reduce_sum
        embeddings = [
            layers.Embedding(workload.row_count, workload.width)(ids) for ids in inputs.values()
        ]
        hidden = layers.Concatenate()([reduce_sum(rows, axis=1) for rows in embeddings])
    for units in MLP_UNITS:
        hidden = layers.Dense(units, "relu")(hidden)
    return keras_package.Model(inputs, layers.Dense(1)(hidden))


def make_fit_case(
    workload: LookupWorkload,
    table_layer: TableLayer,
    optimizer_module: OptimizerModule,
    optimizer_name: str = "Adagrad",
    step_count: int = 100,
) -> BenchmarkCase:
    """Times `model.fit` for `step_count` steps.

    The output is not checked, since Keras 3 differs on repeated ids. examples/recommender.py
    compares the AUCs.
    """
    keras_package = optimizer_module.import_keras()
    model = make_model(workload, table_layer, keras_package)
    optimizer_class = getattr(importlib.import_module(optimizer_module.value), optimizer_name)
    model.compile(optimizer_class(0.01), keras_package.losses.BinaryCrossentropy(from_logits=True))
    batches = workload.make_multi_table_batches()
    features = {
        name: np.stack([batch[name].dense_ids for batch in batches])
        for name in workload.table_names
    }
    labels = generate_noise(BATCH_COUNT, workload.batch_size) > 0
    options = tf.data.Options()
    options.autotune.enabled = False  # The autotuning thread can delay the end of `fit` by seconds.
    dataset = tf.data.Dataset.from_tensor_slices((features, labels))
    dataset = dataset.cache().repeat().take(step_count).with_options(options)
    return BenchmarkCase(
        lambda _: model.fit(dataset, verbose=0, shuffle=False), get_no_output, step_count
    )


def make_signature_case(
    workload: LookupWorkload, table_layer: TableLayer, stock_ops: bool
) -> BenchmarkCase:
    """Times a call of the `serving_default` signature of the exported model."""
    with tempfile.TemporaryDirectory() as export_directory:
        tso.export(make_model(workload, table_layer), export_directory, stock_ops)
        loaded = tf.saved_model.load(export_directory)
    requests = [
        {name: tf.constant(bags.dense_ids) for name, bags in batch.items()}
        for batch in workload.make_multi_table_batches()
    ]
    return BenchmarkCase(
        lambda index: tf.nest.flatten(loaded.signatures["serving_default"](**requests[index]))[0]
    )
