"""Ranking models in PyTorch, with FBGEMM's table-batched embedding bags.

With `use_compile`, `torch.compile` compiles everything but the lookups, which are opaque ops to it.
Each function imports `torch` itself, so that only the workers of these baselines load it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from benchmarks.implementations.pytorch import make_fbgemm_module
from benchmarks.ranking_workloads import (
    LEARNING_RATE,
    TRAINING_TOLERANCE,
    InteractionWorkload,
    RankingBatch,
    RankingWorkload,
    concatenate_by_shape,
    make_initial_weight,
    make_padding_mask,
)
from benchmarks.runner.harness import BenchmarkCase
from benchmarks.workloads import generate_noise

if TYPE_CHECKING:
    import torch


class _Inputs(NamedTuple):
    numeric_features: torch.Tensor
    lookups: list[tuple[torch.Tensor, torch.Tensor]]  # The ids and offsets for each FBGEMM module.
    history_layout: list[torch.Tensor]  # The last argument of DIN, and empty for other models.
    labels: torch.Tensor

    def make_model_arguments(self, modules: list[torch.nn.Module]) -> list[torch.Tensor]:
        """Runs the lookups."""
        rows = [module(*lookup) for module, lookup in zip(modules, self.lookups, strict=True)]
        return [self.numeric_features, *rows, *self.history_layout]


def make_step_case(
    workload: RankingWorkload, use_compile: bool = False, is_padded: bool = False
) -> BenchmarkCase:
    """Times a training step, with fused Adagrad for the tables and for the dense weights."""
    import torch

    model = _make_model(workload)
    initial_table = workload.make_table()
    modules = [
        make_fbgemm_module(initial_table, table_count, "Adagrad", LEARNING_RATE)
        for table_count in _get_table_counts(workload)
    ]
    optimizer = torch.optim.Adagrad(
        model.parameters(), LEARNING_RATE, initial_accumulator_value=0.1, fused=True
    )
    batches = [_make_inputs(workload, batch, is_padded) for batch in workload.make_batches()]
    compute_loss = _compile(_compute_loss) if use_compile else _compute_loss

    def run_step(batch_index: int) -> torch.Tensor:
        batch = batches[batch_index]
        optimizer.zero_grad()
        loss, logits = compute_loss(model, batch.make_model_arguments(modules), batch.labels)
        loss.backward()
        optimizer.step()
        return logits

    def get_output() -> dict[str, np.ndarray]:
        logits = run_step(0)
        kernels = [weight.detach().numpy().T for weight in model.parameters() if weight.ndim == 2]
        return {
            "logits": logits.numpy(),
            "table": modules[-1].split_embedding_weights()[-1].numpy() - initial_table,
            "kernels": concatenate_by_shape(
                [kernel - make_initial_weight(*kernel.shape) for kernel in kernels]
            ),
        }

    return BenchmarkCase(run_step, get_output, tolerance=TRAINING_TOLERANCE)


def make_request_case(
    workload: RankingWorkload, use_compile: bool = False, is_padded: bool = False
) -> BenchmarkCase:
    """Times a forward pass, with FBGEMM's inference module on float32 tables."""
    import torch

    model = _make_model(workload).eval().requires_grad_(False)
    modules = [
        _make_inference_module(workload.make_table(), table_count)
        for table_count in _get_table_counts(workload)
    ]
    batches = [
        _make_inputs(workload, batch, is_padded, np.int32) for batch in workload.make_batches()
    ]
    compute_logits = _compile(model) if use_compile else model

    def send_request(batch_index: int) -> torch.Tensor:
        with torch.inference_mode():
            return compute_logits(*batches[batch_index].make_model_arguments(modules))

    return BenchmarkCase(send_request)


def make_dot_interaction_case(
    workload: InteractionWorkload, use_compile: bool = False
) -> BenchmarkCase:
    """Times the forward and backward pass."""
    import torch

    from benchmarks.implementations.pytorch_modules import DotInteraction

    layer = DotInteraction(workload.feature_count)
    interact = _compile(layer) if use_compile else layer
    inputs = [torch.tensor(vectors, requires_grad=True) for vectors in workload.make_inputs()]
    output_gradient = torch.tensor(generate_noise(workload.batch_size, workload.pair_count))

    def run_step(batch_index: int) -> dict[str, torch.Tensor]:
        output = interact(inputs[batch_index])
        (gradient,) = torch.autograd.grad(output, inputs[batch_index], output_gradient)
        return {"output": output.detach(), "gradient": gradient}

    return BenchmarkCase(run_step)


def _compile(function: Callable) -> Callable:
    import torch

    # Each row recompiles for its shapes. Past the limit, which is 8 by default, compilation fails.
    torch.compiler.config.recompile_limit = 64
    return torch.compile(function, fullgraph=True, dynamic=False)


def _compute_loss(
    model: torch.nn.Module, arguments: list[torch.Tensor], labels: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the loss and the logits."""
    import torch

    logits = model(*arguments)
    return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels), logits.detach()


def _make_model(workload: RankingWorkload) -> torch.nn.Module:
    from benchmarks.implementations.pytorch_modules import MODEL_CLASSES

    return MODEL_CLASSES[workload.model_name](workload)


def _get_table_counts(workload: RankingWorkload) -> list[int]:
    """Returns the size of each FBGEMM module. DIN's items have another number of bags."""
    return [workload.feature_count, 1] if workload.model_name == "DIN" else [workload.feature_count]


def _make_inference_module(table: np.ndarray, table_count: int) -> torch.nn.Module:
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe

    spec = ("", *table.shape, tbe.SparseType.FP32, tbe.EmbeddingLocation.HOST)
    module = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        [spec] * table_count, device="cpu", output_dtype=tbe.SparseType.FP32
    )
    module.initialize_weights()
    for table_bytes, _ in module.split_embedding_weights():
        table_bytes.copy_(torch.from_numpy(table.view(np.uint8)))
    return module


def _make_inputs(
    workload: RankingWorkload, batch: RankingBatch, is_padded: bool, index_dtype: type = np.int64
) -> _Inputs:
    import torch

    def make_lookup(ids: np.ndarray, bag_sizes: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        offsets = np.concatenate([[0], bag_sizes.cumsum()])
        return torch.tensor(ids.astype(index_dtype)), torch.tensor(offsets.astype(index_dtype))

    ids = np.concatenate([bags.ids for bags in batch.bags.values()])
    lookups = [make_lookup(ids, np.full(len(ids) // workload.bag_size, workload.bag_size))]
    history_layout = []
    if workload.model_name == "DIN":
        # Each item is a bag of one id, and padding is an empty bag.
        item_ids = np.concatenate([batch.candidate_ids, batch.history_ids])
        if is_padded:
            layout = make_padding_mask(batch.history_lengths)
            bag_sizes = np.concatenate([np.ones_like(batch.candidate_ids), layout.ravel()])
        else:
            layout = np.repeat(np.arange(workload.batch_size), batch.history_lengths)
            bag_sizes = np.ones_like(item_ids)
        lookups.append(make_lookup(item_ids, bag_sizes))
        history_layout.append(torch.tensor(layout))
    return _Inputs(
        torch.tensor(batch.numeric_features), lookups, history_layout, torch.tensor(batch.labels)
    )
