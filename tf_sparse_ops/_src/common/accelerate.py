"""Overrides the CPU kernels of TensorFlow's sparse ops with those of this package."""

from __future__ import annotations

import warnings

import tensorflow as tf

from tf_sparse_ops._src.common.allocator import retain_freed_buffers
from tf_sparse_ops._src.common.framework_internals import tf_internals
from tf_sparse_ops._src.common.library import call_library_function, list_accelerated_ops


def accelerate(tune_allocator: bool = True) -> None:
    """Runs TensorFlow's own sparse ops on this package's kernels, for the rest of the process.

    Gathers, scatters, segment sums, `tf.unique`, the sparse-dense matrix product and the sparse
    updates of Adagrad, ProximalAdagrad and Ftrl keep their errors and, within rounding, their
    results. Graphs keep their ops, so a model that is saved afterwards runs without this package.

    Call it before the program's first op: a `Session` keeps the kernels that it has created, and a
    variable that TensorFlow's sparse kernels have accessed is copied by every later read. Repeated
    calls have no effect. `build_info()["accelerated_ops"]` lists the overridden ops.

    >>> tso.accelerate()  # doctest: +SKIP

    Args:
        tune_allocator: Whether to make malloc keep freed buffers of up to 32 MiB for reuse, so that
            the tensors of a step cause no page faults. This applies to the whole process, whose
            memory then stays at the peak that such buffers reach.

    Raises:
        RuntimeError: If TensorFlow's kernels cannot be overridden.
    """
    if tune_allocator:
        retain_freed_buffers()
    if list_accelerated_ops():
        return
    if error_message := call_library_function("TsoAccelerate"):
        raise RuntimeError(f"accelerate() failed to override TensorFlow's kernels: {error_message}")
    # Ops and functions that have already run would otherwise keep their cached kernels.
    tf_internals.eager_context().clear_kernel_cache()
    if tf.config.get_visible_devices("GPU"):
        warnings.warn(
            "After accelerate(), TensorFlow prefers the CPU to the GPU for the accelerated ops, "
            "unless a tf.device scope or a variable determines their device.",
            stacklevel=2,
        )
