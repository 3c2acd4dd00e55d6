"""Counts the sightings of keys that have no row yet, in a fixed amount of memory.

A flood of rare keys would saturate a counting sketch, which would then admit them all. This table forgets old keys
instead, so its error is to admit a key late.
"""

from embedrock.backends.cpu.keys.index import scale
from embedrock.backends.cpu.keys.records import MapRecord
from embedrock.backends.cpu.llvm import CACHE_LINE, Array, Columns, Expr, Kernel
from embedrock.backends.cpu.llvm.lanes import bit_mask, lowest_bit
from embedrock.backends.keys import LINE
from embedrock.dtypes import uint32

_ALL = Columns(0, LINE)


class Line:
    """The cache line that holds one key's count. Each word is a fingerprint and a count, with the newest first."""

    def __init__(self, k: Kernel, map: MapRecord, hash: Expr) -> None:
        self._k, self._mask = k, map.count_mask.astype(uint32)
        self._words = Array(k, map.waiting + scale(hash, map.waiting_lines) * CACHE_LINE, uint32, aligned=True)
        self._fingerprint = hash.astype(uint32) & ~self._mask

    def prefetch(self) -> None:
        self._words.prefetch(_ALL)

    def sightings(self) -> Expr:
        place = self._place()
        return (place < LINE).where(self._k.word(self._words[place % LINE] & self._mask), 0)

    def put_first(self, sightings: Expr) -> None:
        k, words = self._k, self._words
        last = k.min(self._place(), LINE - 1)
        with k.loop(0, last) as i:
            words[last - i] = words[last - i - 1]
        words[0] = self._fingerprint | sightings.astype(uint32)

    def take_out(self) -> None:
        k, words = self._k, self._words
        with k.loop(self._place(), LINE) as i:
            words[i] = (i + 1 < LINE).where(words[(i + 1) % LINE], 0)

    def _place(self) -> Expr:
        """Return the key's position in the line, or LINE or more if it is absent."""
        words = self._words[_ALL]
        return lowest_bit(bit_mask((words & ~self._mask == self._fingerprint) & (words != 0)))
