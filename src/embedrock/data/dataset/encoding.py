"""Applies an `Encoder` to tokens or to a whole source, and yields `Examples`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from embedrock.data.columns.encoder import Encoder, Rows
from embedrock.data.columns.kinds.base import Encode, Tokens
from embedrock.data.dataset.examples import Examples
from embedrock.data.dataset.findings import Findings, tally
from embedrock.data.dataset.storage import HeldOut, Spool
from embedrock.data.parallel import Tasks, map_ahead
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.source import Source
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import in_turn


def encode(tokens: Sequence[Tokens], encoders: Sequence[Encode]) -> list[Tokens]:
    """Replace each feature's tokens with ids. Several threads may call this at once."""
    encoded = [
        Tokens(np.empty(len(column.values), np.int32), column.lengths, floats=column.floats) for column in tokens
    ]
    with Tasks() as tasks:
        for write, column, ids in zip(encoders, tokens, encoded, strict=True):
            write(column.values, ids.values, tasks)
    return encoded


def read_examples(
    source: Source,
    encoder: Encoder,
    findings: Findings,
    *,
    labelled: bool,
    copied: Sequence[str] = (),
    may_be_empty: bool = False,
) -> Iterator[tuple[Chunk, Examples]]:
    """Encode a source as it is read, and warn of how it differs from the training data.

    Several ranks first encode a share each. Then all get every part, with only the `copied` columns of its chunk.
    """
    own = _read_own(source, encoder, findings, labelled, copied, may_be_empty)
    if source.exchange.size == 1:
        return own
    return in_turn(source.exchange, Spool.of((replace(chunk, columns={}).compact(), x) for chunk, x in own))


def _read_own(
    source: Source,
    encoder: Encoder,
    findings: Findings,
    labelled: bool,
    copied: Sequence[str] = (),
    may_be_empty: bool = False,
) -> Iterator[tuple[Chunk, Examples]]:
    def read(chunk: Chunk) -> tuple[Chunk, Rows, list[Tokens], Examples]:
        rows = encoder.read(chunk, labelled=labelled)
        ids = encode(list(rows.columns.values()), [codec.encode for codec in encoder.features])
        return chunk, rows, ids, Examples.from_columns(rows.labels, ids, np.arange(len(rows)))

    for chunk, rows, ids, examples in map_ahead(read, source.chunks(encoder.selection(*copied, labelled=labelled))):
        findings.add_rows(rows)
        findings.tally = findings.tally + tally(ids)
        yield chunk, examples
    findings.merge(source.exchange)
    if labelled and not (findings.rows or may_be_empty):
        raise InvalidArgumentError(f"{source} has no rows of data.")
    findings.warn_of_changes(source, encoder, source.warn)


def spool_labelled(source: Source, encoder: Encoder) -> HeldOut:
    """Encode rows to evaluate a model on, and keep them on disk."""
    return HeldOut(Spool.of(x for _, x in _read_own(source, encoder, Findings(), labelled=True)), source.exchange)
