"""Runs a function eagerly, as a graph, with the fallback ops, or under XLA."""

import os

import tensorflow as tf

import tf_sparse_ops as tso

# The modes that run the C++ kernels of tf_sparse_ops.
KERNEL_MODES = ["eager", "function"]
# Sanitizer runs set KERNELS_ONLY: the fallbacks run no instrumented code, and XLA is very slow.
EXECUTION_MODES = KERNEL_MODES if "KERNELS_ONLY" in os.environ else [*KERNEL_MODES, "stock", "xla"]


def wrap_for_mode(mode, function):
    """Returns a callable that runs `function` in `mode`: "eager", "function", "stock" or "xla"."""
    if mode == "eager":
        return function
    if mode == "stock":
        return tf.function(tso.stock_ops()(function), autograph=False)
    return tf.function(function, jit_compile=mode == "xla", autograph=False)
