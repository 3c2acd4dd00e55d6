import numpy as np
import pytest
import sklearn.metrics
from click_logs import changed, make_rows, to_csv, write

import embedrock as er
from embedrock.models.architectures import ARCHITECTURES
from embedrock.models.folder import read_run
from embedrock.models.settings import OPTIMIZER_RATES

SMALL = {"dim": 4, "layers": [16]}
SHORTFALL = 0.04  # the peer is handed the true terms, and a model that misses the weakest of them falls 0.05 short


@pytest.fixture(scope="module")
def trained(log, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "model"
    return er.train(log["train"], valid=log["valid"], test=log["test"], out=out, batch_norm=True, **SMALL), out


@pytest.mark.parametrize("model", [name for name, each in ARCHITECTURES.items() if not each.is_ordered])
def test_every_model_learns(log, peer_auc, model):
    assert er.train(log["train"], test=log["test"], model=model).results["test"]["auc"] > peer_auc - SHORTFALL


@pytest.mark.parametrize("optimizer", OPTIMIZER_RATES)
def test_every_optimizer_trains_the_tables_at_its_default_rate(log, optimizer):
    results = er.train(log["train"], test=log["test"], model="lr", optimizer=optimizer.lower(), epochs=4).results
    assert results["settings"]["optimizer"] == optimizer
    assert results["test"]["auc"] > 0.8


def test_a_saved_model_predicts_what_was_measured(log, trained):
    model, out = trained
    loaded, labels = er.Model.load(out), [int(row["label"]) for row in make_rows(400, seed=2)]
    predictions = loaded.predict(log["test"])
    assert loaded.results == model.results
    assert predictions.tolist() == model.predict(log["test"]).tolist()
    assert model.results["test"] == pytest.approx(
        {
            "auc": sklearn.metrics.roc_auc_score(labels, predictions),
            "logloss": sklearn.metrics.log_loss(labels, predictions),
        }
    )
    assert loaded.evaluate(log["test"]) == model.results["test"] | {"rows": 400, "unseen": {}}


def test_the_model_kept_is_that_of_the_best_epoch(log, trained):
    results = trained[0].results
    assert results["epochs"] == results["best_epoch"] + results["settings"]["patience"]
    assert trained[0].evaluate(log["valid"])["auc"] == max(record["valid"]["auc"] for record in results["history"])
    assert read_run(trained[1])["progress"]["rate_scale"] < 0.1, "each stalled epoch lowers the rates"


def test_the_tables_of_a_model_open_as_an_engine(trained):
    assert er.Embedding.restore(trained[1]).retrieve("vectors/user_id")["parameters"].shape == (22, 4)


def test_a_new_category_a_blank_and_reordered_columns_each_get_a_prediction(tmp_path):
    rows = [{"label": str(index % 2), "letter": "ab"[index % 2], "other": "x"} for index in range(200)]
    model = er.train(write(tmp_path / "train", rows), **SMALL)
    with pytest.warns(UserWarning, match="1 value unseen.*1 in 'letter'"):
        a, c, blank, b = model.predict(write(tmp_path / "new", "OTHER,Letter\nx,a\nx,c\nx,\nx,b\n"))
    assert 0 < a < min(c, blank) <= max(c, blank) < b < 1


def test_validation_rows_of_one_label_are_warned_of(log, tmp_path):
    valid = write(tmp_path / "valid", changed(make_rows(20), label=lambda _: "0"))
    with pytest.warns(UserWarning, match="validation rows all have the same label"):
        assert er.train(log["train"], valid=valid, model="lr", epochs=1).results["valid"]["auc"] is None


@pytest.mark.parametrize("model", ["lr", "fm", "dlrm"])
def test_options_that_a_model_ignores_are_warned_of_and_change_nothing(log, model):
    others = {"dim": 3, "l2": 1, "linear_rate": 1, "layers": [3], "dropout": 0.5, "batch_norm": True, "cross_layers": 1}
    others["label_counts"] = False
    idle = {name: others[name] for name in ARCHITECTURES[model].idle_settings}
    with pytest.warns(UserWarning, match=f"has no effect on model={model!r}") as warned:
        results = er.train(log["train"], model=model, epochs=1, **idle).results
    assert len(warned) == len(idle)
    recipe = results["settings"]["recipe"]
    assert results["history"] == er.train(log["train"], model=model, epochs=1, recipe=recipe).results["history"]


def test_a_numeric_label_is_learned_in_its_own_unit(tmp_path):
    rows = [row | {"amount": str(5e6 + 1e5 * int(row["user_id"]))} for row in make_rows(1000)]
    path = write(tmp_path / "train", rows)
    model = er.train(path, test=path, label="amount", epochs=8, **SMALL)
    amounts = np.array([float(row["amount"]) for row in rows])
    assert model.results["test"] == pytest.approx({"rmse": np.sqrt(np.mean((model.predict(path) - amounts) ** 2))})
    assert model.results["test"]["rmse"] < 0.1 * amounts.std()


@pytest.mark.parametrize("column", ["label", "user_id"])
def test_a_sorted_file_trains_well(log, peer_auc, tmp_path, monkeypatch, column):
    monkeypatch.setattr("embedrock.data.dataset.storage.PILE_BYTES", 4000)
    monkeypatch.setattr("embedrock.data.sources.lines.BLOCK_BYTES", 4000)
    path = write(tmp_path / "sorted", sorted(make_rows(1500), key=lambda row: row[column]))
    results = er.train(path, test=log["test"], **SMALL).results
    assert results["test"]["auc"] > peer_auc - SHORTFALL


def test_a_file_from_a_spreadsheet_gives_the_same_model(log, tmp_path):
    rows = changed(make_rows(1500), label={"0": "No", "1": "Yes"}.get, price=lambda price: price.replace(".", ","))
    saved = write(tmp_path / "saved", to_csv(rows, delimiter=";", lineterminator="\r\n").encode("utf-16"))
    clean, other = (er.train(path, epochs=2, **SMALL).predict(log["test"]) for path in (log["train"], saved))
    assert clean.tolist() == other.tolist()


def test_the_seed_decides_the_model_and_the_device_only_its_rounding(log):
    def predictions(**options):
        return er.train(log["train"], epochs=1, dropout=0.1, **SMALL, **options).predict(log["test"])

    first = predictions()
    assert np.abs(first - predictions(seed=1)).max() > 0.01
    np.testing.assert_allclose(predictions(device="reference"), first, atol=1e-3)


def test_l2_shrinks_the_vectors(log, tmp_path):
    def size(l2):
        er.train(log["train"], out=tmp_path / "model", l2=l2, epochs=2, **SMALL)
        return np.abs(er.Embedding.restore(tmp_path / "model").retrieve("vectors/user_id")["parameters"][2:]).mean()

    assert size(1.0) < 0.3 * size(0.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "transformer"}, "model= must be one of"),
        ({"optimizer": "FrequencyEstimator"}, "optimizer= must be one of"),
        ({"dim": 0}, "dim="),
        ({"epochs": 1.5}, "epochs="),
        ({"dropout": 1}, "dropout="),
        ({"table_rate": float("nan")}, "table_rate="),
        ({"layers": "8,4"}, "layers="),
        ({"layers": [10**12]}, "layers=.*bytes"),
        ({"dim": 10**12}, "bytes|dim"),
        ({"multi": ["tags"]}, "multi="),
        ({"lable": "x"}, "no option 'lable'"),
        ({"device": "tpu"}, "device"),
        ({"resume": True}, "resume= needs out="),
        ({"test": np.zeros(3)}, "a path, a list of paths"),
        ({"model": "fm", "optimizer": "SGD", "table_rate": 1e6}, "diverged"),
    ],
)
def test_bad_options_are_refused(log, options, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        er.train(log["train"], **options)
