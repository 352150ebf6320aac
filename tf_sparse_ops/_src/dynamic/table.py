"""The public operations on a dynamic table: reading, assigning, removing and evicting keys."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tf_sparse_ops._src.common.dtypes import TensorLike
from tf_sparse_ops._src.common.quantized_tables import QuantizedTable, unwrap_table
from tf_sparse_ops._src.common.row_decoding import decode_rows
from tf_sparse_ops._src.common.variables import unwrap_variable
from tf_sparse_ops._src.dynamic import storage_ops
from tf_sparse_ops._src.dynamic.argument_checks import check_eviction_limits, check_integer_range
from tf_sparse_ops._src.dynamic.shard import STEP_INDEX
from tf_sparse_ops._src.dynamic.table_storage import TableStorage
from tf_sparse_ops._src.embedding.features import convert_ids
from tf_sparse_ops._src.embedding.quantization import quantize_rows

# `evict(keep=n)` retains the counts of up to max(n, _MIN_CANDIDATE_LIMIT) keys that have no row.
_MIN_CANDIDATE_LIMIT = 1024


class GrowingTable(TableStorage):
    """The mapping from keys to rows of a dynamic table. Its methods run eagerly, on any thread.

    Layers create it: see `DynamicEmbeddingBag.table` and `EmbeddingBagCollection.tables`.

    >>> table = tso.layers.DynamicEmbeddingBag(1).table
    >>> table.assign([7, 2**40], [[1.0], [2.0]])
    >>> table.evict(keep=1).numpy().tolist(), [x.numpy().tolist() for x in table.items()]
    ([7], [[1099511627776], [[2.0]]])
    """

    def __len__(self) -> int:
        """Returns the number of keys that have a row."""
        _check_eager_execution("len(table)")
        return sum(shard.keys.shape[0] for shard in self.shards)

    def __bool__(self) -> bool:
        """Returns True even for an empty table: `tf.train.Checkpoint` ignores a falsy root."""
        return True

    @property
    def step(self) -> int:
        """The number of completed training steps."""
        _check_eager_execution("table.step")
        return int(self._read_counters()[STEP_INDEX])

    def items(self, since: int = 0) -> tuple[tf.Tensor, tf.Tensor]:
        """Reads the keys and rows that changed after a training step.

        Args:
            since: An earlier value of `step`. 0 selects all rows, and so does a step that a load
                has rolled back.

        Returns:
            The int64 keys, of shape [n], and their float rows, of shape [n, output_dim]. A string
            key is returned as its fingerprint.

        Raises:
            ValueError: If `since` is negative or exceeds `step`, as it can after an earlier state
                was loaded.
        """
        check_integer_range("since", since, 0)
        if since > 0 and since > (step := self.step):
            raise ValueError(
                f"since = {since} must not exceed step = {step} of dynamic table '{self.name}'. If "
                "an earlier state was loaded, rebuild the copy of the table from items()."
            )
        if since in self._rolled_back_steps:
            since = 0
        keys, rows = storage_ops.read_items(self.shards, since)
        table = unwrap_table(self.shards[0].rows)
        if isinstance(table, QuantizedTable):
            rows = decode_rows(rows, table.format)
        return keys, rows

    def assign(self, keys: TensorLike, rows: TensorLike) -> None:
        """Sets the row of each key, and inserts the keys that are missing.

        Args:
            keys: Integers or strings, of any shape.
            rows: Floats of shape `keys.shape + [output_dim]`, even if the table is quantized.

        Raises:
            TypeError: If `keys` is ragged or sparse.
            ValueError: If `rows` has a different shape.
            RuntimeError: If called inside `tf.function`.
        """
        _check_eager_execution("table.assign")
        keys = self._convert_keys(keys)
        table = unwrap_table(self.shards[0].rows)
        rows = tf.cast(tf.convert_to_tensor(rows, dtype_hint=table.dtype), table.dtype)
        expected_shape = (*keys.shape, self.spec.output_dim)
        if rows.shape != expected_shape:
            raise ValueError(f"rows must have shape {expected_shape}; got {rows.shape}.")
        rows = tf.reshape(rows, [-1, self.spec.output_dim])
        if isinstance(table, QuantizedTable):
            rows = quantize_rows(rows, table.format.bits)
        storage_ops.assign_items(self.shards, tf.reshape(keys, [-1]), rows)

    def remove(self, keys: TensorLike) -> None:
        """Removes keys with their rows and optimizer slots, and ignores keys that are missing.

        Args:
            keys: Integers or strings, of any shape.

        Raises:
            TypeError: If `keys` is ragged or sparse.
            RuntimeError: If called inside `tf.function`.
        """
        _check_eager_execution("table.remove")
        storage_ops.remove_keys(self.shards, tf.reshape(self._convert_keys(keys), [-1]))
        self._drop_unused_slots()

    def evict(self, unused_for: int | None = None, keep: int | None = None) -> tf.Tensor:
        """Removes the least recently trained keys.

        The occurrence counts of keys that have no row expire at the same age as rows.

        Args:
            unused_for: Removes each key that was not trained in the last `unused_for` steps.
            keep: Removes all but the `keep` most recently trained keys. Among keys that were last
                trained in the same step, the smaller keys are removed first.

        Returns:
            The removed keys, as an int64 vector.

        Raises:
            ValueError: If `unused_for < 1`, `keep < 0`, or both are None.
            RuntimeError: If called inside `tf.function`.
        """
        check_eviction_limits(unused_for, keep)
        _check_eager_execution("table.evict")
        last_stale_step = -1 if unused_for is None else self.step - unused_for
        entries = np.concatenate([unwrap_variable(shard.keys).numpy() for shard in self.shards])
        keys, update_steps = entries.T
        is_evicted = update_steps <= last_stale_step
        if keep is not None and len(keys) > keep:
            is_excess, cutoff_step = _select_oldest_keys(keys, update_steps, len(keys) - keep)
            is_evicted |= is_excess
            last_stale_step = max(last_stale_step, cutoff_step - 1)
        evicted_keys = tf.constant(keys[is_evicted])
        self.remove(evicted_keys)
        candidate_limit = tf.int64.max if keep is None else max(keep, _MIN_CANDIDATE_LIMIT)
        storage_ops.prune_candidates(self.shards, last_stale_step, candidate_limit)
        return evicted_keys

    def _convert_keys(self, keys: TensorLike) -> tf.Tensor:
        keys = convert_ids(self.name, keys, is_keyed=True)
        if not isinstance(keys, tf.Tensor):
            raise TypeError(
                f"keys must be a dense tensor; got a {type(keys).__name__}. Pass its values."
            )
        return keys


def _select_oldest_keys(
    keys: np.ndarray, update_steps: np.ndarray, count: int
) -> tuple[np.ndarray, int]:
    """Returns a mask of the `count` smallest (update step, key) pairs, and their largest step."""
    cutoff_step = np.partition(update_steps, count - 1)[count - 1]
    is_selected = update_steps < cutoff_step
    remaining_count = count - is_selected.sum()
    tied_indices = np.flatnonzero(update_steps == cutoff_step)
    tied_order = np.argsort(keys[tied_indices])
    is_selected[tied_indices[tied_order[:remaining_count]]] = True
    return is_selected, int(cutoff_step)


def _check_eager_execution(operation: str) -> None:
    if not tf.executing_eagerly():
        raise RuntimeError(f"{operation} requires eager execution; call it outside tf.function.")
