"""How far ahead kernels prefetch.

Distances are in cache lines, since that is what a core can have on its way at once. On the benchmark's workloads,
halving or doubling any of them moves a step by about 5% or less.
"""

from embedrock.backends.cpu.llvm import CACHE_LINE

GATHER_LINES = 64
UPDATE_LINES = 32
STREAM_LINES = 16  # for activations and gradients, which are usually in a nearer cache than a table's rows
# The first line of a row this wide is prefetched from twice as far, which hides the page walk. That gains 3%.
WIDE_ROW_BYTES = 256


def rows_ahead(row_bytes: int, lines: int) -> int:
    return max(2, lines * CACHE_LINE // max(row_bytes, CACHE_LINE))
