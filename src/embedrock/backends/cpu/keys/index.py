"""The hash table from a key to its row, after Folly's F14.

A bucket is one cache line. It has twelve *ways*, each with a row number and a one-byte tag from the key's hash, and it
counts the keys that overflowed into the next bucket. A search ends where that count is 0, so removing a key needs no
tombstone.
"""

from embedrock.backends.cpu.keys.records import Counters, Entry, MapRecord
from embedrock.backends.cpu.llvm import CACHE_LINE, Array, Columns, Expr, Kernel, kernel
from embedrock.backends.cpu.llvm.kernel import Variable
from embedrock.backends.cpu.llvm.lanes import bit_mask, lowest_bit
from embedrock.dtypes import int32, int64, uint8, uint64

WAYS = 12
ROWS_AT = 16
LOAD = 7  # keys for each bucket when the table is full: 9.1 bytes a key, and under 1% of them overflow
ABSENT = -1
AHEAD = 128  # the prefetch distance; it is long because most keys of a skewed batch are cached, and pass quickly
SPLITMIX_STEP, SPLITMIX_ROUNDS = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


class Bucket:
    def __init__(self, k: Kernel, address: Expr) -> None:
        self.address, self.tags = address, Array(k, address, uint8)
        self.overflows, self.rows = Array(k, address + WAYS, int32), Array(k, address + ROWS_AT, int32)

    def ways_with(self, tag: Expr | int) -> Expr:
        """Return a bit mask of the ways that have this tag. A free way has tag 0."""
        return bit_mask(self.tags[Columns(0, 16)] == tag) & (1 << WAYS) - 1


def mixed(x: Expr) -> Expr:
    bits = x.view(uint64)
    for shift, factor in SPLITMIX_ROUNDS:
        bits = (bits ^ bits >> shift) * factor
    return (bits ^ bits >> 31).view(int64)


def scale(hash: Expr, count: Expr) -> Expr:
    """Map the upper half of a hash to a number below `count`."""
    return ((hash.view(uint64) >> 32) * (count & 0xFFFFFFFF).view(uint64) >> 32).view(int64)


class Index:
    def __init__(self, k: Kernel, map: MapRecord) -> None:
        self.k, self._entries, self._offset = k, map.entries, map.offset
        self._buckets, self._count = map.buckets, map.bucket_count

    def entry(self, row: Expr) -> Entry:
        return Entry.at(self.k, self._entries, row)

    def hash(self, key: Expr) -> Expr:
        """Hash a key as `random_bits` does. Every bit of the key affects every bit, so no pattern of keys is slow."""
        return mixed(key + self._offset)

    def home(self, hash: Expr) -> Expr:
        """Return the address of the first bucket to try."""
        return scale(hash, self._count) * CACHE_LINE + self._buckets

    def tag(self, hash: Expr) -> Expr:
        return self.k.max(hash.astype(uint8), 1)

    def prefetch(self, address: Expr) -> None:
        Array(self.k, address).prefetch(Columns(0, 1), level=2)

    def find(self, key: Expr) -> Expr:
        """Return the key's row, or ABSENT."""
        k, hash = self.k, self.hash(key)
        address, found, left = k.variable(self.home(hash)), k.variable(ABSENT), k.variable(self._count)
        with k.while_(lambda: (left.value > 0) & (found.value == ABSENT)):  # all buckets may have overflowed
            bucket = Bucket(k, address.value)
            ways = k.variable(bucket.ways_with(self.tag(hash)))
            with k.while_(lambda: ways.value != 0):
                row = k.word(bucket.rows[lowest_bit(ways.value)])
                found.value = (self.entry(row).key == key).where(row, found.value)
                ways.value &= ways.value - 1
            left.value = (bucket.overflows[0] == 0).where(0, left.value - 1)
            address.value = self._after(bucket)
        return found.value

    def insert(self, hash: Expr, row: Expr) -> None:
        k, address = self.k, self.k.variable(self.home(hash))
        with k.while_(lambda: Bucket(k, address.value).ways_with(0) == 0):
            self._pass_over(address, 1)
        bucket = Bucket(k, address.value)
        way = lowest_bit(bucket.ways_with(0))
        bucket.tags[way], bucket.rows[way] = self.tag(hash), row.astype(int32)

    def remove(self, row: Expr) -> None:
        k, hash = self.k, self.hash(self.entry(row).key)
        address = k.variable(self.home(hash))

        def ways() -> Expr:
            bucket = Bucket(k, address.value)
            return bucket.ways_with(self.tag(hash)) & bit_mask(bucket.rows[Columns(0, WAYS)] == row.astype(int32))

        with k.while_(lambda: ways() == 0):
            self._pass_over(address, -1)
        Bucket(k, address.value).tags[lowest_bit(ways())] = 0

    def _pass_over(self, address: Variable, change: int) -> None:
        bucket = Bucket(self.k, address.value)
        bucket.overflows[0] += change
        address.value = self._after(bucket)

    def _after(self, bucket: Bucket) -> Expr:
        following = bucket.address + CACHE_LINE
        return (following == self._buckets + self._count * CACHE_LINE).where(self._buckets, following)


@kernel
def rebuild(k: Kernel, address: Expr) -> None:
    """Insert every key that has a row into an empty index."""
    map = MapRecord(k, address)
    index, held = Index(k, map), Counters(k, map.counters).held
    with k.loop(0, held) as row:
        index.prefetch(index.home(index.hash(index.entry(k.min(row + AHEAD, held - 1)).key)))
        index.insert(index.hash(index.entry(row).key), row)
