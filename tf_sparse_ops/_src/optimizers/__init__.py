"""The optimizers.

An optimizer is an `algorithms.Algorithm` run by `base.SparseOptimizerBase`. The subpackages
`keras3` and `keras2` each implement `adapter.KerasAdapter`, and define the public classes.
"""
