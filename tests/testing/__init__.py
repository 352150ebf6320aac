"""The code that test modules share. No test module imports another test module.

This file imports nothing, so that importing `processes` does not load tf_sparse_ops.
"""
