"""Splits work among Triton programs. No size here has been tuned on a GPU, and none changes the order of a sum."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from embedrock.backends.cuda.gpu import INTERPRETED
from embedrock.backends.devices import DeviceArray

TILE = 1024  # elements: eight for each thread of four warps
MAX_COLUMNS = 128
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
    def of(count: int, dim: int = 1, *, whole_rows: bool = False) -> "Tiling":
        """Choose a tiling for up to `count` lanes of `dim` columns."""
        columns = _power_of_two(dim if whole_rows else min(dim, MAX_COLUMNS))
        lanes = min(_power_of_two(count), 2**19 // columns) if FIT_TO_WORK else min(TILE // columns, TILE // 4)
        return Tiling(max(lanes, 1), columns, -(-dim // columns))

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


def vector_of(matrices: Iterable[DeviceArray], columns: Iterable[int] = ()) -> int:
    """Return 4 if all rows of the matrices, cut at any of `columns`, can move four elements at a time, or else 1."""
    places = ((x.tensor.data_ptr() // x.dtype.itemsize, x.tensor.stride(0), x.shape[1]) for x in matrices)
    return 1 if any(count % 4 for count in itertools.chain(columns, *places)) else 4


def _power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
