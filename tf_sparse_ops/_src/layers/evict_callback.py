"""The callback that evicts keys from dynamic tables during `fit`."""

from collections.abc import Callable

import keras
import tensorflow as tf

from tf_sparse_ops._src.dynamic.argument_checks import check_eviction_limits, check_integer_range
from tf_sparse_ops._src.dynamic.shard import STEP_INDEX
from tf_sparse_ops._src.dynamic.storage_ops import take_snapshot
from tf_sparse_ops._src.dynamic.table import GrowingTable
from tf_sparse_ops._src.layers.dynamic_table_layer import DynamicTableLayer


class Evict(keras.callbacks.Callback):
    """Periodically calls `evict` on each trainable dynamic table of the model.

    >>> layer = tso.layers.DynamicEmbeddingBag(1)
    >>> model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    >>> model.compile(tso.optimizers.SGD(), "mse")
    >>> evict = tso.callbacks.Evict(keep=3, every=1)
    >>> _ = model.fit(tf.range(100), tf.ones(100), callbacks=[evict], verbose=0)
    >>> len(layer.table)
    3

    Args:
        unused_for: As in `GrowingTable.evict`.
        keep: As in `GrowingTable.evict`. The limit applies to each table.
        every: Evict whenever a table's step reaches a multiple of `every`, so that a resumed run
            evicts at the same steps as an uninterrupted one. A table whose step does not advance
            is evicted after every `every` optimizer steps.
        on_evict: Called after each eviction with the table and the evicted keys, for example to
            remove them from a serving copy.

    Raises:
        ValueError: If `unused_for` and `keep` are both `None`, or an argument is out of range.
    """

    def __init__(
        self,
        unused_for: int | None = None,
        keep: int | None = None,
        every: int = 1000,
        on_evict: Callable[[GrowingTable, tf.Tensor], object] | None = None,
    ) -> None:
        super().__init__()
        check_eviction_limits(unused_for, keep)
        check_integer_range("every", every, 1)
        self.unused_for = unused_for
        self.keep = keep
        self.every = every
        self.on_evict = on_evict
        self._is_first_batch = True
        self._previous_steps: dict[GrowingTable, int] = {}
        # The number of consecutive batches in which a table's step has not advanced.
        self._idle_batch_counts: dict[GrowingTable, int] = {}

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        # Not in `on_train_begin`, where a later callback may still restore a backup.
        self._previous_steps = _read_steps(self._find_tables())
        self._is_first_batch = True

    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        # The first batch may have built the model.
        tables = self._find_tables() if self._is_first_batch else list(self._previous_steps)
        self._is_first_batch = False
        for table, step in _read_steps(tables).items():
            is_eviction_due = self._advance_schedule(table, step)
            if is_eviction_due and table.trainable:
                evicted_keys = table.evict(self.unused_for, self.keep)
                if self.on_evict is not None:
                    self.on_evict(table, evicted_keys)

    def _advance_schedule(self, table: GrowingTable, step: int) -> bool:
        """Records that `table` is at `step` after a batch, and returns whether to evict."""
        previous_step = self._previous_steps.get(table, 0)
        self._previous_steps[table] = step
        idle_batch_count = self._idle_batch_counts.get(table, 0) + 1 if step == previous_step else 0
        has_reached_multiple = step // self.every > previous_step // self.every
        max_idle_batch_count = self.every * self._get_accumulation_steps()
        is_due = has_reached_multiple or idle_batch_count >= max_idle_batch_count
        self._idle_batch_counts[table] = 0 if is_due else idle_batch_count
        return is_due

    def _get_accumulation_steps(self) -> int:
        """Returns the number of batches in one optimizer step."""
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        return getattr(optimizer, "gradient_accumulation_steps", None) or 1

    def _find_tables(self) -> list[GrowingTable]:
        return [
            table
            for layer in self.model._flatten_layers()
            if isinstance(layer, DynamicTableLayer)
            for table in layer.get_dynamic_tables().values()
        ]


def _read_steps(tables: list[GrowingTable]) -> dict[GrowingTable, int]:
    """Reads the step of all `tables` with one op, since this runs after every batch."""
    counters_by_table = take_snapshot([table.shards[0].counters for table in tables])
    return {
        table: int(counters.numpy()[STEP_INDEX])
        for table, counters in zip(tables, counters_by_table, strict=True)
    }
