"""The optimizers for Keras 2, which is the package `tf_keras`."""
