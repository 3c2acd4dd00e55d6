"""What lookups and updates share: sending a batch's description to the device, and reading back its checks."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from embedrock import dtypes
from embedrock.backends.cuda.gpu import Gpu, Kernel, Staging, torch_type, triton_type
from embedrock.backends.cuda.kernels import records as field
from embedrock.backends.cuda.kernels.bags import check_bags
from embedrock.backends.cuda.kernels.chunks import CHUNK
from embedrock.backends.cuda.ledger import CudaLedger
from embedrock.backends.cuda.tiling import Tiling
from embedrock.backends.devices import DeviceArray
from embedrock.backends.protocol import Bags, Buffer, NotFinite, RejectedBags, Route
from embedrock.dtypes import DType, int32, int64
from embedrock.errors import InvalidArgumentError

WORD = 8  # bytes
_PART, _MATRIX = slice(field.IDS.value, field.MATRIX.value), slice(field.MATRIX.value, None)

_verdicts_wanted = contextvars.ContextVar("verdicts_wanted", default=True)


@contextlib.contextmanager
def without_verdicts() -> Iterator[None]:
    token = _verdicts_wanted.set(False)
    try:
        yield
    finally:
        _verdicts_wanted.reset(token)


class Kernels(dict[tuple[Tiling, int], Kernel]):
    """The compiled forms of a kernel, by tiling and vector width. Each is compiled when it is first asked for."""

    def __init__(self, gpu: Gpu, function: Any, **constants: Any) -> None:
        self._gpu, self._function, self._constants = gpu, function, constants

    def __missing__(self, key: tuple[Tiling, int]) -> Kernel:
        cut, vector = key
        known = cut.constants | {"VECTOR": vector} | self._constants
        taken = {name: known[name] for name in (*filter(str.isupper, self._function.arg_names), "num_warps")}
        return self.setdefault(key, self._gpu.compile(self._function, **taken))


class ArgumentBlock:
    """A call's arguments and status, as named arrays in one pinned buffer that is copied to the device and back.

    A plan reuses its blocks, so a call writes only what has changed.
    """

    def __init__(self, gpu: Gpu, sections: Mapping[str, np.ndarray]) -> None:
        *starts, size = itertools.accumulate((x.nbytes + -x.nbytes % WORD for x in sections.values()), initial=0)
        self.staging: Staging = gpu.staging(size, dtype=dtypes.uint8)
        self.starts = dict(zip(sections, starts, strict=True))
        self.arrays: dict[str, np.ndarray] = {}
        for name, x in sections.items():
            self.arrays[name] = np.ndarray(x.shape, x.dtype, self.staging.array, self.starts[name])
            self.arrays[name][...] = x


class Call:
    """One run of a plan on a batch. Only `finish` waits for the device."""

    def __init__(self, plan: CudaPlan, parts: Sequence[Bags], matrices: Sequence[Buffer], **values: np.ndarray) -> None:
        """Send the batch's records to the device, with new `values` for some other sections of the plan's block."""
        self._plan, gpu = plan, plan.gpu
        self._captured = gpu.is_capturing()
        self._block = block = plan.take_block(self._captured)
        self._verdict: Callable[[], np.ndarray] | None = None
        self._held: list[torch.Tensor] = []  # kept alive until the kernels that use their addresses are queued
        self.size = self.largest_part = self.id_count = 0
        """The most bags and the most ids of a part, and all ids, with each part padded to a whole number of chunks."""
        self.parts = [self._describe(bags) for bags in parts]
        self.matrices = [x if type(x) is DeviceArray else DeviceArray(gpu.tensor(x)) for x in matrices]
        self.places = [(x.tensor.data_ptr(), x.tensor.stride(0)) for x in self.matrices]

        arrays = block.arrays
        arrays["routes"][:, _PART] = self.parts[0] if len(parts) == 1 else np.array(self.parts)[plan.parts]
        if matrices:
            places = self.places
            arrays["routes"][:, _MATRIX] = places[0] if len(places) == 1 else np.array(places)[plan.matrices]
        for name, array in values.items():
            arrays[name][:] = array[: len(arrays[name])]
        self._words = gpu.send(block.staging)
        self._address = self._words.data_ptr()
        tallies = self.address("tallies") if plan.ledger is None else plan.ledger.tallies.data_ptr()
        self.routes, self.status, self.tallies = self.address("routes"), self.address("status"), tallies

    def _describe(self, bags: Bags) -> tuple[int, ...]:
        plan, addresses = self._plan, [0, 0, 0]
        for number, array in enumerate(bags[1:]):
            if array is not None:
                tensor, dtype = plan.gpu.tensor(array), plan.formats[number]
                self._held.append(tensor if tensor.dtype is dtype else tensor.to(dtype))
                addresses[number] = self._held[-1].data_ptr()
        count, first = len(bags.ids), self.id_count
        self.size, self.largest_part = max(self.size, bags.size), max(self.largest_part, count)
        self.id_count += count + -count % CHUNK.value
        return *addresses, count, count if bags.offsets is None else len(bags.offsets) - 1, bags.size, first

    def address(self, section: str) -> int:
        """Return where a section of the block is on the device."""
        return self._address + self._block.starts[section]

    def scratch(self, *sizes: int) -> list[int]:
        """Take memory for arrays of these numbers of bytes, in one piece, and return their addresses."""
        starts = [0, *itertools.accumulate([n + -n % 256 for n in sizes])]
        self._held.append(memory := self._plan.gpu.empty(starts.pop(), dtype=dtypes.uint8))
        return list(map(memory.data_ptr().__add__, starts))

    def checked(self) -> None:
        """Start copying the status back. Call it once every kernel that checks the batch is queued."""
        if self._plan.ledger is None and _verdicts_wanted.get():
            self._verdict = self._plan.gpu.fetch(self._words, self._block.staging)
        elif not self._captured:
            self._block.staging.copied.record()

    def finish(self) -> np.ndarray | None:
        """Wait for the check, and return how many ids each route drops, if any does. Other kernels may still run."""
        arrays, status, dropped = self._block.arrays, 0, None
        if self._verdict is not None:
            self._verdict()
            status = arrays["status"].item()
            if np.count_nonzero(arrays["tallies"]):
                dropped = arrays["tallies"][self._plan.features, field.INVALID.value]
                arrays["tallies"].fill(0)
        if not (self._captured or status):
            self._plan.idle_blocks.append(self._block)
        if status:
            raise RejectedBags if status == field.BAD_BAGS.value else NotFinite
        return dropped


class CudaPlan:
    """The base of `LookupPlan` and `UpdatePlan`.

    The routes' records are stored in the `order` given, and `first_keys` says where their tables' keys start.
    """

    def __init__(
        self,
        gpu: Gpu,
        routes: Sequence[Route],
        dtype: DType,
        ledger: CudaLedger | None,
        order: Sequence[int],
        first_keys: Sequence[int],
    ) -> None:
        self.gpu, self.dtype, self.ledger, self.count = gpu, dtype, ledger, len(routes)
        self.updates = 0
        self.total = int64 if dtype in dtypes.INTEGERS else dtypes.computed_in(dtype)
        """The dtype of sums."""
        id = int32 if all(route.format.ids == int32 for route in routes) else int64
        offset = int32 if {route.format.offsets for route in routes} <= {int32, None} else int64
        self.formats = torch_type(id), torch_type(offset), torch.float32
        self.types = {"ID": triton_type(id), "OFFSET": triton_type(offset), "TOTAL": triton_type(self.total)}
        self.features = np.array([route.feature for route in routes])
        self.parts, self.matrices = np.array([(routes[number].part, routes[number].matrix) for number in order]).T
        records = np.zeros((len(routes), field.ROUTE_WORDS.value), np.int64)
        for place, number in enumerate(order):
            route = routes[number]
            parameters = route.table.arrays[0].tensor
            records[place, : field.IDS.value] = (
                route.table.rows,
                route.table.dim,
                first_keys[number],
                parameters.data_ptr(),
                parameters.stride(0),
                field.COMBINERS.index("sum" if route.sequence_length else route.combiner),
                route.sequence_length,
                field.TREATMENTS.index(route.invalid_ids),
                route.padding,
                route.feature,
                route.position,
                place,
                route.column * dtype.itemsize,
            )
        tallies = np.zeros((self.features.max() + 1, field.TALLY_WORDS.value), np.int64)
        self.sections = {"status": np.zeros(1, np.int64), "tallies": tallies, "routes": records}
        self.idle_blocks: deque[ArgumentBlock] = deque()
        self._checks = Kernels(gpu, check_bags, **self.types, COUNTS_DROPS=True)
        self._tables = [route.table for route in routes]  # the records hold only their addresses

    def take_block(self, captured: bool) -> ArgumentBlock:
        """Return a block that no copy is using."""
        if captured:
            if self.ledger is None:
                raise InvalidArgumentError(
                    "Only the steps of an er.Embedding can be captured in a CUDA graph, after its never_wait()."
                )
            block = ArgumentBlock(self.gpu, self.sections)
            self.ledger.keep([self, block])
            return block
        try:
            if (block := self.idle_blocks.popleft()).staging.copied.query():
                return block
            self.idle_blocks.appendleft(block)
        except IndexError:
            pass
        return ArgumentBlock(self.gpu, self.sections)

    def check(self, parts: Sequence[Bags]) -> None:
        with self.gpu.current():
            self._launch_check(call := Call(self, parts, []))
            call.checked()
            call.finish()

    def _launch_check(self, call: Call) -> None:
        cut = Tiling.of(work := max(call.size, call.largest_part))
        grid = cut.looping_grid(work, self.count)
        self.gpu.launch(self._checks[cut, 1], grid, call.routes, call.status, call.tallies)

    def lookup(self, parts: Sequence[Bags], outs: Sequence[Buffer]) -> np.ndarray | None:
        raise TypeError("This plan is for updates.")

    def update(self, parts: Sequence[Bags], gradients: Sequence[Buffer], rates: np.ndarray, counts: np.ndarray) -> None:
        raise TypeError("This plan is for lookups.")

    def gradient_norm(self, parts: Sequence[Bags], gradients: Sequence[Buffer], order: float) -> torch.Tensor:
        raise TypeError("This plan is for lookups.")

    def weight_gradients(self, parts: Sequence[Bags], gradient: Buffer) -> list[Buffer | None]:
        raise TypeError("Only plans on the host do this.")
