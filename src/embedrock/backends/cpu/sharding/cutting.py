"""Cuts a batch into shares in one native call.

A task for each route lists its shares and counts them by rank. The driver then knows where each *section*, which is
what one route sends to one rank, goes in the vectors that are sent. A second task for each route fills its sections.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from embedrock.backends.cpu.keys.index import SPLITMIX_STEP, mixed
from embedrock.backends.cpu.llvm import Array, Expr, Field, Kernel, Record, cold_kernel, kernel
from embedrock.backends.cpu.pool import parallel_for
from embedrock.backends.cpu.sparse.chunks import Call, split_or_return, verdict
from embedrock.backends.cpu.sparse.hashed import first_bucket
from embedrock.backends.cpu.sparse.records import BROKEN, Chunk, PlanRecord, RouteRecord
from embedrock.backends.cpu.sparse.terms import Source, Term, TermWalk
from embedrock.backends.keys import holder_of
from embedrock.backends.sharding import LINE_FLOATS, LONG_SHARE, Form
from embedrock.dtypes import DType, float32, int32, int64

NO_CELL = -1


class Cut(Record):
    """One route. Its part of each array of `Cutting` starts at `first`."""

    dim = Field()
    first_rank = Field()  # this and the next two are those of its table's `Ownership`
    holders = Field()
    run = Field()
    list_rows = Field()
    list_sums = Field()  # 0 if its bags are never pooled
    pooled_form = Field()
    # Set for each call.
    form = Field()
    first = Field()
    stop = Field()  # of its entries
    shares = Field()
    items = Field(5)  # the ids to send; padded to the end of a cache line


class Section(Record):
    shares = Field()
    ids = Field()
    latest = Field()  # while sums are listed, the number of its latest share, plus 1
    first_id = Field()  # this and the rest say where it is in the vectors that are sent
    next_id = Field()
    next_offset = Field()
    next_float = Field(2)


class Lists(NamedTuple):
    """A route's part of the arrays of a `Cutting`."""

    cells: Array
    places: Array  # at first, the number of each entry's share
    scales: Array
    items: Array
    item_shares: Array
    item_weights: Array
    ranks: Array
    lengths: Array
    starts: Array


_TYPES: list[DType] = [int32, int64, float32, int64, int32, float32, int32, int32, int64]
_DTYPES = dict(zip(Lists._fields, _TYPES, strict=True))
_SCRATCH = Lists._fields[3:]


class Cutting(Record):
    """One call. A `Call`'s `first` has its address."""

    rank_count = Field()
    cuts = Field()
    sections = Field()  # route after route, one for each rank
    edges = Field()
    ids = Field()
    offsets = Field()
    weights = Field()
    cells, places, scales = Field(), Field(), Field()
    # The driver allocates the rest.
    items, item_shares, item_weights = Field(), Field(), Field()
    ranks, lengths, starts = Field(), Field(), Field()
    buckets = Field()
    thread_bytes = Field()

    def cut(self, route: Expr) -> Cut:
        return Cut.at(self.k, self.cuts, route)

    def sections_of(self, route: Expr) -> Expr:
        return self.sections + route * self.rank_count * Section.size()

    def lists(self, cut: Cut) -> Lists:
        return Lists(*(Array(self.k, getattr(self, name), dtype) + cut.first for name, dtype in _DTYPES.items()))


@cold_kernel
def drive(k: Kernel, address: Expr, *, word: DType) -> Expr:
    call = Call(k, address)
    split_or_return(k, call)  # into one chunk for each route, or none if the batch is empty
    cutting, total, most = Cutting(k, call.first), k.variable(0), k.variable(0)
    with k.loop(0, call.chunk_count) as route:
        chunk, cut = call.chunk(route), cutting.cut(route)
        count = chunk.end - chunk.begin
        pools = (cut.list_sums != 0) & (count >= LONG_SHARE * chunk.bags * cut.holders)
        cut.set(form=pools.where(cut.pooled_form, Form.ROWS), first=total.value)
        total.value, most.value = total.value + count, k.max(most.value, count)
    cutting.set(**{name: call.allocate(total.value * _DTYPES[name].itemsize) for name in _SCRATCH})
    cutting.thread_bytes = int32.itemsize << _bucket_bits(k, most.value)
    cutting.buckets = call.allocate(call.threads * cutting.thread_bytes)
    parallel_for(k, call.pool, _list(), call.address, call.chunk_count)
    status = verdict(k, call)
    _place_sections(k, cutting, PlanRecord(k, call.plan).table_count)
    parallel_for(k, call.pool, _fill(word=word), cutting.address, call.chunk_count)
    return status


def _bucket_bits(k: Kernel, ids: Expr) -> Expr:
    return k.bit_length(4 * ids | 15)  # a table that is nearly empty has few collisions to mispredict


@cold_kernel
def _list(k: Kernel, address: Expr, route: Expr, thread: Expr) -> None:
    call = Call(k, address)
    cutting, chunk = Cutting(k, call.first), call.chunk(route)
    cut = cutting.cut(route)
    function = (cut.form == Form.ROWS).where(cut.list_rows, cut.list_sums)
    chunk.invalid = k.call(function, cutting.address, route, chunk.address, thread)


class _Lister:
    """What the ways of listing a route's shares have in common."""

    def __init__(self, k: Kernel, address: Expr, route: Expr, chunk: Expr, source: Source) -> None:
        self._k, self._source, self._chunk, self.cutting = k, source, Chunk(k, chunk), Cutting(k, address)
        self._cut, self.sections = self.cutting.cut(route), self.cutting.sections_of(route)
        self.first_rank, self._holders, self._run = self._cut.first_rank, self._cut.holders, self._cut.run
        # With a dim of 1 and a matrix at address 0, the address of a term's gradient is four times its cell.
        self._chunk.stride = float32.itemsize * (source.places.length if source.places else 1)
        self.walk, self.lists = TermWalk(k, self._chunk, source), self.cutting.lists(self._cut)
        self.id_count = self._chunk.end - self._chunk.begin
        self.shares, self._entries = k.variable(0), k.variable(0)

    def owner(self, id: Expr) -> tuple[Expr, Expr]:
        """Return the rank that holds an id's row, and what that rank calls it."""
        holder = self._k.variable(0)
        with self._k.when(self._holders > 1):
            hash = mixed(id + (self._run + 1) * SPLITMIX_STEP)
            holder.value = holder_of(hash, self._holders) if self._source.raw else id // self._run
        return self.first_rank + holder.value, id if self._source.raw else id - holder.value * self._run

    def enter(self, term: Term, share: Expr, scale: Expr | float) -> None:
        lists, at, cell = self.lists, self._entries.value, term.gradient.address >> 2
        lists.cells[at], lists.places[at], lists.scales[at] = cell.astype(int32), share, scale
        self._entries.value += self._k.word(cell != NO_CELL)  # the divisor is 0. A scale of 0 would let a NaN through

    def finish(self, items: Expr) -> Expr:
        """Count the shares by rank. Return the count of invalid ids, or BROKEN."""
        k, cut, lists = self._k, self._cut, self.lists
        cut.set(stop=cut.first + self._entries.value, shares=self.shares.value, items=items)
        with k.loop(0, self.shares.value) as share:
            section = Section.at(k, self.sections, lists.ranks[share])
            section.set(shares=section.shares + 1, ids=section.ids + k.word(lists.lengths[share]))
        invalid = k.call(RouteRecord(k, self._chunk.route).check, self._chunk.address)
        return (invalid == BROKEN).where(invalid, 0) if self._source.raw else invalid


@kernel
def list_rows(
    k: Kernel, address: Expr, route: Expr, chunk: Expr, thread: Expr, *, source: Source, merges: bool
) -> Expr:
    """Make a share of each id. If it `merges`, a hash set finds those that have one already."""
    lister = _Lister(k, address, route, chunk, source)
    walk, lists, unused, bits = lister.walk, lister.lists, lister.shares, _bucket_bits(k, lister.id_count)
    buckets = Array(k, lister.cutting.buckets + thread * lister.cutting.thread_bytes, int32)
    if merges:
        k.call_c("memset", buckets.address, 0xFF, int32.itemsize << bits)

    def share_in(bucket: Expr) -> Expr:
        share = k.word(buckets[bucket])
        return (share < 0).where(unused.value, share)

    with walk.bags() as bag, walk.ids(bag) as (id, term):
        lists.items[unused.value] = id  # for every id, because a branch on whether it is new is unpredictable
        share = k.variable(unused.value)
        if merges:
            bucket = k.variable(first_bucket(id, 64 - bits))
            share.value = share_in(bucket.value)
            with k.while_(lambda: lists.items[share.value] != id):
                bucket.value = bucket.value + 1 & (1 << bits) - 1
                share.value = share_in(bucket.value)
            buckets[bucket.value] = share.value.astype(int32)
        unused.value += k.word(share.value == unused.value)
        lister.enter(term, share.value, term.scale)
    with k.loop(0, unused.value) as i:
        rank, lists.items[i] = lister.owner(lists.items[i])
        lists.ranks[i], lists.lengths[i] = rank.astype(int32), 1
    return lister.finish(unused.value)


@kernel
def list_sums(k: Kernel, address: Expr, route: Expr, chunk: Expr, thread: Expr, *, source: Source) -> Expr:
    """Make a share of the ids that each rank holds of each bag."""
    lister = _Lister(k, address, route, chunk, source)
    walk, lists, shares, items = lister.walk, lister.lists, lister.shares, k.variable(0)
    with walk.bags() as bag:
        earlier = shares.value
        with walk.ids(bag) as (id, term):
            rank, lists.items[items.value] = lister.owner(id)
            section = Section.at(k, lister.sections, rank)
            with k.when(section.latest <= earlier, likely=False):
                lists.ranks[shares.value], lists.lengths[shares.value] = rank.astype(int32), 0
                lister.enter(term, shares.value, term.scale if source.shares_terms else 1)
                section.latest = shares.value = shares.value + 1
            share = section.latest - 1
            lists.item_shares[items.value] = share.astype(int32)
            lists.lengths[share] += 1
            if not source.shares_terms:
                lists.item_weights[items.value] = term.scale
            items.value += 1
    return lister.finish(items.value)


@kernel
def list_bags(k: Kernel, address: Expr, route: Expr, chunk: Expr, thread: Expr, *, source: Source) -> Expr:
    """Do as `list_sums` for a table that one rank holds, in a third of the time."""
    lister = _Lister(k, address, route, chunk, source)
    walk, lists, shares, items = lister.walk, lister.lists, lister.shares, k.variable(0)
    with walk.bags() as bag:
        earlier = items.value
        with walk.ids(bag) as (id, term):
            lists.items[items.value] = id
            if not source.shares_terms:
                lists.item_weights[items.value] = term.scale
            items.value += 1
        with k.when(items.value > earlier):
            lists.ranks[shares.value] = lister.first_rank.astype(int32)
            lists.lengths[shares.value] = (items.value - earlier).astype(int32)
            lister.enter(bag.term, shares.value, bag.term.scale if source.shares_terms else 1)
            shares.value += 1
    return lister.finish(items.value)


def _place_sections(k: Kernel, cutting: Cutting, routes: Expr) -> None:
    ids, offsets, floats = (k.variable(0) for _ in range(3))
    with k.loop(0, cutting.rank_count) as rank:
        with k.loop(0, routes) as route:
            cut, section = cutting.cut(route), Section.at(k, cutting.sections_of(route), rank)
            section.set(first_id=ids.value, next_id=ids.value, next_offset=offsets.value + 1, next_float=floats.value)
            with k.when(cut.form != Form.ROWS):
                Array(k, cutting.offsets, int32)[offsets.value] = 0
                offsets.value += section.shares + 1
            ids.value += section.ids
            floats.value += section.shares * cut.dim
        floats.value += -floats.value & LINE_FLOATS - 1
        edge = Array(k, cutting.edges) + 3 * (rank + 1)
        edge[0], edge[1], edge[2] = ids.value, offsets.value, floats.value


@kernel
def _fill(k: Kernel, address: Expr, route: Expr, thread: Expr, *, word: DType) -> None:
    """Write a route's sections, and give its entries the places of their shares."""
    cutting = Cutting(k, address)
    cut = cutting.cut(route)
    lists, sections, dim, form = cutting.lists(cut), cutting.sections_of(route), cut.dim, cut.form
    ids, offsets = Array(k, cutting.ids, word), Array(k, cutting.offsets, int32)
    weights = Array(k, cutting.weights, float32)

    @contextmanager
    def placed_shares() -> Iterator[tuple[Expr, Section, Expr]]:
        """Emit a loop that finds each share's place, and yield it with its section and where its ids go."""
        with k.loop(0, cut.shares) as share:
            section = Section.at(k, sections, lists.ranks[share])
            lists.starts[share], first = section.next_float, section.next_id
            section.set(next_float=section.next_float + dim, next_id=first + k.word(lists.lengths[share]))
            yield share, section, first

    with k.when(form == Form.ROWS), placed_shares() as (share, _, first):
        ids[first] = lists.items[share].astype(word)
    with k.when(form != Form.ROWS):
        cursors = lists.lengths
        with placed_shares() as (share, section, first):
            offsets[section.next_offset] = (section.next_id - section.first_id).astype(int32)
            section.next_offset, cursors[share] = section.next_offset + 1, first.astype(int32)
        with k.when((cut.holders == 1) & (cut.items > 0)):  # they are in order
            first = k.word(cursors[0])
            for strip, mask in k.strips(0, cut.items, k.target.vector_bytes // int64.itemsize):
                (ids + first).store(strip, lists.items.load(strip, mask).astype(word), mask)
                with k.when(form == Form.WEIGHTED_SUMS):
                    (weights + first).store(strip, lists.item_weights.load(strip, mask), mask)
        with k.when(cut.holders > 1), k.loop(0, cut.items) as i:
            at = cursors[share := lists.item_shares[i]]
            ids[at], cursors[share] = lists.items[i].astype(word), at + 1
            with k.when(form == Form.WEIGHTED_SUMS):
                weights[at] = lists.item_weights[i]
    with k.loop(0, cut.stop - cut.first) as i:
        lists.places[i] = lists.starts[lists.places[i]]
