"""Fast sparse training on CPUs for TensorFlow and Keras 3."""

# First, because it checks the version of TensorFlow.
from tf_sparse_ops._src.common.library import build_info, library_path

# isort: split
from tf_sparse_ops import callbacks, layers, optimizers
from tf_sparse_ops._src.common.accelerate import accelerate
from tf_sparse_ops._src.common.dispatch import stock_ops
from tf_sparse_ops._src.embedding.embedding_bag import embedding_bag
from tf_sparse_ops._src.ops.adafactor import fused_ada_factor
from tf_sparse_ops._src.ops.indexed_slices import sum_duplicates
from tf_sparse_ops._src.ops.interactions import dot_interaction, factorization_machine
from tf_sparse_ops._src.ops.matmul import binary_sparse_dense_matmul, sparse_dense_matmul
from tf_sparse_ops._src.ops.unique import unique, unique_with_counts
from tf_sparse_ops._src.ops.update import sparse_apply_proximal_adagrad
from tf_sparse_ops._src.serving.export import export

__version__ = "0.4.0"

__all__ = [
    "accelerate",
    "binary_sparse_dense_matmul",
    "build_info",
    "callbacks",
    "dot_interaction",
    "embedding_bag",
    "export",
    "factorization_machine",
    "fused_ada_factor",
    "layers",
    "library_path",
    "optimizers",
    "sparse_apply_proximal_adagrad",
    "sparse_dense_matmul",
    "stock_ops",
    "sum_duplicates",
    "unique",
    "unique_with_counts",
]
