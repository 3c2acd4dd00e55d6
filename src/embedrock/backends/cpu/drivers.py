"""How Python calls a *driver*: a kernel that does a whole operation, with the pool's threads and scratch memory."""

import array
import threading
from collections.abc import Sequence

from embedrock.backends.cpu import buffers
from embedrock.backends.cpu.llvm import CACHE_LINE, Array, Expr, Field, Function, Kernel, Operand, Record, cold_kernel
from embedrock.backends.cpu.pool import Pool, current_pool
from embedrock.backends.protocol import RejectedBags
from embedrock.dtypes import int32, int64

# A driver returns one of these, or else the number of bytes of scratch memory that it needs.
DONE, REJECTED, DROPPED, FULL = 0, -1, -2, -3


class DriverCall(Record):
    """The first fields of every driver's argument. A subclass adds its own, and arrays of records may follow them."""

    pool = Field()
    threads = Field()
    scratch = Field()
    capacity = Field()
    used = Field()

    def allocate(self, size: Operand) -> Expr:
        """Allocate whole cache lines of scratch memory.

        If there are too few, the driver returns the size that it needs.
        """
        address = self.scratch + self.used
        self.used += (self.k.word(size) + CACHE_LINE - 1) & -CACHE_LINE
        with self.k.when(self.used > self.capacity):
            self.k.return_(self.used)
        return address

    @property
    def end(self) -> Expr:
        return self.address + self.size()


def data_of(k: Kernel, identity: Expr) -> Expr:
    """Return the address of an array's elements, or 0 for None, given its `id`, which Python gets faster than the
    address.
    """
    address = k.variable(0)
    with k.when(identity != id(None)):
        address.value = Array(k, identity + buffers.DATA_OFFSET)[0]
    return address.value


def read_index(k: Kernel, address: Expr, item_bytes: Expr, i: Expr) -> Expr:
    """Read element `i` of int32 or int64 ids or offsets.

    If `item_bytes` is 0 there is no array, and the result is `i`.
    """
    index = k.variable(i)
    for dtype in (int32, int64):
        with k.when(item_bytes == dtype.itemsize):
            index.value = k.word(Array(k, address, dtype)[i])
    return index.value


class Scratch(threading.local):
    """A calling thread's scratch memory, which grows with its largest batch.

    Its contents last until the next driver that uses it.
    """

    def __init__(self) -> None:
        self.address = self.size = 0

    def grow(self, size: int) -> None:
        memory = buffers.zeros((2 * size // 8,), int64)
        # Assign all three at once, or a Ctrl-C could leave `address` pointing to freed memory.
        self.memory, self.address, self.size = memory, buffers.address_of(memory), memory.nbytes


_scratch = Scratch()


def drive(
    driver: Function, words: list[int], pool: Pool | None = None, then: Sequence[int] = (), scratch: Scratch = _scratch
) -> int:
    """Call a driver with `words` after the fields of `DriverCall`, growing the scratch memory until it is enough.

    Callers list them in the order of their records' fields, because `pack` would cost more than a small lookup.
    `then` is the address of a kernel and its four arguments. It runs once the driver is done, in the same call.
    """
    pool = pool or current_pool()
    while True:
        call = array.array("q", [pool.address, pool.threads, scratch.address, scratch.size, 0, *words])
        address = call.buffer_info()[0]
        status = _drive_then().call(driver.address, address, *then) if then else driver.call(address)
        if status == REJECTED:
            raise RejectedBags
        if status <= 0:
            return status
        scratch.grow(status)


@cold_kernel
def _drive_then(k: Kernel, driver: Expr, call: Expr, function: Expr, a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
    with k.when((status := k.call(driver, call)) == DONE):
        k.call(function, a, b, c, d)
    return status
