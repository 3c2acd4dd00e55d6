"""Ops that find positions, or use positions known only at run time."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from embedrock import dtypes
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Op, TensorType, Value


def check_indices(indices: np.ndarray, bound: int | tuple[int, ...]) -> None:
    """Refuse an index outside [0, bound). A tuple holds a bound for each position along the last axis."""
    bounds = np.array(bound, np.int64)
    outside = (indices < 0) | (indices >= bounds)
    if outside.any():
        position = np.unravel_index(outside.argmax(), indices.shape)
        where = f"[{', '.join(map(str, position))}]" if position else ""
        limit = np.broadcast_to(bounds, indices.shape)[position]
        raise InvalidArgumentError(f"indices{where} = {indices[position]} is not in [0, {limit}).")


@dataclass(frozen=True)
class Gather(Op):
    """Replaces `axis` of `x` by the axes of `indices`. The first `batch_dims` axes of the two are paired."""

    axis: int
    batch_dims: int = 0

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        paired = self.batch_dims
        if not 0 <= paired <= min(self.axis, indices.rank) or x.shape[:paired] != indices.shape[:paired]:
            raise InvalidArgumentError(
                f"gather: batch_dims = {paired} must count equal leading axes of {x} and {indices}, "
                f"all before axis {self.axis}."
            )
        return TensorType(x.dtype, x.shape[: self.axis] + indices.shape[paired:] + x.shape[self.axis + 1 :])

    def evaluate(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        check_indices(indices, x.shape[self.axis])
        shape = self.infer(TensorType.of(x), TensorType.of(indices)).shape
        if 0 in shape:
            return np.empty(shape, x.dtype)
        if self.batch_dims == 0:
            return np.asarray(x.take(indices, self.axis))
        rows = x.reshape(-1, math.prod(x.shape[self.axis + 1 :]))
        return rows.take(self.row_numbers(x.shape, indices), 0).reshape(shape)

    def vjp(self, cotangent: Value, result: Value, x: Value, indices: Value) -> tuple[Value, None]:
        return Scatter(x.shape, self)(cotangent, indices), None

    def row_numbers(self, shape: tuple[int, ...], indices: np.ndarray) -> np.ndarray:
        """Return the source row of each row of the result. Here a row is all the axes after `axis`."""
        batches = math.prod(shape[: self.batch_dims])
        starts = np.arange(math.prod(shape[: self.axis])).reshape(batches, -1, 1) * shape[self.axis]
        return np.ravel(starts + indices.reshape(batches, 1, -1))


@dataclass(frozen=True)
class Scatter(Op):
    """Adds each update into zeros of `shape`, at the position that `gather` would read it from."""

    shape: tuple[int, ...]
    gather: Gather

    def infer(self, updates: TensorType, indices: TensorType) -> TensorType:
        result = TensorType(updates.dtype, self.shape)
        if updates != (expected := self.gather.infer(result, indices)):
            raise InvalidArgumentError(f"scatter: updates must be {expected}, but are {updates}.")
        return result

    def evaluate(self, updates: np.ndarray, indices: np.ndarray) -> np.ndarray:
        import scipy.sparse  # slow to import; its product is about ten times as fast as `np.add.at` on rows

        check_indices(indices, self.shape[self.gather.axis])
        if updates.size == 0:
            return np.zeros(self.shape, updates.dtype)
        rows = self.gather.row_numbers(self.shape, indices)
        terms = dtypes.widened(updates).reshape(len(rows), -1)
        size = (math.prod(self.shape[: self.gather.axis + 1]), len(rows))
        selection = scipy.sparse.csc_array((np.ones(len(rows), terms.dtype), rows, np.arange(len(rows) + 1)), size)
        total: np.ndarray = selection @ terms
        return total.astype(updates.dtype, copy=False).reshape(self.shape)

    def vjp(self, cotangent: Value, result: Value, updates: Value, indices: Value) -> tuple[Value, None]:
        return self.gather(cotangent, indices), None


@dataclass(frozen=True)
class FlatIndex(Op):
    """Converts coordinates, given along the operand's last axis, to row-major positions in `shape`."""

    shape: tuple[int, ...]

    def infer(self, indices: TensorType) -> TensorType:
        return TensorType(dtypes.int64, indices.shape[:-1])

    def evaluate(self, indices: np.ndarray) -> np.ndarray:
        check_indices(indices, self.shape)
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        return np.asarray(indices @ np.array(strides, np.int64))


def _check_ordered(name: str, x: TensorType) -> None:
    if x.dtype not in dtypes.REAL:
        raise InvalidArgumentError(f"{name}: expected integers or floats, but got {x}.")


@dataclass(frozen=True)
class Sort(Op):
    """Sorts along the last axis, in ascending order. The sort is stable, and NaN comes after infinity."""

    def infer(self, x: TensorType) -> TensorType:
        _check_ordered("sort", x)
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.sort(dtypes.widened(x)).astype(x.dtype, copy=False)  # stability does not show in the values

    def vjp(self, cotangent: Value, result: Value, x: Value) -> tuple[Value]:
        return (Scatter(x.shape, Gather(x.ndim - 1, x.ndim - 1))(cotangent, ArgSort()(x)),)


@dataclass(frozen=True)
class ArgSort(Op):
    """Returns the positions that `Sort` takes its elements from."""

    def infer(self, x: TensorType) -> TensorType:
        _check_ordered("argsort", x)
        return TensorType(dtypes.int64, x.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.argsort(dtypes.widened(x), stable=True)


@dataclass(frozen=True)
class ArgExtreme(Op):
    """Finds the first position of the largest or smallest element along `axis`. A NaN counts as the extreme."""

    kind: Literal["argmax", "argmin"]
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        _check_ordered(self.kind, x)
        if x.shape[self.axis] == 0:
            raise InvalidArgumentError(f"{self.kind}: {x} has no elements along axis {self.axis}.")
        return TensorType(dtypes.int64, x.shape[: self.axis] + x.shape[self.axis + 1 :])

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(getattr(dtypes.widened(x), self.kind)(self.axis))
