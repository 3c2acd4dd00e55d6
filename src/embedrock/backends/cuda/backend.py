"""The CUDA back end's answers to the protocol."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from embedrock.backends.cuda.gpu import Gpu
from embedrock.backends.cuda.lookup import LookupPlan
from embedrock.backends.cuda.update import UpdatePlan, rewrite
from embedrock.backends.dense import Dense
from embedrock.backends.devices import Device, DeviceArray
from embedrock.backends.protocol import Bags, Buffer, Plan, Route, Table
from embedrock.backends.rule import Rule
from embedrock.dtypes import DType

SECTOR = 32  # the bytes that a GPU fetches at a time


class CudaBackend:
    on_host = False

    def __init__(self) -> None:
        self.gpu = Gpu()
        self.torch_device = self.gpu.device

    @functools.cached_property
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

    def adopt(self, x: Any) -> Any:
        return self.gpu.adopt(x)

    def place(self, array: Buffer) -> DeviceArray:
        return DeviceArray(self.gpu.tensor(array))

    def upload(self, values: np.ndarray, destination: DeviceArray) -> None:
        for rows in _blocks(destination):
            destination.tensor[rows] = self.gpu.tensor(values[rows])

    def download(self, source: Buffer) -> np.ndarray:
        result = np.empty(source.shape, source.dtype)
        for rows in _blocks(source):
            result[rows] = source[rows]
        return result

    def rewrite(self, table: Table, rule: Rule, rows: range, learning_rate: float = 0.0, count: int = 0) -> None:
        rewrite(self.gpu, table, rule, rows, learning_rate, count)

    def plan(self, routes: Sequence[Route], dtype: DType, *, update: bool) -> Plan:
        return (UpdatePlan if update else LookupPlan)(self.gpu, routes, dtype)

    def offsets_of(self, segment_ids: Buffer, count: int) -> DeviceArray:
        """To raise would be to wait for the device. So bad ids give bad offsets, which a plan rejects."""
        ids = self.gpu.tensor(segment_ids).long().contiguous()
        offsets = torch.searchsorted(ids, torch.arange(count + 1, device=ids.device))
        return DeviceArray(torch.where((ids[1:] < ids[:-1]).any(), -1, offsets))

    def bags_of(self, indices: Buffer, segment_ids: Buffer, count: int, *, sort: bool) -> Bags:
        members, ids = self.gpu.tensor(indices).contiguous(), self.gpu.tensor(segment_ids)
        if sort:
            ids, order = torch.sort(ids, stable=True)
            members = members[order]
        return Bags(count, DeviceArray(members), self.offsets_of(DeviceArray(ids), count), None)

    def unique(self, indices: Buffer) -> tuple[DeviceArray, DeviceArray]:
        values, places = torch.unique(self.gpu.tensor(indices), return_inverse=True)
        return DeviceArray(values), DeviceArray(places)

    def finite_only(self, plan: Plan) -> Plan:
        return cast(UpdatePlan, plan).finite_only()


def _blocks(array: Buffer) -> list[slice]:
    """A copy to or from padded rows needs a temporary on the device, which has no room for a second table."""
    step = max((64 << 20) * len(array) // max(array.size * array.dtype.itemsize, 1), 1)
    return [slice(start, start + step) for start in range(0, len(array), step)]


def create() -> Device:
    return CudaBackend()
