"""Turns training data into examples on disk, shuffled, with some held out for validation."""

import threading
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from embedrock.data.columns import kept_values
from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.columns.encoder import Encoder
from embedrock.data.columns.labels import Label
from embedrock.data.columns.rules import Rules
from embedrock.data.dataset.encoding import encode, spool_labelled
from embedrock.data.dataset.examples import Examples
from embedrock.data.dataset.fingerprint import Fingerprint
from embedrock.data.dataset.fitting import Earlier, fit_encoder
from embedrock.data.dataset.storage import Dealt, HeldOut, ShuffledStore, Spool
from embedrock.data.messages import Advance, quote
from embedrock.data.parallel import map_ahead
from embedrock.data.sources.source import Source
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import Exchange, gather, keeping_touch

_LIST_IDS = 16  # the length of any list, when the first rules size the piles of the shuffled store


class Moments(NamedTuple):
    mean: float
    deviation: float


class _Sums:
    """Accumulates the `Moments` of one label. It subtracts the first value, for precision."""

    def __init__(self) -> None:
        self._origin, self.weight, self._sum, self._squares = 0.0, 0.0, 0.0, 0.0

    def add(self, labels: np.ndarray, weights: np.ndarray) -> None:
        labels, weights = labels[known := ~np.isnan(labels) & (weights > 0)], weights[known]
        if not self.weight and len(labels):
            self._origin = float(labels[0])
        centred = labels.astype(np.float64) - self._origin
        self.weight += float(weights.sum())
        self._sum += float((weights * centred).sum())
        self._squares += float((weights * np.square(centred)).sum())

    def merge(self, exchange: Exchange) -> None:
        everyone = [own for own in gather(exchange, (self._origin, self.weight, self._sum, self._squares)) if own[1]]
        self._origin, self.weight, self._sum, self._squares = everyone[0] if everyone else (0.0, 0.0, 0.0, 0.0)
        for origin, weight, total, squares in everyone[1:]:
            shift = origin - self._origin
            self.weight, self._sum = self.weight + weight, self._sum + total + weight * shift
            self._squares += squares + shift * (2 * total + weight * shift)

    @property
    def moments(self) -> Moments:
        mean, squares = (x / (self.weight or 1) for x in (self._sum, self._squares))
        return Moments(self._origin + mean, float(np.sqrt(max(0.0, squares - mean**2))))


@dataclass(frozen=True)
class Dataset:
    """Holds the encoded rows of a run, and what was learned from them."""

    encoder: Encoder
    summaries: list[dict[str, Any]]  # of each column, as the results show it
    train: ShuffledStore
    valid: HeldOut
    moments: list[Moments]  # of each label, over the training rows. A model that is continued keeps its own
    fingerprint: str  # the checksum that `--resume` compares: of the training rows, and those of validation files
    values: kept_values.Arrays | None
    waiting: dict[str, np.ndarray]  # by table: see `Fitted`
    mean_weight: float
    label_weights: list[float]  # of all the training rows that have each label, in units of `mean_weight`
    means: list[float]  # of each label in these training rows
    digest: int | None  # of the rows' own values, if a model is continued

    def weights_of(self, examples: Examples) -> np.ndarray | None:
        """Return each label's weight in the loss, in the shape of the labels, or None if all are 1."""
        labels, weights, _ = self.encoder.unpack(examples.labels)
        weights = None if weights is None else weights / self.mean_weight
        if labels.ndim == 2:
            weights = ~np.isnan(labels) * (1 if weights is None else weights[:, None])
        return None if weights is None else weights.astype(np.float32)


def prepare(
    train: Source,
    valid: Source | None,
    choices: ColumnChoices,
    *,
    seed: int,
    advance: Advance = lambda share: None,
    earlier: Earlier | None = None,
    trains_on_all: bool = False,
) -> Dataset:
    """Fit an encoder to `train`, and encode both sources. `advance` follows the work that comes after parsing.

    With `trains_on_all`, the rows that are held out are training rows too.
    """
    encoder, summaries, survey, values = fit_encoder(
        train, choices, earlier, holds_out=valid is None, counts_held=trains_on_all, seed=seed
    )
    width = len(encoder.labels) + sum(map(bool, encoder.asides))  # which leaves out the time

    def narrowed(examples: Examples) -> Examples:
        is_narrow = encoder.rules is Rules.FIRST and width == 1
        return replace(examples, labels=examples.labels.astype(np.float32)) if is_narrow else examples

    lists = sum(column.kind.is_list for column in encoder.used)
    items = (_LIST_IDS - 1) * lists * survey.train_rows if encoder.rules is Rules.FIRST else survey.items
    words = (2 * width - 1 + len(encoder.features) + sum(encoder.float_widths)) * survey.train_rows + items
    exchange = train.exchange
    store, own_held = ShuffledStore(4 * words, seed + 1, exchange), Spool[Examples]()

    def split(index: int) -> tuple[Examples, Dealt, Examples]:
        kept, names = survey.spool[index], [column.name for column in encoder.used]
        ids = encode([kept.columns[name] for name in names], [survey.fitted[name].encode for name in names])
        examples, held = (
            Examples.from_columns(kept.labels[:, :width], ids, np.flatnonzero(x))
            for x in (~kept.held | trains_on_all, kept.held)
        )
        return narrowed(examples), store.deal(narrowed(examples), kept.start), narrowed(held)

    fingerprint, sums, weight = Fingerprint(4 + any(encoder.float_widths)), [_Sums() for _ in encoder.labels], 0.0
    parts = keeping_touch(exchange, map_ahead(split, range(len(survey.spool))))
    for done, (examples, dealt, held) in enumerate(parts, 1):
        if held:
            own_held.append(held)
        store.add(dealt)
        fingerprint.add(examples)
        weights = encoder.unpack(examples.labels)[1]
        weights = np.ones(len(examples)) if weights is None else weights
        for own, labels in zip(sums, examples.labels.T, strict=False):
            own.add(labels, weights)
        weight += float(weights.sum())
        advance(done / len(survey.spool))
    store.finish()
    fingerprint.merge(exchange)
    for own in sums:
        own.merge(exchange)
    threading.Thread(target=survey.spool.close).start()  # freeing a large file takes a while
    if not (weight := sum(gather(exchange, weight))):
        raise InvalidArgumentError(f"{train}: --weight is 0 in every training row, so there is nothing to learn.")
    moments = [Moments(*x) for x in earlier.moments] if earlier and earlier.moments else [own.moments for own in sums]
    for label, own, (mean, deviation) in zip(encoder.labels, sums, moments, strict=True):
        if deviation == 0 and not encoder.item:
            cause = _constant(label, mean) if own.weight else f"no training row has the label {quote(label.name)}"
            raise InvalidArgumentError(f"{train}: {cause}, so there is nothing to learn.")
    held_out = HeldOut(own_held, exchange) if valid is None else spool_labelled(valid, encoder)
    for examples in held_out if valid else ():
        fingerprint.add(narrowed(examples))
    _check_validates(held_out, encoder)
    mean_weight = weight / len(store)
    waiting = {c.table: rare for c in encoder.used if (rare := survey.fitted[c.name].waiting) is not None}
    totals = [own.weight / mean_weight for own in sums], [own.moments.mean for own in sums]
    return Dataset(
        encoder,
        summaries,
        store,
        held_out,
        moments,
        str(fingerprint),
        values,
        waiting,
        mean_weight,
        *totals,
        survey.digest,
    )


def _check_validates(valid: HeldOut, encoder: Encoder) -> None:
    if encoder.asides.weight and not any(np.any(encoder.unpack(examples.labels)[1]) for examples in valid):
        raise InvalidArgumentError("--weight is 0 in every validation row. Give --valid rows that count.")


def _constant(label: Label, value: float) -> str:
    """Say that a label has one value in every row."""
    if label.positive is None:
        return f"the label {quote(label.name)} is {value:g} in every training row"
    return f"{'every' if value else 'no'} training row has --positive {quote(label.positive)} in {quote(label.name)}"
