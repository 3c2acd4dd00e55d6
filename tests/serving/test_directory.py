import copy
import errno
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from engines import ones, state_of

import embedrock as er
from embedrock import machine

FEATURES = {
    name: er.FeatureConfig(er.TableConfig(name, vocabulary_size=3000, dim=dim, optimizer=optimizer, **options))
    for name, dim, optimizer, options in [
        ("adam", 17, er.optimizers.Adam(), {}),
        ("half", 3, er.optimizers.RowWiseAdagrad(), {"dtype": "bfloat16"}),
        ("keyed", 16, er.optimizers.Adagrad(), {"keys": er.DynamicKeys()}),
        ("frozen", 1, None, {}),
    ]
}


def trained(engine, steps):
    for step in steps:
        rng = np.random.default_rng(step)
        batch = {name: rng.zipf(1.1, 500) % 3000 for name in FEATURES}
        engine.apply_gradients(batch, engine.lookup(batch).array + 1)
    return engine


def test_tables_larger_than_the_memory_train_and_resume_with_the_same_bits(tmp_path, monkeypatch, device):
    expected = state_of(trained(er.Embedding(FEATURES, device=device), range(6)))
    monkeypatch.setattr(machine, "available_memory", lambda: 100_000)
    with pytest.raises(er.InvalidArgumentError, match="bytes of memory"):
        er.Embedding(FEATURES, device=device)
    trained(er.Embedding(FEATURES, device=device, directory=tmp_path / "rows"), range(3)).save(tmp_path / "run")
    engine = er.Embedding.restore(tmp_path / "run", device=device, directory=tmp_path / "rows")
    trained(engine, range(3, 6))
    for copy_all in (lambda: engine.retrieve("adam"), lambda: copy.deepcopy(engine)):
        with pytest.raises(er.InvalidArgumentError, match="A copy of 3,000 rows of table 'adam' needs 612,000 bytes"):
            copy_all()
    assert len(engine.retrieve("adam", num_shards=10)["parameters"]) == 300
    monkeypatch.undo()
    np.testing.assert_equal(state_of(engine), expected)


def test_engines_share_a_directory_and_each_takes_only_its_own_file_away(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    first = trained(er.Embedding(FEATURES, directory=tmp_path), [0])
    (rows,) = tmp_path.glob("*.rows")
    assert rows.stat().st_blocks * 512 >= rows.stat().st_size > 1_000_000
    twin, before = copy.deepcopy(first), state_of(first)
    trained(twin, [1])
    trained(er.Embedding(FEATURES, directory=tmp_path), [1])
    np.testing.assert_equal(state_of(first), before)
    assert list(tmp_path.glob("*.rows")) == [rows]
    del first
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_after_a_kill_the_checkpoint_is_the_state_and_the_file_is_cleared_away(tmp_path):
    script = """if True:
        import os, signal, numpy as np, embedrock as er
        table = er.TableConfig("t", vocabulary_size=4, dim=1, optimizer=er.optimizers.SGD(learning_rate=1.0))
        engine = er.Embedding({"x": er.FeatureConfig(table)}, directory="rows", device="reference")
        engine.load("t", {"parameters": np.ones((4, 1), np.float32)})
        engine.save("run")
        engine.apply_gradients({"x": [0]}, [[1.0]])
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    (left,) = (tmp_path / "rows").iterdir()
    engine = er.Embedding.restore(tmp_path / "run", directory=tmp_path / "rows")
    np.testing.assert_array_equal(engine.retrieve("t")["parameters"], ones(4, 1))
    assert not left.exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_can_read_but_cannot_train_or_save_its_parents_tables(tmp_path):
    engine = trained(er.Embedding(FEATURES, directory=tmp_path), [0])
    plain = er.Embedding({"adam": FEATURES["adam"]}, directory=tmp_path)
    before = state_of(engine), state_of(plain)
    if (child := os.fork()) == 0:
        status = 1
        try:
            np.testing.assert_equal(state_of(plain), before[1])
            for call in (
                lambda: plain.apply_gradients({"adam": [0]}, ones(1, 17)),
                lambda: engine.lookup({"keyed": [0]}),
                lambda: plain.save(tmp_path / "torn"),
                lambda: plain.export(tmp_path / "torn"),
                lambda: copy.deepcopy(plain),
            ):
                with pytest.raises(er.InvalidArgumentError, match="forked from"):
                    call()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_equal((state_of(engine), state_of(plain)), before)


def test_a_disk_without_room_is_an_error_when_the_engine_is_built(tmp_path, monkeypatch):
    huge = er.TableConfig("t", vocabulary_size=10**15, dim=64)
    with pytest.raises(er.InvalidArgumentError, match="need 256,000,000,000,000,000 bytes of disk"):
        er.Embedding({"x": er.FeatureConfig(huge)}, directory=tmp_path)

    def over_quota(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", over_quota, raising=False)
    with pytest.raises(er.Error, match="No space left"):
        er.Embedding(FEATURES, directory=tmp_path)
    assert not os.listdir(tmp_path)


def test_a_directory_must_be_a_folder(tmp_path):
    (tmp_path / "file").touch()
    for directory in (tmp_path / "file", 7, ""):
        with pytest.raises(er.Error, match=r"Cannot keep|folder"):
            er.Embedding(FEATURES, directory=directory)
