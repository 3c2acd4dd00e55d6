import pickle
from copy import deepcopy

import numpy as np
import pytest
from ranks import on_ranks
from sklearn.metrics import roc_auc_score

import embedrock as er
from embedrock import checkpoint
from embedrock.models.listener import Listener
from embedrock.training import run as training
from embedrock.training.counting import Labelled, count
from embedrock.training.learner import Learner
from embedrock.training.options import Job

SMALL = {"dim": 2, "layers": [8], "epochs": 3, "learning_rate": 0.01}


def pairs(rows, seed=0, numeric=False):
    """Each pair of a user and an item has a label of its own, which vectors this short cannot hold."""
    user, city, item = np.random.default_rng(seed).integers(30, size=(3, rows))
    effects = np.random.default_rng(9).normal(size=(30, 30))[user, item]
    labels = 1e6 + effects if numeric else (effects > 0).astype(int)
    return {"label": labels, "user_id": user, "city_id": city, "item_id": item, "tags": ["a|b", "c"] * (rows // 2)}


TRAIN, TEST = pairs(6000), pairs(500, seed=1)


@pytest.fixture(scope="module")
def model():
    return er.train(TRAIN, test=TEST, **SMALL)


def test_the_pair_that_decides_the_label_is_counted_unless_the_flag_forbids(model):
    assert model.results["label_counts"] == [["user_id", "item_id"]]
    assert model.results["test"]["auc"] > 0.99
    without = er.train(TRAIN, test=TEST, label_counts=False, **SMALL).results
    assert without["label_counts"] == []
    assert without["test"]["auc"] < 0.8


@pytest.mark.parametrize("options", [{"model": "dlrm"}, {"model": "finalmlp", "table_dtype": "bfloat16"}])
def test_other_perceptrons_get_the_counts(options):
    assert er.train(TRAIN, test=TEST, **SMALL, **options).results["test"]["auc"] > 0.99


def test_a_numeric_label_is_counted():
    assert er.train(pairs(6000, numeric=True), **SMALL).results["valid"]["rmse"] < 0.4


@pytest.mark.parametrize("values", [3, 30, 100])
def test_the_counts_of_a_training_row_do_not_predict_a_random_label(values, monkeypatch):
    random, seen = np.random.default_rng(0), []
    data = {"label": random.integers(2, size=8000)} | {x: random.integers(values, size=8000) for x in ("a_id", "b_id")}
    assert er.train(data, **SMALL | {"epochs": 1}).results["label_counts"] == []
    monkeypatch.setattr("embedrock.training.learner.choose", lambda dataset: [(0, 1)])
    monkeypatch.setattr(Learner, "step", lambda *given, real=Learner.step: seen.append(given[1]) or real(*given))
    er.train(data, **SMALL | {"epochs": 1})
    labels, numbers = np.concatenate([x.targets[0] for x in seen]), np.concatenate([x.extras[0][0] for x in seen])
    assert [roc_auc_score(labels, column) for column in numbers.T] == pytest.approx([0.5, 0.5], abs=0.03)
    assert numbers.std(axis=0).min() > 0


def test_the_counts_are_bounded(monkeypatch, tmp_path):
    monkeypatch.setattr("embedrock.training.counting._MOST_KEYS", 450)
    assert 0.7 < er.train(TRAIN, test=TEST, out=tmp_path, **SMALL).results["test"]["auc"] < 0.95
    with checkpoint.reading(tmp_path) as reader:
        assert reader.read("counts/0/keys").shape == (450,)


def test_the_values_that_are_kept_are_the_first_and_so_the_frequent_ones(monkeypatch):
    monkeypatch.setattr("embedrock.training.counting._MOST_KEYS", 100)
    ids = np.where(np.arange(2000) % 2, np.arange(2000), np.arange(2000) % 20)[:, None]
    counts = count([0], lambda: [Labelled(ids, np.zeros(2000), np.ones(2000))])
    assert counts.totals[counts.rows(ids[:20:2]), 1].tolist() == [100] * 10


@pytest.mark.parametrize("seed", range(3))
def test_no_pair_is_chosen_from_a_little_noise(seed):
    label, *columns = np.random.default_rng(seed).integers(8, size=(11, 150))
    data = {"label": label % 2} | {f"c{i}_id": column for i, column in enumerate(columns)}
    assert er.train(data, **SMALL | {"epochs": 1}).results["label_counts"] == []


def test_the_counts_are_exported_and_pickled(model, tmp_path):
    model.export(tmp_path, dtype="float32")
    for copy in er.Model.load(tmp_path), pickle.loads(pickle.dumps(model)), deepcopy(model):
        assert copy.predict(TEST).tolist() == model.predict(TEST).tolist()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("every", [0, 300])
def test_a_run_with_counts_resumes_to_the_same_bits(tmp_path, dtype, every):
    class Interrupting(Listener):
        def progress(self, stage, share):
            if stage == "epoch 2" and share > 0.5:
                raise KeyboardInterrupt

    options = SMALL | {"table_dtype": dtype}
    with pytest.raises(KeyboardInterrupt):
        training.run(Job(TRAIN, out=tmp_path, checkpoint_every=every, options=options), Interrupting())
    resumed, whole = er.train(TRAIN, out=tmp_path, resume=True), er.train(TRAIN, **options)
    assert resumed.predict(TEST).tolist() == whole.predict(TEST).tolist()


def test_ranks_train_with_the_counts_of_one_process(model):
    job = Job(TRAIN, test=TEST, options=SMALL)
    for results in on_ranks(3, lambda exchange: training.run(job, Listener(), exchange).results):
        assert results["label_counts"] == model.results["label_counts"]
        assert results["test"] == pytest.approx(model.results["test"], abs=1e-4)
