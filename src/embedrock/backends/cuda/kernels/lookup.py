"""The lookup kernel, which combines the rows of each bag."""

import triton
import triton.language as tl

from embedrock.backends.cuda.kernels.bags import bag_of, pass_valid, start_of
from embedrock.backends.cuda.kernels.chunks import CHUNK, add_subtotals, whole_chunks
from embedrock.backends.cuda.kernels.numbers import divide, narrow, sqrt
from embedrock.backends.cuda.kernels.records import (
    COMBINER,
    DIM,
    FIRST_DIVISOR,
    FIRST_ID,
    IDS,
    LENGTH,
    MATRIX,
    MATRIX_STRIDE,
    PADDING,
    PARAMETERS,
    ROUTE_WORDS,
    ROWS,
    SIZE,
    SQRTN,
    STRIDE,
    SUM,
    WEIGHTS,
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
def combine(
    routes,
    status,
    subtotals,
    subdivisors,
    divisors,
    CHUNKS: tl.constexpr,
    ID: tl.constexpr,
    OFFSET: tl.constexpr,
    ROW: tl.constexpr,
    OUT: tl.constexpr,
    TRANSFORM: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """Write each bag's activation, or with `CHUNKS` each chunk's subtotal.

    Given `divisors`, it reads no rows and writes only each bag's divisor, which is what an update needs.
    """
    TOTAL: tl.constexpr = subtotals.dtype.element_ty
    route = routes + tl.program_id(1) * ROUTE_WORDS
    size, combiner, dim = tl.load(route + SIZE), tl.load(route + COMBINER), tl.load(route + DIM) // VECTOR * VECTOR
    first_lane, first_column = (tl.program_id(0) // TILES).to(tl.int64) * LANES, tl.program_id(0) % TILES * COLUMNS
    lanes, columns = first_lane + tl.arange(0, LANES), first_column + tl.arange(0, COLUMNS)[None, :]
    length = tl.maximum(tl.load(route + LENGTH), 1)
    lane_count = (start_of(route, size, OFFSET) - start_of(route, 0, OFFSET)) // CHUNK if CHUNKS else size * length
    if (tl.load(status) != 0) | (first_lane >= lane_count) | (first_column >= dim):
        return

    if CHUNKS:
        begin, end = chunks_within_bags(route, lanes, OFFSET)
        first_chunk, chunks = begin // CHUNK, tl.full((LANES,), 0, tl.int64)
    else:
        bags, places = lanes // length, lanes % length
        begin, end = ranges_of(route, bags, places, ID, OFFSET)
        first_chunk, chunks = whole_chunks(begin, end)

    ids, rows, padding = tl.load(route + IDS).to(tl.pointer_type(ID)), tl.load(route + ROWS), tl.load(route + PADDING)
    weights, weighted = tl.load(route + WEIGHTS).to(tl.pointer_type(tl.float32)), tl.load(route + WEIGHTS) != 0
    table = tl.multiple_of(tl.load(route + PARAMETERS).to(tl.pointer_type(ROW)), VECTOR * ROW.primitive_bitwidth // 8)
    stride, inside = tl.load(route + STRIDE) // VECTOR * VECTOR, columns < dim
    total, divisor = tl.full((LANES, COLUMNS), 0, TOTAL), tl.full((LANES, 1), 0, TOTAL)
    longest, step = tl.max(end - begin - chunks * CHUNK), tl.full((), 0, tl.int64)
    while step < longest:
        for i in tl.static_range(UNROLL):
            position = begin + step + i
            position += tl.where(position >= first_chunk * CHUNK, chunks * CHUNK, 0)
            id = tl.load(ids + position, mask=position < end, other=-1).to(tl.int64)
            valid = (id >= 0) & (id < rows) & (id != padding)
            weight = tl.where(valid, tl.load(weights + position, mask=valid & weighted, other=1), 0).to(TOTAL)[:, None]
            divisor += tl.where(combiner == SQRTN, weight * weight, weight)
            if divisors is None:
                row = tl.load(table + id[:, None] * stride + columns, mask=valid[:, None] & inside, other=0).to(TOTAL)
                if TRANSFORM is not None:
                    row = TRANSFORM(row)
                total += row * weight
        step += UNROLL

    first_chunk += tl.load(route + FIRST_ID) // CHUNK
    if CHUNKS:
        whole = (end > begin)[:, None]
        tl.store(subtotals + first_chunk[:, None] * (TILES * COLUMNS) + columns, total, mask=whole)
        tl.store(subdivisors + first_chunk[:, None], divisor, mask=whole & (first_column == 0))
    else:
        if tl.max(chunks) != 0:
            total = add_subtotals(total, subtotals, first_chunk, chunks, columns, TILES * COLUMNS)
            divisor = add_subtotals(divisor, subdivisors, first_chunk, chunks, 0, 1)
        if TOTAL.is_floating():
            divisor = tl.where(combiner == SUM, 1, tl.where(combiner == SQRTN, sqrt(divisor), divisor))
            if combiner != SUM:
                total = tl.where(divisor == 0, 0, divide(total, divisor))
        live = (bags < size)[:, None]
        if divisors is None:
            out = tl.multiple_of(tl.load(route + MATRIX).to(tl.pointer_type(OUT)), VECTOR * OUT.primitive_bitwidth // 8)
            out += bags * (tl.load(route + MATRIX_STRIDE) // VECTOR * VECTOR) + places * dim
            tl.store(out[:, None] + columns, narrow(total, OUT), mask=live & inside)
        else:
            divisors += tl.load(route + FIRST_DIVISOR) + bags[:, None]
            tl.store(divisors, divisor, mask=live & (places == 0)[:, None])
