"""What lookups and updates share: telling the device about a batch, checking it, and combining its bags."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from embedrock import dtypes
from embedrock.backends.cuda import tiling
from embedrock.backends.cuda.gpu import Gpu, torch_type, triton_type
from embedrock.backends.cuda.kernels import records as field
from embedrock.backends.cuda.kernels.bags import check_bags
from embedrock.backends.cuda.kernels.chunks import CHUNK
from embedrock.backends.cuda.kernels.finite import check_finite
from embedrock.backends.cuda.kernels.lookup import combine
from embedrock.backends.cuda.tiling import Tiling
from embedrock.backends.devices import DeviceArray
from embedrock.backends.protocol import Bags, Buffer, NotFinite, RejectedBags, Route
from embedrock.dtypes import DType, int32, int64

_verdicts_wanted = contextvars.ContextVar("verdicts_wanted", default=True)


@contextlib.contextmanager
def without_verdicts() -> Iterator[None]:
    token = _verdicts_wanted.set(False)
    try:
        yield
    finally:
        _verdicts_wanted.reset(token)


class Routes:
    """Routes, with the fields of their records that are the same in every call."""

    def __init__(self, routes: Sequence[Route], dtype: DType, first_keys: Sequence[int]) -> None:
        self.dtype = dtype
        self.total = int64 if dtype in dtypes.INTEGERS else dtypes.computed_in(dtype)
        """The dtype of sums."""
        self.id = int32 if all(route.format.ids == int32 for route in routes) else int64
        self.offset = int32 if {route.format.offsets for route in routes} <= {int32, None} else int64
        self.types = {"ID": triton_type(self.id), "OFFSET": triton_type(self.offset)}
        self.ragged = any(route.format.offsets is not None for route in routes)
        self.parts, self.positions, self.matrices, self.columns = (
            np.array([getattr(route, name) for route in routes]) for name in ("part", "position", "matrix", "column")
        )
        self.records = np.zeros((len(routes), field.ROUTE_WORDS.value), np.int64)
        for record, route, first_key in zip(self.records, routes, first_keys, strict=True):
            parameters = route.table.arrays[0].tensor
            record[: field.IDS.value] = (
                *(route.table.rows, route.table.dim, first_key, parameters.data_ptr(), parameters.stride(0)),
                field.COMBINERS.index("sum" if route.sequence_length else route.combiner),
                *(route.sequence_length, field.TREATMENTS.index(route.invalid_ids), route.padding),
            )
        self.longest_sequence = max(1, *(route.sequence_length for route in routes))
        self._tables = [route.table for route in routes]  # the records hold only their addresses


class Call:
    """One batch on the device. Making it starts the check, and `finish` is the only wait for the device."""

    def __init__(
        self,
        gpu: Gpu,
        routes: Routes,
        parts: Sequence[Bags],
        matrices: Sequence[Buffer],
        *others: np.ndarray,
        finite_only: bool = False,
    ) -> None:
        """Send the batch's records to the device, with the `others` in the same transfer, and start the check."""
        self._gpu, self._routes = gpu, routes
        self._held: list[torch.Tensor] = []  # until the kernels that have their addresses are in the stream
        self.matrices = [DeviceArray(gpu.tensor(matrix)) for matrix in matrices]
        self.size, self.largest_part = max(bags.size for bags in parts), max(len(bags.ids) for bags in parts)
        self.id_count = 0
        """The number of ids in all parts, where each part is padded to a multiple of the chunk size."""
        records = routes.records.copy()
        described = list(map(self._describe, parts))
        records[:, field.IDS.value : field.FIRST_BAG.value] = np.array(described)[routes.parts]
        records[:, field.FIRST_BAG.value] = routes.positions * records[:, field.SIZE.value]
        records[:, field.FIRST_DIVISOR.value] = np.arange(len(records)) * self.size
        if matrices:
            places = np.array([(x.tensor.data_ptr(), x.tensor.stride(0)) for x in self.matrices])[routes.matrices]
            records[:, field.MATRIX.value] = places[:, 0] + routes.columns * routes.dtype.itemsize
            records[:, field.MATRIX_STRIDE.value] = places[:, 1]
        scanned = []
        if finite_only:
            scanned += [(*x.shape, x.tensor.data_ptr(), x.tensor.stride(0)) for x in self.matrices]
            scanned += [(1, count, weights, count) for _, _, weights, count, *_ in described if weights]
        self.status, self.records, to_scan, *self.others = gpu.send(
            np.zeros(1 + len(records), np.int64), records, np.array(scanned, np.int64), *others
        )

        cut = Tiling.of(work := max(self.size, self.largest_part))
        grid = cut.looping_grid(work, len(records))
        gpu.launch(check_bags, grid, self.records, self.status, **routes.types, LANES=cut.lanes)
        if scanned:
            cut = Tiling.of(work := max(rows * dim for rows, dim, _, _ in scanned))
            gpu.launch(check_finite, cut.looping_grid(work, len(scanned)), to_scan, self.status, LANES=cut.lanes)
        self._verdict = gpu.fetch(self.status) if _verdicts_wanted.get() else None

    def _describe(self, bags: Bags) -> tuple[int, ...]:
        addresses = []
        for array, dtype in zip(bags[1:], (self._routes.id, self._routes.offset, dtypes.float32), strict=True):
            if array is not None:
                self._held.append(self._gpu.tensor(array).to(torch_type(dtype)))
            addresses.append(0 if array is None else self._held[-1].data_ptr())
        count, first = len(bags.ids), self.id_count
        self.id_count += count + -count % CHUNK.value
        return *addresses, count, count if bags.offsets is None else len(bags.offsets) - 1, bags.size, first

    def combine(self, members: range, dim: int, divisors: torch.Tensor | None = None, **constants: Any) -> None:
        """Launch the kernel that sums bags, for the routes numbered `members`."""
        gpu, routes = self._gpu, self._routes
        passes = {False: self.size * routes.longest_sequence}
        if routes.ragged and self.largest_part >= CHUNK.value:
            passes = {True: self.largest_part // CHUNK.value} | passes
        chunks = self.id_count // CHUNK.value if True in passes else 0
        subtotals = gpu.empty(chunks + 1, Tiling.of(1, dim).width, dtype=routes.total)
        subdivisors = gpu.empty(chunks + 1, dtype=routes.total)
        records = self.records[members.start * field.ROUTE_WORDS.value :]
        constants |= routes.types | {"OUT": triton_type(routes.dtype), "UNROLL": tiling.UNROLL if routes.ragged else 1}
        for of_chunks, count in passes.items():
            cut = Tiling.of(count, dim)
            arguments = records, self.status, subtotals, subdivisors, divisors
            gpu.launch(
                combine, cut.grid(count, len(members)), *arguments, CHUNKS=of_chunks, **constants, **cut.constants
            )

    def finish(self) -> np.ndarray:
        """Wait for the check, and return how many ids each route drops. The other kernels may still be running."""
        status = self._verdict() if self._verdict else np.zeros(len(self.status), np.int64)
        if status[0]:
            raise RejectedBags if status[0] == field.BAD_BAGS.value else NotFinite
        return status[1 : 1 + len(self._routes.records)]


class CudaPlan:
    """The base of the plans for lookups and for updates. Each has only its own method."""

    def __init__(self, gpu: Gpu, routes: Routes) -> None:
        self._gpu, self._routes = gpu, routes

    def check(self, parts: Sequence[Bags]) -> None:
        with self._gpu.current():
            Call(self._gpu, self._routes, parts, []).finish()

    def lookup(self, parts: Sequence[Bags], outs: Sequence[Buffer]) -> np.ndarray | None:
        raise TypeError("This plan is for updates.")

    def update(self, parts: Sequence[Bags], gradients: Sequence[Buffer], rates: np.ndarray, counts: np.ndarray) -> None:
        raise TypeError("This plan is for lookups.")

    def gradient_norm(self, parts: Sequence[Bags], gradients: Sequence[Buffer], order: float) -> torch.Tensor:
        raise TypeError("This plan is for lookups.")

    def weight_gradients(self, parts: Sequence[Bags], gradient: Buffer) -> list[Buffer | None]:
        raise TypeError("Only plans on the host do this.")
