"""One table as the arrays of a checkpoint. docs/checkpoint-format.md lists them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embedrock import checkpoint
from embedrock.backends.keys import KeyPolicy
from embedrock.backends.protocol import TableBuffers
from embedrock.backends.quantized import Quantized
from embedrock.dtypes import DType, as_dtype, float32, uint8
from embedrock.embedding.config import STORED_DTYPES, TableConfig
from embedrock.embedding.formats.stored_keys import CAPACITIES, StoredKeys
from embedrock.embedding.keys import COUNTS, HISTORY, KEYS, USAGE, WAITING, checked_keys
from embedrock.embedding.state.snapshot import TableSnapshot
from embedrock.embedding.state.table import TableState, check_range
from embedrock.errors import InvalidArgumentError

BITS = {"int8": 8, "int4": 4}
EXPORT_DTYPES = (*STORED_DTYPES, *BITS)


class KeyPart(NamedTuple):
    """How much one rank has of a split table of raw keys."""

    keys: int
    waiting_lines: int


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

    def streams(
        self, table: TableState, snapshot: TableSnapshot, parts: Sequence[KeyPart] = ()
    ) -> dict[str, checkpoint.Stream]:
        """Return the arrays to write for what this process holds. `parts` are all ranks', if raw keys are split."""
        if not (table.held or parts):
            return {}
        rows, piece, found, is_last = self.config.vocabulary_size, table.held, {}, False
        if table.keys is not None:
            holder, counts = table.keys.policy.holder, [part.keys for part in parts] or [len(snapshot.rows)]
            rows, piece, is_last = sum(counts), _piece(counts, holder), holder == len(counts) - 1
            snapshot, found = snapshot._replace(rows=piece), self._key_streams(table.keys.policy, snapshot.keys, parts)
        for array in table.widths if self.config.optimizer else ["parameters"]:
            dtype, shape = self._type(array, rows, table.widths[array])
            own = range(piece.start, shape[0]) if is_last else piece  # with the row for unknown keys
            found[array] = checkpoint.Stream(dtype, shape, functools.partial(self._encoded, snapshot, array), own)
        return {self._name(array): stream for array, stream in found.items()}

    def keys_in(self, reader: checkpoint.Reader) -> StoredKeys:
        return StoredKeys(reader, self._name)

    def rows_in(self, reader: checkpoint.Reader) -> int:
        return self.config.vocabulary_size if self.config.keys is None else len(reader.array(self._name(KEYS)).rows)

    def mapped(self, reader: checkpoint.Reader) -> TableBuffers:
        """Map the parameters from their file, without reading them."""
        self._check_type(reader, "parameters", self.config.dim)
        return TableBuffers((reader.mapped(self._name("parameters")),), quantized=self.quantized)

    def read(
        self, reader: checkpoint.Reader, table: TableState, *, frozen: bool = False, keys_only: bool = False
    ) -> TableSnapshot:
        """Check the stored arrays against `table`, and return a snapshot that reads the rows which it holds.

        If the table is `frozen`, the checkpoint may also have slots.
        """
        rows = range(table.held.start, min(table.held.stop, self.config.vocabulary_size))  # it may have grown
        keys, widths, places = dict[str, np.ndarray](), {} if keys_only else table.widths, None
        needed, prefix = [*table.widths, *self._key_arrays], self._name("")
        stored = [array.removeprefix(prefix) for array in reader.arrays if array.rpartition("/")[0] + "/" == prefix]
        if not frozen and set(stored) - {CAPACITIES} != set(needed):  # then the optimizer is not the one that was saved
            raise reader.error(f"table {self.config.name!r} needs the arrays {needed}, but was saved with {stored}")
        for array, width in widths.items():
            self._check_type(reader, array, width)
        if table.keys is not None and (table.held or table.is_split):
            if table.is_split or CAPACITIES in stored:
                places, keys = self.keys_in(reader).own(table.keys.policy, history=USAGE in needed)
            else:
                keys = {name: reader.read(self._name(name)) for name in self._key_arrays}
            try:
                rows = range(len((keys := checked_keys(table.keys, keys))[KEYS]))
            except InvalidArgumentError as error:
                raise reader.error(str(error)) from None

        def decoded(array: str, part: slice) -> np.ndarray:
            if places is None:
                values = reader.read(self._name(array), rows[part].start, rows[part].stop)
            else:
                values = self.keys_in(reader).take(array, places[part])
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

    def _key_streams(
        self, policy: KeyPolicy, keys: Mapping[str, np.ndarray], parts: Sequence[KeyPart]
    ) -> dict[str, checkpoint.Stream]:
        arrays = {name: keys[name] for name in self._key_arrays}
        if not parts:
            return {name: checkpoint.Stream.of(array) for name, array in arrays.items()}
        if COUNTS in arrays:  # these have a row for each rank
            arrays |= {COUNTS: arrays[COUNTS][None], CAPACITIES: np.array([policy.capacity])}
        counts, lines = zip(*parts, strict=True)
        lengths = {KEYS: counts, USAGE: counts, WAITING: lines}
        return {name: _stream(x, lengths.get(name, [1] * len(parts)), policy.holder) for name, x in arrays.items()}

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


def _piece(lengths: Sequence[int], holder: int) -> range:
    return range(sum(lengths[:holder]), sum(lengths[: holder + 1]))


def _stream(own: np.ndarray, lengths: Sequence[int], holder: int) -> checkpoint.Stream:
    """Describe one rank's piece of an array, given the lengths of all ranks'."""
    piece, shape = _piece(lengths, holder), (sum(lengths), *own.shape[1:])
    return checkpoint.Stream(own.dtype, shape, lambda start, stop: own[start - piece.start : stop - piece.start], piece)
