"""Runs a kernel over the cells of a column of text. It reads the plain ones, and marks those that it leaves."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from embedrock.backends.cpu.llvm import Array, Expr, Function, Kernel
from embedrock.data.parallel import Tasks
from embedrock.dtypes import bool_, int32, uint8, uint64


def scan(
    function: Function,
    texts: pa.StringArray,
    out: np.ndarray,
    tasks: Tasks,
    read_marked: Callable[[pa.StringArray, np.ndarray], np.ndarray] | None = None,
) -> None:
    """Fill `out` when `tasks` run. `read_marked` gets the texts and the rows that the kernel has marked."""
    texts = texts.fill_null("") if texts.null_count else texts
    _, offsets, data = texts.buffers()
    marks = np.empty(len(texts), bool)

    def finish() -> None:
        if read_marked and len(rows := np.flatnonzero(marks)):
            out[rows] = read_marked(texts if len(rows) == len(texts) else texts.take(rows), rows)

    if len(texts):
        bytes_ = np.frombuffer(data, np.uint8) if data else np.zeros(1, np.uint8)  # a kernel may read the first byte
        tasks.add(function, np.frombuffer(offsets, np.int32)[texts.offset :], bytes_, len(texts), out, marks)
        tasks.afterwards(finish)


class Cells:
    """An Arrow array of strings, as a kernel sees it."""

    def __init__(self, k: Kernel, offsets: Expr, data: Expr, count: Expr, marks: Expr) -> None:
        self._k, self._offsets = k, Array(k, offsets, int32)
        self._end = k.word(self._offsets[count])
        self.bytes, self.marks = Array(k, data, uint8), Array(k, marks, bool_)

    def span(self, i: Expr) -> tuple[Expr, Expr]:
        """Return the start and the length of a cell."""
        start = self._k.word(self._offsets[i])
        return start, self._k.word(self._offsets[i + 1]) - start

    def word(self, start: Expr, length: Expr) -> Expr:
        """Load up to eight bytes, with zeros after the first `length`."""
        k, kept = self._k, self._k.min(length, 8)
        word, fits = k.variable(k.constant(0, uint64)), start + 8 <= self._end
        with k.when(fits, likely=True):
            word.value = Array(k, self.bytes.address + start, uint64)[0]
        with k.when(~fits, likely=False), k.loop(0, kept) as at:  # the memory after the buffer may not be ours
            word.value |= self.bytes[start + at].astype(uint64) << (8 * at).astype(uint64)
        half = (4 * kept).astype(uint64)  # a shift by all 64 bits would be undefined
        return word.value & (1 << half << half) - 1
