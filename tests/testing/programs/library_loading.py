"""Programs that start without the tf_sparse_ops package imported.

Usage: library_loading FUNCTION_NAME [LIBRARY_PATH]
"""

import ctypes
import importlib
import sys

import numpy as np
import tensorflow as tf


def import_with_older_tensorflow():
    tf.__version__ = "2.21.0"
    importlib.import_module("tf_sparse_ops")


def run_op_in_graph(library_path):
    raw_ops = tf.load_op_library(library_path)
    compute_unique = tf.function(lambda x: raw_ops.sparse_ops_unique(x).y)
    print(compute_unique([4, 4, 2]).numpy())
    assert "tf_sparse_ops" not in sys.modules


def accelerate_through_c_function(library_path):
    """Prints a table after a scatter, and whether two reads of it share their memory."""
    tf.load_op_library(library_path)
    assert ctypes.CDLL(library_path).TsoAccelerate() == 0
    table = tf.Variable([[1.0], [2.0]])
    table.scatter_add(tf.IndexedSlices([[1.0], [3.0]], [1, 1]))
    reads = [memoryview(table.read_value()) for _ in range(2)]
    print(table.numpy().ravel(), np.shares_memory(*reads))
    assert "tf_sparse_ops" not in sys.modules


if __name__ == "__main__":
    function_name, *arguments = sys.argv[1:]
    globals()[function_name](*arguments)
