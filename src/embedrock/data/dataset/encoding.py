"""Applies an `Encoder` to tokens or to a whole source, and yields `Examples`."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from embedrock.data.columns.encoder import Encoder, Rows
from embedrock.data.columns.kinds.base import Encode, Tokens
from embedrock.data.dataset.examples import Examples
from embedrock.data.dataset.findings import Findings
from embedrock.data.dataset.storage import Spool
from embedrock.data.parallel import Tasks, map_ahead
from embedrock.data.runs import transpose_runs
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.source import Source
from embedrock.errors import InvalidArgumentError


def encode(
    labels: np.ndarray, tokens: Sequence[Tokens], encoders: Sequence[Encode]
) -> tuple[Examples, list[np.ndarray]]:
    """Return the examples, and each feature's ids. Several threads may call this at once."""
    lengths = np.array([x.lengths for x in tokens if x.lengths is not None], np.int32).reshape(-1, len(labels))
    bounds = np.cumsum([0, *(len(x.values) for x in tokens)])
    joined = np.empty(bounds[-1], np.int32)
    parts = [joined[start:stop] for start, stop in itertools.pairwise(bounds)]
    with Tasks() as tasks:
        for write, column, ids in zip(encoders, tokens, parts, strict=True):
            write(column.values, ids, tasks)
    single, items = np.split(joined, [bounds[len(tokens) - len(lengths)]])
    return Examples(
        labels, single.reshape(-1, len(labels)).T.copy(), lengths.T.copy(), transpose_runs(items, lengths)
    ), parts


def read_examples(
    source: Source, encoder: Encoder, findings: Findings, *, labelled: bool, copied: Sequence[str] = ()
) -> Iterator[tuple[Chunk, Examples]]:
    """Encode a source as it is read, and warn of how it differs from the training data."""

    def read(chunk: Chunk) -> tuple[Chunk, Rows, Examples, list[np.ndarray]]:
        rows = encoder.read(chunk, labelled=labelled)
        return (
            chunk,
            rows,
            *encode(rows.labels, list(rows.columns.values()), [codec.encode for codec in encoder.features]),
        )

    for chunk, rows, examples, parts in map_ahead(read, source.chunks(encoder.selection(*copied, labelled=labelled))):
        findings.add_rows(rows)
        for (name, tokens), ids in zip(rows.columns.items(), parts, strict=True):
            findings.add_ids(name, ids, tokens.lengths)
        yield chunk, examples
    if labelled and not findings.rows:
        raise InvalidArgumentError(f"{source} has no rows of data.")
    findings.warn_of_changes(source, encoder, source.warn)


def spool_labelled(source: Source, encoder: Encoder) -> Spool[Examples]:
    """Encode rows to evaluate a model on, and keep them on disk."""
    spool = Spool[Examples]()
    for _, examples in read_examples(source, encoder, Findings(), labelled=True):
        spool.append(examples)
    return spool
