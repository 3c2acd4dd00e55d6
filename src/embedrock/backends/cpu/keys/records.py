"""What Python and the kernels of the key map tell each other."""

from collections.abc import Iterator
from contextlib import contextmanager

from embedrock.backends.cpu.drivers import DriverCall
from embedrock.backends.cpu.llvm import Array, Expr, Field, Record
from embedrock.dtypes import int32


class Counters(Record):
    """In the order of `keys.COUNTERS`."""

    clock = Field()
    held = Field()
    admitted = Field()
    evicted = Field()


class Entry(Record):
    key = Field()
    usage = Field()


class MapRecord(Record):
    stamp = Field()  # random, and new whenever a key comes or goes
    entries = Field()
    counters = Field()
    capacity = Field()
    offset = Field()  # what the hash adds to a key
    buckets = Field()
    bucket_count = Field()
    waiting = Field()
    waiting_lines = Field()
    min_count = Field()
    count_mask = Field()
    max_uses = Field()
    levels = Field()  # the address of each level of the victims' tree, from the leaves up
    depth = Field()  # 0 if nothing is evicted


class Span(Record):
    """One route's keys, and their rows."""

    group = Field()
    part = Field()
    position = Field()
    offset_bytes = Field()
    # Set for each call.
    keys = Field()
    rows = Field()
    witnesses = Field()
    count = Field()
    offsets = Field()
    bags = Field()


class Group(Record):
    """One table's share of a plan."""

    map = Field()
    unknown = Field()  # the row that stands for every key that is not held
    spans = Field()
    span_count = Field()
    start = Field()  # the kernel that makes new rows, or 0 if the plan admits no keys here
    arrays = Field()
    key = Field()
    # Set for each call.
    ids = Field()
    misses = Field()
    scratch = Field()
    newcomers = Field()
    new = Field()  # how many of them are to be admitted
    staying = Field()  # a bound on the keys that may not be evicted, which is exact if they and the new do not fit

    @contextmanager
    def each_span(self) -> Iterator[tuple[Array, Array, Expr]]:
        """Its keys, their rows and their count."""
        with self.k.loop(0, self.span_count) as number:
            span = Span.at(self.k, self.spans, number)
            yield Array(self.k, span.keys), Array(self.k, span.rows, int32), span.count


class Newcomer(Record):
    """One of a batch's distinct keys that are not held."""

    key = Field()
    hash = Field()
    sightings = Field()
    row = Field()


class Part(Record):
    bags = Field()  # of each feature
    id_count = Field()
    keys = Field()  # this and the next are an array's `id`: see `data_of`
    offsets = Field()
    rows = Field()
    witnesses = Field()


class Call(DriverCall):
    """A `Part` for each part follows it."""

    groups = Field()
    group_count = Field()
    surveys = Field()  # whether it also checks offsets and lists the newcomers, as an update needs
