"""Programs that differentiate a lookup, written with tf_sparse_ops and with `tf.gather`.

Run as a module with the name of a strategy that needs its own process, this compares the two
versions under that strategy, and prints the number of programs.
"""

import contextlib
import functools
import sys
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from examples.cluster import LocalCluster
from tests.testing.memory import measure_peak_growth
from tests.testing.parameters import select_pairwise_cases
from tests.testing.strategies import get_mirrored_strategy
from tf_sparse_ops._src.common.framework_internals.tf_internals import get_local_component
from tf_sparse_ops._src.ops.update import apply_update
from tf_sparse_ops._src.ops.update_options import UpdateOptions

IDS = np.array([[1, 1, 3], [0, 3, 5]])
SEGMENT_IDS = np.repeat([0, 1], 3)
USED_ROW_COUNT = 8  # Every id is below this bound.
WIDTH = 16
# Above 32 MiB, malloc maps new pages for each block, so a copy of the table raises the peak memory.
TABLE_BYTES = 40 << 20
LARGE_ROW_COUNT = TABLE_BYTES // (4 * WIDTH)

LOOKUP_KINDS = ["bag", "weighted bag", "collection", "binary matmul", "weighted matmul"]


def initialize_table(shape, dtype=None):
    """Returns distinct values in the first `USED_ROW_COUNT` rows, and ones in the others."""
    values = np.cos(np.arange(USED_ROW_COUNT * WIDTH) + shape[0], dtype=np.float32)
    paddings = [[0, shape[0] - USED_ROW_COUNT], [0, 0]]
    return tf.pad(values.reshape(USED_ROW_COUNT, WIDTH), paddings, constant_values=1)


class LookupModule(tf.Module):
    """Two tables and the weights of `IDS`. `pool_rows()` returns a matrix `[2, WIDTH]`."""

    def __init__(self, lookup_kind, uses_gather, row_count):
        row_counts = {"a": row_count, "b": USED_ROW_COUNT}
        table_names = {"a": "a", "b": "b", "unused": "a"}  # By feature.
        layer = tso.layers.EmbeddingBagCollection(
            {name: tso.layers.Table(n, WIDTH, initialize_table) for name, n in row_counts.items()},
            {name: tso.layers.Feature(table, "mean") for name, table in table_names.items()},
        )
        layer.build()
        self.tables = [variable.value for variable in layer.weights]
        self.weights = tf.Variable(np.linspace(0.5, 2, IDS.size, dtype=np.float32))
        if uses_gather:
            self.pool_rows = functools.partial(self._pool_with_gather, lookup_kind)
        else:
            self.pool_rows = functools.partial(self._pool_with_sparse_ops, lookup_kind, layer)

    def _pool_with_sparse_ops(self, lookup_kind, layer):
        table = self.tables[0]
        weights = tf.reshape(self.weights, IDS.shape)
        if lookup_kind == "collection":
            ids = {"a": tf.constant(IDS), "b": tf.constant(IDS), "unused": tf.constant(IDS + 1)}
            pooled = layer(ids, weights={"a": weights})
            return pooled["a"] * pooled["b"]
        if lookup_kind == "bag":
            return tso.embedding_bag(table, IDS)
        if lookup_kind == "weighted bag":
            return tso.embedding_bag(table, IDS, weights)
        indices = np.stack([SEGMENT_IDS, IDS.ravel()], 1)
        matrix = tf.SparseTensor(indices, tf.reshape(weights, [-1]), [2, table.shape[0]])
        if lookup_kind == "binary matmul":
            return tso.binary_sparse_dense_matmul(matrix, table)
        return tso.sparse_dense_matmul(matrix, table)

    def _pool_with_gather(self, lookup_kind):
        rows = tf.gather(self.tables[0], IDS)
        weights = tf.reshape(self.weights, [*IDS.shape, 1])
        if lookup_kind == "collection":
            mean = tf.reduce_sum(rows * weights, 1) / tf.reduce_sum(weights, 1)
            return mean * tf.reduce_mean(tf.gather(self.tables[1], IDS), 1)
        return tf.reduce_sum(rows * weights if lookup_kind.startswith("weighted") else rows, 1)


def get_used_rows(gradient):
    """Returns the first `USED_ROW_COUNT` rows as a dense tensor. A scalar is unchanged."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, USED_ROW_COUNT)
    return gradient[:USED_ROW_COUNT] if gradient.shape.rank else gradient


# Each differentiation method takes a function that computes the loss, the `sources` (two tables and
# the weights), and `access_table(value, dependencies)`. A method that computes two gradients calls
# `access_table` between them.


def differentiate_with_one_tape(compute_loss, sources, access_table=None):
    with tf.GradientTape() as tape:
        loss = compute_loss()
    return loss, tape.gradient(loss, sources)


def differentiate_with_two_tapes(compute_loss, sources, access_table):
    with tf.GradientTape() as outer_tape, tf.GradientTape() as inner_tape:
        loss = compute_loss()
    table_gradients = inner_tape.gradient(loss, sources[:2])
    cotangent = access_table(tf.ones([]), table_gradients)
    return loss, table_gradients, outer_tape.gradient(loss, sources, cotangent)


def differentiate_with_persistent_tape(compute_loss, sources, access_table):
    with tf.GradientTape(persistent=True) as tape:
        loss = compute_loss()
    table_gradients = tape.gradient(loss, sources[:2])
    cotangent = access_table(tf.ones([]), table_gradients)
    return loss, table_gradients, tape.gradient(loss, sources, cotangent)


def differentiate_with_tf_gradients(compute_loss, sources, access_table):
    loss = compute_loss()
    table_gradients = tf.gradients(loss, sources[:2])
    cotangent = access_table(tf.ones([]), table_gradients)
    return loss, table_gradients, tf.gradients(loss, sources, cotangent)


def differentiate_in_forward_mode(compute_loss, sources, access_table):
    tangents = [tf.ones(source.shape) / 4 for source in sources]
    with tf.autodiff.ForwardAccumulator(sources, tangents) as accumulator:
        loss = compute_loss()
    return loss, accumulator.jvp(loss, tf.UnconnectedGradients.ZERO)


def differentiate_weights_in_forward_mode(compute_loss, sources, access_table):
    return differentiate_in_forward_mode(compute_loss, sources[2:], access_table)


def differentiate_forward_over_reverse(compute_loss, sources, access_table):
    with tf.autodiff.ForwardAccumulator(sources[2], tf.ones(IDS.size)) as accumulator:
        loss, gradients = differentiate_with_one_tape(compute_loss, sources)
    values = [getattr(item, "values", item) for item in gradients if item is not None]
    tangents = accumulator.jvp(values, tf.UnconnectedGradients.ZERO)
    return loss, tf.add_n([tf.reduce_sum(tangent) for tangent in tangents])


def differentiate_twice(compute_loss, sources, access_table):
    with tf.GradientTape() as outer_tape:
        loss, gradients = differentiate_with_one_tape(compute_loss, sources)
        used_rows = [get_used_rows(gradient) for gradient in gradients if gradient is not None]
        squared_norm = tf.add_n([tf.reduce_sum(rows**2) for rows in used_rows])
    return loss, outer_tape.gradient(squared_norm, sources)


DIFFERENTIATION_METHODS = {
    "one tape": differentiate_with_one_tape,
    "two tapes": differentiate_with_two_tapes,
    "persistent tape": differentiate_with_persistent_tape,
    "tf.gradients": differentiate_with_tf_gradients,
    "forward mode": differentiate_in_forward_mode,
    "forward mode for weights": differentiate_weights_in_forward_mode,
    "forward over reverse": differentiate_forward_over_reverse,
    "second order": differentiate_twice,
}

# Pairs of an operation on the first table and its timing: before the lookup, between the lookup and
# the gradient, or after the gradient.
TABLE_ACCESSES = [
    (operation, timing)
    for operation in ("update", "gather", "dense read")
    for timing in ("before", "between", "after")
]


def run_table_operation(operation, table, uses_gather):
    """Returns the tensor or op on which later ops must depend, or None after an eager update."""
    if operation == "gather":
        return tf.gather(table, [2])
    if operation == "dense read":
        return tf.reduce_sum(table)
    delta = tf.IndexedSlices(tf.ones([2, WIDTH]) / 2, tf.constant([1, 5]))
    if uses_gather:
        return table.scatter_sub(delta).op
    apply_update("sgd", [table], delta, [], UpdateOptions(1.0))
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph().get_operations()[-1]


def get_unwrapped_lookup(module):
    return module.pool_rows


def wrap_in_function(module):
    return tf.function(lambda: module.pool_rows())


def wrap_in_cond(module):
    return lambda: tf.cond(module.weights[0] > 0, module.pool_rows, lambda: module.pool_rows() * 2)


def wrap_in_cond_and_function(module):
    return tf.function(wrap_in_cond(module))


def wrap_in_while_loop(module):
    def run_iteration(i, total):
        return i + 1, total / 2 + module.pool_rows()

    return lambda: tf.while_loop(lambda i, _: i < 2, run_iteration, (0, tf.zeros([2, WIDTH])))[1]


def save_and_load_lookup(module):
    """Also replaces the variables of `module` with the loaded ones."""
    module.function = tf.function(lambda: module.pool_rows(), input_signature=[])
    with tempfile.TemporaryDirectory() as directory:
        tf.saved_model.save(module, directory)
        loaded = tf.saved_model.load(directory)
    module.tables, module.weights = list(loaded.tables), loaded.weights
    return loaded.function


class ExecutionContext(NamedTuple):
    """How a program runs.

    Attributes:
        mode: Runs the entire program: "eager", "function" or "session".
        wrap_lookup: Takes a `LookupModule`, and returns the function that performs its lookup.
        get_strategy: Returns the distribution strategy, or None.
    """

    mode: str
    wrap_lookup: Callable = get_unwrapped_lookup
    get_strategy: Callable = lambda: None


EXECUTION_CONTEXTS = {
    "eager": ExecutionContext("eager"),
    "function": ExecutionContext("function"),
    "function under an eager tape": ExecutionContext("eager", wrap_in_function),
    "nested functions": ExecutionContext("function", wrap_in_function),
    "cond": ExecutionContext("function", wrap_in_cond),
    "cond under an eager tape": ExecutionContext("eager", wrap_in_cond_and_function),
    "while_loop": ExecutionContext("function", wrap_in_while_loop),
    "SavedModel": ExecutionContext("eager", save_and_load_lookup),
    "SavedModel in a function": ExecutionContext("function", save_and_load_lookup),
    "Session": ExecutionContext("session"),
    "MirroredStrategy": ExecutionContext("function", get_strategy=get_mirrored_strategy),
    "OneDeviceStrategy": ExecutionContext(
        "function", get_strategy=lambda: tf.distribute.OneDeviceStrategy("CPU:1")
    ),
    "CentralStorageStrategy": ExecutionContext(
        "function",
        get_strategy=lambda: tf.distribute.experimental.CentralStorageStrategy(
            ["CPU:0", "CPU:1"], "CPU:0"
        ),
    ),
}


def is_supported_case(lookup_kind, context_name, method_name, table_access):
    """Returns False if the `tf.gather` version cannot run, or loses its tangents."""
    context = EXECUTION_CONTEXTS[context_name]
    if method_name == "tf.gradients":
        return context.mode != "eager"
    if not method_name.startswith("forward") or context.wrap_lookup is get_unwrapped_lookup:
        return True
    return context_name == "function under an eager tape" and method_name != "forward over reverse"


class Program(NamedTuple):
    lookup_kind: str  # One of `LOOKUP_KINDS`.
    context: ExecutionContext
    method_name: str  # A key of `DIFFERENTIATION_METHODS`.
    table_access: tuple[str, str]  # One of `TABLE_ACCESSES`.
    row_count: int = LARGE_ROW_COUNT  # Of the first table.


class ProgramResult(NamedTuple):
    outputs: list  # The losses and derivatives of two runs.
    is_sparse: list[bool]  # For each output of one run, whether it is `IndexedSlices`.
    peak_growth: int  # The bytes that the second run adds to the peak memory.


def make_step_function(program, module, uses_gather, is_sparse):
    """Returns the function that runs `program` once, and fills the list `is_sparse`."""
    pool_rows = program.context.wrap_lookup(module)
    operation, timing = program.table_access

    def access_table(current_timing, value, dependencies=()):
        """Returns `value`. At the program's timing, it first runs the table operation."""
        if current_timing != timing:
            return value
        tensors = tf.nest.flatten([value, dependencies], expand_composites=True)
        with tf.control_dependencies([tensor for tensor in tensors if tensor is not None]):
            table = get_local_component(module.tables[0])
            access_op = run_table_operation(operation, table, uses_gather)
        with tf.control_dependencies([] if access_op is None else [access_op]):
            return tf.nest.map_structure(tf.identity, value)

    def compute_loss():
        with tf.control_dependencies([access_table("before", tf.ones([]))]):
            pooled = pool_rows()
        return tf.reduce_sum(tf.sin(access_table("between", pooled)))

    def run_step():
        differentiate = DIFFERENTIATION_METHODS[program.method_name]
        sources = [*module.tables, module.weights]
        outputs = differentiate(compute_loss, sources, functools.partial(access_table, "between"))
        outputs = tf.nest.flatten(outputs)
        is_sparse[:] = [isinstance(output, tf.IndexedSlices) for output in outputs]
        outputs = [tf.zeros([]) if output is None else get_used_rows(output) for output in outputs]
        return access_table("after", outputs)

    return run_step


def run_program(program, uses_gather):
    """Runs one version of `program` twice, and returns a `ProgramResult`."""
    mode = program.context.mode
    strategy = program.context.get_strategy()
    with contextlib.ExitStack() as stack:
        if mode == "session":
            stack.enter_context(tf.Graph().as_default())
            session = stack.enter_context(tf.compat.v1.Session())
        with strategy.scope() if strategy else contextlib.nullcontext():
            module = LookupModule(program.lookup_kind, uses_gather, program.row_count)
        is_sparse = []
        run_step = make_step_function(program, module, uses_gather, is_sparse)
        if mode == "session":
            function = functools.partial(session.run, run_step())
            session.run(tf.compat.v1.global_variables_initializer())
        elif strategy:
            function = tf.function(
                lambda: strategy.experimental_local_results(strategy.run(run_step)), autograph=False
            )
        else:
            function = run_step if mode == "eager" else tf.function(run_step, autograph=False)
        outputs = [function()]
        peak_growth = measure_peak_growth(lambda: outputs.append(function()))
    return ProgramResult(tf.nest.flatten(outputs), is_sparse, peak_growth)


def assert_matches_gather(program):
    """Asserts equal outputs, gradients that are at least as sparse, and no extra table copy."""
    expected = run_program(program, uses_gather=True)
    actual = run_program(program, uses_gather=False)
    for output_pair in zip(actual.outputs, expected.outputs, strict=True):
        # Broadcasting makes a gradient of None, which is a scalar 0 here, equal a matrix of zeros.
        np.testing.assert_allclose(*np.broadcast_arrays(*output_pair), rtol=2e-5, atol=2e-4)
    for is_sparse, must_be_sparse in zip(actual.is_sparse, expected.is_sparse, strict=True):
        assert is_sparse or not must_be_sparse, f"{actual.is_sparse=}, {expected.is_sparse=}"

    if program.context.wrap_lookup is wrap_in_while_loop:
        return  # TensorFlow accumulates the gradients of a loop in dense tensors.
    baseline_growth = expected.peak_growth
    # The baseline is too low if the allocator has reused freed memory, so it is measured again.
    for _ in range(12):
        if actual.peak_growth >= baseline_growth + TABLE_BYTES / 2:
            baseline_growth = run_program(program, uses_gather=True).peak_growth
    assert actual.peak_growth < baseline_growth + TABLE_BYTES / 2, (
        f"The peak memory grew by {actual.peak_growth:,} bytes, and by {baseline_growth:,} bytes "
        "with tf.gather."
    )


def compare_under_strategy(strategy):
    """Checks the reverse-mode programs on small tables, and prints their number."""
    context = ExecutionContext("function", get_strategy=lambda: strategy)
    method_names = [name for name in DIFFERENTIATION_METHODS if not name.startswith("forward")]
    table_accesses = [access for access in TABLE_ACCESSES if access[1] == "between"]
    cases = select_pairwise_cases([LOOKUP_KINDS, method_names, table_accesses])
    for lookup_kind, method_name, table_access in cases:
        program = Program(lookup_kind, context, method_name, table_access, USED_ROW_COUNT)
        assert_matches_gather(program)
    print(len(cases))


if __name__ == "__main__":
    if sys.argv[1] == "ParameterServerStrategy":
        with LocalCluster(workers=1, parameter_servers=2) as cluster:
            compare_under_strategy(cluster.make_strategy(None))
    else:
        compare_under_strategy(tf.distribute.MultiWorkerMirroredStrategy())
