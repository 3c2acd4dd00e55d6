"""Splits work among Triton programs. No size here has been tuned on a GPU, and none changes the order of a sum."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from embedrock.backends.cuda.gpu import INTERPRETED
from embedrock.backends.cuda.kernels.chunks import CHUNK
from embedrock.backends.devices import DeviceArray

TILE = 1024  # elements: eight for each thread of four warps
MAX_COLUMNS = 128
MAX_LANES = 64  # rows in a tile. With one for each of the 128 threads, Triton would move ids between them at every step
MAX_PROGRAMS = 16_384  # for a kernel whose programs loop; enough to fill any GPU several times
UNROLL = 4
FIT_TO_WORK = INTERPRETED
"""Whether tiles grow to fit the work. The interpreter pays per operation, at any width, and compiles nothing."""


class Tiling(NamedTuple):
    lanes: int
    columns: int
    tiles: int
    """How many programs a row is spread over."""

    @staticmethod
    def of(count: int, dim: int = 0, *, whole_rows: bool = False) -> "Tiling":
        """Choose a tiling for up to `count` lanes of `dim` columns, or of single numbers."""
        return _tiling(_power_of_two(count) if FIT_TO_WORK else None, dim, whole_rows)

    @staticmethod
    def of_chunks(count: int, width: int) -> "Tiling":
        """Choose a tiling in which a lane holds a chunk's terms, and later some of `width` columns."""
        return Tiling(Tiling.of(count, CHUNK.value).lanes, *Tiling.of(1, width)[1:])

    @property
    def width(self) -> int:
        return self.tiles * self.columns

    @property
    def constants(self) -> dict[str, int]:
        warps = max(4, min(self.columns // 256, 16))
        return {"LANES": self.lanes, "COLUMNS": self.columns, "TILES": self.tiles, "num_warps": warps}

    def grid(self, count: int, records: int) -> tuple[int, int]:
        return -(-count // self.lanes) * self.tiles, records

    def looping_grid(self, count: int, records: int) -> tuple[int, int]:
        """Return a grid for when only the device knows how the work divides: any record may have all `count` lanes."""
        return self.grid(min(max(count, 1), max(MAX_PROGRAMS // min(records, 128), 1) * self.lanes), records)


@functools.lru_cache(1024)
def _tiling(fitted: int | None, dim: int, whole_rows: bool) -> Tiling:
    columns = _power_of_two(dim if whole_rows else min(dim, MAX_COLUMNS))
    lanes = min(fitted, 2**19 // columns) if fitted else min(TILE // columns, MAX_LANES if dim else TILE // 4)
    return Tiling(max(lanes, 1), columns, max(-(-dim // columns), 1))


def vector_of(matrices: Iterable[DeviceArray], columns: Iterable[int] = ()) -> int:
    """Return 4 if all rows of the matrices, cut at any of `columns`, can move four elements at a time, or else 1."""
    divisor = math.gcd(*columns)
    for x in matrices:
        divisor = math.gcd(divisor, x.tensor.data_ptr() // x.dtype.itemsize, x.tensor.stride(0), x.shape[1])
    return 1 if divisor % 4 else 4


def _power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
