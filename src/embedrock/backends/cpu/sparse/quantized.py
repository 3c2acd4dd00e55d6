"""Lets the lookup kernels read quantized rows, which are widened to float32 in registers."""

from dataclasses import dataclass

from embedrock.backends.cpu.llvm import Array, Columns, Expr, Kernel, Operand, Rows
from embedrock.backends.cpu.llvm.lanes import split_lanes
from embedrock.backends.cpu.sparse.records import Layout
from embedrock.backends.protocol import TableBuffers
from embedrock.backends.quantized import Quantized
from embedrock.dtypes import float32, int32, uint8, uint16


@dataclass(frozen=True)
class QuantizedLayout(Layout):
    """The layout of a quantized table, which kernels read as if it were one float32 array."""

    format: Quantized

    @staticmethod
    def of_codes(table: TableBuffers, format: Quantized) -> "QuantizedLayout":
        return QuantizedLayout(((format.dim, table.arrays[0].strides[0], float32),), False, format)

    @property
    def row_bytes(self) -> int:
        return self.format.row_bytes

    def rows(self, k: Kernel, addresses: Expr) -> list[Rows]:
        return [_Rows(k, Array(k, addresses)[0], self.arrays[0][1], self.format)]


class _Rows(Rows):
    def __init__(self, k: Kernel, address: Expr, stride: int, format: Quantized) -> None:
        super().__init__(k, address, stride, uint8)
        self._format = format

    def __getitem__(self, row: Operand) -> Array:
        return _Row(super().__getitem__(row), self._format)


class _Row(Array):
    def __init__(self, codes: Array, format: Quantized) -> None:
        super().__init__(codes.k, codes.address, float32)
        self._codes, self._format = codes, format

    def load(self, columns: Columns, mask: Expr | None = None) -> Expr:
        assert mask is None
        codes = self._codes[self._bytes(columns)]
        if self._format.bits == 4:
            pairs = codes.astype(uint16)
            codes = split_lanes((pairs | pairs << 4) & 0x0F0F, uint8).slice(0, columns.lanes)
        scale, offset = (Array(self.k, self.address + self._format.code_bytes, float32)[i] for i in range(2))
        return self.k.multiply_add(codes.astype(int32).astype(float32), scale, offset)

    def prefetch(self, columns: Columns, *, write: bool = False, level: int = 1) -> None:
        self._codes.prefetch(self._bytes(columns), level=level)
        self._codes.prefetch(Columns(self._format.row_bytes - 1, 1), level=level)  # the scale and the offset

    def _bytes(self, columns: Columns) -> Columns:
        per_byte = 8 // self._format.bits
        return Columns(columns.start // per_byte, -(-columns.lanes // per_byte))
