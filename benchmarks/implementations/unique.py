"""`unique` with tf_sparse_ops and with TensorFlow."""

import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks.implementations.common import ExecutionMode, make_tf_case
from benchmarks.runner.harness import BenchmarkCase
from benchmarks.workloads import UniqueWorkload


def make_unique_case(
    workload: UniqueWorkload,
    use_tso: bool,
    mode: ExecutionMode = "function",
    with_counts: bool = False,
    **options: bool,
) -> BenchmarkCase:
    """The checked output is the inverse index, which must match exactly."""
    library = tso if use_tso else tf
    find_unique = library.unique_with_counts if with_counts else library.unique
    inputs = [(tf.constant(values),) for values in workload.make_inputs()]
    case = make_tf_case(lambda values: find_unique(values, **options), inputs, mode)
    return case._replace(get_output=lambda: case.run(1)[1], tolerance=0)
