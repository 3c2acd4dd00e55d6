"""The two ops behind all segment functions. Each is the other's gradient."""

import abc
import functools
import math
from dataclasses import dataclass
from typing import cast

import numpy as np

from embedrock.backends import get_backend
from embedrock.backends.devices import Device, DeviceArray, Doubt, contiguous
from embedrock.backends.protocol import Backend, Bags, Buffer, Combiner, Host, RejectedBags, Route, TableBuffers
from embedrock.backends.rule import Rule
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Op, TensorType, Value
from embedrock.segment.ids import Ids

_NO_RATES, _NO_COUNTS = np.zeros(1, np.float32), np.zeros(1, np.int64)


@dataclass(frozen=True)
class SegmentOp(Op):
    """An op that takes an array, `indices` and `segment_ids`, and gives `rows` rows shaped like the array's."""

    combiner: Combiner
    rows: int
    must_ascend: bool

    def infer(self, x: TensorType, indices: TensorType, segment_ids: TensorType) -> TensorType:
        return TensorType(x.dtype, (self.rows, *x.shape[1:]))

    def evaluate(self, x: np.ndarray, indices: np.ndarray, segment_ids: np.ndarray) -> Buffer:
        return self.run(cast(Host, get_backend("cpu")), x, indices, segment_ids)

    def run(self, backend: Host, x: np.ndarray, indices: np.ndarray, segment_ids: np.ndarray) -> Buffer:
        ids, shape = self.ids(len(x), indices, segment_ids), (self.rows, *x.shape[1:])
        if 0 in (x.size, indices.size, self.rows):
            ids.check()
            return np.zeros(shape, x.dtype)
        try:
            return self._compute(backend, _matrix(x), *ids.bags(backend)).reshape(shape)
        except RejectedBags:
            ids.check()
            raise InvalidArgumentError("The ids were changed by another thread during the call.") from None

    def doubts(self, device: Device, x: DeviceArray, indices: DeviceArray, segment_ids: DeviceArray) -> list[Doubt]:
        return self.ids(len(x), indices, segment_ids).doubts(device)

    def queue(self, device: Device, x: DeviceArray, indices: DeviceArray, segment_ids: DeviceArray) -> Buffer:
        """Queue the op on a device, without waiting. The result is valid only once the checks from `doubts` pass."""
        ids, shape = self.ids(len(x), indices, segment_ids), (self.rows, *x.shape[1:])
        if 0 in (x.size, indices.size, self.rows):
            return device.zeros(1, math.prod(shape), x.dtype).reshape(shape)
        bags = device.bags_of(indices, segment_ids, ids.segments, sort=not self.must_ascend)
        with device.without_verdicts():
            return self._compute(device, _matrix(x), bags, None).reshape(shape)

    @abc.abstractmethod
    def ids(self, given_rows: int, indices: Buffer, segment_ids: Buffer) -> Ids:
        """Pair the ids with their bounds, for an operand of `given_rows` rows."""

    @abc.abstractmethod
    def _compute(self, backend: Backend, x: Buffer, bags: Bags, segments: np.ndarray | None) -> Buffer:
        """Run the kernel on a matrix. `segments` lists the segments that have a bag, or is None if all do."""


@dataclass(frozen=True)
class SegmentReduce(SegmentOp):
    """Runs as an embedding lookup in `data`: row s combines the rows `indices[i]` for which `segment_ids[i]` is s."""

    def ids(self, given_rows: int, indices: Buffer, segment_ids: Buffer) -> Ids:
        return Ids(indices, given_rows, segment_ids, self.rows, self.must_ascend)

    def _compute(self, backend: Backend, x: Buffer, bags: Bags, segments: np.ndarray | None) -> Buffer:
        combined = backend.empty(bags.size, x.shape[1], x.dtype)
        backend.plan([Route(TableBuffers((x,)), bags.format, self.combiner)], x.dtype, update=False).lookup(
            [bags], [combined]
        )
        if segments is None:
            return combined
        result = np.zeros((self.rows, x.shape[1]), x.dtype)
        result[segments] = combined
        return result

    def vjp(self, cotangent: Value, result: Value, data: Value, *ids: Value) -> list[Value | None]:
        return [SegmentSpread(self.combiner, data.shape[0], must_ascend=False)(cotangent, *ids), None, None]


@dataclass(frozen=True)
class SegmentSpread(SegmentOp):
    """The gradient of `SegmentReduce`. It runs as an update of a table of zeros that sets each row to its gradient."""

    def ids(self, given_rows: int, indices: Buffer, segment_ids: Buffer) -> Ids:
        return Ids(indices, self.rows, segment_ids, given_rows, self.must_ascend)

    def _compute(self, backend: Backend, x: Buffer, bags: Bags, segments: np.ndarray | None) -> Buffer:
        result = backend.zeros(self.rows, x.shape[1], x.dtype)
        route = Route(TableBuffers((result,), _become_gradient(x.shape[1], x.dtype)), bags.format, self.combiner)
        gradient = x if segments is None else x[segments]
        backend.plan([route], x.dtype, update=True).update([bags], [gradient], _NO_RATES, _NO_COUNTS)
        return result

    def vjp(self, cotangent: Value, result: Value, grad: Value, *ids: Value) -> list[Value | None]:
        return [SegmentReduce(self.combiner, grad.shape[0], must_ascend=False)(cotangent, *ids), None, None]


def _matrix(x: Buffer) -> Buffer:
    matrix = x.reshape(len(x), math.prod(x.shape[1:]))
    if matrix.strides[1] == x.dtype.itemsize:
        return matrix
    TensorType(x.dtype, x.shape).check_fits("Copying strided data")
    return contiguous(matrix)


@functools.lru_cache
def _become_gradient(dim: int, dtype: DType) -> Rule:
    return Rule.trace(lambda inputs: [inputs.gradient], [dim], dtype)
