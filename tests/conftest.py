"""Process-wide settings, which must precede the first TensorFlow op."""

import gc
import os

# Also hides the error that TensorFlow logs on a machine without a CUDA driver.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
if "ALL_CASES" not in os.environ:
    # XLA's own passes still run. LLVM's take a third of the time of a test that compiles.
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    )
gc.disable()  # Until the test modules are imported, which creates almost no garbage.

import tensorflow as tf  # noqa: E402

# Two logical CPUs for MirroredStrategy.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
tf.get_logger().setLevel("ERROR")


def pytest_collection_finish():
    """Excludes the imported modules from garbage collection, which otherwise takes 10% of a run."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
