"""The update kernels, which sum each row's gradient and apply a rule. One lane owns a row, so nothing is atomic."""

import triton
import triton.language as tl

from embedrock.backends.cuda.kernels.bags import bag_of, pass_valid, search, start_of
from embedrock.backends.cuda.kernels.chunks import CHUNK, add_subtotals, whole_chunks
from embedrock.backends.cuda.kernels.numbers import divide, row_max
from embedrock.backends.cuda.kernels.records import (
    ARRAYS,
    COMBINER,
    DIM,
    FIRST_DIVISOR,
    FIRST_ID,
    FIRST_KEY,
    IDS,
    LENGTH,
    MATRIX,
    MATRIX_STRIDE,
    PADDING,
    ROUTE_WORDS,
    ROWS,
    SIZE,
    SUM,
    WEIGHTS,
)


@triton.jit
def list_terms(
    routes,
    status,
    divisors,
    keys,
    sources,
    scales,
    ID: tl.constexpr,
    OFFSET: tl.constexpr,
    GRADIENT: tl.constexpr,
    LANES: tl.constexpr,
):
    """For each id that gets a gradient, write its row's key, the address of its bag's gradient, and its scale."""
    route = routes + tl.program_id(1) * ROUTE_WORDS
    if (tl.load(status) != 0) | (tl.load(route + FIRST_KEY) < 0):
        return
    ids, rows = tl.load(route + IDS).to(tl.pointer_type(ID)), tl.load(route + ROWS)
    weights, length = tl.load(route + WEIGHTS), tl.load(route + LENGTH)
    first = start_of(route, 0, OFFSET) + tl.program_id(0).to(tl.int64) * LANES
    end = start_of(route, tl.load(route + SIZE), OFFSET)
    while first < end:
        positions = first + tl.arange(0, LANES)
        id = tl.load(ids + positions, mask=positions < end, other=-1).to(tl.int64)
        counts, bags = (id >= 0) & (id < rows) & (id != tl.load(route + PADDING)), bag_of(route, positions, OFFSET)
        element = bags * tl.load(route + MATRIX_STRIDE)
        if length != 0:
            begin = start_of(route, bags, OFFSET)
            places, _ = pass_valid(route, begin, tl.where(counts, positions, begin), length, ID)
            counts &= places < length
            element += places * tl.load(route + DIM)
        source = tl.load(route + MATRIX) + element * (GRADIENT.primitive_bitwidth // 8)
        scale = tl.load(weights.to(tl.pointer_type(tl.float32)) + positions, mask=counts & (weights != 0), other=1)
        scale = scale.to(scales.dtype.element_ty)
        if divisors is not None:
            divided = counts & (tl.load(route + COMBINER) != SUM)
            divisor = tl.load(divisors + tl.load(route + FIRST_DIVISOR) + bags, mask=divided, other=1)
            source = tl.where(divisor == 0, 0, source)  # the row is still updated, but even a NaN gradient is not read
            scale = tl.where(divisor == 0, 0, divide(scale, divisor))
        terms = tl.load(route + FIRST_ID) + positions
        tl.store(keys + terms, tl.load(route + FIRST_KEY) + id, mask=counts)
        tl.store(sources + terms, source, mask=counts)
        tl.store(scales + terms, scale, mask=counts)
        first += tl.num_programs(0) * LANES


@triton.jit
def elements(table, NUMBER: tl.constexpr, rows, columns, TYPE: tl.constexpr, VECTOR: tl.constexpr):
    """Return pointers into the parameters (`NUMBER` 0) or a slot. The code that `printing` generates calls it."""
    array = tl.load(table + ARRAYS + 2 * NUMBER).to(tl.pointer_type(TYPE))
    array = tl.multiple_of(array, VECTOR * TYPE.primitive_bitwidth // 8)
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
    status,
    keys,
    order,
    sources,
    scales,
    bounds,
    run_of,
    run_starts,
    subtotals,
    shares,
    ORDER: tl.constexpr,
    CHUNKS: tl.constexpr,
    RULE: tl.constexpr,
    EVERY_ROW: tl.constexpr,
    TABLE_WORDS: tl.constexpr,
    GRADIENT: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """Apply `RULE` to the rows of some tables, or with `CHUNKS` write each chunk's subtotal.

    `keys` are sorted, and `order` says which term each came from. Table `t` has the keys from `bounds[t]` to `bounds[t
    + 1]`. A *run* of equal keys is one row's terms. Given `shares`, it updates nothing, and writes there what each tile
    of each run contributes to the gradient's norm of that `ORDER`.
    """
    if tl.load(status) != 0:
        return
    TOTAL: tl.constexpr = subtotals.dtype.element_ty
    table = tables + tl.program_id(1) * TABLE_WORDS
    low, high = tl.load(bounds + tl.program_id(1)), tl.load(bounds + tl.program_id(1) + 1)
    columns = tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, first_key = columns < tl.load(table + DIM) // VECTOR * VECTOR, tl.load(table + FIRST_KEY)
    if CHUNKS:
        first, last = (low + CHUNK - 1) // CHUNK, high // CHUNK
    elif EVERY_ROW:
        first, last = first_key, first_key + tl.load(table + ROWS)
    else:
        first, last = tl.load(run_of + low).to(tl.int64), tl.load(run_of + high).to(tl.int64)

    first += (tl.program_id(0) // TILES).to(tl.int64) * LANES
    while first < last:
        lanes = first + tl.arange(0, LANES)
        live = lanes < last
        if CHUNKS:
            begin = lanes * CHUNK
            key = tl.load(keys + begin, mask=live, other=0)
            live &= key == tl.load(keys + begin + CHUNK - 1, mask=live, other=0)
            end = tl.where(live, begin + CHUNK, begin)
            first_chunk, chunks = lanes, tl.full((LANES,), 0, tl.int64)
        else:
            if EVERY_ROW:
                key = lanes
                begin, end = low + search(keys + low, high - low, key), low + search(keys + low, high - low, key + 1)
            else:
                begin = tl.load(run_starts + lanes, mask=live, other=0)
                end = tl.load(run_starts + lanes + 1, mask=live, other=0)
                key = tl.load(keys + begin, mask=live, other=0).to(tl.int64)
            first_chunk, chunks = whole_chunks(begin, end)

        total = tl.full((LANES, COLUMNS), 0, TOTAL)
        longest, step = tl.max(end - begin - chunks * CHUNK), tl.full((), 0, tl.int64)
        while step < longest:
            for i in tl.static_range(UNROLL):
                position = begin + step + i
                position += tl.where(position >= first_chunk * CHUNK, chunks * CHUNK, 0)
                term = tl.load(order + position, mask=position < end, other=0)
                source = tl.load(sources + term, mask=position < end, other=0)
                gradient = source.to(tl.pointer_type(GRADIENT))
                gradient = tl.multiple_of(gradient, VECTOR * GRADIENT.primitive_bitwidth // 8)
                values = tl.load(gradient[:, None] + columns, mask=(source != 0)[:, None] & inside, other=0)
                total += values.to(TOTAL) * tl.load(scales + term, mask=position < end, other=0)[:, None]
            step += UNROLL

        if CHUNKS:
            tl.store(subtotals + lanes[:, None] * (TILES * COLUMNS) + columns, total, mask=live[:, None])
        else:
            total = add_subtotals(total, subtotals, first_chunk, chunks, columns, TILES * COLUMNS)
            if shares is None:
                RULE(table, (key - first_key)[:, None], columns, live[:, None], inside, total, VECTOR)
            else:
                places = lanes[:, None] * TILES + tl.program_id(0) % TILES
                tl.store(shares + places, share_of_norm(total, inside, ORDER), mask=live[:, None])
        first += tl.num_programs(0) // TILES * LANES


@triton.jit
def rewrite_rows(
    table,
    span,
    RULE: tl.constexpr,
    TOTAL: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """Apply `RULE` with a gradient of zero. `span` holds the first row, the step between rows, and their count."""
    lanes = (tl.program_id(0) // TILES).to(tl.int64) * LANES + tl.arange(0, LANES)[:, None]
    columns = tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows, inside = tl.load(span) + lanes * tl.load(span + 1), columns < tl.load(table + DIM) // VECTOR * VECTOR
    RULE(table, rows, columns, lanes < tl.load(span + 2), inside, tl.full((LANES, COLUMNS), 0, TOTAL), VECTOR)
