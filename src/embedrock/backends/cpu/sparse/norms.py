"""The norm of an update's row gradients. The update's own kernels sum them, and a `Tally` takes the rule's place.

Each row's share of the norm is cut to 24 bits and added to an integer *bin* for numbers of its size. Integer sums do
not depend on their order, so neither does the norm on how rows are dealt to threads.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from embedrock.backends.cpu.llvm import Array, Expr, Kernel
from embedrock.backends.cpu.llvm.expr import intrinsic
from embedrock.backends.cpu.sparse.records import Layout, TableRecord
from embedrock.backends.cpu.sparse.rules import Reader, Stepper
from embedrock.backends.rule import Rule
from embedrock.dtypes import float32, float64, int64

_FRACTION_BITS = 23
_UNITS = np.ldexp(1.0, np.arange(0, 2048, 8) - 1023 - _FRACTION_BITS)  # a bin for every eight exponents of a float64
_LARGEST = len(_UNITS)  # the word after the bins has the bits of the largest share
BINS = _LARGEST + 8  # a thread's words, in whole cache lines


@dataclass(frozen=True)
class Norm:
    order: float
    every_row = False

    def of(self, bins: np.ndarray) -> float:
        """Compute the norm from the bins of all threads."""
        largest = float(bins[:, _LARGEST].max().view(float64))
        if self.order == math.inf or not math.isfinite(largest):
            return largest
        return float(bins[:, :_LARGEST].sum(0).dot(_UNITS)) ** (1 / self.order)  # type: ignore[no-any-return]


class Tally:
    """Has the methods of a `Stepper`, and adds each row's share to a thread's bins without reading the row."""

    def __init__(self, k: Kernel, dim: int, order: float, bins: Expr) -> None:
        self._k, self._dim, self._order, self._bins = k, dim, order, Array(k, bins)

    def step(self, row: Expr, gradient: Reader) -> None:
        k, order, bins = self._k, self._order, self._bins
        combine: Callable[[Expr, Expr], Expr] = k.max if order == math.inf else operator.add
        share = k.variable(k.constant(0, float64))
        for columns in k.tiles(self._dim, float32):
            x = gradient(columns).astype(float64)
            x = x * x if order == 2 else intrinsic("fabs", x)
            x = x if order in (1, 2, math.inf) else intrinsic("pow", x, order)
            share.value = combine(share.value, x.reduce(combine))
        bits = intrinsic("fabs", share.value).view(int64)  # as an integer, a NaN is the largest
        bins[_LARGEST] = k.max(bins[_LARGEST], bits)
        exponent, one = bits >> 52, 1 << _FRACTION_BITS
        with k.when(exponent != 0):
            bins[exponent >> 3] += (bits >> 52 - _FRACTION_BITS & one - 1 | one) << (exponent & 7)

    @contextmanager
    def prefetching(self, count: Expr, row_at: Callable[[Expr], Expr]) -> Iterator[Expr]:
        with self._k.loop(0, count) as i:
            yield i


def visitor(
    k: Kernel, table: TableRecord, layout: Layout, rule: Rule | Norm, rates: Expr, counts: Expr
) -> Stepper | Tally:
    """Make what an update's kernel hands each row's gradient to. For a norm, `counts` are the thread's bins."""
    if isinstance(rule, Norm):
        return Tally(k, layout.dim, rule.order, counts)
    return Stepper(k, table, layout, rule, rates, counts)
