"""The configuration of a dynamic table, and the kernel parameters that derive from it."""

from __future__ import annotations

import dataclasses
import numbers
import random
from typing import Any

import keras
import numpy as np

from tf_sparse_ops._src.dynamic.argument_checks import check_integer_range
from tf_sparse_ops._src.dynamic.shard import Admission


@dataclasses.dataclass(frozen=True)
class DynamicTable:
    """Configures a table of an `EmbeddingBagCollection` that is indexed by raw keys.

    >>> layer = tso.layers.EmbeddingBagCollection(
    ...     {"users": tso.layers.DynamicTable(8)}, {"user": tso.layers.Feature("users")}
    ... )
    >>> _ = layer({"user": tf.constant(["ann", "bo", "ann"])}, training=True)
    >>> len(layer.tables["users"])
    2

    Args:
        output_dim: The number of elements in a row.
        min_count: The number of occurrences in training after which a key gets a row. Occurrences
            in all features of the table are added up.
        embeddings_initializer: Initializes each new row. A scalar constant, `RandomUniform`,
            `RandomNormal` or `TruncatedNormal`.
        seed: The random seed of new rows, as in `DynamicEmbeddingBag`.
        shards: The number of partitions of the keys, as in `DynamicEmbeddingBag`.
        trainable: If False, training admits no keys and updates no rows.

    Raises:
        ValueError: If an integer is out of range, or `embeddings_initializer` is not supported.
    """

    output_dim: int
    min_count: int = 1
    embeddings_initializer: str | dict[str, Any] | keras.Initializer = "uniform"
    seed: int | None = None
    shards: int = 1
    trainable: bool = True

    def __post_init__(self) -> None:
        for name in ("output_dim", "min_count", "shards"):
            check_integer_range(name, getattr(self, name), 1, 2**31)
        if self.seed is not None:
            check_integer_range("seed", self.seed, -(2**63), 2**63)
        _parse_initializer(keras.initializers.get(self.embeddings_initializer))


def make_admission(spec: DynamicTable) -> Admission:
    """Returns the parameters with which the kernels admit keys and initialize their rows."""
    initializer = keras.initializers.get(spec.embeddings_initializer)
    return Admission(spec.min_count, *_parse_initializer(initializer))


def choose_seed(spec: DynamicTable) -> int:
    """Returns `spec.seed`, or else the integer seed of the initializer, or else a random seed."""
    initializer = keras.initializers.get(spec.embeddings_initializer)
    # Always drawn, so that the state of `random` does not depend on which seeds are set.
    random_seed = random.getrandbits(63)
    for seed in (spec.seed, getattr(initializer, "seed", None)):
        if isinstance(seed, numbers.Integral):
            return int(seed)
    return random_seed


def _parse_initializer(initializer: keras.Initializer) -> tuple[str, float, float]:
    """Returns the `distribution`, `offset` and `scale` of an `Admission`."""
    # A subclass may override `__call__`, so only the exact classes are supported.
    initializer_class = type(initializer)
    if initializer_class is keras.initializers.RandomUniform:
        return "uniform", initializer.minval, initializer.maxval - initializer.minval
    if initializer_class is keras.initializers.RandomNormal:
        return "normal", initializer.mean, initializer.stddev
    if initializer_class is keras.initializers.TruncatedNormal:
        return "truncated_normal", initializer.mean, initializer.stddev
    if initializer_class is keras.initializers.Zeros:
        return "uniform", 0.0, 0.0
    if initializer_class is keras.initializers.Ones:
        return "uniform", 1.0, 0.0
    if initializer_class is keras.initializers.Constant and np.ndim(initializer.value) == 0:
        return "uniform", float(initializer.value), 0.0
    raise ValueError(
        "embeddings_initializer must be a scalar constant, RandomUniform, RandomNormal or "
        "TruncatedNormal, because a dynamic table initializes each row independently; got "
        f"{initializer!r}. To set initial rows, call table.assign(keys, rows)."
    )
