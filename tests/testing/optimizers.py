"""Optimizer names, options and builders."""

import numpy as np

import tf_sparse_ops as tso
from tests.testing.parameters import ALL_CASES

# The name of the corresponding Keras optimizer, for each optimizer that has one.
KERAS_EQUIVALENTS = {
    "SGD": "SGD",
    "Adagrad": "Adagrad",
    "Adadelta": "Adadelta",
    "Adam": "Adam",
    "AdamW": "AdamW",
    "LazyAdam": "Adam",
    "Ftrl": "Ftrl",
    "Adafactor": "Adafactor",
}
OPTIMIZER_NAMES = [*KERAS_EQUIVALENTS, "RowwiseAdagrad", "ProximalAdagrad"]
ELEMENTWISE_NAMES = [name for name in OPTIMIZER_NAMES if name != "Adafactor"]
ALL_ROWS_NAMES = ["Adam", "AdamW"]
LAZY_NAMES = [name for name in ELEMENTWISE_NAMES if name not in ALL_ROWS_NAMES]
# Arguments that enable all slots and terms of each algorithm.
ALGORITHM_OPTIONS = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Adam": {"amsgrad": True},
    "LazyAdam": {"amsgrad": True, "per_row_steps": True, "beta_1_decay": 0.99},
    "Ftrl": {"l1_regularization_strength": 0.01, "beta": 0.1},
    "ProximalAdagrad": {"l1_regularization_strength": 0.01, "l2_regularization_strength": 0.1},
    "Adafactor": {"beta_1": 0.5},
}
# Combinations of the arguments that all optimizers take.
BASE_OPTIONS = {
    "default": {},
    "clipnorm": {"clipnorm": 0.5},
    "global_clipnorm": {"global_clipnorm": 0.5},
    "clipvalue": {"clipvalue": 0.5},
    "weight_decay": {"weight_decay": 0.25},
    "loss_scale": {"loss_scale_factor": 4.0, "clipvalue": 0.25},
    "accumulation": {
        "gradient_accumulation_steps": 3,
        "global_clipnorm": 0.5,
        "loss_scale_factor": 2.0,
    },
    "ema": {"use_ema": True, "ema_momentum": 0.75, "ema_overwrite_frequency": 4},
}
TABLE_SHAPE = (6, 5)


def select_optimizer_names(*default_names, all_names=OPTIMIZER_NAMES):
    """For slow tests of code that the algorithms share. Returns `all_names` with ALL_CASES."""
    return list(all_names if ALL_CASES else default_names)


def make_optimizer(name, learning_rate=0.125, module=tso.optimizers, **options):
    """Returns the optimizer `name` of `module`, with `ALGORITHM_OPTIONS` and `options`."""
    return getattr(module, name)(learning_rate, **ALGORITHM_OPTIONS.get(name, {}), **options)


def fit_on_random_ids(model, epochs=1, **options):
    """Fits five batches in each epoch, of shape [8, 3] and with the same ids below 20."""
    ids = np.random.default_rng(0).integers(0, 20, (40, 3))
    labels = ids[:, 0] % 2 * 1.0
    return model.fit(ids, labels, batch_size=8, epochs=epochs, shuffle=False, verbose=0, **options)


def train_on_random_ids(model):
    """Trains on the batches of `fit_on_random_ids`, without the cost of its input pipeline."""
    for ids in np.random.default_rng(0).integers(0, 20, (5, 8, 3)):
        model.train_on_batch(ids, ids[:, 0] % 2 * 1.0)
