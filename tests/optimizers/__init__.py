"""Tests of the Keras 3 and Keras 2 optimizers."""
