"""Rows of 8-bit or 4-bit codes. A value is `code * scale + offset`, with a float32 scale and offset for each row."""

from dataclasses import dataclass

import numpy as np

from embedrock.dtypes import float32, float64


@dataclass(frozen=True)
class Quantized:
    """The layout of a quantized row: its codes, its scale, its offset.

    Of two 4-bit codes in a byte, the first is the low one.
    """

    bits: int
    dim: int

    @property
    def code_bytes(self) -> int:
        return -(-self.dim * self.bits // 8)

    @property
    def row_bytes(self) -> int:
        return self.code_bytes + 2 * float32.itemsize

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """Round each value to the nearest of the levels that spread evenly from its row's minimum to its maximum."""
        top, offsets = 2**self.bits - 1, rows.min(axis=1, keepdims=True)
        scales = ((rows.max(axis=1, keepdims=True) - offsets.astype(float64)) / top).astype(float32)
        codes = np.rint((rows - offsets) / np.where(scales == 0, 1, scales)).clip(0, top).astype(np.uint8)
        if self.bits == 4:
            codes = np.pad(codes, ((0, 0), (0, self.dim % 2)))
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        return np.concatenate([codes, scales.view(np.uint8), offsets.view(np.uint8)], axis=1)

    def decode(self, rows: np.ndarray) -> np.ndarray:
        codes, pairs = rows[:, : self.code_bytes], np.ascontiguousarray(rows[:, self.code_bytes :]).view(float32)
        if self.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], axis=2).reshape(len(rows), 2 * self.code_bytes)[:, : self.dim]
        return np.asarray(codes * pairs[:, :1] + pairs[:, 1:])
