"""The Keras 3 layers, their serialization, and the eviction callback."""
