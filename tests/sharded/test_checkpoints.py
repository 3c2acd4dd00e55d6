"""Checkpoints that several ranks write or read."""

import errno
import os
import tracemalloc

import numpy as np
import pytest
from engines import ones, state_of
from ranks import assert_close, joined, on_ranks, outcomes, restore, rows_of, sharded_embedding

import embedrock as er
from embedrock import checkpoint

ADAM = er.optimizers.Adam(learning_rate=0.1, bias_correction=True)
FEATURES = {
    name: er.FeatureConfig(er.TableConfig(name, vocabulary_size=rows, dim=3, optimizer=ADAM), invalid_ids="drop")
    for name, rows in [("split", 7), ("whole", 1)]
}


def step(engine, seed, rank=0):
    ids = np.random.default_rng(seed).integers(7, size=0 if rank else 5)
    batch = {"split": ids, "whole": ids % 2}
    engine.apply_gradients(batch, engine.lookup(batch).array + ones(len(ids), 6))


def save_from(ranks, path, steps=2):
    def work(exchange):
        engine = sharded_embedding(FEATURES, exchange, placement={"whole": ranks - 1}, device="reference")
        for seed in range(steps):
            step(engine, seed, ranks - 1 - exchange.rank)
        engine.save(path)
        return rows_of(engine)

    return joined(on_ranks(ranks, work))


@pytest.mark.parametrize(("writers", "readers"), [(2, 1), (2, 3), (2, 8), (1, 2), (9, 2)])
def test_any_number_of_ranks_continues_the_run(writers, readers, tmp_path):
    uninterrupted, saved = er.Embedding(FEATURES), save_from(writers, tmp_path)
    for seed in range(3):
        step(uninterrupted, seed)

    def work(exchange):
        engine = restore(tmp_path, exchange, device="reference")
        restored = rows_of(engine)
        step(engine, 2, exchange.rank)
        engine.save(tmp_path)
        return restored

    np.testing.assert_equal(joined(on_ranks(readers, work)), saved)
    alone = er.Embedding.restore(tmp_path)
    assert_close(state_of(alone), state_of(uninterrupted))
    assert alone.dropped_ids == uninterrupted.dropped_ids != dict.fromkeys(FEATURES, 0)
    assert len(list(tmp_path.glob("*.safetensors"))) == readers


@pytest.mark.parametrize("failing", ["00000.safetensors", "00002.safetensors", "manifest.tmp"])
def test_a_full_disk_on_one_rank_fails_all_and_leaves_the_old_checkpoint(failing, tmp_path, monkeypatch):
    saved, files, sync = save_from(2, tmp_path), set(tmp_path.iterdir()), os.fsync

    def full(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(failing):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", full)
    errors = outcomes(3, lambda exchange: sharded_embedding(FEATURES, exchange, device="reference").save(tmp_path))
    assert [(type(error), error.errno) for error in errors] == [(checkpoint.StorageError, errno.ENOSPC)] * 3
    assert set(tmp_path.iterdir()) == files
    np.testing.assert_equal(state_of(er.Embedding.restore(tmp_path)), saved)


@pytest.mark.parametrize("exists", [False, True])
def test_ranks_that_do_not_share_the_folder_are_told_so(exists, tmp_path):
    if exists:
        (tmp_path / "1").mkdir()
    for error in outcomes(
        2, lambda exchange: sharded_embedding(FEATURES, exchange).save(tmp_path / str(exchange.rank))
    ):
        assert "a file system that they share" in str(error)
    assert not checkpoint.exists(tmp_path / "0")


def test_ranks_that_find_different_checkpoints_are_told_so(tmp_path):
    for rank in range(2):
        save_from(1, tmp_path / str(rank), steps=rank)
    for error in outcomes(2, lambda exchange: restore(tmp_path / str(exchange.rank), exchange)):
        assert "different checkpoints" in str(error)


def test_damage_to_one_ranks_rows_raises_on_all(tmp_path):
    save_from(2, tmp_path)
    piece = max(tmp_path.glob("*.safetensors"))
    piece.write_bytes(piece.read_bytes()[:-4] + b"\xff" * 4)
    for error in outcomes(3, lambda exchange: restore(tmp_path, exchange)):
        assert isinstance(error, er.InvalidArgumentError)
        assert f"{piece.name} is damaged" in str(error)


def test_no_rank_allocates_a_whole_table(tmp_path):
    """The tables' own pages are not traced, so this is the working memory of both ranks, beside a table of 128 MB."""
    features = {"x": er.FeatureConfig(er.TableConfig("t", vocabulary_size=1 << 20, dim=32))}

    def work(exchange):
        sharded_embedding(features, exchange).save(tmp_path)
        return restore(tmp_path, exchange)._engine.state.tables["t"].for_update.rows

    tracemalloc.start()
    try:
        assert on_ranks(2, work) == [1 << 19] * 2
        assert tracemalloc.get_traced_memory()[1] < 48 << 20
    finally:
        tracemalloc.stop()
