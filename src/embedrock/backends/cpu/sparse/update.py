"""The driver of an update.

First every chunk is checked, so that a bad id changes nothing. Then each *job* sorts the keys of some rows of one
table and updates those rows. A table with few ids is one job, which packs its keys into its thread's own memory.
A larger one is shared out by some bits of the row, so no two jobs meet in a row and there are no atomics.

A row's terms are always added in the order of the batch, so the result does not depend on how work is cut.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from embedrock.backends.cpu.llvm import Array, Expr, Field, Kernel, Record, kernel
from embedrock.backends.cpu.pool import parallel_for
from embedrock.backends.cpu.sparse.chunks import Call, split_or_return, verdict
from embedrock.backends.cpu.sparse.records import Chunk, PlanRecord, RouteRecord, TableRecord, Term
from embedrock.backends.cpu.sparse.sort import distribute, sort
from embedrock.backends.cpu.sparse.update_kernels import Runs
from embedrock.dtypes import int32

MAX_JOB_IDS = 4096  # keys, their spare and terms then take 128 KB, well inside the second-level cache
MAX_JOB_BITS = 8  # each job reads a piece of every chunk, so their number is bounded
_WORKSPACE = MAX_JOB_IDS * (16 + Term.size())


class Group(Record):
    """One table's share of a call. The `job_bits` bits of a row above `job_shift` say which job it belongs to."""

    table = Field()
    first_chunk = Field()
    last_chunk = Field()
    first_job = Field()
    job_bits = Field()
    job_shift = Field()
    terms = Field()  # 0 if the table's one job packs its own keys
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
    call.workspaces = call.allocate(call.threads * _WORKSPACE)
    groups = call.allocate(PlanRecord(k, call.plan).table_count * Group.size())
    last_chunk = Chunk.at(k, call.chunks, call.chunk_count).address
    next_chunk, next_group, job_count = k.variable(call.chunks), k.variable(groups), k.variable(0)
    with call.tables() as table:
        first_chunk, ids = next_chunk.value, k.variable(0)
        with k.loop(first_chunk, last_chunk, Chunk.size()) as chunk_address:
            chunk = Chunk(k, chunk_address)
            with k.when(chunk.table != table.address):
                k.break_()
            chunk.first_key = ids.value
            ids.value += chunk.end - chunk.begin
            next_chunk.value += Chunk.size()
        with k.when(table.apply != 0):
            group = Group(k, next_group.value)
            group.set(
                table=table.address, first_chunk=first_chunk, last_chunk=next_chunk.value, first_job=job_count.value
            )
            _share_out(k, call, group, ids.value)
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


def _share_out(k: Kernel, call: Call, group: Group, ids: Expr) -> None:
    """Choose the number of a table's jobs, and give them memory if they cannot use their thread's."""
    table = TableRecord(k, group.table)
    size = ids + table.every_row * table.rows
    group.set(job_bits=0, job_shift=0, terms=0)
    with k.when(size > table.job_ids):
        row_bits = 63 - table.term_bits
        group.job_bits = k.min(k.bit_length((size - 1) // table.job_ids), k.min(row_bits, MAX_JOB_BITS))
        # The low bits spread hot ids evenly even if they are numbered by frequency. A sweep needs ranges of rows.
        group.job_shift = table.every_row * (row_bits - group.job_bits)
        group.terms = call.allocate(ids * Term.size())
        group.shared_out, group.keys, group.spare = (call.allocate(8 * ids) for _ in range(3))
        with group.chunks() as chunk:
            chunk.set(group=group.address, ends=call.allocate(4 + (4 << group.job_bits)))


@kernel
def prepare(k: Kernel, chunks: Expr, number: Expr, thread: Expr) -> None:
    """Check a chunk. If its table has several jobs, also pack its keys and order them by job."""
    chunk = Chunk.at(k, chunks, number)
    route, group = RouteRecord(k, chunk.route), Group(k, chunk.group)
    chunk.invalid = k.call(route.check, chunk.address)
    with k.when(group.address != 0):
        packed, ends = group.keys + 8 * chunk.first_key, Array(k, chunk.ends, int32)
        count = k.call(route.kernel, chunk.address, packed, group.terms, chunk.first_key)
        shift = TableRecord(k, chunk.table).term_bits + group.job_shift
        ends[0] = 0
        ordered = group.shared_out + 8 * chunk.first_key
        k.call(distribute(), packed, ordered, count, shift, group.job_bits, (ends + 1).address)


@kernel
def run_job(k: Kernel, address: Expr, job: Expr, thread: Expr) -> None:
    call = Call(k, address)
    group = Group(k, Array(k, call.jobs)[job])
    table, number = TableRecord(k, group.table), job - group.first_job
    workspace = call.workspaces + thread * _WORKSPACE
    keys, spare, terms = (k.variable(workspace + 8 * MAX_JOB_IDS * i) for i in range(3))
    count = k.variable(0)
    with k.when(group.terms == 0), group.chunks() as chunk:
        pack = RouteRecord(k, chunk.route).kernel
        count.value += k.call(pack, chunk.address, keys.value + 8 * count.value, terms.value, chunk.first_key)
    with k.when(group.terms != 0):
        keys.value, spare.value, count.value = _collect(k, group, number, keys.value, spare.value)
        terms.value = group.terms

    bits = 63 - table.term_bits - group.job_bits
    shift = table.term_bits + (1 - table.every_row) * group.job_bits
    ordered, ends = sort(k, keys.value, spare.value, count.value, shift, bits)
    runs = Runs.on_stack(k, table=table.address, keys=ordered, key_count=count.value, terms=terms.value, ends=ends)
    runs.set(first_row=number << bits, last_row=k.min(number + 1 << bits, table.rows))
    _find_runs(k, runs)
    k.call(table.apply, runs.address, call.rates, call.counts)


def _collect(k: Kernel, group: Group, number: Expr, own_keys: Expr, own_spare: Expr) -> tuple[Expr, Expr, Expr]:
    """Copy a job's keys out of every chunk. Return where they are, as much spare room, and their count."""
    earlier, total = k.variable(0), k.variable(0)
    with group.chunks() as chunk:
        ends = Array(k, chunk.ends, int32)
        earlier.value += k.word(ends[number])
        total.value += k.word(ends[number + 1] - ends[number])
    fits = total.value <= MAX_JOB_IDS  # the thread's own memory is in its cache already
    keys = Array(k, fits.where(own_keys, group.keys + 8 * earlier.value))
    count = k.variable(0)
    with group.chunks() as chunk:
        ends, source = Array(k, chunk.ends, int32), Array(k, group.shared_out) + chunk.first_key
        with k.loop(k.word(ends[number]), k.word(ends[number + 1])) as i:
            keys[count.value] = source[i]
            count.value += 1
    return keys.address, fits.where(own_spare, group.spare + 8 * earlier.value), count.value


def _find_runs(k: Kernel, runs: Runs) -> None:
    """Note where each run ends, without a branch: their lengths are too irregular to predict."""
    keys, ends, key_count = Array(k, runs.keys), Array(k, runs.ends, int32), runs.key_count
    term_bits, count = TableRecord(k, runs.table).term_bits, k.variable(0)
    with k.loop(1, key_count) as i:
        ends[count.value] = i.astype(int32)
        count.value += k.word((keys[i] ^ keys[i - 1]) >> term_bits != 0)
    with k.when(key_count > 0):
        ends[count.value] = key_count.astype(int32)
        count.value += 1
    runs.count = count.value
