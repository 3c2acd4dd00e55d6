"""Ops that move elements without changing them."""

import itertools
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from embedrock import dtypes
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Op, TensorType, Value, as_value
from embedrock.risc.ops.elementwise import Select
from embedrock.risc.ops.structure import Broadcast, unbroadcast

Region: TypeAlias = tuple[range, ...]
"""The positions chosen along each axis, all within it. A step may be negative."""


def region_along(shape: tuple[int, ...], axis: int, positions: range) -> Region:
    """Return the region that has `positions` along `axis`, and all of every other axis."""
    return tuple(positions if i == axis else range(size) for i, size in enumerate(shape))


def _slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(r.start, None if r.stop < 0 else r.stop, r.step) if r else slice(0) for r in region)


def filled(type: TensorType, fill: float) -> Value:
    """Return a traced array filled with one value. It is a broadcast, so it takes no memory."""
    result: Value = Broadcast(type.shape)(as_value(np.full((), fill, type.dtype)))
    return result


@dataclass(frozen=True)
class Identity(Op):
    """Returns its operand as a new value, so that this use can be told apart from the operand's other uses."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x

    def vjp(self, cotangent: Value, result: Value, x: Value) -> tuple[Value | None]:
        return (cotangent,)


@dataclass(frozen=True)
class StopGradient(Identity):
    """Returns its operand, which differentiation then treats as a constant."""

    def vjp(self, cotangent: Value, result: Value, x: Value) -> tuple[None]:
        return (None,)


@dataclass(frozen=True)
class Iota(Op):
    """Makes an int64 array in which each element is its own row-major position."""

    shape: tuple[int, ...]

    def infer(self) -> TensorType:
        return TensorType(dtypes.int64, self.shape)

    def evaluate(self) -> np.ndarray:
        return np.arange(self.infer().size, dtype=np.int64).reshape(self.shape)


@dataclass(frozen=True)
class Transpose(Op):
    """Permutes the axes: axis `i` of the result is axis `perm[i]` of the operand."""

    perm: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        if sorted(self.perm) != list(range(x.rank)):
            raise InvalidArgumentError(f"transpose: perm {list(self.perm)} must name each axis of {x} once.")
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.perm))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.perm)

    def vjp(self, cotangent: Value, result: Value, x: Value) -> tuple[Value]:
        inverse = tuple(self.perm.index(axis) for axis in range(len(self.perm)))
        return (Transpose(inverse)(cotangent),)


@dataclass(frozen=True)
class Slice(Op):
    """Takes the operand's elements in `region`."""

    region: Region

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, tuple(map(len, self.region)))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x[_slices(self.region)]

    def vjp(self, cotangent: Value, result: Value, x: Value) -> tuple[Value]:
        return (Pad(x.shape, self.region)(cotangent, np.zeros((), x.dtype)),)


@dataclass(frozen=True)
class Pad(Op):
    """Makes an array of `shape` that holds `x` in `region` and the scalar `fill` elsewhere."""

    shape: tuple[int, ...]
    region: Region

    def infer(self, x: TensorType, fill: TensorType) -> TensorType:
        if fill != TensorType(x.dtype, ()):
            raise InvalidArgumentError(f"pad: constant_values must be a {x.dtype.name} scalar, but is {fill}.")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: np.ndarray, fill: np.ndarray) -> np.ndarray:
        result = np.full(self.shape, fill, x.dtype)
        result[_slices(self.region)] = x
        return result

    def vjp(self, cotangent: Value, result: Value, x: Value, fill: Value) -> tuple[Value, Value]:
        is_fill = self(filled(TensorType(dtypes.bool_, x.shape), False), True)
        return Slice(self.region)(cotangent), unbroadcast(Select()(is_fill, cotangent, np.zeros((), x.dtype)), ())


@dataclass(frozen=True)
class Concat(Op):
    """Joins the operands along `axis`."""

    axis: int

    def infer(self, *parts: TensorType) -> TensorType:
        def rest(part: TensorType) -> tuple[DType, int, tuple[int, ...], tuple[int, ...]]:
            return part.dtype, part.rank, part.shape[: self.axis], part.shape[self.axis + 1 :]

        dtype, _, before, after = expected = rest(parts[0])
        for position, part in enumerate(parts):
            if rest(part) != expected:
                raise InvalidArgumentError(
                    f"concatenate: array {position} is {part} and array 0 is {parts[0]}, "
                    f"but they may differ only along axis {self.axis}."
                )
        return TensorType(dtype, (*before, sum(part.shape[self.axis] for part in parts), *after))

    def evaluate(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, self.axis)

    def vjp(self, cotangent: Value, result: Value, *parts: Value) -> list[Value]:
        return [Slice(region)(cotangent) for region in self.regions(*parts)]

    def regions(self, *parts: Value) -> list[Region]:
        """Return the region of the result that each operand fills."""
        edges = itertools.accumulate((part.shape[self.axis] for part in parts), initial=0)
        return [region_along(parts[0].shape, self.axis, range(*pair)) for pair in itertools.pairwise(edges)]


@dataclass(frozen=True)
class Bitcast(Op):
    """Reads the same bytes as `dtype`. A narrower dtype adds a last axis, and a wider one consumes it."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        if dtypes.bool_ in (x.dtype, self.dtype):
            raise InvalidArgumentError(f"bitcast: bool has no fixed bytes, so {x} cannot become {self.dtype.name}.")
        source, target = x.dtype.itemsize, self.dtype.itemsize
        if source >= target:
            return TensorType(self.dtype, x.shape if source == target else (*x.shape, source // target))
        if x.shape[-1:] != (target // source,):
            raise InvalidArgumentError(
                f"bitcast: the last axis of {x} must have {target // source} elements to make one {self.dtype.name}."
            )
        return TensorType(self.dtype, x.shape[:-1])

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.ravel().view(self.dtype).reshape(self.infer(TensorType.of(x)).shape)

    def vjp(self, cotangent: Value, result: Value, x: Value) -> tuple[Value]:
        if np.empty(0, x.dtype).real.dtype != np.empty(0, self.dtype).real.dtype:  # complex is two floats
            raise InvalidArgumentError(
                f"bitcast from {x.dtype.name} to {self.dtype.name} has no gradient. "
                "Wrap its input in er.risc.stop_gradient."
            )
        return (Bitcast(x.dtype)(cotangent),)
