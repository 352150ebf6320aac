"""Keras callbacks."""

from tf_sparse_ops._src.layers.evict_callback import Evict

__all__ = ["Evict"]
