"""Benchmarks of tf_sparse_ops against baselines. Run them with `make bench`."""
