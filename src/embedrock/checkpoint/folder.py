"""File-system operations on a checkpoint's folder: recognising our files, locking, and syncing to disk."""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from embedrock.checkpoint.manifest import MANIFEST, Unreadable, is_ours, parse
from embedrock.errors import Error, InvalidArgumentError

AnyPath: TypeAlias = str | os.PathLike[str]

# Only files named like this are ever deleted. The 16 hex digits are random, and identify the save that wrote the file.
OWN_FILE = re.compile(r"embedrock-[0-9a-f]{16}-(\d{5,}\.safetensors|manifest\.tmp)")

_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK}  # from network and user-space file systems


class StorageError(Error, OSError):
    """The file system failed or refused, as with a full disk or a missing permission. `errno` says which."""


@contextlib.contextmanager
def storage_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(error.errno, f"{doing}: {error.strerror or error}", error.filename) from error


def as_folder(path: AnyPath) -> Path:
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(name, str) or not name or "\0" in name:
        raise InvalidArgumentError(f"The path must name a folder, but it is {path!r}.")
    if re.match(r"[a-z][a-z0-9]+://", name):
        raise InvalidArgumentError(f"The path must be a local or mounted folder, but {name!r} is a URL.")
    return Path(os.path.expanduser(name)).absolute()


def exists(path: AnyPath) -> bool:
    """Return whether a checkpoint was committed in this folder. It does not check for later damage."""
    folder = as_folder(path)
    try:
        return is_ours(parse((folder / MANIFEST).read_bytes()))
    except Unreadable:
        return bool(own_files(folder))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return False


def new_prefix() -> str:
    return f"embedrock-{secrets.token_hex(8)}-"


def own_files(folder: Path) -> set[str]:
    return set(filter(OWN_FILE.fullmatch, os.listdir(folder)))


def create(folder: Path) -> None:
    """Make the folder and any missing parents, durably."""
    if folder.is_dir():
        return
    create(folder.parent)
    try:
        folder.mkdir(exist_ok=True)
    except FileExistsError:
        raise InvalidArgumentError(f"A folder is needed, but {folder} is a file. Choose another path.") from None
    sync(folder.parent)


def sync(folder: Path) -> None:
    """Wait until the folder's directory entries are on the disk."""
    with _opened(folder) as descriptor, _where_supported():
        os.fsync(descriptor)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder, so that two saves cannot delete each other's files. The lock is released if the process dies."""
    with _opened(folder) as descriptor:
        with _where_supported():
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with _where_supported():
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a child was forked meanwhile


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


@contextlib.contextmanager
def replacing(given: AnyPath, suffix: str) -> Iterator[Path]:
    """Yield where to write a file, which then replaces `given` in one step, unless that is of another type."""
    path = as_folder(given)
    with storage_errors(f"Cannot write {path}"):
        if path.exists() and not (path.is_file() and path.suffix == suffix):
            raise InvalidArgumentError(
                f"{path} exists, and only a file named *{suffix} is replaced. Choose another name."
            )
        create(path.parent)
        with tempfile.TemporaryDirectory(prefix=".embedrock-", dir=path.parent) as folder:
            yield (draft := Path(folder, path.name))
            draft.replace(path)
