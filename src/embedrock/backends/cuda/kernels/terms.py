"""The kernels before and after an update's sort. A *term* is one id's share in the gradient of its row."""

import triton
import triton.language as tl

from embedrock.backends.cuda.kernels.bags import bag_of, check_bags, pass_valid, read_ids, search, source_of, start_of
from embedrock.backends.cuda.kernels.chunks import CHUNK
from embedrock.backends.cuda.kernels.numbers import divide, sqrt, widen
from embedrock.backends.cuda.kernels.records import (
    COLUMN,
    COMBINER,
    DIM,
    FIRST_ID,
    FIRST_KEY,
    LENGTH,
    MATRIX,
    MATRIX_STRIDE,
    NUMBER,
    SIZE,
    SQRTN,
    SUM,
    aligned,
    pointer,
    route_of,
)

LONG_BAG = tl.constexpr(1024)  # the weights of a bag with this many ids are summed by a whole program, not one lane


@triton.jit
def share_of_divisor(source, positions, live, squares, TOTAL: tl.constexpr):
    weight = read_ids(source, positions, live)[2].to(TOTAL)
    return tl.where(squares, weight * weight, weight)


@triton.jit
def divisors_of(route, bags, ID: tl.constexpr, OFFSET: tl.constexpr, TOTAL: tl.constexpr):
    source, squares = source_of(route, ID), tl.load(route + COMBINER) == SQRTN
    begin, end = start_of(route, bags, OFFSET), start_of(route, bags + 1, OFFSET)
    end = tl.where(tl.min(end - begin) < 0, begin, end)  # offsets that jump about could name each id many times
    long, total = end - begin >= LONG_BAG, tl.full(bags.shape, 0, TOTAL)
    longest, step = tl.max(tl.where(long, 0, end - begin)), tl.full((), 0, tl.int64)
    while step < longest:
        for i in tl.static_range(4):
            total += share_of_divisor(source, begin + step + i, begin + step + i < end, squares, TOTAL)
        step += 4
    while tl.max(long.to(tl.int32)) != 0:
        bag = tl.max(tl.where(long, bags, -1))
        first, last = start_of(route, bag, OFFSET), start_of(route, bag + 1, OFFSET)
        shares = tl.full((LONG_BAG,), 0, TOTAL)
        while first < last:
            positions = first + tl.arange(0, LONG_BAG)
            shares += share_of_divisor(source, positions, positions < last, squares, TOTAL)
            first += LONG_BAG
        total, long = tl.where(bags == bag, tl.sum(shares), total), long & (bags != bag)
    return tl.where(squares, sqrt(total), total)


@triton.jit
def list_terms(
    routes,
    status,
    tallies,
    keys,
    sources,
    weights,
    owners,
    divisors,
    ID: tl.constexpr,
    OFFSET: tl.constexpr,
    KEY: tl.constexpr,
    GRADIENT: tl.constexpr,
    TOTAL: tl.constexpr,
    DIVIDES: tl.constexpr,
    LANES: tl.constexpr,
):
    """Check the batch. For each id that gets a gradient, write its row's key, its gradient's address and its weight.

    With `DIVIDES`, it also writes each bag's divisor, and in `owners` which of those each id has, or -1 for none.
    """
    check_bags(routes, status, tallies, ID, OFFSET, False, LANES)
    route = route_of(routes)
    if tl.load(route + FIRST_KEY) < 0:
        return
    source, size, length = source_of(route, ID), tl.load(route + SIZE), tl.load(route + LENGTH)
    own, stride = tl.program_id(0).to(tl.int64) * LANES, tl.num_programs(0).to(tl.int64) * LANES
    divides, number = tl.load(route + COMBINER) != SUM, tl.load(route + NUMBER)

    first, end = start_of(route, 0, OFFSET) + own, start_of(route, size, OFFSET)
    while first < end:
        positions = first + tl.arange(0, LANES)
        id, counts, weight = read_ids(source, positions, positions < end)
        bags = bag_of(route, positions, OFFSET)
        element = bags * tl.load(route + MATRIX_STRIDE)
        if length != 0:
            begin = start_of(route, bags, OFFSET)
            places, _ = pass_valid(route, begin, tl.where(counts, positions, begin), length, ID)
            counts &= places < length
            element += places * tl.load(route + DIM)
        gradient = tl.load(route + MATRIX) + tl.load(route + COLUMN) + element * (GRADIENT.primitive_bitwidth // 8)
        terms = tl.load(route + FIRST_ID) + positions
        tl.store(pointer(keys, KEY) + terms, tl.load(route + FIRST_KEY) + id, mask=counts)
        tl.store(pointer(sources) + terms, gradient, mask=counts)
        tl.store(pointer(weights, tl.float32) + terms, weight, mask=counts)
        if DIVIDES:
            tl.store(pointer(owners) + terms, tl.where(divides, bags * tl.num_programs(1) + number, -1), mask=counts)
        first += stride

    if DIVIDES:
        while divides & (own < size):
            own_bags = own + tl.arange(0, LANES)
            found = divisors_of(route, own_bags, ID, OFFSET, TOTAL)
            tl.store(pointer(divisors, TOTAL) + own_bags * tl.num_programs(1) + number, found, mask=own_bags < size)
            own += stride


@triton.jit
def add_term(total, sources, scales, positions, live, columns, inside, GRADIENT: tl.constexpr, VECTOR: tl.constexpr):
    """Add one of the sorted terms to each live lane's total."""
    source = tl.load(sources + positions, mask=live, other=0)
    gradient = aligned(source, GRADIENT, VECTOR)
    values = tl.load(gradient[:, None] + columns, mask=(source != 0)[:, None] & inside, other=0)
    return total + widen(values, total.dtype) * tl.load(scales + positions, mask=live, other=0)[:, None]


@triton.jit
def for_each_table(keys, size, edges, bounds, tables, counts, steps, counted):
    """Find where each table's keys begin, and add the first `counted` of `steps` to the step counts."""
    first = tl.full((), 0, tl.int64)
    while first <= tl.maximum(tables, counted):
        each = first + tl.arange(0, CHUNK)
        found = search(keys, size, tl.load(edges + each, mask=each <= tables, other=0))
        tl.store(bounds + each, found, mask=each <= tables)
        tl.atomic_add(counts + each, tl.load(steps + each, mask=each < counted, other=0), mask=each < counted)
        first += CHUNK


@triton.jit
def arrange_terms(
    status,
    size,
    keys,
    order,
    listed_sources,
    weights,
    owners,
    divisors,
    sources,
    scales,
    begins,
    ends,
    subtotals,
    tables,
    edges,
    dims,
    bounds,
    counts,
    steps,
    counted,
    KEY: tl.constexpr,
    GRADIENT: tl.constexpr,
    TOTAL: tl.constexpr,
    DIVIDES: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """Put the terms in the `order` of their sorted `keys`, find the runs of equal keys, and sum the chunks in one run.

    A lane is a chunk. The runs that start in it are written to the front of its places in `begins` and `ends`, and
    -1 to the rest, so that no program needs another's result. Table `t` has `dims[t]` columns, and the keys
    from `edges[t]` on. The last edge is the key of ids that get no gradient.
    """
    if tl.load(pointer(status)) != 0:
        return
    size, tables, keys, edges = size.to(tl.int64), tables.to(tl.int64), aligned(keys, KEY), pointer(edges)
    sources, scales, begins, ends = aligned(sources), aligned(scales, TOTAL), aligned(begins), aligned(ends)
    if tl.program_id(0) == 0:
        for_each_table(keys, size, edges, pointer(bounds), tables, pointer(counts), pointer(steps), counted)

    chunks, unused = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES), tl.load(edges + tables)
    start, place = chunks * CHUNK, tl.arange(0, CHUNK)[None, :]
    positions, present = start[:, None] + place, start < size
    key = tl.load(keys + positions, mask=present[:, None], other=0)
    real = present[:, None] & (key != unused)

    term = tl.load(aligned(order) + positions, mask=real, other=0)
    source = tl.load(pointer(listed_sources) + term, mask=real, other=0)
    scale = tl.load(pointer(weights, tl.float32) + term, mask=real, other=0).to(TOTAL)
    if DIVIDES:
        owner = tl.load(pointer(owners) + term, mask=real, other=-1)
        divisor = tl.load(pointer(divisors, TOTAL) + owner, mask=owner >= 0, other=1)
        source = tl.where(divisor == 0, 0, source)  # the row is still updated, but even a NaN gradient is not read
        scale = tl.where(divisor == 0, 0, divide(scale, divisor))
    tl.store(sources + positions, source, mask=real)
    tl.store(scales + positions, scale, mask=real)

    opens = real & (key != tl.load(keys + positions - 1, mask=real & (positions > 0), other=-1))
    closes = real & (key != tl.load(keys + positions + 1, mask=real & (place < CHUNK - 1), other=-1))
    opened, runs = tl.cumsum(opens.to(tl.int32), 1), tl.sum(opens.to(tl.int32), 1, keep_dims=True)
    last_key = tl.load(keys + start + CHUNK - 1, mask=present, other=-1).to(tl.int64)
    end = tl.where(place == CHUNK - 1, search(keys, size, last_key + 1)[:, None], positions + 1)
    tl.store(begins + start[:, None] + opened - 1, positions, mask=opens)
    tl.store(ends + start[:, None] + opened - 1, end, mask=closes & (opened > 0))
    tl.store(begins + positions, -1, mask=present[:, None] & (place >= runs))

    whole = present & (last_key != unused) & (last_key == tl.load(keys + start, mask=present, other=0))
    if tl.max(whole.to(tl.int32)) == 0:
        return
    tl.debug_barrier()  # other threads wrote the terms that each reads below
    dim = tl.load(pointer(dims) + search(edges + 1, tables, last_key + 1), mask=whole, other=0) // VECTOR * VECTOR
    widest, first_column = tl.max(dim), tl.full((), 0, tl.int64)
    while first_column < widest:
        columns = first_column // COLUMNS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        total, step = tl.full((LANES, COLUMNS), 0, TOTAL), tl.full((), 0, tl.int64)
        inside = columns < dim[:, None]
        while step < CHUNK:
            for i in tl.static_range(UNROLL):
                total = add_term(total, sources, scales, start + step + i, whole, columns, inside, GRADIENT, VECTOR)
            step += UNROLL
        tl.store(aligned(subtotals, TOTAL) + chunks[:, None] * (TILES * COLUMNS) + columns, total, mask=whole[:, None])
        first_column += COLUMNS
