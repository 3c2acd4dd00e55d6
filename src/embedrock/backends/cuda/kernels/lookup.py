"""The lookup kernel, which combines the rows of each bag."""

import triton
import triton.language as tl

from embedrock.backends.cuda.kernels.bags import bag_of, check_bags, pass_valid, read_ids, source_of, start_of
from embedrock.backends.cuda.kernels.chunks import CHUNK, add_subtotals, whole_chunks
from embedrock.backends.cuda.kernels.numbers import divide, narrow, sqrt, widen
from embedrock.backends.cuda.kernels.records import (
    COLUMN,
    COMBINER,
    DIM,
    FIRST_ID,
    LENGTH,
    MATRIX,
    MATRIX_STRIDE,
    PARAMETERS,
    SIZE,
    SQRTN,
    STRIDE,
    SUM,
    aligned,
    pointer,
    route_of,
)


@triton.jit
def chunks_within_bags(route, lanes, OFFSET: tl.constexpr):
    """Return the range of ids of each of a route's chunks. It is empty unless the chunk lies within one bag."""
    begin = ((start_of(route, 0, OFFSET) + CHUNK - 1) // CHUNK + lanes) * CHUNK
    whole = start_of(route, bag_of(route, begin, OFFSET) + 1, OFFSET) >= begin + CHUNK
    return begin, tl.where(whole & (tl.load(route + LENGTH) == 0), begin + CHUNK, begin)


@triton.jit
def ranges_of(route, bags, places, ID: tl.constexpr, OFFSET: tl.constexpr):
    """Return the range of ids that each lane combines: a whole bag, or the one id at a position in a sequence."""
    begin, end = start_of(route, bags, OFFSET), start_of(route, bags + 1, OFFSET)
    if tl.load(route + LENGTH) != 0:
        passed, end = pass_valid(route, begin, end, places + 1, ID)
        begin = tl.where(passed > places, end - 1, end)
    return begin, end


@triton.jit
def beside_rows(rows, never):
    """Return a 0 for each lane, held by the threads that would load that lane's row from the pointers `rows`.

    Whatever is computed from it stays in those threads. Without it, Triton leaves the result of a search where it
    is, and passes each id that follows from it through shared memory, between barriers.
    """
    return tl.max(tl.load(rows, mask=never, other=0).to(tl.int32), 1)


@triton.jit
def combine(
    routes,
    status,
    tallies,
    subtotals,
    subdivisors,
    CHUNKS: tl.constexpr,
    CLEARS: tl.constexpr,
    ID: tl.constexpr,
    OFFSET: tl.constexpr,
    ROW: tl.constexpr,
    TOTAL: tl.constexpr,
    OUT: tl.constexpr,
    TRANSFORM: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """Write each bag's activation. A bad batch writes nothing, or zeros with `CLEARS`.

    With `CHUNKS`, it checks the batch and writes each chunk's subtotal instead.
    """
    route, subtotals, subdivisors = route_of(routes), aligned(subtotals, TOTAL), aligned(subdivisors, TOTAL)
    size, combiner, dim = tl.load(route + SIZE), tl.load(route + COMBINER), tl.load(route + DIM) // VECTOR * VECTOR
    first_lane, first_column = (tl.program_id(0) // TILES).to(tl.int64) * LANES, tl.program_id(0) % TILES * COLUMNS
    lanes, columns = first_lane + tl.arange(0, LANES), first_column + tl.arange(0, COLUMNS)[None, :]
    if CHUNKS:
        check_bags(routes, status, tallies, ID, OFFSET, True, 4 * CHUNK)
        lane_count = (start_of(route, size, OFFSET) - start_of(route, 0, OFFSET)) // CHUNK
    else:
        length, good = tl.maximum(tl.load(route + LENGTH), 1), tl.load(pointer(status)) == 0
        lane_count = tl.where(good | CLEARS, size * length, 0)
    if (first_lane >= lane_count) | (first_column >= dim):
        return

    source, inside = source_of(route, ID), columns < dim
    table = aligned(tl.load(route + PARAMETERS), ROW, VECTOR)
    stride = tl.load(route + STRIDE) // VECTOR * VECTOR
    zeros = beside_rows(table + lanes[:, None] * stride + columns, inside & (size < 0))
    if CHUNKS:
        begin, end = chunks_within_bags(route, lanes, OFFSET)
        begin, end = zeros + begin, zeros + end
        first_chunk, chunks = begin // CHUNK, zeros.to(tl.int64)
    else:
        bags, places = lanes // length, lanes % length
        begin, end = ranges_of(route, tl.where(good, bags, size), places, ID, OFFSET)
        begin, end = zeros + begin, zeros + end
        first_chunk, chunks = whole_chunks(begin, end)

    total, divisor = tl.full((LANES, COLUMNS), 0, TOTAL), zeros.to(TOTAL)
    longest, step = tl.max(end - begin - chunks * CHUNK), tl.full((), 0, tl.int64)
    while step < longest:
        for i in tl.static_range(UNROLL):
            position = begin + step + i
            position += tl.where(position >= first_chunk * CHUNK, chunks * CHUNK, 0)
            id, valid, weight = read_ids(source, position, position < end)
            weight = weight.to(TOTAL)
            divisor += tl.where(combiner == SQRTN, weight * weight, weight)
            row = widen(tl.load(table + id[:, None] * stride + columns, mask=valid[:, None] & inside, other=0), TOTAL)
            if TRANSFORM is not None:
                row = TRANSFORM(row)
            total += row * weight[:, None]
        step += UNROLL

    first_chunk += tl.load(route + FIRST_ID) // CHUNK
    if CHUNKS:
        whole = end > begin
        tl.store(subtotals + first_chunk[:, None] * (TILES * COLUMNS) + columns, total, mask=whole[:, None])
        tl.store(subdivisors + first_chunk, divisor, mask=whole & (first_column == 0))
    else:
        total = add_subtotals(total, subtotals, first_chunk, chunks, columns, TILES * COLUMNS)
        if TOTAL.is_floating():  # noqa: SIM102 (only this test is made while compiling)
            if combiner != SUM:
                divisor = add_subtotals(divisor, subdivisors, first_chunk, chunks, None, 1)
                divisor = tl.where(combiner == SQRTN, sqrt(divisor), divisor)
                total = tl.where(divisor[:, None] == 0, 0, divide(total, divisor[:, None]))
        out = aligned(tl.load(route + MATRIX) + tl.load(route + COLUMN), OUT, VECTOR)
        out += bags * (tl.load(route + MATRIX_STRIDE) // VECTOR * VECTOR) + places * dim
        tl.store(out[:, None] + columns, narrow(total, OUT), mask=(bags < size)[:, None] & inside)
