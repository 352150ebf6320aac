"""Lookups, training steps and updates in PyTorch and FBGEMM.

Each function imports `torch` itself, so that only the workers of these baselines load it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from benchmarks.runner.harness import BenchmarkCase
from benchmarks.workloads import LookupWorkload, generate_noise

if TYPE_CHECKING:
    import torch

FBGEMM_OPTIMIZERS = {
    "SGD": "EXACT_SGD",
    "Adagrad": "EXACT_ADAGRAD",
    "RowwiseAdagrad": "EXACT_ROWWISE_ADAGRAD",
}


def make_forward_case(workload: LookupWorkload, combiner: str = "sum") -> BenchmarkCase:
    import torch

    table = torch.tensor(workload.make_table()).to(getattr(torch, workload.dtype))
    inputs = _make_inputs(workload)

    def pool_batch(batch_index: int) -> torch.Tensor:
        ids, offsets = inputs[batch_index]
        with torch.no_grad():
            return torch.nn.functional.embedding_bag(
                ids, table, offsets, mode=combiner, include_last_offset=True
            )

    return BenchmarkCase(pool_batch, lambda: pool_batch(len(inputs) - 1).float())


def make_quantized_forward_case(workload: LookupWorkload, quantization: str) -> BenchmarkCase:
    import torch

    ops = torch.ops.quantized
    if quantization == "int8":
        pack, pool = ops.embedding_bag_byte_prepack, ops.embedding_bag_byte_rowwise_offsets
    else:
        pack, pool = ops.embedding_bag_4bit_prepack, ops.embedding_bag_4bit_rowwise_offsets
    table = pack(torch.tensor(workload.make_quantizable_table()))
    inputs = _make_inputs(workload)
    return BenchmarkCase(lambda index: pool(table, *inputs[index], include_last_offset=True))


def make_fbgemm_step_case(workload: LookupWorkload, optimizer_name: str) -> BenchmarkCase:
    module = make_fbgemm_module(workload.make_table(), workload.table_count, optimizer_name)
    inputs = _make_inputs(workload)
    table = module.split_embedding_weights()[-1]
    output_gradient = _pad_columns(workload.make_output_gradient())

    def get_table_change() -> np.ndarray | None:
        if optimizer_name == "RowwiseAdagrad" and workload.padded_width != workload.width:
            return None  # The padding columns change the mean square of a row.
        return table.detach().numpy()[:, : workload.width] - workload.make_table()

    return BenchmarkCase(
        lambda index: module(*inputs[index]).backward(output_gradient), get_table_change
    )


def make_dense_update_case(shape: tuple[int, ...], optimizer_name: str) -> BenchmarkCase:
    """Times a fused optimizer. The output is not checked: PyTorch adds epsilon differently."""
    import torch

    parameter = torch.nn.Parameter(torch.tensor(generate_noise(*shape)))
    gradients = [torch.tensor(generate_noise(*shape, seed=seed)) for seed in (1, 2)]
    optimizer = getattr(torch.optim, optimizer_name)([parameter], lr=0.01, fused=True)

    def apply_gradient(batch_index: int) -> None:
        parameter.grad = gradients[batch_index % 2]
        optimizer.step()

    return BenchmarkCase(apply_gradient)


def _make_inputs(workload: LookupWorkload) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Returns the ids and offsets of each batch, concatenated over the tables."""
    import torch

    inputs = []
    for batch in workload.make_multi_table_batches():
        ids = np.concatenate([bags.ids for bags in batch.values()])
        bag_sizes = [np.diff(bags.row_splits) for bags in batch.values()]
        offsets = np.concatenate([[0], *bag_sizes]).cumsum()
        inputs.append((torch.tensor(ids), torch.tensor(offsets)))
    return inputs


def make_fbgemm_module(
    initial_table: np.ndarray, table_count: int, optimizer_name: str, learning_rate: float = 0.01
) -> torch.nn.Module:
    """Returns table-batched embedding bags with a fused optimizer."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    padded_table = _pad_columns(initial_table)
    placement = tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(*padded_table.shape, *placement)] * table_count,
        optimizer=tbe.OptimType[FBGEMM_OPTIMIZERS[optimizer_name]],
        learning_rate=learning_rate,
        eps=1e-7,
    )
    for table in module.split_embedding_weights():
        table.copy_(padded_table)
    if optimizer_name != "SGD":
        for (accumulator,) in module.split_optimizer_states():
            accumulator.fill_(0.1)
    return module


def _pad_columns(rows: np.ndarray) -> torch.Tensor:
    """Appends zeros up to a width that is a multiple of 4, which FBGEMM requires."""
    import torch

    return torch.tensor(np.pad(rows, ((0, 0), (0, -rows.shape[1] % 4))))
