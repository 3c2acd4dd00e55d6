"""The update kernels, which sum each row's gradient and apply a rule. One lane owns a row, so nothing is atomic."""

import triton
import triton.language as tl

from embedrock.backends.cuda.kernels.bags import search
from embedrock.backends.cuda.kernels.chunks import CHUNK, add_subtotals, whole_chunks
from embedrock.backends.cuda.kernels.numbers import row_max
from embedrock.backends.cuda.kernels.records import ARRAYS, DIM, FIRST_KEY, ROWS, TABLE, aligned, pointer
from embedrock.backends.cuda.kernels.terms import add_term


@triton.jit
def elements(table, NUMBER: tl.constexpr, rows, columns, TYPE: tl.constexpr, VECTOR: tl.constexpr):
    """Return pointers into the parameters (`NUMBER` 0) or a slot. The code that `printing` generates calls it."""
    array = aligned(tl.load(table + ARRAYS + 2 * NUMBER), TYPE, VECTOR)
    return array + rows * (tl.load(table + ARRAYS + 2 * NUMBER + 1) // VECTOR * VECTOR) + columns


@triton.jit
def share_of_norm(x, inside, ORDER: tl.constexpr):
    """Return each row's sum of magnitudes to the power `ORDER`, or its largest magnitude if `ORDER` is infinity."""
    sizes = tl.where(inside, tl.abs(x), 0).to(tl.float64)
    if float("inf") == ORDER:
        result = row_max(sizes, inside)
    elif ORDER == 2:
        result = tl.sum(sizes * sizes, 1, keep_dims=True)
    else:
        result = tl.sum(tl.exp(tl.log(sizes) * ORDER), 1, keep_dims=True)
    return result


@triton.jit
def step_rows(
    tables,
    bounds,
    shares,
    status,
    rates,
    counts,
    keys,
    sources,
    scales,
    begins,
    ends,
    subtotals,
    ORDER: tl.constexpr,
    RULE: tl.constexpr,
    EVERY_ROW: tl.constexpr,
    TABLE_WORDS: tl.constexpr,
    KEY: tl.constexpr,
    GRADIENT: tl.constexpr,
    TOTAL: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """Apply `RULE` to the rows of some tables, from what `arrange_terms` wrote.

    Table `t` has the terms from `bounds[t]` to `bounds[t + 1]`. Given an `ORDER` instead of a rule, it updates nothing,
    and writes to `shares` what each tile of each row contributes to the gradient's norm of that order.
    """
    if tl.load(pointer(status)) != 0:
        return
    table, bounds = pointer(tables) + tl.program_id(1) * TABLE_WORDS, pointer(bounds) + tl.program_id(1)
    keys, sources, scales = pointer(keys, KEY), pointer(sources), pointer(scales, TOTAL)
    low, high, first_key = tl.load(bounds), tl.load(bounds + 1), tl.load(table + FIRST_KEY)
    columns = tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = columns < tl.load(table + DIM) // VECTOR * VECTOR
    if EVERY_ROW:
        first, last = first_key, first_key + tl.load(table + ROWS)
    else:
        first, last = low // CHUNK * CHUNK, high

    first += (tl.program_id(0) // TILES).to(tl.int64) * LANES
    while first < last:
        lanes = first + tl.arange(0, LANES)
        if EVERY_ROW:
            key, live = lanes, lanes < last
            begin, end = low + search(keys + low, high - low, key), low + search(keys + low, high - low, key + 1)
        else:
            begin = tl.load(pointer(begins) + lanes, mask=lanes < last, other=-1)
            live = (begin >= low) & (begin < high)  # a chunk may hold the runs of several tables
            begin, end = tl.where(live, begin, 0), tl.load(pointer(ends) + lanes, mask=live, other=0)
            key = tl.load(keys + begin, mask=live, other=0).to(tl.int64)
        first_chunk, chunks = whole_chunks(begin, end)
        longest, step = tl.max(tl.where(live, end - begin - chunks * CHUNK, -1)), tl.full((), 0, tl.int64)

        if longest >= 0:  # or no lane is live
            total = tl.full((LANES, COLUMNS), 0, TOTAL)
            while step < longest:
                for i in tl.static_range(UNROLL):
                    position = begin + step + i
                    position += tl.where(position >= first_chunk * CHUNK, chunks * CHUNK, 0)
                    total = add_term(
                        total, sources, scales, position, position < end, columns, inside, GRADIENT, VECTOR
                    )
                step += UNROLL
            total = add_subtotals(total, aligned(subtotals, TOTAL), first_chunk, chunks, columns, WIDTH)
            if ORDER is None:
                number, rows = tl.load(table + TABLE), (key - first_key)[:, None]
                rate, count = pointer(rates, tl.float32) + number, pointer(counts) + number
                RULE(table, rate, count, rows, columns, live[:, None], inside, total, VECTOR)
            else:
                places = pointer(shares, tl.float64) + lanes[:, None] * TILES + tl.program_id(0) % TILES
                tl.store(places, share_of_norm(total, inside, ORDER), mask=live[:, None])
        first += tl.num_programs(0) // TILES * LANES


@triton.jit
def rewrite_rows(
    table,
    rate,
    count,
    first,
    step,
    length,
    RULE: tl.constexpr,
    TOTAL: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """Apply `RULE`, with a gradient of zero, to `length` rows that lie `step` apart from the `first` on."""
    lanes = (tl.program_id(0) // TILES).to(tl.int64) * LANES + tl.arange(0, LANES)[:, None]
    table, columns = pointer(table), tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows, inside = first + lanes * step, columns < tl.load(table + DIM) // VECTOR * VECTOR
    zeros = tl.full((LANES, COLUMNS), 0, TOTAL)
    RULE(table, pointer(rate, tl.float32), pointer(count), rows, columns, lanes < length, inside, zeros, VECTOR)
