"""Named arrays and JSON sections in a folder, saved atomically and checked when read.

    with checkpoint.writing(path) as writer:            # commits if the block ends without an error
        writer.add_arrays({"dense/bias": bias})
        writer.add_section("trainer", {"epoch": 3})

    with checkpoint.reading(path) as reader:
        bias, epoch = reader.read("dense/bias"), reader.section("trainer")["epoch"]

This layer knows nothing of tables. docs/checkpoint-format.md describes what is on the disk.
"""

from embedrock.checkpoint.folder import StorageError, exists
from embedrock.checkpoint.manifest import MANIFEST, StoredArray, StoredFile
from embedrock.checkpoint.reader import Reader, reading
from embedrock.checkpoint.tensor_file import Stream, chunks
from embedrock.checkpoint.writer import Writer, write_file, writing

__all__ = [
    "MANIFEST",
    "Reader",
    "StorageError",
    "StoredArray",
    "StoredFile",
    "Stream",
    "Writer",
    "chunks",
    "exists",
    "reading",
    "write_file",
    "writing",
]
