"""The variables of one shard of a dynamic table, and the mapping of keys to shards."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.common.variables import Variable, unwrap_variable

# The variables of a shard, in the order in which ops and files list them.
# cc/ops/dynamic_table_ops.cc specifies their contents.
VARIABLE_NAMES = ("embeddings", "keys", "candidates", "counters")
VARIABLES_PER_SHARD = len(VARIABLE_NAMES)

# Indices into the `counters` variable, which holds the C++ struct `TableCounters`.
STEP_INDEX = 0
ALL_CHANGED_STEP_INDEX = 1
DIGEST_INDEX = 3
SEED_INDEX = 4
COUNTER_COUNT = 5

# Keys are first reduced modulo this prime, so that keys with a common factor are distributed evenly
# over the shards. Stored files depend on it.
_SHARDING_PRIME = 1_000_003


class Admission(NamedTuple):
    """A key gets a row after `min_count` occurrences.

    Each element of the new row is `offset + scale * x`, where x is sampled from `distribution`.
    """

    min_count: int
    distribution: str
    offset: float
    scale: float


class ShardValues(NamedTuple):
    """The values of `DynamicTableShard.variables`."""

    rows: tf.Tensor
    keys: tf.Tensor
    candidates: tf.Tensor
    counters: tf.Tensor


@dataclasses.dataclass(eq=False)
class DynamicTableShard:
    """One partition of a dynamic table, whose variables are colocated.

    Attributes:
        name: The name of the table.
        row_width: The number of elements in a float row.
        admission: When a key gets a row, and how the row is initialized.
        rows: The embedding of each admitted key.
        keys: For each row, its key and the step of its last update.
        candidates: The keys that have no row yet, with their occurrence counts.
        counters: The step, the digest of the keys and the seed; see `STEP_INDEX`.
        shards: All shards of the table, in order.
        synchronizers: The `SlotSynchronizer` of each optimizer that trains this shard.
        optimizers: The tf_sparse_ops optimizers that were built for this shard.
            `ResizableVariable` rejects all other optimizers.
        loaded_shard_count: The shard count in the most recently loaded Keras file, which also
            applies to the optimizer slots in that file.
        counted_call_ids: The `tf.recompute_grad` calls whose first pass has counted their keys.
        fallback_index: The hash index that the fallback lookup has cached, or None.
    """

    name: str
    row_width: int
    admission: Admission
    rows: Variable
    keys: Variable
    candidates: Variable
    counters: Variable
    shards: list["DynamicTableShard"] = dataclasses.field(default_factory=list, repr=False)
    synchronizers: weakref.WeakSet = dataclasses.field(default_factory=weakref.WeakSet)
    optimizers: weakref.WeakSet = dataclasses.field(default_factory=weakref.WeakSet)
    loaded_shard_count: int | None = None
    counted_call_ids: set[int] = dataclasses.field(default_factory=set)
    fallback_index: Any = None  # Its class is in fallback_index.py, which imports this module.

    @property
    def variables(self) -> list[Variable]:
        """The variables in the order of `VARIABLE_NAMES`."""
        return [self.rows, self.keys, self.candidates, self.counters]

    @staticmethod
    def from_variable(variable: Variable) -> "DynamicTableShard | None":
        """Returns the shard whose `rows` is `variable`, or None."""
        return _shards_by_variable_id.get(id(unwrap_variable(variable)))


class TableLookup(NamedTuple):
    """The options with which one call looks up keys in `shard`."""

    shard: DynamicTableShard
    mode: str  # "training", "inference" or "no_tape"; see the C++ enum `LookupMode`.
    admits_keys: bool


# A `tf.Variable` is not hashable. Each entry is removed when its variable or its shard is freed.
_shards_by_variable_id = weakref.WeakValueDictionary[int, DynamicTableShard]()


def register_rows(rows: Variable, shard: DynamicTableShard) -> None:
    """Makes `DynamicTableShard.from_variable` map `rows`, and its `tf.Variable`, to `shard`."""
    variable = unwrap_variable(rows)
    _shards_by_variable_id[id(variable)] = shard
    weakref.finalize(variable, _shards_by_variable_id.pop, id(variable), None)


def group_by_shard(values: Sequence[tf.Tensor]) -> list[ShardValues]:
    """Splits the flat list of the values of a table's variables into one tuple for each shard."""
    starts = range(0, len(values), VARIABLES_PER_SHARD)
    return [ShardValues(*values[start : start + VARIABLES_PER_SHARD]) for start in starts]


def get_variable_prefix(shard_index: int, shard_count: int) -> str:
    """Returns the prefix of a shard's variable names. Stored files depend on it."""
    return f"shard_{shard_index}_" if shard_count > 1 else ""


def get_shard_name(table_name: str, shard_index: int, shard_count: int) -> str:
    """Returns the name under which files store the optimizer slots of a collection's shard."""
    return f"{table_name} shard {shard_index}" if shard_count > 1 else table_name


def convert_to_int64_keys(keys: tf.Tensor) -> tf.Tensor:
    """Casts integers to int64, and converts strings to their `Fingerprint64`."""
    if keys.dtype != tf.string:
        return tf.cast(keys, tf.int64)
    fingerprints = tf.bitcast(tf.fingerprint(tf.reshape(keys, [-1])), tf.int64)
    return tf.ensure_shape(tf.reshape(fingerprints, tf.shape(keys)), keys.shape)


def get_padding_key(padding_id: int | str | None) -> int | None:
    """Returns the fingerprint of a string `padding_id`, and any other `padding_id` unchanged."""
    if not isinstance(padding_id, str):
        return padding_id
    with tf.init_scope():
        return int(convert_to_int64_keys(tf.constant(padding_id)))


def check_padding_type(feature_name: str, keys: TensorLike, padding_id: int | str | None) -> None:
    """Raises `TypeError` for string `keys` with an integer `padding_id`.

    Such a `padding_id` matches no string, so the table would admit the padding as a key.
    """
    has_string_keys = getattr(keys, "dtype", None) is tf.string
    if has_string_keys and not isinstance(padding_id, str | None):
        raise TypeError(
            f"padding_id must be a string, because feature '{feature_name}' has string keys; got "
            f"padding_id={padding_id!r}."
        )


def get_shard_indices(keys: tf.Tensor, shard_count: int) -> tf.Tensor:
    """Returns the int32 index of the shard that stores each of the int64 `keys`."""
    return tf.cast(keys % _SHARDING_PRIME % shard_count, tf.int32)


def split_keys(keys: tf.Tensor, shard_count: int, *arrays: tf.Tensor) -> list[list[tf.Tensor]]:
    """Partitions keys, and data that is aligned with them, by shard.

    Args:
        keys: A vector of integers or strings. With several shards it is converted to int64.
        shard_count: The number of shards.
        *arrays: Tensors with one row for each key.

    Returns:
        For each shard, a list of its keys followed by its rows of each of `arrays`.
    """
    if shard_count == 1:
        return [[keys, *arrays]]
    keys = convert_to_int64_keys(keys)
    shard_indices = get_shard_indices(keys, shard_count)
    partitions = [
        tf.dynamic_partition(tensor, shard_indices, shard_count) for tensor in (keys, *arrays)
    ]
    return [list(shard_tensors) for shard_tensors in zip(*partitions, strict=True)]
