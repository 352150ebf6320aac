"""Keras layers that read a few rows of large tables."""

from tf_sparse_ops._src.common import legacy_formats as _legacy_formats
from tf_sparse_ops._src.dynamic.table_spec import DynamicTable
from tf_sparse_ops._src.layers.collection import EmbeddingBagCollection
from tf_sparse_ops._src.layers.collection_specs import Feature, Table
from tf_sparse_ops._src.layers.dynamic_embedding_bag import DynamicEmbeddingBag
from tf_sparse_ops._src.layers.embedding_bag import EmbeddingBag
from tf_sparse_ops._src.layers.interactions import DotInteraction, FactorizationMachine
from tf_sparse_ops._src.layers.sparse_dense import SparseDense
from tf_sparse_ops._src.layers.target_attention import TargetAttention

__all__ = [
    "DotInteraction",
    "DynamicEmbeddingBag",
    "DynamicTable",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "FactorizationMachine",
    "Feature",
    "SparseDense",
    "Table",
    "TargetAttention",
]

_legacy_formats.alias_pickled_modules(
    __name__, "collection", "dynamic_bag", "dynamic_table", "embedding_bag", "sparse_dense"
)
