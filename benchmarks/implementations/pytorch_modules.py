"""The dense parts of the ranking models in PyTorch. `ranking_models.py` has their Keras versions.

Only `pytorch_ranking.py` imports this module, inside its functions.
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.ranking_workloads import (
    ATTENTION_UNITS,
    BOTTOM_UNITS,
    CROSS_LAYER_COUNT,
    CROSS_RANK,
    NUMERIC_FEATURE_COUNT,
    RankingWorkload,
    make_initial_weight,
)
from benchmarks.workloads import MLP_UNITS


def make_linear(input_width: int, output_width: int, use_bias: bool = True) -> nn.Linear:
    layer = nn.Linear(input_width, output_width, use_bias)
    with torch.no_grad():
        layer.weight.copy_(torch.tensor(make_initial_weight(input_width, output_width).T))
        if use_bias:
            layer.bias.copy_(torch.tensor(make_initial_weight(output_width)))
    return layer


def make_mlp(*widths: int, activation: Callable[[], nn.Module] | None = None) -> nn.Sequential:
    """Returns linear layers with `activation` between them, by default an in-place ReLU."""
    layers = []
    for input_width, output_width in itertools.pairwise(widths):
        layers.append(make_linear(input_width, output_width))
        layers.append(activation() if activation else nn.ReLU(inplace=True))
    return nn.Sequential(*layers[:-1])


def make_bottom_mlp(width: int) -> nn.Sequential:
    return make_mlp(NUMERIC_FEATURE_COUNT, BOTTOM_UNITS, width).append(nn.ReLU(inplace=True))


class DotInteraction(nn.Module):
    def __init__(self, feature_count: int) -> None:
        super().__init__()
        rows, columns = torch.tril_indices(feature_count, feature_count, -1)
        self.register_buffer("pair_indices", rows * feature_count + columns)

    def forward(self, vectors: Tensor) -> Tensor:
        products = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1)
        return products.gather(1, self.pair_indices.expand(len(products), -1))


class DLRM(nn.Module):
    def __init__(self, workload: RankingWorkload) -> None:
        super().__init__()
        vector_count = workload.feature_count + 1
        self.bottom_mlp = make_bottom_mlp(workload.width)
        self.interaction = DotInteraction(vector_count)
        self.top_mlp = make_mlp(workload.width + math.comb(vector_count, 2), *MLP_UNITS, 1)

    def forward(self, numeric_features: Tensor, pooled: Tensor) -> Tensor:
        bottom = self.bottom_mlp(numeric_features)
        vectors = torch.cat([bottom, pooled], 1).unflatten(1, (-1, bottom.shape[1]))
        return self.top_mlp(torch.cat([bottom, self.interaction(vectors)], 1))


class DeepFM(nn.Module):
    def __init__(self, workload: RankingWorkload) -> None:
        super().__init__()
        self.bottom_mlp = make_bottom_mlp(workload.width)
        self.top_mlp = make_mlp((workload.feature_count + 1) * workload.width, *MLP_UNITS, 1)

    def forward(self, numeric_features: Tensor, pooled: Tensor) -> Tensor:
        bottom = self.bottom_mlp(numeric_features)
        features = torch.cat([bottom, pooled], 1)
        sums = features.unflatten(1, (-1, bottom.shape[1])).sum(1)
        pair_sums = sums.square().sum(1, keepdim=True) - features.square().sum(1, keepdim=True)
        return self.top_mlp(features) + 0.5 * pair_sums


class DCN(nn.Module):
    def __init__(self, workload: RankingWorkload) -> None:
        super().__init__()
        width = (workload.feature_count + 1) * workload.width
        self.bottom_mlp = make_bottom_mlp(workload.width)
        self.projections = nn.ModuleList(
            nn.Sequential(
                make_linear(width, CROSS_RANK, use_bias=False), make_linear(CROSS_RANK, width)
            )
            for _ in range(CROSS_LAYER_COUNT)
        )
        self.top_mlp = make_mlp(width, *MLP_UNITS, 1)

    def forward(self, numeric_features: Tensor, pooled: Tensor) -> Tensor:
        crossed = features = torch.cat([self.bottom_mlp(numeric_features), pooled], 1)
        for projection in self.projections:
            crossed = torch.addcmul(crossed, features, projection(crossed))
        return self.top_mlp(crossed)


class DIN(nn.Module):
    def __init__(self, workload: RankingWorkload) -> None:
        super().__init__()
        self.first_score_layer = make_linear(4 * workload.width, ATTENTION_UNITS[0])
        self.score_mlp = make_mlp(*ATTENTION_UNITS, 1, activation=nn.Sigmoid)
        self.bottom_mlp = make_bottom_mlp(workload.width)
        self.top_mlp = make_mlp((workload.feature_count + 3) * workload.width, *MLP_UNITS, 1)

    def forward(
        self, numeric_features: Tensor, pooled: Tensor, items: Tensor, history_layout: Tensor
    ) -> Tensor:
        """Returns the logits.

        Args:
            numeric_features: The input of the bottom MLP.
            pooled: The concatenated embeddings of the features.
            items: The rows of all candidates, followed by those of all histories.
            history_layout: For padded histories a boolean mask, and otherwise the segment ids.
        """
        queries, history = items.split([len(pooled), len(items) - len(pooled)])
        attend = self._attend_padded if history_layout.dtype == torch.bool else self._attend_flat
        attended = attend(queries, history, history_layout)
        bottom = self.bottom_mlp(numeric_features)
        return self.top_mlp(torch.cat([bottom, pooled, queries, attended], 1))

    def _attend_flat(self, queries: Tensor, history: Tensor, segment_ids: Tensor) -> Tensor:
        scores = self._score(queries, history, lambda rows: rows.index_select(0, segment_ids))[:, 0]
        zeros = scores.new_zeros(len(queries))
        maxima = zeros.scatter_reduce(0, segment_ids, scores.detach(), "amax", include_self=False)
        weights = (scores - maxima.index_select(0, segment_ids)).exp()
        sums = torch.zeros_like(queries).index_add_(0, segment_ids, history * weights[:, None])
        return sums / zeros.index_add(0, segment_ids, weights)[:, None]

    def _attend_padded(self, queries: Tensor, history: Tensor, mask: Tensor) -> Tensor:
        history = history.unflatten(0, mask.shape)
        scores = self._score(queries, history, lambda rows: rows[:, None])[..., 0]
        weights = scores.masked_fill(~mask, -math.inf).softmax(1)
        return torch.bmm(weights[:, None], history)[:, 0]

    def _score(
        self, queries: Tensor, history: Tensor, broadcast: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Applies the MLP to [q, h, q - h, q * h], with the terms in q computed once an example."""
        layer = self.first_score_layer
        query_kernel, history_kernel, difference_kernel, product_kernel = layer.weight.chunk(4, 1)
        query_terms = nn.functional.linear(queries, query_kernel + difference_kernel, layer.bias)
        history_terms = nn.functional.linear(
            torch.cat([history, history * broadcast(queries)], -1),
            torch.cat([history_kernel - difference_kernel, product_kernel], 1),
        )
        return self.score_mlp((history_terms + broadcast(query_terms)).sigmoid_())


MODEL_CLASSES = {"DLRM": DLRM, "DeepFM": DeepFM, "DCN": DCN, "DIN": DIN}
