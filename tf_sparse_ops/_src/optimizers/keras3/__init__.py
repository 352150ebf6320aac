"""The optimizers for Keras 3."""
