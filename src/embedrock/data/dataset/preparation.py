"""Turns training data into examples on disk. The source is parsed once, and later passes read its chunks back."""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.columns.encoder import Encoder
from embedrock.data.columns.fitting import fit_encoder
from embedrock.data.columns.labels import Label
from embedrock.data.dataset.encoding import EncodingStats, encode_chunks, spool_labelled
from embedrock.data.dataset.examples import Examples
from embedrock.data.dataset.splits import TENTH, Split
from embedrock.data.dataset.storage import ShuffledStore, Spool
from embedrock.data.messages import Advance, Warn, plural, quote
from embedrock.data.sources.chunks import Chunk, Selection, Source
from embedrock.data.sources.decimal_marks import ASK
from embedrock.errors import InvalidArgumentError

_PASSES = 3  # over the parsed rows: to sample, to count and to encode them
_LIST_IDS = 16  # a guess at the length of a list, to size the piles of the shuffled store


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


def prepare(
    train: Source, valid: Source | None, choices: ColumnChoices, *, seed: int, warn: Warn, advance: Advance
) -> Dataset:
    """Fit an encoder to `train`, and encode both sources. `advance` follows the work that comes after parsing."""
    parsed, rows, decimal = Spool[Chunk](), 0, train.decimal
    for chunk in train.chunks(Selection(label=choices.label)):
        parsed.append(chunk)
        rows += len(chunk)
        decimal = decimal or (ASK if chunk.decimal == "," else None)
    if rows < (TENTH if valid is None else 1):
        needed = f", too few to keep a tenth for validation. Give {TENTH} or more, or --valid" if rows else ""
        raise InvalidArgumentError(f"{train} has {plural(rows, 'row')} of data{needed}.")
    split = Split(rows // TENTH if valid is None else 0, seed)
    train_rows = rows - split.held_rows
    visits = itertools.count(1)

    def revisit() -> Iterator[Chunk]:
        for chunk in parsed:
            advance(min(1, next(visits) / (_PASSES * len(parsed))))
            yield chunk

    def training_chunks() -> Iterator[Chunk]:
        return (chunk.take(np.flatnonzero(~held)) if held.any() else chunk for chunk, held in split.mark(revisit()))

    encoder, summaries = fit_encoder(training_chunks, train_rows, choices, decimal, warn)

    row_words = len(encoder.labels) + sum(_LIST_IDS if codec.column.kind.is_list else 1 for codec in encoder.features)
    store, held_out = ShuffledStore(4 * row_words * train_rows, seed + 1), Spool[Examples]()
    stats, checksums, moments = EncodingStats(), [0, 0, 0, 0], [Moments() for _ in encoder.labels]
    for examples, held in split.mark(encode_chunks(encoder, revisit(), stats)):
        if held.any():
            held_out.append(examples.take(np.flatnonzero(held)))
            examples = examples.take(np.flatnonzero(~held))
        store.add(examples)
        checksums = _extend_checksums(checksums, examples)
        for moment, labels in zip(moments, examples.labels.T, strict=True):
            moment.add(labels)
    store.flush()
    parsed.close()
    stats.warn_of_strays(warn)
    for label, moment in zip(encoder.labels, moments, strict=True):
        if moment.deviation == 0:
            raise InvalidArgumentError(f"{train}: {_constant(label, moment.mean)}, so there is nothing to learn.")
    if valid is not None:
        held_out = spool_labelled(valid, encoder, warn)
        for examples in held_out:
            checksums = _extend_checksums(checksums, examples)
    return Dataset(encoder, summaries, store, held_out, moments, "".join(f"{crc:08x}" for crc in checksums))


def _constant(label: Label, value: float) -> str:
    """Say that a label has one value in every row."""
    if label.positive is None:
        return f"the label {quote(label.name)} is {value:g} in every training row"
    return f"{'every' if value else 'no'} training row has --positive {quote(label.positive)} in {quote(label.name)}"


def _extend_checksums(checksums: list[int], examples: Examples) -> list[int]:
    """Continue the CRC of each array of `Examples`. The result does not depend on how rows were cut into parts."""
    return [zlib.crc32(array.ravel().data, crc) for array, crc in zip(examples.arrays, checksums, strict=True)]
