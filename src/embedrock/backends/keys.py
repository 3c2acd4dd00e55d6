"""Raw keys: the state of a map from int64 to rows, and the stage that puts it in front of a back end's plan."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from embedrock.backends.protocol import Bags, Buffer, Host, RejectedBags, Route, Table
from embedrock.backends.rule import Rule
from embedrock.dtypes import DType, float32, int32, int64, uint32
from embedrock.errors import InvalidArgumentError

Eviction: TypeAlias = Literal["lru", "lfu"] | None

# All of these are part of the stored format.
CLOCK_BITS = 40  # a key's usage is `uses << CLOCK_BITS | the update that last saw it`, and the lowest is evicted
MAX_USES = 2**22
LINE = 16  # words of the waiting room that a key may be in
COUNTERS = ("clock", "held", "admitted", "evicted")

MAX_CAPACITY = 2**31 - 3  # rows are int32, and a table has two to spare
MAX_MIN_COUNT = 2**16 - 1  # leaves a waiting key 16 bits of fingerprint


@dataclass(frozen=True)
class KeyPolicy:
    table: str
    capacity: int
    min_count: int
    evict: Eviction
    salt: int
    """A key's hash is `random_bits(key, salt)`."""

    @property
    def waiting_lines(self) -> int:
        """Room for a quarter more keys than the table holds, and for a few batches however small it is."""
        return max(self.capacity * 5 // 4 // LINE, 1024) if self.min_count > 1 and self.capacity else 0

    @property
    def state_bytes(self) -> int:
        return 2 * int64.itemsize * self.capacity + LINE * uint32.itemsize * self.waiting_lines

    @property
    def count_mask(self) -> int:
        """A waiting key is one word: its sightings in these bits, and in the others those of its hash."""
        return (1 << self.min_count.bit_length()) - 1

    def overflow(self, held: int, new: int) -> InvalidArgumentError:
        """The error for a batch whose `new` keys do not fit beside `held` keys that must stay."""
        if self.evict is None:
            return InvalidArgumentError(
                f"Table {self.table!r} is full: it holds {held:,} keys of its capacity of {self.capacity:,}, and the "
                f'batch brings {new:,} new ones. Raise vocabulary_size, or use DynamicKeys(evict="lru").'
            )
        return InvalidArgumentError(
            f"The batch needs {held + new:,} rows of table {self.table!r} at once ({new:,} for new keys), but its "
            f"capacity is {self.capacity:,}. No key of the current batch is evicted, so raise vocabulary_size or use "
            "smaller batches."
        )


class KeyMap(abc.ABC):
    """Which key each of a table's first `len(self)` rows belongs to. These arrays are the whole state."""

    def __init__(self, policy: KeyPolicy, zeros: Callable[[int, int, DType], np.ndarray]) -> None:
        self.policy = policy
        self.entries = zeros(policy.capacity, 2, int64)
        """Each row's key and usage."""
        self.waiting = zeros(policy.waiting_lines, LINE, uint32)
        """Keys seen too seldom so far. A line has its latest first, and forgets its last to take in another."""
        self.counters = np.zeros(len(COUNTERS), int64)

    def __len__(self) -> int:
        return int(self.counters[COUNTERS.index("held")])

    @abc.abstractmethod
    def reindex(self) -> None:
        """Call this after writing the arrays. The keys must be distinct."""


class Keyed(NamedTuple):
    """What a table with raw keys adds to a `Table`, whose last row then stands for every unknown key."""

    map: KeyMap
    start: Rule | None
    """Makes a new row, given its key as `row`. Without it, nothing is admitted."""


class Translator(Protocol):
    """Each method takes a call's parts, and returns for each the int32 rows of its keys, until the next call."""

    def find(self, parts: Sequence[Bags]) -> list[np.ndarray]: ...

    def survey(self, parts: Sequence[Bags]) -> list[np.ndarray]:
        """Change nothing, but raise if offsets are out of order or the new keys do not fit."""

    def admit(self) -> None:
        """Count the surveyed keys, admit and evict, start the new rows, and complete the rows that `survey` gave."""


class KeyedBackend(Host, Protocol):
    """What a `Host` has for raw keys."""

    def key_map(self, policy: KeyPolicy) -> KeyMap: ...

    def key_map_footprint(self, policy: KeyPolicy) -> int: ...

    def translator(self, routes: Sequence[Route], keyed: Mapping[Table, Keyed]) -> Translator:
        """For these routes, whose ids are int64 keys."""


class KeyedPlan:
    """A `Plan` for routes of which some read `keyed` tables: it adds to the parts a copy with rows for keys."""

    def __init__(
        self, backend: KeyedBackend, routes: Sequence[Route], keyed: Mapping[Table, Keyed], *, update: bool
    ) -> None:
        self._parts = sorted({route.part for route in routes if route.table in keyed})
        places = {part: place for place, part in enumerate(self._parts)}
        self._translator = backend.translator(
            [dataclasses.replace(route, part=places[route.part]) for route in routes if route.table in keyed], keyed
        )
        by_rows = [
            dataclasses.replace(route, part=places[route.part], format=route.format._replace(ids=int32))
            if route.table in keyed
            else dataclasses.replace(route, part=len(places) + route.part)
            for route in routes
        ]
        self._plan = backend.plan(by_rows, float32, update=update)
        plain = [route for route in routes if route.table not in keyed]
        self._plain = backend.plan(plain, float32, update=update) if plain else None
        self._sequences: dict[int, list[Route]] = {}
        for route in routes:
            if update and route.sequence_length and route.table in keyed:
                self._sequences.setdefault(route.part, []).append(route)

    def check(self, parts: Sequence[Bags]) -> None:
        self._surveyed(parts)

    def lookup(self, parts: Sequence[Bags], outs: Sequence[Buffer]) -> np.ndarray | None:
        return self._plan.lookup(self._by_rows(parts, self._translator.find), outs)

    def update(self, parts: Sequence[Bags], gradients: Sequence[Buffer], rates: np.ndarray, counts: np.ndarray) -> None:
        parts = self._surveyed(parts)
        self._translator.admit()
        self._plan.update(parts, gradients, rates, counts)

    def _surveyed(self, parts: Sequence[Bags]) -> list[Bags]:
        """Everything that can refuse a batch does so here, before any key is admitted."""
        if self._plain:
            self._plain.check(parts)
        return self._by_rows(parts, self._translator.survey)

    def _by_rows(self, parts: Sequence[Bags], translate: Callable[[Sequence[Bags]], list[np.ndarray]]) -> list[Bags]:
        keys = [_cut(parts[n], self._sequences[n]) if n in self._sequences else parts[n] for n in self._parts]
        keys = [bags if bags.ids.dtype == int64 else bags._replace(ids=bags.ids.astype(int64)) for bags in keys]
        pairs = zip(keys, translate(keys), strict=True)
        translated = [Bags(bags.size, rows, bags.offsets, bags.weights) for bags, rows in pairs]
        return [*translated, *parts] if self._plain else translated


def _cut(bags: Bags, sequences: Sequence[Route]) -> Bags:
    """`bags` without the ids past the end of a sequence. Nothing reads them, so they must not admit or evict."""
    size, ids, offsets, _ = bags
    assert offsets is not None
    if (offsets[1:] < offsets[:-1]).any():
        raise RejectedBags
    counts, kept = np.diff(offsets), np.zeros_like(offsets)
    for route in sequences:
        own = counts[route.position * size : (route.position + 1) * size]
        np.minimum(own, route.sequence_length, out=own)
    np.cumsum(counts, out=kept[1:])
    if kept[-1] == len(ids):
        return bags
    return Bags(size, ids[np.repeat((offsets - kept)[:-1], counts) + np.arange(kept[-1])], kept, None)
