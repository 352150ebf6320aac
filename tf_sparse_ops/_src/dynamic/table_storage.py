"""Creates, snapshots, replaces and checkpoints the variables of a dynamic table."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_ops._src.common.framework_internals import keras_internals, tf_internals
from tf_sparse_ops._src.common.quantized_tables import RowFormat
from tf_sparse_ops._src.common.variables import unwrap_variable
from tf_sparse_ops._src.dynamic import storage_ops
from tf_sparse_ops._src.dynamic.quantized_variables import ResizableQuantizedVariable
from tf_sparse_ops._src.dynamic.resizable_variable import ResizableVariable
from tf_sparse_ops._src.dynamic.shard import (
    COUNTER_COUNT,
    SEED_INDEX,
    STEP_INDEX,
    DynamicTableShard,
    get_variable_prefix,
    group_by_shard,
)
from tf_sparse_ops._src.dynamic.table_spec import DynamicTable, choose_seed, make_admission


class TableStorage(tf_internals.Trackable):
    """The shards of a dynamic table, as one `VariableGroup`. The base class of `GrowingTable`.

    Args:
        spec: The configuration of the table.
        name: The name of the table in error messages.
        dtype: The float type of the rows, or their format if they are quantized.
        variable_prefix: The prefix of each variable name.
    """

    def __init__(
        self, spec: DynamicTable, name: str, dtype: str | RowFormat, variable_prefix: str = ""
    ) -> None:
        self.spec = spec
        self.name = name
        self.variable_prefix = variable_prefix
        self.shards: list[DynamicTableShard] = []
        # `replace` has rolled these steps back, so a step number in this range is ambiguous.
        self._rolled_back_steps = range(0)
        initial_counters = [0] * COUNTER_COUNT
        initial_counters[SEED_INDEX] = choose_seed(spec)
        for _ in range(spec.shards):
            self._add_shard(dtype, initial_counters)

    @property
    def variables(self) -> list[keras.Variable]:
        """The variables of each shard, in the order of `VARIABLE_NAMES`."""
        return [variable for shard in self.shards for variable in shard.variables]

    @property
    def trainable(self) -> bool:
        """If False, training admits no keys and updates no rows."""
        return self.shards[0].rows.trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        for shard in self.shards:
            shard.rows.trainable = value

    def take_snapshot(self) -> list[tf.Tensor]:
        """Returns the values of `variables`, read atomically on each device."""
        return storage_ops.take_snapshot(self.variables)

    def replace(
        self,
        values: Sequence[tf.Tensor],
        verifies_digest: bool = True,
        quantized_rows: Sequence[ResizableQuantizedVariable] = (),
    ) -> None:
        """Assigns `variables` as a new table version, atomically on each device.

        Args:
            values: One value for each of `variables`.
            verifies_digest: If True, the digest in the counters must match the keys. If False, it
                is recomputed.
            quantized_rows: To quantize the table, the new rows variable of each shard.

        Raises:
            ValueError: If `values` are inconsistent. The table is then unchanged.
        """
        # The current counters may be corrupt, and so have any length.
        old_counters = np.resize(self._read_counters(), COUNTER_COUNT)
        shard_values = group_by_shard(values)
        try:
            storage_ops.replace_shards(self.shards, shard_values, verifies_digest, quantized_rows)
        except tf.errors.InvalidArgumentError as error:
            raise ValueError(error.message) from None
        self._record_rollback(old_counters, shard_values[0].counters.numpy())
        for shard, rows in zip(self.shards, quantized_rows, strict=False):
            shard.rows = rows
            shard.synchronizers.clear()
            rows.attach_shard(shard)
            rows.join_group(self, self.check_restored_shards)
        self._drop_unused_slots()

    def check_restored_shards(self) -> None:
        """Raises `ValueError` if the last restored checkpoint has fewer shards than this table."""
        restore_ids = [keras_internals.get_restore_id(shard.counters) for shard in self.shards]
        if restore_ids[0] > min(restore_ids):
            raise _make_shard_count_error(self.name, len(self.shards))

    def _trackable_children(
        self, save_type: str = "checkpoint", **kwargs: Any
    ) -> dict[str, keras.Variable]:
        return {
            variable.name.removeprefix(self.variable_prefix): variable
            for variable in self.variables
        }

    def _lookup_dependency(
        self, name: str, cached_dependencies: object = None
    ) -> keras.Variable | None:
        check_stored_variable(self.name, len(self.shards), name)
        return self._trackable_children().get(name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes `pickle` and `copy.deepcopy` create an independent table."""
        rows = self.shards[0].rows
        dtype = rows.row_format if isinstance(rows, ResizableQuantizedVariable) else rows.dtype
        arrays = [value.numpy() for value in self.take_snapshot()]
        arguments = self.spec, self.name, dtype, self.variable_prefix
        return type(self), arguments, (arrays, self.trainable)

    def __setstate__(self, state: tuple[Sequence[np.ndarray], bool]) -> None:
        arrays, self.trainable = state
        self.replace([tf.constant(array) for array in arrays])

    def _add_shard(self, dtype: str | RowFormat, initial_counters: Sequence[int]) -> None:
        prefix = self.variable_prefix + get_variable_prefix(len(self.shards), self.spec.shards)
        row_width = self.spec.output_dim

        @functools.cache
        def get_colocation_target() -> tf.Variable:
            # ParameterServerStrategy assigns scalars to servers round-robin, and so the shards.
            return tf.Variable(0, trainable=False)

        rows: ResizableVariable
        if isinstance(dtype, RowFormat):
            rows = ResizableQuantizedVariable(f"{prefix}embeddings", dtype, get_colocation_target)
        else:
            rows = ResizableVariable(
                f"{prefix}embeddings", [row_width], dtype, get_colocation_target, trainable=True
            )
        keys = ResizableVariable(f"{prefix}keys", [2], "int64", get_colocation_target)
        candidates = ResizableVariable(f"{prefix}candidates", [2], "int64", get_colocation_target)
        counters = ResizableVariable(
            f"{prefix}counters", [], "int64", get_colocation_target, initial_counters
        )
        admission = make_admission(self.spec)
        shard = DynamicTableShard(
            self.name, row_width, admission, rows, keys, candidates, counters, self.shards
        )
        self.shards.append(shard)
        rows.attach_shard(shard)
        for variable in shard.variables:
            is_exported = variable is not candidates
            variable.join_group(self, self.check_restored_shards, is_exported)

    def _read_counters(self) -> np.ndarray:
        return unwrap_variable(self.shards[0].counters).numpy()

    def _record_rollback(self, old_counters: np.ndarray, new_counters: np.ndarray) -> None:
        """Extends `_rolled_back_steps` by the steps that only the old state contains."""
        # A different seed means an unrelated table, which has no step in common with the old one.
        is_same_table = new_counters[SEED_INDEX] == old_counters[SEED_INDEX]
        last_common_step = new_counters[STEP_INDEX] if is_same_table else 0
        start, stop = last_common_step + 1, old_counters[STEP_INDEX] + 1
        if start >= stop:
            return
        if self._rolled_back_steps:
            start = min(start, self._rolled_back_steps.start)
            stop = max(stop, self._rolled_back_steps.stop)
        self._rolled_back_steps = range(start, stop)

    def _drop_unused_slots(self) -> None:
        """Frees each optimizer's slot rows for keys that are no longer in the table."""
        for shard in self.shards:
            for synchronizer in list(shard.synchronizers):
                synchronizer.drop_removed_keys()


def check_stored_variable(table_name: str, shard_count: int, variable_name: str) -> None:
    """Raises `ValueError` if a checkpoint's `variable_name` implies a different `shard_count`.

    A name cannot show that a sharded checkpoint has too few shards; `check_restored_shards` does.
    """
    match = re.fullmatch(r"(?:shard_(\d+)_)?keys", variable_name)
    if match is None:
        return
    is_checkpoint_sharded = match[1] is not None
    shard_index = int(match[1] or 0)
    if is_checkpoint_sharded != (shard_count > 1) or shard_index >= shard_count:
        raise _make_shard_count_error(table_name, shard_count)


def _make_shard_count_error(table_name: str, shard_count: int) -> ValueError:
    return ValueError(
        f"Dynamic table '{table_name}' has shards={shard_count}, but the checkpoint has a "
        "different shard count. Restore it into a model with the original shard count, and "
        "transfer the table with save_weights and load_weights, which support resharding."
    )
