"""Updates a table of which a batch touches many rows, by sorting its ids and summing each row's run of gradients."""

from collections.abc import Iterator
from contextlib import contextmanager

from embedrock import dtypes
from embedrock.backends.cpu.llvm import Array, Columns, Expr, Field, Kernel, Record, Rows, kernel
from embedrock.backends.cpu.sparse.norms import Norm, Tally, visitor
from embedrock.backends.cpu.sparse.prefetch import STREAM_LINES, rows_ahead
from embedrock.backends.cpu.sparse.records import Chunk, Layout, TableRecord
from embedrock.backends.cpu.sparse.rules import Stepper
from embedrock.backends.cpu.sparse.terms import Source, Term, TermWalk
from embedrock.backends.rule import Rule
from embedrock.dtypes import DType, int32


class TermRecord(Record):
    gradient = Field()
    scale = Field()

    def write(self, term: Term) -> None:
        self.gradient = term.gradient.address
        Array(self.k, self.address_of("scale"), term.scale.dtype)[0] = term.scale

    def read(self, dtype: DType) -> Term:
        scale = Array(self.k, self.address_of("scale"), dtypes.computed_in(dtype))[0]
        return Term(Array(self.k, self.gradient, dtype), scale)


@kernel
def make_keys(k: Kernel, address: Expr, out: Expr, terms: Expr, *, source: Source) -> Expr:
    """Write a key, `row << term_bits | term`, for each id of a chunk that gets a gradient. Return their count."""
    chunk = Chunk(k, address)
    walk, keys, term_bits = TermWalk(k, chunk, source), Array(k, out), TableRecord(k, chunk.table).term_bits
    copies, gradient_bytes = chunk.copies, source.dim * source.dtype.itemsize
    count, next_term = k.variable(0), k.variable(chunk.first_key)

    def add(term: Term) -> None:
        TermRecord.at(k, terms, next_term.value).write(term)
        next_term.value += 1

    with walk.bags() as bag:
        if not source.places:
            copy = Rows(k, copies, gradient_bytes, source.dtype)[bag.number]
            with k.when(copies != 0):
                for columns in k.tiles(source.dim, source.dtype):
                    walk.gradients[bag.number + rows_ahead(gradient_bytes, STREAM_LINES)].prefetch(columns)
                    copy[columns] = bag.term.gradient[columns]

        def nearby(term: Term) -> Term:
            address = (copies != 0).where(copy.address, term.gradient.address)
            return Term(Array(k, address, source.dtype), term.scale)

        earlier = count.value
        with walk.ids(bag) as (row, term):
            keys[count.value] = row << term_bits | next_term.value
            count.value += 1
            if not source.shares_terms:
                add(term if source.places else nearby(term))
        if source.shares_terms:
            with k.when(count.value > earlier):
                add(nearby(bag.term))
    return count.value


class Runs(Record):
    """Sorted keys, grouped into runs of the same row. An `every_row` rule visits all of `first_row` to `last_row`."""

    table = Field()
    keys = Field()
    key_count = Field()
    terms = Field()
    ends = Field()  # the address of an int32 for each run, which says where it ends
    count = Field()
    first_row = Field()
    last_row = Field()

    def find(self) -> None:
        """Fill `ends` and `count` without a branch, since the lengths of runs are too irregular to predict."""
        k, key_count = self.k, self.key_count
        keys, ends, count = Array(k, self.keys), Array(k, self.ends, int32), k.variable(0)
        one_row = 1 << TableRecord(k, self.table).term_bits
        with k.loop(1, key_count) as i:
            ends[count.value] = i.astype(int32)
            count.value += k.word(keys[i] ^ keys[i - 1] >= one_row)
        with k.when(key_count > 0):
            ends[count.value] = key_count.astype(int32)
            count.value += 1
        self.count = count.value


@kernel
def apply(
    k: Kernel, address: Expr, rates: Expr, counts: Expr, *, layout: Layout, rule: Rule | Norm, dtype: DType
) -> None:
    """Sum each row's terms in registers and run the rule on the sum."""
    runs = Runs(k, address)
    runs.find()
    table = TableRecord(k, runs.table)
    stepper = visitor(k, table, layout, rule, rates, counts)
    keys, terms, term_mask, last_key = Array(k, runs.keys), runs.terms, (1 << table.term_bits) - 1, runs.key_count - 1
    distance = rows_ahead(layout.dim * dtype.itemsize, STREAM_LINES)

    def term_at(i: Expr) -> Term:
        return TermRecord.at(k, terms, keys[i] & term_mask).read(dtype)

    with _rows(k, runs, stepper, every_row=rule.every_row) as (row, first, last):

        def gradient(columns: Columns) -> Expr:
            total = k.variable(k.constant(0, dtypes.computed_in(dtype), columns.lanes))
            with k.loop(first, last) as i:
                term_at(k.min(i + distance, last_key)).gradient.prefetch(columns)
                term = term_at(i)
                total.value = k.multiply_add(term.gradient[columns], term.scale, total.value)
            return total.value

        stepper.step(row, gradient)


@contextmanager
def _rows(k: Kernel, runs: Runs, stepper: Stepper | Tally, *, every_row: bool) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Emit a loop over the rows to update, and yield each with the range of its keys."""
    keys, ends, count = Array(k, runs.keys), Array(k, runs.ends, int32), runs.count
    term_bits = TableRecord(k, runs.table).term_bits
    start = k.variable(0)

    def row_of(run: Expr) -> Expr:
        return keys[k.word(ends[run]) - 1] >> term_bits

    if every_row:  # rows are visited in order, so the hardware prefetcher is enough
        next_run = k.variable(0)
        with k.loop(runs.first_row, runs.last_row) as row:
            first = start.value
            with k.when(next_run.value < count), k.when(row_of(next_run.value) == row):
                start.value = k.word(ends[next_run.value])
                next_run.value += 1
            yield row, first, start.value
    else:
        with stepper.prefetching(count, row_of) as run:
            first, start.value = start.value, k.word(ends[run])
            yield keys[first] >> term_bits, first, start.value
