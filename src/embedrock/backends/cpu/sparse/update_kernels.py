"""The two specialised kernels of an update: bags become keys and terms, and sorted keys become new rows."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from embedrock import dtypes
from embedrock.backends.cpu.llvm import CACHE_LINE, Array, Columns, Expr, Field, Kernel, Record, Rows, kernel
from embedrock.backends.cpu.sparse.bags import BagWalk, Divisor
from embedrock.backends.cpu.sparse.records import Chunk, Layout, TableRecord, Term
from embedrock.backends.cpu.sparse.rules import RuleEmitter
from embedrock.backends.protocol import Combiner, Format
from embedrock.backends.rule import Rule
from embedrock.dtypes import DType, float32, int32

LINES_AHEAD = int(os.environ.get("UA", 64))
GRADIENT_AHEAD = int(os.environ.get("GA", 32))
LEVEL = int(os.environ.get("UL", 1))
GLEVEL = int(os.environ.get("GL", 1))


@kernel
def pack(
    k: Kernel,
    address: Expr,
    out: Expr,
    terms: Expr,
    first_term: Expr,
    *,
    format: Format,
    combiner: Combiner,
    length: int,
    dim: int,
    dtype: DType,
) -> Expr:
    """Write a key for each id of a chunk that gets a gradient, and return their count.

    The ids of a bag share one term, unless weights or places in a sequence of `length` set them apart.
    """
    chunk = Chunk(k, address)
    table, walk = TableRecord(k, chunk.table), BagWalk(k, chunk, format)
    keys, gradients = Array(k, out), Rows(k, chunk.matrix, chunk.stride, dtype)
    term_bits, zeros, summed = table.term_bits, table.zeros, dtypes.computed_in(dtype)
    divisor = Divisor(k, combiner, summed, walk.weights) if combiner != "sum" else None
    count, term = k.variable(0), k.variable(first_term)

    def add_term(gradient: Expr, weight: Expr) -> None:
        record = Term.at(k, terms, term.value)
        record.gradient = (divisor.value == 0).where(zeros, gradient) if divisor else gradient
        record.typed_scale(summed)[0] = (divisor.value == 0).where(0, weight / divisor.value) if divisor else weight
        term.value += 1

    with walk.bags() as (bag, first, last):
        earlier = count.value
        if divisor:
            divisor.reset()
            with walk.positions(first, last) as i, walk.if_valid(i):
                divisor.add(i)
        with walk.positions(first, last) as i, walk.if_valid(i) as id:
            place = count.value - earlier
            with k.when(place < length if length else k.word(0) == 0):
                keys[count.value] = id << term_bits | term.value
                count.value += 1
                if length:
                    add_term((gradients[bag] + place * dim).address, k.constant(1, summed))
                elif walk.weights is not None:
                    add_term(gradients[bag].address, walk.weights[i])
        if not length and walk.weights is None:
            with k.when(count.value > earlier):
                add_term(gradients[bag].address, k.constant(1, summed))
    return count.value


class Runs(Record):
    """Sorted keys, grouped into runs that share a row. All rows lie between `first_row` and `last_row`."""

    table = Field()
    keys = Field()
    key_count = Field()
    terms = Field()
    ends = Field()  # an int32 for each run
    count = Field()
    first_row = Field()
    last_row = Field()


@kernel
def apply(k: Kernel, address: Expr, rates: Expr, counts: Expr, *, layout: Layout, rule: Rule, dtype: DType) -> None:
    """Sum each row's terms in registers and run the rule on the sum. No gradient tensor is ever stored."""
    runs = Runs(k, address)
    table = TableRecord(k, runs.table)
    arrays, keys, terms = layout.rows(k, table.arrays), Array(k, runs.keys), runs.terms
    term_mask, last_key, summed = (1 << table.term_bits) - 1, runs.key_count - 1, dtypes.computed_in(dtype)
    uniform = {
        rule.inputs.learning_rate: Array(k, rates, float32)[table.number],
        rule.inputs.count: Array(k, counts)[table.number].astype(float32),
        rule.inputs.key: table.key,
    }
    emitter = RuleEmitter(k, rule, uniform)
    distance = max(2, min(32, GRADIENT_AHEAD * CACHE_LINE // (layout.dim * dtype.itemsize)))

    with _rows(k, runs, layout, arrays, every_row=rule.every_row) as (row, first, last):

        def gradient(columns: Columns) -> Expr:
            total = k.variable(k.constant(0, summed, columns.lanes))
            with k.loop(first, last) as i:
                if GRADIENT_AHEAD:
                    ahead = Term.at(k, terms, keys[k.min(i + distance, last_key)] & term_mask)
                    Array(k, ahead.gradient, dtype).prefetch(columns, level=GLEVEL)
                term = Term.at(k, terms, keys[i] & term_mask)
                addend = Array(k, term.gradient, dtype)[columns]
                total.value = k.multiply_add(addend, term.typed_scale(summed)[0], total.value)
            return total.value

        emitter.apply(row, [array[row] for array in arrays], gradient)


@contextmanager
def _rows(
    k: Kernel, runs: Runs, layout: Layout, arrays: list[Rows], *, every_row: bool
) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Each row to update, with the range of its keys."""
    keys, ends, count = Array(k, runs.keys), Array(k, runs.ends, int32), runs.count
    term_bits = TableRecord(k, runs.table).term_bits
    start = k.variable(0)

    def row_of(run: Expr) -> Expr:
        return keys[k.word(ends[run]) - 1] >> term_bits

    def prefetch(run: Expr) -> None:
        row = row_of(run)
        for array, (width, _, dtype) in zip(arrays, layout.arrays, strict=True):
            for columns in k.tiles(width, dtype):
                array[row].prefetch(columns, write=LEVEL == 1, level=LEVEL)

    if every_row:  # in order, so the processor prefetches by itself
        next_run = k.variable(0)
        with k.loop(runs.first_row, runs.last_row) as row:
            first = start.value
            with k.when(next_run.value < count), k.when(row_of(next_run.value) == row):
                start.value = k.word(ends[next_run.value])
                next_run.value += 1
            yield row, first, start.value
    else:
        distance = max(2, min(24, LINES_AHEAD * CACHE_LINE // layout.row_bytes))
        with k.loop(0, k.min(distance, count)) as run:
            prefetch(run)
        with k.loop(0, count) as run:
            prefetch(k.min(run + distance, count - 1))
            first, start.value = start.value, k.word(ends[run])
            yield keys[first] >> term_bits, first, start.value
