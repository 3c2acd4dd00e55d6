"""Access to the GPU: launches, memory and transfers. It hides whether kernels run in Triton's interpreter instead."""

import functools
import math
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl

from embedrock import dtypes, machine
from embedrock.backends.cuda.kernels import numbers
from embedrock.backends.devices import DeviceArray
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError
from embedrock.locks import Lock

INTERPRETED: bool = numbers.INTERPRETED.value
MAX_STAGED_BYTES = 16 << 20  # a limit, because torch never frees pinned memory
MAX_RECORDS = 65_535  # the limit on the second axis of a CUDA grid
MAX_GRID = 2**31 - 1  # Triton multiplies the axes in a C int, and silently skips a launch if that is not positive
OPTIONS = {
    "enable_fp_fusion": False,  # so that a table's first values have the same bits on every device
    "enable_reflect_ftz": False,  # or `floor`, `ceil` and `sqrt` would take denormal numbers for zero
}
_ANY_INTEGER = 2**40 + 1  # Triton assumes nothing about an argument like this one but that it has 64 bits

Grid: TypeAlias = tuple[int, int]
Kernel: TypeAlias = Callable[[Grid, tuple[int, ...]], object]
"""A compiled kernel, which takes a grid and the arguments that are not constants."""


@functools.cache  # NumPy takes microseconds to name a dtype
def torch_type(dtype: DType) -> torch.dtype:
    result: torch.dtype = getattr(torch, dtype.name)
    return result


def triton_type(dtype: DType) -> Any:
    return tl.int1 if dtype == dtypes.bool_ else getattr(tl, dtype.name)


class Staging:
    """Pinned memory on the host, as a tensor and as an array. torch does not reuse it until its copies have ended."""

    def __init__(self, device: torch.device, shape: tuple[int, ...], dtype: DType) -> None:
        with torch.inference_mode(False):  # an inference tensor could not be written outside that mode
            tensor = torch.empty(shape, dtype=torch_type(dtype), device="cpu", pin_memory=device.type == "cuda")
        self.tensor = tensor
        self.array = (tensor.view(torch.int16) if dtype == dtypes.bfloat16 else tensor).numpy().view(dtype)
        self.copied = torch.get_device_module(device).Event()
        """Whoever means to reuse the memory records this event after its last copy."""


def _check_c_compiler() -> None:
    """Refuse a machine where Triton could not build its driver, which it would only try at the first launch."""
    compiler = shutil.which(os.environ["CC"]) if "CC" in os.environ else shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        raise InvalidArgumentError(
            "device='cuda' needs a C compiler, with which Triton builds its driver. Install gcc or clang (on Debian or "
            "Ubuntu, `apt install gcc`), or set CC to one."
        )
    command = [compiler, "-E", "-xc", f"-I{sysconfig.get_path('include', 'posix_prefix')}", "-"]
    result = subprocess.run(command, input="#include <Python.h>", capture_output=True, text=True, check=False)
    if result.returncode:
        raise InvalidArgumentError(
            "device='cuda' needs the C headers of Python and of the C library, with which Triton builds its driver. "
            f"On Debian or Ubuntu, `apt install python3-dev libc6-dev`. {compiler} said:\n{result.stderr}"
        )


def _find_device() -> torch.device:
    if triton.knobs.runtime.interpret != INTERPRETED:
        raise InvalidArgumentError("TRITON_INTERPRET was changed after Triton was imported. Set it beforehand.")
    if INTERPRETED:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        why = "finds no NVIDIA GPU" if torch.version.cuda else "was built without CUDA"
        raise InvalidArgumentError(
            f"device='cuda' needs a GPU, but torch {torch.__version__} {why}. Use device='cpu'. To test without "
            "a GPU, set TRITON_INTERPRET=1, which runs the same kernels slowly on the CPU."
        )
    if triton.knobs.build.impl is None:
        _check_c_compiler()
    return torch.device("cuda", torch.cuda.current_device())


class Gpu:
    """torch's current CUDA device. Work goes on the calling thread's current stream there."""

    def __init__(self) -> None:
        self.device = _find_device()
        self._index = -1 if self.device.index is None else self.device.index
        self._interpreter = Lock()  # the interpreter keeps its state in globals

    def current(self) -> AbstractContextManager[Any]:
        """Make this GPU current. Triton compiles for the thread's current device, and launches there."""
        return torch.cuda.device(self._index)

    def is_capturing(self) -> bool:
        """Return whether work is being recorded in a CUDA graph, and not run."""
        capturing = self._index >= 0 and torch.cuda.is_current_stream_capturing()
        if capturing and torch.__version__ < "2.11":  # the older allocator of pinned memory does not support graphs
            raise InvalidArgumentError(f"A CUDA graph needs torch 2.11 or newer, and this is {torch.__version__}.")
        return capturing

    def compile(self, function: Any, **constants: Any) -> Kernel:
        """Compile a kernel and load it. Launching the result skips Triton's dispatch and cache lookup."""
        if INTERPRETED:

            def interpret(grid: Grid, arguments: tuple[int, ...]) -> None:
                with self._interpreter, np.errstate(all="ignore"):
                    function[grid](*arguments, **constants)

            return interpret
        fixed = [constants[name] for name in function.arg_names if name.isupper()]
        examples = [_ANY_INTEGER] * (len(function.arg_names) - len(fixed))
        compiled = function.warmup(*examples, grid=(1,), **constants, **OPTIONS)
        run, stream_of, index = compiled.run, triton.runtime.driver.active.get_current_stream, self._index
        loaded = compiled.function, compiled.packed_metadata, None, None, None  # with no hooks for Triton's profiler
        return lambda grid, arguments: run(*grid, 1, stream_of(index), *loaded, *arguments, *fixed)

    def launch(self, kernel: Kernel, grid: Grid, *arguments: int) -> None:
        if grid[1] > MAX_RECORDS or grid[0] * grid[1] > MAX_GRID:
            raise InvalidArgumentError(
                f"This call is too large for a GPU, where one takes at most {MAX_RECORDS:,} features, counted once for "
                f"each batch, and {MAX_GRID:,} tiles of work. It has {grid[1]:,} and {math.prod(grid):,}."
            )
        if grid[0] and grid[1]:
            kernel(grid, arguments)

    def available_memory(self) -> int:
        if self.device.type == "cpu":
            return machine.available_memory()
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def empty(self, *shape: int, dtype: DType) -> torch.Tensor:
        try:
            return torch.empty(size=shape, dtype=torch_type(dtype), device=self.device)
        except torch.OutOfMemoryError:
            raise InvalidArgumentError(
                f"An array of {dtype.name}{list(shape)} does not fit in the {self.available_memory():,} bytes that "
                f"are free on {self.device}."
            ) from None

    def adopt(self, x: Any) -> Any:
        """Wrap a tensor on this device as a `DeviceArray`, and return anything else unchanged.

        It refuses the same tensors that NumPy refuses on the CPU.
        """
        if not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
            return x
        if x.device != self.device:
            if x.device.type != self.device.type:
                return x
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
        if self.is_capturing():
            raise InvalidArgumentError(
                "A CUDA graph would replay this call with the values that an array on the host has now. Pass tensors "
                "on the device, and run the step once before you capture it."
            )
        if x.nbytes > MAX_STAGED_BYTES:  # this path waits for the stream, as any copy from pageable memory does
            flat = np.require(x.ravel(), requirements=["A", "W"]).view(np.uint8)
            return torch.from_numpy(flat).to(self.device, copy=True).view(torch_type(x.dtype)).view(x.shape)
        staging = self.staging(*x.shape, dtype=x.dtype)  # `pin_memory()` would not copy memory that is already pinned
        staging.array[...] = x
        return self.send(staging)

    def staging(self, *shape: int, dtype: DType) -> Staging:
        return Staging(self.device, shape, dtype)

    def send(self, staging: Staging) -> torch.Tensor:
        """Copy to the device, without waiting."""
        return staging.tensor.to(self.device, non_blocking=True, copy=True)

    def fetch(self, tensor: torch.Tensor, into: Staging) -> Callable[[], np.ndarray]:
        """Start a copy to the host. The function returned waits for that copy, but not for any later work."""
        into.tensor.copy_(tensor, non_blocking=True)
        into.copied.record()

        def wait() -> np.ndarray:
            into.copied.synchronize()
            return into.array

        return wait
