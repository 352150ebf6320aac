"""Aligns an optimizer's slots with the rows of dynamic tables, and leases tables for updates."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_ops._src.common.dispatch import can_use_kernels
from tf_sparse_ops._src.common.dtypes import TensorLike, cast, convert_numbers
from tf_sparse_ops._src.common.library import kernels
from tf_sparse_ops._src.common.sparse_gradients import Gradient
from tf_sparse_ops._src.common.variables import Variable, unwrap_variable
from tf_sparse_ops._src.dynamic.shard import DynamicTableShard
from tf_sparse_ops._src.dynamic.storage_ops import group_by_device, replace_slots, take_snapshot
from tf_sparse_ops._src.optimizers.gradient_fusion import VersionedGradient
from tf_sparse_ops._src.optimizers.slots import AVERAGE, KEYS, KEYS_CHECKSUM, LAST_STEP, SlotSpec

_VARIABLES_PER_SHARD = 4  # The length of `DynamicTableShard.variables`.


@dataclasses.dataclass(eq=False)
class SlotSynchronizer:
    """The slots of one optimizer for one shard of a dynamic table. It is a `VariableGroup`."""

    shard: DynamicTableShard
    get_iterations: Callable[[], TensorLike]
    # In the order of their creation. KEYS and KEYS_CHECKSUM identify the rows of the others.
    slots: list[tuple[SlotSpec, Variable]] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.shard.synchronizers.add(self)

    @property
    def variables(self) -> list[Variable]:
        return [slot for _, slot in self.slots]

    def get_slot(self, name: str) -> Variable:
        return next(slot for spec, slot in self.slots if spec.name == name)

    def list_row_slots(self) -> list[tuple[SlotSpec, Variable]]:
        """Returns the slots without KEYS and KEYS_CHECKSUM."""
        return [(spec, slot) for spec, slot in self.slots if spec.name not in (KEYS, KEYS_CHECKSUM)]

    def take_snapshot(self) -> list[tf.Tensor]:
        return take_snapshot(self.variables)

    def replace(self, values: Sequence[tf.Tensor]) -> None:
        replace_slots(self.shard, self.variables, values)

    def align_slots(self) -> None:
        """Aligns the slots with the table's rows now, rather than in the next step."""
        with lease_tables([TableUpdate(self)]):
            pass

    def drop_removed_keys(self) -> None:
        """Frees the slot rows of removed keys, so that a readmitted key gets initial values."""
        if any(spec.name == KEYS and slot.shape[0] for spec, slot in self.slots):
            self.align_slots()


class TableUpdate(NamedTuple):
    """Describes how one step changes one shard."""

    synchronizer: SlotSynchronizer
    gradient: Gradient | VersionedGradient | None = None
    changes_all_rows: TensorLike = False  # Including those that are not in `gradient`.
    ends_step: TensorLike = False  # Whether the table's step counter advances.


@contextlib.contextmanager
def lease_tables(
    updates: Sequence[TableUpdate], is_reduced: bool = False
) -> Iterator[list[Gradient | None]]:
    """Aligns the slots, marks the updated rows, and prevents renumbering inside the context.

    Args:
        updates: One for each shard.
        is_reduced: Whether the gradients are sums over replicas.

    Yields:
        The gradient of each update, remapped to the current version of its table.
    """
    variable_lists = [_list_leased_variables(update.synchronizer) for update in updates]
    gradients: dict[int, Gradient | None] = {}
    leases = []
    is_complete = False
    try:
        for device, replicas_by_index in group_by_device(variable_lists).items():
            device_updates = [updates[index] for index in replicas_by_index]
            lease = _DeviceLease(device, device_updates, list(replicas_by_index.values()))
            for index, gradient in zip(replicas_by_index, lease.acquire(is_reduced), strict=True):
                gradients.setdefault(index, gradient)
            leases.append(lease)
        # If BeginUpdate rejects a gradient, no other variable changes either.
        with tf.control_dependencies([lease.tensor for lease in leases]):
            yield [gradients[index] for index in range(len(updates))]
        is_complete = True
    finally:
        for lease in leases:
            lease.release(is_complete)


def _list_leased_variables(synchronizer: SlotSynchronizer) -> list[Variable]:
    """Returns the variables of the shard and its slots, in the order of BeginUpdate's inputs."""
    shard = synchronizer.shard
    if not can_use_kernels(unwrap_variable(shard.rows)):
        raise ValueError(
            f"Dynamic table '{shard.name}' can be updated on a CPU only, and not under XLA or "
            "tso.stock_ops(). Train with jit_compile=False."
        )
    return [
        *shard.variables,
        synchronizer.get_slot(KEYS),
        synchronizer.get_slot(KEYS_CHECKSUM),
        *(slot for _, slot in synchronizer.list_row_slots()),
    ]


class _DeviceLease:
    """Wraps the ops BeginUpdate and EndUpdate, for the tables on one device."""

    def __init__(
        self,
        device: str,
        updates: Sequence[TableUpdate],
        variable_lists: Sequence[Sequence[tf.Variable]],
    ) -> None:
        self._device = device
        self._updates = updates
        table_handles, slot_handles = [], []
        for variables in variable_lists:
            table_handles += [variable.handle for variable in variables[:_VARIABLES_PER_SHARD]]
            slot_handles += [variable.handle for variable in variables[_VARIABLES_PER_SHARD:]]
        self._op_arguments = {
            "tables": table_handles,
            "slots": slot_handles,
            "table_names": [update.synchronizer.shard.name for update in updates],
        }

    def acquire(self, is_reduced: bool) -> list[Gradient | None]:
        """Sets `tensor`, and returns the remapped gradients."""
        slot_counts, initial_values, copies_row = [], [], []
        for update in self._updates:
            row_slots = update.synchronizer.list_row_slots()
            slot_counts.append(len(row_slots))
            for spec, _ in row_slots:
                if spec.name == LAST_STEP:  # A new row accumulates no penalty for earlier steps.
                    initial_values.append(update.synchronizer.get_iterations())
                else:
                    initial_values.append(spec.initial_value)
                copies_row.append(spec.name == AVERAGE)
        encoded = [_encode_gradient(update.gradient, is_reduced) for update in self._updates]
        with tf.device(self._device):
            self.tensor, outputs = kernels.sparse_ops_begin_update(
                **self._op_arguments,
                initial_values=convert_numbers(initial_values),
                changes_all=[update.changes_all_rows for update in self._updates],
                gradients=[tensor for _, tensors in encoded for tensor in tensors],
                slot_counts=slot_counts,
                copies_row=copies_row,
                gradient_kinds=[kind for kind, _ in encoded],
            )
        remaining_outputs = iter(outputs)
        return [
            _decode_gradient(inputs, list(itertools.islice(remaining_outputs, len(inputs))))
            for _, inputs in encoded
        ]

    def release(self, is_complete: bool) -> None:
        """Unless `is_complete`, no table counts the step."""
        ends_step = [update.ends_step if is_complete else False for update in self._updates]
        with tf.device(self._device):
            kernels.sparse_ops_end_update(
                **self._op_arguments, lease=self.tensor, ends_step=ends_step
            )


def _encode_gradient(
    gradient: Gradient | VersionedGradient | None, is_reduced: bool
) -> tuple[str, list[tf.Tensor]]:
    """Returns an element of BeginUpdate's `gradient_kinds`, and its part of `gradients`."""
    if gradient is None:
        return "none", []
    if isinstance(gradient, VersionedGradient):
        return "deferred", list(gradient)
    if not isinstance(gradient, tf.IndexedSlices):
        return "dense", [gradient]
    indices = cast(tf.convert_to_tensor(gradient.indices), tf.int64)
    dense_shape = tf.constant([0, 0]) if gradient.dense_shape is None else gradient.dense_shape
    return "reduced" if is_reduced else "sparse", [gradient.values, indices, dense_shape]


def _decode_gradient(inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]) -> Gradient | None:
    """Builds a gradient from the `outputs` that BeginUpdate returns for the encoded `inputs`."""
    if not outputs:
        return None
    if len(outputs) == 3:
        values, indices, _ = outputs
        values.set_shape([None, *inputs[0].shape[1:]])
        indices.set_shape([None])
        return tf.IndexedSlices(values, indices)
    outputs[0].set_shape(inputs[0].shape)
    return outputs[0]
