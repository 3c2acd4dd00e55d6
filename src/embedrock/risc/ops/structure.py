"""Broadcasting, and the reductions and reshapes that undo it in a gradient. The other families build on these."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from embedrock import dtypes, machine
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Op, Tensor, TensorType, Value


def broadcast_shape(name: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape that these shapes broadcast to by NumPy's rule, or raise."""
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        if len(others := set(sizes) - {1}) > 1:
            raise InvalidArgumentError(f"{name}: shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast.")
        result.append(others.pop() if others else 1)
    return tuple(result)


def unbroadcast(cotangent: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Sum `cotangent` over the axes along which an operand of `shape` was repeated."""
    if cotangent.shape == shape:
        return cotangent
    padded = (1,) * (cotangent.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != cotangent.shape[axis])
    return Reshape(shape)(Reduce("sum", axes)(cotangent) if axes else cotangent)


@dataclass(frozen=True)
class Reshape(Op):
    """Gives the same elements, in row-major order, another shape."""

    shape: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        if min(self.shape, default=0) < 0 or math.prod(self.shape) != x.size:
            raise InvalidArgumentError(f"reshape: {x} does not have the elements of shape {list(self.shape)}.")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.shape)

    def vjp(self, cotangent: Value, result: Value, x: Value) -> tuple[Value]:
        return (Reshape(x.shape)(cotangent),)


@dataclass(frozen=True)
class Broadcast(Op):
    """Repeats the operand along new leading axes and axes of size 1."""

    shape: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        if min(self.shape, default=0) < 0 or broadcast_shape("broadcast_to", x.shape, self.shape) != self.shape:
            raise InvalidArgumentError(f"broadcast_to: {x} cannot be repeated to shape {list(self.shape)}.")
        machine.check_fits(self.shape, x.dtype.itemsize, f"broadcast_to: shape = {list(self.shape)}")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, self.shape)

    def vjp(self, cotangent: Value, result: Value, x: Value) -> tuple[Value]:
        return (unbroadcast(cotangent, x.shape),)


@dataclass(frozen=True)
class Reduce(Op):
    """Combines the elements along `axes`, which are distinct and not negative, and drops those axes."""

    kind: Literal["sum", "max", "min"]
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype not in (dtypes.REAL | dtypes.COMPLEX if self.kind == "sum" else dtypes.REAL):
            raise InvalidArgumentError(f"{self.kind}: expected integers or floats, but got {x}.")
        if self.kind != "sum" and any(x.shape[axis] == 0 for axis in self.axes):
            raise InvalidArgumentError(f"{self.kind}: {x} has no elements along axes {list(self.axes)}.")
        return TensorType(x.dtype, tuple(size for axis, size in enumerate(x.shape) if axis not in self.axes))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        function = {"sum": np.add, "max": np.maximum, "min": np.minimum}[self.kind]
        return np.asarray(function.reduce(x, self.axes, dtypes.computed_in(x.dtype))).astype(x.dtype, copy=False)

    def vjp(self, cotangent: Value, result: Value, x: Value) -> tuple[Value]:
        keep_axes = Reshape(self.kept_shape(x.shape))
        if self.kind == "sum":
            return (Broadcast(x.shape)(keep_axes(cotangent)),)
        chosen = (x == keep_axes(result)).astype(x.dtype)  # ties share the gradient
        return (chosen * keep_axes(cotangent / Reduce("sum", self.axes)(chosen)),)

    def kept_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the result's shape with the reduced axes kept, at size 1."""
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))
