"""Tests of `embedding_bag`, its gradients and quantized tables."""
