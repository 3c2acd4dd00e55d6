"""Access to the GPU: launches, memory and transfers. It hides whether kernels run in Triton's interpreter instead."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from embedrock import dtypes, machine
from embedrock.backends.devices import DeviceArray
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError
from embedrock.locks import Lock

# Triton chose its mode when it was imported, so ask one of its functions and not the environment.
INTERPRETED = not isinstance(tl.sum, triton.JITFunction)
MAX_STAGED_BYTES = 16 << 20  # a limit, because torch never frees pinned memory
MAX_RECORDS = 65_535  # the limit on the second axis of a CUDA grid
MAX_GRID = 2**31 - 1  # Triton multiplies the axes in a C int, and silently skips a launch if that is not positive
OPTIONS = {"enable_fp_fusion": False}  # so that a table's first values have the same bits on every device


def torch_type(dtype: DType) -> torch.dtype:
    result: torch.dtype = getattr(torch, dtype.name)
    return result


def triton_type(dtype: DType) -> Any:
    return tl.int1 if dtype == dtypes.bool_ else getattr(tl, dtype.name)


def _staging(shape: tuple[int, ...], dtype: DType) -> tuple[torch.Tensor, np.ndarray]:
    """Allocate pinned memory, and return it with a NumPy view.

    torch does not reuse it until copies from it have ended.
    """
    tensor = torch.empty(shape, dtype=torch_type(dtype), device="cpu", pin_memory=not INTERPRETED)
    return tensor, (tensor.view(torch.int16) if dtype == dtypes.bfloat16 else tensor).numpy().view(dtype)


class Gpu:
    """torch's current CUDA device. Work goes on the calling thread's current stream there."""

    def __init__(self) -> None:
        if triton.knobs.runtime.interpret != INTERPRETED:
            raise InvalidArgumentError("TRITON_INTERPRET was changed after Triton was imported. Set it beforehand.")
        if not INTERPRETED and not torch.cuda.is_available():
            why = "finds no NVIDIA GPU" if torch.version.cuda else "was built without CUDA"
            raise InvalidArgumentError(
                f"device='cuda' needs a GPU, but torch {torch.__version__} {why}. Use device='cpu'. To test without "
                "a GPU, set TRITON_INTERPRET=1, which runs the same kernels slowly on the CPU."
            )
        self.device = torch.device("cpu") if INTERPRETED else torch.device("cuda", torch.cuda.current_device())
        self._interpreter = Lock()  # the interpreter keeps its state in globals

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this GPU current.

        Launches need it: Triton uses the thread's current device, wherever the tensors are.
        """
        if INTERPRETED:
            with self._interpreter, np.errstate(all="ignore"), torch.no_grad():
                yield
        else:
            with torch.cuda.device(self.device), torch.no_grad():
                yield

    def launch(self, kernel: Any, grid: tuple[int, int], *arguments: Any, **constants: Any) -> None:
        if grid[1] > MAX_RECORDS or math.prod(grid) > MAX_GRID:
            raise InvalidArgumentError(
                f"This call is too large for a GPU, where one takes at most {MAX_RECORDS:,} features, counted once for "
                f"each batch, and {MAX_GRID:,} tiles of work. It has {grid[1]:,} and {math.prod(grid):,}."
            )
        if all(grid):
            kernel[grid](*arguments, **constants, **OPTIONS)

    def available_memory(self) -> int:
        if INTERPRETED:
            return machine.available_memory()
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def empty(self, *shape: int, dtype: DType) -> torch.Tensor:
        try:
            return torch.empty(shape, dtype=torch_type(dtype), device=self.device)
        except torch.OutOfMemoryError:
            raise InvalidArgumentError(
                f"An array of {dtype.name}{list(shape)} does not fit in the {self.available_memory():,} bytes that "
                f"are free on {self.device}."
            ) from None

    def adopt(self, x: Any) -> Any:
        """Wrap a tensor on this device as a `DeviceArray`, and return anything else unchanged.

        It refuses the same tensors that NumPy refuses on the CPU.
        """
        if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.device.type != self.device.type:
            return x
        if x.device != self.device:
            raise InvalidArgumentError(f"A tensor is on {x.device}, but this process computes on {self.device}.")
        if x.requires_grad and torch.is_grad_enabled():
            raise InvalidArgumentError(
                f"A tensor of shape {list(x.shape)} requires a gradient, but torch cannot differentiate this call. "
                "Detach it."
            )
        if x.is_conj() or x.is_neg():  # its memory does not hold its values, and a copy could not be updated in place
            raise InvalidArgumentError("A tensor is a lazy view. Call resolve_conj().resolve_neg() on it first.")
        return DeviceArray(x)

    def tensor(self, x: np.ndarray | DeviceArray) -> torch.Tensor:
        """Return the tensor of a `DeviceArray`, or copy a NumPy array to the device."""
        if isinstance(x, DeviceArray):
            return x.tensor  # type: ignore[no-any-return]
        if x.nbytes > MAX_STAGED_BYTES:  # this path waits for the stream, as any copy from pageable memory does
            flat = np.require(x.ravel(), requirements=["A", "W"]).view(np.uint8)
            return torch.from_numpy(flat).to(self.device, copy=True).view(torch_type(x.dtype)).view(x.shape)
        staged, view = _staging(x.shape, x.dtype)  # `pin_memory()` would not copy memory that is already pinned
        view[...] = x
        return staged.to(self.device, non_blocking=True)

    def send(self, *records: np.ndarray) -> Sequence[torch.Tensor]:
        """Copy some small int64 arrays to the device in one transfer, without waiting for it."""
        sizes = [record.size + record.size % 2 for record in records]  # Triton compiles anew for each alignment
        words, host = _staging((sum(sizes),), dtypes.int64)
        for record, start in zip(records, itertools.accumulate(sizes, initial=0), strict=False):
            host[start : start + record.size] = record.ravel()
        return words.to(self.device, non_blocking=True).split_with_sizes(sizes)

    def fetch(self, tensor: torch.Tensor) -> Callable[[], np.ndarray]:
        """Start a copy to the host. The function returned waits for that copy, but not for any later work."""
        host = tensor.to("cpu", non_blocking=True, copy=True)
        if INTERPRETED:
            return host.numpy
        copied = torch.cuda.current_stream(self.device).record_event()

        def wait() -> np.ndarray:
            copied.synchronize()
            return host.numpy()

        return wait
