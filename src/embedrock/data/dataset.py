"""From training files to examples on disk. The text is parsed once; later passes read the parsed chunks back."""

import dataclasses
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from embedrock.data.choices import ColumnChoices
from embedrock.data.chunks import Chunk
from embedrock.data.encoder import Encoder, Surprises
from embedrock.data.examples import Examples
from embedrock.data.files import Files
from embedrock.data.fitting import ColumnSummary, fit_encoder
from embedrock.data.hashing import hash_rows
from embedrock.data.labels import Label
from embedrock.data.messages import Warn, plural, quote
from embedrock.data.numbers import ASK
from embedrock.data.storage import ShuffledStore, Spool
from embedrock.errors import InvalidArgumentError

Part = TypeVar("Part", Chunk, Examples)

_HELD_OUT = 10  # without validation files, one row out of each ten consecutive ones is held out
_PASSES = 3  # over the parsed rows: to sample, to count and to encode them


@dataclass(frozen=True)
class Dataset:
    encoder: Encoder
    summaries: dict[str, ColumnSummary]
    train: ShuffledStore
    valid: Spool[Examples]
    label_mean: float
    label_deviation: float
    fingerprint: str  # of the encoded training rows, and those of the validation files


def prepare(
    train: Files,
    valid: Files | None,
    choices: ColumnChoices,
    *,
    seed: int,
    warn: Warn,
    advance: Callable[[float], None],
) -> Dataset:
    """`advance` hears what share of the work after parsing is done."""
    parsed, rows, decimal = Spool[Chunk](), 0, train.decimal
    for chunk in train.read_all(choices.label):
        parsed.append(chunk)
        rows += len(chunk)
        decimal = decimal or (ASK if chunk.decimal == "," else None)
    if rows < (_HELD_OUT if valid is None else 1):
        needed = f", too few to keep a tenth for validation. Give {_HELD_OUT} or more, or --valid" if rows else ""
        raise InvalidArgumentError(f"{train} has {plural(rows, 'row')} of data{needed}.")
    visited = 0

    def revisit() -> Iterator[Chunk]:
        nonlocal visited
        for chunk in parsed:
            visited += 1
            advance(min(1, visited / (_PASSES * len(parsed))))
            yield chunk

    def split(parts: Iterable[Part]) -> Iterator[tuple[Part, np.ndarray]]:
        """Each part, and which of its rows are for validation."""
        start = 0
        for part in parts:
            yield part, _held_out(start + np.arange(len(part)), rows, seed) & (valid is None)
            start += len(part)

    def training_chunks() -> Iterator[Chunk]:
        return (chunk.take(np.flatnonzero(~held)) for chunk, held in split(revisit()))

    train_rows = rows - (rows // _HELD_OUT if valid is None else 0)
    encoder, summaries = fit_encoder(training_chunks, train_rows, choices, warn)
    encoder = dataclasses.replace(encoder, decimal=decimal)

    row_bytes = 4 * sum(16 if column.kind == "list" else 1 for column in encoder.features) + 4  # a guess for lists
    store, held_out = ShuffledStore(train_rows * row_bytes, seed + 1), Spool[Examples]()
    surprises, digest, moments = Surprises(), _Digest(), _Moments()
    for examples, held in split(encoder.encode(revisit(), surprises)):
        if held.any():
            held_out.append(examples.take(np.flatnonzero(held)))
            examples = examples.take(np.flatnonzero(~held))
        store.add(examples)
        digest.add(examples)
        moments.add(examples.labels)
    store.flush()
    parsed.close()
    surprises.warn_of_strays(warn)
    if moments.deviation == 0:
        constant = _describe_constant(encoder.label, moments.mean)
        raise InvalidArgumentError(f"{train}: {constant}, so there is nothing to learn.")
    if valid is not None:
        held_out = spool_labelled(valid, encoder, warn)
        for examples in held_out:
            digest.add(examples)
    return Dataset(encoder, summaries, store, held_out, moments.mean, moments.deviation, digest.hex())


def read_labelled(files: Files, encoder: Encoder, surprises: Surprises, warn: Warn) -> Iterator[Examples]:
    """Rows to measure a model on, of which there must be some."""
    examples = None
    for examples in encoder.read(files, surprises, labelled=True):
        yield examples
    if examples is None:
        raise InvalidArgumentError(f"{files} has no rows of data.")
    surprises.warn_of_strays(warn)


def spool_labelled(files: Files, encoder: Encoder, warn: Warn) -> Spool[Examples]:
    spool = Spool[Examples]()
    for examples in read_labelled(files, encoder, Surprises(), warn):
        spool.append(examples)
    return spool


def _describe_constant(label: Label, value: float) -> str:
    if label.positive is None:
        return f"the label {quote(label.name)} is {value:g} in every training row"
    return f"{'every' if value else 'no'} training row has --positive {quote(label.positive)} in {quote(label.name)}"


def _held_out(rows: np.ndarray, total: int, seed: int) -> np.ndarray:
    runs, places = np.divmod(rows, _HELD_OUT)
    return np.asarray((hash_rows(runs, seed) % np.uint64(_HELD_OUT) == places) & (runs < total // _HELD_OUT))


class _Digest:
    """A checksum of examples that does not depend on how they were cut into parts."""

    def __init__(self) -> None:
        self._checksums = [0, 0, 0, 0]

    def add(self, examples: Examples) -> None:
        pairs = zip(examples.arrays, self._checksums, strict=True)
        self._checksums = [zlib.crc32(array.ravel().data, running) for array, running in pairs]

    def hex(self) -> str:
        return "".join(f"{checksum:08x}" for checksum in self._checksums)


class _Moments:
    """The mean and standard deviation of the labels, summed about the first so that nothing cancels."""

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
