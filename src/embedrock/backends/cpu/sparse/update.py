"""The driver of an update.

First every chunk is checked, so that a bad id changes nothing. Then *jobs* update rows, in one of three ways:

- HASHED: few of the table's rows are touched, and one job sums their gradients in the cache (`hashed`).
- WHOLE: one job makes the table's keys and sorts them (`runs`), all in its thread's workspace, which stays cached.
- SHARED_OUT: the table is too much for one thread. Its keys are dealt to jobs by some bits of the row, then sorted.

No two jobs meet in a row, so there are no atomics. In each way a row's terms are added in the order of the batch,
so the result does not depend on how work is cut.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from embedrock.backends.cpu.drivers import data_of, read_index
from embedrock.backends.cpu.llvm import CACHE_LINE, Array, Expr, Field, Kernel, Record, cold_kernel
from embedrock.backends.cpu.pool import parallel_for
from embedrock.backends.cpu.sparse import hashed
from embedrock.backends.cpu.sparse.chunks import Call, split_or_return, verdict
from embedrock.backends.cpu.sparse.records import Chunk, JobRecord, PlanRecord, RouteRecord, TableRecord
from embedrock.backends.cpu.sparse.runs import Runs, TermRecord
from embedrock.backends.cpu.sparse.sort import distribute, sort
from embedrock.dtypes import int32

HASHED, WHOLE, SHARED_OUT = range(3)
WORKSPACE = hashed.WORKSPACE  # bytes for each thread, used for sorting too; untouched pages take no memory
MAX_JOB_BITS = 8  # each job reads a piece of every chunk, so their number is bounded
SAMPLES = 64
LONG_BAG = 4  # from this many ids a bag, copying the bags' gradients pays
_BYTES_AN_ID = 16 + TermRecord.size()  # a key, spare room for the sort, and at most one term


class Group(Record):
    """One table's work in a call. The `job_bits` bits of a row above `job_shift` say which job updates it."""

    table = Field()
    first_chunk = Field()
    last_chunk = Field()
    bags = Field()
    ids = Field()
    copy_bytes = Field()
    way = Field()
    first_job = Field()
    job_bits = Field()
    job_shift = Field()
    memory = Field()  # see `place`
    dealt = Field()  # each chunk's keys, in the order of their jobs

    @contextmanager
    def chunks(self) -> Iterator[Chunk]:
        with self.k.loop(self.first_chunk, self.last_chunk, Chunk.size()) as address:
            yield Chunk(self.k, address)

    def sorting_bytes(self) -> Expr:
        return self.copy_bytes + self.ids * _BYTES_AN_ID

    def place(self, memory: Expr) -> None:
        """Lay `sorting_bytes` of memory out as the copies of gradients, then `keys`, `spare` and `terms`."""
        self.memory, copies = memory, self.k.variable(memory)
        with self.chunks() as chunk:
            size = _copy_bytes(self.k, chunk)
            chunk.copies = (size > 0).where(copies.value, 0)
            copies.value += size

    def keys(self) -> Expr:
        return self.memory + self.copy_bytes

    def spare(self) -> Expr:
        return self.keys() + 8 * self.ids

    def terms(self) -> Expr:
        return self.keys() + 16 * self.ids


def _copy_bytes(k: Kernel, chunk: Chunk) -> Expr:
    """Return the bytes for a contiguous copy of a chunk's gradients, or 0 if a copy does not pay.

    One feature's columns of a wide matrix fall into few of the cache's sets, and would miss at every id.
    """
    row_bytes = TableRecord(k, chunk.table).gradient_bytes
    worth_it = (chunk.end - chunk.begin >= LONG_BAG * chunk.bags) & (chunk.stride > row_bytes)
    return worth_it.where(chunk.bags * row_bytes + CACHE_LINE - 1 & -CACHE_LINE, 0)


@cold_kernel
def drive(k: Kernel, address: Expr) -> Expr:
    call = Call(k, address)
    split_or_return(k, call)
    call.workspaces = call.allocate(call.threads * WORKSPACE)
    groups = call.allocate(PlanRecord(k, call.plan).table_count * Group.size())
    last_chunk = call.chunk(call.chunk_count).address
    next_chunk, next_group, job_count = k.variable(call.scratch), k.variable(groups), k.variable(0)
    with call.tables() as table:
        group = Group(k, next_group.value)
        group.set(table=table.address, first_chunk=next_chunk.value, bags=0, ids=0, copy_bytes=0)
        with k.loop(group.first_chunk, last_chunk, Chunk.size()) as chunk_address:
            chunk = Chunk(k, chunk_address)
            with k.when(chunk.table != table.address):
                k.break_()
            chunk.first_key = group.ids
            group.bags += chunk.bags
            group.ids += chunk.end - chunk.begin
            group.copy_bytes += _copy_bytes(k, chunk)
            next_chunk.value += Chunk.size()
        with k.when(table.apply_runs != 0):
            group.set(last_chunk=next_chunk.value, first_job=job_count.value, job_bits=0, job_shift=0)
            group.way = _choose_way(k, call, group)
            with k.when(group.way == SHARED_OUT):
                _share_out(k, call, group)
            job_count.value += 1 << group.job_bits
            next_group.value += Group.size()

    call.jobs = call.allocate(8 * job_count.value)
    with k.loop(groups, next_group.value, Group.size()) as group_address:
        group = Group(k, group_address)
        with k.loop(0, 1 << group.job_bits) as number:
            Array(k, call.jobs)[group.first_job + number] = group_address

    with k.when(call.first != 0):  # no sooner, since the driver may return for more scratch memory
        first = JobRecord(k, call.first)
        parallel_for(k, call.pool, first.function, first.context, first.count)
    parallel_for(k, call.pool, _prepare(), call.address, call.chunk_count)
    status = verdict(k, call)
    PlanRecord(k, call.plan).updates += 1
    # Go backwards, because the last rows of the preceding lookup are still in the cache.
    parallel_for(k, call.pool, _run_job(), call.address, job_count.value, backwards=True)
    return status


def _choose_way(k: Kernel, call: Call, group: Group) -> Expr:
    table, ids = TableRecord(k, group.table), group.ids
    leaves_no_thread_idle = (ids <= table.job_ids) | (2 * (call.threads - 1) * ids <= call.id_count - ids)
    is_one_job = leaves_no_thread_idle & (table.every_row == 0)
    hashed_rows = (ids >= LONG_BAG * group.bags).where(table.hashed_rows_if_long, table.hashed_rows)
    can_hash = (table.apply_sums != 0) & (k.min(ids, table.rows) <= hashed_rows)
    can_sort = group.sorting_bytes() <= WORKSPACE
    return (is_one_job & can_hash).where(HASHED, (is_one_job & can_sort).where(WHOLE, k.word(SHARED_OUT)))


def _share_out(k: Kernel, call: Call, group: Group) -> None:
    """Choose the number of a table's jobs and how rows are dealt to them, and give them memory."""
    table, ids = TableRecord(k, group.table), group.ids
    size, row_bits = k.max(ids + table.every_row * table.rows, 1), 63 - table.term_bits
    group.job_bits = k.min(k.bit_length((size - 1) // table.job_ids), k.min(row_bits, MAX_JOB_BITS))
    # Ranges of rows touch fewer pages, and `every_row` rules need them. But ids numbered by frequency crowd the first
    # range, so if one range would be more than a thread's share of the work, rows are dealt out by their low bits.
    group.job_shift = row_bits - group.job_bits
    may_crowd = (table.every_row == 0) & (call.threads * ids > call.id_count)
    with k.when(may_crowd), k.when(call.threads * ids * _largest_job(k, group) > call.id_count * SAMPLES):
        group.job_shift = 0
    group.place(call.allocate(group.sorting_bytes()))
    group.dealt = call.allocate(8 * ids)
    with group.chunks() as chunk:
        chunk.set(group=group.address, ends=call.allocate(4 + (4 << group.job_bits)))


def _largest_job(k: Kernel, group: Group) -> Expr:
    """Sample SAMPLES of the table's ids, and count those of the busiest job. The ids have not been checked yet."""
    counts, largest = Array(k, k.stack(8 << MAX_JOB_BITS)), k.variable(0)
    k.call_c("memset", counts.address, 0, 8 << group.job_bits)
    chunk_count = (group.last_chunk - group.first_chunk) // Chunk.size()
    with k.loop(0, SAMPLES) as sample:
        chunk = Chunk.at(k, group.first_chunk, sample * chunk_count // SAMPLES)
        with k.when(chunk.end > chunk.begin):
            position = chunk.begin + (chunk.end - chunk.begin) * sample // SAMPLES
            id = read_index(k, chunk.ids, RouteRecord(k, chunk.route).id_bytes, position)
            job = id >> group.job_shift & (1 << group.job_bits) - 1
            counts[job] += 1
            largest.value = k.max(largest.value, counts[job])
    return largest.value


@cold_kernel
def _prepare(k: Kernel, address: Expr, number: Expr, thread: Expr) -> None:
    """Check a chunk. If its table is shared out, also make its keys and partition them by job."""
    call = Call(k, address)
    chunk = call.chunk(number)
    route, group = RouteRecord(k, chunk.route), Group(k, chunk.group)
    chunk.invalid = k.call(route.check, chunk.address)
    with k.when(group.address != 0):
        fits = 8 * (chunk.end - chunk.begin) <= WORKSPACE
        keys = fits.where(call.workspaces + thread * WORKSPACE, group.keys() + 8 * chunk.first_key)
        count = k.call(route.make_keys, chunk.address, keys, group.terms())
        ends, dealt = Array(k, chunk.ends, int32), Array(k, group.dealt) + chunk.first_key
        ends[0] = 0
        shift = TableRecord(k, chunk.table).term_bits + group.job_shift
        k.call(distribute(), keys, dealt.address, count, shift, group.job_bits, (ends + 1).address)


@cold_kernel
def _run_job(k: Kernel, address: Expr, job: Expr, thread: Expr) -> None:
    call = Call(k, address)
    group = Group(k, Array(k, call.jobs)[job])
    table, workspace = TableRecord(k, group.table), call.workspaces + thread * WORKSPACE
    rates, counts = data_of(k, call.rates), data_of(k, call.counts) + thread * PlanRecord(k, call.plan).thread_bytes
    with k.when(group.way == HASHED):
        sums = hashed.Sums.start(k, table, workspace, group.ids)
        with group.chunks() as chunk:
            k.call(RouteRecord(k, chunk.route).accumulate, chunk.address, sums.address)
        k.call(table.apply_sums, sums.address, rates, counts)
        k.return_()

    number, bits = job - group.first_job, 63 - table.term_bits - group.job_bits
    keys, spare, count = k.variable(0), k.variable(0), k.variable(0)
    with k.when(group.way == WHOLE):
        group.place(workspace)
        keys.value, spare.value = group.keys(), group.spare()
        with group.chunks() as chunk:
            make_keys = RouteRecord(k, chunk.route).make_keys
            count.value += k.call(make_keys, chunk.address, keys.value + 8 * count.value, group.terms())
    with k.when(group.way == SHARED_OUT):
        keys.value, spare.value, count.value = _collect(k, group, number, workspace)

    shift = table.term_bits + (group.job_shift == 0).where(group.job_bits, 0)
    ordered, ends = sort(k, keys.value, spare.value, count.value, shift, bits)
    runs = Runs.on_stack(k, table=table.address, keys=ordered, key_count=count.value, terms=group.terms(), ends=ends)
    runs.set(first_row=number << bits, last_row=k.min(number + 1 << bits, table.rows))
    k.call(table.apply_runs, runs.address, rates, counts)


def _collect(k: Kernel, group: Group, number: Expr, workspace: Expr) -> tuple[Expr, Expr, Expr]:
    """Copy a job's keys out of every chunk. Return where they are, as much spare room, and their count."""
    earlier, total = k.variable(0), k.variable(0)
    with group.chunks() as chunk:
        ends = Array(k, chunk.ends, int32)
        earlier.value += k.word(ends[number])
        total.value += k.word(ends[number + 1] - ends[number])
    fits = 16 * total.value <= WORKSPACE  # prefer the thread's workspace, which is already in its cache
    keys = fits.where(workspace, group.keys() + 8 * earlier.value)
    filled = k.variable(keys)
    with group.chunks() as chunk:
        ends = Array(k, chunk.ends, int32)
        size = 8 * k.word(ends[number + 1] - ends[number])
        k.call_c("memcpy", filled.value, group.dealt + 8 * (chunk.first_key + k.word(ends[number])), size)
        filled.value += size
    return keys, fits.where(filled.value, group.spare() + 8 * earlier.value), total.value
