"""Runs a command in this process alone, or on the ranks that torchrun has started, of which the first one prints."""

import collections
import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

import typer

from embedrock import arguments
from embedrock.cli.terminal import Terminal
from embedrock.errors import InvalidArgumentError
from embedrock.models.listener import Listener, Silent

if TYPE_CHECKING:
    from embedrock.exchange import Exchange

T = TypeVar("T")


@contextlib.contextmanager
def on_ranks(
    device: str, timeout: float, *, trains: bool = False, bar: bool = True
) -> Iterator[tuple["Exchange", Listener]]:
    """Run a block on all ranks. All but the first exit at its end. Without torchrun, torch is not imported."""
    from embedrock.exchange import ALONE, all_or_none

    arguments.number("--rank-timeout", timeout, above=0, at_most=1e6)
    is_in_job = {"RANK", "MASTER_ADDR"} <= os.environ.keys() and os.environ.get("WORLD_SIZE", "1") != "1"
    # A job's script may score on one rank alone. Only a worker that torchrun itself has started leads a session.
    is_worker = "TORCHELASTIC_RUN_ID" in os.environ and os.getsid(0) == os.getpid()
    if not (is_in_job and (trains or is_worker)):
        with Terminal(bar=bar) as terminal:
            yield ALONE, terminal
        return
    from embedrock.torch.distributed import launched_group

    with launched_group(timeout, on_gpus=device == "cuda") as exchange:
        if exchange.rank == 0:
            with all_or_none(exchange), Terminal(bar=bar) as terminal:
                yield exchange, terminal
            return
        try:
            with all_or_none(exchange), open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
                yield exchange, Silent()
        except InvalidArgumentError:  # the first rank has it too, and says so
            raise typer.Exit(2) from None
    raise typer.Exit


def for_first_rank(exchange: "Exchange", results: Iterable[T]) -> Iterable[T]:
    """Return the results on the first rank. The others only help to compute them."""
    return collections.deque(results, maxlen=0) if exchange.rank else results
