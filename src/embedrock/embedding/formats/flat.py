"""An engine's tables as one flat dict of arrays, such as a torch `state_dict`.

A table has the entries "<table>.parameters", "<table>.<slot>" and "<table>.step_count". One with `DynamicKeys` adds
"<table>.keys" and the history of its keys.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from embedrock.embedding.keys import HISTORY, KEYS
from embedrock.embedding.state.engine_state import EngineState
from embedrock.embedding.state.snapshot import Snapshot, TableSnapshot
from embedrock.errors import InvalidArgumentError

COUNT = "step_count"
ROWS = "held.rows"  # of a sharded table, so that one rank's rows cannot be loaded on another


def write(state: EngineState) -> dict[tuple[str, str], np.ndarray]:
    """Copy the state of one step. An entry's key is its table's name and its own."""
    entries: dict[tuple[str, str], Any] = {}
    with state.snapshot() as snapshot:
        for table in snapshot.tables:
            arrays = state.copy(table) | {COUNT: np.array(table.step_count)}
            own = state.tables[table.name]
            if own.is_split or len(own.held) < (own.config.vocabulary_size if own.keys is None else 1):
                arrays[ROWS] = np.array([own.held.start, own.held.stop])
            entries |= {(table.name, key): array for key, array in arrays.items()}
    return entries


def load(
    state: EngineState, entries: Mapping[str, Any], prefix: str, to_array: Callable[[Any], Any]
) -> tuple[list[str], list[str]]:
    """Load all that `entries` has for the tables, or raise with nothing changed. Return missing and unexpected keys."""
    missing, unexpected, tables = [], {key for key in entries if key.startswith(prefix)}, []
    for name, table in state.tables.items():
        arrays = [*table.widths] if table.keys is None else [KEYS, *HISTORY, *table.widths]
        keys = {key: f"{prefix}{name}.{key}" for key in (*arrays, COUNT, ROWS)}
        missing += [full for key, full in keys.items() if full not in entries and key not in (ROWS, *HISTORY)]
        unexpected -= set(keys.values())
        if given := {key: to_array(entries[full]) for key, full in keys.items() if full in entries}:
            tables.append(_checked(state, name, given))
    state.load(Snapshot(tables))
    return missing, sorted(unexpected)


def _checked(state: EngineState, name: str, given: dict[str, Any]) -> TableSnapshot:
    table, count = state.tables[name], given.pop(COUNT, None)
    held = table.held
    rows = range(*np.asarray(given.pop(ROWS)).tolist()) if ROWS in given else range(table.config.vocabulary_size)
    is_other_part = table.is_split and rows not in (held, range(table.config.vocabulary_size))
    if is_other_part or (held and not (rows.start <= held.start and held.stop <= rows.stop)):
        raise InvalidArgumentError(
            f"The state has rows {rows.start} to {rows.stop} of table {name!r}, but this process holds rows "
            f"{held.start} to {held.stop}. To change the number of ranks, use save() and restore()."
        )
    found = state.checked(name, given, rows)
    if table.is_split and rows == held and len(found.rows) < len(given[KEYS]):
        raise InvalidArgumentError(
            f"The state has one rank's keys of table {name!r}, but under this seed some belong to other ranks. "
            "Build the tables with the seed that it had."
        )
    if table.keys is None:
        own = slice(held.start - rows.start, held.stop - rows.start) if held else slice(0)
        found = found._replace(rows=held, arrays={key: read(own).__getitem__ for key, read in found.arrays.items()})
    if count is not None and ((count := np.asarray(count)).shape or count.dtype.kind != "i" or count < 0):
        raise InvalidArgumentError(f"The {COUNT} of table {name!r} must be a count, but is {count!r}.")
    return found._replace(step_count=None if count is None else int(count))
