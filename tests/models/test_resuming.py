import os

import pytest
from click_logs import write

import embedrock as er
from embedrock.models.listener import Listener
from embedrock.training import run as training
from embedrock.training.options import Job

OPTIONS = {"dim": 4, "layers": [8], "dropout": 0.2, "batch_norm": True, "batch_size": 500, "epochs": 4}


class Interrupting(Listener):
    def __init__(self, stage, share):
        self.moment = stage, share

    def progress(self, stage, share):
        if stage == self.moment[0] and share >= self.moment[1]:
            raise KeyboardInterrupt


def interrupt(log, out, stage, share, checkpoint_every=0, **options):
    job = Job(log["train"], out=out, checkpoint_every=checkpoint_every, options=OPTIONS | options)
    with pytest.raises(KeyboardInterrupt):
        training.run(job, Interrupting(stage, share))


@pytest.fixture(scope="module")
def uninterrupted(log):
    return er.train(log["train"], **OPTIONS)


@pytest.mark.parametrize(
    ("stage", "share", "checkpoint_every"), [("epoch 1", 0.5, 0), ("epoch 2", 1, 0), ("epoch 3", 0.5, 300)]
)
def test_a_resumed_run_has_the_bits_of_an_uninterrupted_one(
    log, tmp_path, uninterrupted, stage, share, checkpoint_every
):
    interrupt(log, tmp_path, stage, share, checkpoint_every)
    resumed = er.train(log["train"], out=tmp_path, resume=True)
    assert resumed.results["history"] == uninterrupted.results["history"]
    assert resumed.predict(log["test"]).tolist() == uninterrupted.predict(log["test"]).tolist()
    assert not (tmp_path / "unfinished").exists()


def test_a_finished_run_resumes_for_more_epochs(log, tmp_path, uninterrupted):
    er.train(log["train"], out=tmp_path, **OPTIONS | {"epochs": 1})
    with pytest.warns(UserWarning, match="nothing is trained. Raise epochs= to"):
        er.train(log["train"], out=tmp_path, resume=True)
    resumed = er.train(log["train"], out=tmp_path, resume=True, epochs=4, label="label")
    assert resumed.results["history"] == uninterrupted.results["history"]


def test_resuming_with_other_rows_or_settings_is_refused_and_loses_nothing(log, tmp_path):
    interrupt(log, tmp_path, "epoch 2", 0.5)
    with pytest.raises(er.InvalidArgumentError, match="not the training rows"):
        er.train(log["valid"], out=tmp_path, resume=True)
    with pytest.raises(er.InvalidArgumentError, match="has dim=4, not 8"):
        er.train(log["train"], out=tmp_path, resume=True, dim=8)
    with pytest.raises(er.InvalidArgumentError, match="has ignore=\\[\\], not city,tags"):
        er.train(log["train"], out=tmp_path, resume=True, ignore=["city", "tags"])
    with pytest.warns(UserWarning, match="has not finished"):
        assert len(er.Model.load(tmp_path).predict(log["test"])) == 400


def test_resuming_needs_the_same_validation_rows_and_remembers_the_decimal_mark(tmp_path):
    rows, others = (write(tmp_path / name, "label;x\n" + "0;1,234\n1;7\n" * n) for name, n in (("a", 10), ("b", 5)))
    options = {"out": tmp_path / "model", "model": "lr", "resume": True}
    er.train(rows, valid=others, decimal=",", epochs=1, **options | {"resume": False})
    with pytest.raises(er.InvalidArgumentError, match="validation rows"):
        er.train(rows, valid=write(tmp_path / "c", "label;x\n0;7\n"), **options)
    assert er.train(rows, valid=others, epochs=2, **options).results["epochs"] == 2
    assert len(er.Model.load(tmp_path / "model").predict(rows)) == 20


def test_an_unfinished_run_outlives_a_fresh_start_until_that_saves(log, tmp_path, uninterrupted):
    interrupt(log, tmp_path, "epoch 3", 0.5)
    with pytest.warns(UserWarning, match="Starting afresh"):
        interrupt(log, tmp_path, "epoch 1", 0.5, checkpoint_every=300, dim=2)
    resumed = er.train(log["train"], out=tmp_path, resume=True)
    assert resumed.results["history"] == uninterrupted.results["history"]

    interrupt(log, tmp_path, "epoch 3", 0.5)
    with pytest.warns(UserWarning, match="Starting afresh"):
        interrupt(log, tmp_path, "epoch 1", 0.5, model="dlrm")
    assert er.train(log["train"], out=tmp_path, resume=True, epochs=1).results["model"] == "dlrm"


def test_resuming_nothing_starts_afresh_and_says_so(log, tmp_path):
    with pytest.warns(UserWarning, match="no run to resume"):
        er.train(log["train"], out=tmp_path / "new", resume=True, model="lr", epochs=1)


def test_a_failed_run_leaves_the_earlier_model_whole(log, tmp_path):
    before = er.train(log["train"], out=tmp_path, model="lr", epochs=1).predict(log["test"])
    interrupt(log, tmp_path, "epoch 3", 0.5)
    assert er.Model.load(tmp_path).predict(log["test"]).tolist() == before.tolist()


def test_a_run_that_fails_at_once_leaves_no_folder(log, tmp_path):
    with pytest.raises(er.InvalidArgumentError):
        er.train(log["train"], out=tmp_path / "new", label="sold")
    assert os.listdir(tmp_path) == []
