"""Allocates tables and results: aligned, on huge pages, and recycled to avoid page faults at every step."""

import collections
import contextlib
import ctypes
import math
import mmap
import weakref

import numpy as np

from embedrock.backends.cpu.llvm import CACHE_LINE
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError

HUGE_PAGE = 2 << 20
SMALLEST_MAPPED = 1 << 20  # malloc recycles smaller blocks well enough
LARGEST_RECYCLED = 128 << 20
DATA_OFFSET = object.__basicsize__  # NumPy's C interface puts an array's address right after the object's header
_released: collections.deque[mmap.mmap] = collections.deque(maxlen=8)
_read_word = ctypes.c_int64.from_address


def address_of(array: np.ndarray) -> int:
    """Return `array.ctypes.data`, in a tenth of the time."""
    return _read_word(id(array) + DATA_OFFSET).value


def zeros(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """Allocate zeros that start on a cache line. The pages take memory only once they are written."""
    size = math.prod(shape) * dtype.itemsize
    if size < SMALLEST_MAPPED:
        return _aligned(np.zeros(size + CACHE_LINE, np.uint8), CACHE_LINE, shape, dtype)
    return _aligned(np.frombuffer(_map(size), np.uint8), HUGE_PAGE, shape, dtype)


def empty(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """Allocate an uninitialized array that starts on a cache line. It may reuse the memory of a freed one."""
    size = math.prod(shape) * dtype.itemsize
    if size < SMALLEST_MAPPED:
        return _aligned(np.empty(size + CACHE_LINE, np.uint8), CACHE_LINE, shape, dtype)
    if size > LARGEST_RECYCLED:
        return zeros(shape, dtype)
    mapping = _take_released(size) or _map(size)
    memory = np.frombuffer(mapping, np.uint8)  # every view that the caller makes keeps this alive
    weakref.finalize(memory, _released.append, mapping).atexit = False
    return _aligned(memory, HUGE_PAGE, shape, dtype)


def _take_released(size: int) -> mmap.mmap | None:
    for mapping in reversed(list(_released)):
        if size <= len(mapping) - HUGE_PAGE <= 2 * size:
            with contextlib.suppress(ValueError, IndexError, RuntimeError):  # another thread was quicker
                _released.remove(mapping)
                return mapping
    return None


def _map(size: int) -> mmap.mmap:
    """Map enough to hold `size` bytes from a huge-page boundary.

    Huge pages are requested only where they are filled.
    """
    try:
        mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise InvalidArgumentError(f"Could not allocate {size:,} bytes: {error}.") from None
    with contextlib.suppress(AttributeError, OSError):  # the system has no transparent huge pages
        start = -address_of(np.frombuffer(mapping, np.uint8)) % HUGE_PAGE
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return mapping


def _aligned(memory: np.ndarray, alignment: int, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    return np.ndarray(shape, dtype, memory, -address_of(memory) % alignment)
