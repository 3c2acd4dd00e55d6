"""Yields the training data's chunks as often as fitting needs them."""

from collections.abc import Iterator

from embedrock.data.dataset.storage import Spool
from embedrock.data.sources.chunks import Chunk, Selection
from embedrock.data.sources.decimal_marks import ASK
from embedrock.data.sources.source import Source
from embedrock.exchange import gather, in_turn, keeping_touch


class Passes:
    """Iterates over this rank's chunks. Those of a pipe or a stream are kept on disk for that.

    So are those of several ranks, which first parse their shares: what becomes of a row depends on its number.
    """

    def __init__(self, source: Source, selection: Selection) -> None:
        self.source, self._selection, self.decimal = source, selection, source.options.decimal
        exchange, self._is_kept = source.exchange, False
        keeps = exchange.size > 1 or not all(part.is_repeatable for part in source.parts)
        self._spool = Spool[Chunk]() if keeps else None
        self.start = self.rows = 0
        """With several ranks, how many rows the earlier ones have, and how many all have."""
        self.first: Chunk | None = None
        """With several ranks, the first chunk of all."""
        if exchange.size > 1:
            counts, marks = zip(*gather(exchange, (sum(map(len, self)), self.decimal)), strict=True)
            self.start, self.rows = sum(counts[: exchange.rank]), sum(counts)
            self.decimal, self.first = next(filter(None, marks), None), next(in_turn(exchange, self._spool or ()), None)

    def __iter__(self) -> Iterator[Chunk]:
        if self._is_kept:
            yield from keeping_touch(self.source.exchange, self._spool or ())
            return
        for chunk in self.source.chunks(self._selection):
            self.decimal = self.decimal or (ASK if chunk.decimal == "," else None)
            if self._spool is not None:
                self._spool.append(chunk.compact())
            yield chunk
        self._is_kept = self._spool is not None
