workspace(name = "tf_sparse_ops")

load("//:tools/tensorflow.bzl", "installed_tensorflow")

installed_tensorflow(name = "tensorflow")
