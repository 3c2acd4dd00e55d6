"""A table as the arrays of a checkpoint. docs/checkpoint-format.md lists them."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from embedrock import checkpoint
from embedrock.backends import protocol
from embedrock.backends.quantized import Quantized
from embedrock.dtypes import DType, as_dtype, float32, uint8
from embedrock.embedding.config import STORED_DTYPES, TableConfig
from embedrock.embedding.keys import HISTORY, KEYS, checked_keys, read_keys, write_keys
from embedrock.embedding.tables import Table, check_range
from embedrock.errors import InvalidArgumentError

BITS = {"int8": 8, "int4": 4}
EXPORT_DTYPES = (*STORED_DTYPES, *BITS)


@dataclass(frozen=True)
class Form:
    """How a table is stored: the configuration that it comes back with, and whether its parameters are quantized."""

    config: TableConfig
    bits: int | None = None

    @staticmethod
    def exported(config: TableConfig, dtype: str | None) -> "Form":
        """Rows so short that a scale and an offset would make them longer stay float32."""
        frozen = dataclasses.replace(config, optimizer=None)
        if dtype not in BITS:
            return Form(dataclasses.replace(frozen, dtype=dtype or config.dtype))  # type: ignore[arg-type]
        pays = Quantized(BITS[dtype], config.dim).row_bytes < config.dim * float32.itemsize
        return Form(dataclasses.replace(frozen, dtype="float32"), BITS[dtype] if pays else None)

    @property
    def quantized(self) -> Quantized | None:
        return None if self.bits is None else Quantized(self.bits, self.config.dim)

    @property
    def key_arrays(self) -> list[str]:
        """Only a table that trains needs the history of its keys."""
        if self.config.keys is None:
            return []
        return [KEYS] if self.config.optimizer is None else [KEYS, *HISTORY]

    def name(self, array: str) -> str:
        return "/".join(("tables", self.config.name, array))  # a format string would spell a string enum by its class

    def type_of(self, array: str, rows: int, width: int) -> tuple[DType, tuple[int, int]]:
        """With keys, the parameters end in a row of zeros, for a mapped table's unknown keys to read."""
        if array != "parameters":
            return float32, (rows, width)
        rows += self.config.keys is not None
        if self.quantized:
            return uint8, (rows, self.quantized.row_bytes)
        return as_dtype(self.config.dtype), (rows, width)

    def rows_in(self, reader: checkpoint.Reader) -> int:
        return self.config.vocabulary_size if self.config.keys is None else len(reader.array(self.name(KEYS)).rows)


def streams(table: Table, form: Form) -> dict[str, checkpoint.Stream]:
    """What this process holds of a table."""
    if not table.held:
        return {}
    trains, found = form.config.optimizer is not None, {}
    rows, piece = (table.config.vocabulary_size, table.held) if table.keys is None else (len(table.keys), None)
    for array in table.widths if trains else ["parameters"]:
        dtype, shape = form.type_of(array, rows, table.widths[array])
        found[array] = checkpoint.Stream(dtype, shape, _reader(table, form, array), piece)
    if table.keys is not None:
        for array, values in read_keys(table.keys, history=trains).items():
            found[array] = checkpoint.Stream.of(values)
    return {form.name(array): stream for array, stream in found.items()}


def _reader(table: Table, form: Form, array: str) -> Callable[[int, int], np.ndarray]:
    what, dtype = f"Table {table.config.name!r}", as_dtype(form.config.dtype)

    def read(start: int, stop: int) -> np.ndarray:
        values = table.read(array, range(start, min(stop, table.in_use.stop)))
        if start + len(values) < stop:  # the row for unknown keys
            values = np.concatenate([values, np.zeros((1, table.config.dim), values.dtype)])
        if array != "parameters" or (values.dtype == dtype and not form.quantized):
            return values
        values = values.astype(float32, copy=False)
        if form.quantized is None:
            check_range(what, values, dtype)
            return values.astype(dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            is_finite = np.isfinite(np.ptp(values, axis=1))
        if not is_finite.all():
            row = start + is_finite.argmin()
            raise InvalidArgumentError(f"{what} cannot be quantized: the range of row {row} is not finite.")
        return form.quantized.encode(values)

    return read


def check_arrays(reader: checkpoint.Reader, table: Table, form: Form) -> None:
    """A slot that is missing or left over means that the optimizer is not the one that was saved."""
    needed, prefix = [*table.widths, *form.key_arrays], form.name("")
    stored = [array.removeprefix(prefix) for array in reader.arrays if array.rpartition("/")[0] + "/" == prefix]
    if set(stored) != set(needed):
        raise reader.error(f"table {form.config.name!r} needs the arrays {needed}, but was saved with {stored}")
    for array, width in table.widths.items():
        _check_type(reader, form, array, width)


def _check_type(reader: checkpoint.Reader, form: Form, array: str, width: int) -> None:
    found, (dtype, shape) = reader.array(form.name(array)), form.type_of(array, form.rows_in(reader), width)
    if (found.dtype, found.shape) != (dtype, shape):
        raise reader.error(
            f"{array!r} of table {form.config.name!r} must be {dtype}{list(shape)}, "
            f"but was saved as {found.dtype}{list(found.shape)}"
        )


def mapped(reader: checkpoint.Reader, form: Form) -> protocol.Table:
    _check_type(reader, form, "parameters", form.config.dim)
    return protocol.Table((reader.mapped(form.name("parameters")),), quantized=form.quantized)


def fill_keys(reader: checkpoint.Reader, table: Table, form: Form) -> None:
    if table.keys is not None and table.held:
        arrays = {name: reader.read(form.name(name)) for name in form.key_arrays}
        try:
            write_keys(table.keys, checked_keys(table.keys, arrays))
        except InvalidArgumentError as error:
            raise reader.error(str(error)) from None


def fill_rows(reader: checkpoint.Reader, table: Table, form: Form) -> None:
    for array, width in table.widths.items():
        for start, stop in checkpoint.chunks(table.in_use, width * float32.itemsize):
            values = reader.read(form.name(array), start, stop)
            table.write(array, range(start, stop), form.quantized.decode(values) if form.quantized else values)
