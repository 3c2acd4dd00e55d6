"""Finds the rows of many keys at once.

An update usually follows a lookup of the same batch, so it can reuse the rows that the lookup found. Beside each row
the lookup stores a *witness*: the key XORed with the map's random stamp. The update keeps the rows if their witnesses
match its own keys. The stamp changes whenever the map's keys do, so a stale row is accepted with probability 2⁻⁶⁴.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from embedrock.backends.cpu.keys.index import ABSENT, WAYS, Bucket, Index
from embedrock.backends.cpu.keys.records import Counters, Group, MapRecord, Span
from embedrock.backends.cpu.llvm import Array, Columns, Expr, Kernel, kernel
from embedrock.backends.cpu.llvm.lanes import bit_mask, lowest_bit, split_lanes
from embedrock.dtypes import int32, int64, uint8, uint32

ROUND = 8  # keys that go through a stage together
LAG = 12 * ROUND  # keys between one stage and the next; twice as many gained nothing
RING = 256  # the size of the ring buffers: at least the number of keys in flight


@kernel
def find(k: Kernel, address: Expr, begin: Expr, end: Expr, surveys: Expr) -> Expr:
    """Write the rows of some of a span's keys. Return how many of them are unknown.

    A key misses the cache twice, at its bucket and then at its entry, so keys move through a pipeline of three stages.
    """
    span = Span(k, address)
    group = Group(k, span.group)
    map, unknown = MapRecord(k, group.map), group.unknown.astype(int32)
    keys, rows, witnesses = Array(k, span.keys), Array(k, span.rows, int32), Array(k, span.witnesses)
    index, stamp, held, misses = Index(k, map), map.stamp, Counters(k, map.counters).held, k.variable(0)
    with k.when(surveys != 0):
        _return_if_witnessed(k, span, map, unknown, begin, end)

    own, homes = (Array(k, k.stack(8 * RING)) for _ in range(2))
    tags, guesses = Array(k, k.stack(4 * RING), uint32), Array(k, k.stack(4 * RING), int32)

    @contextmanager
    def stage(first: Expr) -> Iterator[tuple[Expr, Columns, Expr]]:
        """Emit a stage for the round at `first`. Yield its place in the ring, its columns, and a mask of its keys."""
        with k.when((first - begin).below(end - begin), likely=True):
            yield first - begin & RING - 1, Columns(first, ROUND), k.iota(ROUND) < end - first

    with k.loop(begin, end + 2 * LAG, ROUND) as front:
        with stage(front) as (place, columns, mask):
            own[Columns(place, ROUND)] = key = keys.load(columns, mask)
            witnesses.store(columns, key ^ stamp, mask)
            hash = index.hash(key)
            homes[Columns(place, ROUND)] = index.home(hash)
            tags[Columns(place, ROUND)] = index.tag(hash).astype(uint32) * 0x01010101
        with stage(front - ROUND) as (place, _, _):
            for lane in range(ROUND):
                index.prefetch((homes + place)[lane])
        with stage(front - LAG) as (place, _, _):
            for lane in range(ROUND):  # if no tag matches, guess the row in the last way
                bucket, tag = Bucket(k, (homes + place)[lane]), split_lanes((tags + place)[lane].splat(4), uint8)
                (guesses + place)[lane] = guess = bucket.rows[lowest_bit(bucket.ways_with(tag) | 1 << WAYS - 1)]
                index.prefetch(index.entry(guess).address)
        with stage(front - 2 * LAG) as (place, columns, mask):
            guessed = guesses[Columns(place, ROUND)]
            rows.store(columns, guessed, mask)
            wrong = bit_mask(~guessed.below(held.astype(int32)))
            for lane in range(ROUND):
                wrong |= index.entry((guesses + place)[lane]).key ^ (own + place)[lane]
            with k.when(wrong != 0, likely=False), k.loop(0, k.min(end - columns.start, ROUND)) as i:
                key, guess = own[place + i], k.word(guesses[place + i])
                with k.when((index.entry(guess).key != key) | (guess >= held)):
                    row = index.find(key)
                    rows[i + columns.start] = (row == ABSENT).where(unknown, row.astype(int32))
                    misses.value += k.word(row == ABSENT)
    return misses.value


def _return_if_witnessed(k: Kernel, span: Span, map: MapRecord, unknown: Expr, begin: Expr, end: Expr) -> None:
    keys, rows, witnesses = Array(k, span.keys), Array(k, span.rows, int32), Array(k, span.witnesses)
    stamp, held, lanes = map.stamp, Counters(k, map.counters).held, k.target.vector_bytes // 8
    changed, misses = (k.variable(k.constant(0, lanes=lanes)) for _ in range(2))
    for columns, mask in k.strips(begin, end, lanes):
        difference = keys.load(columns, mask) ^ stamp ^ witnesses.load(columns, mask)
        changed.value |= difference if mask is None else mask.where(difference, 0)
        missing = ~k.word(rows.load(columns, mask)).below(held)
        missing = missing if mask is None else missing & mask
        with k.when(bit_mask(missing) != 0):  # lookups and updates use different rows for unknown keys
            misses.value += missing.astype(int64)
            rows.store(columns, unknown, missing)
    with k.when(bit_mask(changed.value != 0) == 0):
        k.return_(misses.value.reduce(Expr.__add__))
