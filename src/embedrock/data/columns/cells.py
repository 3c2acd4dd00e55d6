"""Runs a kernel over the cells of a column of text. It reads the simple ones, and marks the rest for a slower path."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from embedrock.backends.cpu.llvm import Array, Columns, Expr, Function, Kernel
from embedrock.backends.cpu.llvm.lanes import gather
from embedrock.data.parallel import Tasks
from embedrock.dtypes import int32, int64, uint64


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
    marks = bytearray(len(texts))

    def finish() -> None:
        if read_marked and 1 in marks:  # unlike NumPy, this keeps the GIL, which is slow to get back
            rows = np.flatnonzero(np.frombuffer(marks, bool))
            out[rows] = read_marked(texts if len(rows) == len(texts) else texts.take(rows), rows)

    if len(texts):
        bytes_ = np.frombuffer(data or b"", np.uint8)
        bytes_ = bytes_ if len(bytes_) >= 8 else np.resize(bytes_, 8)
        starts = np.frombuffer(offsets, np.int32)[texts.offset :]
        tasks.add(function, starts, bytes_, len(texts), out, np.frombuffer(marks, bool))
        tasks.afterwards(finish)


class Cells:
    """A vector of consecutive cells of an Arrow array of strings, whose data has at least eight bytes."""

    def __init__(self, k: Kernel, offsets: Array, data: Expr, end: Expr, strip: Columns, mask: Expr | None) -> None:
        self._k, self._data, self._last = k, data, k.max(end - 8, 0)
        self._starts = offsets.load(strip, mask).astype(int64)
        self.lengths = (offsets + 1).load(strip, mask).astype(int64) - self._starts

    @classmethod
    def each(cls, k: Kernel, offsets: Expr, data: Expr, count: Expr) -> Iterator[tuple["Cells", Columns, Expr | None]]:
        bounds = Array(k, offsets, int32)
        end = k.word(bounds[count])
        for strip, mask in k.strips(0, count, k.target.vector_bytes // 4):  # two vectors, to hide their latency
            yield cls(k, bounds, data, end, strip, mask), strip, mask

    def word(self, at: Expr | int) -> tuple[Expr, Expr]:
        """Load eight bytes of each cell from its byte `at`, with zeros after its end. Return them and their bits."""
        k, starts = self._k, self._starts + at
        safe = k.min(starts, self._last)  # the memory after the buffer may not be ours
        words = gather(safe + self._data, uint64) >> (8 * (starts - safe) & 63).astype(uint64)
        bits = (8 * k.min(k.max(self.lengths - at, 0), 8)).astype(uint64)
        return (bits == 64).where(words, words & (1 << (bits & 63)) - 1), bits
