"""Translates the keys of all tables in one native call."""

from collections.abc import Iterator
from contextlib import contextmanager

from embedrock.backends.cpu.drivers import DONE, FULL, REJECTED, data_of, read_index
from embedrock.backends.cpu.keys import admission
from embedrock.backends.cpu.keys.finding import find
from embedrock.backends.cpu.keys.records import Call, Group, MapRecord, Part, Span
from embedrock.backends.cpu.llvm import Array, Expr, Field, Kernel, Record, kernel
from embedrock.backends.cpu.llvm.lanes import bit_mask
from embedrock.backends.cpu.pool import parallel_for
from embedrock.dtypes import int32, int64

TASK_KEYS = 4096
INLINE_KEYS = 2048  # translating fewer keys takes less time than handing them to another core


class Task(Record):
    """One of `pieces` equal parts of a span's keys, and of its offsets."""

    span = Field()
    piece = Field()
    pieces = Field()
    surveys = Field()
    misses = Field(4)  # -1 if offsets are out of order; padded to the end of the cache line


@kernel
def translate(k: Kernel, address: Expr) -> Expr:
    call = Call(k, address)
    total, missed = k.variable(0), k.variable(0)
    with _groups(k, call) as group:
        group.set(ids=0, misses=0, newcomers=0, new=0, staying=0)
        with k.loop(0, group.span_count) as number:
            span = Span.at(k, group.spans, number)
            _locate(k, span, Part.at(k, call.end, span.part))
            group.ids += span.count
            total.value += span.count
            pieces = k.max((span.count + TASK_KEYS - 1) // TASK_KEYS, 1)
            tasks = call.allocate(pieces * Task.size())
            with k.loop(0, pieces) as piece:
                Task.at(k, tasks, piece).set(span=span.address, piece=piece, pieces=pieces, surveys=call.surveys)
    task_count = call.used // Task.size()
    with k.when(total.value < INLINE_KEYS):
        call.pool = 0
    parallel_for(k, call.pool, _find(), call.scratch, task_count)
    with k.when(call.surveys == 0):
        k.return_(DONE)

    with k.loop(0, task_count) as number:
        task = Task.at(k, call.scratch, number)
        with k.when(task.misses < 0):
            k.return_(REJECTED)
        Group(k, Span(k, task.span).group).misses += task.misses
        missed.value += task.misses
    with k.when(missed.value > 0):
        with _groups(k, call) as group:
            group.scratch = call.allocate(admission.scratch_bytes(k, group))
        parallel_for(k, call.pool, admission.survey(), call.groups, call.group_count)
        with _groups(k, call) as group, k.when(group.staying + group.new > MapRecord(k, group.map).capacity):
            k.return_(FULL)
    return k.word(DONE)


@contextmanager
def _groups(k: Kernel, call: Call) -> Iterator[Group]:
    with k.loop(0, call.group_count) as number:
        yield Group.at(k, call.groups, number)


def _locate(k: Kernel, span: Span, part: Part) -> None:
    first_bag, offsets = span.position * part.bags, data_of(k, part.offsets)
    begin, end = (read_index(k, offsets, span.offset_bytes, bag) for bag in (first_bag, first_bag + part.bags))
    with k.when((begin < 0) | (begin > end) | (end > part.id_count)):
        k.return_(REJECTED)
    span.set(offsets=offsets + first_bag * span.offset_bytes, bags=part.bags, count=end - begin)
    span.set(keys=data_of(k, part.keys) + 8 * begin, rows=part.rows + 4 * begin, witnesses=part.witnesses + 8 * begin)


def _offsets(k: Kernel, span: Span) -> Iterator[Array]:
    """Emit a branch for each dtype that a span's offsets may have, and yield the offsets in it."""
    for dtype in (int32, int64):
        with k.when(span.offset_bytes == dtype.itemsize):
            yield Array(k, span.offsets, dtype)


@kernel
def _find(k: Kernel, tasks: Expr, number: Expr, thread: Expr) -> None:
    task = Task.at(k, tasks, number)
    span, lanes = Span(k, task.span), k.target.vector_bytes // 4

    def share(count: Expr) -> tuple[Expr, Expr]:
        return count * task.piece // task.pieces, count * (task.piece + 1) // task.pieces

    task.misses = k.call(find(), span.address, *share(span.count), task.surveys)
    with k.when(task.surveys != 0):
        for offsets in _offsets(k, span):
            for columns, mask in k.strips(*share(span.bags), lanes):
                with k.when(bit_mask((offsets + 1).load(columns, mask) < offsets.load(columns, mask)) != 0):
                    task.misses = -1
