"""The four workloads that lookups and steps are measured on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import embedrock as er

BATCHES = 20  # enough that their rows are not all in cache
CRITEO_SIZES = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)


@dataclass(frozen=True)
class Workload:
    sizes: tuple[int, ...]
    dim: int
    batch_size: int
    bag_length: int
    skewed: bool = True
    batch_count: int = BATCHES

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(f"f{number}" for number in range(len(self.sizes)))

    def features(self, optimizer: er.optimizers.Optimizer | None, **options: object) -> dict[str, er.FeatureConfig]:
        shared = {"dim": self.dim, "combiner": "sum", "optimizer": optimizer, **options}
        pairs = zip(self.keys, self.sizes, strict=True)
        return {key: er.FeatureConfig(er.TableConfig(key, vocabulary_size=size, **shared)) for key, size in pairs}

    @functools.cached_property
    def batches(self) -> list[er.Batch]:
        rng = np.random.default_rng(0)
        count = self.batch_size * self.bag_length
        ids = np.concatenate([self._draw(rng, size, (self.batch_count, count)) for size in self.sizes], axis=1)
        offsets = np.arange(0, ids.shape[1] + 1, self.bag_length)
        return [er.Batch(self.keys, values, offsets.copy()) for values in ids]

    @functools.cached_property
    def gradient(self) -> np.ndarray:
        shape = self.batch_size, self.dim * len(self.sizes)
        return np.random.default_rng(1).standard_normal(shape, np.float32) / 100

    def stepper(self, engine: er.Embedding) -> Callable[[int], None]:
        """A function that looks a batch up and updates its rows, given the batch's number."""
        batches, gradient = self.batches, self.gradient

        def step(batch: int) -> None:
            engine.lookup(batches[batch])
            engine.apply_gradients(batches[batch], gradient)

        return step

    def _draw(self, rng: np.random.Generator, size: int, shape: tuple[int, int]) -> np.ndarray:
        if not self.skewed:
            return rng.integers(size, size=shape)
        zipf = np.cumsum(1 / np.arange(1, size + 1))
        ranks = np.searchsorted(zipf, rng.random(shape) * zipf[-1])
        return rng.permutation(size)[ranks]  # hot rows are scattered


def distinct_rows(workload: Workload, batch: er.Batch) -> np.ndarray:
    """In order, numbered as if the tables followed one another."""
    firsts = np.cumsum([0, *workload.sizes[:-1]])
    return np.unique(batch.values.reshape(len(firsts), -1) + firsts[:, None])


def bytes_moved(workload: Workload, optimizer: er.optimizers.Optimizer | None) -> int:
    """The least that a lookup, or a step, must read and write: each distinct row once, and the batch's own arrays."""
    batch, row = workload.batches[0], 4 * workload.dim
    rows = len(distinct_rows(workload, batch))
    lookup = rows * row + workload.gradient.nbytes + batch.values.nbytes + batch.offsets.nbytes
    if optimizer is None:
        return lookup
    slots = sum(4 * (slot.width or workload.dim) for slot in optimizer.slots().values())
    return 2 * lookup + rows * (row + 2 * slots)


_CAPPED = tuple(min(size, 2_000_000) for size in CRITEO_SIZES)
WORKLOADS = {
    "one-hot": Workload(_CAPPED, dim=16, batch_size=4096, bag_length=1),
    "multi-hot": Workload((500_000,) * 8, dim=64, batch_size=2048, bag_length=20),
    "uniform": Workload((1_000_000,) * 2, dim=128, batch_size=2048, bag_length=32, skewed=False),
    "small-batch": Workload(_CAPPED, dim=16, batch_size=128, bag_length=1),
}
