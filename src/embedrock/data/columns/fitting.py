"""Learns an `Encoder` from the training rows: the kinds from an even sample of them, and the lookups from all."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from embedrock.data.columns import flags
from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.columns.encoder import Encoder
from embedrock.data.columns.hashing import hash_rows
from embedrock.data.columns.inference import ONE_PER_ROW, infer_column
from embedrock.data.columns.kinds.base import Column, Fitted, Role
from embedrock.data.messages import Warn, quote
from embedrock.data.parallel import map_ahead
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.text import ITEM_END, TextColumn
from embedrock.errors import InvalidArgumentError

_SAMPLE_ROWS = 50_000
_SAMPLE_CELLS = 4_000_000


def fit_encoder(
    chunks: Callable[[], Iterable[Chunk]], rows: int, choices: ColumnChoices, decimal: str | None, warn: Warn
) -> tuple[Encoder, list[dict[str, Any]]]:
    """Return the encoder, and a summary of each column for the results. Each call of `chunks` yields all `rows`."""
    first = next(iter(chunks()))
    flagged, label_name = flags.flagged_columns(choices, first), flags.label_name(choices, first)
    share = min(_SAMPLE_ROWS, max(1000, _SAMPLE_CELLS // len(first.columns))) / rows

    samples = _draw_samples(chunks(), share)
    labels = [flags.choose_label(label_name, samples.pop(label_name), flagged.get(label_name), choices.positive)]
    columns = [
        flags.refine(flagged[name], sample, warn) if name in flagged else infer_column(name, sample, rows, warn)
        for name, sample in samples.items()
    ]
    fitters = {c.name: c.kind.fitter(c, samples[c.name]) for c in columns if c.role is Role.FEATURE}

    def count(part: tuple[Chunk, Chunk]) -> tuple[dict[str, int], list[Any]]:
        chunk, sample = part
        for label in labels:
            label.read(chunk)  # fail on a bad label before any more work is done
        absent = {name: int(np.count_nonzero(chunk.missing(name))) for name in samples}
        return absent, [fitter.count(chunk, sample) for fitter in fitters.values()]

    missing = Counter[str]()
    for absent, counts in map_ahead(count, _with_samples(chunks(), share)):
        missing.update(absent)
        for fitter, counted in zip(fitters.values(), counts, strict=True):
            fitter.add(counted)

    fitted = {name: fitter.finish(rows, choices.min_count) for name, fitter in fitters.items()}
    columns = [
        c if c.name in flagged else _ignore_if_useless(c, fitted.get(c.name), missing[c.name] == rows) for c in columns
    ]
    lookups = {c.table: fitted[c.name].codec.lookup for c in columns if c.role is Role.FEATURE}
    if not lookups:
        reasons = "".join(f"; {quote(column.name)} is ignored ({column.reason})" for column in columns[:10])
        raise InvalidArgumentError(f"{first.path} has no column to learn from, other than the label{reasons}.")
    summaries = [_summarize(c, samples[c.name], fitted.get(c.name), missing[c.name] / rows) for c in columns]
    return Encoder(labels, columns, lookups, decimal), summaries


def _with_samples(chunks: Iterable[Chunk], share: float) -> Iterator[tuple[Chunk, Chunk]]:
    """Yield each chunk with a random share of its rows. The start of a sorted file would be a poor sample."""
    start = 0
    for chunk in chunks:
        yield chunk, chunk.take(np.flatnonzero(hash_rows(start + np.arange(len(chunk)), seed=0) / 2.0**64 <= share))
        start += len(chunk)


def _draw_samples(chunks: Iterable[Chunk], share: float) -> dict[str, TextColumn]:
    parts: dict[str, list[pa.StringArray]] = {}
    for _, sample in _with_samples(chunks, share):
        for name in sample.columns:
            parts.setdefault(name, []).append(sample.text(name).texts())
    return {name: TextColumn.of(pa.concat_arrays(texts)) for name, texts in parts.items()}


def _ignore_if_useless(column: Column, fitted: Fitted | None, is_empty: bool) -> Column:
    if fitted and (is_empty or fitted.is_identifier):
        return Column(column.name, column.kind, "empty" if is_empty else ONE_PER_ROW, role=Role.IGNORED)
    return column


def _summarize(column: Column, sample: TextColumn, fitted: Fitted | None, missing: float) -> dict[str, Any]:
    return column.to_stored() | {
        "missing": missing,
        "rare": fitted.rare if fitted else 0.0,
        "commonest": [text.strip(ITEM_END).replace(ITEM_END, "|")[:60] for text in sample.commonest(3)],
        "table_rows": fitted.codec.table_size if fitted and column.role is Role.FEATURE else 0,
    }
