"""The binding core, for torch's tensors and threads."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import numpy as np
import torch

from embedrock.backends.devices import Device, DeviceArray
from embedrock.backends.protocol import Buffer, Scalar
from embedrock.binding.recorder import Record, Recorder
from embedrock.dtypes import bfloat16
from embedrock.embedding import joining
from embedrock.embedding.batch import AnyBatch, Batch
from embedrock.embedding.config import activation_shape
from embedrock.embedding.inputs import edges_of, read_batch
from embedrock.embedding.sharded.engine import ShardedEngine
from embedrock.embedding.step.interface import Engine, Prepared
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import ALONE, Call, gather
from embedrock.torch import batches
from embedrock.torch.distributed import Round
from embedrock.torch.threads import on_torchs_threads

_VERSION = operator.attrgetter("_version")


class TorchRecorder(Recorder):
    """With tables on a GPU, tensors stay there, and a forward's check of the ids is the only wait of a step."""

    run: Any = staticmethod(on_torchs_threads)

    def attach(self, engine: Engine) -> None:
        super().attach(engine)
        self.round, self.is_sharded, self.on_host = Round(), engine.exchange is not ALONE, engine.state.backend.on_host
        self.shapes = {name: activation_shape(feature) for name, feature in engine.features.items()}
        """The shape of one example's activation, by feature."""

    def to_array(self, x: Any, floats: bool = False) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        if floats and x.is_floating_point():  # under autocast, weights that a layer computes have 16 bits
            x = x.detach().float()
        try:
            return (x.cpu() if x.is_cuda else x).numpy() if self.on_host else x
        except (TypeError, RuntimeError):
            return x

    def converted(self, batch: AnyBatch) -> AnyBatch:
        if type(batch) is dict and self.on_host and not self.engine.keyed:  # before a conversion of each tensor
            batch = joining.joined(batch, _TENSORS)
        return super().converted(batch)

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

    def read(self, batch: Any, *, record: bool) -> tuple[Prepared, dict[str | None, torch.Tensor]]:
        """Prepare any form of batch. Also return its weights that need a gradient, by feature or under None for all."""
        if self.round:
            self.round.take(Call.LOOKUP)
        try:
            given = batches.recognize(batch)
            if isinstance(given, batches.KeyedJagged):
                known = [key for key in given.keys if key in self.engine.features]
                if 0 < len(known) < len(given.keys):
                    given = self.select(given, known, getattr(batch, "offset_per_key_or_none", list)())()
            learned = batches.learned_weights(given) if torch.is_grad_enabled() else {}
            return self.prepare(given, record=record or bool(learned)), learned
        except Exception as error:
            self.engine.abort(Call.LOOKUP, error)

    def select(
        self, batch: Batch, names: Collection[str], edges: Sequence[int] | None = None
    ) -> Callable[[], dict[str, Any]]:
        """Return a function that cuts some features out of a batch, as views of its tensors.

        On a GPU, it waits for the copy of the features' `edges` that is started here, if they are unknown.
        """
        backend = self.engine.state.backend
        (bags,) = read_batch(self.converted(batch), backend).parts
        found = np.array(edges) if edges else edges_of(bags, len(batch.keys))
        arrival = cast(Device, backend).fetch(found) if isinstance(found, DeviceArray) else found.view
        return lambda: batches.cut(batch, bags, names, arrival().tolist())

    def tensor(self, prepared: Prepared, *, again: bool = False) -> torch.Tensor:
        """Look up a batch, and return the matrix of its activations."""
        # Activation checkpointing repeats a forward during the backward pass.
        return as_tensor(self.lookup(prepared, again=again or torch._C._current_graph_task_id() >= 0))

    def sharded_engine(self) -> ShardedEngine:
        if not isinstance(self.engine, ShardedEngine):
            raise InvalidArgumentError("Only sharded tables can be joined: build them with group=.")
        return self.engine

    @property
    def join_device(self) -> torch.device:
        return getattr(self.engine.exchange, "device", torch.device("cpu"))

    @property
    def join_process_group(self) -> Any:
        return getattr(self.engine.exchange, "group", None)

    def on_any_rank(self, flag: torch.Tensor) -> torch.Tensor:
        if not self.is_sharded:
            return flag
        self.round.take(Call.AGREEMENT)
        return flag.new_tensor(any(gather(self.engine.exchange, bool(flag))))

    def scalar(self, x: float | torch.Tensor) -> Scalar:
        """Convert a factor for the gradients. On a GPU it stays a tensor, because reading it would be a wait."""
        return x.detach().double().reshape(()) if isinstance(x, torch.Tensor) and not self.on_host else float(x)


def _concatenate(tensors: Sequence[torch.Tensor]) -> np.ndarray | None:
    try:
        return torch.cat(list(tensors)).detach().numpy()
    except (TypeError, RuntimeError):  # they are on another device, or of a dtype that NumPy lacks
        return None


_TENSORS = joining.Arrays(torch.Tensor, torch.numel, _concatenate)


def versions(tensors: Collection[torch.Tensor]) -> list[int]:
    return list(map(_VERSION, tensors))


def as_tensor(array: Buffer) -> torch.Tensor:
    """Return a tensor that shares a buffer's memory."""
    if type(array) is DeviceArray:
        return cast(torch.Tensor, array.tensor)
    if array.dtype == bfloat16:  # which torch does not take from NumPy
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_host(x: Any) -> Any:
    """Convert a tensor to an array, with floats in float32, as `load_state_dict` does for any module."""
    return (x.float() if x.is_floating_point() else x).numpy(force=True) if isinstance(x, torch.Tensor) else x
