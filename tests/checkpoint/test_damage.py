"""A checkpoint that is not exactly what was saved is refused, and the error names the fault."""

import json
import zlib

import numpy as np
import pytest

import embedrock as er
from embedrock import checkpoint

ARRAY = np.arange(6, dtype=np.float32).reshape(3, 2)


@pytest.fixture
def saved(tmp_path):
    with checkpoint.writing(tmp_path / "saved") as writer:
        writer.add_arrays({"table": ARRAY})
        writer.add_section("settings", {"rate": 0.25})
    return tmp_path / "saved"


@pytest.fixture
def piece(saved):
    return next(saved.glob("*.safetensors"))


def load(path):
    with checkpoint.reading(path) as reader:
        return reader.read("table"), reader.section("settings")


def assert_refused(path, message):
    with pytest.raises(er.InvalidArgumentError, match=message) as error:
        load(path)
    assert str(path) in str(error.value)


def edit_manifest(path, change):
    """Change the manifest and mend its checksum, as docs/checkpoint-format.md defines it."""
    document = json.loads((path / "manifest.json").read_text())
    del document["crc32"]
    document = change(document) or document
    document["crc32"] = zlib.crc32(json.dumps(document, sort_keys=True, separators=(",", ":")).encode())
    (path / "manifest.json").write_text(json.dumps(document))


@pytest.mark.parametrize("pattern", ["manifest.json", "*.safetensors"])
def test_a_flip_of_any_bit_is_refused(saved, pattern):
    (file,) = saved.glob(pattern)
    original = file.read_bytes()
    with file.open("r+b", buffering=0) as stream:
        for position, byte in enumerate(original):
            for bit in range(8):
                stream.seek(position)
                stream.write(bytes([byte ^ 1 << bit]))
                assert_refused(saved, file.name)
            stream.seek(position)
            stream.write(bytes([byte]))


@pytest.mark.parametrize("pattern", ["manifest.json", "*.safetensors"])
@pytest.mark.parametrize("length", [0, 5, 70, -2])
def test_a_truncated_file_is_refused(saved, pattern, length):
    (file,) = saved.glob(pattern)
    file.write_bytes(file.read_bytes()[:length])
    assert_refused(saved, f"{file.name} is truncated")


def test_a_file_that_grew_is_refused(saved, piece):
    piece.write_bytes(piece.read_bytes() + b"\0")
    assert_refused(saved, f"{piece.name} is too long")


def test_a_missing_piece_is_refused(saved, piece):
    piece.unlink()
    assert_refused(saved, f"{piece.name} is missing")
    piece.mkdir()
    assert_refused(saved, f"{piece.name} is not a regular file")


def test_damage_is_found_in_its_block_and_by_verify(tmp_path):
    array = np.arange(1_500_000, dtype=np.int64)
    with checkpoint.writing(tmp_path) as writer:
        writer.add_arrays({"ids": array})
    with next(tmp_path.glob("*.safetensors")).open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\1")
    with checkpoint.reading(tmp_path) as reader:
        np.testing.assert_array_equal(reader.read("ids", 0, 1_000_000), array[:1_000_000])
        for read in (reader.verify, lambda: reader.read("ids", 1_400_000)):
            with pytest.raises(er.InvalidArgumentError, match=r"bytes 8,388,608 to .* fail their checksum"):
                read()


def test_a_newer_format_is_refused_whatever_else_it_holds(saved):
    (saved / "manifest.json").write_text('{"format": "embedrock-checkpoint", "version": 2}')
    assert_refused(saved, "version 2, which is newer.*Upgrade")


@pytest.mark.parametrize("name", ["../{name}", "{parent}/{name}", "inner/../../{name}", "..\\\\{name}", "..", ""])
def test_a_manifest_that_points_outside_its_folder_is_refused(saved, piece, name):
    piece.rename(saved.parent / piece.name)
    outside = name.format(name=piece.name, parent=saved.parent)
    edit_manifest(saved, lambda document: json.loads(json.dumps(document).replace(piece.name, outside)))
    assert_refused(saved, "points outside its folder")


def test_a_link_out_of_the_folder_is_refused_but_a_link_to_it_is_not(saved, piece):
    (saved.parent / "latest").symlink_to(saved)
    np.testing.assert_array_equal(load(saved.parent / "latest")[0], ARRAY)
    piece.symlink_to(piece.rename(saved.parent / piece.name))
    assert_refused(saved, "link that points outside")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [4, 2]}, "none holds row 3"),
        ({"shape": [2, 2]}, "out of range"),
        ({"shape": [3, 2**50]}, "does not hold the piece of array 'table'"),
        ({"shape": [3, -2]}, "damaged at array 'table'"),
        ({"dtype": "int32"}, "does not hold the piece of array 'table'"),
        ({"dtype": "object"}, "unknown dtype 'object'"),
        ({"pieces": []}, "a piece of array 'table' is missing"),
        ({"pieces": [{"file": "other", "start": 0, "stop": 3}]}, "'other', which is not among the files"),
        ({"pieces": [None]}, "damaged at a piece"),
    ],
)
def test_a_manifest_that_disagrees_with_its_pieces_is_refused(saved, change, message):
    edit_manifest(saved, lambda document: document["arrays"]["table"].update(change))
    assert_refused(saved, message)


@pytest.mark.parametrize("content", [b"", b"\xff" * 16, b"\2\0\0\0\0\0\0\0[]", b"\2\0\0\0\0\0\0\0{,"])
def test_a_piece_that_is_not_safetensors_is_refused(saved, piece, content):
    piece.write_bytes(content)
    entry = {"size": len(content), "crc32": [zlib.crc32(content)] if content else []}
    edit_manifest(saved, lambda document: document["files"][piece.name].update(entry))
    assert_refused(saved, "not a safetensors file")


def test_what_is_no_checkpoint_is_refused(saved):
    assert_refused(saved / "absent", "no such folder")
    assert_refused(saved / "manifest.json", "it is a file")
    assert_refused(saved.parent, "manifest.json is missing")
    (saved / "manifest.json").write_text('{"name": "a web app"}')
    assert_refused(saved, "another program's")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_manifest_survives_reformatting(saved, encoding):
    text = json.dumps(json.loads((saved / "manifest.json").read_text()), indent=4, sort_keys=True)
    (saved / "manifest.json").write_text(text, encoding, newline="\r\n")
    np.testing.assert_equal(load(saved), (ARRAY, {"rate": 0.25}))
