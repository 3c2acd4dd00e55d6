"""How Python calls a *driver*: a kernel that does a whole operation, with the pool's threads and scratch memory."""

import array
import threading

from embedrock.backends.cpu import buffers
from embedrock.backends.cpu.llvm import CACHE_LINE, Array, Expr, Field, Function, Kernel, Operand, Record
from embedrock.backends.cpu.pool import current_pool
from embedrock.backends.protocol import RejectedBags
from embedrock.dtypes import int32, int64

# A driver returns one of these, or else the bytes of scratch memory that it lacks.
DONE, REJECTED, DROPPED, FULL = 0, -1, -2, -3


class DriverCall(Record):
    """The start of every driver's argument. A subclass adds its own fields, and lists of records may follow those."""

    pool = Field()
    threads = Field()
    scratch = Field()
    capacity = Field()
    used = Field()

    def allocate(self, size: Operand) -> Expr:
        """Take whole cache lines of scratch memory. If there are too few, the driver returns to ask for more."""
        address = self.scratch + self.used
        self.used += (self.k.word(size) + CACHE_LINE - 1) & -CACHE_LINE
        with self.k.when(self.used > self.capacity):
            self.k.return_(self.used)
        return address

    @property
    def end(self) -> Expr:
        return self.address + self.size()


def data_of(k: Kernel, identity: Expr) -> Expr:
    """The address of an array's elements, or 0 for None, given its `id`. That is cheaper to pass than the address."""
    address = k.variable(0)
    with k.when(identity != id(None)):
        address.value = Array(k, identity + buffers.DATA_OFFSET)[0]
    return address.value


def read_index(k: Kernel, address: Expr, item_bytes: Expr, i: Expr) -> Expr:
    """Element `i` of int32 or int64 ids or offsets. Offsets of 0 bytes are absent, and count up."""
    index = k.variable(i)
    for dtype in (int32, int64):
        with k.when(item_bytes == dtype.itemsize):
            index.value = k.word(Array(k, address, dtype)[i])
    return index.value


class _Scratch(threading.local):
    """A calling thread's working memory, which grows with its largest batch. It lasts until its next driver runs."""

    def __init__(self) -> None:
        self.address = self.size = 0

    def grow(self, size: int) -> None:
        memory = buffers.zeros((2 * size // 8,), int64)
        # In one statement, or a Ctrl-C could leave the address of the memory that this frees.
        self.memory, self.address, self.size = memory, buffers.address_of(memory), memory.nbytes


_scratch = _Scratch()


def drive(driver: Function, words: list[int]) -> int:
    """Call it with `words` after the fields of `DriverCall`.

    Callers list them in the order of their records' fields, because `pack` would cost more than a small lookup.
    """
    pool = current_pool()
    while True:
        call = array.array("q", [pool.address, pool.threads, _scratch.address, _scratch.size, 0, *words])
        status = driver.call(call.buffer_info()[0])
        if status == REJECTED:
            raise RejectedBags
        if status <= 0:
            return status
        _scratch.grow(status)
