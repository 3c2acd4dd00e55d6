"""Looks closer at a model: which columns it depends on, and how it does on rows with unseen values."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from embedrock.data.columns.encoder import Schema
from embedrock.data.columns.sampling import Sample
from embedrock.data.columns.vocabulary import RARE
from embedrock.data.dataset.examples import Examples
from embedrock.data.runs import take_runs
from embedrock.models.metrics import RATIO, Scored
from embedrock.models.parts import ModelParts
from embedrock.models.scorer import Scorer

MOST_ROWS = 100_000  # that importance is measured on
_REPORTED_CELLS, _FEWEST_REPORTED_ROWS = 200_000, 500  # so that a report takes about half a second


def diagnose(
    parts: ModelParts, examples: Iterable[Examples], scored: Scored, negative_weight: float, *, shuffles: bool
) -> dict[str, Any]:
    """Return the details of `scored`, which holds these examples. They are read twice."""
    has_unseen = np.concatenate([*map(_has_unseen, examples)])
    rows = _REPORTED_CELLS // len(parts.encoder.features)
    shuffles &= rows >= _FEWEST_REPORTED_ROWS and not parts.catalogue  # each column would search it again
    return {
        "calibration": None if parts.catalogue else parts.task.measure(scored, [RATIO]),
        "unseen": {"rows": int(has_unseen.sum()), **parts.task.measure(scored.take(has_unseen))},
        "importance": importance(parts, Scorer(parts), parts.encoder, examples, rows, negative_weight)
        if shuffles
        else None,
    }


def _has_unseen(examples: Examples) -> np.ndarray:
    owners = np.repeat(np.arange(len(examples)), examples.lengths.sum(axis=1))
    return np.asarray(
        (examples.ids == RARE).any(axis=1) | np.isin(np.arange(len(examples)), owners[examples.items == RARE])
    )


def importance(
    parts: ModelParts,
    scorer: Scorer,
    schema: Schema,
    examples: Iterable[Examples],
    rows: int,
    negative_weight: float = 1,
) -> dict[str, float]:
    """Return the loss that shuffling each column adds, on an even sample of about so many rows, the largest first."""
    sample = Sample[Examples](rows, lambda part, chosen, _: part.take(chosen))
    for part in examples:
        sample.add(part, sample.next_hashes(len(part)))
    own = Examples.join(sample.parts())
    order = np.random.default_rng(0).permutation(len(own))

    def loss(examples: Examples) -> float:
        scored = scorer.score([examples], schema).with_negatives_times(negative_weight)
        return parts.task.measured_loss(scored._replace(groups=None)) or 0.0

    before, sources = loss(own), np.array([column.source for column in schema.used], object)
    added = {
        name: loss(_shuffled(own, sources == name, order, schema)) - before for name in parts.encoder.for_queries.inputs
    }
    return dict(sorted(added.items(), key=lambda item: -item[1]))


def _shuffled(examples: Examples, features: np.ndarray, order: np.ndarray, schema: Schema) -> Examples:
    """Put the features of a mask in another order."""
    singles, lists = np.split(features, [examples.ids.shape[1]])
    ids = examples.ids.copy()
    ids[:, singles] = ids[:, singles][order]
    runs = np.arange(examples.lengths.size).reshape(examples.lengths.shape)
    runs, lengths = np.where(lists, runs[order], runs), examples.lengths.ravel()
    floats = np.where(np.repeat(features, schema.float_widths), examples.floats[order], examples.floats)
    return Examples(examples.labels, ids, lengths[runs], take_runs(examples.items, lengths, runs.ravel()), floats)
