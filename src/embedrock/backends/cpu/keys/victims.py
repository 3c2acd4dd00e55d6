"""Finds the row to evict, which is exactly the one with the lowest usage. Using a key costs nothing here.

Each node of a tree holds a lower bound on the usages below it. Using a key only raises its usage, so the bounds stay
valid. A search follows the lowest bound down to a block of rows, and corrects the bound if it is stale. Ties go to the
first row, so the victim does not depend on how stale the tree was, and the tree need not be saved.
"""

import numpy as np

from embedrock.backends.cpu import buffers
from embedrock.backends.cpu.keys.records import Entry, MapRecord
from embedrock.backends.cpu.llvm import Array, Columns, Expr, Kernel
from embedrock.backends.cpu.llvm.lanes import bit_mask, lowest_bit
from embedrock.backends.keys import CLOCK_BITS
from embedrock.dtypes import int64

LEAF_ROWS = 16
FAN_OUT = 8  # one cache line
NEVER = 2**63 - 1


def level_sizes(capacity: int) -> list[int]:
    sizes = [-(-capacity // LEAF_ROWS)]
    while sizes[-1] > 1:
        sizes.append(-(-sizes[-1] // FAN_OUT))
    return sizes


def new_level(size: int) -> np.ndarray:
    level = buffers.zeros((size + FAN_OUT,), int64)
    level[size:] = NEVER
    return level


class Victims:
    def __init__(self, k: Kernel, map: MapRecord, now: Expr) -> None:
        self._k, self._now, self._entries, self._capacity = k, now, map.entries, map.capacity
        self._levels, self._depth = Array(k, map.levels), map.depth

    def next(self) -> Expr:
        """Return the next row to evict, among those that this batch does not use. There must be one.

        After the last eviction, call `release` for every row that the batch uses.
        """
        k, victim = self._k, self._k.variable(-1)
        with k.while_(lambda: victim.value < 0):
            bound, node = self._level(self._depth - 1)[0], k.variable(0)
            with k.loop(1, self._depth) as down:
                children = self._children(self._depth - down, node.value)
                node.value = node.value * FAN_OUT + lowest_bit(bit_mask(children == bound))
            row, lowest, second = self._scan(node.value)
            victim.value = (lowest == bound).where(row, -1)
            self._level(0)[node.value] = (lowest == bound).where(second, lowest)
            with k.loop(1, self._depth) as level:
                node.value //= FAN_OUT
                self._level(level)[node.value] = self._children(level, node.value).reduce(k.min)
        return victim.value

    def release(self, row: Expr) -> None:
        """Put a row that this batch uses back into the tree's bounds, from which `next` may have left it out."""
        k, usage = self._k, Entry.at(self._k, self._entries, row).usage
        node = k.variable(row // LEAF_ROWS)
        with k.loop(0, self._depth) as level:
            with k.when(self._level(level)[node.value] <= usage):
                k.break_()
            self._level(level)[node.value] = usage
            node.value //= FAN_OUT

    def _scan(self, leaf: Expr) -> tuple[Expr, Expr, Expr]:
        """Scan a block of rows. Return the first row with the lowest usage, that usage, and the second lowest usage."""
        k = self._k
        best, lowest, second = k.variable(0), k.variable(NEVER), k.variable(NEVER)
        with k.loop(leaf * LEAF_ROWS, k.min((leaf + 1) * LEAF_ROWS, self._capacity)) as row:
            usage = Entry.at(k, self._entries, row).usage
            usage = (usage & (1 << CLOCK_BITS) - 1 == self._now).where(NEVER, usage)
            best.value = (usage < lowest.value).where(row, best.value)
            second.value = k.min(second.value, k.max(lowest.value, usage))
            lowest.value = k.min(lowest.value, usage)
        return best.value, lowest.value, second.value

    def _level(self, level: Expr | int) -> Array:
        return Array(self._k, self._levels[level])

    def _children(self, level: Expr, node: Expr) -> Expr:
        return self._level(level - 1)[Columns(node * FAN_OUT, FAN_OUT)]
