"""Programs that call `accelerate`, which cannot be undone within a process.

Usage: accelerate_activation FUNCTION_NAME [ARGUMENT...]
"""

import os
import resource
import statistics
import sys

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_ops as tso
from tests.testing.memory import read_status_bytes


def accelerate_repeatedly():
    """Prints "stage" before each of three rounds of ops, and finally the accelerated op types.

    Each round runs two small Unique ops, and then calls `accelerate`.
    """
    os.dup2(1, 2)
    compute_unique = tf.function(tf.unique)
    draw_random_number = tf.function(lambda: tf.random.uniform([], seed=1))
    for _ in range(3):
        print("stage", flush=True)
        compute_unique(tf.constant([1, 1]))
        tf.unique([1, 1])
        previous_number = draw_random_number()
        tso.accelerate()
    # Clearing the kernel cache again would restart the random sequence.
    assert draw_random_number() != previous_number
    print("stage", *tso.build_info()["accelerated_ops"], flush=True)


def pass_inputs_that_abort_tensorflow():
    """Checks that each input that aborts TensorFlow's own kernel raises an error instead."""
    tso.accelerate()
    var, accum = (tf.Variable(tf.ones([2], tf.float64)) for _ in range(2))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"float32 \[1\].* float64"):
        tf.raw_ops.ResourceSparseApplyAdagrad(
            var=var.handle, accum=accum.handle, lr=-1.0, grad=[1.0], indices=[0]
        )
    with pytest.raises(tf.errors.InvalidArgumentError, match="axis = -2147483648"):
        tf.raw_ops.GatherV2(params=[1.0], indices=[0], axis=-(2**31))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"indices .*\[0\]"):
        tf.Variable(tf.ones([0])).scatter_add(tf.IndexedSlices([1.0] * 2000, [0] * 2000))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"updates .*\[3,0\]"):
        tf.Variable(tf.ones([3, 0])).scatter_update(tf.IndexedSlices([[1.0]], [2]))
    for row_count in (-1, 2**62):
        with pytest.raises(tf.errors.InvalidArgumentError, match=str(row_count)):
            tf.raw_ops.SparseTensorDenseMatMul(
                a_indices=[[0, 0]], a_values=[1.0], a_shape=[row_count, 1], b=[[1.0] * 4]
            )


def measure_allocator(tune_allocator):
    """Prints the page faults of a step, and the MiB that 200 more steps and a large tensor keep."""
    tso.accelerate(tune_allocator=tune_allocator == "True")

    @tf.function
    def run_step(size):
        return tf.reduce_sum(tf.add_n([tf.fill([size], float(i)) for i in range(12)]))

    fault_counts = []
    for _ in range(15):
        initial_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        run_step(tf.constant(2**21))  # 12 tensors of 8 MiB.
        fault_counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - initial_count)
    initial_bytes = read_status_bytes("VmRSS")
    for size in np.random.default_rng(0).integers(2**20, size=200, dtype=np.int32):
        run_step(tf.constant(size))
    tf.fill([2**27], 1.0)
    print(statistics.median(fault_counts), (read_status_bytes("VmRSS") - initial_bytes) / 2**20)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
