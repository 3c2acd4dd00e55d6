"""Strided views of buffers. Reshaping, transposing, slicing and broadcasting change a view and copy nothing."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from embedrock.dtypes import DType
from embedrock.risc.graph import TensorType
from embedrock.risc.ops.layout import Region


@dataclass(eq=False)
class Buffer:
    """Memory whose address is decided later."""

    nbytes: int


@dataclass(frozen=True)
class View:
    """A strided view, with strides and offset in bytes.

    An axis of size 1 has stride 0, so equal layouts compare equal.
    """

    buffer: Buffer
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def new(type: TensorType, buffer: Buffer | None = None) -> View:
        """Make a row-major view of the whole of a buffer, by default a new one."""
        shape, item = type.shape, type.dtype.itemsize
        strides = tuple(0 if size == 1 else math.prod(shape[axis + 1 :]) * item for axis, size in enumerate(shape))
        return View(buffer or Buffer(type.nbytes), type.dtype, shape, strides)

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.strides == View.new(self.type).strides

    @property
    def is_whole(self) -> bool:
        return self.is_contiguous and self.type.nbytes == self.buffer.nbytes

    def broadcast(self, shape: tuple[int, ...]) -> View:
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + self.strides)

    def transpose(self, perm: tuple[int, ...]) -> View:
        return replace(self, shape=tuple(self.shape[i] for i in perm), strides=tuple(self.strides[i] for i in perm))

    def slice(self, region: Region) -> View:
        axes = list(zip(region, self.strides, strict=True))
        return replace(
            self,
            shape=tuple(map(len, region)),
            strides=tuple(stride * positions.step if len(positions) > 1 else 0 for positions, stride in axes),
            offset=self.offset + sum(stride * positions.start for positions, stride in axes),
        )

    def reshape(self, shape: tuple[int, ...]) -> View | None:
        """Return the view in another shape, or None if that would need a copy."""
        if 0 in shape:
            return View.new(TensorType(self.dtype, shape))
        runs = merge_axes([(size, (stride,)) for size, stride in zip(self.shape, self.strides, strict=True)])
        strides, left, stride = [], 1, 0
        for size in reversed(shape):
            if size > 1 and left == 1:
                left, (stride,) = runs.pop()
            if left % size:
                return None
            strides.append(stride if size > 1 else 0)
            left, stride = left // size, stride * size
        return replace(self, shape=shape, strides=tuple(reversed(strides)))

    def split(self, shape: tuple[int, ...]) -> View:
        """Reshape to a shape that `splits` this one, which never needs a copy."""
        view = self.reshape(shape)
        assert view is not None
        return view


def splits(shape: tuple[int, ...], finer: tuple[int, ...]) -> bool:
    """Return whether `finer`, a shape of the same size, only cuts the axes of `shape` into several."""
    coarse, fine = ({math.prod(x[axis:]) for axis in range(len(x) + 1)} for x in (shape, finer))
    return coarse <= fine


Axis = tuple[int, tuple[int, ...]]
"""An axis's size, and the stride of each of several views along it."""


def merge_axes(axes: list[Axis]) -> list[Axis]:
    """Merge neighbouring axes where the same elements are then visited in the same order."""
    merged: list[Axis] = []
    for size, strides in axes:
        if size == 1:
            continue
        if merged and merged[-1][1] == tuple(stride * size for stride in strides):
            size *= merged.pop()[0]
        merged.append((size, strides))
    return merged
