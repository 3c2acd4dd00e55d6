"""Emits loops over the bags of a chunk, in any format."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from embedrock.backends.cpu.llvm import Array, Expr, Kernel, kernel
from embedrock.backends.cpu.llvm.expr import intrinsic
from embedrock.backends.cpu.sparse.records import BROKEN, Chunk, RouteRecord, TableRecord
from embedrock.backends.protocol import Combiner, Format
from embedrock.dtypes import DType, float32, int64


class Places(NamedTuple):
    """The places of a sequence."""

    length: int
    kept_by_invalid_ids: bool


class BagWalk:
    def __init__(self, k: Kernel, chunk: Chunk, format: Format, *, raw: bool = False) -> None:
        self.k, self._raw = k, raw
        self.count, self.begin, self.end = chunk.bags, chunk.begin, chunk.end
        self.rows, self.padding = TableRecord(k, chunk.table).rows, RouteRecord(k, chunk.route).padding
        self.ids = Array(k, chunk.ids, format.ids)
        self.offsets = None if format.offsets is None else Array(k, chunk.offsets, format.offsets)
        self.weights = Array(k, chunk.weights, float32) if format.weighted else None
        self.broken, self.valid = k.variable(k.word(0) != 0), k.variable(0)

    @contextmanager
    def bags(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loop over the bags, and yield each one's number and range of ids.

        Offsets out of order give an empty bag, and set `broken`.
        """
        k = self.k
        start = k.variable(self.begin)
        with k.loop(0, self.count) as bag:
            first = start.value
            if self.offsets is None:
                start.value = first + 1
            else:
                start.value = k.word(self.offsets[bag + 1])
                with k.when((start.value < first) | (start.value > self.end), likely=False):
                    start.value = first
                    self.broken.value = True
            yield bag, first, start.value

    @contextmanager
    def positions(self, first: Expr, last: Expr) -> Iterator[Expr]:
        if self.offsets is None:
            yield first
        else:
            with self.k.loop(first, last) as i:
                yield i

    @contextmanager
    def if_used(self, i: Expr) -> Iterator[Expr]:
        """Yield the id at position `i`. The body runs if it is a row of the table, which counts in `valid`, and is
        not the padding.
        """
        id = self.k.word(self.ids[i])
        if self._raw:
            self.valid.value += 1
            yield id
            return
        with self.k.when(id.below(self.rows), likely=True):
            self.valid.value += 1
            with self.k.when(id != self.padding, likely=True):
                yield id

    @contextmanager
    def sequence(self, first: Expr, last: Expr, places: Places) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loop over a bag's ids that are used in a sequence, and yield each one's position, the id and its place."""
        earlier = self.valid.value
        with self.positions(first, last) as i, self.if_used(i) as id:
            place = i - first if places.kept_by_invalid_ids else self.valid.value - earlier - 1
            with self.k.when(place < places.length):
                yield i, id, place

    def verdict(self) -> Expr:
        """Return the count of invalid ids, if each id was seen once, or BROKEN."""
        return self.broken.value.where(BROKEN, self.end - self.begin - self.valid.value)

    def ahead(self, i: Expr, distance: int) -> Expr:
        """Return a later id to prefetch. The position is clamped: prefetching cannot fault, but reading the id can."""
        return self.ids[self.k.min(i + distance, self.end - 1)]


class Divisor:
    """Accumulates, id by id, the divisor of a bag's weighted sum under the mean or sqrtn combiner."""

    def __init__(self, k: Kernel, combiner: Combiner, dtype: DType, weights: Array | None) -> None:
        self._combiner, self._dtype, self._weights = combiner, dtype, weights
        self._total = k.variable(k.constant(0, int64 if weights is None else dtype))

    def reset(self) -> None:
        self._total.value = 0

    def add(self, i: Expr) -> None:
        if self._weights is None:
            self._total.value += 1
        else:
            self._total.value += self._weights[i] if self._combiner == "mean" else self._weights[i] * self._weights[i]

    @property
    def value(self) -> Expr:
        total = self._total.value.astype(self._dtype)
        return total if self._combiner == "mean" else intrinsic("sqrt", total)


@kernel
def check(k: Kernel, address: Expr, *, format: Format) -> Expr:
    """Count a chunk's ids that are out of range. Return BROKEN if its offsets are out of order."""
    walk = BagWalk(k, Chunk(k, address), format)
    lanes = k.target.vector_bytes // 8
    faults = k.variable(k.constant(0, lanes=lanes))
    if walk.offsets is not None:
        for columns, mask in k.strips(0, walk.count, lanes):
            faults.value += ((walk.offsets + 1).load(columns, mask) < walk.offsets.load(columns, mask)).astype(int64)
        with k.when(faults.value.reduce(Expr.__add__) != 0):
            k.return_(BROKEN)
    for columns, mask in k.strips(walk.begin, walk.end, lanes):
        invalid = ~k.word(walk.ids.load(columns, mask)).below(walk.rows)
        faults.value += (invalid if mask is None else invalid & mask).astype(int64)
    return faults.value.reduce(Expr.__add__)
