"""Dynamic-table scenarios that need a separate process. Prints the result of FUNCTION as JSON.

Usage: python -m tests.testing.programs.dynamic_scenarios FUNCTION [ARGUMENT ...]
"""

import gc
import hashlib
import json
import os
import resource
import sys
import time

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from examples.cluster import LocalCluster
from tests.testing.dynamic_tables import (
    DynamicEmbeddingBag,
    DynamicTable,
    get_rows_by_key,
    make_sequential_model,
    make_train_step,
)
from tests.testing.execution_modes import wrap_for_mode
from tests.testing.memory import measure_peak_growth, read_status_bytes

KEY_BATCHES = np.random.default_rng(0).integers(0, 30, (6, 8, 3)) << 40


def compute_weights_digest():
    """Returns a hash of all variables after training and eviction on large batches."""
    layer = DynamicEmbeddingBag(19, min_count=2, embeddings_initializer="truncated_normal", seed=1)
    optimizer = tso.optimizers.Adagrad(0.1)
    train_step = make_train_step(layer, optimizer)
    for seed in range(3):
        train_step(np.random.default_rng(seed).integers(0, 400_000, (30_000, 10)))
        layer.table.evict(keep=70_000)
    arrays = [variable.numpy() for variable in layer.weights + optimizer.variables]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def measure_bytes_per_key(key_count, row_width=8, keys_per_batch=20_000):
    """Returns resident bytes per key, including one row and one slot of `row_width` floats."""
    key_count = int(key_count)
    layer = DynamicEmbeddingBag(row_width, min_count=2)
    train_step = make_train_step(layer, tso.optimizers.Adagrad(), "function")

    def admit_keys(stop):
        for start in range(0, stop, keys_per_batch):
            train_step(tf.repeat(tf.range(start, start + keys_per_batch, dtype=tf.int64), 2))

    admit_keys(2 * keys_per_batch)
    gc.collect()
    baseline = read_status_bytes("VmRSS")
    byte_counts = {"peak": measure_peak_growth(lambda: admit_keys(key_count))}
    byte_counts["after_growth"] = read_status_bytes("VmRSS") - baseline
    assert len(layer.table) == key_count
    layer.table.evict(keep=key_count // 10)
    byte_counts["after_eviction"] = read_status_bytes("VmRSS") - baseline
    return {name: byte_count / key_count for name, byte_count in byte_counts.items()}


def grow_until_out_of_memory():
    """Makes a training step exceed an address space limit, and then trains without the limit."""
    layer = DynamicEmbeddingBag(4096, seed=1)
    optimizer = tso.optimizers.Adagrad()
    train_step = make_train_step(layer, optimizer, "function")

    def read_rows_and_slots():
        return [variable.numpy() for variable in layer.weights[:1] + optimizer.variables[2:]]

    train_step(tf.constant([[0, 1]]))
    train_step(tf.constant([[1, 2]]))
    before = read_rows_and_slots()
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (read_status_bytes("VmSize") + 2**30, hard_limit))
    try:
        train_step(tf.range(200_000)[None])
    except tf.errors.ResourceExhaustedError:
        resource.setrlimit(resource.RLIMIT_AS, (soft_limit, hard_limit))
    else:
        raise AssertionError("train_step must raise ResourceExhaustedError.")
    is_unchanged = all(map(np.array_equal, before, read_rows_and_slots()))
    train_step(tf.constant([[2, 3]]))
    return {"is_unchanged": is_unchanged, "keys": list(get_rows_by_key(layer.table))}


def grow_between_fixed_tables():
    """Returns the sizes of tables that grew after adjacent fixed tables moved to huge pages."""
    fixed_layers, tables = [], []
    rows = np.ones((3900, 64), np.float32)
    for _ in range(8):
        layer = tso.layers.EmbeddingBag(147_456, 64)
        layer.build()
        fixed_layers.append(layer)
        for _ in range(25):
            table = DynamicEmbeddingBag(64).table
            table.assign(np.arange(3900), rows)
            tables.append(table)
    for layer in fixed_layers * 5:
        layer(tf.constant([1]))
    time.sleep(2)  # A background thread requests the huge pages.
    for table in tables:
        table.assign(np.arange(3900) + 3900, rows)
    return [len(table) for table in tables]


def save_over_size_limit(directory):
    """Prints the table types for which saving raises `OSError` at a file size limit."""
    layers = {"fixed": tso.layers.EmbeddingBag(300_000, 32), "dynamic": DynamicEmbeddingBag(32)}
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, 10**7))
    failed_table_types = []
    for table_type, layer in layers.items():
        model = make_sequential_model(layer)
        model(np.arange(300_000), training=True)
        try:
            model.save_weights(f"{directory}/{table_type}.weights.h5")
        except OSError:
            failed_table_types.append(table_type)
    print(json.dumps(failed_table_types))
    sys.exit()  # Unlike `os._exit`, this runs the finalizers of HDF5, which must not crash.


def train_on_empty_batches(strategy, run_function=lambda function, batch: function(batch)):
    """Trains on batches in which replicas look up no row: padding, new keys, or no examples."""
    with strategy.scope():
        layer = DynamicEmbeddingBag(1, padding_id=-1, min_count=2, embeddings_initializer="zeros")
        layer.build()
        fixed_table = tf.Variable(tf.ones([6, 1]))
        # Lazy weight decay changes each updated row, even if its gradient is zero.
        optimizer = tso.optimizers.SGD(1.0, weight_decay=0.5, lazy_weight_decay=True)
        variables = [*layer.trainable_weights, *getattr(fixed_table, "variables", [fixed_table])]
        optimizer.build(variables)

    def train_replica(batch):
        replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
        replica_count = strategy.num_replicas_in_sync
        ids_by_replica = tf.reshape(batch, [replica_count, tf.size(batch) // replica_count, 1])
        ids = ids_by_replica[0 if replica_id is None else replica_id]
        with tf.GradientTape() as tape:
            pooled = layer(ids) + tso.embedding_bag(fixed_table, ids, padding_id=-1)
        optimizer.apply(tape.gradient(pooled, variables), variables)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)], autograph=False)
    def train_step(batch):
        strategy.run(train_replica, (batch,))

    for batch in ([-1, -1], [3, -1], [], [5, 5, 5, 5, -1, -1, -1, -1], [-1, -1]):
        run_function(train_step, tf.constant(batch, tf.int64))
    return {
        "dynamic": get_rows_by_key(layer.table),
        "fixed": tf.convert_to_tensor(fixed_table).numpy()[:, 0].tolist(),
        "step": layer.table.step,
    }


def fit_keras_optimizer_on_padding(strategy):
    """Returns a fixed table after Keras's Adam has trained on a batch with only padding."""
    with strategy.scope():
        layer = tso.layers.EmbeddingBag(2, 1, padding_id=1, embeddings_initializer="ones")
        model = make_sequential_model(layer, key_shape=(2,))
        model.compile(keras.optimizers.Adam(), "mse")
    model.fit(np.ones((4, 2), np.int64), np.ones(4), verbose=0)
    return layer.embeddings.numpy().tolist()


def train_local_strategies_on_empty_batches():
    """Runs the two scenarios above under each single-process strategy."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    devices = ["CPU:0", "CPU:1"]
    strategies = {
        "default": tf.distribute.get_strategy(),
        "one_device": tf.distribute.OneDeviceStrategy("CPU:0"),
        "mirrored": tf.distribute.MirroredStrategy(devices),
        "central_storage": tf.distribute.experimental.CentralStorageStrategy(devices, "CPU:0"),
    }
    results = {name: train_on_empty_batches(strategy) for name, strategy in strategies.items()}
    results["keras_optimizer"] = fit_keras_optimizer_on_padding(strategies["mirrored"])
    return results


def run_worker():
    """Runs one worker of the cluster in the environment variable TF_CONFIG."""
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    return {"rows": train_replicas(strategy), "empty_batches": train_on_empty_batches(strategy)}


def make_collection_and_optimizer(shards=1):
    tables = {
        "a": DynamicTable(3, min_count=2, seed=1, shards=shards),
        "b": DynamicTable(2, seed=2),
    }
    features = {
        "x": tso.layers.Feature("a", "mean", padding_id=0),
        "y": tso.layers.Feature("a"),
        "z": tso.layers.Feature("b"),
    }
    layer = tso.layers.EmbeddingBagCollection(tables, features, concatenate=True)
    layer.build()
    optimizer = tso.optimizers.LazyAdam(0.1, use_ema=True, ema_overwrite_frequency=4)
    optimizer.regularize(layer.tables, keras.regularizers.L2(0.01))
    optimizer.build(layer.trainable_weights)
    return layer, optimizer


def make_features(keys):
    return {"x": keys, "y": tf.ragged.boolean_mask(keys, keys > 9 << 40), "z": tf.as_string(keys)}


def get_sorted_rows(collection):
    """Returns the rows of each table, in ascending order of their keys."""
    return [
        [row for _, row in sorted(get_rows_by_key(table).items())]
        for table in collection.tables.values()
    ]


def train_replicas(strategy, mode="function"):
    """Splits each of `KEY_BATCHES` over the replicas, and returns the trained rows."""
    with strategy.scope():
        layer, optimizer = make_collection_and_optimizer()

    def train_replica(batch):
        replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
        keys = tf.reshape(batch, [strategy.num_replicas_in_sync, -1, 3])[replica_id]
        make_train_step(layer, optimizer)(make_features(keys))

    train_step = wrap_for_mode(mode, lambda batch: strategy.run(train_replica, (batch,)))
    for batch in KEY_BATCHES:
        train_step(tf.constant(batch))
        layer.tables["a"].evict(keep=12)
    for variable in layer.weights + optimizer.variables:
        replicas = strategy.experimental_local_results(variable.value)
        assert np.array_equal(replicas[0], replicas[-1]), variable.path
    return get_sorted_rows(layer)


def make_distributed_train_step(strategy, layer, optimizer):
    train_replica = make_train_step(layer, optimizer)

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int64)], autograph=False)
    def train_step(keys):
        strategy.run(train_replica, (make_features(keys),))

    return train_step


def train_on_parameter_servers(directory):
    """Trains sequentially with a restart from a checkpoint, and then on concurrent workers."""
    checkpoint_path = f"{directory}/checkpoint"
    with LocalCluster(workers=2, parameter_servers=2) as cluster:
        partitioner = tf.distribute.experimental.partitioners.FixedShardsPartitioner(2)
        strategy = cluster.make_strategy(partitioner)
        coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)

        def run_synchronously(function, batch):
            coordinator.schedule(function, (batch,))
            coordinator.join()

        for restart_count, batches in enumerate(np.split(KEY_BATCHES, 2)):
            with strategy.scope():
                layer, optimizer = make_collection_and_optimizer(shards=2)
            checkpoint = tf.train.Checkpoint(layer=layer, optimizer=optimizer)
            if restart_count > 0:
                checkpoint.read(checkpoint_path).assert_consumed()
            train_step = make_distributed_train_step(strategy, layer, optimizer)
            for batch in batches:
                run_synchronously(train_step, tf.constant(batch))
                layer.tables["a"].evict(keep=12)
            checkpoint.write(checkpoint_path)
        rows = get_sorted_rows(layer)

        table = layer.tables["a"]
        table.evict(keep=0)
        for start in range(1, 4001, 100):  # Consecutive batches overlap by half.
            keys = tf.range(start, start + 200, dtype=tf.int64)
            coordinator.schedule(train_step, (tf.reshape(keys, [-1, 2]),))
        coordinator.join()
        return {
            "empty_batches": train_on_empty_batches(strategy, run_synchronously),
            "rows": rows,
            "keys": sorted(get_rows_by_key(table)),
            "shard_devices": [
                sorted({variable.value.device for variable in shard.variables})
                for shard in table.shards
            ],
            "shard_sizes": [shard.keys.shape[0] for shard in table.shards],
        }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
    os._exit(0)
