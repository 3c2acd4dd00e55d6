"""Chooses the pairs of columns whose label counts the network gets, by a linear model on a sample of the rows."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from embedrock.data.columns.hashing import hash_rows
from embedrock.data.columns.kinds.category import Category
from embedrock.data.dataset.preparation import Dataset
from embedrock.training.counting import Folds, Labelled, count, labelled

Features = tuple[int, ...]

_MOST_PAIRS = 4
_LEAST_GAIN = 0.02  # of the squared error
_GAIN_BY_CHANCE = 30  # over the number of rows, this is more than the best of many useless pairs gains
_SCREENED = 60_000_000  # pairs times rows. Past that, only the columns that do best alone are paired
_CHEAPEST_ROWS = 2000  # on fewer, screening a pair takes hardly less time
_MOST_SINGLES = 64
_MOST_ROWS_A_CELL = 200  # on average. The network learns a pair of frequent values better on its own
_CANDIDATES = 12  # pairs that pass the screening
_SAMPLE_CELLS, _MOST_ROWS = 1_500_000, 250_000


def choose(dataset: Dataset) -> list[Features]:
    """Add pairs greedily to the counts of the single columns, for as long as each gains enough."""
    kinds = [column.kind for column in dataset.encoder.used if not column.kind.is_list]
    # Counts of buckets would make a smooth effect ragged.
    pairable = {feature for feature, kind in enumerate(kinds) if isinstance(kind, Category)}
    if len(pairable) < 2:
        return []
    size = min(_MOST_ROWS, _SAMPLE_CELLS // len(kinds))
    sample = _Sample(*(_first(labelled(parts, dataset), size) for parts in (dataset.train.epoch(0), dataset.valid)))
    if not len(sample.valid.ids):
        return []
    ranked = sorted(range(len(kinds)), key=lambda feature: sample.errors([(feature,)])[0])
    rows = len(sample.train.ids)
    most_columns = math.isqrt(2 * _SCREENED // max(rows, _CHEAPEST_ROWS))
    columns = sorted([feature for feature in ranked if feature in pairable][:most_columns])
    singles: list[Features] = [(feature,) for feature in ranked[:_MOST_SINGLES]]
    sizes, cells = [len(codec.lookup) for codec in dataset.encoder.features], len(dataset.train) / _MOST_ROWS_A_CELL
    sparse: list[Features] = [(a, b) for a, b in itertools.combinations(columns, 2) if sizes[a] * sizes[b] >= cells]
    candidates = _promising(sample.train.ids, sample.residuals(singles)[0], sparse)
    pairs: list[Features] = []
    enough = 1 - _LEAST_GAIN - _GAIN_BY_CHANCE / rows
    while candidates and len(pairs) < _MOST_PAIRS:
        # A pair must gain on both sets: the validation rows may be few, or come from a later time.
        before = sample.errors(singles + pairs)
        left = {pair: max(sample.errors([*singles, *pairs, pair]) / before) for pair in candidates}
        gaining = sorted((pair for pair in left if left[pair] <= enough), key=left.__getitem__)
        pairs, candidates = pairs + gaining[:1], gaining[1:]
    return pairs


def _first(parts: Iterable[Labelled], size: int) -> Labelled:
    """Take the first rows that count, as if they all counted alike."""
    taken = []
    for ids, labels, weights in parts:
        taken.append((ids[rows := np.flatnonzero(weights)[:size]], labels[rows]))
        if (size := size - len(rows)) <= 0:
            break
    ids, labels = map(np.concatenate, zip(*taken, strict=True))
    return Labelled(np.asfortranarray(ids), labels, np.ones(len(ids)))


class _Sample:
    """Fits the labels of some training rows to their counts, by least squares."""

    def __init__(self, train: Labelled, valid: Labelled) -> None:
        self.train, self.valid = train, valid
        self._numbers: dict[Features, tuple[np.ndarray, np.ndarray]] = {}

    def errors(self, chosen: Sequence[Features]) -> np.ndarray:
        """Return the mean squared error on the training rows and on the validation rows."""
        return np.array([np.mean(np.square(residuals)) + 1e-6 for residuals in self.residuals(chosen)])

    def residuals(self, chosen: Sequence[Features]) -> tuple[np.ndarray, np.ndarray]:
        for features in set(chosen) - self._numbers.keys():
            counts = count(features, lambda: [self.train])
            numbers = Folds(counts, [self.train]).numbers(self.train.ids, 0), counts.numbers(self.valid.ids)
            self._numbers[features] = numbers[0].T.copy(), numbers[1].T.copy()
        x, valid = (
            np.vstack([np.ones(len(rows.ids), np.float32), *(self._numbers[features][side] for features in chosen)])
            for side, rows in enumerate([self.train, self.valid])
        )
        weights = np.linalg.solve(x @ x.T + np.eye(len(x)), x @ self.train.labels.astype(np.float32)).astype(np.float32)
        return self.train.labels - weights @ x, self.valid.labels - weights @ valid


def _promising(ids: np.ndarray, residuals: np.ndarray, pairs: list[Features]) -> list[Features]:
    """Find the pairs of columns where a row's residual is best predicted by those of the rows with the same values."""
    # The halves of a pair have different hashes, so that (a, b) and (b, a) get different cells.
    shift, columns = 64 - (2 * len(ids)).bit_length(), set(itertools.chain(*pairs))
    cells = {column: (hash_rows(ids[:, column], column) >> shift).astype(np.intp) for column in columns}

    def gain(pair: Features) -> float:
        cell = cells[pair[0]] ^ cells[pair[1]]
        others = (np.bincount(cell, residuals)[cell] - residuals) / (np.bincount(cell)[cell] + 1)
        return float((others * residuals).sum() / np.sqrt(np.square(others).sum() + 1e-6))

    return sorted(pairs, key=gain, reverse=True)[:_CANDIDATES]
