"""The tables in a `state_dict`: "<table>.parameters", "<table>.<slot>" and "<table>.step_count" for each.

A table with `DynamicKeys` adds "<table>.keys", and what it needs to go on admitting and evicting as before.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from embedrock.embedding.keys import HISTORY, KEYS
from embedrock.embedding.sharded.engine import checked_state
from embedrock.embedding.tables import Table, Tables
from embedrock.errors import InvalidArgumentError

COUNT = "step_count"
ROWS = "held.rows"  # of a sharded table, so that one rank's rows cannot be loaded on another


def describe(tables: Tables, prefix: str) -> dict[str, torch.Tensor]:
    """A copy of the state of one step."""
    state: dict[str, torch.Tensor] = {}
    with tables.lock:
        for name, table in tables.items():
            arrays = tables.retrieve(table, table.held, history=True) | {COUNT: np.array(tables.counts[table.number])}
            if len(table.held) < (table.config.vocabulary_size if table.keys is None else 1):  # keys are never split
                arrays[ROWS] = np.array([table.held.start, table.held.stop])
            state |= {f"{prefix}{name}.{key}": torch.from_numpy(array) for key, array in arrays.items()}
    return state


def restore(tables: Tables, state: Mapping[str, Any], prefix: str) -> tuple[list[str], list[str]]:
    """Load all that `state` has for the tables, or raise with nothing changed. Return missing and unexpected keys."""
    missing, unexpected, found = [], {key for key in state if key.startswith(prefix)}, []
    for name, table in tables.items():
        keys = {key: f"{prefix}{name}.{key}" for key in (*_names(table), COUNT, ROWS)}
        missing += [full for key, full in keys.items() if full not in state and key not in (ROWS, *HISTORY)]
        unexpected -= set(keys.values())
        if given := {key: to_host(state[full]) for key, full in keys.items() if full in state}:
            found.append((table, _arrays(tables, table, given), _count(table, given)))
    with tables.lock:
        for table, arrays, count in found:
            tables.load(table, table.held, arrays)
            if not arrays.keys() >= table.widths.keys():
                tables.counts[table.number] = 0
            elif count is not None:
                tables.counts[table.number] = count
    return missing, sorted(unexpected)


def to_host(x: Any) -> Any:
    """A tensor as an array, with floats in float32, as `load_state_dict` converts them for any module."""
    return (x.float() if x.is_floating_point() else x).numpy(force=True) if isinstance(x, torch.Tensor) else x


def _names(table: Table) -> list[str]:
    return [*table.widths] if table.keys is None else [KEYS, *HISTORY, *table.widths]


def _arrays(tables: Tables, table: Table, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    name, held = table.config.name, table.held
    rows = range(*np.asarray(given[ROWS]).tolist()) if ROWS in given else range(table.config.vocabulary_size)
    if held and not (rows.start <= held.start and held.stop <= rows.stop):
        raise InvalidArgumentError(
            f"The state has rows {rows.start} to {rows.stop} of table {name!r}, but this process holds rows "
            f"{held.start} to {held.stop}. To change the number of ranks, use save() and restore()."
        )
    arrays = checked_state(tables, table, rows, {key: given[key] for key in _names(table) if key in given})
    if table.keys is not None:
        return arrays
    first = held.start - rows.start if held else 0
    return {key: array[first : first + len(held)] for key, array in arrays.items()}


def _count(table: Table, given: Mapping[str, Any]) -> int | None:
    if COUNT not in given:
        return None
    count = np.asarray(given[COUNT])
    if count.shape or count.dtype.kind != "i" or count < 0:
        raise InvalidArgumentError(f"The {COUNT} of table {table.config.name!r} must be a count, but is {count!r}.")
    return int(count)
