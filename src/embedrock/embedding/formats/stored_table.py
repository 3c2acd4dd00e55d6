"""One table as the arrays of a checkpoint. docs/checkpoint-format.md lists them."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

from embedrock import checkpoint
from embedrock.backends.protocol import TableBuffers
from embedrock.backends.quantized import Quantized
from embedrock.dtypes import DType, as_dtype, float32, uint8
from embedrock.embedding.config import STORED_DTYPES, TableConfig
from embedrock.embedding.keys import HISTORY, KEYS, checked_keys
from embedrock.embedding.state.snapshot import TableSnapshot
from embedrock.embedding.state.table import TableState, check_range
from embedrock.errors import InvalidArgumentError

BITS = {"int8": 8, "int4": 4}
EXPORT_DTYPES = (*STORED_DTYPES, *BITS)


@dataclass(frozen=True)
class StoredTable:
    """How a table is stored: the configuration that it is restored with, and the bits of its quantized parameters."""

    config: TableConfig
    bits: int | None = None

    @staticmethod
    def exported(config: TableConfig, dtype: str | None) -> "StoredTable":
        """Choose the form of an export. Rows so short that quantizing would make them longer stay float32."""
        frozen = dataclasses.replace(config, optimizer=None)
        if dtype not in BITS:
            return StoredTable(dataclasses.replace(frozen, dtype=dtype or config.dtype))  # type: ignore[arg-type]
        pays = Quantized(BITS[dtype], config.dim).row_bytes < config.dim * float32.itemsize
        return StoredTable(dataclasses.replace(frozen, dtype="float32"), BITS[dtype] if pays else None)

    def streams(self, table: TableState, snapshot: TableSnapshot) -> dict[str, checkpoint.Stream]:
        """Return the arrays to write for the part of the table that this process holds."""
        if not table.held:
            return {}
        found = {}
        rows, piece = (self.config.vocabulary_size, table.held) if table.keys is None else (len(snapshot.rows), None)
        for array in table.widths if self.config.optimizer else ["parameters"]:
            dtype, shape = self._type(array, rows, table.widths[array])
            found[array] = checkpoint.Stream(dtype, shape, functools.partial(self._encoded, snapshot, array), piece)
        found |= {array: checkpoint.Stream.of(snapshot.keys[array]) for array in self._key_arrays}
        return {self._name(array): stream for array, stream in found.items()}

    def rows_in(self, reader: checkpoint.Reader) -> int:
        return self.config.vocabulary_size if self.config.keys is None else len(reader.array(self._name(KEYS)).rows)

    def mapped(self, reader: checkpoint.Reader) -> TableBuffers:
        """Map the parameters from their file, without reading them."""
        self._check_type(reader, "parameters", self.config.dim)
        return TableBuffers((reader.mapped(self._name("parameters")),), quantized=self.quantized)

    def read(self, reader: checkpoint.Reader, table: TableState, *, keys_only: bool) -> TableSnapshot:
        """Check the stored arrays against `table`, and return a snapshot that reads the rows which it holds."""
        rows = range(table.held.start, min(table.held.stop, self.config.vocabulary_size))  # it may have grown
        keys, widths = {}, {} if keys_only else table.widths
        needed, prefix = [*table.widths, *self._key_arrays], self._name("")
        stored = [array.removeprefix(prefix) for array in reader.arrays if array.rpartition("/")[0] + "/" == prefix]
        if not keys_only and set(stored) != set(needed):  # then the optimizer is not the one that was saved
            raise reader.error(f"table {self.config.name!r} needs the arrays {needed}, but was saved with {stored}")
        for array, width in widths.items():
            self._check_type(reader, array, width)
        if table.keys is not None and table.held:
            rows, keys = range(self.rows_in(reader)), {name: reader.read(self._name(name)) for name in self._key_arrays}
            try:
                keys = checked_keys(table.keys, keys)
            except InvalidArgumentError as error:
                raise reader.error(str(error)) from None

        def decoded(array: str, part: slice) -> np.ndarray:
            values = reader.read(self._name(array), rows[part].start, rows[part].stop)
            return self.quantized.decode(values) if self.quantized else values

        return TableSnapshot(
            self.config.name, rows, {array: functools.partial(decoded, array) for array in widths}, keys
        )

    @property
    def quantized(self) -> Quantized | None:
        return None if self.bits is None else Quantized(self.bits, self.config.dim)

    @property
    def _key_arrays(self) -> list[str]:
        if self.config.keys is None:
            return []
        return [KEYS] if self.config.optimizer is None else [KEYS, *HISTORY]  # only training needs the history

    def _name(self, array: str) -> str:
        return "/".join(("tables", self.config.name, array))  # a format string would spell a string enum by its class

    def _type(self, array: str, rows: int, width: int) -> tuple[DType, tuple[int, int]]:
        if array != "parameters":
            return float32, (rows, width)
        rows += self.config.keys is not None  # a last row of zeros, which a mapped table's unknown keys read
        if self.quantized:
            return uint8, (rows, self.quantized.row_bytes)
        return as_dtype(self.config.dtype), (rows, width)

    def _check_type(self, reader: checkpoint.Reader, array: str, width: int) -> None:
        found, (dtype, shape) = reader.array(self._name(array)), self._type(array, self.rows_in(reader), width)
        if (found.dtype, found.shape) != (dtype, shape):
            raise reader.error(
                f"{array!r} of table {self.config.name!r} must be {dtype}{list(shape)}, "
                f"but was saved as {found.dtype}{list(found.shape)}"
            )

    def _encoded(self, snapshot: TableSnapshot, array: str, start: int, stop: int) -> np.ndarray:
        """Read rows [start, stop) of an array, and convert them to their stored form."""
        what, dtype = f"Table {self.config.name!r}", as_dtype(self.config.dtype)
        values = snapshot.arrays[array](slice(start - snapshot.rows.start, stop - snapshot.rows.start))
        if start + len(values) < stop:  # the row for unknown keys
            values = np.concatenate([values, np.zeros((1, self.config.dim), values.dtype)])
        if array != "parameters" or (values.dtype == dtype and not self.quantized):
            return values
        values = values.astype(float32, copy=False)
        if self.quantized is None:
            check_range(what, values, dtype)
            return values.astype(dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            is_finite = np.isfinite(np.ptp(values, axis=1))
        if not is_finite.all():
            row = start + is_finite.argmin()
            raise InvalidArgumentError(f"{what} cannot be quantized: the range of row {row} is not finite.")
        return self.quantized.encode(values)
