"""Training and serving programs that use only TensorFlow's own ops.

Usage: accelerate_programs OUTPUT_DIRECTORY {stock,accelerated}

The program runs all of `PROGRAMS`, and writes their results to the file `results`.
"""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import tf_sparse_ops as tso

ROW_COUNT, WIDTH = 60_000, 16
STEP_COUNT, BATCH_SIZE, BAG_SIZE = 3, 2048, 10
_UNIFORM_SAMPLES = np.random.default_rng(0).random((STEP_COUNT, BATCH_SIZE, BAG_SIZE))
ID_BATCHES = (ROW_COUNT * _UNIFORM_SAMPLES**4).astype("int64")
LABEL_BATCHES = np.float32(ID_BATCHES[..., :1] % 2)
INITIAL_TABLE = np.random.default_rng(1).uniform(-0.1, 0.1, (ROW_COUNT, WIDTH)).astype("float32")


def get_read_addresses(variable):
    """Returns the buffer addresses of two reads, which differ if a read copies `variable`."""
    reads = [variable.read_value() for _ in range(2)]
    return {np.asarray(memoryview(read)).ctypes.data for read in reads}


def build_embedding_model(keras_module):
    embedding = keras_module.layers.Embedding(ROW_COUNT, WIDTH)
    model = keras_module.Sequential(
        [
            keras_module.Input((BAG_SIZE,), dtype="int64"),
            embedding,
            keras_module.layers.GlobalAveragePooling1D(),
            keras_module.layers.Dense(1, kernel_initializer="ones"),
        ]
    )
    embedding.set_weights([INITIAL_TABLE])
    return model


def train_keras_model(keras_module, optimizer):
    model = build_embedding_model(keras_module)
    model.compile(optimizer, "mse")
    table = model.weights[0].value if keras_module is keras else model.weights[0]
    addresses = set()
    for ids, labels in zip(ID_BATCHES, LABEL_BATCHES, strict=True):
        model.train_on_batch(ids, labels)
        addresses |= get_read_addresses(table)
    return {"values": table.numpy(), "copies_table": len(addresses) > 1}


def train_feature_column(optimizer):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        ids, labels = v1.placeholder(tf.int64, [None, BAG_SIZE]), v1.placeholder(tf.float32)
        column = tf.feature_column.embedding_column(
            tf.feature_column.categorical_column_with_identity("ids", ROW_COUNT),
            WIDTH,
            initializer=v1.constant_initializer(INITIAL_TABLE),
        )
        embeddings = v1.feature_column.input_layer({"ids": ids}, [column])
        predictions = tf.reduce_sum(embeddings, 1, keepdims=True)
        train_op = optimizer.minimize(tf.reduce_mean((predictions - labels) ** 2))
        session.run(v1.global_variables_initializer())

        options, metadata = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE), v1.RunMetadata()
        for id_batch, label_batch in zip(ID_BATCHES, LABEL_BATCHES, strict=True):
            session.run(train_op, {ids: id_batch, labels: label_batch}, options, metadata)
        copies_table = any(
            allocation.total_bytes >= INITIAL_TABLE.nbytes
            for node in metadata.step_stats.dev_stats[0].node_stats
            for allocation in node.memory
        )
        return {"values": session.run(v1.trainable_variables()[0]), "copies_table": copies_table}


def update_concurrently(use_scatter_nd):
    """Four workers read and increment one variable. The sums are exact in any order.

    With `use_scatter_nd`, one worker also runs an op that `accelerate` does not override.
    """
    worker_count = 4
    variable, ids = tf.Variable(tf.zeros([ROW_COUNT, WIDTH])), tf.constant(ID_BATCHES[0].ravel())
    increments = tf.IndexedSlices(tf.ones([len(ids), WIDTH]), ids)

    def run_worker(worker_index):
        for step in range(6):
            snapshot = variable.read_value()
            old_values = snapshot.numpy()
            if use_scatter_nd and worker_index == 0 and step % 2:
                variable.scatter_nd_add(ids[:, None], increments.values)
            elif worker_index == 1 and step % 2:
                variable.assign_add(tf.ones_like(snapshot))
            else:
                variable.scatter_add(increments)
            assert np.array_equal(snapshot, old_values)
            assert np.all(variable.sparse_read(ids).numpy() > old_values[ids])

    # TensorFlow's own scatter kernels lose concurrent updates, so they run in one thread.
    thread_count = worker_count if tso.build_info()["accelerated_ops"] else 1
    with ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(run_worker, range(worker_count)))
    return {"values": variable.numpy()}


def serve_saved_model(model_directory):
    loaded = tf.saved_model.load(model_directory)
    return {"values": loaded.serve(ID_BATCHES[0]).numpy()}


def export_with_tso_and_serve(model_directory):
    layer = tso.layers.EmbeddingBag(ROW_COUNT, WIDTH, combiner="mean")
    model = keras.Sequential([keras.Input((BAG_SIZE,), dtype="int64"), layer])
    layer.set_weights([INITIAL_TABLE])
    tso.export(model, model_directory, stock_ops=True)
    return serve_saved_model(model_directory)


def export_with_keras_and_serve(model_directory):
    build_embedding_model(keras).export(model_directory, verbose=False)
    return serve_saved_model(model_directory)


# Each program takes a directory, which it may create.
PROGRAMS = {
    "keras3": lambda _: train_keras_model(keras, keras.optimizers.Adagrad(0.5)),
    "keras2": lambda _: train_keras_model(
        tf_keras, tf_keras.optimizers.Adagrad(0.5, jit_compile=False)
    ),
    "keras2_legacy": lambda _: train_keras_model(tf_keras, tf_keras.optimizers.legacy.Ftrl(0.5)),
    "feature_column": lambda _: train_feature_column(tf.compat.v1.train.AdagradOptimizer(0.5)),
    "concurrent_updates": lambda _: update_concurrently(use_scatter_nd=False),
    "concurrent_updates_with_scatter_nd": lambda _: update_concurrently(use_scatter_nd=True),
    "tso_export": export_with_tso_and_serve,
    "keras_export": export_with_keras_and_serve,
}


def main(output_directory, variant):
    is_accelerated = variant == "accelerated"
    # TensorFlow's own kernels have data races on duplicate ids.
    tf.config.threading.set_intra_op_parallelism_threads(3 if is_accelerated else 1)
    if is_accelerated:
        tso.accelerate()
    results = {name: program(f"{output_directory}/{name}") for name, program in PROGRAMS.items()}
    Path(output_directory, "results").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
