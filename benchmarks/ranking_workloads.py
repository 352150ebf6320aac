"""The shapes, inputs and initial weights of the ranking models and their layers."""

import functools
import math
from typing import Literal, NamedTuple

import numpy as np

from benchmarks.runner.harness import BATCH_COUNT
from benchmarks.workloads import (
    BENCH_SEED,
    Bags,
    LookupWorkload,
    generate_ids,
    generate_noise,
    sample_log_uniform,
)

ROW_COUNT = 100_000
NUMERIC_FEATURE_COUNT = 13
BOTTOM_UNITS = 64  # The hidden layer between the numeric features and their embedding.
CROSS_LAYER_COUNT = 2
CROSS_RANK = 64
ATTENTION_UNITS = (80, 40)
MAX_HISTORY_LENGTH = 100
PADDING_ID = 0
LEARNING_RATE = 0.1
# Rounding can flip a ReLU, which changes an example's gradient by about a tenth. A chunk of a
# table's fingerprint sums the gradients of about 100 examples, so each flip moves it by about 1%.
TRAINING_TOLERANCE = 3e-2

ModelName = Literal["DLRM", "DeepFM", "DCN", "DIN"]


def make_initial_weight(*shape: int) -> np.ndarray:
    """Returns a bias, or a kernel of shape [inputs, outputs]. Only the shape determines it."""
    scale = 0.1 if len(shape) == 1 else math.sqrt(12 / shape[0])
    return generate_noise(*shape, seed=math.prod(shape)) * np.float32(scale)


def concatenate_by_shape(arrays: list[np.ndarray]) -> np.ndarray:
    """Flattens and joins `arrays`, ordered by shape, since frameworks order weights differently."""
    return np.concatenate([array.ravel() for array in sorted(arrays, key=np.shape)])


def generate_history_lengths(batch_size: int, seed: int) -> np.ndarray:
    """Returns exponentially distributed lengths of 1 to 100, with mean 23.

    `seed` only permutes them, so that all batches have the same shapes and `torch.compile` can
    specialize on those.
    """
    quantiles = (np.arange(batch_size) + 0.5) / batch_size
    lengths = np.minimum(np.ceil(-22.8 * np.log(quantiles)), MAX_HISTORY_LENGTH).astype(np.int64)
    return np.random.default_rng(seed).permutation(lengths)


def make_padding_mask(lengths: np.ndarray) -> np.ndarray:
    return np.arange(lengths.max()) < lengths[:, None]


def pad_values(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Splits `values` into rows of `lengths`, and pads them with zeros."""
    mask = make_padding_mask(lengths)
    padded = np.zeros(mask.shape + values.shape[1:], values.dtype)
    padded[mask] = values
    return padded


class RankingBatch(NamedTuple):
    bags: dict[str, Bags]  # By table name.
    numeric_features: np.ndarray
    labels: np.ndarray
    # Only DIN reads the following. Its item ids exclude `PADDING_ID`.
    candidate_ids: np.ndarray
    history_ids: np.ndarray
    history_lengths: np.ndarray


class RankingWorkload(NamedTuple):
    """A model with one table for each of `feature_count` features. DIN adds a table of items."""

    model_name: ModelName
    batch_size: int
    feature_count: int
    width: int
    bag_size: int = 1

    @property
    def label(self) -> str:
        shape = f"{self.batch_size:,} x {self.feature_count} x {self.width}"
        return f"{self.model_name}, {shape}, bags of {self.bag_size}"

    @property
    def lookup(self) -> LookupWorkload:
        return LookupWorkload(
            self.batch_size, self.bag_size, ROW_COUNT, self.width, table_count=self.feature_count
        )

    def make_table(self) -> np.ndarray:
        """Returns the initial value of every table, scaled so that the logits do not saturate."""
        return self.lookup.make_table() * np.float32(0.5 / math.sqrt(self.bag_size))

    def make_batches(self) -> list[RankingBatch]:
        batches = []
        for seed, bags in enumerate(self.lookup.make_multi_table_batches()):
            lengths = generate_history_lengths(self.batch_size, seed)
            id_count = self.batch_size + lengths.sum()
            item_ids = 1 + generate_ids(id_count, ROW_COUNT - 1, "zipf", seed + 10_000)
            noise = generate_noise(self.batch_size, NUMERIC_FEATURE_COUNT + 1, seed=seed + 1)
            batch = RankingBatch(
                bags,
                numeric_features=noise[:, 1:].copy(),
                labels=np.float32(noise[:, :1] > 0),
                candidate_ids=item_ids[: self.batch_size],
                history_ids=item_ids[self.batch_size :],
                history_lengths=lengths,
            )
            batches.append(batch)
        return batches


class InteractionWorkload(NamedTuple):
    """The shape of the input of a feature interaction."""

    batch_size: int
    feature_count: int
    width: int

    @property
    def label(self) -> str:
        return f"{self.batch_size:,} x {self.feature_count} x {self.width}"

    @property
    def pair_count(self) -> int:
        return math.comb(self.feature_count, 2)

    @property
    def dot_flop_count(self) -> int:
        """A multiply-add for each pair and column in the forward pass, and two in the backward."""
        return 6 * self.batch_size * self.pair_count * self.width

    def make_inputs(self) -> list[np.ndarray]:
        return [generate_noise(*self, seed=seed) for seed in range(BATCH_COUNT)]


class AttentionBatch(NamedTuple):
    queries: np.ndarray
    history_values: np.ndarray  # The rows of all histories, without padding.
    history_lengths: np.ndarray


class AttentionWorkload(NamedTuple):
    """The shape of the inputs of target attention."""

    batch_size: int
    width: int
    history_length: int | None = None  # `None` selects `generate_history_lengths`.

    @property
    def label(self) -> str:
        lengths = self.history_length or f"1 to {MAX_HISTORY_LENGTH}"
        return f"{self.batch_size:,} x {self.width}, lengths {lengths}"

    def make_batches(self) -> list[AttentionBatch]:
        batches = []
        for seed in range(BATCH_COUNT):
            if self.history_length:
                lengths = np.full(self.batch_size, self.history_length)
            else:
                lengths = generate_history_lengths(self.batch_size, seed)
            rows = generate_noise(self.batch_size + lengths.sum(), self.width, seed=seed)
            batches.append(AttentionBatch(*np.split(rows, [self.batch_size]), lengths))
        return batches


def generate_random_models(seed: int) -> list[RankingWorkload]:
    sample = functools.partial(sample_log_uniform, np.random.default_rng([seed, 1]))
    workloads = []
    for model_name, bag_size in [("DLRM", 1), ("DLRM", 10), ("DeepFM", 1), ("DIN", 1)]:
        if model_name == "DIN":
            batch_size, feature_count = sample(256, 2048), sample(4, 16)
        else:
            batch_size, feature_count = sample(1024, 8192), sample(8, 64)
        # FBGEMM requires a multiple of 4. The bound keeps the tables of a model below 400 MB.
        width = 4 * sample(2, min(17, 250 / feature_count))
        workloads.append(RankingWorkload(model_name, batch_size, feature_count, width, bag_size))
    return workloads


def generate_random_interactions(seed: int, count: int = 2) -> list[InteractionWorkload]:
    sample = functools.partial(sample_log_uniform, np.random.default_rng([seed, 2]))
    return [
        InteractionWorkload(sample(1024, 4096), sample(8, 65), sample(8, 129)) for _ in range(count)
    ]


def generate_random_attention(seed: int) -> AttentionWorkload:
    sample = functools.partial(sample_log_uniform, np.random.default_rng([seed, 3]))
    return AttentionWorkload(sample(256, 2048), sample(8, 65))


def generate_random_embedding_step(seed: int) -> LookupWorkload:
    sample = functools.partial(sample_log_uniform, np.random.default_rng([seed, 4]))
    return LookupWorkload(
        sample(256, 4097), 1, ROW_COUNT, 4 * sample(2, 7), table_count=sample(26, 201)
    )


DLRM = RankingWorkload("DLRM", 4096, 26, 16)
DIN = RankingWorkload("DIN", 1024, 8, 32)
FIXED_MODELS = [
    model._replace(bag_size=bag_size)
    for model in (DLRM, DLRM._replace(model_name="DeepFM"), DLRM._replace(model_name="DCN"), DIN)
    for bag_size in (1, 10)
]
RANDOM_MODELS = generate_random_models(BENCH_SEED)
