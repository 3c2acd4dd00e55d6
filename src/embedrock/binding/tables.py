"""`HostTables`, the methods for reading and storing tables that the TensorFlow, Keras and JAX bindings share."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from embedrock.dtypes import HALVES, DType, float32
from embedrock.embedding.config import FeatureConfig
from embedrock.embedding.engine import Embedding
from embedrock.embedding.state.engine_state import EngineState
from embedrock.errors import InvalidArgumentError


class HostTables:
    def _settled(self) -> Embedding:
        """Wait for the framework's pending calls, and return the tables."""
        raise NotImplementedError

    @property
    def features(self) -> Mapping[str, FeatureConfig]:
        """The features by name.

        Example:
            >>> list(tables.features)
            ['item']
        """
        return self._settled().features

    @property
    def dropped_ids(self) -> dict[str, int]:
        """For each feature whose `invalid_ids` is "drop" or "zero", how many invalid ids its lookups have left out.

        Example:
            >>> tables.dropped_ids
            {}
        """
        return self._settled().dropped_ids

    def retrieve(self, table: str) -> dict[str, np.ndarray]:
        """Copy a table and its optimizer's slots.

        Args:
            table: The table's name.
        Returns:
            NumPy arrays by name: "parameters" and each slot.
        Example:
            >>> tables.retrieve("items")["parameters"].shape
            (4, 2)
        """
        return self._settled().retrieve(table)

    def load(self, table: str, state: Mapping[str, Any]) -> None:
        """Overwrite a table with the given values.

        Args:
            table: The table's name.
            state: What `retrieve` returns. If only "parameters" is given, the optimizer's slots are reset.
        Raises:
            InvalidArgumentError: A name or shape does not match the table. The table is then unchanged.
        Example:
            >>> tables.load("items", {"parameters": np.zeros((4, 2), np.float32)})
        """
        self._settled().load(table, state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tables as a checkpoint, which `er.Embedding.restore` reads.

        Args:
            path: The folder, which is created if it is missing.
        Raises:
            OSError: The files cannot be written.
        Example:
            >>> tables.save("checkpoint")
        """
        self._settled().save(path)


class Piece(NamedTuple):
    """One array of a table's state, whose shape never changes. A framework saves and restores it as a variable."""

    state: EngineState
    table: str
    name: str
    memory: np.ndarray
    after_writing: Callable[[], None] | None = None

    def read(self) -> np.ndarray:
        with self.state.lock:
            return self.memory.astype(self.dtype, order="C")

    def write(self, values: Any) -> None:
        if (values := np.asarray(values)).shape != self.memory.shape:
            raise InvalidArgumentError(
                f"{self.name!r} of table {self.table!r} has shape {list(self.memory.shape)}, "
                f"but was given {list(values.shape)}."
            )
        with self.state.lock:
            self.memory[...] = values
            if self.after_writing:
                self.after_writing()

    @property
    def dtype(self) -> DType:
        return float32 if self.memory.dtype in HALVES else self.memory.dtype


def pieces_of(state: EngineState) -> list[Piece]:
    """List all that training changes. A table's pieces must be written in this order."""
    pieces = []
    for name, table in state.tables.items():
        arrays, count = state.memory_of(name)
        piece = functools.partial(Piece, state, name)
        pieces += [piece(key, array) for key, array in (arrays | {"step_count": count}).items()]
        if (keys := table.keys) is not None:
            pieces += [piece("keys", keys.entries), piece("keys.waiting", keys.waiting)]
            pieces += [piece("keys.counters", keys.counters, keys.reindex)]
    return pieces
