"""Pooled lookups: feature parsing, the bag ops, their gradients and their fallbacks."""

from tf_sparse_ops._src.embedding.registration import register_bag_ops

register_bag_ops()
