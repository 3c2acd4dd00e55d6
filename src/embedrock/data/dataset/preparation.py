"""Turns training data into examples on disk, shuffled, with some held out for validation."""

import threading
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from embedrock.data.columns import kept_values
from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.columns.encoder import Encoder, Schema
from embedrock.data.columns.labels import Label
from embedrock.data.columns.rules import Rules
from embedrock.data.dataset.encoding import encode, spool_labelled
from embedrock.data.dataset.examples import Examples
from embedrock.data.dataset.fitting import fit_encoder
from embedrock.data.dataset.storage import Dealt, ShuffledStore, Spool
from embedrock.data.messages import Advance, quote
from embedrock.data.parallel import map_ahead
from embedrock.data.sources.source import Source
from embedrock.errors import InvalidArgumentError

_LIST_IDS = 16  # the length of any list, when the first rules size the piles of the shuffled store


class Moments:
    """Accumulates the mean and standard deviation of one label. It subtracts the first value, for precision."""

    def __init__(self) -> None:
        self._origin, self._count, self._sum, self._squares = 0.0, 0, 0.0, 0.0

    def add(self, labels: np.ndarray) -> None:
        if not self._count and len(labels):
            self._origin = float(labels[0])
        centred = labels.astype(np.float64) - self._origin
        self._count += len(labels)
        self._sum += float(centred.sum())
        self._squares += float(np.square(centred).sum())

    @property
    def mean(self) -> float:
        return self._origin + self._sum / self._count

    @property
    def deviation(self) -> float:
        return float(np.sqrt(max(0.0, self._squares / self._count - (self._sum / self._count) ** 2)))


@dataclass(frozen=True)
class Dataset:
    """Holds the encoded rows of a run, and what was learned from them."""

    encoder: Encoder
    summaries: list[dict[str, Any]]  # of each column, as the results show it
    train: ShuffledStore
    valid: Spool[Examples]
    moments: list[Moments]  # of each label, over the training rows
    fingerprint: str  # the checksum that `--resume` compares: of the training rows, and those of validation files
    values: kept_values.Arrays | None


def prepare(
    train: Source,
    valid: Source | None,
    choices: ColumnChoices,
    *,
    seed: int,
    advance: Advance = lambda share: None,
    earlier: Schema | None = None,
) -> Dataset:
    """Fit an encoder to `train`, and encode both sources. `advance` follows the work that comes after parsing."""
    encoder, summaries, survey, values = fit_encoder(train, choices, earlier, holds_out=valid is None, seed=seed)

    def narrowed(examples: Examples) -> Examples:
        return (
            replace(examples, labels=examples.labels.astype(np.float32)) if encoder.rules is Rules.FIRST else examples
        )

    lists = sum(column.kind.is_list for column in encoder.used)
    items = (_LIST_IDS - 1) * lists * survey.train_rows if encoder.rules is Rules.FIRST else survey.items
    words = (len(encoder.labels) + len(encoder.features)) * survey.train_rows + items
    store, held_out = ShuffledStore(4 * words, seed + 1), Spool[Examples]()

    def split(index: int) -> tuple[Examples, Dealt, Examples]:
        kept, names = survey.spool[index], [column.name for column in encoder.used]
        ids = encode([kept.columns[name] for name in names], [survey.fitted[name].encode for name in names])
        examples, held = (Examples.from_columns(kept.labels, ids, np.flatnonzero(x)) for x in (~kept.held, kept.held))
        return narrowed(examples), store.deal(narrowed(examples), kept.start), narrowed(held)

    checksums, moments = [0, 0, 0, 0], [Moments() for _ in encoder.labels]
    for done, (examples, dealt, held) in enumerate(map_ahead(split, range(len(survey.spool))), 1):
        if held:
            held_out.append(held)
        store.add(dealt)
        checksums = _extend_checksums(checksums, examples)
        for moment, labels in zip(moments, examples.labels.T, strict=True):
            moment.add(labels)
        advance(done / len(survey.spool))
    store.flush()
    threading.Thread(target=survey.spool.close).start()  # freeing a large file takes a while
    for label, moment in zip(encoder.labels, moments, strict=True):
        if moment.deviation == 0:
            raise InvalidArgumentError(f"{train}: {_constant(label, moment.mean)}, so there is nothing to learn.")
    if valid is not None:
        held_out = spool_labelled(valid, encoder)
        for examples in held_out:
            checksums = _extend_checksums(checksums, narrowed(examples))
    return Dataset(encoder, summaries, store, held_out, moments, "".join(f"{crc:08x}" for crc in checksums), values)


def _constant(label: Label, value: float) -> str:
    """Say that a label has one value in every row."""
    if label.positive is None:
        return f"the label {quote(label.name)} is {value:g} in every training row"
    return f"{'every' if value else 'no'} training row has --positive {quote(label.positive)} in {quote(label.name)}"


def _extend_checksums(checksums: list[int], examples: Examples) -> list[int]:
    """Continue the CRC of each array of `Examples`. The result does not depend on how rows were cut into parts."""
    return [zlib.crc32(array.ravel().data, crc) for array, crc in zip(examples.arrays, checksums, strict=True)]
