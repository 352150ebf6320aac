"""Functions that build a `BenchmarkCase`, for tf_sparse_ops and for the baselines.

The main process imports these modules to list the cases, and a worker imports only the modules
that its cases use. A library that only some workers may load, such as PyTorch or `tf_keras`, is
therefore imported inside the functions.

A `use_tso` parameter selects tf_sparse_ops if true, and the TensorFlow or Keras baseline if false.
"""
