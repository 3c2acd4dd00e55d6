"""Which folders a run or an export may write into, and that those of earlier releases still open."""

import errno
from pathlib import Path

import pytest
from click_logs import write

import embedrock as er
from embedrock.models.listener import Listener
from embedrock.training import run as training
from embedrock.training.options import Job


@pytest.fixture(scope="module")
def model(log):
    return er.train(log["train"], model="fm", dim=4, epochs=1)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", ["thesis.txt", "log.csv", "report.html", "manifest.json", "unfinished/notes.txt", "unfinished/best/x"]
)
def test_a_folder_of_other_files_is_left_alone(log, model, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(er.InvalidArgumentError, match="not a model's folder"):
        er.train(log["train"], out=tmp_path)
    with pytest.raises(er.InvalidArgumentError, match=r"not an export's folder|not Embedrock's"):
        model.export(tmp_path)
    assert files_in(tmp_path) == {tmp_path / name: b"{}"}


@pytest.mark.parametrize("name", ["train.log", "log.txt", "slurm-7.out"])
def test_a_new_volume_with_a_log_counts_as_empty(log, model, tmp_path, name):
    for folder in (tmp_path / "run", tmp_path / "export"):
        (folder / "lost+found").mkdir(parents=True)
        (folder / name).write_text("started")
    er.train(log["train"], model="lr", epochs=1, out=tmp_path / "run")
    model.export(tmp_path / "export")
    assert (tmp_path / "run" / name).read_text() == "started"


def test_a_full_disk_leaves_the_old_report(log, tmp_path, monkeypatch):
    er.train(log["train"], model="lr", epochs=1, out=tmp_path)
    before, real_open = (tmp_path / "report.html").read_bytes(), Path.open

    def open_on_a_full_disk(path, *arguments, **keywords):
        file = real_open(path, *arguments, **keywords)
        if path.stem == "report":
            with file:
                file.write("<!doctype")
            raise OSError(errno.ENOSPC, "No space left on device")
        return file

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_on_a_full_disk)
        with pytest.raises(OSError, match="Cannot write the report"):
            er.train(log["train"], model="lr", epochs=2, out=tmp_path)
    assert [*tmp_path.rglob("report*")] == [tmp_path / "report.html"]
    assert (tmp_path / "report.html").read_bytes() == before


def test_a_models_tables_cannot_be_saved_over_it(log, tmp_path):
    er.train(log["train"], model="fm", dim=4, epochs=1, out=tmp_path)
    before = files_in(tmp_path)
    with pytest.raises(er.InvalidArgumentError, match=r"also holds .*'model'.* would be lost"):
        er.Embedding.restore(tmp_path).save(tmp_path)
    assert files_in(tmp_path) == before


def test_a_saved_engine_is_not_a_model(log, model, tmp_path):
    er.Embedding({"item": er.FeatureConfig(er.TableConfig("items", vocabulary_size=3, dim=2))}).save(tmp_path)
    with pytest.raises(er.InvalidArgumentError, match="not a model's folder"):
        er.train(log["train"], out=tmp_path)
    with pytest.raises(er.InvalidArgumentError, match="not an export's folder: it holds a checkpoint of tables"):
        model.export(tmp_path)
    with pytest.raises(er.InvalidArgumentError, match="tables alone"):
        er.Model.load(tmp_path)


def test_two_runs_cannot_share_a_folder(log, tmp_path):
    class Rival(Listener):
        def epoch(self, record):
            er.train(log["train"], out=tmp_path)

    with pytest.raises(er.InvalidArgumentError, match="Another run"):
        training.run(Job(log["train"], out=tmp_path, options={"model": "lr"}), Rival())


def test_an_export_replaces_an_earlier_export_but_not_a_run(log, model, tmp_path):
    small, run = tmp_path / "small", tmp_path / "run"
    model.export(small, dtype="int4")
    model.export(small, dtype="float32")
    assert er.Model.load(small).predict(log["test"]).tolist() == model.predict(log["test"]).tolist()

    class Exporting(Listener):
        def epoch(self, record):
            with pytest.raises(er.InvalidArgumentError, match="it holds unfinished"):
                model.export(run)

    training.run(Job(log["train"], out=run, options={"model": "lr", "epochs": 1}), Exporting())
    before = files_in(run)
    with pytest.raises(er.InvalidArgumentError, match="it holds a model that training can continue from"):
        model.export(run)
    assert files_in(run) == before


@pytest.mark.filterwarnings("ignore:.*unseen or rare")
def test_a_stored_model_of_format_1_predicts_what_it_did(tmp_path):
    rows = write(tmp_path / "rows.csv", "user_id,price,city,tags\n3,80.5,Zürich,a|c\n4,2,Paris,b\n99,,,\n")
    predictions = er.Model.load(Path(__file__).with_name("format-1")).predict(rows)
    assert predictions == pytest.approx([0.84593, 0.06451, 0.476605], abs=1e-5)  # float32 sums in any order
