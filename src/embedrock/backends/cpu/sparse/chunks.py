"""The start of every driver: cut the routes into chunks, and afterwards judge what their kernels found."""

from collections.abc import Iterator
from contextlib import contextmanager

from embedrock.backends.cpu.llvm import CACHE_LINE, Array, Expr, Field, Kernel, Operand, Record, kernel
from embedrock.backends.cpu.sparse.records import (
    BROKEN,
    DONE,
    DROPPED,
    REJECTED,
    Chunk,
    MatrixRecord,
    PartRecord,
    PlanRecord,
    RouteRecord,
    TableRecord,
)
from embedrock.dtypes import int32

INLINE_BYTES = 64 << 10  # moving fewer takes less time than handing the work to another core


class Call(Record):
    """One call's arguments, and then what the driver adds for its tasks."""

    plan = Field()
    parts = Field()
    matrices = Field()
    pool = Field()
    threads = Field()
    chunks = Field()  # the start of the scratch memory
    capacity = Field()
    dropped = Field()  # a counter for each route, or 0
    rates = Field()
    counts = Field()

    used = Field()
    chunk_count = Field()
    id_count = Field()
    jobs = Field()
    workspaces = Field()

    def allocate(self, size: Operand) -> Expr:
        """Take whole cache lines of scratch memory. If there are too few, the driver returns to ask for more."""
        address = self.chunks + self.used
        self.used += (self.k.word(size) + CACHE_LINE - 1) & -CACHE_LINE
        with self.k.when(self.used > self.capacity):
            self.k.return_(self.used)
        return address

    @contextmanager
    def tables(self) -> Iterator[TableRecord]:
        plan = PlanRecord(self.k, self.plan)
        with self.k.loop(0, plan.table_count) as number:
            yield TableRecord.at(self.k, plan.tables, number)


@kernel
def split(k: Kernel, address: Expr) -> Expr:
    """Fill `call.chunks`, table by table. Clear `call.pool` if there is too little work to share."""
    call = Call(k, address)
    work = k.variable(0)
    with call.tables() as table, k.loop(0, table.route_count) as number:
        route = RouteRecord.at(k, table.routes, number)
        part, matrix = PartRecord.at(k, call.parts, route.part), MatrixRecord.at(k, call.matrices, route.matrix)
        first_bag = route.position * part.bags
        begin = k.variable(_offset(k, route, part, first_bag))
        end = _offset(k, route, part, first_bag + part.bags)
        with k.when((begin.value < 0) | (begin.value > end) | (end > part.id_count)):
            k.return_(REJECTED)

        size = k.max(end - begin.value, part.bags)
        work.value += (size + table.every_row * table.rows) * k.max(table.row_bytes, CACHE_LINE)
        pieces = k.min((size + table.chunk_ids - 1) // table.chunk_ids, part.bags)
        chunks = call.allocate(pieces * Chunk.size())
        call.chunk_count += pieces
        call.id_count += end - begin.value
        with k.loop(0, pieces) as piece:
            low, high = part.bags * piece // pieces, part.bags * (piece + 1) // pieces
            stop = _offset(k, route, part, first_bag + high)
            with k.when((stop < begin.value) | (stop > end)):
                k.return_(REJECTED)
            Chunk.at(k, chunks, piece).set(
                table=table.address,
                route=route.address,
                bags=high - low,
                begin=begin.value,
                end=stop,
                ids=part.ids,
                offsets=part.offsets + (first_bag + low) * route.offset_bytes,
                weights=part.weights,
                matrix=matrix.start + low * matrix.stride + route.column_bytes,
                stride=matrix.stride,
                group=0,
            )
            begin.value = stop
    with k.when(work.value < INLINE_BYTES):
        call.pool = 0
    return k.word(DONE)


def _offset(k: Kernel, route: RouteRecord, part: PartRecord, bag: Expr) -> Expr:
    offset = k.variable(bag)
    with k.when(route.offset_bytes == 4):
        offset.value = k.word(Array(k, part.offsets, int32)[bag])
    with k.when(route.offset_bytes == 8):
        offset.value = Array(k, part.offsets)[bag]
    return offset.value


def split_or_return(k: Kernel, call: Call) -> None:
    status = k.call(split(), call.address)
    with k.when(status != DONE):
        k.return_(status)


def verdict(k: Kernel, call: Call) -> Expr:
    """DONE or DROPPED, with the drops counted. If a chunk may not be used, the driver returns REJECTED."""
    status = k.variable(DONE)
    with k.loop(0, call.chunk_count) as number:
        chunk = Chunk.at(k, call.chunks, number)
        with k.when(chunk.invalid != 0):
            route = RouteRecord(k, chunk.route)
            with k.when((chunk.invalid == BROKEN) | (route.drop_invalid == 0)):
                k.return_(REJECTED)
            with k.when(call.dropped != 0):
                Array(k, call.dropped)[route.number] += chunk.invalid
            status.value = DROPPED
    return status.value
