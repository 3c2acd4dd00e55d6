"""Counts the 64-bit keys of values while a model is fitted, and then finds each key's row in a table."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from embedrock.backends.cpu import buffers
from embedrock.backends.cpu.llvm import Array, Columns, Expr, Function, Kernel, kernel
from embedrock.data.columns.hashing import NO_VALUE
from embedrock.data.parallel import Tasks
from embedrock.dtypes import DType, int32, int64, uint8, uint16, uint32, uint64

MISSING, RARE, FIRST_VALUE = 0, 1, 2
"""Every table starts with a row for missing values, and one that rare and unseen values share."""

Finder = tuple[Function, np.ndarray]
"""A kernel and its first argument. The others are the tokens, where to write their rows, and how many there are."""

FEW_KEYS = 2048  # which take less time than getting the GIL back
_NUMBER_BITS = 31  # rows are int32
_NUMBER_MASK = 2**_NUMBER_BITS - 1
_AHEAD = 24  # keys between a slot's prefetch and its use
_ROOMY_SLOTS = 1 << 16  # up to here a map is kept nearly empty, since each collision is a mispredicted branch


class KeyMap:
    """Numbers keys from 1, in the order of their arrival, and counts them. `NO_VALUE` has the number 0.

    It is a hash table with linear probing. Its first two words are the number of keys, and the shift that takes a key
    to its slot: keys are hashes already. A slot is a key, and then its count above its number.
    """

    def __init__(self, keys: int = 0) -> None:
        self._words = _empty_table(keys)

    @classmethod
    def of(cls, keys: np.ndarray) -> "KeyMap":
        """Number distinct keys in their order."""
        numbered = cls(len(keys))
        with Tasks() as tasks:
            numbered.add(np.ascontiguousarray(keys, np.uint64), np.zeros(len(keys), np.uint8), tasks)
        return numbered

    def __len__(self) -> int:
        return int(self._words[0, 0])

    def add(self, keys: np.ndarray, amounts: np.ndarray, tasks: Tasks) -> np.ndarray:
        """Add an amount to the count of each key, once `tasks` have run. See `numbers_in` for the result."""
        if 4 * (len(self) + len(keys)) > 3 * len(self._words):
            old, self._words = self._words, _empty_table(len(self) + len(keys))
            _move().call(buffers.address_of(self._words), buffers.address_of(old), len(old) - 1)
            self._words[0, 0] = old[0, 0]
        numbers = np.empty(len(keys), np.uint32)
        tasks.add(_add(dtype=amounts.dtype), self._words, keys, amounts, numbers, len(keys))
        return numbers

    def add_counts(self, keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Add the `items` of another map, and return their numbers in this one."""
        with Tasks() as tasks:
            added = self.add(keys, counts, tasks)
        return self.numbers_in(added)

    def numbers_in(self, added: np.ndarray) -> np.ndarray:
        """Return the numbers of the keys of the latest `add`, in as few bytes as all numbers so far fit in."""
        return added.view(np.min_scalar_type(len(self)))[: len(added)]

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return each key's row, as the `finder` does."""
        call = _find().call if len(keys) > FEW_KEYS else _find().call_holding_gil
        call(*map(buffers.address_of, (self._words, keys, rows := np.empty(len(keys), np.int32))), len(keys))
        return rows

    @property
    def finder(self) -> Finder:
        """Finds each key's row in a table whose values have rows in the order of their numbers."""
        return _find(), self._words

    def items(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the keys and their counts, by number."""
        keys, counts = np.zeros(len(self) + 1, np.uint64), np.zeros(len(self) + 1, np.int64)
        _list().call(*map(buffers.address_of, (self._words, keys, counts)), len(self._words) - 1)
        return keys, counts


def _empty_table(keys: int) -> np.ndarray:
    bits = max(2 * keys, min(16 * keys, _ROOMY_SLOTS - 1), 1).bit_length()
    words = buffers.zeros((1 + 2**bits, 2), int64)
    words[0, 1] = 64 - bits
    return words


@contextmanager
def _probing(k: Kernel, table: Expr, keys: Array, count: Expr, stride: int = 1) -> Iterator[tuple[Expr, Expr, Array]]:
    """Loop over keys. Yield each one's index, the key, and its slot, which holds that key or is empty."""
    shift, slots = Array(k, table, uint64)[1], Array(k, table, uint64) + 2
    last = ~k.constant(0, uint64) >> shift
    with k.loop(0, count) as i:
        ahead = keys[k.min(i + _AHEAD, count - 1) * stride]
        Array(k, (slots + 2 * (ahead >> shift)).address, aligned=True).prefetch(Columns(0, 1))
        key = keys[i * stride]
        at = k.variable(key >> shift)
        # One branch: the smaller of these is 0 for the key's own slot, and for an empty one.
        with k.while_(lambda: k.min(slots[2 * at.value] ^ key, slots[2 * at.value]) != 0):
            at.value = at.value + 1 & last
        yield i, key, slots + 2 * at.value


@kernel
def _add(k: Kernel, table: Expr, keys: Expr, amounts: Expr, numbers: Expr, count: Expr, *, dtype: DType) -> None:
    used = k.variable(Array(k, table, uint64)[0])
    with _probing(k, table, Array(k, keys, uint64), count) as (i, key, slot):
        is_new = slot[0] != key
        used.value += is_new.astype(uint64)
        amount = (key == NO_VALUE).where(0, Array(k, amounts, dtype)[i].astype(uint64) << _NUMBER_BITS)
        slot[0], slot[1] = key, (entry := is_new.where(used.value, slot[1]) + amount)
        Array(k, numbers, uint32)[i] = (entry & _NUMBER_MASK).astype(uint32)
    Array(k, table, uint64)[0] = used.value
    for narrow, least in (uint8, 0), (uint16, 2**8):
        with k.when((used.value >= least) & (used.value < 2 ** (8 * narrow.itemsize))):
            for strip, mask in k.strips(0, count, k.target.vector_bytes // 4):
                Array(k, numbers, narrow).store(strip, Array(k, numbers, uint32).load(strip, mask).astype(narrow), mask)


@kernel
def _move(k: Kernel, table: Expr, old: Expr, count: Expr) -> None:
    slots = Array(k, old, uint64) + 2
    with _probing(k, table, slots, count, stride=2) as (i, key, slot):
        slot[0], slot[1] = key, slots[2 * i + 1]


@kernel
def _list(k: Kernel, table: Expr, keys: Expr, counts: Expr, count: Expr) -> None:
    slots = Array(k, table, uint64) + 2
    with k.loop(0, count) as i:
        entry = slots[2 * i + 1]
        Array(k, keys, uint64)[entry & _NUMBER_MASK] = slots[2 * i]
        Array(k, counts, uint64)[entry & _NUMBER_MASK] = entry >> _NUMBER_BITS


@kernel
def _find(k: Kernel, table: Expr, keys: Expr, rows: Expr, count: Expr) -> None:
    with _probing(k, table, Array(k, keys, uint64), count) as (i, key, slot):
        row = (slot[0] == key).where((slot[1] & _NUMBER_MASK).astype(int32) + (FIRST_VALUE - 1), RARE)
        Array(k, rows, int32)[i] = (key == NO_VALUE).where(MISSING, row)
