"""The optimizers of `tso.optimizers` for Keras 2, which is the package `tf_keras`."""

try:
    import tf_keras
except ModuleNotFoundError as error:
    raise ImportError(
        "tf_sparse_ops.keras2 requires Keras 2. Run: pip install 'tf_keras==2.22.*'"
    ) from error

from tf_sparse_ops._src.optimizers.keras2.classes import (
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    AdamW,
    Ftrl,
    LazyAdam,
    ProximalAdagrad,
    RowwiseAdagrad,
)

LossScaleOptimizer = tf_keras.mixed_precision.LossScaleOptimizer  # It keeps gradients sparse.

__all__ = [
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Ftrl",
    "LazyAdam",
    "LossScaleOptimizer",
    "ProximalAdagrad",
    "RowwiseAdagrad",
]
