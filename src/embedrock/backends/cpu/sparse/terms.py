"""Emits loops over a chunk's ids, with the *term* that each id adds to its row's gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from embedrock import dtypes
from embedrock.backends.cpu.llvm import Array, Expr, Kernel, Rows
from embedrock.backends.cpu.sparse.bags import BagWalk, Divisor, Places
from embedrock.backends.cpu.sparse.records import Chunk, TableRecord
from embedrock.backends.protocol import Combiner, Format
from embedrock.dtypes import DType


@dataclass(frozen=True)
class Source:
    """Describes where a route's gradients come from. Kernels are specialised on it."""

    format: Format
    combiner: Combiner
    places: Places | None
    dim: int
    dtype: DType
    raw: bool = False
    """Whether the ids are raw keys, and so all valid."""

    @property
    def shares_terms(self) -> bool:
        """Whether all ids of a bag have the same term."""
        return not (self.format.weighted or self.places)


class Term(NamedTuple):
    """One id's contribution to its row's gradient: `scale * gradient`."""

    gradient: Array
    scale: Expr


class Bag(NamedTuple):
    number: Expr
    first: Expr
    last: Expr
    term: Term
    """The term of each id in the bag, if they share one."""


class TermWalk:
    def __init__(self, k: Kernel, chunk: Chunk, source: Source) -> None:
        self.gradients = Rows(k, chunk.matrix, chunk.stride, source.dtype)
        self._k, self._source, self._walk = k, source, BagWalk(k, chunk, source.format, raw=source.raw)
        self._zeros = TableRecord(k, chunk.table).zeros
        self._factor = chunk.factor.view(dtypes.float64).astype(dtypes.computed_in(source.dtype))
        self._divisor = (
            None if source.combiner == "sum" else Divisor(k, source.combiner, self._factor.dtype, self._walk.weights)
        )

    @contextmanager
    def bags(self) -> Iterator[Bag]:
        walk = self._walk
        with walk.bags() as (bag, first, last):
            if self._divisor:
                self._divisor.reset()
                with walk.positions(first, last) as i, walk.if_used(i):
                    self._divisor.add(i)
            yield Bag(bag, first, last, self._term(self.gradients[bag], self._factor))

    @contextmanager
    def ids(self, bag: Bag) -> Iterator[tuple[Expr, Term]]:
        """Emit a loop over the bag's ids that get a gradient, and yield each with its term."""
        walk, source, gradient = self._walk, self._source, self.gradients[bag.number]
        if source.places:
            with walk.sequence(bag.first, bag.last, source.places) as (_, id, place):
                yield id, Term(gradient + place * source.dim, self._factor)
        else:
            with walk.positions(bag.first, bag.last) as i, walk.if_used(i) as id:
                yield id, bag.term if walk.weights is None else self._term(gradient, walk.weights[i] * self._factor)

    def _term(self, gradient: Array, weight: Expr) -> Term:
        if self._divisor is None:
            return Term(gradient, weight)
        nothing = self._divisor.value == 0  # a scale of 0 alone would let a NaN through
        address = nothing.where(self._zeros, gradient.address)
        return Term(Array(self._k, address, gradient.dtype), nothing.where(0, weight / self._divisor.value))
