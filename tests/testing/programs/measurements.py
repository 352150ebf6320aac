"""Measurements that need a separate process. Prints the result of FUNCTION as JSON.

Usage: python -m tests.testing.programs.measurements FUNCTION [ARGUMENT ...]
"""

import gc
import hashlib
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import threading
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from tests.testing.memory import measure_peak_growth, read_status_bytes
from tests.testing.raw_calls import attention
from tf_sparse_ops._src.common.library import kernels

TABLE_WIDTH = 64
BYTES_PER_ROW = 4 * TABLE_WIDTH

rng = np.random.default_rng(0)


def draw_frequency_ranked_ids(bound, shape):
    """Returns log-uniform ids in [1, bound), so that smaller ids are more frequent."""
    return np.exp(rng.random(shape) * np.log(bound)).astype(np.int64)


def draw_skewed_ids(bound, shape):
    """Returns ids with log-uniform frequencies, scattered over [0, bound)."""
    return draw_frequency_ranked_ids(bound, shape) * 7919 % bound


def draw_normal(shape, dtype="float32"):
    return tf.cast(rng.standard_normal(shape, np.float32), dtype)


def compute_digest(*results):
    digest = hashlib.sha256()
    for tensor in tf.nest.flatten(results, expand_composites=True):
        digest.update(np.asarray(tensor).tobytes())
    return digest.hexdigest()


def compute_op_digests():
    digests = {}
    entry_count = 120_000
    ids = draw_skewed_ids(5000, entry_count)
    values = draw_normal(entry_count)
    indices = np.stack([draw_skewed_ids(5000, entry_count), ids], 1)
    a = tf.SparseTensor(indices, values, [5000, 5000])
    for adjoint_a in (False, True):
        product = tso.sparse_dense_matmul(a, draw_normal((5000, 19)), adjoint_a)
        digests[f"matmul, {adjoint_a=}"] = compute_digest(product)
    product = tso.binary_sparse_dense_matmul(a, draw_normal((19, 5000)), adjoint_b=True)
    digests["matmul, adjoint_b=True"] = compute_digest(product)

    slices = tf.IndexedSlices(draw_normal((200_000, 3)), draw_frequency_ranked_ids(10**6, 200_000))
    digests["sum_duplicates"] = compute_digest(tso.sum_duplicates(slices))

    for x in (draw_skewed_ids(10**9, 900_000), ids):
        results = tso.unique_with_counts(x), tso.unique(x, sorted=True)
        digests[f"unique, {len(x)} values"] = compute_digest(results)
    digests["unique by row"] = compute_digest(tso.unique(ids.reshape(-1, 100), batch_dims=1))

    table = tf.round(draw_normal((5000, 19)))  # Rounded, so that many maxima are tied.
    with tf.GradientTape() as tape:
        tape.watch(table)
        maxima = tso.embedding_bag(table, a.with_values(ids), combiner="max", padding_id=ids[0])
    gradient = tape.gradient(maxima, table, draw_normal(maxima.shape))
    digests["max combiner"] = compute_digest(maxima, gradient)

    for dtype in ("bfloat16", "float32"):
        features = [draw_normal((2000, 19), dtype), draw_normal((2000, 10, 19), dtype)]
        for interaction in (tso.dot_interaction, tso.factorization_machine):
            with tf.GradientTape() as tape:
                tape.watch(features)
                output = interaction(features)
            gradients = tape.gradient(output, features, output)
            digests[f"{interaction.__name__}, {dtype}"] = compute_digest(output, gradients)

    for mode in ("int8", "int4"):
        layer = tso.layers.EmbeddingBag(5000, 19, weights=[draw_normal((5000, 19))])
        layer.quantize(mode)
        pooled = layer(ids.reshape(-1, 20)), layer(ids[None], values[None])
        digests[mode] = compute_digest(layer.embeddings.numpy(), pooled)
    return digests


def compute_attention_digests():
    """Calls the raw ops, since TensorFlow's matrix products depend on the thread count."""
    digests = {}
    for name, spec in attention.OP_SPECS.items():
        if "Attention" in name:
            arguments = spec.draw_arguments(rng, lengths=rng.integers(0, 40, 1000), width=19)
            digests[name] = compute_digest(getattr(kernels, name)(**arguments))
    mask = rng.random((1000, 40)) < 0.5
    rows, splits = kernels.sparse_ops_compact_rows(draw_normal((1000, 40, 19)), mask, [0, 40_000])
    digests["row mask"] = compute_digest(rows, splits, kernels.sparse_ops_expand_rows(rows, mask))
    return digests


def compute_training_digests(dtype):
    """Takes one step with each optimizer, on reduced, unreduced and dense gradients."""
    tables = {name: tso.layers.Table(5000, 19, "ones") for name in "abcdefghij"}
    features = {name: tso.layers.Feature(name, "mean", 0) for name in tables}
    layer = tso.layers.EmbeddingBagCollection(tables, features, True, dtype=dtype)
    weights = tf.abs(draw_normal((2000, 9)))
    output_gradient = draw_normal((2000, 19 * len(tables)), dtype)
    slices = tf.IndexedSlices(draw_normal((120_000, 19)), draw_skewed_ids(5000, 120_000))
    dense_gradient = draw_normal((5000, 19))
    digests = {}
    for optimizer_name in sorted(set(tso.optimizers.__all__) - {"LossScaleOptimizer"}):
        ids = {name: draw_skewed_ids(5000, (2000, 9)) for name in tables}
        with tf.GradientTape() as tape:
            tape.watch(weights)
            pooled = layer(ids, weights={"a": weights})
        weight_gradient, *table_gradients = tape.gradient(
            pooled, [weights, *layer.weights], output_gradient
        )
        table_gradients[:2] = slices, dense_gradient
        optimizer = getattr(tso.optimizers, optimizer_name)(0.1, global_clipnorm=9.0)
        optimizer.apply(table_gradients, layer.weights)
        digests[f"{optimizer_name}, {dtype}"] = compute_digest(
            pooled, weight_gradient, [table.numpy() for table in layer.weights]
        )
    return digests


def compute_result_digests():
    """Returns digests of the ops' results, on inputs that are split into many tasks."""
    tf.config.experimental.enable_op_determinism()
    digests = compute_op_digests()
    digests |= compute_attention_digests()
    for dtype in ("bfloat16", "float32"):
        digests |= compute_training_digests(dtype)
    return digests


def read_thread_cpu_seconds():
    """Returns the CPU time of each thread of this process, by thread id."""
    seconds_by_thread = {}
    for directory in Path("/proc/self/task").iterdir():
        nanoseconds = int((directory / "schedstat").read_text().split()[0])
        seconds_by_thread[int(directory.name)] = nanoseconds / 1e9
    return seconds_by_thread


def measure_worker_cpu_shares(action):
    """Repeats `action` for 0.5 CPU-seconds. Returns each other thread's share, descending."""
    action()  # Starts the pool, and allocates the buffers that later calls reuse.
    initial_seconds = read_thread_cpu_seconds()
    end_time = time.process_time() + 0.5
    while time.process_time() < end_time:
        action()
    used_seconds = {
        thread_id: seconds - initial_seconds.get(thread_id, 0)
        for thread_id, seconds in read_thread_cpu_seconds().items()
    }
    total_seconds = sum(used_seconds.values())
    del used_seconds[threading.get_native_id()]
    return sorted((seconds / total_seconds for seconds in used_seconds.values()), reverse=True)


def measure_collection_cpu_shares(table_count, row_count, ids):
    """Measures the lookup and its gradient. Every table looks up `ids`."""
    tables = {f"t{i}": tso.layers.Table(row_count, 32, "ones") for i in range(table_count)}
    features = {name: tso.layers.Feature(name) for name in tables}
    layer = tso.layers.EmbeddingBagCollection(tables, features, concatenate=True)
    inputs = dict.fromkeys(tables, tf.constant(ids))
    with tf.GradientTape(persistent=True) as tape:
        pooled = layer(inputs)
    output_gradient = tf.ones_like(pooled)
    return {
        "lookup": measure_worker_cpu_shares(lambda: layer(inputs)),
        "gradient": measure_worker_cpu_shares(
            lambda: tape.gradient(pooled, layer.weights, output_gradient)
        ),
    }


def measure_thread_usage():
    """Returns the worker threads' shares of the CPU time, for each workload and stage.

    An eager op runs on the calling thread, so only the kernel can give tasks to other threads.
    """
    ranked_ids = draw_frequency_ranked_ids(1_000_000, (8192, 400))
    shares = {
        "26 tables": measure_collection_cpu_shares(26, 5000, draw_skewed_ids(5000, (1024, 400))),
        "frequency-ranked ids": measure_collection_cpu_shares(1, 1_000_000, ranked_ids),
    }
    table = tf.Variable(tf.ones([1_000_000, 16]))
    indices = ranked_ids.ravel()[:1_000_000]
    gradient = tf.IndexedSlices(tf.ones([len(indices), 16]), tf.constant(indices))
    optimizer = tso.optimizers.SGD()
    shares["frequency-ranked ids"]["update"] = measure_worker_cpu_shares(
        lambda: optimizer.apply([gradient], [table])
    )
    return shares


def make_graph_step(row_count, width, learns_weights=False):
    """Returns a function that runs a traced training step on a batch of random size."""
    layer = tso.layers.EmbeddingBag(row_count, width)
    layer.build()
    weight_scale = tf.Variable(1.0)
    variables = [*layer.weights, weight_scale] if learns_weights else layer.weights
    optimizer = tso.optimizers.Adagrad(clipnorm=1.0)
    optimizer.build(variables)

    @tf.function(input_signature=[tf.TensorSpec([None, 8], tf.int64)])
    def run_step(ids):
        with tf.GradientTape() as tape:
            pooled = layer(ids, weight_scale * tf.ones_like(ids, tf.float32))
        optimizer.apply(tape.gradient(pooled, variables), variables)
        return tso.unique(tf.reshape(ids, [-1])).y

    return lambda: run_step(rng.integers(0, row_count, (rng.integers(1, 400), 8)))


def make_eager_step_with_traced_lookup(row_count, width):
    table = tf.Variable(tf.ones([row_count, width]))
    optimizer = tso.optimizers.SGD()
    look_up = tf.function(lambda ids, weights: tso.embedding_bag(table, ids, weights))

    def run_step():
        with tf.GradientTape() as tape:
            pooled = look_up(tf.constant(rng.integers(0, row_count, (100, 8))), tf.ones([100, 8]))
        optimizer.apply([tape.gradient(pooled, table)], [table])

    return run_step


def make_step_with_gather(row_count, width):
    table = tf.Variable(tf.ones([row_count, width]))
    weights = tf.Variable(tf.ones([1, 2]))

    def run_step():
        with tf.GradientTape() as tape:
            loss = tso.embedding_bag(table, [[1, 2]], weights) + tf.gather(table, [3])
        return tape.gradient(loss, [table, weights])

    return run_step


def measure_peak_megabytes(action, repeat_count=1):
    """Returns the peak growth during `repeat_count` calls, whose results are all retained."""
    return measure_peak_growth(lambda: [action() for _ in range(repeat_count)]) / 1e6


def measure_constant_weights_memory():
    """Returns the peak growth in MB of a step whose looked-up rows would take 512 MB if saved."""
    table = tf.Variable(tf.ones([100, 256]))
    optimizer = tso.optimizers.SGD()
    ids = tf.constant(rng.integers(0, 100, (500, 1000)))
    inputs = ids, tf.ones(ids.shape), tf.sparse.from_dense(tf.ones([5000, 100]))

    def run_step(ids, weights, matrix):
        with tf.GradientTape() as tape:
            pooled = tso.embedding_bag(table, ids, weights)
            product = tso.sparse_dense_matmul(matrix, table)
        optimizer.apply([tape.gradient([pooled, product], table)], [table])

    return measure_peak_megabytes(lambda: (run_step(*inputs), tf.function(run_step)(*inputs)))


def measure_peak_memory():
    """Returns the peak growth in MB of steps on 256 MB variables, and of unique on 80 MB.

    The kernels cache freed buffers for reuse, so the cases with small allocations come first.
    """

    def measure_steps(run_step, step_count):
        run_step()
        return measure_peak_megabytes(run_step, step_count)

    shape = 2_000_000, 32
    peaks = {
        "graph steps": measure_steps(make_graph_step(*shape), 40),
        "learned weights": measure_steps(make_graph_step(*shape, learns_weights=True), 40),
        "traced lookup": measure_steps(make_eager_step_with_traced_lookup(*shape), 40),
        "lookup and tf.gather": measure_steps(make_step_with_gather(*shape), 10),
    }
    matrix = tf.Variable(tf.ones([8000, 8000]))
    gradient = tf.ones([8000, 8000])
    optimizer = tso.optimizers.Adafactor()
    peaks["Adafactor"] = measure_peak_megabytes(lambda: optimizer.apply([gradient], [matrix]), 6)
    small_ids = tf.constant(rng.integers(0, 1000, 10**7))
    large_ids = tf.constant(rng.integers(0, 2**62, 10**7))
    peaks["unique, 1000 distinct"] = measure_peak_megabytes(lambda: tso.unique(small_ids))
    peaks["unique, sorted"] = measure_peak_megabytes(lambda: tso.unique(large_ids, sorted=True))
    return peaks


def measure_table_lifecycle_memory(row_count="2_000_000", layer_name="EmbeddingBag"):
    """Returns the temporary memory of each stage, as a multiple of the table's size."""
    row_count = int(row_count)
    ids = np.array([[0, row_count - 1], [row_count // 2, 5]])
    inputs = keras.Input((2,), dtype="int64")
    growth = {}

    def measure_stage(name, action, retained_table_count=0):
        start_time = time.perf_counter()
        table_count = measure_peak_growth(action) / (row_count * BYTES_PER_ROW)
        growth[name] = table_count - retained_table_count
        print(f"{name}: {time.perf_counter() - start_time:.2f} s", file=sys.stderr)

    def train_and_predict():
        model.train_on_batch(ids, np.ones((2, TABLE_WIDTH)))
        return model(ids).numpy()

    if layer_name == "EmbeddingBagCollection":
        tables = {"t": tso.layers.Table(row_count, TABLE_WIDTH)}
        features = {"f": tso.layers.Feature("t")}
        layer = tso.layers.EmbeddingBagCollection(tables, features, concatenate=True)
        measure_stage("build", layer.build, 1)
        model = keras.Model(inputs, layer({"f": inputs}))
    else:
        model = keras.Sequential([inputs])
        measure_stage(
            "build", lambda: model.add(tso.layers.EmbeddingBag(row_count, TABLE_WIDTH)), 1
        )
    model.compile(tso.optimizers.Adagrad(0.1), "mse")
    measure_stage("build slots", lambda: model.optimizer.build(model.trainable_variables), 1)
    measure_stage("train", train_and_predict)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.weights.h5")
        measure_stage("save", lambda: model.save_weights(path))
        expected = train_and_predict()
        measure_stage("load", lambda: model.load_weights(path))
    np.testing.assert_array_equal(train_and_predict(), expected)
    return growth


def measure_quantized_table_memory():
    """Returns the peak growth of each stage, as a multiple of the float32 table's size."""
    row_count = 1_000_000
    ids = np.array([[0, row_count - 1]])
    model = keras.Sequential(
        [keras.Input((2,), dtype="int64"), tso.layers.EmbeddingBag(row_count, TABLE_WIDTH)]
    )
    growth = {"quantize": measure_peak_growth(lambda: model.quantize("int8", verbose=False))}
    gc.collect()  # A float table that is freed in a later stage would hide that stage's growth.
    with tempfile.TemporaryDirectory() as directory:
        model_path = f"{directory}/model.keras"
        weights_path = f"{directory}/model.weights.h5"
        export_path = f"{directory}/export"
        model.save(model_path)
        growth["load"] = measure_peak_growth(lambda: keras.saving.load_model(model_path))
        model.save_weights(weights_path)
        growth["load_weights"] = measure_peak_growth(lambda: model.load_weights(weights_path))
        tso.export(model, export_path, stock_ops=True)
        exported = tf.saved_model.load(export_path)
    growth["serve"] = measure_peak_growth(lambda: exported.serve(ids))
    return {stage: size / (row_count * BYTES_PER_ROW) for stage, size in growth.items()}


def measure_exported_table_memory(other_use):
    """Returns the peak growth of a request, as a multiple of the table's size.

    The model also passes its table to `tf.gather` if `other_use` is "gather", else to `tf.matmul`.
    """
    row_count = 500_000
    ids = tf.constant([[0, 7]], tf.int64)

    class SharedTableModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.bag = tso.layers.EmbeddingBag(row_count, TABLE_WIDTH)

        def call(self, ids):
            pooled = self.bag(ids)
            table = self.bag.embeddings.value
            if other_use == "gather":
                return pooled + tf.gather(table, ids[:, 0])
            return tf.matmul(pooled, table, transpose_b=True)

    model = SharedTableModel()
    model(ids)
    with tempfile.TemporaryDirectory() as directory:
        input_signature = tf.TensorSpec([None, 2], tf.int64)
        tso.export(model, directory, stock_ops=True, input_signature=input_signature)
        exported = tf.saved_model.load(directory)
    exported.serve(ids)
    return measure_peak_growth(lambda: exported.serve(ids)) / (row_count * BYTES_PER_ROW)


def measure_memory_leak(step_count):
    """Returns the growth of the resident size in bytes per step, after a warm-up."""
    run_step = make_graph_step(50_000, 16)
    for _ in range(2000):
        run_step()
    initial_bytes = read_status_bytes("VmRSS")
    for _ in range(int(step_count)):
        run_step()
    return (read_status_bytes("VmRSS") - initial_bytes) / int(step_count)


def measure_lookup_side_effects():
    """Looks up rows of a 128 MB table, first in a forked child and then in this process."""
    table = tf.Variable(np.ones((1_000_000, 32), np.float32))

    def run_lookups():
        for _ in range(40):
            tso.embedding_bag(table, [[0, 1]])
        time.sleep(2)  # Lets the background thread request huge pages.

    def get_table_address():
        return np.asarray(table.read_value()).ctypes.data

    initial_address = get_table_address()
    child_megabytes = multiprocessing.Value("d")
    child_pid = os.fork()
    if child_pid == 0:
        run_lookups()
        child_megabytes.value = read_status_bytes("Private_Dirty", "smaps_rollup") / 1e6
        os._exit(0)
    os.waitpid(child_pid, 0)
    run_lookups()
    return {
        "is_reallocated": get_table_address() != initial_address,
        "child_private_megabytes": child_megabytes.value,
    }


def run_huge_shapes():
    """Returns each call's output shape or "ResourceExhausted", with 1 GB of free address space."""
    tso.unique(draw_skewed_ids(99, 10**6))  # Starts the threads before the limit applies.
    limit = read_status_bytes("VmSize") + 2**30
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    huge_size = 2**50
    table = tf.ones([3, 2])
    huge_matrix = tf.SparseTensor([[huge_size - 1, 2]], [1.0], [huge_size, 3])
    large_matrix = tf.SparseTensor([[0, 2]], [1.0], [2**29, 3])
    wide_ids = tf.SparseTensor([[1, huge_size - 1]], [2], [2, huge_size])
    empty_ids = tf.zeros([huge_size, 0], tf.int64)
    empty_matrix = tf.zeros([huge_size, 0])
    slices = tf.IndexedSlices(tf.ones(2), [huge_size, 0])
    calls = {
        "huge product": lambda: tso.sparse_dense_matmul(huge_matrix, table),
        "4 GB product": lambda: tso.sparse_dense_matmul(large_matrix, table),
        "empty product": lambda: tso.sparse_dense_matmul(huge_matrix, table[:, :0]),
        "huge inner dimension": lambda: tso.sparse_dense_matmul(huge_matrix, empty_matrix, True),
        "huge bag length": lambda: tso.embedding_bag(table, wide_ids),
        "many bags": lambda: tso.embedding_bag(table, tf.sparse.transpose(wide_ids)),
        "many empty bags": lambda: tso.embedding_bag(table, empty_ids),
        "many empty rows": lambda: tso.unique(empty_matrix, batch_dims=1).idx,
        "huge ids": lambda: tso.sum_duplicates(slices).values,
    }
    results = {}
    for name, call in calls.items():
        try:
            results[name] = call().shape.as_list()
        except tf.errors.ResourceExhaustedError:
            results[name] = "ResourceExhausted"
    return results


if __name__ == "__main__":
    function_name, *arguments = sys.argv[1:]
    print(json.dumps(globals()[function_name](*arguments)), flush=True)
    os._exit(0)
