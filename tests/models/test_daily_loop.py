"""Validating on the future, groups, weights, sampled negatives, several labels, and the closer looks at a model."""

import datetime
import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from timed_logs import START, interrupted, make_log, train

import embedrock as er

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LOG, TEST = make_log(3000), make_log(1000, seed=1, day=7)
LABELS = {"labels": ["click", "spend", "share"], "ignore": ["w"]}


def kinds(model):
    return {column["name"]: column["kind"] for column in model.results["columns"]}


TIMES = {
    "seconds": lambda x: x,
    "milliseconds": lambda x: 1000 * x,
    "typed": lambda x: pd.to_datetime(x, unit="s", utc=True).dt.tz_convert("Asia/Tokyo"),
    "text": lambda x: pd.to_datetime(x, unit="s").dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
}


@pytest.mark.parametrize("form", TIMES)
def test_the_latest_rows_validate_whatever_their_order_and_no_moment_is_on_both_sides(form):
    log = LOG.assign(when=LOG["when"] // 7200 * 7200).sample(frac=1, random_state=0)
    model = train(log.assign(when=TIMES[form](log["when"])), time="when", epochs=1)
    latest = log[log["when"] >= np.sort(log["when"])[-model.results["rows"]["valid"]]]
    assert len(latest) == model.results["rows"]["valid"] == pytest.approx(300, abs=30)
    assert model.evaluate(latest)["logloss"] == pytest.approx(model.results["valid"]["logloss"])
    assert {"when": "time", "when (hour)": "hour", "when (weekday)": "weekday"}.items() <= kinds(model).items()


def test_the_hour_and_the_weekday_are_learned_for_times_that_training_never_met():
    def log(weeks):
        times = pd.to_datetime(START + np.random.default_rng(0).integers(*(604_800 * np.array(weeks)), 3000), unit="s")
        return pd.DataFrame({"when": times, "click": (times.hour < 9) | (times.weekday == 5)})

    model = er.train(log([0, 10]), time="when", test=log([20, 30]), model="lr")
    assert model.results["test"]["auc"] == 1
    assert list(model.importance(log([20, 30]))) == ["when"]
    assert model.predict([{"when": "2031-03-08T15:00:00Z"}])[0] > 0.5 > model.predict([{"when": "2031-03-09 15:00"}])[0]


@pytest.mark.parametrize("times", [np.arange(3000) * 50, 202503010000 + np.arange(3000) // 150 * 100])
def test_a_counter_only_orders_the_rows(times):
    with pytest.warns(UserWarning, match="only give the rows' order"):
        model = train(log := LOG.assign(when=times), time="when", epochs=1)
    assert model.evaluate(log[-300:].drop(columns="when"))["auc"] == pytest.approx(model.results["valid"]["auc"])


@pytest.mark.parametrize("name", ["when", "timestamp", "date"])
def test_an_obvious_time_gets_a_hint(name):
    times = LOG["when"] if name != "date" else [datetime.date(2024, 1, 1 + i % 5) for i in range(len(LOG))]
    with pytest.warns(UserWarning, match=f"With time='{name}', the latest rows validate"):
        train(LOG.drop(columns="when").assign(**{name: times}), epochs=1)


def test_a_refit_learns_the_validation_rows_and_keeps_their_metrics_from_before(tmp_path):
    late = make_log(330, seed=2, day=7).assign(item="late", click=1)
    late.loc[::5, ["item", "click"]] = "i1", 0
    log, probe = pd.concat([LOG, late]), TEST.assign(item="late")
    plain, refit = (train(log, time="when", test=TEST, refit=x, out=tmp_path / str(x)) for x in (False, True))
    assert refit.results["valid"] == plain.results["valid"]
    assert refit.results["test"]["logloss"] == refit.evaluate(TEST)["logloss"] != plain.results["test"]["logloss"]
    assert (plain.evaluate(probe)["unseen"].get("item"), refit.evaluate(probe)["unseen"].get("item")) == (1000, None)
    assert "from before this refit" in (tmp_path / "True" / "report.html").read_text()
    with pytest.warns(UserWarning, match="has finished"):
        again = train(log, test=TEST, out=tmp_path / "True", resume=True)
    np.testing.assert_array_equal(again.predict(probe), refit.predict(probe))


@pytest.mark.parametrize("refit", [False, True])
@pytest.mark.parametrize("change", ["late hours", "new items"])
def test_what_is_special_to_the_latest_rows_does_not_skew_the_mean_prediction(change, refit):
    def at_night(seed):
        log = make_log(30_000, seed, bias=-2).assign(when=START // 86_400 * 86_400 + np.arange(30_000) * 2.88)
        return pd.concat([log[:27_500], make_log(2500, seed, bias=-1).assign(when=log["when"].to_numpy()[27_500:])])

    if change == "late hours":
        log, test, expected = at_night(0), at_night(1), 1 if refit else 0.92  # which has not seen the night
    else:
        late, test = (make_log(n, seed=n, day=7, bias=-1.2, items=range(44, 84)) for n in (3000, 20_000))
        log, expected = pd.concat([make_log(27_000, bias=-2), late]), 1
    model = train(log, time="when", refit=refit, epochs=4)
    assert model.predict(test).mean() / test["click"].mean() == pytest.approx(expected, abs=0.07)


def test_groups_and_weights_reach_every_metric(tmp_path):
    model = train(LOG, test=TEST, group="user", weight="w", ignore=["spend", "share", "when"], out=tmp_path)
    rows = TEST.assign(p=model.predict(TEST.drop(columns="w")))
    assert (kinds(model)["w"], kinds(model)["user"]) == ("weight", "category")
    groups = [own for _, own in rows.groupby("user") if own["click"].nunique() == 2]
    aucs = [roc_auc_score(x["click"], x["p"], sample_weight=x["w"]) for x in groups]
    expected = {
        "auc": roc_auc_score(rows["click"], rows["p"], sample_weight=rows["w"]),
        "logloss": log_loss(rows["click"], rows["p"], sample_weight=rows["w"]),
        "gauc": np.average(aucs, weights=[x["w"].sum() for x in groups]),
    }
    for found in model.results["test"], er.Model.load(tmp_path).evaluate(TEST, weight="w"):
        assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert model.evaluate(TEST)["auc"] == pytest.approx(roc_auc_score(rows["click"], rows["p"]))
    assert model.evaluate(TEST.assign(query=TEST["user"]), group="query")["gauc"] == model.evaluate(TEST)["gauc"]
    assert all(word in (tmp_path / "report.html").read_text() for word in ("GAUC", "NDCG@10", "calibration ratio"))


def test_a_weight_counts_as_copies_do_and_its_unit_does_not_matter():
    random = np.random.default_rng(0)
    log = pd.DataFrame({"x": random.choice(["a", "b"], 8000), "click": random.integers(2, size=8000)})
    log["w"] = np.where((log["x"] == "a") & (log["click"] == 1), 4, 1)
    found = [er.train(log.assign(w=log["w"] * x), valid=log, weight="w").predict({"x": ["a", "b"]}) for x in (1, 1024)]
    np.testing.assert_allclose(found[0], [0.8, 0.5], atol=0.02)
    np.testing.assert_array_equal(*found)


def test_with_most_negatives_dropped_predictions_are_for_the_full_stream():
    """The validation rows leave a standard error of under 1% at this size."""
    full, test = make_log(2_000_000, bias=-3.5), make_log(1_000_000, seed=9, bias=-3.5)
    kept = full[(full["click"] == 1) | (np.random.default_rng(1).random(len(full)) < 0.1)]
    model = train(kept, negative_rate=0.1, test=test[:50_000], epochs=2)
    assert model.predict(test).mean() == pytest.approx(test["click"].mean(), rel=0.03)
    assert model.results["valid"]["logloss"] == pytest.approx(model.results["test"]["logloss"], rel=0.1)


@pytest.mark.parametrize("name", ["lr", "fm", "deepfm", "dlrm", "dcnv2", "finalmlp"])
def test_each_of_several_labels_is_learned_from_the_rows_that_have_it(name):
    model = train(LOG, test=TEST, model=name, **LABELS)
    predictions, found, has = model.predict(TEST), model.results["test"], TEST["share"].notna()
    expected = {
        "click": ("auc", roc_auc_score(TEST["click"], predictions[:, 0])),
        "spend": ("rmse", root_mean_squared_error(TEST["spend"], predictions[:, 1])),
        "share": ("auc", roc_auc_score(TEST["share"][has], predictions[has, 2])),
    }
    assert all(found["labels"][label][x] == pytest.approx(value) for label, (x, value) in expected.items())
    assert found["auc"] == pytest.approx((expected["click"][1] + expected["share"][1]) / 2)
    assert min(expected["click"][1], expected["share"][1]) > 0.7
    assert expected["spend"][1] < 0.6 * TEST["spend"].std()
    assert predictions[:, 2].mean() == pytest.approx(TEST["share"].mean(), abs=0.08)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(TEST[:3]), predictions[:3])


def test_the_commands(tmp_path):
    def run(*words):
        return subprocess.check_output([sys.executable, "-m", "embedrock", *words], cwd=tmp_path, text=True)

    LOG.to_csv(tmp_path / "log.csv", index=False)
    flags = "--labels", "click,spend,share", "--time", "when", "--group", "user", "--weight", "w", "--epochs", "1"
    assert "  share: AUC" in run("train", "log.csv", *flags, "--out", "a")
    assert "the model that was continued has" in run("train", "log.csv", "--init-model", "a", "--out", "a", "--refit")
    header, first, *_ = run("predict", "a", "log.csv", "--keep", "user").splitlines()
    assert header == "user,click,spend,share"
    assert [*map(float, first.split(",")[1:])] == er.Model.load(tmp_path / "a").predict(LOG[:1])[0].tolist()
    found = json.loads(run("evaluate", "a", "log.csv", "--group", "item", "--weight", "w", "--json"))
    assert found == er.Model.load(tmp_path / "a").evaluate(LOG, group="item", weight="w")
    assert "label: share (binary)" in run("inspect", "a")


def test_importance_and_the_other_diagnostics(tmp_path):
    log, test = (x.assign(noise=x.index % 7, tags=[[f"t{v}", "t"] for v in x["spend"] > 10]) for x in (LOG, TEST))
    test.loc[:99, "item"] = "new"
    model = train(log, test=test, out=tmp_path)
    found, predictions = model.results["diagnostics"], model.predict(test)
    assert found["calibration"]["calibration_ratio"] == pytest.approx(predictions.mean() / test["click"].mean())
    assert found["unseen"]["rows"] == 100
    assert found["unseen"]["auc"] == pytest.approx(roc_auc_score(test["click"][:100], predictions[:100]))
    importance = model.importance(test)
    assert found["importance"] == importance
    order = np.random.default_rng(0).permutation(len(test))
    for name, added in importance.items():
        shuffled = test.assign(**{name: test[name].to_numpy()[order]})
        assert added == pytest.approx(model.evaluate(shuffled)["logloss"] - model.evaluate(test)["logloss"], abs=1e-9)
    assert abs(importance["noise"]) < 0.01 < importance["user"]
    assert "loss added by shuffling it" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("options", [LABELS | {"weight": "w", "refit": True}, {"negative_rate": 0.5}], ids=str)
def test_a_resumed_run_has_the_same_bits(options, tmp_path):
    options = options | {"time": "when", "group": "user", "epochs": 3}
    with interrupted(after=20):
        train(LOG, out=tmp_path, checkpoint_every=0, **options)
    resumed, whole = er.train(LOG, out=tmp_path, resume=True), train(LOG, **options)
    np.testing.assert_array_equal(resumed.predict(TEST), whole.predict(TEST))
    assert resumed.results["history"] == whole.results["history"]


def test_a_callback_sees_each_epoch_and_can_stop_the_run(capsys):
    seen = []
    model = train(LOG, epochs=9, progress=True, callback=lambda record: seen.append(record) or record["epoch"] == 2)
    assert seen == model.results["history"]
    assert len(seen) == 2
    assert "epoch  2  train logloss" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, {"time": "later"}, "time=: .* no column 'later'"),
        ({}, {"time": "click"}, "is a label"),
        ({}, {"group": "w", "weight": "w"}, "another role"),
        ({}, {"time": "when", "categorical": ["when"]}, "another flag"),
        ({"when": START}, {"time": "when"}, "same time"),
        ({"when": ["2024-03-01"] * 2999 + ["soon"]}, {"time": "when"}, "row 3000: column 'when' has 'soon'"),
        ({"w": [1] * 2999 + [-1]}, {"weight": "w"}, "row 3000: column 'w' has '-1'"),
        ({"w": [None] + [1] * 2999}, {"weight": "w"}, "row 1: column 'w' has no value"),
        ({"w": 0}, {"weight": "w"}, "0 in every training row"),
        ({"w": [1] * 2000 + [0] * 1000}, {"weight": "w", "time": "when"}, "0 in every validation row"),
        ({}, {"negative_rate": 0}, "negative_rate"),
        ({}, {"negative_rate": 0.1, "label": "spend", "ignore": []}, "binary"),
        ({}, {"negative_rate": 0.1, **LABELS}, "single label"),
        ({}, {"label": "click", **LABELS}, "do not go with"),
        ({}, {"labels": ["click", "Click"]}, "twice"),
        ({}, {"labels": ["share"], "ignore": []}, "has none of the labels"),
        ({"share": None}, LABELS, "no training row has the label 'share'"),
        ({}, {"callback": 3}, "takes a function"),
    ],
)
def test_what_makes_no_sense_is_refused_before_training(changes, options, cause):
    with interrupted(after=0, expected=er.InvalidArgumentError, match=cause):
        train(LOG.assign(**changes), **options)
