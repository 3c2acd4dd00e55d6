"""Raw keys as ids: their configuration, the hashing of strings, and the arrays in which a table's keys are stored."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from embedrock import arguments, dtypes
from embedrock.backends.keys import (
    CLOCK_BITS,
    COUNTERS,
    LINE,
    MAX_MIN_COUNT,
    MAX_USES,
    Eviction,
    KeyMap,
    KeyPolicy,
    holder_of,
)
from embedrock.dtypes import int64, uint32, uint64
from embedrock.embedding.batch import AnyBatch, ArrayLike, Batch, Ragged
from embedrock.embedding.inputs import as_array, owner
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import Exchange, gather

KEYS = "keys"
HISTORY = USAGE, WAITING, COUNTS = "keys.usage", "keys.waiting", "keys.counters"
"""The arrays that let a restored table admit and evict exactly as the saved one would have."""


@dataclass(frozen=True, kw_only=True)
class DynamicKeys:
    """Makes a table accept any int64 or string as an id. Its `vocabulary_size` is then how many keys it can hold.

    Args:
        min_count: How often updates must see a key before it gets a row. Until then it looks up as zeros.
        evict: Which key loses its row when the table is full: the least recently used ("lru") or the least often
            used ("lfu"). With None, an update that needs another row raises instead.
    Raises:
        InvalidArgumentError: `min_count` is not from 1 to 65,535, or `evict` is none of these.
    Example:
        >>> keys, sgd = er.DynamicKeys(min_count=2), er.optimizers.SGD()
        >>> users = er.TableConfig("users", vocabulary_size=100, dim=4, optimizer=sgd, keys=keys)
        >>> engine = er.Embedding({"user": er.FeatureConfig(users)})
        >>> engine.apply_gradients({"user": ["anna", "ben", "anna"]}, np.ones((3, 4), np.float32))
        True
        >>> engine.key_counts
        {'users': {'held': 1, 'admitted': 1, 'evicted': 0}}
    """

    min_count: int = 1
    evict: Eviction = "lru"

    def __post_init__(self) -> None:
        arguments.check_field(self, "min_count", arguments.integer, at_least=1, at_most=MAX_MIN_COUNT)
        if self.evict is not None and not (isinstance(self.evict, str) and self.evict in ("lru", "lfu")):
            raise InvalidArgumentError(f"evict must be 'lru', 'lfu' or None, but is {self.evict!r}.")

    @staticmethod
    def hash(strings: ArrayLike) -> np.ndarray:
        """Compute the keys that a table uses for strings: XXH64, with seed 0, of their UTF-8.

        Args:
            strings: A list or vector of strings. Bytes are hashed as they are.
        Returns:
            An int64 key for each.
        Raises:
            InvalidArgumentError: It is a single string, or an item is not a string.
        Example:
            >>> er.DynamicKeys.hash(["anna"]) == engine.retrieve("users")["keys"]
            array([ True])
        """
        from xxhash import xxh64_intdigest

        items: Any = strings
        if hasattr(items, "__array__") and (array := np.asanyarray(items)).ndim == 1:
            items = array.tolist()
        if isinstance(items, str | bytes) or not isinstance(items, Sequence):
            raise InvalidArgumentError(f"strings must come in a list or a vector, not a {type(strings).__name__}.")
        try:
            hashes = np.fromiter(map(xxh64_intdigest, map(str.encode, items)), uint64, len(items))
        except (TypeError, UnicodeError):
            hashes = np.array([xxh64_intdigest(_encoded(i, item)) for i, item in enumerate(items)], uint64)
        return hashes.view(int64)


def _encoded(position: int, item: Any) -> bytes:
    if not isinstance(item, str | bytes):
        raise InvalidArgumentError(f"keys must be all integers or all strings, but position {position} has {item!r}.")
    return item if isinstance(item, bytes) else item.encode(errors="surrogatepass")


def _is_64_bits(key: Any) -> bool:
    return -(2**63) <= key < 2**64 if type(key) is int else isinstance(key, np.integer)


def as_keys(x: Any) -> Any:
    """Convert strings and unsigned integers to int64 keys. Return anything else as it is, for the usual checks."""
    if isinstance(x, list | tuple):
        if x and isinstance(x[0], str | bytes):
            return DynamicKeys.hash(x)
        if all(map(_is_64_bits, x)):  # NumPy would round a mixture of signed and unsigned to float64
            return np.array([int(key) % 2**64 for key in x], uint64).view(int64)
        if any(isinstance(key, str | bytes) for key in x):
            return DynamicKeys.hash(x)
    elif hasattr(x, "__array__") and not isinstance(x, np.ma.MaskedArray):
        try:
            array = np.asarray(x)
        except (TypeError, ValueError, RuntimeError):
            return x
        if array.dtype.kind in "USTO" and array.ndim == 1:
            return as_keys(array.tolist())
        if array.dtype.kind == "u":
            return array.astype(uint64, copy=False).view(int64)
    return x


def with_integer_keys(batch: AnyBatch, keyed: Collection[str]) -> AnyBatch:
    """Apply `as_keys` to the ids of the `keyed` features of a batch."""
    if isinstance(batch, Batch):
        if _is_ready(batch.values) or not isinstance(batch.keys, list | tuple):
            return batch
        all_keyed = all(isinstance(name, str) and name in keyed for name in batch.keys)
        return _converted(None, batch) if all_keyed else batch
    if not isinstance(batch, Mapping):
        return batch
    return {name: _converted(name, x) if name in keyed else x for name, x in batch.items()}


def _is_ready(ids: Any) -> bool:
    return type(ids) is np.ndarray and ids.dtype in dtypes.INDICES


def _converted(feature: str | None, x: Any) -> Any:
    try:
        if isinstance(x, Batch | Ragged):
            return x if _is_ready(x.values) else dataclasses.replace(x, values=as_keys(x.values))
        return x if _is_ready(x) else as_keys(x)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{owner(feature)}: {error}") from None


def read_keys(keys: KeyMap, *, history: bool) -> dict[str, np.ndarray]:
    """Return the arrays that store a key map, as views of its memory."""
    held = keys.entries[: len(keys)]
    return {KEYS: held[:, 0]} | ({USAGE: held[:, 1], WAITING: keys.waiting, COUNTS: keys.counters} if history else {})


def checked_keys(keys: KeyMap, state: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Check that the keys in `state`, and their history if it has one, suit the map, and return those arrays."""
    table, capacity = f"table {keys.policy.table!r}", keys.policy.capacity
    ids = as_array(f"{KEYS!r} of {table}", as_keys(state[KEYS]), dtypes.INDICES)
    if ids.ndim != 1 or len(ids) > capacity:
        raise InvalidArgumentError(
            f"{KEYS!r} of {table} must be a vector of at most {capacity:,} keys, but has shape {list(ids.shape)}."
        )
    ordered = np.sort(ids)
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise InvalidArgumentError(f"{KEYS!r} of {table} has the key {repeated[0]} more than once.")
    if state.keys().isdisjoint(HISTORY):
        return {KEYS: ids}

    history = {name: np.asarray(state.get(name)) for name in HISTORY}
    usage, waiting, counters = history.values()
    expected = [(int64, ids.shape), (keys.waiting.dtype, keys.waiting.shape), (int64, (len(COUNTERS),))]
    if [(array.dtype, array.shape) for array in (usage, waiting, counters)] != expected or not (
        0 <= counters[0] < 1 << CLOCK_BITS
        and counters[1] == len(ids)
        and ((usage >= 0) & (usage >> CLOCK_BITS <= MAX_USES) & (usage % (1 << CLOCK_BITS) <= counters[0])).all()
        and (waiting & keys.policy.count_mask < keys.policy.min_count).all()
    ):
        raise InvalidArgumentError(
            f"{list(HISTORY)} of {table} do not go with its keys, its vocabulary_size or its min_count. "
            "Leave them out to start counting afresh."
        )
    if keys.policy.evict != "lfu":  # counts of uses would outweigh recency
        history[USAGE] = usage % (1 << CLOCK_BITS)
    return {KEYS: ids} | history


def own_part(keys: KeyMap, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Take this rank's keys out of the state of a split table, with all that belongs to them."""
    ids = as_array(f"{KEYS!r} of table {keys.policy.table!r}", as_keys(state[KEYS]), dtypes.INDICES)
    by_key = {name: np.asarray(x) for name, x in {**state, KEYS: ids}.items() if name not in (WAITING, COUNTS)}
    if ids.ndim != 1 or any(x.shape[:1] != ids.shape for x in by_key.values()) or (own := keys.policy.owns(ids)).all():
        return state  # if it is malformed, the usual checks say how
    if own.sum() > keys.policy.capacity:
        raise InvalidArgumentError(
            f"{own.sum():,} keys of table {keys.policy.table!r} belong to rank {keys.policy.holder}, which has room "
            f"for {keys.policy.capacity:,}. Raise vocabulary_size, or use restore(), which sizes the parts to fit."
        )
    part = {name: x[own] for name, x in by_key.items()}
    if state.keys() >= {*HISTORY}:
        part |= regrouped_history(keys.policy, part[USAGE], [np.asarray(state[WAITING])], np.atleast_2d(state[COUNTS]))
    return part


def check_none_lost(table: str, given: Any, kept: np.ndarray, exchange: Exchange) -> None:
    """Check that each rank was given its own keys of a split table, or all of them. Sums stand for the sets."""
    sums = gather(exchange, [int(np.asarray(keys).astype(uint64).sum()) for keys in (as_keys(given), kept)])
    if any(own not in (mine, sum(mine for _, mine in sums) % 2**64) for own, mine in sums):
        raise InvalidArgumentError(
            f"Some keys of table {table!r} were not given to the rank that they belong to, which depends on the seed "
            "and on the number of ranks. Give every rank the whole table, or use save() and restore()."
        )


def regrouped_history(
    policy: KeyPolicy, usage: np.ndarray, rooms: Iterable[np.ndarray], counters: np.ndarray
) -> dict[str, np.ndarray]:
    """Make one rank's history from the waiting keys and the counters of another number of ranks.

    A waiting key's line tells only roughly what its hash is, so it goes into every new line that it may belong to.
    """
    waiting, lines = np.zeros((policy.waiting_lines, LINE), uint32), policy.waiting_lines
    found = [np.empty((3, 0), int64)]
    for room in rooms:
        old, ages = np.nonzero((room != 0) & (holder_of(room.astype(int64), policy.holders) == policy.holder))
        first, last = old * lines // len(room), ((old + 1) * lines - 1) // len(room)
        for step in range(-(-lines // max(len(room), 1)) + 1):
            found.append(np.array([first + step, ages, room[old, ages]])[:, first + step <= last])
    line, age, word = np.concatenate(found, axis=1)
    by_count = np.argsort(-(word & policy.count_mask), kind="stable")
    kept = by_count[np.unique((line << 32 | word & ~policy.count_mask)[by_count], return_index=True)[1]]
    kept = kept[np.lexsort((age[kept], line[kept]))]
    way = np.arange(len(kept)) - np.searchsorted(line[kept], line[kept])
    waiting[line[kept][way < LINE], way[way < LINE]] = word[kept][way < LINE]
    clock, evicted = counters[:, 0].max(), 0 if policy.holder else counters[:, 3].sum()
    return {USAGE: usage, WAITING: waiting, COUNTS: np.array([clock, len(usage), len(usage) + evicted, evicted])}


def write_keys(keys: KeyMap, arrays: Mapping[str, np.ndarray]) -> None:
    """Replace all keys with what `checked_keys` returned."""
    count = len(arrays[KEYS])
    keys.entries[:count, 0], keys.entries[:count, 1] = arrays[KEYS], arrays.get(USAGE, 0)
    keys.waiting[:], keys.counters[:] = arrays.get(WAITING, 0), arrays.get(COUNTS, (0, count, count, 0))
    keys.reindex()
