"""Maps the 64-bit keys of values to numbers: to their counts while a model is fitted, and then to their rows."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from embedrock.backends.cpu import buffers
from embedrock.backends.cpu.llvm import Array, Columns, Expr, Kernel, kernel
from embedrock.data.columns.hashing import NO_VALUE
from embedrock.data.parallel import Tasks
from embedrock.dtypes import int32, int64, uint64

MISSING, RARE, FIRST_VALUE = 0, 1, 2
"""Every table starts with a row for missing values, and one that rare and unseen values share."""

_AHEAD = 24  # keys between a slot's prefetch and its use
_ROOMY_SLOTS = 1 << 16  # up to here a map is kept nearly empty, since each collision is a mispredicted branch


class KeyMap:
    """A hash table with linear probing. Each slot is a key and its number, and `NO_VALUE` marks an empty one.

    Its first words are the number of keys, and the shift that takes a key to its slot: keys are hashes already.
    """

    def __init__(self, keys: int = 0) -> None:
        bits = max(2 * keys, min(16 * keys, _ROOMY_SLOTS - 1), 1).bit_length()
        self._words = buffers.zeros((1 + 2**bits, 2), int64)
        self._words[0, 1] = 64 - bits

    def add(self, keys: np.ndarray, amounts: np.ndarray, tasks: Tasks) -> None:
        """Add an int64 amount to the number of each key. A key whose amount is 0 is not entered."""
        used, slots = int(self._words[0, 0]), self._words[1:]
        if 4 * (used + len(keys)) > 3 * len(slots):
            self._words = KeyMap(used + len(keys))._words  # noqa: SLF001
            _add().call(*map(buffers.address_of, (self._words, slots, slots[:, 1])), len(slots), 2)
        tasks.add(_add(), self._words, keys, amounts, len(keys), 1)

    def find(self, keys: np.ndarray, rows: np.ndarray, tasks: Tasks) -> None:
        """Write the number of each key to `rows`: `RARE` if it has none, and `MISSING` for `NO_VALUE`."""
        tasks.add(_find(), self._words, keys, rows, len(keys))

    def items(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the keys and their numbers, in no particular order."""
        slots = self._words[1:]
        filled = slots.take(np.flatnonzero(slots[:, 0] != NO_VALUE), axis=0)
        return filled[:, 0].view(np.uint64), filled[:, 1]


@contextmanager
def _probing(k: Kernel, table: Expr, keys: Expr, count: Expr, stride: Expr | int) -> Iterator[tuple[Expr, Expr, Array]]:
    """Loop over keys. Yield each one's index, the key, and its slot, which holds that key or is empty."""
    words, source = Array(k, table, uint64), Array(k, keys, uint64)
    shift, slots = words[1], words + 2
    last = ~k.constant(0, uint64) >> shift
    with k.loop(0, count) as i:
        ahead = source[k.min(i + _AHEAD, count - 1) * stride]
        (slots + 2 * (ahead >> shift)).prefetch(Columns(0, 1))
        key = source[i * stride]
        at = k.variable(key >> shift)
        with k.while_(lambda: (slots[2 * at.value] != key) & (slots[2 * at.value] != NO_VALUE)):
            at.value = at.value + 1 & last
        yield i * stride, key, slots + 2 * at.value


@kernel
def _add(k: Kernel, table: Expr, keys: Expr, amounts: Expr, count: Expr, stride: Expr) -> None:
    used = k.variable(Array(k, table)[0])
    with _probing(k, table, keys, count, stride) as (i, key, slot):
        amount = (key == NO_VALUE).where(0, Array(k, amounts, uint64)[i])
        is_new = (amount != 0) & (slot[0] == NO_VALUE)
        used.value += k.word(is_new)
        slot[0] |= is_new.where(key, 0)
        slot[1] += amount
    Array(k, table)[0] = used.value


@kernel
def _find(k: Kernel, table: Expr, keys: Expr, rows: Expr, count: Expr) -> None:
    with _probing(k, table, keys, count, 1) as (i, key, slot):
        Array(k, rows, int32)[i] = (slot[0] == key).where(slot[1].astype(int32), RARE)
