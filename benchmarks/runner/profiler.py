"""Measures the time of each op type in a case, with TensorFlow's profiler."""

import collections
import re
import tempfile
import time
from pathlib import Path

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from benchmarks.runner.harness import BATCH_COUNT, BenchmarkCase

# The executor names the event of a kernel "node_name:OpType".
KERNEL_EVENT_PATTERN = re.compile(r"[^\s:]+:(?P<op_type>[\w>]+)")
MAX_RUN_COUNT = 100  # Bounds the size of the trace.


def measure_op_times(case: BenchmarkCase, seconds: float) -> dict[str, float]:
    """Returns the mean milliseconds per step of each op type, in descending order.

    An op's time is its wall time. Ops can run concurrently, so the sum can exceed the step's time.
    """
    # Level 3 includes the ops that the executor classifies as inexpensive.
    options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=3, python_tracer_level=0)
    run_count = 0
    with tempfile.TemporaryDirectory() as log_directory:
        with tf.profiler.experimental.Profile(log_directory, options):
            deadline = time.perf_counter() + seconds
            while run_count == 0 or (run_count < MAX_RUN_COUNT and time.perf_counter() < deadline):
                case.run(run_count % BATCH_COUNT)
                run_count += 1
        (trace_path,) = Path(log_directory).rglob("*.xplane.pb")
        trace = xplane_pb2.XSpace.FromString(trace_path.read_bytes())
    step_count = run_count * case.steps_per_run
    return {
        op_type: picoseconds / 1e9 / step_count
        for op_type, picoseconds in _sum_kernel_picoseconds(trace).most_common()
    }


def _sum_kernel_picoseconds(trace: xplane_pb2.XSpace) -> collections.Counter[str]:
    picoseconds: collections.Counter[str] = collections.Counter()
    for plane in trace.planes:
        for line in plane.lines:
            for event in line.events:
                event_name = plane.event_metadata[event.metadata_id].name
                if match := KERNEL_EVENT_PATTERN.fullmatch(event_name):
                    picoseconds[match["op_type"]] += event.duration_ps
    return picoseconds
