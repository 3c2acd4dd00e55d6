"""`init_model` continues a model on new rows."""

import shutil
from pathlib import Path

import click_logs
import numpy as np
import pandas as pd
import pytest
from timed_logs import interrupted, make_log, train

import embedrock as er
from embedrock import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MONDAY, TUESDAY = make_log(3000), make_log(3000, seed=1, day=7, items=range(30, 60))
TEST = make_log(2000, seed=2, day=14, items=range(60))
RELEASED = Path(__file__).parent / "format-1"


def arrays(folder):
    with checkpoint.reading(folder) as reader:
        return {name: reader.read(name) for name in reader.arrays}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture(scope="module")
def monday(tmp_path_factory):
    train(MONDAY, time="when", keep_values=True, out=(folder := tmp_path_factory.mktemp("monday")))
    return folder


@pytest.mark.parametrize("options", [{}, {"model": "lr"}, {"optimizer": "Adagrad", "table_dtype": "bfloat16"}], ids=str)
def test_new_values_get_rows_and_the_others_keep_theirs(options, tmp_path):
    old = train(MONDAY, time="when", out=tmp_path / "a", **options)
    before = files(tmp_path / "a")
    new = er.train(TUESDAY.assign(price=TUESDAY["price"] * 9), test=TEST, init_model=tmp_path / "a", out=tmp_path / "b")
    assert files(tmp_path / "a") == before
    assert new.results["settings"] == old.results["settings"]
    assert (old.evaluate(TEST)["unseen"].keys(), new.evaluate(TEST)["unseen"]) == ({"item"}, {})
    assert new.results["diagnostics"]["previous"]["auc"] == pytest.approx(old.evaluate(TEST)["auc"])
    assert new.results["test"]["auc"] > old.evaluate(TEST)["auc"] + 0.005

    a, b = arrays(tmp_path / "a"), arrays(tmp_path / "b")
    np.testing.assert_array_equal(b["columns/price"], a["columns/price"])
    np.testing.assert_array_equal(b["columns/item"][:40], a["columns/item"])
    assert len(b["columns/item"]) == 60
    for name in (name for name in a if name.startswith("tables/") and "/item/" in name):
        assert (a[name][2:] == b[name][2:42]).all(axis=1).sum() >= 30, name  # the items that Tuesday lacks
        assert (a[name][2:] != b[name][2:42]).any()


def test_rare_values_are_counted_across_days(tmp_path):
    def unseen(day, **options):
        log = pd.concat([make_log(1, seed=day).assign(item="slow"), make_log(300, seed=day)])
        model = train(log, valid=TEST, out=tmp_path, epochs=1, **options)
        return model.evaluate(log[:1])["unseen"]

    found = [unseen(0, min_count=3), *(unseen(day, init_model=tmp_path) for day in (1, 2, 3))]
    assert found == [{"item": 1}, {"item": 1}, {}, {}]


def test_label_counts_go_on_counting(tmp_path, monkeypatch):
    monkeypatch.setattr("embedrock.training.learner.choose", lambda dataset: [(1, 2)])
    train(MONDAY, valid=TEST, out=tmp_path, epochs=1)
    model = er.train(TUESDAY, valid=TEST, init_model=tmp_path, out=tmp_path)
    assert model.results["label_counts"] == [["user", "item"]]
    assert arrays(tmp_path)["counts/0/totals"][:, 1].sum() == len(MONDAY) + len(TUESDAY)


def test_in_place_the_old_model_stays_whole_and_a_job_can_always_pass_resume(monday, tmp_path):
    folder, expected = shutil.copytree(monday, tmp_path / "run"), er.train(TUESDAY, init_model=monday).predict(TEST)
    job = {"init_model": folder, "out": folder, "resume": True, "checkpoint_every": 0}
    with interrupted(after=15):
        er.train(TUESDAY, **job)
    assert files(folder) == files(monday)
    np.testing.assert_array_equal(er.train(TUESDAY, **job).predict(TEST), expected)
    with pytest.warns(UserWarning, match="has finished"):
        np.testing.assert_array_equal(er.train(TUESDAY, **job).predict(TEST), expected)
    with pytest.raises(er.InvalidArgumentError, match="not the training rows"):
        er.train(MONDAY, out=folder, resume=True)
    with pytest.warns(UserWarning, match="count twice"):
        er.train(TUESDAY, init_model=folder, epochs=1)


def test_a_day_with_the_same_labels_as_the_last_is_still_trained(monday, tmp_path):
    job = {"init_model": shutil.copytree(monday, tmp_path / "run"), "out": tmp_path / "run", "resume": True}
    er.train(TUESDAY, epochs=1, **job)
    assert er.train(wednesday := TUESDAY.assign(item="x" + TUESDAY["item"]), **job).evaluate(wednesday)["unseen"] == {}


def test_resuming_remembers_the_model_and_notices_another(monday, tmp_path):
    first = shutil.copytree(monday, tmp_path / "first")
    with interrupted(after=15):
        er.train(TUESDAY, init_model=first, out=tmp_path / "run", checkpoint_every=0)
    resumed = er.train(TUESDAY, out=tmp_path / "run", resume=True)
    np.testing.assert_array_equal(resumed.predict(TEST), er.train(TUESDAY, init_model=first).predict(TEST))
    train(MONDAY, out=first, epochs=1)
    with pytest.raises(er.InvalidArgumentError, match="did not start from"):
        er.train(TUESDAY, out=tmp_path / "run", resume=True)


def test_a_changed_set_of_columns_is_named(monday):
    with pytest.raises(er.InvalidArgumentError, match="no column 'price'"):
        er.train(TUESDAY.drop(columns="price"), init_model=monday)
    with pytest.warns(UserWarning, match="ignored 'colour', which the model that is continued does not have"):
        model = er.train(
            TUESDAY.assign(colour="red").iloc[:, ::-1].rename(columns=str.title).rename(columns={"Colour": "colour"}),
            init_model=monday,
            epochs=1,
        )
    np.testing.assert_array_equal(model.predict(TEST), er.train(TUESDAY, init_model=monday, epochs=1).predict(TEST))


def test_what_cannot_be_continued_is_refused(monday, tmp_path):
    er.Model.load(monday).export(tmp_path / "export")
    train(MONDAY, out=tmp_path / "hashes", epochs=1)
    with interrupted(after=15):
        train(MONDAY, out=tmp_path / "unfinished", checkpoint_every=0)
    for cause, options in {
        "has dim=4, not 8": {"dim": 8},
        "click, not share. Leave the flag out, or leave init_model= out": {"label": "share"},
        "is a feature of": {"weight": "price"},
        "'price' is a feature": {"ignore": ["price"]},
        "is an export": {"init_model": tmp_path / "export"},
        "has not finished": {"init_model": tmp_path / "unfinished"},
        "no such folder": {"init_model": tmp_path / "nothing"},
        "only the hashes": {"init_model": tmp_path / "hashes", "keep_values": True},
    }.items():
        with interrupted(after=0, expected=er.InvalidArgumentError, match=cause):
            er.train(TUESDAY, **{"init_model": monday, **options})


def test_a_model_of_the_first_release(tmp_path):
    rows, old = pd.DataFrame(click_logs.make_rows()).astype({"user_id": int}), er.Model.load(folder := RELEASED)
    later = rows.assign(step=range(len(rows)), w=2.0, user_id=rows["user_id"] + 1000 * (rows.index % 2))
    options = {"time": "step", "group": "user_id", "weight": "w"}
    new = er.train(later, init_model=folder, out=tmp_path, **options)
    assert new.results["settings"]["recipe"] == "classic"
    assert new.results["parameters"] > old.results["parameters"]
    assert er.Model.load(tmp_path).evaluate(later)["logloss"] < old.evaluate(later)["logloss"]
    assert er.train(later, init_model=tmp_path).results["valid"]["gauc"] > 0.5
