"""Reads checkpoints. Opening one checks its manifest and file sizes, and each read verifies the bytes it returns."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from embedrock import machine
from embedrock.checkpoint import folder, manifest
from embedrock.checkpoint.manifest import MANIFEST, Manifest, StoredArray, Unreadable
from embedrock.checkpoint.tensor_file import TensorFile, bytes_of
from embedrock.errors import InvalidArgumentError


class Reader:
    """An open checkpoint. It keeps reading the same save, even if another is saved over it meanwhile."""

    def __init__(self, path: Path, contents: Manifest, files: Mapping[str, TensorFile]) -> None:
        self.path = path
        self.sections: Mapping[str, Any] = contents.sections
        self.arrays: Mapping[str, StoredArray] = contents.arrays
        self.identity = min(files, default="")
        """Equal for two readers only if they opened the same save, since file names hold the save's random id."""
        self._files = files
        self._latest_file: TensorFile | None = None

    def section(self, name: str) -> Any:
        if name not in self.sections:
            raise self.error(f"it has no section {name!r}, only {sorted(self.sections)}")
        return self.sections[name]

    def array(self, name: str) -> StoredArray:
        if name not in self.arrays:
            raise self.error(f"it has no array {name!r}")
        return self.arrays[name]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Read rows [start, stop) of an array, by default all, into a new array."""
        array = self.array(name)
        stop = array.rows.stop if stop is None else stop
        if not 0 <= start <= stop <= array.rows.stop or (not array.shape and start == stop):
            raise self.error(f"array {name!r} of shape {list(array.shape)} has no rows [{start}, {stop})")
        with _refusals(self.path):
            parts = []
            for piece in array.pieces:
                first, last = max(start, piece.start), min(stop, piece.stop)
                if first < last:
                    offset = self._use(piece.file).locate(name, array, piece.stop - piece.start)
                    parts.append((piece.file, offset + (first - piece.start) * array.row_bytes, first, last))
            # Allocate only after checking that the files really hold these rows.
            rows = np.empty(array.shape_of(stop - start), array.dtype)
            for file, offset, first, last in parts:
                out = bytes_of(rows)[(first - start) * array.row_bytes : (last - start) * array.row_bytes]
                self._use(file).read_into(out, offset)
        return rows

    def read_later(self, prefix: str) -> Callable[[], dict[str, np.ndarray]]:
        """Return a function that reads the arrays under `prefix`, even once this is closed or the save is replaced."""
        arrays = {name: array for name, array in self.arrays.items() if name.startswith(prefix)}
        names = {piece.file for array in arrays.values() for piece in array.pieces}
        later = Reader(self.path, Manifest(arrays=arrays), {name: self._files[name].duplicate() for name in names})
        return lambda: {name.removeprefix(prefix): later.read(name) for name in arrays}

    def mapped(self, name: str) -> np.ndarray:
        """Memory-map an array from its file. An array stored in several pieces is read into memory instead."""
        array = self.array(name)
        if len(array.pieces) != 1:
            machine.check_fits(array.shape, array.dtype.itemsize, f"Joining the pieces of {name!r}")
            return self.read(name)
        with _refusals(self.path):
            file = self._use(array.pieces[0].file)
            data = file.map(file.locate(name, array, len(array.rows)), array.nbytes)
        return data.view(array.dtype).reshape(array.shape)

    def verify(self) -> None:
        """Check every byte of every file, without keeping any."""
        with _refusals(self.path):
            for file in self._files:
                self._use(file).verify()
            for name, array in self.arrays.items():
                for piece in array.pieces:
                    self._use(piece.file).locate(name, array, piece.stop - piece.start)

    def error(self, fault: str) -> InvalidArgumentError:
        """Make the error to raise for a fault in this checkpoint's contents."""
        return _refusal(self.path, fault)

    def _use(self, name: str) -> TensorFile:
        """Return the named file, and drop the previous file's cached block, so that only one block stays in memory."""
        file = self._files[name]
        if self._latest_file is not None and self._latest_file is not file:
            self._latest_file.forget_block()
        self._latest_file = file
        return file


@contextlib.contextmanager
def reading(path: folder.AnyPath) -> Iterator[Reader]:
    """Open the checkpoint in the folder `path`. It needs no lock and no permission to write."""
    path = folder.as_folder(path)
    with contextlib.ExitStack() as stack:
        with _refusals(path):
            reader = None
            while reader is None:
                stack.close()
                reader = _open(path, stack)
        yield reader


def _open(path: Path, stack: contextlib.ExitStack) -> Reader | None:
    """Open the manifest and its files. Return None if another save replaced the checkpoint in between."""
    text = _manifest_text(path)
    contents = manifest.decode(text)
    files = {}
    for name, stored in contents.files.items():
        try:
            files[name] = stack.enter_context(contextlib.closing(TensorFile(path / name, stored)))
        except FileNotFoundError:
            if _manifest_text(path) != text:
                return None
            raise Unreadable(f"the piece {name} is missing") from None
    return Reader(path, contents, files)


def _manifest_text(path: Path) -> bytes:
    if not path.is_dir():
        raise Unreadable("it is a file. Give the folder that was saved" if path.exists() else "there is no such folder")
    if not (path / MANIFEST).is_file():
        if any(path.glob("*.index")):
            raise Unreadable(f"{MANIFEST} is missing. For a TensorFlow checkpoint, use `load_tf_checkpoint`")
        raise Unreadable(f"{MANIFEST} is missing, so no save there was finished")
    return (path / MANIFEST).read_bytes()


@contextlib.contextmanager
def _refusals(path: Path) -> Iterator[None]:
    try:
        with folder.storage_errors(f"Cannot read the checkpoint in {path}"):
            yield
    except Unreadable as fault:
        raise _refusal(path, str(fault)) from None


def _refusal(path: Path, fault: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"Cannot read the checkpoint in {path}: {fault.rstrip('.')}.")
