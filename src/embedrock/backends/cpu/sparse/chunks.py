"""The parts that all sparse drivers share: cutting routes into chunks, and collecting the chunks' verdicts."""

from collections.abc import Iterator
from contextlib import contextmanager

from embedrock.backends.cpu.drivers import DONE, DROPPED, REJECTED, DriverCall, data_of, read_index
from embedrock.backends.cpu.llvm import CACHE_LINE, Array, Expr, Field, Kernel, Operand, kernel
from embedrock.backends.cpu.sparse.records import (
    BROKEN,
    Chunk,
    MatrixRecord,
    PartRecord,
    PlanRecord,
    RouteRecord,
    TableRecord,
)

INLINE_BYTES = 64 << 10  # moving fewer bytes takes less time than handing the work to another core


class Call(DriverCall):
    """A driver's argument. It is followed by a `PartRecord` for each part, then a `MatrixRecord` for each matrix."""

    plan = Field()
    part_count = Field()
    dropped = Field()  # the `id` of an array with a counter for each route, or of None
    rates = Field()  # this and `counts` also hold an array's `id`
    counts = Field()
    first = Field()  # 0, or the address of other work: a job that an update runs first, or a `Cutting`
    # The driver fills in the rest for its tasks, starting from zeros. The chunks are at the start of scratch memory.
    chunk_count = Field()
    id_count = Field()  # the number of ids in the tables that are updated
    jobs = Field()
    workspaces = Field()

    def part(self, number: Expr) -> PartRecord:
        return PartRecord.at(self.k, self.end, number)

    def matrix(self, number: Expr) -> MatrixRecord:
        return MatrixRecord.at(self.k, self.part(self.part_count).address, number)

    def chunk(self, number: Operand) -> Chunk:
        return Chunk.at(self.k, self.scratch, number)

    @contextmanager
    def tables(self) -> Iterator[TableRecord]:
        plan = PlanRecord(self.k, self.plan)
        with self.k.loop(0, plan.table_count) as number:
            yield TableRecord.at(self.k, plan.tables, number)


@kernel
def split(k: Kernel, address: Expr) -> Expr:
    """Make the chunks, table by table. Clear `call.pool` if there is too little work to share."""
    call = Call(k, address)
    work = k.variable(0)
    with call.tables() as table, k.loop(0, table.route_count) as number:
        route = RouteRecord.at(k, table.routes, number)
        part, matrix = call.part(route.part), call.matrix(route.matrix)
        ids, offsets, weights, start = (data_of(k, x) for x in (part.ids, part.offsets, part.weights, matrix.array))
        first_bag = route.position * part.bags
        begin = k.variable(read_index(k, offsets, route.offset_bytes, first_bag))
        end = read_index(k, offsets, route.offset_bytes, first_bag + part.bags)
        with k.when((begin.value < 0) | (begin.value > end) | (end > part.id_count)):
            k.return_(REJECTED)

        size = k.max(end - begin.value, part.bags)
        work.value += (size + table.every_row * table.rows) * k.max(table.row_bytes, CACHE_LINE)
        pieces = k.min((size + table.chunk_ids - 1) // table.chunk_ids, part.bags)
        chunks = call.allocate(pieces * Chunk.size())
        call.chunk_count += pieces
        call.id_count += (table.apply_runs != 0).where(end - begin.value, 0)
        with k.loop(0, pieces) as piece:
            low, high = part.bags * piece // pieces, part.bags * (piece + 1) // pieces
            stop = read_index(k, offsets, route.offset_bytes, first_bag + high)
            with k.when((stop < begin.value) | (stop > end)):
                k.return_(REJECTED)
            Chunk.at(k, chunks, piece).set(
                table=table.address,
                route=route.address,
                bags=high - low,
                begin=begin.value,
                end=stop,
                ids=ids,
                offsets=offsets + (first_bag + low) * route.offset_bytes,
                weights=weights,
                matrix=start + low * matrix.stride + route.column_bytes,
                stride=matrix.stride,
                factor=matrix.factor,
                group=0,
            )
            begin.value = stop
    with k.when(work.value < INLINE_BYTES):
        call.pool = 0
    return k.word(DONE)


def split_or_return(k: Kernel, call: Call) -> None:
    status = k.call(split(), call.address)
    with k.when(status != DONE):
        k.return_(status)


def verdict(k: Kernel, call: Call) -> Expr:
    """Count the dropped ids, and give DONE or DROPPED. If a chunk is invalid, the driver returns REJECTED."""
    status = k.variable(DONE)
    with k.loop(0, call.chunk_count) as number:
        chunk = call.chunk(number)
        with k.when(chunk.invalid != 0):
            route = RouteRecord(k, chunk.route)
            with k.when((chunk.invalid == BROKEN) | (route.drop_invalid == 0)):
                k.return_(REJECTED)
            with k.when((dropped := data_of(k, call.dropped)) != 0):
                Array(k, dropped)[route.number] += chunk.invalid
            status.value = DROPPED
    return status.value
