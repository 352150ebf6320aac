"""Helpers for the implementations that run in TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_ops as tso
from benchmarks.runner.harness import BenchmarkCase
from benchmarks.workloads import LookupWorkload

ExecutionMode = Literal["function", "eager", "xla"]


def make_tf_case(
    function: Callable[..., object],
    inputs: Sequence[Sequence[object]],
    mode: ExecutionMode = "function",
    **case_fields: Any,
) -> BenchmarkCase:
    """Returns a case that calls `function` with each argument list of `inputs` in rotation."""
    if mode != "eager":
        function = tf.function(function, jit_compile=mode == "xla", reduce_retracing=True)
    return BenchmarkCase(lambda index: function(*inputs[index % len(inputs)]), **case_fields)


def make_variable(values: np.ndarray, dtype: str) -> tf.Variable:
    """Returns a variable after a dense write. Copy-on-read mode would slow the baselines."""
    variable = tf.Variable(tf.cast(values, dtype))
    variable.assign_add(tf.zeros_like(variable))
    return variable


def make_collection(workload: LookupWorkload, **layer_options: Any) -> keras.Layer:
    """Returns a collection with one summed feature for each table of `workload`."""
    names = workload.table_names
    return tso.layers.EmbeddingBagCollection(
        {name: tso.layers.Table(workload.row_count, workload.width) for name in names},
        {name: tso.layers.Feature(name) for name in names},
        concatenate=True,
        **layer_options,
    )


def get_tolerance(workload: LookupWorkload) -> float:
    """Allows for TensorFlow's ops, which sum sequentially and in the dtype of their input."""
    if workload.dtype in ("float16", "bfloat16"):
        # Each addition in a bag rounds, and the errors accumulate as a random walk.
        unit_roundoff = 2.0**-8 if workload.dtype == "bfloat16" else 2.0**-11
        return 4 * workload.bag_size**0.5 * unit_roundoff
    return 2e-2 if workload.skew == "hot" else 1e-3
