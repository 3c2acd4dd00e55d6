"""The CUDA back end's implementation of `Device`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch

from embedrock import lazy
from embedrock.backends.cuda.gpu import Gpu
from embedrock.backends.cuda.ledger import CudaLedger
from embedrock.backends.cuda.lookup import LookupPlan
from embedrock.backends.cuda.plan import without_verdicts
from embedrock.backends.cuda.update import UpdatePlan, rewrite
from embedrock.backends.devices import Device, DeviceArray, Doubt, Ledger
from embedrock.backends.protocol import Bags, Buffer, Dense, Plan, Route, TableBuffers
from embedrock.backends.rule import Rule
from embedrock.backends.sharding import Partition, Splitter
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError

SECTOR = 32  # the bytes that a GPU fetches at a time


class CudaBackend:
    on_host = False
    without_verdicts, scaled = staticmethod(without_verdicts), staticmethod(operator.mul)

    def __init__(self) -> None:
        self.gpu = Gpu()

    @lazy.attribute
    def dense(self) -> Dense:
        from embedrock.backends.cuda import dense

        return dense.Dense(self.gpu, self)

    def available_memory(self) -> int:
        return self.gpu.available_memory()

    def footprint(self, rows: int, width: int, dtype: DType) -> int:
        size = width * dtype.itemsize
        return rows * (1 << (size - 1).bit_length() if size < SECTOR else size + -size % SECTOR)

    def allocate(self, rows: int, width: int, dtype: DType) -> DeviceArray:
        with torch.inference_mode(False):  # or no later `upload` outside that mode could write to it
            return self.zeros(rows, self.footprint(1, width, dtype) // dtype.itemsize, dtype)[:, :width]

    def empty(self, rows: int, width: int, dtype: DType) -> DeviceArray:
        return DeviceArray(self.gpu.empty(rows, width, dtype=dtype))

    def zeros(self, rows: int, width: int, dtype: DType) -> DeviceArray:
        return DeviceArray(self.gpu.empty(rows, width, dtype=dtype).zero_())

    def upload(self, values: np.ndarray, destination: DeviceArray) -> None:
        for rows in _blocks(destination):
            destination.tensor[rows] = self.gpu.tensor(values[rows])

    def download(self, source: Buffer) -> np.ndarray:
        result = np.empty(source.shape, source.dtype)
        for rows in _blocks(source):
            result[rows] = source[rows]
        return result

    def rewrite(self, table: TableBuffers, rule: Rule, rows: range, learning_rate: float = 0.0, count: int = 0) -> None:
        rewrite(self.gpu, table, rule, rows, learning_rate, count)

    def plan(self, routes: Sequence[Route], dtype: DType, *, update: bool, ledger: Ledger | None = None) -> Plan:
        return (UpdatePlan if update else LookupPlan)(self.gpu, routes, dtype, cast(CudaLedger | None, ledger))

    def splitter(self, routes: Sequence[Route], partition: Partition) -> Splitter:
        from embedrock.backends.cuda.splitter import CudaSplitter  # which imports LLVM

        return CudaSplitter(self.gpu, routes, partition)

    def ledger(self, counts: np.ndarray, features: int) -> Ledger:
        return CudaLedger(self.gpu, counts, features)

    def adopt(self, x: Any) -> Any:
        return self.gpu.adopt(x)

    def place(self, array: Buffer) -> DeviceArray:
        return DeviceArray(self.gpu.tensor(array))

    def fetch(self, array: DeviceArray) -> Callable[[], np.ndarray]:
        with self.gpu.current():
            return self.gpu.fetch(array.tensor, self.gpu.staging(*array.shape, dtype=array.dtype))

    def settle(self, doubts: Sequence[Doubt], *numbers: DeviceArray) -> list[int]:
        if not (scalars := [x.tensor for x in (*(doubt.is_bad for doubt in doubts), *numbers)]):
            return []
        answers: list[int] = self.fetch(DeviceArray(torch.stack(scalars)))().tolist()
        for doubt, is_bad in zip(doubts, answers, strict=False):
            if is_bad:
                doubt.explain()
                raise InvalidArgumentError("The ids were changed by another thread during the call.")
        return answers[len(doubts) :]

    def outside(self, ids: DeviceArray, bound: int) -> DeviceArray:
        last = min(bound - 1, np.iinfo(ids.dtype).max)  # torch would wrap a larger one
        return DeviceArray(((ids.tensor < 0) | (ids.tensor > last)).any())

    def unsorted(self, ids: DeviceArray) -> DeviceArray:
        return DeviceArray((ids.tensor[1:] < ids.tensor[:-1]).any())

    def all_finite(self, matrices: Sequence[Buffer]) -> bool:
        return all(self.gpu.tensor(matrix).isfinite().all() for matrix in matrices)

    def finite_only(self, plan: Plan) -> Plan:
        return cast(UpdatePlan, plan).finite_only()

    def bags_of(self, indices: DeviceArray, segment_ids: DeviceArray, count: int, *, sort: bool) -> Bags:
        members, ids = indices.tensor.contiguous(), segment_ids.tensor
        if sort:
            ids, order = torch.sort(ids, stable=True)
            members = members[order]
        offsets = torch.searchsorted(ids.long().contiguous(), torch.arange(count + 1, device=ids.device))
        return Bags(count, DeviceArray(members), DeviceArray(offsets), None)

    def unique(self, ids: DeviceArray) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        ordered, order = torch.sort(ids.tensor)
        is_new = ordered != ordered.roll(1)
        is_new[:1].fill_(True)
        ranks = is_new.cumsum(0) - 1
        values = torch.empty_like(ordered).scatter_(0, ranks, ordered)  # those that meet are equal
        places = torch.empty_like(ranks).scatter_(0, order, ranks)
        return DeviceArray(values), DeviceArray(places), DeviceArray(is_new.sum())


def _blocks(array: Buffer) -> list[slice]:
    """Cut rows into blocks of 64 MB: copying padded rows needs a temporary, and a whole table may not fit twice."""
    step = max((64 << 20) * len(array) // max(array.size * array.dtype.itemsize, 1), 1)
    return [slice(start, start + step) for start in range(0, len(array), step)]


def create() -> Device:
    return CudaBackend()
