"""Whatever happens during a save, the folder holds the old checkpoint or the new one, and other files stay."""

import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import embedrock as er
from embedrock import checkpoint


def save(path, generation, size=100):
    with checkpoint.writing(path) as writer:
        writer.add_section("generation", generation)
        writer.add_arrays({"a": np.full(size, generation)})
        writer.add_arrays({"b": np.full(size, generation)})


def generation_in(path):
    with checkpoint.reading(path) as reader:
        generation = reader.section("generation")
        assert set(reader.read("a")) == set(reader.read("b")) == {generation}
        return generation


def save_until_line(path, generation, last_line, stop):
    """Save, calling `stop` at the given count of lines run in the modules that change the disk."""
    lines = itertools.count()

    def trace(frame, event, _):
        if frame.f_globals["__name__"].rpartition("embedrock.checkpoint.")[2] not in ("writer", "tensor_file"):
            return None
        if frame.f_code.co_name in ("writing", "write", "commit", "sweep") and next(lines) == last_line:
            stop()
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        save(path, generation)
    finally:
        sys.settrace(earlier)


def kill_a_save_at_each_line(root):
    """Runs in a small process of its own, which forks much faster than the test suite's."""
    for line in itertools.count():
        folder = root / f"{line:04d}"
        shutil.copytree(root / "start", folder)
        if not (child := os.fork()):
            save_until_line(folder, 2, line, lambda: os.kill(os.getpid(), signal.SIGKILL))
            os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            return


@pytest.mark.parametrize("old", [None, 1])
def test_a_kill_at_any_line_leaves_the_old_checkpoint_or_the_new(tmp_path, old):
    (tmp_path / "start").mkdir()
    if old:
        save(tmp_path / "start", old)
    subprocess.run([sys.executable, __file__, tmp_path], check=True)

    folders = sorted(tmp_path.glob("0*"))
    found = [generation_in(folder) if checkpoint.exists(folder) else None for folder in folders]
    assert [generation for generation, _ in itertools.groupby(found)] == [old, 2]
    assert len(folders) > 50
    for folder in folders:
        save(folder, 3)
        assert (generation_in(folder), len(os.listdir(folder))) == (3, 3)


def test_an_interrupt_at_any_line_leaves_the_old_checkpoint_or_the_new(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    found = []
    for line in itertools.count():
        folder = tmp_path / str(line)
        save(folder, 1)
        try:
            save_until_line(folder, 2, line, interrupt)
            break
        except KeyboardInterrupt:
            found.append(generation_in(folder))
    assert [generation for generation, _ in itertools.groupby(found)] == [1, 2]


@pytest.mark.parametrize(("size", "limit"), [(100_000, 50_000), (1, 300)], ids=["in a piece", "in the manifest"])
def test_a_write_that_the_system_refuses_leaves_the_old_checkpoint_and_no_litter(tmp_path, size, limit):
    save(tmp_path, 1)
    before = sorted(tmp_path.iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(er.Error, match="Cannot save a checkpoint in") as error:
            save(tmp_path, 2, size)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.errno == errno.EFBIG
    assert (generation_in(tmp_path), sorted(tmp_path.iterdir())) == (1, before)


@pytest.mark.parametrize(("syncs_that_work", "survivor"), [(0, 1), (1, 1), (2, 1), (3, 1), (4, 2)])
def test_a_disk_found_full_on_syncing_leaves_a_whole_checkpoint(tmp_path, monkeypatch, syncs_that_work, survivor):
    save(tmp_path, 1)
    old_files, calls = set(tmp_path.iterdir()), itertools.count()

    def fsync(_):
        if next(calls) >= syncs_that_work:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space left"):
        save(tmp_path, 2)
    assert generation_in(tmp_path) == survivor
    assert old_files <= set(tmp_path.iterdir())  # a power cut might yet undo the rename
    assert survivor == 2 or old_files == set(tmp_path.iterdir())


def test_everything_is_on_the_disk_before_the_rename_and_the_rename_before_any_deletion(tmp_path, monkeypatch):
    save(tmp_path, 1)
    events = []
    fsync, replace, unlink = os.fsync, os.replace, Path.unlink
    monkeypatch.setattr(os, "fsync", lambda file: (events.append(os.fstat(file).st_ino), fsync(file)))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    monkeypatch.setattr(Path, "unlink", lambda path: (events.append("delete"), unlink(path)))
    save(tmp_path, 2)

    rename, folder = events.index("rename"), tmp_path.stat().st_ino
    assert set(events[: rename - 1]) == {file.stat().st_ino for file in tmp_path.iterdir()}
    assert events[rename - 1] == events[rename + 1] == folder
    assert events[-2:] == ["delete", "delete"]


def test_other_files_are_never_deleted(tmp_path):
    others = ["report.html", "model.safetensors", "embedrock-notes.safetensors", "manifest.json.tmp", "logs/0.tmp"]
    (tmp_path / "logs").mkdir()
    for name in others:
        (tmp_path / name).write_text(name)
    save(tmp_path, 1)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace(next(tmp_path.glob("*-00000.safetensors")).name, others[1]))
    save(tmp_path, 2)
    assert [(tmp_path / name).read_text() for name in others] == others
    assert len(os.listdir(tmp_path)) == len(others) + 3


@pytest.mark.parametrize("content", ['{"name": "a web app"}', "[]", "not JSON"])
def test_another_programs_manifest_is_not_replaced(tmp_path, content):
    (tmp_path / "manifest.json").write_text(content)
    with pytest.raises(er.InvalidArgumentError, match="not Embedrock's"):
        save(tmp_path, 1)
    assert [file.read_text() for file in tmp_path.iterdir()] == [content]


@pytest.mark.parametrize("path", ["notes", "notes/inner"])
def test_a_file_in_the_way_is_not_replaced(tmp_path, path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(er.InvalidArgumentError, match="notes is a file"):
        save(tmp_path / path, 1)
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_damaged_checkpoint_keeps_its_files_until_it_is_replaced(tmp_path):
    save(tmp_path, 1)
    (tmp_path / "manifest.json").write_text("{")
    before = set(tmp_path.iterdir())
    with pytest.raises(er.InvalidArgumentError, match="dtype"), checkpoint.writing(tmp_path) as writer:
        writer.add_arrays({"a": np.array([None])})
    assert set(tmp_path.iterdir()) == before
    save(tmp_path, 2)
    assert (generation_in(tmp_path), len(os.listdir(tmp_path))) == (2, 3)


def test_an_open_checkpoint_outlives_a_save_over_it(tmp_path):
    save(tmp_path, 1)
    with checkpoint.reading(tmp_path) as reader:
        save(tmp_path, 2)
        assert set(reader.read("b")) == {1}


def test_opening_starts_again_if_a_save_overtakes_it(tmp_path, monkeypatch):
    save(tmp_path, 1)
    read_bytes = Path.read_bytes

    def read_then_save(path):
        monkeypatch.undo()
        text = read_bytes(path)
        save(tmp_path, 2)
        return text

    monkeypatch.setattr(Path, "read_bytes", read_then_save)
    assert generation_in(tmp_path) == 2


def test_threads_may_save_and_read_one_folder_at_once(tmp_path):
    def work(generation):
        save(tmp_path, generation)
        return generation_in(tmp_path)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(40))) <= set(range(40))
    assert len(os.listdir(tmp_path)) == 3


if __name__ == "__main__":
    kill_a_save_at_each_line(Path(sys.argv[1]))
