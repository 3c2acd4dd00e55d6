"""The interface of a GPU back end, and of the arrays in its memory. Nothing here imports torch."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from embedrock import dtypes
from embedrock.backends.protocol import Backend, Bags, Buffer, Plan, Route
from embedrock.dtypes import DType


class DeviceArray:
    """A device's buffer: a torch tensor that describes itself as NumPy would. `np.asarray` waits, and copies it."""

    __slots__ = ("dtype", "shape", "tensor")

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.dtype = _dtype(tensor.dtype)
        self.shape: tuple[int, ...] = tuple(tensor.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(self.tensor.numel())

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple([stride * self.dtype.itemsize for stride in self.tensor.stride()])

    @property
    def is_writable(self) -> bool:
        """False if autograd would miss a write, or if several elements share one address."""
        repeats = any(size > 1 and stride == 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return not (self.tensor.requires_grad or (repeats and self.size))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> DeviceArray:
        return DeviceArray(self.tensor[index])

    def __setitem__(self, index: Any, values: DeviceArray) -> None:
        self.tensor[index] = values.tensor

    def __mul__(self, factor: Any) -> DeviceArray:
        return DeviceArray(self.tensor * factor)

    def reshape(self, *shape: Any) -> DeviceArray:
        return DeviceArray(self.tensor.reshape(*shape))

    def copy(self) -> DeviceArray:
        return DeviceArray(self.tensor.clone())

    @property
    def extent(self) -> tuple[int, int]:
        """The address of its first byte, and that after its last."""
        if not self.size:
            return 0, 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.tensor.data_ptr(), self.tensor.data_ptr() + last + self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        tensor = self.tensor.detach().to("cpu", copy=True).contiguous()
        if self.dtype == dtypes.bfloat16:  # which torch does not hand to NumPy
            tensor = tensor.float()
        return np.asarray(tensor.numpy(force=True), self.dtype if dtype is None else dtype)


@functools.cache
def _dtype(torch_dtype: Any) -> DType:
    return dtypes.as_dtype(str(torch_dtype).removeprefix("torch."))


def share_memory(array: Buffer, other: Any) -> bool:
    """Return whether two arrays have a byte in common. Different columns of one matrix do not."""
    if type(array) is not DeviceArray:
        return isinstance(other, np.ndarray) and np.shares_memory(array, other)
    if type(other) is not DeviceArray:
        return False
    (start, end), (other_start, other_end) = array.extent, other.extent
    return start < other_end and other_start < end and np.shares_memory(_addresses(array), _addresses(other))


def _addresses(array: DeviceArray) -> np.ndarray:
    """Make a NumPy array at the same addresses, only to test for overlap. Reading it would crash."""
    layout = {"shape": array.shape, "strides": array.strides, "typestr": f"|S{array.dtype.itemsize}", "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=layout | {"data": (array.tensor.data_ptr(), True)}))


def contiguous(array: Buffer) -> Buffer:
    if type(array) is not DeviceArray:
        return np.ascontiguousarray(array)
    return array if array.tensor.is_contiguous() else DeviceArray(array.tensor.contiguous())


def concatenate(vectors: Sequence[Buffer]) -> Buffer:
    if type(vectors[0]) is not DeviceArray:
        return np.concatenate(vectors)
    return DeviceArray(sys.modules["torch"].cat([vector.tensor for vector in vectors]))


def placed(array: np.ndarray, backend: Backend) -> Buffer:
    """Return the array in the back end's memory: itself on the host, or a copy on a device."""
    return array if backend.on_host else cast(Device, backend).place(array)


def stand_in(array: DeviceArray) -> np.ndarray:
    """Return a NumPy array of the same dtype and shape that takes no memory, for checks of those alone."""
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


class Doubt(NamedTuple):
    """An input check whose result has not been copied from the device yet."""

    is_bad: DeviceArray
    explain: Callable[[], object]
    """Raises the error. Only a failing call pays for what this copies to the host."""


class Ledger(Protocol):
    """What a device keeps for an engine whose calls never wait for it, and may be replayed without the host."""

    counts: Any
    """A tensor with each table's step count."""

    def is_capturing(self) -> bool:
        """Return whether this thread's calls are being recorded, to be replayed."""

    def news(self, *, wait: bool) -> np.ndarray | None:
        """Return the faults that were not returned before, if any. Without `wait`, the latest may come next time.

        There is a row for each feature: how many ids were out of range, and a number that is 0 if offsets were good.
        """


class Device(Backend, Protocol):
    """A back end that is not `on_host`. Wherever it takes a buffer it also takes a NumPy array, which it copies.

    Of these methods, only `settle` and the result of `fetch` wait for the device.
    """

    def ledger(self, counts: np.ndarray, features: int) -> Ledger:
        """Start a ledger from the tables' step counts so far."""

    def plan(self, routes: Sequence[Route], dtype: DType, *, update: bool, ledger: Ledger | None = None) -> Plan:
        """Compile these routes. With a `ledger`, the plan never waits and reports its faults there.

        Its lookup of a bad batch gives zeros. The `counts` of its update are what a good batch adds to the ledger's.
        """

    def adopt(self, x: Any) -> Any:
        """Wrap a tensor of this device in a `DeviceArray`, without copying. Return anything else as it is."""

    def place(self, array: Buffer) -> DeviceArray:
        """Copy a NumPy array to the device. Return a buffer that is there already as it is."""

    def fetch(self, array: DeviceArray) -> Callable[[], np.ndarray]:
        """Start a copy to the host. The function returned waits for that copy, but not for any later work."""

    def settle(self, doubts: Sequence[Doubt], *numbers: DeviceArray) -> list[int]:
        """Wait once, raise the error of the first check that failed, and return `numbers` as Python integers."""

    def outside(self, ids: DeviceArray, bound: int) -> DeviceArray:
        """Compute whether any id lies outside [0, bound)."""

    def unsorted(self, ids: DeviceArray) -> DeviceArray:
        """Compute whether any id is below the one before it."""

    def finite_only(self, plan: Plan) -> Plan:
        """Return a copy of an update plan that raises `NotFinite` if it meets a NaN or an infinity."""

    def bags_of(self, indices: DeviceArray, segment_ids: DeviceArray, count: int, *, sort: bool) -> Bags:
        """Group `indices` into a bag for each of `count` segments. Bad `segment_ids` give wrong bags, but safe ones."""

    def unique(self, ids: DeviceArray) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        """Return the values of `np.unique`, padded to the length of `ids`, its inverse, and the number of values."""
