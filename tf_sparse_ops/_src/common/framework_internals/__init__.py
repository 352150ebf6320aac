"""Dependencies on private names of TensorFlow and Keras, and on the Python call stack.

Each has no supported replacement. tests/common/test_framework_internals.py lists the private
members that the package uses, so that an upgrade of either framework shows what has changed.
"""
