"""The records that Python and the key map's kernels share."""

from collections.abc import Iterator
from contextlib import contextmanager

from embedrock.backends.cpu.drivers import DriverCall
from embedrock.backends.cpu.llvm import Array, Expr, Field, Record
from embedrock.dtypes import int32


class Counters(Record):
    """The map's counters, in the order of `keys.COUNTERS`."""

    clock = Field()
    held = Field()
    admitted = Field()
    evicted = Field()


class Entry(Record):
    key = Field()
    usage = Field()


class MapRecord(Record):
    stamp = Field()  # a random number that changes whenever a key is added or removed
    entries = Field()
    counters = Field()
    capacity = Field()
    offset = Field()  # added to a key before it is hashed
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
    """The keys of one route, and the rows found for them."""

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
    """The state of one table in a plan."""

    map = Field()
    unknown = Field()  # the row that is used for every key without a row of its own
    spans = Field()
    span_count = Field()
    start = Field()  # the kernel that initializes new rows, or 0 if the plan admits no keys to this table
    arrays = Field()
    key = Field()
    # Set for each call.
    ids = Field()
    misses = Field()
    scratch = Field()
    newcomers = Field()
    new = Field()  # how many newcomers are to be admitted
    staying = Field()  # an upper bound on the keys that cannot be evicted; exact if the batch does not fit

    @contextmanager
    def each_span(self) -> Iterator[tuple[Array, Array, Expr]]:
        """Emit a loop over the table's spans, and yield each one's keys, rows and number of keys."""
        with self.k.loop(0, self.span_count) as number:
            span = Span.at(self.k, self.spans, number)
            yield Array(self.k, span.keys), Array(self.k, span.rows, int32), span.count


class Newcomer(Record):
    """A distinct key of the batch that has no row yet."""

    key = Field()
    hash = Field()
    sightings = Field()
    row = Field()


class Part(Record):
    bags = Field()  # the number of bags of each feature
    id_count = Field()
    keys = Field()  # this and `offsets` hold an array's `id`: see `data_of`
    offsets = Field()
    rows = Field()
    witnesses = Field()


class Call(DriverCall):
    """The driver's argument. A `Part` record for each part of the batch follows it."""

    groups = Field()
    group_count = Field()
    surveys = Field()  # whether it also checks offsets and lists the newcomers, as an update needs
