"""Raw keys: the state of a map from int64 to rows, and the stage that puts it in front of a back end's plan."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from embedrock import lazy
from embedrock.backends.protocol import Bags, Buffer, Host, Plan, RejectedBags, Route, TableBuffers, split
from embedrock.backends.rule import Rule
from embedrock.dtypes import DType, float32, int32, int64, uint32
from embedrock.errors import InvalidArgumentError
from embedrock.risc.random import random_bits

Eviction: TypeAlias = Literal["lru", "lfu"] | None

# All of these are part of the stored format.
CLOCK_BITS = 40  # a key's usage is `uses << CLOCK_BITS | the update that last saw it`, and the lowest is evicted
MAX_USES = 2**22
LINE = 16  # words of the waiting room that a key may be in
COUNTERS = ("clock", "held", "admitted", "evicted")

MAX_CAPACITY = 2**31 - 3  # rows are int32, and a table has two to spare
MAX_MIN_COUNT = 2**16 - 1  # leaves a waiting key 16 bits of fingerprint


def key_hashes(keys: np.ndarray, salt: int) -> np.ndarray:
    return np.asarray(random_bits(keys, np.int64(salt))).view(int64)


def holder_of(hash: Any, holders: Any) -> Any:
    """Return which of a split table's ranks has the key with this hash.

    It goes by bits that play no part in finding the key there, and that a waiting key's word keeps.
    """
    return (hash >> 16 & 0xFFFF) * holders >> 16


@dataclass(frozen=True)
class KeyPolicy:
    table: str
    capacity: int
    min_count: int
    evict: Eviction
    salt: int
    """For `key_hashes`."""
    holder: int = 0
    holders: int = 1
    """Among how many ranks the table is split. The capacity is this one's."""

    def owns(self, keys: np.ndarray) -> np.ndarray:
        return np.asarray(holder_of(key_hashes(keys, self.salt), self.holders) == self.holder)

    @property
    def waiting_lines(self) -> int:
        """The size of the counter of waiting keys: a quarter more than the capacity, and at least a few batches."""
        return max(self.capacity * 5 // 4 // LINE, 1024) if self.min_count > 1 and self.capacity else 0

    @property
    def state_bytes(self) -> int:
        return 2 * int64.itemsize * self.capacity + LINE * uint32.itemsize * self.waiting_lines

    @property
    def count_mask(self) -> int:
        """The bits of a waiting key's word that count its sightings. The other bits come from its hash."""
        return (1 << self.min_count.bit_length()) - 1

    def overflow(self, held: int, new: int) -> InvalidArgumentError:
        """Build the error for a batch whose `new` keys do not fit beside `held` keys that must stay."""
        table = repr(self.table) + (f" on rank {self.holder}" if self.holders > 1 else "")
        if self.evict is None:
            return InvalidArgumentError(
                f"Table {table} is full: it holds {held:,} keys of its capacity of {self.capacity:,}, and the "
                f'batch brings {new:,} new ones. Raise vocabulary_size, or use DynamicKeys(evict="lru").'
            )
        return InvalidArgumentError(
            f"The batch needs {held + new:,} rows of table {table} at once ({new:,} for new keys), but its "
            f"capacity is {self.capacity:,}. No key of the current batch is evicted, so raise vocabulary_size or use "
            "smaller batches."
        )


class KeyMap(abc.ABC):
    """Maps keys to a table's first `len(self)` rows. The three arrays are its whole state."""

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
        """Rebuild the search index after the arrays were written. The keys must be distinct."""


class Keyed(NamedTuple):
    """The key map of a table with raw keys. The table's last row stands for every unknown key."""

    map: KeyMap
    start: Rule | None
    """Makes a new row, given its key as `row`. Without it, nothing is admitted."""


class Translator(Protocol):
    """Turns keys into rows: an int32 vector for each part of a batch, which is valid until the next call."""

    def find(self, parts: Sequence[Bags]) -> list[np.ndarray]: ...

    def survey(self, parts: Sequence[Bags]) -> list[np.ndarray]:
        """Find the rows for an update without changing anything. Raises if offsets are bad or new keys do not fit."""

    def admit_and_update(
        self, plan: Plan, parts: Sequence[Bags], gradients: Sequence[Buffer], rates: np.ndarray, counts: np.ndarray
    ) -> None:
        """Count the surveyed keys, admit and evict, start the new rows, and complete the rows that `survey` gave.

        Then run the plan's update. On the CPU both are one native call, so a Ctrl-C cannot come between them.
        """


class KeyedBackend(Host, Protocol):
    """A host back end that supports raw keys."""

    def key_map(self, policy: KeyPolicy) -> KeyMap: ...

    def key_map_footprint(self, policy: KeyPolicy) -> int: ...

    def translator(self, routes: Sequence[Route], keyed: Mapping[TableBuffers, Keyed]) -> Translator:
        """Build the translator for these routes, whose ids are int64 keys."""


class KeyedPlan:
    """A `Plan` that first translates the keys of `keyed` tables into rows, and then runs the back end's own plan."""

    def __init__(
        self, backend: KeyedBackend, routes: Sequence[Route], keyed: Mapping[TableBuffers, Keyed], *, update: bool
    ) -> None:
        self._backend, self._keyed = backend, keyed
        self._parts = sorted({route.part for route in routes if route.table in keyed})
        places = {part: place for place, part in enumerate(self._parts)}
        self._translator = backend.translator(
            [dataclasses.replace(route, part=places[route.part]) for route in routes if route.table in keyed], keyed
        )
        self._by_row_routes = by_rows = [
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

    @property
    def updates(self) -> int:
        return self._plan.updates

    def check(self, parts: Sequence[Bags]) -> None:
        self._surveyed(parts)

    def lookup(self, parts: Sequence[Bags], outs: Sequence[Buffer]) -> np.ndarray | None:
        return self._plan.lookup(self._by_rows(parts, self._translator.find), outs)

    def update(self, parts: Sequence[Bags], gradients: Sequence[Buffer], rates: np.ndarray, counts: np.ndarray) -> None:
        self._translator.admit_and_update(self._plan, self._surveyed(parts), gradients, rates, counts)

    def gradient_norm(self, parts: Sequence[Bags], gradients: Sequence[Buffer], order: float) -> float:
        def number(keys: Sequence[Bags]) -> list[np.ndarray]:  # since new keys have no row yet
            _, numbers = np.unique(np.concatenate([bags.ids for bags in keys]), return_inverse=True)
            return split(numbers.astype(int32), [len(bags.ids) for bags in keys])

        return float(self._numbered_plan.gradient_norm(self._by_rows(parts, number), gradients, order))

    def weight_gradients(self, parts: Sequence[Bags], gradient: Buffer) -> list[Buffer | None]:
        found: list[Any] = self._plan.weight_gradients(self._by_rows(parts, self._translator.find), gradient)
        results = found[len(self._parts) :] or [None] * len(parts)
        for part, own in zip(self._parts, found, strict=False):  # its other features may have plain ids
            results[part] = own if results[part] is None else own + results[part]
        return results

    @lazy.attribute
    def _numbered_plan(self) -> Plan:
        """The plan in which keyed tables have as many rows as there can be keys. A norm never reads them."""
        endless = {
            table: TableBuffers(
                tuple(np.broadcast_to(array[:1], (MAX_CAPACITY, array.shape[1])) for array in table.arrays),
                table.rule and dataclasses.replace(table.rule, every_row=False),
            )
            for table in self._keyed
        }
        routes = [dataclasses.replace(r, table=endless.get(r.table, r.table)) for r in self._by_row_routes]
        return self._backend.plan(routes, float32, update=True)

    def _surveyed(self, parts: Sequence[Bags]) -> list[Bags]:
        """Check the whole batch and translate its keys, so that nothing can fail once a key is admitted."""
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
    """Drop the ids past the end of each sequence. Nothing reads them, so they must not admit or evict a key."""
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
