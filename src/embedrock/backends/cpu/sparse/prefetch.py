"""How far ahead kernels prefetch.

Distances are in cache lines. They are several times what a core can have on its way at once, because most rows of a
skewed batch are cached, and pass quickly. On Zen 5, a third of these made a multi-hot step 30% slower, and twice as
much gained nothing.
"""

from embedrock.backends.cpu.llvm import CACHE_LINE

GATHER_LINES = 160
UPDATE_LINES = 96
STREAM_LINES = 48  # for activations and gradients, which are usually in a nearer cache than a table's rows


def rows_ahead(row_bytes: int, lines: int) -> int:
    return max(2, lines * CACHE_LINE // max(row_bytes, CACHE_LINE))
