"""Coordinates the processes of a run: this one alone, or those that torchrun has started."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from embedrock import arguments
from embedrock.checkpoint.folder import AnyPath
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import ALONE, Exchange, all_or_none, gather
from embedrock.models.folder import RunFolder


@contextlib.contextmanager
def launched(device: str, timeout: float) -> Iterator[Exchange]:
    """Connect to the ranks that the environment describes. Without torchrun's variables, torch is not imported."""
    arguments.number("--rank-timeout", timeout, above=0, at_most=1e6)
    if not {"RANK", "MASTER_ADDR"} <= os.environ.keys() or os.environ.get("WORLD_SIZE", "1") == "1":
        yield ALONE
        return
    if device == "cuda":
        raise InvalidArgumentError("Sharded tables live in host memory, so --device cuda needs a single process.")
    from embedrock.torch.distributed import launched_group

    with launched_group(timeout) as exchange:
        yield exchange


@contextlib.contextmanager
def claim(exchange: Exchange, out: AnyPath | None) -> Iterator[RunFolder]:
    """Have rank 0 claim the run's folder, and check that every rank sees it."""
    with contextlib.ExitStack() as stack:
        with all_or_none(exchange):
            claimed = stack.enter_context(RunFolder.claim(out)) if exchange.rank == 0 else None
        run = RunFolder(from_first(exchange, claimed and str(claimed.path)))
        with all_or_none(exchange):
            if not run.unfinished.is_dir():
                raise InvalidArgumentError(f"{run.path} is not there. Give --out a folder that all machines share.")
        yield run


def from_first(exchange: Exchange, value: Any) -> Any:
    """Return rank 0's `value`."""
    return value if exchange.size == 1 else gather(exchange, value)[0]


def check_same(exchange: Exchange, what: str, value: Any) -> None:
    values = gather(exchange, value)
    for rank in (rank for rank, other in enumerate(values) if other != values[0]):
        raise InvalidArgumentError(f"Ranks 0 and {rank} have different {what}. Give all the same files and flags.")
