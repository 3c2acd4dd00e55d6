"""Saves checkpoints. New files are written beside the old ones, and renaming the manifest commits them."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from embedrock.checkpoint import folder, manifest, tensor_file
from embedrock.checkpoint.manifest import (
    MANIFEST,
    SAFETENSORS_DTYPES,
    Manifest,
    Piece,
    StoredArray,
    StoredFile,
    Unreadable,
)
from embedrock.checkpoint.tensor_file import Stream
from embedrock.errors import InvalidArgumentError


class Writer:
    """A save in progress. Nothing that is added is visible until `writing` commits it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._prefix = folder.new_prefix()
        self._manifest = Manifest()
        self._numbers = itertools.count()

    def add_section(self, name: str, content: Any) -> None:
        """Store JSON data in the manifest. NaN and infinity are refused, since JSON lacks them."""
        if name in self._manifest.sections:
            raise InvalidArgumentError(f"The checkpoint already has a section {name!r}.")
        self._manifest.sections[name] = manifest.as_plain_json(name, content)

    def add_arrays(self, arrays: Mapping[str, np.ndarray | Stream]) -> None:
        """Write these arrays now, as one file. With streams, an array's pieces may come in separate calls."""
        streams = {name: self._as_stream(name, array) for name, array in arrays.items()}
        if not streams:
            return
        file = self.reserve_file()
        pieces = {name: (stream.array, stream.held) for name, stream in streams.items()}
        self.adopt_file(file, write_file(self.path, file, streams), pieces)

    def reserve_file(self) -> str:
        """Return a new file name for this save. Another process may `write_file` it while the save is open."""
        return f"{self._prefix}{next(self._numbers):05d}.safetensors"

    def adopt_file(self, file: str, stored: StoredFile, pieces: Mapping[str, tuple[StoredArray, range]]) -> None:
        """Make a written file part of the checkpoint. `pieces` say which rows of which arrays it holds."""
        with _saving(self.path):
            os.close(os.open(self.path / file, os.O_RDONLY))  # fails if its writer used another machine's folder
        self._manifest.files[file] = stored
        for name, (array, rows) in pieces.items():
            self._manifest.arrays.setdefault(name, array).pieces.append(Piece(file, rows.start, rows.stop))

    def _as_stream(self, name: str, array: np.ndarray | Stream) -> Stream:
        if not isinstance(name, str) or name == "__metadata__":  # safetensors reserves that name
            raise InvalidArgumentError(f"An array cannot be named {name!r}.")
        if not isinstance(array, Stream):
            array = Stream.of(np.asarray(array))
        if array.dtype not in SAFETENSORS_DTYPES:
            raise InvalidArgumentError(f"Array {name!r} has dtype {array.dtype}, which a checkpoint cannot hold.")
        earlier = self._manifest.arrays.get(name)
        if earlier and (array.rows is None or (earlier.dtype, earlier.shape) != (array.dtype, array.shape)):
            raise InvalidArgumentError(f"The checkpoint already has an array {name!r}.")
        return array

    def commit(self) -> None:
        """Check the new manifest, and rename it over the old one. `writing` calls this when its block ends."""
        try:
            self._manifest.check_pieces()
        except Unreadable as fault:
            raise InvalidArgumentError(f"Cannot save a checkpoint in {self.path}: {fault}.") from None
        if lost := sorted(self._sections_on_disk() - self._manifest.sections.keys()):
            raise InvalidArgumentError(
                f"Cannot save in {self.path}: the checkpoint there also holds {lost}, which would be lost. "
                "Choose another folder."
            )
        draft = self.path / f"{self._prefix}manifest.tmp"
        with _saving(self.path):
            with draft.open("xb") as file:
                file.write(manifest.encode(self._manifest))
                file.flush()
                os.fsync(file.fileno())
            folder.sync(self.path)  # otherwise a power cut could keep the rename but lose the new files
            os.replace(draft, self.path / MANIFEST)
            folder.sync(self.path)

    def _sections_on_disk(self) -> set[str]:
        try:
            return set(manifest.decode((self.path / MANIFEST).read_bytes()).sections)
        except (OSError, Unreadable):
            return set()

    def sweep(self) -> None:
        """Delete our files that the manifest on disk does not name, which are superseded or left by a failed save.

        It asks the disk, because an interrupt can arrive between the rename and any note we might make of it.
        """
        with contextlib.suppress(OSError):  # the next save tries again
            unused = folder.own_files(self.path)
            older = {name for name in unused if not name.startswith(self._prefix)}
            try:
                unused -= manifest.decode((self.path / MANIFEST).read_bytes()).files.keys()
            except FileNotFoundError:
                pass
            except Unreadable:
                unused -= older  # keep them for salvage until the damaged manifest is replaced
            if unused & older:
                folder.sync(self.path)  # a power cut must not bring back a manifest that names them
            for name in unused:
                (self.path / name).unlink()


@contextlib.contextmanager
def writing(path: folder.AnyPath) -> Iterator[Writer]:
    """Save a checkpoint in the folder `path`, replacing any that is there and leaving all other files alone.

    When the block ends the new checkpoint is on the disk. If it raises or the process dies, the old one stays.
    """
    writer = Writer(folder.as_folder(path))
    with contextlib.ExitStack() as stack:
        with _saving(writer.path):
            folder.create(writer.path)
            stack.enter_context(folder.locked(writer.path))
            if os.path.lexists(writer.path / MANIFEST) and not folder.exists(writer.path):
                raise InvalidArgumentError(
                    f"Cannot save a checkpoint in {writer.path}: it would replace a {MANIFEST} that is not "
                    "Embedrock's. Choose another folder."
                )
        writer.sweep()  # files left by a killed save may take the space that this one needs
        stack.callback(writer.sweep)
        yield writer
        writer.commit()


def write_file(path: folder.AnyPath, file: str, streams: Mapping[str, Stream]) -> StoredFile:
    """Write a file whose name was reserved in the save that is open in the folder `path`."""
    path = folder.as_folder(path)
    with _saving(path):
        return tensor_file.write(path / file, streams)


def _saving(path: Path) -> contextlib.AbstractContextManager[None]:
    return folder.storage_errors(f"Cannot save a checkpoint in {path}")
