"""One checkpoint for all ranks. Each writes and reads its own rows, and rank 0 alone commits the manifest."""

import collections
import contextlib
import dataclasses
import errno
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from embedrock import checkpoint
from embedrock.checkpoint.folder import AnyPath
from embedrock.dtypes import as_dtype
from embedrock.embedding import persistence
from embedrock.embedding.sharded.engine import ShardedEmbedding
from embedrock.embedding.sharded.exchange import Exchange, gather, together
from embedrock.embedding.sharded.placement import Place, Placement
from embedrock.embedding.storage import storage_in
from embedrock.embedding.stored import Form
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers import Optimizer


@contextlib.contextmanager
def writing(
    engine: ShardedEmbedding, path: AnyPath, forms: Mapping[str, Form] | None = None
) -> Iterator[checkpoint.Writer | None]:
    """Save the tables. In the block, rank 0 gets the writer and may add more. If a rank fails, nothing is saved."""
    exchange, local = engine.exchange, engine.local

    with local._tables.lock, contextlib.ExitStack() as open_save:
        with together(exchange):
            writer = open_save.enter_context(checkpoint.writing(path)) if exchange.rank == 0 else None
        files = gather(exchange, writer and [writer.reserve_file() for _ in range(exchange.size)])[0]
        with together(exchange), _needing_one_folder():
            streams = persistence.streams(local, forms)
            stored = checkpoint.write_file(path, files[exchange.rank], streams)
        pieces = {name: (s.dtype.name, s.shape, s.held.start, s.held.stop) for name, s in streams.items()}
        reports = gather(exchange, (dataclasses.asdict(stored), pieces, local.dropped_ids))
        with together(exchange):
            if writer:
                dropped: collections.Counter[str] = collections.Counter()
                with _needing_one_folder():
                    for rank, (fields, pieces, counts) in enumerate(reports):
                        writer.adopt_file(files[rank], checkpoint.StoredFile(**fields), _pieces(pieces))
                        dropped.update(counts)
                writer.add_section(persistence.SECTION, persistence.describe(local, dropped, forms))
            yield writer
        with together(exchange):
            open_save.close()


def restore(
    path: AnyPath,
    exchange: Exchange,
    *,
    optimizers: Sequence[type[Optimizer]] = (),
    placement: Mapping[str, Place] | None = None,
    device: str = "cpu",
    directory: AnyPath | None = None,
) -> ShardedEmbedding:
    """The tables of a checkpoint that any number of processes wrote, placed anew."""
    with together(exchange), checkpoint.reading(path) as reader:
        local = persistence.read(
            reader,
            optimizers=optimizers,
            device=device,
            storage=storage_in(directory),
            choose_rows=lambda features: Placement(features, exchange.size, placement).held_by(exchange.rank),
        )
    if len(set(gather(exchange, reader.identity))) > 1:
        raise InvalidArgumentError(f"The ranks found different checkpoints in {path}. They must share that folder.")
    if exchange.rank:  # each rank counts its own, and a save adds them up
        local._dropped.update(dict.fromkeys(local._dropped, 0))
    return ShardedEmbedding.around(local, exchange, placement)


def _pieces(reported: Mapping[str, Any]) -> dict[str, tuple[checkpoint.StoredArray, range]]:
    return {
        name: (checkpoint.StoredArray(as_dtype(dtype), tuple(shape)), range(start, stop))
        for name, (dtype, shape, start, stop) in reported.items()
    }


@contextlib.contextmanager
def _needing_one_folder() -> Iterator[None]:
    try:
        yield
    except checkpoint.StorageError as error:
        if error.errno != errno.ENOENT:
            raise
        advice = "All ranks must save to one folder, on a file system that they share"
        raise checkpoint.StorageError(error.errno, f"{error.strerror}. {advice}", error.filename) from error
