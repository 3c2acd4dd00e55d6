"""Updates a table of which a batch touches few rows. Their gradient sums fit in the cache, so nothing is sorted.

Gradients are read once, in memory order, and each is added to its row's sum, which a small hash table finds.
"""

from embedrock import dtypes
from embedrock.backends.cpu.llvm import CACHE_LINE, Array, Expr, Field, Kernel, Record, Rows, kernel
from embedrock.backends.cpu.sparse.norms import Norm, visitor
from embedrock.backends.cpu.sparse.prefetch import STREAM_LINES, rows_ahead
from embedrock.backends.cpu.sparse.records import Chunk, Layout, TableRecord
from embedrock.backends.cpu.sparse.terms import Source, TermWalk
from embedrock.backends.rule import Rule
from embedrock.dtypes import DType, uint16

CACHED_ROWS = 8192
CACHED_BYTES = 512 << 10  # half of a usual second-level cache
MAX_ROW_BYTES = 256  # beyond this, storing the sums costs more than sorting
MAX_ROWS = 2**16 - 8  # a bucket has 16 bits for the number of a sum
_BUCKET_BITS = 17
_TOTALS = (2 << _BUCKET_BITS) + 8 * 2**16
WORKSPACE = _TOTALS + CACHE_LINE * 2**16
_GOLDEN_RATIO = -0x61C8864680B583EB  # 2⁶⁴ / φ, which spreads evenly spaced ids evenly


def capacity(dim: int, dtype: DType, *, long_bags: bool) -> int:
    """Return the largest number of distinct rows that is worth hashing, or 0 if rows are too wide.

    After a sort, short bags miss the cache at nearly every gradient. Sums that fit in one cache line cost less than
    that, even when they are not cached.
    """
    size = _sum_bytes(dim, dtype)
    if size <= CACHE_LINE and not long_bags:
        return MAX_ROWS
    return min(CACHED_BYTES // size, CACHED_ROWS) if size <= MAX_ROW_BYTES else 0


def first_bucket(row: Expr, shift: Expr, multiplier: Expr | int = _GOLDEN_RATIO) -> Expr:
    return ((row * multiplier).view(dtypes.uint64) >> shift.view(dtypes.uint64)).view(dtypes.int64)


def _sum_bytes(dim: int, dtype: DType) -> int:
    return 1 << (dim * dtypes.computed_in(dtype).itemsize - 1).bit_length()


class Sums(Record):
    """A hash table of gradient sums, numbered 1 to `count` as their rows first occur. An empty bucket holds 0."""

    table = Field()
    buckets = Field()
    rows = Field()
    totals = Field()
    count = Field()
    bits = Field()  # a row's first bucket is the top `bits` bits of `row * multiplier`
    multiplier = Field()

    @staticmethod
    def start(k: Kernel, table: TableRecord, workspace: Expr, ids: Expr) -> "Sums":
        """Make an empty table in `workspace`, with room for the rows of `ids` ids."""
        row_bits, rows = 63 - table.term_bits, workspace + (2 << _BUCKET_BITS)
        bits = k.min(k.min(k.bit_length(4 * ids), row_bits), _BUCKET_BITS)
        multiplier = (bits == row_bits).where(1 << 64 - bits, _GOLDEN_RATIO)  # a small table has a bucket for each row
        k.call_c("memset", workspace, 0, 2 << bits)
        return Sums.on_stack(
            k,
            table=table.address,
            buckets=workspace,
            rows=rows,
            totals=workspace + _TOTALS,
            count=0,
            bits=bits,
            multiplier=multiplier,
        )

    def vectors(self, dim: int, dtype: DType) -> Rows:
        return Rows(self.k, self.totals, _sum_bytes(dim, dtype), dtypes.computed_in(dtype))


@kernel
def accumulate(k: Kernel, chunk_address: Expr, sums_address: Expr, *, source: Source) -> None:
    """Add a chunk's terms to the sums."""
    chunk, sums = Chunk(k, chunk_address), Sums(k, sums_address)
    walk = TermWalk(k, chunk, source)
    buckets, rows, totals = Array(k, sums.buckets, uint16), Array(k, sums.rows), sums.vectors(source.dim, source.dtype)
    multiplier, shift, mask = sums.multiplier, 64 - sums.bits, (1 << sums.bits) - 1
    unused = k.variable(sums.count + 1)

    def sum_in(bucket: Expr) -> Expr:
        number = k.word(buckets[bucket])
        return (number == 0).where(unused.value, number)

    with walk.bags() as bag:
        for columns in k.tiles(source.dim, source.dtype):
            walk.gradients[bag.number + rows_ahead(source.dim * source.dtype.itemsize, STREAM_LINES)].prefetch(columns)
        with walk.ids(bag) as (row, term):
            # Prepare the next free sum for every id, because a branch on whether the row is new is unpredictable.
            rows[unused.value] = row
            for columns in k.tiles(source.dim, source.dtype):
                totals[unused.value][columns] = 0
            bucket = k.variable(first_bucket(row, shift, multiplier))
            number = k.variable(sum_in(bucket.value))
            with k.while_(lambda: rows[number.value] != row):
                bucket.value = bucket.value + 1 & mask
                number.value = sum_in(bucket.value)
            buckets[bucket.value] = number.value.astype(uint16)
            unused.value += k.word(number.value == unused.value)
            total = totals[number.value]
            for columns in k.tiles(source.dim, source.dtype):
                total[columns] = k.multiply_add(term.gradient[columns], term.scale, total[columns])
    sums.count = unused.value - 1


@kernel
def apply(
    k: Kernel, address: Expr, rates: Expr, counts: Expr, *, layout: Layout, rule: Rule | Norm, dtype: DType
) -> None:
    """Run the rule on each sum's row."""
    sums = Sums(k, address)
    stepper = visitor(k, TableRecord(k, sums.table), layout, rule, rates, counts)
    rows, totals = Array(k, sums.rows) + 1, sums.vectors(layout.dim, dtype)
    with stepper.prefetching(sums.count, rows.__getitem__) as i:
        stepper.step(rows[i], totals[i + 1].load)
