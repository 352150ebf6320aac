"""Decides from `training` whether a lookup admits keys to a dynamic table."""

import tensorflow as tf

from tf_sparse_ops._src.common.framework_internals import call_stack, tf_internals
from tf_sparse_ops._src.common.variables import get_table_input, unwrap_variable
from tf_sparse_ops._src.dynamic.shard import DynamicTableShard, TableLookup


def choose_lookups(
    shards: list[DynamicTableShard], training: bool | None, uses_kernels: bool
) -> list[TableLookup]:
    """Chooses the lookup mode of each shard, and whether the lookup admits keys.

    Args:
        shards: The shards that one call reads.
        training: The argument of the layer call. None admits keys only under a tape that records
            the call and watches the table.
        uses_kernels: Whether the call runs the kernels. The fallback cannot admit keys.

    Returns:
        The lookup of each shard.

    Raises:
        ValueError: If a shard is trained and `uses_kernels` is False.
    """
    modes = [_choose_mode(shard, training) for shard in shards]
    if training is None and "training" in modes and not _is_tape_in_scope():
        modes = ["no_tape" if mode == "training" else mode for mode in modes]
    if not uses_kernels:
        _check_no_shard_is_trained(shards, modes)
    counts_keys = any(shard.admission.min_count > 1 for shard in shards)
    recomputed_call = call_stack.find_recomputed_call() if counts_keys else None
    return [
        TableLookup(shard, mode, _resolve_admission(shard, mode == "training", recomputed_call))
        for shard, mode in zip(shards, modes, strict=True)
    ]


def _choose_mode(shard: DynamicTableShard, training: bool | None) -> str:
    if not shard.rows.trainable:
        return "inference"
    if training is not None:
        return "training" if training else "inference"
    handle = get_table_input(unwrap_variable(shard.rows))
    return "training" if tf_internals.should_record_backprop([handle]) else "no_tape"


def _is_tape_in_scope() -> bool:
    """Returns False if the tape is outside the traced function, which may later run without it."""
    return tf.executing_eagerly() or call_stack.has_tape_in_function()


def _resolve_admission(
    shard: DynamicTableShard, is_training: bool, recomputed_call: tuple[int, bool] | None
) -> bool:
    """Returns whether the lookup admits keys, and updates `shard.counted_call_ids`.

    `tf.recompute_grad` runs a lookup twice, but its keys must count only once toward `min_count`.
    """
    if recomputed_call is None:
        return is_training
    call_id, is_second_pass = recomputed_call
    if is_second_pass:
        return is_training and call_id not in shard.counted_call_ids
    if is_training:
        shard.counted_call_ids.add(call_id)
    else:
        shard.counted_call_ids.discard(call_id)
    return is_training


def _check_no_shard_is_trained(shards: list[DynamicTableShard], modes: list[str]) -> None:
    for shard, mode in zip(shards, modes, strict=True):
        # Keras traces a model for shape inference before the variables exist, which trains nothing.
        if mode == "training" and shard.rows.is_created:
            raise ValueError(
                f"Training dynamic table '{shard.name}' requires the CPU kernels, which cannot run "
                "on another device or under XLA, tso.stock_ops() or stateless_call. Train with "
                "jit_compile=False, and build the layer under tf.device('CPU')."
            )
