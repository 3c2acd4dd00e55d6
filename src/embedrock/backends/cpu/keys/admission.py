"""Gives rows to new keys, with one task for each table. A *newcomer* is a distinct key of the batch that has no row.

`survey` only reads the map, so a batch that does not fit changes no table. After it, `admit` cannot fail. Keys are
taken in the order of the batch, so the result does not depend on the number of threads.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from embedrock.backends.cpu.keys.index import AHEAD, Index, scale
from embedrock.backends.cpu.keys.records import Counters, Entry, Group, MapRecord, Newcomer
from embedrock.backends.cpu.keys.victims import Victims
from embedrock.backends.cpu.keys.waiting import Line
from embedrock.backends.cpu.llvm import Array, Expr, Kernel, kernel
from embedrock.backends.cpu.sparse.records import Layout
from embedrock.backends.cpu.sparse.rules import RuleEmitter
from embedrock.backends.keys import CLOCK_BITS
from embedrock.backends.rule import Rule
from embedrock.dtypes import float32, int32, uint8

CELLS = 3  # cells for each miss, in the hash set that deduplicates a batch's new keys


def scratch_bytes(k: Kernel, group: Group) -> Expr:
    """Return the scratch memory needed: the newcomers, followed by either their hash set or a flag for each row."""
    return group.misses * Newcomer.size() + k.max(4 * CELLS * group.misses, group.ids)


@kernel
def survey(k: Kernel, groups: Expr, number: Expr, thread: Expr) -> None:
    """List the newcomers, and count those to be admitted."""
    group = Group.at(k, groups, number)
    map = MapRecord(k, group.map)
    with k.when((group.start == 0) | (group.misses == 0)):
        k.return_()
    spare = group.scratch + group.misses * Newcomer.size()
    _list_newcomers(k, group, Array(k, spare, int32))
    with _newcomers(k, group) as (newcomer, ahead):
        with k.when(map.waiting_lines > 0):
            Line(k, map, ahead.hash).prefetch()
            newcomer.sightings += Line(k, map, newcomer.hash).sightings()
        group.new += k.word(newcomer.sightings >= map.min_count)

    group.staying = (map.depth == 0).where(Counters(k, map.counters).held, group.ids - group.misses)
    with k.when((map.depth > 0) & (group.staying + group.new > map.capacity)):  # only if ids outnumber rows
        k.call_c("memset", spare, 0, map.capacity)
        group.staying, flags = 0, Array(k, spare, uint8)
        with group.each_span() as (_, rows, count), k.loop(0, count) as i, k.when(rows[i] >= 0):
            group.staying += 1 - k.word(flags[rows[i]])
            flags[rows[i]] = 1


def _list_newcomers(k: Kernel, group: Group, cells: Array) -> None:
    """List the distinct unknown keys, and replace each unknown row by `~number` of its newcomer.

    `cells` is their hash set. A cell holds a newcomer's number plus 1, or 0 if it is empty.
    """
    index, unknown, size = Index(k, MapRecord(k, group.map)), group.unknown, CELLS * group.misses
    k.call_c("memset", cells.address, 0, 4 * size)
    with group.each_span() as (keys, rows, count), k.loop(0, count) as i, k.when(k.word(rows[i]) == unknown):
        key = keys[i]
        hash = index.hash(key)
        cell = k.variable(scale(hash, size))
        with k.while_(lambda: cells[cell.value] != 0):
            with k.when(Newcomer.at(k, group.scratch, cells[cell.value] - 1).key == key):
                k.break_()
            cell.value = (cell.value + 1 == size).where(0, cell.value + 1)
        with k.when(cells[cell.value] == 0):
            Newcomer.at(k, group.scratch, group.newcomers).set(key=key, hash=hash, sightings=0, row=unknown)
            group.newcomers += 1
            cells[cell.value] = group.newcomers.astype(int32)
        Newcomer.at(k, group.scratch, cells[cell.value] - 1).sightings += 1
        rows[i] = -cells[cell.value]


@contextmanager
def _newcomers(k: Kernel, group: Group) -> Iterator[tuple[Newcomer, Newcomer]]:
    """Emit a loop over the newcomers, and yield each together with a later one to prefetch."""
    first, count = group.scratch, group.newcomers
    with k.loop(0, count) as i:
        yield Newcomer.at(k, first, i), Newcomer.at(k, first, k.min(i + AHEAD, count - 1))


@contextmanager
def _held_entries(k: Kernel, group: Group, index: Index) -> Iterator[Entry]:
    with group.each_span() as (_, rows, count), k.loop(0, count) as i:
        row = k.word(rows[i])
        index.prefetch(index.entry(rows[k.min(i + AHEAD, count - 1)]).address)
        with k.when(row >= 0, likely=True):
            yield index.entry(row)


@kernel
def admit(k: Kernel, groups: Expr, number: Expr, thread: Expr) -> None:
    group = Group.at(k, groups, number)
    with k.when(group.start == 0):
        k.return_()
    map = MapRecord(k, group.map)
    counters, index, unknown, max_uses = Counters(k, map.counters), Index(k, map), group.unknown, map.max_uses
    counters.clock = now = counters.clock + 1

    def mark(entry: Entry, uses: Expr) -> None:
        entry.usage = k.min(uses, max_uses) << CLOCK_BITS | now

    with k.when(max_uses == 0), _held_entries(k, group, index) as entry:
        entry.usage = now  # a plain store, so that a hot key does not wait on its own previous write
    with k.when(max_uses > 0), _held_entries(k, group, index) as entry:
        mark(entry, (entry.usage >> CLOCK_BITS) + 1)
    with k.when(group.misses == 0):
        k.return_()

    map.stamp = index.hash(map.stamp)
    victims, evicted = Victims(k, map, now), counters.evicted
    with _newcomers(k, group) as (newcomer, ahead):
        index.prefetch(index.home(ahead.hash))
        line = Line(k, map, newcomer.hash)
        with k.when(newcomer.sightings < map.min_count):
            line.put_first(newcomer.sightings)
        with k.when(newcomer.sightings >= map.min_count):
            with k.when(map.waiting_lines > 0):
                line.take_out()
            newcomer.row = counters.held
            with k.when(counters.held == map.capacity):
                newcomer.row = victims.next()
                index.remove(newcomer.row)
                counters.set(held=counters.held - 1, evicted=counters.evicted + 1)
            counters.set(held=counters.held + 1, admitted=counters.admitted + 1)
            mark(index.entry(newcomer.row).set(key=newcomer.key), newcomer.sightings)
            index.insert(newcomer.hash, newcomer.row)
    k.call(group.start, group.address)

    with group.each_span() as (_, rows, count), k.loop(0, count) as i:
        with k.when(rows[i] < 0):
            rows[i] = Newcomer.at(k, group.scratch, ~rows[i]).row.astype(int32)
        with k.when((counters.evicted > evicted) & (k.word(rows[i]) != unknown)):
            victims.release(k.word(rows[i]))


@kernel
def start(k: Kernel, address: Expr, *, layout: Layout, rule: Rule) -> None:
    """Initialize each admitted newcomer's row, with values that depend on its key."""
    group, zero = Group(k, address), k.constant(0, float32)
    arrays, emitter = layout.rows(k, group.arrays), RuleEmitter(k, rule, {rule.inputs.key: group.key})
    with _newcomers(k, group) as (newcomer, ahead):
        layout.prefetch(k, arrays, ahead.row)
        with k.when(newcomer.row != group.unknown):
            emitter.apply(newcomer.key, [array[newcomer.row] for array in arrays], lambda _: zero)
