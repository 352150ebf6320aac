"""Keras 3 optimizers for sparse gradients. Most update only the rows in a batch."""

from tf_sparse_ops._src.common import legacy_formats as _legacy_formats
from tf_sparse_ops._src.optimizers.keras3.classes import (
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
from tf_sparse_ops._src.optimizers.keras3.loss_scale import LossScaleOptimizer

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

_legacy_formats.alias_pickled_modules(__name__, "adafactor", "classes", "elementwise", "loss_scale")
