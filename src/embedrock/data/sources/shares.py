"""Divides files among ranks: each reads a run of about equally many bytes, and the runs follow one another."""

import bisect
import itertools
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedrock.data.messages import Warn
from embedrock.data.sources import lines
from embedrock.data.sources.files import Cutting, File
from embedrock.data.sources.lines import MAX_LINE_BYTES, LineBlock, Span
from embedrock.exchange import Exchange, check_same, gather, keeping_touch

_NO_COUNTS = np.zeros(4, np.int64)


class _Cut(NamedTuple):
    """About where a rank starts."""

    file: int
    offset: int = 0
    cutting: Cutting | None = None

    @property
    def is_in_text(self) -> bool:
        return self.cutting in (Cutting.LINES, Cutting.ROWS)


def own_spans(files: Sequence[File], encoding: str | None, exchange: Exchange, warn: Warn) -> dict[int, Span]:
    """Return this rank's part of each file that it reads, by the file's number. All ranks call this."""
    sizes = [os.path.getsize(file.path) for file in files]
    check_same(exchange, f"rows in {files[0].path}", sizes)
    first, last = (_cut(files, sizes, encoding, rank, exchange.size) for rank in (exchange.rank, exchange.rank + 1))
    blocks = range(first.offset if first.file == last.file else 0, last.offset * last.is_in_text, lines.BLOCK_BYTES)
    counts = sum((_count(files[last.file], at, last.offset) for at in keeping_touch(exchange, blocks)), _NO_COUNTS)
    scans = gather(exchange, (last.file, counts))

    def settled(cut: _Cut, rank: int) -> tuple[int, int]:
        """Return the byte and the line at which a rank starts."""
        if not cut.is_in_text:
            return cut.offset, 1
        feeds, quotes, returns, escapes = sum((x for file, x in scans[:rank] if file == cut.file), _NO_COUNTS).tolist()
        if returns or (escapes and cut.cutting is Cutting.ROWS):  # only all that comes before tells how to read on
            cause = "lines that end in a carriage return alone" if returns else "quotes after backslashes"
            warn(f"{files[cut.file].path} has {cause}, so ranks cannot share it evenly. Split it into several files.")
            return sizes[cut.file], 0
        offset, more = _next_row(files[cut.file], cut.offset, quotes if cut.cutting is Cutting.ROWS else 0)
        return offset, 1 + feeds + more

    (start, line), (stop, _) = settled(first, exchange.rank), settled(last, exchange.rank + 1)
    spans = dict.fromkeys(range(first.file, last.file + bool(stop)), Span())
    if first.file in spans:
        spans[first.file] = Span(start, None, line)
    if stop and stop < sizes[last.file]:
        spans[last.file] = spans[last.file]._replace(stop=stop)
    return {number: span for number, span in spans.items() if span.start < (span.stop or max(sizes[number], 1))}


def _cut(files: Sequence[File], sizes: Sequence[int], encoding: str | None, rank: int, ranks: int) -> _Cut:
    """Give each rank equally many bytes. If the file cannot be cut there, take its nearer end."""
    if not 0 < rank < ranks:
        return _Cut(len(files) if rank else 0)
    edges = [0, *itertools.accumulate(sizes)]
    number = min(bisect.bisect(edges, target := edges[-1] * rank // ranks), len(files)) - 1
    cut, size = _Cut(number, target - edges[number], files[number].cutting(encoding)), sizes[number]
    head = lines.BLOCK_BYTES * 129 // 128  # every rank learns the dialect from this much
    if cut.cutting is Cutting.ROW_GROUPS or (cut.is_in_text and min(cut.offset, size // 2) >= head):
        return cut
    return _Cut(number + (2 * cut.offset + 1 >= size))


def _count(file: File, start: int, stop: int) -> np.ndarray:
    """Count one block's line feeds, its quotes, its carriage returns without a line feed, and its escaped quotes."""
    size = min(lines.BLOCK_BYTES, stop - start)
    with open(file.path, "rb") as stream:
        data = os.pread(stream.fileno(), size + 1, start)  # a pair may end in the next block
    block = LineBlock.of(data[:size], 1)
    returns = 0 if block.is_plain else block.data.count(b"\r") - data.count(b"\r\n")
    quotes, escapes = (block.data.count(b'"'), data.count(b'\\"')) if block.has_quotes else (0, 0)
    return np.array([block.lines, quotes, returns, escapes])


def _next_row(file: File, offset: int, quotes: int) -> tuple[int, int]:
    """Find the next line that starts outside quotes, given their number so far. Count the lines that are passed.

    A stray quote can mislead this, but not silently: the rank before the cut would end inside quotes, and say so.
    """
    with open(file.path, "rb") as stream:
        stream.seek(offset)
        ahead = stream.read(MAX_LINE_BYTES).split(b"\n")[:-1]
        if not ahead:  # its lines end some other way
            return stream.seek(0, os.SEEK_END), 0
    totals = itertools.accumulate(line.count(b'"') for line in ahead)
    passed = next((count for count, total in enumerate(totals, 1) if (quotes + total) % 2 == 0), 1)
    return offset + sum(map(len, ahead[:passed])) + passed, passed
