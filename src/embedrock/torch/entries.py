"""The tensors of an `Embedding`'s `state_dict`.

They are copies, but `torch.distributed.checkpoint` loads by writing into them. It first asks each for its chunks, which
is the moment at which an entry turns into a view of the table, as those of torch's own modules are.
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
    entries: dict[str, torch.Tensor] = {}
    for (table, name), array in flat.write(state).items():
        entry = entries[f"{prefix}{table}.{name}"] = torch.from_numpy(array).as_subclass(Share if sharded else Entry)
        entry.source = weakref.ref(state), table, name
    return entries


def memory_of(state: EngineState, table: str) -> dict[str, torch.Tensor]:
    """Return views of a table's rows, slots and step count."""
    arrays, count = state.memory_of(table)
    return {name: as_tensor(array) for name, array in (arrays | {flat.COUNT: count}).items()}


class Entry(torch.Tensor):
    """Whatever is made from it, as by an op, a copy or a pickle, is a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    source: tuple["weakref.ref[EngineState]", str, str]

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        reference, table, name = self.source
        if (state := reference()) is not None and name != flat.ROWS:
            if state.tables[table].keys is None and not isinstance(state.storage, Mapped):
                self.data = memory_of(state, table)[name]
            else:
                message = f"Table {table!r} has DynamicKeys or is read-only, so only load_state_dict() can load it."
                warnings.warn(message, stacklevel=1)
        return [ChunkStorageMetadata(torch.Size([0] * self.dim()), self.shape)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self.detach())


class Share(Entry):
    """One rank's part of sharded tables."""

    def __create_write_items__(self, *_: Any) -> NoReturn:
        raise InvalidArgumentError(
            "torch.distributed.checkpoint would keep one rank's rows of the sharded tables, and lose the others. "
            "Leave the tables out of it, and call their save(path) on every rank."
        )
