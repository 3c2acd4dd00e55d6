"""The processes of a run: this one alone, or those that torchrun has started."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from embedrock import arguments
from embedrock.checkpoint.folder import AnyPath
from embedrock.data.dataset import Dataset
from embedrock.errors import InvalidArgumentError
from embedrock.models import folder
from embedrock.models.folder import RunFolder
from embedrock.models.learner import Learner
from embedrock.models.settings import Settings

T = TypeVar("T")


class Ranks:
    """All that a run does differently in several processes. This class is the case of one."""

    is_first = True
    """Whether this is the rank that prints, and that looks after the folder."""

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Wait until all ranks have run this block. If it raises on one, all raise."""
        return contextlib.nullcontext()

    def from_first(self, value: T) -> T:
        """The first rank's `value`."""
        return value

    def check_same(self, what: str, value: Any) -> None:
        pass

    def claim(self, out: AnyPath | None) -> contextlib.AbstractContextManager[RunFolder]:
        return RunFolder.claim(out)

    def new_learner(self, dataset: Dataset, settings: Settings, device: str) -> Learner:
        return Learner.new(dataset.encoder, settings, dataset.label_mean, dataset.label_deviation, device)

    def save(self, path: Path, learner: Learner, run: dict[str, Any]) -> None:
        folder.save(path, learner, run)

    def load(self, path: Path, device: str) -> Learner:
        return folder.load(path, device)


@contextlib.contextmanager
def launched(device: str, timeout: float) -> Iterator[Ranks]:
    """The ranks that the environment describes. Without torchrun's variables, torch is not imported."""
    arguments.number("--rank-timeout", timeout, above=0, at_most=1e6)
    if not {"RANK", "MASTER_ADDR"} <= os.environ.keys() or os.environ.get("WORLD_SIZE", "1") == "1":
        yield Ranks()
        return
    if device == "cuda":
        raise InvalidArgumentError("Sharded tables live in host memory, so --device cuda needs a single process.")
    from embedrock.models.sharded import ManyRanks
    from embedrock.torch.distributed import launched_group

    with launched_group(timeout) as exchange:
        yield ManyRanks(exchange)
