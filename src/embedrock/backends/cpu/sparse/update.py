"""The driver of an update.

First every chunk is checked, so that a bad id changes nothing. Then *jobs* update rows. A table of which few rows
are touched is one job (`hashed`). Any other is shared out by some bits of the row, and each of its jobs sorts its
keys (`runs`). No two jobs meet in a row, so there are no atomics.

Either way a row's terms are added in the order of the batch, so the result does not depend on how work is cut.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from embedrock.backends.cpu.llvm import Array, Expr, Field, Kernel, Record, kernel
from embedrock.backends.cpu.pool import parallel_for
from embedrock.backends.cpu.sparse import hashed
from embedrock.backends.cpu.sparse.chunks import Call, split_or_return, verdict
from embedrock.backends.cpu.sparse.records import Chunk, PlanRecord, RouteRecord, TableRecord
from embedrock.backends.cpu.sparse.runs import Runs, TermRecord
from embedrock.backends.cpu.sparse.sort import distribute, sort
from embedrock.dtypes import int32

MAX_JOB_BITS = 8  # each job reads a piece of every chunk, so their number is bounded
LONG_BAG = 4  # ids a bag from which its gradient is worth copying
_OWN_KEYS = hashed.WORKSPACE // 16  # how many keys, and their spare room, fit in a thread's workspace


class Group(Record):
    """One table's share of a call. The `job_bits` bits of a row above `job_shift` say which job it belongs to."""

    table = Field()
    first_chunk = Field()
    last_chunk = Field()
    ids = Field()
    first_job = Field()
    job_bits = Field()
    job_shift = Field()
    terms = Field()  # 0 if the table is hashed
    shared_out = Field()  # each chunk's keys, in the order of their jobs
    keys = Field()
    spare = Field()

    @contextmanager
    def chunks(self) -> Iterator[Chunk]:
        with self.k.loop(self.first_chunk, self.last_chunk, Chunk.size()) as address:
            yield Chunk(self.k, address)


@kernel
def drive(k: Kernel, address: Expr, prepare: Expr, job: Expr) -> Expr:
    call = Call(k, address)
    split_or_return(k, call)
    call.workspaces = call.allocate(call.threads * hashed.WORKSPACE)
    groups = call.allocate(PlanRecord(k, call.plan).table_count * Group.size())
    last_chunk = Chunk.at(k, call.chunks, call.chunk_count).address
    next_chunk, next_group, job_count = k.variable(call.chunks), k.variable(groups), k.variable(0)
    with call.tables() as table:
        group = Group(k, next_group.value).set(table=table.address, first_chunk=next_chunk.value, ids=0)
        with k.loop(group.first_chunk, last_chunk, Chunk.size()) as chunk_address:
            chunk = Chunk(k, chunk_address)
            with k.when(chunk.table != table.address):
                k.break_()
            chunk.first_key = group.ids
            group.ids += chunk.end - chunk.begin
            next_chunk.value += Chunk.size()
        with k.when(table.apply_runs != 0):
            group.set(last_chunk=next_chunk.value, first_job=job_count.value, job_bits=0, terms=0)
            with k.when(~_is_hashed(k, call, group)):
                _share_out(k, call, group)
            job_count.value += 1 << group.job_bits
            next_group.value += Group.size()

    call.jobs = call.allocate(8 * job_count.value)
    with k.loop(groups, next_group.value, Group.size()) as group_address:
        group = Group(k, group_address)
        with k.loop(0, 1 << group.job_bits) as number:
            Array(k, call.jobs)[group.first_job + number] = group_address

    parallel_for(k, call.pool, prepare, call.chunks, call.chunk_count)
    status = verdict(k, call)
    parallel_for(k, call.pool, job, call.address, job_count.value)
    return status


def _is_hashed(k: Kernel, call: Call, group: Group) -> Expr:
    table = TableRecord(k, group.table)
    fits = (table.apply_sums != 0) & (k.min(group.ids, table.rows) <= table.hashed_rows)
    return fits & ((group.ids <= table.job_ids) | (2 * call.threads * group.ids <= call.id_count) | (call.threads == 1))


def _share_out(k: Kernel, call: Call, group: Group) -> None:
    """Choose the number of a table's jobs and how rows are dealt to them, and give them memory."""
    table, ids = TableRecord(k, group.table), group.ids
    size, row_bits = k.max(ids + table.every_row * table.rows, 1), 63 - table.term_bits
    group.job_bits = k.min(k.bit_length((size - 1) // table.job_ids), k.min(row_bits, MAX_JOB_BITS))
    # Ranges of rows touch fewer pages, and a sweep needs them. But ids numbered by frequency crowd into the first
    # range, so a table that is more than one thread's share of the work is dealt out by its low bits.
    in_ranges = (table.every_row != 0) | (call.threads * ids <= call.id_count)
    group.job_shift = in_ranges.where(row_bits - group.job_bits, 0)
    group.terms = call.allocate(ids * TermRecord.size())
    group.shared_out, group.keys, group.spare = (call.allocate(8 * ids) for _ in range(3))
    with group.chunks() as chunk:
        chunk.set(group=group.address, ends=call.allocate(4 + (4 << group.job_bits)), copies=0)
        # One feature's columns of a wide matrix fall into few of the cache's sets, and would miss at every id.
        with k.when((chunk.end - chunk.begin >= LONG_BAG * chunk.bags) & (chunk.stride > table.gradient_bytes)):
            chunk.copies = call.allocate(chunk.bags * table.gradient_bytes)


@kernel
def prepare(k: Kernel, chunks: Expr, number: Expr, thread: Expr) -> None:
    """Check a chunk. If its table is shared out, also make its keys and order them by job."""
    chunk = Chunk.at(k, chunks, number)
    route, group = RouteRecord(k, chunk.route), Group(k, chunk.group)
    chunk.invalid = k.call(route.check, chunk.address)
    with k.when(group.address != 0):
        packed, ends = group.keys + 8 * chunk.first_key, Array(k, chunk.ends, int32)
        count = k.call(route.make_keys, chunk.address, packed, group.terms)
        shift = TableRecord(k, chunk.table).term_bits + group.job_shift
        ends[0] = 0
        ordered = group.shared_out + 8 * chunk.first_key
        k.call(distribute(), packed, ordered, count, shift, group.job_bits, (ends + 1).address)


@kernel
def run_job(k: Kernel, address: Expr, job: Expr, thread: Expr) -> None:
    call = Call(k, address)
    group = Group(k, Array(k, call.jobs)[job])
    table, workspace = TableRecord(k, group.table), call.workspaces + thread * hashed.WORKSPACE
    with k.when(group.terms == 0):
        sums = hashed.Sums.start(k, table, workspace, group.ids)
        with group.chunks() as chunk:
            k.call(RouteRecord(k, chunk.route).accumulate, chunk.address, sums.address)
        k.call(table.apply_sums, sums.address, call.rates, call.counts)
        k.return_()

    number, bits = job - group.first_job, 63 - table.term_bits - group.job_bits
    keys, spare, count = _collect(k, group, number, workspace)
    shift = table.term_bits + (group.job_shift == 0).where(group.job_bits, 0)
    keys, ends = sort(k, keys, spare, count, shift, bits)
    runs = Runs.on_stack(k, table=table.address, keys=keys, key_count=count, terms=group.terms, ends=ends)
    runs.set(first_row=number << bits, last_row=k.min(number + 1 << bits, table.rows)).find()
    k.call(table.apply_runs, runs.address, call.rates, call.counts)


def _collect(k: Kernel, group: Group, number: Expr, workspace: Expr) -> tuple[Expr, Expr, Expr]:
    """Copy a job's keys out of every chunk. Return where they are, as much spare room, and their count."""
    earlier, total = k.variable(0), k.variable(0)
    with group.chunks() as chunk:
        ends = Array(k, chunk.ends, int32)
        earlier.value += k.word(ends[number])
        total.value += k.word(ends[number + 1] - ends[number])
    fits = total.value <= _OWN_KEYS  # the thread's own memory is in its cache already
    keys = fits.where(workspace, group.keys + 8 * earlier.value)
    filled = k.variable(keys)
    with group.chunks() as chunk:
        ends = Array(k, chunk.ends, int32)
        size = 8 * k.word(ends[number + 1] - ends[number])
        k.call_c("memcpy", filled.value, group.shared_out + 8 * (chunk.first_key + k.word(ends[number])), size)
        filled.value += size
    return keys, fits.where(filled.value, group.spare + 8 * earlier.value), total.value
