"""What the layers above see of a device's memory. Nothing here imports torch."""

from __future__ import annotations

import functools
from typing import Any, Protocol

import numpy as np

from embedrock import dtypes
from embedrock.backends.protocol import Backend, Bags, Buffer, Plan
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
        return tuple(stride * self.dtype.itemsize for stride in self.tensor.stride())

    @property
    def is_writable(self) -> bool:
        """Not if autograd would miss the change, or if an element is repeated."""
        repeats = any(size > 1 and stride == 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return not (self.tensor.requires_grad or (repeats and self.size))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> DeviceArray:
        return DeviceArray(self.tensor[index])

    def reshape(self, *shape: Any) -> DeviceArray:
        return DeviceArray(self.tensor.reshape(*shape))

    def copy(self) -> DeviceArray:
        return DeviceArray(self.tensor.clone())

    def overlaps(self, other: Any) -> bool:
        """Whether the two stretches of memory meet, as `np.may_share_memory` tells it."""
        if not (isinstance(other, DeviceArray) and self.size and other.size):
            return False
        return bool(self.tensor.data_ptr() < other._end() and other.tensor.data_ptr() < self._end())

    def _end(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return int(self.tensor.data_ptr()) + last + self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        tensor = self.tensor.detach().to("cpu", copy=True).contiguous()
        if self.dtype == dtypes.bfloat16:  # which torch does not hand to NumPy
            tensor = tensor.float()
        return np.asarray(tensor.numpy(force=True), self.dtype if dtype is None else dtype)


@functools.cache
def _dtype(torch_dtype: Any) -> DType:
    return dtypes.as_dtype(str(torch_dtype).removeprefix("torch."))


def contiguous(array: Buffer) -> Buffer:
    return DeviceArray(array.tensor.contiguous()) if type(array) is DeviceArray else np.ascontiguousarray(array)


def stand_in(array: DeviceArray) -> np.ndarray:
    """An array of the same dtype and shape that takes no memory, for checks that look at nothing else."""
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


class Device(Backend, Protocol):
    """A back end that is not `on_host`. Wherever it takes a buffer it also takes a NumPy array, which it copies."""

    torch_device: Any

    def adopt(self, x: Any) -> Any:
        """A tensor of this device as a `DeviceArray` of the same memory, and anything else as it is."""

    def place(self, array: Buffer) -> DeviceArray:
        """A buffer as it is, or a copy on the device of a NumPy array."""

    def finite_only(self, plan: Plan) -> Plan:
        """This plan for updates, but raising `NotFinite` rather than use a NaN or an infinity."""

    def bags_of(self, indices: Buffer, segment_ids: Buffer, count: int, *, sort: bool) -> Bags:
        """A bag of `indices` for each of `count` segments. If the ids are bad, a plan will reject the bags."""

    def unique(self, indices: Buffer) -> tuple[DeviceArray, DeviceArray]:
        """As `np.unique` with its inverse."""
