"""Generates seeded random calls of the ops that `accelerate` overrides.

Usage: accelerate_calls OUTPUT_DIRECTORY {stock,accelerated} THREAD_COUNT

The program runs the calls, and writes one file of results for each op. With more than one thread,
it runs only the large calls. FUZZ_CALLS sets the number of calls for each op.
"""

import enum
import os
import pickle
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from tests.testing.parameters import FLOAT_DTYPES, ROW_WIDTHS
from tf_sparse_ops import _bindings

CALL_COUNT = int(os.environ.get("FUZZ_CALLS", 40))
RESOURCE_ARGUMENTS = ("resource", "var", "accum", "linear")
LARGE_ID_COUNT = 30_000
# An op without a resource input may fall back to TensorFlow's kernel for fewer ids.
MIN_OVERRIDDEN_ID_COUNT = 600


class ArgumentSampler:
    """Draws the arguments of one valid call.

    Attributes:
        uses_kernel_override: False if the call may fall back to TensorFlow's kernel.
        max_term_count: The maximum number of terms in one rounded result, or 0 if all results must
            be bitwise equal to TensorFlow's.
    """

    def __init__(self, op_type, seed):
        self.op_type = op_type
        self.rng = np.random.default_rng([seed, *op_type.encode()])
        dtypes = ["float32", "float64"] if "Proximal" in op_type else [*FLOAT_DTYPES, "float32"]
        self.dtype = tf.as_dtype(dtypes[seed % len(dtypes)]).as_numpy_dtype
        self.is_half_precision = np.dtype(self.dtype).itemsize == 2
        vector_shapes = [(width,) for width in ROW_WIDTHS if 1 < width <= 64]
        self.row_shape = self.choose((), (1,), (2, 3), (0,), *vector_shapes)
        if seed % 8 == 0:
            self.id_count = LARGE_ID_COUNT
        else:
            self.id_count = self.choose(0, 1, 7, 600, 600, 1500, 1500, 2400)
        self.row_count = self.id_count + 3 if self.is_half_precision else self.choose(2, 50, 3000)
        self.uses_kernel_override = 0 not in self.row_shape and (
            self.id_count >= MIN_OVERRIDDEN_ID_COUNT or op_type.startswith("Resource")
        )
        self.max_term_count = 0

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def choose_mostly_overridden(self, overridden_value, *fallback_values):
        """Returns `overridden_value`, or in 1 of 6 calls a valid value that causes a fallback."""
        if self.rng.integers(6):
            return overridden_value
        self.uses_kernel_override = False
        return self.choose(*fallback_values)

    def draw_bool(self):
        return self.choose(False, True)

    def cast_to_random_index_dtype(self, values):
        return np.asarray(values).astype(self.choose("int32", "int64"))

    def draw_floats(self, *shape, min_value=-1):
        return np.asarray(self.rng.uniform(min_value, 1, shape)).astype(self.dtype)

    def draw_rows(self, *leading_shape, min_value=-1):
        return self.draw_floats(*leading_shape, *self.row_shape, min_value=min_value)

    def draw_rows_of_random_bits(self, *leading_shape):
        """The result includes subnormals, and NaNs with any payload."""
        shape = (*leading_shape, *self.row_shape)
        byte_count = np.dtype(self.dtype).itemsize * int(np.prod(shape))
        return np.frombuffer(self.rng.bytes(byte_count), self.dtype).reshape(shape)

    def draw_ids(self, affects_rounding=False):
        """Returns a vector of row indices. With `affects_rounding`, updates `max_term_count`."""
        if self.is_half_precision and affects_rounding:
            # With more than two duplicates, the error bound would accept any result.
            ids = self.rng.permutation(2 * self.row_count)[: self.id_count] // 2
        else:
            ids = self.row_count * self.rng.random(self.id_count) ** self.choose(1, 4)
        if self.rng.integers(4) == 0:
            ids = np.sort(ids)
        ids = self.cast_to_random_index_dtype(ids)
        if affects_rounding:
            self.max_term_count = max(self.max_term_count, np.bincount(ids).max(initial=1))
        return ids

    def draw_ids_of_any_rank(self):
        ids, count = self.draw_ids(), self.id_count
        if count % 12 == 0:
            return ids.reshape(self.choose((count,), (count // 3, 3), (2, count // 12, 6)))
        return ids.reshape(()) if count == 1 else ids


def draw_unique_call(sampler):
    value_kind = sampler.choose("floats", "floats", "ids", "wide ids", "strings")
    sampler.uses_kernel_override = sampler.id_count >= MIN_OVERRIDDEN_ID_COUNT
    x = sampler.draw_ids()
    if value_kind == "floats":
        sampler.uses_kernel_override &= not sampler.is_half_precision
        subnormal = ml_dtypes.finfo(sampler.dtype).smallest_subnormal
        edge_cases = [0, -0.0, np.nan, np.inf, sampler.choose_mostly_overridden(1, subnormal)]
        values = np.array([*edge_cases, *sampler.draw_floats(200)], sampler.dtype)
        x = values[x % len(values)]
    elif value_kind == "wide ids":
        x = x * -(np.iinfo(x.dtype).max // 7)
    elif value_kind == "strings":
        x = np.array([b"\0\xff" * (i % 20) + b"%d" % i * (i % 3) for i in x], object)
    return {"x": x, "out_idx": sampler.choose(tf.int32, tf.int64)}


def draw_matmul_call(sampler):
    inner_size = 70
    adjoint_a, adjoint_b = sampler.draw_bool(), sampler.draw_bool()
    rows = sampler.draw_ids(affects_rounding=True)
    indices = np.stack([rows, sampler.draw_ids() % inner_size], 1)
    a_shape = [sampler.row_count, inner_size]
    b = sampler.draw_floats(inner_size, int(np.prod(sampler.row_shape)))
    return {
        "a_indices": sampler.cast_to_random_index_dtype(indices[:, ::-1] if adjoint_a else indices),
        "a_values": sampler.draw_floats(sampler.id_count),
        "a_shape": np.array(a_shape[::-1] if adjoint_a else a_shape),
        "b": b.T if adjoint_b else b,
        "adjoint_a": adjoint_a,
        "adjoint_b": adjoint_b,
    }


def draw_sparse_segment_call(sampler):
    segment_ids = np.sort(sampler.draw_ids(affects_rounding=True)) + sampler.choose(0, 2)
    arguments = {
        "data": sampler.draw_rows(sampler.row_count),
        "indices": sampler.draw_ids(),
        "segment_ids": segment_ids,
    }
    if "NumSegments" in sampler.op_type:
        segment_count = segment_ids.max(initial=0) + sampler.choose(1, 9)
        arguments["num_segments"] = sampler.cast_to_random_index_dtype(segment_count)
    return arguments | {"sparse_gradient": sampler.draw_bool()}


def draw_sparse_segment_gradient_call(sampler):
    # Without ids, TensorFlow's kernel leaves its output uninitialized.
    sampler.id_count = max(sampler.id_count, 1)
    row_count_name = "dense_output_dim0" if sampler.op_type.endswith("V2") else "output_dim0"
    return {
        "grad": sampler.draw_rows(sampler.row_count),
        "indices": sampler.draw_ids(affects_rounding=True),
        "segment_ids": sampler.draw_ids(),
        row_count_name: np.array(sampler.row_count, "int32"),
    }


def draw_unsorted_segment_sum_call(sampler):
    segment_ids = sampler.draw_ids_of_any_rank()
    # The op skips negative segment ids.
    segment_ids = np.asarray(segment_ids - sampler.choose(0, 0, 3), segment_ids.dtype)
    return {
        "data": sampler.draw_rows(*segment_ids.shape),
        "segment_ids": segment_ids,
        "num_segments": sampler.cast_to_random_index_dtype(sampler.row_count),
    }


def draw_gather_call(sampler):
    table = sampler.draw_rows_of_random_bits(sampler.row_count)
    ids = sampler.draw_ids_of_any_rank()
    first_axis = sampler.choose(0, -table.ndim)
    axis, batch_dims = sampler.choose_mostly_overridden((first_axis, 0), (1, 0), (1, 1))
    if axis == 1:
        table, ids = np.stack([table, table[::-1]]), np.stack([ids, ids // 2])
    if sampler.op_type == "GatherV2":
        axis = sampler.cast_to_random_index_dtype(axis)
        return {"params": table, "indices": ids, "axis": axis, "batch_dims": batch_dims}
    return {
        "resource": table,
        "indices": ids,
        "dtype": table.dtype,
        "batch_dims": int(axis == 1),
        "validate_indices": sampler.draw_bool(),
    }


def draw_scatter_call(sampler):
    ids = sampler.draw_ids_of_any_rank()
    is_assignment = "Update" in sampler.op_type
    draw_rows = sampler.draw_rows_of_random_bits if is_assignment else sampler.draw_rows
    updates = sampler.choose_mostly_overridden(draw_rows(*ids.shape), sampler.draw_floats())
    return {"resource": draw_rows(sampler.row_count), "indices": ids, "updates": updates}


def draw_sparse_apply_call(sampler):
    op_type = sampler.op_type
    arguments = {
        "var": sampler.draw_rows(sampler.row_count),
        "accum": sampler.draw_rows(sampler.row_count, min_value=0.1),
        "grad": sampler.draw_rows(sampler.id_count),
        "indices": sampler.draw_ids(affects_rounding=True),
        "use_locking": sampler.draw_bool(),
    }
    scalars = {"lr": 0.5}
    if "Proximal" in op_type or "Ftrl" in op_type:
        scalars["l1"] = sampler.choose(0, 0.25)
        scalars["l2"] = sampler.choose(0, 0.125)
    if "Ftrl" in op_type:
        arguments["linear"] = sampler.draw_rows(sampler.row_count)
        arguments["multiply_linear_by_lr"] = sampler.draw_bool()
        scalars["lr_power"] = sampler.choose_mostly_overridden(-0.5, -0.25, 0)
        if "V2" in op_type:
            scalars["l2_shrinkage"] = sampler.choose(0, 0.0625)
    elif "Proximal" not in op_type:
        arguments["update_slots"] = sampler.draw_bool()
        if "V2" in op_type:
            scalars["epsilon"] = sampler.choose(0, 0.25)
    if sampler.rng.integers(4) == 0:
        # Every third row is zero in the gradient and in all variables, which produces NaN.
        arguments["grad"][arguments["indices"] % 3 == 0] = 0
        for name in list_resource_arguments(arguments):
            arguments[name][::3] = 0
    return arguments | {name: np.array(value, sampler.dtype) for name, value in scalars.items()}


SPARSE_SEGMENT_OPS = ["SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN"]
# Maps each overridden op type to the function that draws its arguments.
CALL_GENERATORS = {
    "Unique": draw_unique_call,
    "UniqueWithCounts": draw_unique_call,
    "SparseTensorDenseMatMul": draw_matmul_call,
    **{
        op_type + suffix: draw_sparse_segment_call
        for op_type in SPARSE_SEGMENT_OPS
        for suffix in ("", "WithNumSegments")
    },
    **{
        op_type + suffix: draw_sparse_segment_gradient_call
        for op_type in SPARSE_SEGMENT_OPS
        for suffix in ("Grad", "GradV2")
    },
    "UnsortedSegmentSum": draw_unsorted_segment_sum_call,
    "GatherV2": draw_gather_call,
    "ResourceGather": draw_gather_call,
    **{f"ResourceScatter{suffix}": draw_scatter_call for suffix in ("Add", "Sub", "Update")},
    **{
        f"ResourceSparseApply{rule}": draw_sparse_apply_call
        for rule in ("Adagrad", "AdagradV2", "ProximalAdagrad", "Ftrl", "FtrlV2")
    },
}


class Corruption(enum.Enum):
    RANK = enum.auto()
    SIZE = enum.auto()
    VALUE = enum.auto()


CORRUPTION_CYCLE = [Corruption.RANK, Corruption.SIZE, *[Corruption.VALUE] * 3]


def list_resource_arguments(arguments):
    return [name for name in RESOURCE_ARGUMENTS if name in arguments]


def corrupt_call(sampler, arguments, corruption):
    """Changes the rank, size, dtype or value of one array, which usually invalidates the call.

    A resource argument may become None, for an uninitialized variable, or the name of another
    argument, for an alias.
    """
    array_names = [name for name, value in arguments.items() if isinstance(value, np.ndarray)]
    name = sampler.choose(*array_names)
    value = arguments[name].copy()
    # After a change of rank, a whole input may become each row of a segment op's output.
    max_output_size = (
        sampler.row_count * max(sampler.row_count, sampler.id_count) * np.prod(sampler.row_shape)
    )
    if corruption is Corruption.RANK and "Segment" in sampler.op_type and max_output_size > 10**7:
        corruption = Corruption.SIZE

    if corruption is Corruption.RANK:
        adds_axis = sampler.draw_bool() or not value.size or not value.ndim
        value = value[None] if adds_axis else value[0, ...]
    elif corruption is Corruption.SIZE and value.ndim:
        # TensorFlow's scatter kernels do not check the width, and would read out of bounds.
        removes_row = sampler.draw_bool() or "Scatter" in sampler.op_type
        value = value[:-1] if removes_row else value[..., 1:]
    elif name in RESOURCE_ARGUMENTS:
        replacements = {"accum": "var", "resource": np.ones(value.shape, np.float64)}
        value = sampler.choose(None, replacements.get(name))
    elif name == "a_shape":  # A negative size would abort TensorFlow's kernel.
        value[sampler.choose(0, 1)] //= 2
    elif value.size and value.dtype.kind == "i":
        # An extreme output size would be allocated, and the minimum axis aborts the process.
        is_size_or_axis = value.size <= 2 or (
            name == "segment_ids" and sampler.op_type in SPARSE_SEGMENT_OPS
        )
        info = np.iinfo(value.dtype)
        extremes = [-9] if is_size_or_axis else [info.min, info.max]
        element = sampler.choose(-1, 0, value.max() + 1, value.max() + 9, *extremes)
        value.flat[sampler.choose(0, -1, value.size // 2)] = element
    elif value.size and value.dtype != object:
        element = sampler.choose(-1, 0, np.nan) if value.ndim == 0 else np.nan
        value.flat[sampler.rng.integers(value.size)] = element
    sampler.uses_kernel_override = False
    return arguments | {name: value}


def draw_call(op_type, seed):
    """Returns the sampler and the arguments of a call. Every third call is corrupted."""
    sampler = ArgumentSampler(op_type, seed)
    arguments = CALL_GENERATORS[op_type](sampler)
    # A batched gather runs TensorFlow's kernel, which aborts if the batch sizes differ.
    is_batched_gather = op_type == "ResourceGather" and arguments["batch_dims"]
    if seed % 3 == 2 and not is_batched_gather:
        corruption = CORRUPTION_CYCLE[seed // 3 % len(CORRUPTION_CYCLE)]
        arguments = corrupt_call(sampler, arguments, corruption)
    return sampler, arguments


def run_call(op_type, arguments):
    """Returns the name of the raised error or None, and the outputs followed by the variables."""
    inputs, variables = dict(arguments), {}
    for name in list_resource_arguments(arguments):
        value = arguments[name]
        if isinstance(value, np.ndarray):
            variables[name] = tf.Variable(value)
            inputs[name] = variables[name].handle
        elif value is None:
            inputs[name] = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="unset")
        else:
            inputs[name] = inputs[value]
    for name, value in inputs.items():
        if isinstance(value, np.ndarray):
            inputs[name] = tf.constant(value, tf.string if value.dtype == object else None)

    snapshots = {name: variable.read_value() for name, variable in variables.items()}
    error_name, outputs = None, None
    try:
        outputs = getattr(tf.raw_ops, op_type)(**inputs)
    except tf.errors.OpError as error:
        error_name = type(error).__name__
    for name, snapshot in snapshots.items():
        assert snapshot.numpy().tobytes() == arguments[name].tobytes(), (
            f"{op_type} modified a tensor that was read from {name} before the call."
        )
    tensors = [*([] if outputs is None else tf.nest.flatten(outputs)), *variables.values()]
    return error_name, [np.asarray(tensor.numpy()) for tensor in tensors]


def main(output_directory, variant, thread_count):
    """Prints a header line before each call, so that a test can attribute TensorFlow's log."""
    os.dup2(1, 2)
    tf.config.threading.set_intra_op_parallelism_threads(thread_count)
    simd_targets = tso.build_info()["simd_targets"]
    if variant == "accelerated":
        tso.accelerate()
    for op_type in CALL_GENERATORS:
        results = {}
        for seed in range(CALL_COUNT):
            if thread_count > 1 and ArgumentSampler(op_type, seed).id_count < LARGE_ID_COUNT:
                continue
            print(f"\ncall {op_type} {seed}", flush=True)
            sampler, arguments = draw_call(op_type, seed)
            _bindings.force_target(sampler.choose(*simd_targets))
            error_name, arrays = run_call(op_type, arguments)
            results[seed] = {
                "error_name": error_name,
                "arrays": arrays,
                "uses_kernel_override": sampler.uses_kernel_override,
                "max_term_count": sampler.max_term_count,
            }
        Path(output_directory, op_type).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
