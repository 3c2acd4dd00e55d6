"""Applies an `Encoder` to chunks or to a whole source, and yields `Examples`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from embedrock.data.columns.encoder import Encoder
from embedrock.data.columns.kinds.base import Encoded
from embedrock.data.columns.vocabulary import RARE
from embedrock.data.dataset.examples import Examples
from embedrock.data.dataset.storage import Spool
from embedrock.data.messages import Warn, plural, quote
from embedrock.data.parallel import map_ahead
from embedrock.data.runs import transpose_runs
from embedrock.data.sources.chunks import Chunk, Selection, Source
from embedrock.errors import InvalidArgumentError

_MOST_NAMED = 5  # columns in one warning


class EncodingStats:
    """Counts, by column, the values that have no row of their own (`unseen`) and the words among numbers (`strays`)."""

    def __init__(self) -> None:
        self.unseen, self.strays = Counter[str](), Counter[str]()
        self._first_stray: dict[str, str | None] = {}

    def add(self, chunk: Chunk, name: str, encoded: Encoded) -> None:
        if unseen := int(np.count_nonzero(encoded.ids == RARE)):
            self.unseen[name] += unseen
        if encoded.strays is not None and encoded.strays.any():
            self.strays[name] += int(encoded.strays.sum())
            self._first_stray[name] = self._first_stray.get(name) or chunk.find(name, encoded.strays)

    def warn_of_strays(self, warn: Warn) -> None:
        for name, count in self.strays.items():
            warn(f"{self._first_stray[name]}, which is not a number. It counts as missing ({count:,} such in all).")

    def warn_of_unseen(self, warn: Warn) -> None:
        if self.unseen:
            columns = ", ".join(f"{count:,} in {quote(name)}" for name, count in self.unseen.most_common(_MOST_NAMED))
            end = ", ..." if len(self.unseen) > _MOST_NAMED else "."
            warn(f"{plural(self.unseen.total(), 'value')} unseen or rare in training: {columns}{end}")


def encode_chunk(encoder: Encoder, chunk: Chunk) -> tuple[Examples, dict[str, Encoded]]:
    """Return a chunk's examples, and each feature's part of them. An absent label is all zeros. It is thread-safe."""

    def matrix(columns: Sequence[np.ndarray], dtype: type) -> np.ndarray:
        return np.array(columns, dtype).reshape(len(columns), len(chunk)).T.copy()

    labels = [label.read(chunk) if label.name in chunk.columns else np.zeros(len(chunk)) for label in encoder.labels]
    encoded = {codec.column.name: codec.encode(chunk) for codec in encoder.features}
    ids = matrix([part.ids for part in encoded.values() if part.lengths is None], np.int32)
    lengths = matrix([part.lengths for part in encoded.values() if part.lengths is not None], np.int32)
    items = np.concatenate(
        [np.empty(0, np.int32), *(part.ids for part in encoded.values() if part.lengths is not None)]
    )
    return Examples(matrix(labels, np.float32), ids, lengths, transpose_runs(items, lengths.T)), encoded


def encode_chunks(encoder: Encoder, chunks: Iterable[Chunk], stats: EncodingStats) -> Iterator[Examples]:
    """Encode chunks on several threads, in order, and add their counts to `stats`."""
    for chunk, (examples, encoded) in map_ahead(lambda chunk: (chunk, encode_chunk(encoder, chunk)), chunks):
        for name, part in encoded.items():
            stats.add(chunk, name, part)
        yield examples


def read_examples(source: Source, encoder: Encoder, stats: EncodingStats, *, labelled: bool) -> Iterator[Examples]:
    """Encode a source as it is read. Unless `labelled`, it needs no labels, and they come back as zeros."""
    labels = [label.name for label in encoder.labels]
    columns = Selection(
        names=[codec.column.name for codec in encoder.features] + (labels if labelled else []),
        label=labels[0],
        trained=labels + [column.name for column in encoder.columns],
        decimal=encoder.decimal,
    )
    return encode_chunks(encoder, source.chunks(columns), stats)


def read_labelled(source: Source, encoder: Encoder, stats: EncodingStats, warn: Warn) -> Iterator[Examples]:
    """Encode rows to evaluate a model on. A source without any is an error."""
    examples = None
    for examples in read_examples(source, encoder, stats, labelled=True):
        yield examples
    if examples is None:
        raise InvalidArgumentError(f"{source} has no rows of data.")
    stats.warn_of_strays(warn)


def spool_labelled(source: Source, encoder: Encoder, warn: Warn) -> Spool[Examples]:
    """Encode rows to evaluate a model on, and keep them on disk."""
    spool = Spool[Examples]()
    for examples in read_labelled(source, encoder, EncodingStats(), warn):
        spool.append(examples)
    return spool
