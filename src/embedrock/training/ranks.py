"""Gives all ranks of a run one folder."""

import contextlib
from collections.abc import Iterator

from embedrock.checkpoint.folder import AnyPath
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import Exchange, all_or_none, from_first
from embedrock.models.folder import RunFolder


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
