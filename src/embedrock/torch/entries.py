"""The tensors of an `Embedding`'s `state_dict`.

They are copies, but `torch.distributed.checkpoint` loads by writing into them. It first asks each for its chunks, which
is the moment at which an entry turns into a view of the table, as those of torch's own modules are. Its hooks are
attributes of each tensor, since much of torch refuses a subclass.
"""

import warnings
import weakref
from typing import Any, NoReturn

import torch

from embedrock.embedding.formats import flat
from embedrock.embedding.state.engine_state import EngineState
from embedrock.embedding.state.storage import Mapped
from embedrock.errors import InvalidArgumentError
from embedrock.torch.recorder import as_tensor


def entries_of(state: EngineState, prefix: str, *, sharded: bool) -> dict[str, torch.Tensor]:
    entries = {}
    for (table, name), array in flat.write(state).items():
        entry = entries[f"{prefix}{table}.{name}"] = torch.from_numpy(array)
        vars(entry).update(_hooks(weakref.ref(entry), weakref.ref(state), table, name))
        if sharded:
            vars(entry)["__create_write_items__"] = _refuse_to_save
    return entries


def memory_of(state: EngineState, table: str) -> dict[str, torch.Tensor]:
    """Return views of a table's rows, slots and step count."""
    arrays, count = state.memory_of(table)
    return {name: as_tensor(array) for name, array in (arrays | {flat.COUNT: count}).items()}


def _hooks(entry: Any, source: "weakref.ref[EngineState]", table: str, name: str) -> dict[str, Any]:
    def chunks() -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        if (state := source()) is not None and name != flat.ROWS:
            if state.tables[table].keys is None and not isinstance(state.storage, Mapped):
                entry().data = memory_of(state, table)[name]
            else:
                message = f"Table {table!r} has DynamicKeys or is read-only, so only load_state_dict() can load it."
                warnings.warn(message, stacklevel=1)
        return [ChunkStorageMetadata(torch.Size([0] * entry().dim()), entry().shape)]

    # A pickle or a copy leaves the hooks behind.
    return {"__create_chunk_list__": chunks, "__getstate__": dict, "__deepcopy__": lambda memo: entry().clone()}


def _refuse_to_save(*_: Any) -> NoReturn:
    raise InvalidArgumentError(
        "torch.distributed.checkpoint would keep one rank's rows of the sharded tables, and lose the others. "
        "Leave the tables out of it, and call their save(path) on every rank."
    )
