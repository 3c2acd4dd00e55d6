"""The manifest: which files make up a checkpoint, and which rows of which array each one holds."""

import json
import math
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from embedrock import dtypes
from embedrock.errors import InvalidArgumentError

MANIFEST = "manifest.json"
FORMAT = "embedrock-checkpoint"
VERSION = 1

# The dtypes that can be stored, and what safetensors calls them.
SAFETENSORS_DTYPES: dict[dtypes.DType, str] = {
    dtypes.bool_: "BOOL",
    dtypes.bfloat16: "BF16",
    **{np.dtype(f"{kind}{size}"): f"{kind.upper()}{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{np.dtype(f"f{size}"): f"F{8 * size}" for size in (2, 4, 8)},
}
_DTYPES_BY_NAME = {dtype.name: dtype for dtype in SAFETENSORS_DTYPES}


class Unreadable(Exception):
    """A fault in a checkpoint. The reader and the writer catch it, add the path, and raise a public error."""


@dataclass(frozen=True)
class StoredFile:
    """Describes a safetensors file. Each block has a checksum, so a few rows can be verified without the rest."""

    size: int
    block_size: int
    crc32: list[int]


@dataclass(frozen=True)
class Piece:
    """Says that rows [start, stop) of an array are stored in `file`, as the tensor with the array's name."""

    file: str
    start: int
    stop: int


@dataclass(frozen=True)
class StoredArray:
    dtype: dtypes.DType
    shape: tuple[int, ...]
    pieces: list[Piece] = field(default_factory=list)

    @property
    def rows(self) -> range:
        """The array's row numbers. A scalar counts as one row."""
        return range(self.shape[0] if self.shape else 1)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return len(self.rows) * self.row_bytes

    def shape_of(self, num_rows: int) -> tuple[int, ...]:
        return (num_rows, *self.shape[1:]) if self.shape else ()


@dataclass(frozen=True)
class Manifest:
    sections: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, StoredArray] = field(default_factory=dict)
    files: dict[str, StoredFile] = field(default_factory=dict)

    def check_pieces(self) -> None:
        """Raise `Unreadable` unless each row of each array is in exactly one piece."""
        for name, array in self.arrays.items():
            covered = 0
            for piece in sorted(array.pieces, key=lambda piece: (piece.start, piece.stop)):
                if piece.file not in self.files:
                    raise Unreadable(f"array {name!r} has a piece in {piece.file!r}, which is not among the files")
                if piece.start < covered or not piece.start <= piece.stop <= array.rows.stop:
                    raise Unreadable(f"the piece of array {name!r} in {piece.file} overlaps another or is out of range")
                if piece.start > covered:
                    break
                covered = piece.stop
            if covered != array.rows.stop:
                raise Unreadable(f"a piece of array {name!r} is missing: none holds row {covered}")


def encode(manifest: Manifest) -> bytes:
    arrays = {
        name: {"dtype": array.dtype.name, "shape": array.shape, "pieces": list(map(vars, array.pieces))}
        for name, array in manifest.arrays.items()
    }
    files = {name: vars(file) for name, file in manifest.files.items()}
    document = {"format": FORMAT, "version": VERSION, "sections": manifest.sections, "arrays": arrays, "files": files}
    return json.dumps({**document, "crc32": _checksum(document)}, indent=1).encode() + b"\n"


def decode(text: bytes) -> Manifest:
    """Parse and validate a manifest. The checksum is compared last, so that a more specific fault is reported first."""
    document = parse(text)
    if not is_ours(document):
        raise Unreadable(f'{MANIFEST} does not say "format": "{FORMAT}", so it is damaged or another program\'s')
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise Unreadable(
            f"{MANIFEST} has format version {version}, which is newer than this release reads ({VERSION}). "
            "Upgrade Embedrock"
        )
    match document:
        case {"version": 1, "sections": dict(sections), "arrays": dict(arrays), "files": dict(files)}:
            manifest = Manifest(
                sections,
                {name: _decode_array(name, entry) for name, entry in arrays.items()},
                {_inside_folder(name): _decode_file(name, entry) for name, entry in files.items()},
            )
        case _:
            raise Unreadable(f"{MANIFEST} is damaged: it lacks a valid version, sections, arrays or files")
    try:
        manifest.check_pieces()
    except Unreadable as fault:
        raise Unreadable(f"in {MANIFEST}, {fault}") from None
    if document.pop("crc32", None) != _checksum(document):
        raise Unreadable(f"{MANIFEST} does not match its checksum: it was damaged or edited")
    return manifest


def parse(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"{MANIFEST} is truncated or damaged: it is not JSON ({error})") from None


def is_ours(document: Any) -> bool:
    return isinstance(document, dict) and document.get("format") == FORMAT


def as_plain_json(section: str, content: Any) -> Any:
    """Return a copy of `content` after a round trip through JSON, which is what a reader will see."""
    try:
        return json.loads(json.dumps(content, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"Section {section!r} cannot be stored as JSON: {error}.") from None


def _checksum(document: dict[str, Any]) -> int:
    """Compute a checksum of the parsed content, since git or an editor may change line endings and indentation."""
    return zlib.crc32(json.dumps(document, sort_keys=True, separators=(",", ":")).encode())


def _decode_array(name: str, entry: Any) -> StoredArray:
    match entry:
        case {"dtype": str(dtype_name), "shape": list(shape), "pieces": list(pieces)} if _are_counts(*shape):
            if (dtype := _DTYPES_BY_NAME.get(dtype_name)) is not None:
                return StoredArray(dtype, tuple(shape), [_decode_piece(name, piece) for piece in pieces])
            raise Unreadable(f"{MANIFEST} gives array {name!r} the unknown dtype {dtype_name!r}")
    raise Unreadable(f"{MANIFEST} is damaged at array {name!r}")


def _decode_piece(name: str, entry: Any) -> Piece:
    match entry:
        case {"file": str(file), "start": start, "stop": stop} if _are_counts(start, stop):
            return Piece(_inside_folder(file), start, stop)
    raise Unreadable(f"{MANIFEST} is damaged at a piece of array {name!r}")


def _decode_file(name: str, entry: Any) -> StoredFile:
    match entry:
        case {"size": size, "block_size": block, "crc32": list(checksums)} if _are_counts(size, block, *checksums):
            if block > 0 and len(checksums) == -(-size // block):
                return StoredFile(size, block, checksums)
    raise Unreadable(f"{MANIFEST} is damaged at file {name!r}")


def _inside_folder(file: str) -> str:
    if file in ("", ".", "..") or "/" in file or "\\" in file or not file.isprintable():
        raise Unreadable(f"{MANIFEST} points outside its folder: {file!r} is not the plain name of a file")
    return file


def _are_counts(*values: Any) -> bool:
    return all(type(value) is int and value >= 0 for value in values)
