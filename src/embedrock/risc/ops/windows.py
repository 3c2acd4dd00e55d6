"""Ops on windows that slide over images `[batch, height, width, channels]`. Any padding is already in the image."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from embedrock.risc.graph import Op, TensorType, Value
from embedrock.risc.ops.elementwise import Select
from embedrock.risc.ops.indexing import ArgExtreme
from embedrock.risc.ops.structure import Broadcast

PATCH_BYTES = 16 << 20  # a convolution copies out this many bytes of patches at a time


@dataclass(frozen=True)
class Window:
    """The geometry of a sliding window. Each field is a pair: (along the height, along the width)."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    @property
    def extent(self) -> tuple[int, ...]:
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations, strict=True))

    def places(self, image: tuple[int, ...]) -> tuple[int, ...]:
        """Return the batch size, and the number of window positions along the height and along the width."""
        triples = zip(image[1:3], self.extent, self.strides, strict=True)
        return image[0], *((length - extent) // stride + 1 for length, extent, stride in triples)

    def view(self, image: np.ndarray, *, writeable: bool = False) -> np.ndarray:
        """View the image as `[batch, output height, output width, window height, window width, channels]`."""
        windows = sliding_window_view(image, self.extent, (1, 2), writeable=writeable)
        view: np.ndarray = np.moveaxis(windows, 3, -1)
        return view[:, :: self.strides[0], :: self.strides[1], :: self.dilations[0], :: self.dilations[1]]


@dataclass(frozen=True)
class Patches(Op):
    """Extracts the patch under the window at each position. The other ops' gradients are written with it."""

    window: Window

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, (*self.window.places(x.shape), *self.window.size, x.shape[3]))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return self.window.view(x)

    def vjp(self, cotangent: Value, result: Value, x: Value) -> tuple[Value]:
        return (Fold(self.window, x.shape)(cotangent),)


@dataclass(frozen=True)
class Fold(Op):
    """Adds each patch into an image of `shape`, where `Patches` would take it from."""

    window: Window
    shape: tuple[int, ...]

    def infer(self, patches: TensorType) -> TensorType:
        return TensorType(patches.dtype, self.shape)

    def evaluate(self, patches: np.ndarray) -> np.ndarray:
        image = np.zeros(self.shape, patches.dtype)
        target = self.window.view(image, writeable=True)
        # For a fixed window position, or a fixed offset in the window, no cells overlap. Loop over whichever is fewer.
        axes = min((1, 2), (3, 4), key=lambda axes: math.prod(patches.shape[axis] for axis in axes))
        target, patches = np.moveaxis(target, axes, (0, 1)), np.moveaxis(patches, axes, (0, 1))
        for i in np.ndindex(patches.shape[:2]):
            target[i] += patches[i]
        return image

    def vjp(self, cotangent: Value, result: Value, patches: Value) -> tuple[Value]:
        return (Patches(self.window)(cotangent),)


@dataclass(frozen=True)
class Conv(Op):
    """Cross-correlates images with filters of shape `[height, width, channels in, channels out]`."""

    window: Window

    def infer(self, x: TensorType, filters: TensorType) -> TensorType:
        return TensorType(x.dtype, (*self.window.places(x.shape), filters.shape[3]))

    def evaluate(self, x: np.ndarray, filters: np.ndarray) -> np.ndarray:
        result = np.empty((*self.window.places(x.shape), filters.shape[3]), x.dtype)
        if result.size == 0:
            return result
        patches = self.window.view(x)
        batch, height = patches.shape[:2]
        rows = max(PATCH_BYTES // (math.prod(patches.shape[2:]) * x.itemsize), 1)
        images = max(rows // height, 1)
        for image in range(0, batch, images):
            for row in range(0, height, rows):
                block = np.s_[image : image + images, row : row + rows]
                result[block] = np.tensordot(patches[block], filters, 3)
        return result

    def vjp(self, cotangent: Value, result: Value, x: Value, filters: Value) -> tuple[Value, Value]:
        patches = Patches(self.window)(x)
        places, taps, outputs = math.prod(result.shape[:3]), math.prod(filters.shape[:3]), filters.shape[3]
        cotangent = cotangent.reshape(places, outputs)
        return (
            Fold(self.window, x.shape)((cotangent @ filters.reshape(taps, outputs).T).reshape(patches.shape)),
            (patches.reshape(places, taps).T @ cotangent).reshape(filters.shape),
        )


@dataclass(frozen=True)
class Pool(Op):
    """Takes the sum or the maximum of each window, for each channel."""

    kind: Literal["sum", "max"]
    window: Window

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, (*self.window.places(x.shape), x.shape[3]))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        if x.size == 0:  # NumPy may refuse the shape of its view
            return np.empty(self.infer(TensorType.of(x)).shape, x.dtype)
        return np.asarray({"sum": np.add, "max": np.maximum}[self.kind].reduce(self.window.view(x), (3, 4)))

    def vjp(self, cotangent: Value, result: Value, x: Value) -> tuple[Value]:
        patches = Patches(self.window)(x)
        spread = Broadcast(patches.shape)(cotangent[:, :, :, None, None])
        if self.kind == "max":  # the whole gradient goes to the first maximum
            taps = math.prod(self.window.size)
            first = ArgExtreme("argmax", 3)(patches.reshape(*result.shape[:3], taps, x.shape[3]))
            is_first = first[:, :, :, None, None] == np.arange(taps).reshape(*self.window.size, 1)
            spread = Select()(is_first, spread, np.zeros((), x.dtype))
        return (Fold(self.window, x.shape)(spread),)
