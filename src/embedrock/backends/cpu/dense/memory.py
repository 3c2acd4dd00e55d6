"""Decides which buffers share memory: new values with their variables, and temporaries with one another."""

import bisect
import weakref
from collections.abc import Container, Sequence
from typing import ClassVar

import numpy as np

from embedrock.backends.cpu import buffers
from embedrock.backends.cpu.dense.steps import Library, Native, Step, buffers_of
from embedrock.backends.cpu.dense.views import Buffer
from embedrock.backends.cpu.llvm import CACHE_LINE


class Lifetimes:
    """Records the first and the last step that touch each buffer."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self.last = {buffer: number for number, step in enumerate(steps) for buffer in buffers_of(step)}
        self.first = {
            buffer: number for number, step in reversed(list(enumerate(steps))) for buffer in buffers_of(step)
        }
        self._last_fallible = max((n for n, step in enumerate(steps) if isinstance(step, Library)), default=-1)

    def may_follow(self, old: Buffer, new: Buffer) -> bool:
        """Return whether `new` can reuse the memory of `old`."""
        step = self._steps[born := self.first[new]]
        if self.last.get(old) == born:
            return isinstance(step, Native) and step.may_overwrite(old, new)
        return self.last.get(old, -1) < born

    def may_update(self, variable: Buffer, new: Buffer) -> bool:
        """Return whether `new` can be written straight into `variable`. No step that may raise can come after that."""
        return new not in self.first or (self.first[new] > self._last_fallible and self.may_follow(variable, new))


def pack(steps: Sequence[Step], placed: Container[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Give each buffer that is not yet placed an offset in the scratch memory.

    Return the offsets and the total size.
    """
    lifetimes, heap = Lifetimes(steps), _Heap()
    offsets: dict[Buffer, int] = {}
    for number, step in enumerate(steps):
        touched = [buffer for buffer in dict.fromkeys(buffers_of(step)) if buffer not in placed]
        dying = [buffer for buffer in touched if lifetimes.last[buffer] == number]
        for new in touched:
            if new not in offsets:
                alike = (old for old in dying if old.nbytes == new.nbytes and lifetimes.first[old] < number)
                if old := next((old for old in alike if lifetimes.may_follow(old, new)), None):
                    dying.remove(old)
                offsets[new] = offsets[old] if old else heap.allocate(_padded(new))
        for buffer in dying:
            heap.free(offsets[buffer], _padded(buffer))
    return offsets, heap.size


def _padded(buffer: Buffer) -> int:
    return buffer.nbytes + -buffer.nbytes % CACHE_LINE + CACHE_LINE


class _Heap:
    """A first-fit allocator of offsets, which merges neighbouring holes."""

    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []

    def allocate(self, size: int) -> int:
        for i, (start, stop) in enumerate(self._holes):
            if start + size <= stop or stop == self.size:
                self._holes[i : i + 1] = [(start + size, stop)] if start + size < stop else []
                self.size = max(self.size, start + size)
                return start
        self.size += size
        return self.size - size

    def free(self, start: int, size: int) -> None:
        stop, i = start + size, bisect.bisect(self._holes, (start, 0))
        if i < len(self._holes) and self._holes[i][0] == stop:
            stop = self._holes.pop(i)[1]
        if i and self._holes[i - 1][1] == start:
            i -= 1
            start = self._holes.pop(i)[0]
        self._holes.insert(i, (start, stop))


class Scratch:
    """A pool of scratch blocks of one size, each lent to one run at a time.

    Programs of similar size share a pool, which is freed with the last of them.
    """

    _by_size: ClassVar[weakref.WeakValueDictionary[int, "Scratch"]] = weakref.WeakValueDictionary()

    def __init__(self, size: int) -> None:
        self._size = size
        self._idle: list[np.ndarray] = []

    @classmethod
    def of_at_least(cls, size: int) -> "Scratch":
        size = 1 << size.bit_length()  # pages that are never touched cost nothing
        return cls._by_size.setdefault(size, cls(size))

    def take(self) -> np.ndarray:
        try:
            return self._idle.pop()
        except IndexError:
            return buffers.zeros((self._size,), np.dtype(np.uint8))

    def give_back(self, block: np.ndarray) -> None:
        self._idle.append(block)
