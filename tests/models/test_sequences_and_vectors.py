"""Ordered histories, `din`, and columns of float vectors."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from event_logs import with_histories

import embedrock as er

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SEQUENCE = {"sequence": {"history": "item"}}
LOG = with_histories(600, "recent", items=60)


@pytest.mark.parametrize("rule", ["recent", "order"])
def test_din_learns_what_a_mean_cannot(rule):
    log, test = (with_histories(rows, rule, seed=rows, items=200) for rows in (3000, 1000))
    din, mean = (er.train(log, test=test, model=name, **SEQUENCE).results["test"]["auc"] for name in ("din", "deepfm"))
    assert din > 0.97
    assert mean < 0.8


@pytest.mark.parametrize("name", ["lr", "dcnv2", "din"])
def test_a_sequence_shares_its_items_table_and_keeps_the_latest(name, tmp_path):
    log = LOG.assign(history=LOG["history"].map(lambda x: [*x, "only here"]))
    model = er.train(log, model=name, max_length=5, epochs=2, out=tmp_path, **SEQUENCE)
    tables = {feature.table.name: feature.table for feature in er.Embedding.restore(tmp_path).features.values()}
    assert {(name.partition("/")[2], x.vocabulary_size) for name, x in tables.items()} == {("item", 2 + 61)}
    assert model.evaluate(log.assign(item="only here"))["unseen"] == {}
    five, four = (model.predict(log.assign(history=log["history"].str[-length:])) for length in (5, 4))
    np.testing.assert_array_equal(model.predict(log), five)
    np.testing.assert_array_equal(model.predict(log.assign(history=log["history"].str.join("|"))), five)
    assert (four != five).mean() > 0.9


@pytest.mark.parametrize(
    ("separator", "longest", "prefix"), [(";", 9, "[x] "), (",", 2, ""), (" ", 9, ""), ("|", 1, "Film ")]
)
def test_the_separator_is_the_one_that_gives_the_items(separator, longest, prefix):
    histories = [
        separator.join(prefix + x for x in own[: 1 if i % 20 else longest]) for i, own in enumerate(LOG["history"])
    ]
    results = er.train(LOG.assign(item=prefix + LOG["item"], history=histories), epochs=1, **SEQUENCE).results
    assert (results["columns"][1]["separator"], results["columns"][1]["table_rows"]) == (separator, 2 + 60)


@pytest.mark.parametrize(
    ("change", "cause"), [(lambda x: [y[1:] for y in x], "hardly any"), (lambda x: ["-1", *x], "padding")]
)
def test_a_sequence_of_other_values_gets_a_warning(change, cause):
    with pytest.warns(UserWarning, match=cause):
        er.train(LOG.assign(history=LOG["history"].map(change)), epochs=1, **SEQUENCE)


def test_padding_has_no_effect():
    model = er.train(LOG, model="din", epochs=3, **SEQUENCE)
    short = LOG.assign(history=[x[: i % 4] for i, x in enumerate(LOG["history"])])
    expected = model.predict(short)
    np.testing.assert_array_equal(
        model.predict(short.assign(history=[[None, *x, ""] for x in short["history"]])), expected
    )
    for name, array in model._parts.dense.groups["parameters"].items():
        if name.endswith(("places", "matches", "prior")):
            array[3:] += 9
    np.testing.assert_array_equal(model.predict(short), expected)
    assert (model.predict(LOG[:9]) != er.train(LOG, model="din", epochs=3, **SEQUENCE).predict(LOG[:9])).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "din"}, "attends over a sequence"),
        ({"sequence": {"history": "film"}}, "no column 'film'"),
        ({"sequence": {"history": ""}}, "say whose values"),
        ({"sequence": {"history": "history"}}, "must be a category"),
        ({"sequence": {"history": "click"}}, "is the label"),
        ({**SEQUENCE, "ignore": ["item"]}, "must be a category"),
        ({**SEQUENCE, "numeric": ["history"]}, "another flag"),
        ({**SEQUENCE, "max_length": 0}, "max_length"),
    ],
)
def test_a_sequence_that_makes_no_sense_is_refused(options, cause):
    with pytest.raises(er.InvalidArgumentError, match=cause):
        er.train(LOG, **options)


def with_vectors(rows, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 6)).round(3)
    label = random.random(rows) < 1 / (1 + np.exp(-x @ [2, -1, 1, 0, 0, 0]))
    return pd.DataFrame({"label": label, "v": (x * [1, 100, 0.5, 1, 0, 1] + [0, 5000, 0, 0, 7.5, 0]).tolist()})


VECTORS, TEST = with_vectors(1500, 0), with_vectors(500, 1)


@pytest.mark.parametrize("name", ["lr", "fm", "deepfm", "dlrm", "dcnv2", "finalmlp"])
def test_every_model_learns_from_a_vector_whatever_its_units(name):
    results = er.train(VECTORS, test=TEST, model=name).results
    assert (results["columns"][0]["kind"], results["columns"][0]["length"]) == ("vector", 6)
    assert results["test"]["auc"] > 0.85


def test_a_vector_is_the_same_in_every_form_and_may_be_missing(tmp_path):
    frame = VECTORS.assign(v=[None if i % 9 == 0 else x for i, x in enumerate(VECTORS["v"])])
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "printed.csv", index=False)
    frame.assign(v=frame["v"].map(lambda x: x and " ".join(map(str, x)).join("[]"))).to_csv(tmp_path / "numpy.csv")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, frame.to_dict("records"))))
    model = er.train(frame, epochs=2)
    expected = model.predict(frame)
    for data in [*tmp_path.iterdir(), pl.from_pandas(frame), frame.to_dict("records")]:
        np.testing.assert_array_equal(er.train(data, epochs=2).predict(data), expected)
    assert {*model.predict({"v": [None, [], [np.nan] * 6]})} == {expected[0]}
    assert model.importance(TEST)["v"] > 0.1
    np.testing.assert_array_equal(model.predict({"v": np.array([*TEST["v"]], np.float32)}), model.predict(TEST))


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ([0.5] * 5, "row 1400: column 'v' has 5 numbers, but its vectors have 6"),
        ([np.inf] * 6, "row 1400: .* only finite numbers"),
        (["big"] * 6, r"row 1400: column 'v' has 'big\|big.* only finite numbers"),
        (str(np.arange(1536) / 7), "row 1400: .* cut short"),
    ],
)
def test_a_bad_vector_names_its_row(cell, cause):
    with pytest.raises(er.InvalidArgumentError, match=cause):
        er.train(VECTORS.assign(v=[cell if i == 1399 else x for i, x in enumerate(VECTORS["v"])]))


@pytest.mark.parametrize("write", [lambda x: np.rint(x).tolist(), *(lambda x, s=s: s.join(map(str, x)) for s in ", ")])
def test_numeric_makes_a_vector_of_whole_or_bare_numbers(write):
    frame = VECTORS.assign(v=VECTORS["v"].map(write))
    assert er.train(frame, numeric=["v"], epochs=1).results["columns"][0]["kind"] == "vector"
