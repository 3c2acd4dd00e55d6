"""The binding core, for torch's tensors and threads."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch

from embedrock.backends.devices import Device, DeviceArray
from embedrock.backends.protocol import Scalar
from embedrock.binding.recorder import Record, Recorder
from embedrock.embedding.batch import AnyBatch, Batch
from embedrock.embedding.inputs import read_batch
from embedrock.embedding.keys import with_integer_keys
from embedrock.embedding.step.exchange import ALONE, Call, gather
from embedrock.embedding.step.interface import Engine, Prepared
from embedrock.errors import InvalidArgumentError
from embedrock.torch import batches
from embedrock.torch.distributed import Round
from embedrock.torch.threads import on_torchs_threads

T = TypeVar("T")


class TorchRecorder(Recorder):
    """With tables on a GPU, tensors stay there, and a forward's check of the ids is the only wait of a step."""

    def __init__(self, engine: Engine, frozen: frozenset[str] = frozenset()) -> None:
        super().__init__(engine, frozen)
        self.round, self.is_sharded, self._on_host = Round(), engine.exchange is not ALONE, engine.state.backend.on_host

    def to_array(self, x: Any, copy: bool, floats: bool = False) -> Any:
        if isinstance(x, torch.Tensor):
            if floats and x.is_floating_point():  # under autocast, weights that a layer computes have 16 bits
                x = x.detach().float()
            if not self._on_host:
                return x.clone() if copy else x
            try:
                x = (x.cpu() if x.is_cuda else x).numpy()
            except (TypeError, RuntimeError):
                return x
        return x.copy() if copy and isinstance(x, np.ndarray | list) else x

    def run(self, ids: int, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        # A rank cannot tell from its own batch how many ids it will be asked for.
        return function(*args, **kwargs) if self.is_sharded else on_torchs_threads(ids, function, *args, **kwargs)

    def begin(self, call: Call) -> None:
        self.round.take(call)

    def gradients_of(self, record: Record) -> dict[str | None, Any]:
        if record.versions != versions(record.gradients.values()):
            raise InvalidArgumentError(
                "A gradient of the tables' activations was changed in place between backward() and step(). "
                "It is not copied, so give each backward() a tensor of its own. If a dense parameter's .grad "
                "shares its memory, as after torch.cat with that parameter, multiply the activations by 1 first."
            )
        return super().gradients_of(record)

    def read(self, batch: Any, *, record: bool) -> tuple[AnyBatch, Prepared]:
        """Prepare any form of batch. Also return the caller's own tensors, as a Batch or a dict."""
        self.begin(Call.LOOKUP)
        try:
            given = batches.recognize(batch)
            if isinstance(given, Batch) and batches.is_keyed_jagged(batch):
                # In TorchRec one of these feeds several modules, and each takes its own keys.
                known = [key for key in given.keys if key in self.engine.features]
                if 0 < len(known) < len(given.keys):
                    given = self.select(given, known, getattr(batch, "offset_per_key_or_none", list)())()
            if self.engine.keyed:
                given = with_integer_keys(given, self.engine.keyed)
            return given, self.prepare(given, record=record)
        except Exception as error:
            self.engine.abort(Call.LOOKUP, error)

    def select(
        self, batch: AnyBatch, names: Collection[str], edges: Sequence[int] | None = None
    ) -> Callable[[], dict[str, Any]]:
        """Return a function that cuts some features out of a batch, as views of its tensors.

        For a Batch on a GPU, it waits for the copy of the features' `edges` that is started here, if they are unknown.
        """
        if not isinstance(batch, Batch):
            return lambda: {name: batch[name] for name in names}
        backend = self.engine.state.backend
        (bags,) = read_batch(self.converted(batch, False), backend).parts
        found = np.array(edges) if edges else batches.edges_of(bags, len(batch.keys))
        arrival = cast(Device, backend).fetch(found) if isinstance(found, DeviceArray) else found.view
        return lambda: batches.cut(batch, bags, names, arrival().tolist())

    def tensor(self, prepared: Prepared) -> torch.Tensor:
        """Look up a batch, and return the matrix of its activations."""
        array = self.lookup(prepared)
        return cast(torch.Tensor, array.tensor) if type(array) is DeviceArray else torch.from_numpy(array)

    def on_any_rank(self, flag: torch.Tensor) -> torch.Tensor:
        if not self.is_sharded:
            return flag
        self.round.take(Call.AGREEMENT)
        return flag.new_tensor(any(gather(self.engine.exchange, bool(flag))))

    def scalar(self, x: float | torch.Tensor) -> Scalar:
        """Convert a factor for the gradients. On a GPU it stays a tensor, because reading it would be a wait."""
        return x.detach().double().reshape(()) if isinstance(x, torch.Tensor) and not self._on_host else float(x)


def versions(tensors: Collection[torch.Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]
