"""The lookup: gather each bag's rows and combine them in registers."""

from collections.abc import Callable

from embedrock import dtypes
from embedrock.backends.cpu.llvm import Array, Columns, Expr, Kernel, Operand, Rows, cold_kernel, kernel
from embedrock.backends.cpu.pool import parallel_for
from embedrock.backends.cpu.sparse.bags import BagWalk, Divisor, Places
from embedrock.backends.cpu.sparse.chunks import Call, split_or_return, verdict
from embedrock.backends.cpu.sparse.prefetch import GATHER_LINES, STREAM_LINES, rows_ahead
from embedrock.backends.cpu.sparse.records import Chunk, Layout, RouteRecord, TableRecord
from embedrock.backends.cpu.sparse.rules import RuleEmitter
from embedrock.backends.protocol import Combiner, Format
from embedrock.backends.rule import Rule
from embedrock.dtypes import DType


@cold_kernel
def drive(k: Kernel, address: Expr, *, only_check: bool) -> Expr:
    call = Call(k, address)
    split_or_return(k, call)
    parallel_for(k, call.pool, _run_chunk(only_check=only_check), call.scratch, call.chunk_count)
    return verdict(k, call)


@kernel
def _run_chunk(k: Kernel, chunks: Expr, number: Expr, thread: Expr, *, only_check: bool) -> None:
    chunk = Chunk.at(k, chunks, number)
    route = RouteRecord(k, chunk.route)
    chunk.invalid = k.call(route.check if only_check else route.combine, chunk.address)


@kernel
def combine(
    k: Kernel,
    address: Expr,
    *,
    layout: Layout,
    format: Format,
    combiner: Combiner,
    transform: Rule | None,
    dtype: DType,
) -> Expr:
    """Write each bag of a chunk, combined, to its row of the matrix. Return the count of invalid ids, or BROKEN."""
    chunk = Chunk(k, address)
    walk, out = BagWalk(k, chunk, format), Rows(k, chunk.matrix, chunk.stride, dtype)
    gather = gatherer(k, chunk, walk, layout, transform)
    summed = dtypes.computed_in(layout.dtype)
    divisor = Divisor(k, combiner, summed, walk.weights) if combiner != "sum" else None
    with walk.bags() as (bag, first, last):
        earlier = walk.valid.value
        for columns in k.tiles(layout.dim, summed):  # a wide row would spill out of the registers
            total = k.variable(k.constant(0, summed, columns.lanes))
            walk.valid.value = earlier
            out[bag + rows_ahead(layout.dim * dtype.itemsize, STREAM_LINES)].prefetch(columns, write=True)
            if divisor:
                divisor.reset()
            with walk.positions(first, last) as i, walk.if_used(i) as id:
                row = gather(i, id, columns)
                total.value = (
                    total.value + row if walk.weights is None else k.multiply_add(row, walk.weights[i], total.value)
                )
                if divisor:
                    divisor.add(i)
            if divisor:
                with k.when(divisor.value != 1):
                    total.value = (divisor.value == 0).where(0, total.value / divisor.value)
            out[bag][columns] = total.value
    return walk.verdict()


@kernel
def line_up(
    k: Kernel, address: Expr, *, layout: Layout, format: Format, places: Places, transform: Rule | None, dtype: DType
) -> Expr:
    """Look up sequences: write each bag's rows to their places, and zeros to the others. Return as `combine` does."""
    chunk = Chunk(k, address)
    walk, out = BagWalk(k, chunk, format), Rows(k, chunk.matrix, chunk.stride, dtype)
    gather = gatherer(k, chunk, walk, layout, transform)
    filled = k.variable(0)

    def pad(sequence: Array, stop: Operand) -> None:
        with k.loop(filled.value, stop) as place:
            for columns in k.tiles(layout.dim, dtype):
                (sequence + place * layout.dim)[columns] = 0

    with walk.bags() as (bag, first, last):
        filled.value = 0
        with walk.sequence(first, last, places) as (i, id, place):
            pad(out[bag], place)
            for columns in k.tiles(layout.dim, dtype):
                (out[bag] + place * layout.dim)[columns] = gather(i, id, columns)
            filled.value = place + 1
        pad(out[bag], places.length)
    return walk.verdict()


def gatherer(
    k: Kernel, chunk: Chunk, walk: BagWalk, layout: Layout, transform: Rule | None
) -> Callable[[Expr, Expr, Columns], Expr]:
    """Start to prefetch the chunk's rows, and return a function that reads one row and prefetches later ones."""
    (table,) = layout.rows(k, TableRecord(k, chunk.table).arrays)
    emitter = transform and RuleEmitter(k, transform, {})
    distance = rows_ahead(layout.row_bytes, GATHER_LINES)
    with k.loop(walk.begin, k.min(walk.begin + distance, walk.end)) as i:
        for columns in k.tiles(layout.dim, layout.dtype):
            table[walk.ids[i]].prefetch(columns)

    def gather(i: Expr, id: Expr, columns: Columns) -> Expr:
        table[walk.ahead(i, distance)].prefetch(columns)
        return emitter.transform(table[id][columns], columns) if emitter else table[id][columns]

    return gather
