"""Benchmark inputs. They are seeded, so every process generates the same values."""

import functools
import math
import os
from typing import NamedTuple

import numpy as np

from benchmarks.runner.harness import BATCH_COUNT

BENCH_SEED = int(os.environ.get("BENCH_SEED", 2027))  # Determines all drawn shapes.


def generate_ids(count: int, vocabulary_size: int, skew: str, seed: int) -> np.ndarray:
    """`skew` is "uniform", "hot" (one id), "zipf" (hashed ranks) or "zipf by frequency" (ranks)."""
    rng = np.random.default_rng(seed)
    if skew == "uniform":
        return rng.integers(0, vocabulary_size, count)
    if skew == "hot":
        return np.full(count, vocabulary_size // 3)
    ranks = np.floor(np.exp(rng.random(count) * np.log(vocabulary_size + 1))).astype(np.int64) - 1
    return ranks if skew == "zipf by frequency" else ranks * 2654435761 % vocabulary_size


def generate_noise(*shape: int, seed: int = 0) -> np.ndarray:
    """Returns uniform values in [-0.5, 0.5). Repeats a block, since a large table takes seconds."""
    block = np.random.default_rng(seed).random(1_000_003, np.float32) - np.float32(0.5)
    return np.resize(block, shape)


def convert_ids_to_keys(ids: np.ndarray, pattern: str = "random") -> np.ndarray:
    """Maps distinct ids to distinct keys of a dynamic table."""
    if pattern == "consecutive":
        return ids
    if pattern == "multiples of 2^32":
        return ids << 32
    keys = (ids.astype(np.uint64) * np.uint64(0xBF58476D1CE4E5B9)).view(np.int64)
    keys = keys ^ ((keys >> 31) & (2**33 - 1))
    return np.char.mod("%x", keys).astype(object) if pattern == "string" else keys


class Bags(NamedTuple):
    """One batch of ids for one table."""

    ids: np.ndarray
    row_splits: np.ndarray

    @property
    def segment_ids(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.row_splits) - 1), np.diff(self.row_splits))

    @property
    def dense_ids(self) -> np.ndarray:
        """The ids as a matrix. Requires bags of equal size."""
        return self.ids.reshape(len(self.row_splits) - 1, -1)


class LookupWorkload(NamedTuple):
    """The shapes and the id distribution of an embedding lookup."""

    batch_size: int
    bag_size: int
    vocabulary_size: int
    width: int
    skew: str = "zipf"
    has_uneven_bags: bool = False  # Log-normal bag sizes with mean `bag_size`.
    id_stride: int = 1  # Multiplies the ids and the row count, but not the number of distinct ids.
    table_count: int = 1
    dtype: str = "float32"

    @property
    def row_count(self) -> int:
        return self.vocabulary_size * self.id_stride

    @property
    def padded_width(self) -> int:
        """`width` rounded up to a multiple of 4, which FBGEMM requires."""
        return 4 * math.ceil(self.width / 4)

    @property
    def table_names(self) -> list[str]:
        return [f"t{index}" for index in range(self.table_count)]

    def make_table(self) -> np.ndarray:
        return generate_noise(self.row_count, self.width)

    def make_quantizable_table(self) -> np.ndarray:
        """Returns rows of 16 levels, which every int8 or int4 implementation represents exactly."""
        table = np.floor(self.make_table() * 16) / 16
        table[:, 0], table[:, -1] = -8 / 16, 7 / 16
        return table

    def make_output_gradient(self) -> np.ndarray:
        return generate_noise(self.batch_size, self.width * self.table_count, seed=1)

    def make_batches(self, table_index: int = 0) -> list[Bags]:
        id_count = self.batch_size * self.bag_size
        bag_sizes = np.full(self.batch_size, self.bag_size)
        if self.has_uneven_bags:
            rng = np.random.default_rng(0)
            weights = rng.lognormal(0, 1.5, self.batch_size)
            bag_sizes = rng.multinomial(id_count, weights / weights.sum())
        row_splits = np.concatenate([[0], np.cumsum(bag_sizes)])
        batches = []
        for seed in range(BATCH_COUNT * table_index, BATCH_COUNT * (table_index + 1)):
            ids = generate_ids(id_count, self.vocabulary_size, self.skew, seed)
            batches.append(Bags(ids * self.id_stride, row_splits))
        return batches

    def make_multi_table_batches(self) -> list[dict[str, Bags]]:
        """Returns the bags of every table by table name, for each batch."""
        batches: list[dict[str, Bags]] = [{} for _ in range(BATCH_COUNT)]
        for table_index, name in enumerate(self.table_names):
            for batch, bags in zip(batches, self.make_batches(table_index), strict=True):
                batch[name] = bags
        return batches


class UniqueWorkload(NamedTuple):
    """The input vector of `unique`."""

    size: int
    pattern: str = "random"
    population_size: int = 0  # For "random" and "range". 0 makes all "random" values distinct.
    dtype: str = "int64"

    def make_inputs(self) -> list[np.ndarray]:
        """Returns two vectors, between which runs alternate."""
        vectors = [self._generate_integers(seed) for seed in (0, 1)]
        if self.dtype == "string":
            return [vector.astype(bytes).astype(object) for vector in vectors]
        return [vector.astype(self.dtype) for vector in vectors]

    def _generate_integers(self, seed: int) -> np.ndarray:
        rng = np.random.default_rng(seed)
        random_values = rng.integers(0, 2**62, self.population_size or self.size)
        if self.population_size:
            random_values = rng.choice(random_values, self.size)
        generators = {
            "random": lambda: random_values,
            "range": lambda: rng.integers(0, self.population_size, self.size),
            "zipf": lambda: generate_ids(self.size, 1_000_000, "zipf", seed),
            "consecutive": lambda: np.arange(self.size),
            "sorted": lambda: np.sort(random_values),
            "strided": lambda: np.arange(self.size) << 32,
            "equal": lambda: np.full(self.size, 7),
            "dominant": lambda: np.where(rng.random(self.size) < 0.5, 7, random_values),
        }
        return generators[self.pattern]()


def sample_log_uniform(rng: np.random.Generator, min_value: float, max_value: float) -> int:
    return int(np.exp(rng.uniform(np.log(min_value), np.log(max_value))))


def generate_random_lookups(seed: int, count: int = 6) -> dict[str, LookupWorkload]:
    """Returns workloads of 100,000 to 400,000 ids with random shapes, cycling through the skews."""
    rng = np.random.default_rng(seed)
    sample = functools.partial(sample_log_uniform, rng)
    workloads = {}
    for index in range(count):
        bag_size = sample(2, 200)
        width = sample(4, 256)
        batch_size = sample(1e5, 4e5) // bag_size
        row_count = sample(5e4, min(1e7, 1e8 / width))
        skew = ["zipf", "uniform", "zipf by frequency"][index % 3]
        label = f"{batch_size:,} x {bag_size} of {row_count:,} x {width}, {skew}"
        workloads[label] = LookupWorkload(batch_size, bag_size, row_count, width, skew)
    return workloads


TINY = LookupWorkload(64, 20, 10_000, 16)
RECSYS = LookupWorkload(4096, 50, 1_000_000, 64)
FIXED_LOOKUPS = {
    "cached": LookupWorkload(8192, 32, 20_000, 128),
    "recsys": RECSYS,
    "cold": RECSYS._replace(skew="uniform"),
    "hashed": LookupWorkload(1024, 200, 2**22, 50),
    "linear": LookupWorkload(16384, 40, 2**22, 1),
}
RANDOM_LOOKUPS = generate_random_lookups(BENCH_SEED)
SINGLE_ID_BAGS = LookupWorkload(65536, 1, 1_000_000, 64)
UNEVEN_BAGS = RECSYS._replace(has_uneven_bags=True)
SPARSE_GRADIENT = RECSYS._replace(batch_size=4000)  # 200,000 slices.
DENSE_SHAPE = (4096, 4096)
MANY_TABLES = LookupWorkload(2048, 10, 100_000, 32, table_count=26)
MODEL = MANY_TABLES._replace(width=16)
MODELS = {"1 id a bag": MODEL._replace(bag_size=1), "10 ids a bag": MODEL}
MLP_UNITS = (128, 64)  # The hidden layers that follow the tables of a model.
