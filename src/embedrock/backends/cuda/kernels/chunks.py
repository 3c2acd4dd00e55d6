"""Splits a long sum among several lanes.

A lookup sums the terms of each bag, and an update those of each row. Either way the terms lie in one list, which is
cut at the multiples of `CHUNK`. A first pass gives a lane to each chunk that lies wholly within one sum. The lane that
owns the sum then adds the loose terms at its two ends, and one subtotal for each chunk between. The order of addition
depends on the batch alone, so results repeat bit for bit.
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(128)


@triton.jit
def whole_chunks(begin, end):
    """Return the first whole chunk within each range, and the number of whole chunks there."""
    first = (begin + CHUNK - 1) // CHUNK
    return first, tl.maximum(end // CHUNK - first, 0)


@triton.jit
def add_subtotals(total, subtotals, first, count, columns, WIDTH: tl.constexpr):
    """Add `count` subtotals, from chunk `first` on, to each lane's total: `WIDTH` `columns`, or else one number."""
    longest, step = tl.max(count), tl.full((), 0, tl.int64)
    while step < longest:
        for i in tl.static_range(8):  # so that several loads are in flight
            places, live = subtotals + (first + step + i) * WIDTH, step + i < count
            if columns is None:
                total += tl.load(places, mask=live, other=0)
            else:
                total += tl.load(places[:, None] + columns, mask=live[:, None], other=0)
        step += 8
    return total
