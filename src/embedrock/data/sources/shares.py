"""Divides files among ranks: each reads a run of about equally many bytes, and the runs follow one another."""

import bisect
import itertools
import os
from collections.abc import Sequence

from embedrock.data.sources import lines
from embedrock.data.sources.files import Cutting, File
from embedrock.data.sources.lines import MAX_LINE_BYTES, LineBlock, Span
from embedrock.exchange import Exchange, check_same, gather, keeping_touch


def own_spans(files: Sequence[File], encoding: str | None, exchange: Exchange) -> dict[int, Span]:
    """Return this rank's part of each file that it reads, by the file's number. All ranks call this."""
    sizes = [os.path.getsize(file.path) for file in files]
    check_same(exchange, f"rows in {files[0].path}", sizes)
    edges = [0, *itertools.accumulate(sizes)]

    def cut(rank: int) -> tuple[int, int, Cutting | None]:
        """Return the file in which a rank starts, and about where. If it cannot be cut there, take its nearer end."""
        if not 0 < rank < exchange.size:
            return len(files) if rank else 0, 0, None
        number = min(bisect.bisect(edges, target := edges[-1] * rank // exchange.size), len(files)) - 1
        offset, size, cutting = target - edges[number], sizes[number], files[number].cutting(encoding)
        head = lines.BLOCK_BYTES * 129 // 128  # every rank learns the dialect from this much
        if cutting is Cutting.ROW_GROUPS or (cutting is Cutting.LINES and min(offset, size // 2) >= head):
            return number, offset, cutting
        return number + (2 * offset + 1 >= size), 0, None

    (first, start, _), (last, stop, cutting) = own = cut(exchange.rank), cut(exchange.rank + 1)
    counted = range(start if first == last else 0, stop if cutting is Cutting.LINES else 0, lines.BLOCK_BYTES)
    counts = [_count(files[last], at, stop) for at in keeping_touch(exchange, counted)]
    scans = gather(exchange, (last, sum(feeds for feeds, _ in counts), sum(quotes for _, quotes in counts)))

    def settled(rank: int, number: int, offset: int, cutting: Cutting | None) -> tuple[int, int]:
        """Return the byte and the line at which a rank starts."""
        if cutting is not Cutting.LINES:
            return offset, 1
        _, feeds, quotes = map(sum, zip(*(scan for scan in scans[:rank] if scan[0] == number), strict=True))
        offset, more = _next_row(files[number], offset, quotes)
        return offset, 1 + feeds + more

    (start, line), (stop, _) = settled(exchange.rank, *own[0]), settled(exchange.rank + 1, *own[1])
    spans = {
        number: Span(start, None, line) if number == first else Span() for number in range(first, last + bool(stop))
    }
    if stop and stop < sizes[last]:
        spans[last] = spans[last]._replace(stop=stop)
    return {number: span for number, span in spans.items() if span.start < (span.stop or max(sizes[number], 1))}


def _count(file: File, start: int, stop: int) -> tuple[int, int]:
    """Count the line feeds and the quotes in one block."""
    with open(file.path, "rb") as stream:
        block = LineBlock.of(os.pread(stream.fileno(), min(lines.BLOCK_BYTES, stop - start), start), 1)
    return block.lines, block.data.count(b'"') if block.has_quotes else 0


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
