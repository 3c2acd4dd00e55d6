"""Two towers, recommendations and vectors."""

import io
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from event_logs import events
from hypothesis import given
from hypothesis import strategies as st
from timed_logs import interrupted

import embedrock as er
from embedrock.backends.cpu.nearest import nearest
from embedrock.models.tasks import Retrieval

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LOG, TEST = events(), events(50, seed=1)
QUERIES = TEST[["user", "history"]]
OPTIONS = {"model": "two-tower", "item": "item", "sequence": {"history": "item"}, "group": "user"}
OPTIONS["item_features"] = ["shelf", "tags", "look"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    er.train(LOG, test=TEST, out=(path := tmp_path_factory.mktemp("towers")), **OPTIONS)
    return path


@pytest.fixture(scope="module")
def model(folder):
    return er.Model.load(folder)


@given(*(st.integers(1, most) for most in (150, 9000, 70, 30)), st.integers(1, 3))
def test_the_search_is_exact_with_ties_and_barred_items(rows, count, dim, top, threads):
    random = np.random.default_rng(count)
    queries, items = (random.integers(-3, 4, (size, dim)).astype(np.float32) for size in (rows, count))
    is_barred = random.random((rows, count)) < 0.3
    ends = np.cumsum(is_barred.sum(axis=1))
    er.set_num_threads(threads)
    best, scores = nearest(queries, items, top, (is_barred.nonzero()[1], np.c_[ends - is_barred.sum(axis=1), ends]))
    every = np.pad(np.where(is_barred, np.nan, queries @ items.T), [(0, 0), (0, top)], constant_values=np.nan)
    order = np.argsort(-every, kind="stable")[:, :top]
    np.testing.assert_array_equal(scores, expected := np.take_along_axis(every, order, 1))
    np.testing.assert_array_equal(best, np.where(np.isnan(expected), -1, order))


def test_the_sampled_loss_estimates_the_full_softmax_and_ignores_accidental_hits():
    random = np.random.default_rng(0)
    query, items = random.normal(size=(1, 4)), random.normal(size=(20, 4))
    chances, logits = np.arange(1, 21) / 210, items @ query[0]
    ids = np.r_[7, random.choice(20, 50_000, p=chances)]
    (loss,) = Retrieval().loss((query, items[ids]), (ids, np.log(50_000 * chances[ids])))
    assert loss == pytest.approx(np.log(np.exp(logits).sum()) - logits[7], abs=0.02)


def test_it_learns_the_next_item_and_its_metrics_are_those_of_its_recommendations(model):
    hits = model.recommend(QUERIES)[0] == TEST[["item"]].astype(str).to_numpy()
    expected = {"recall": hits.sum() / len(hits), "ndcg": np.mean(hits @ (1 / np.log2(np.arange(2, 12))))}
    assert model.results["test"] == pytest.approx(expected)
    assert model.evaluate(TEST)["recall"] == expected["recall"] > 0.75
    assert hits[:, 0].mean() > 0.5
    assert next(iter(model.importance(TEST))) == "history"


def test_recommendations_are_the_best_products_of_the_vectors_that_it_hands_out(model, folder, tmp_path):
    (values, vectors), (items, scores) = model.vectors("item"), model.recommend(QUERIES, top=7)
    assert sorted(map(int, values)) == list(range(200))
    every = pd.DataFrame(model.predict(QUERIES) @ vectors.T, columns=values)
    np.testing.assert_allclose(scores, -np.sort(-every)[:, :7], atol=1e-4)
    np.testing.assert_allclose(scores, [every.loc[row, own] for row, own in enumerate(items)], atol=1e-4)
    model.export(tmp_path, dtype="float32")
    for other in er.Model.load(tmp_path), pickle.loads(pickle.dumps(model)):
        np.testing.assert_equal(other.recommend(QUERIES, top=7, decimal="."), (items, scores))


def test_seen_items_are_left_out_and_the_rest_may_run_out(model):
    everything, (items, scores) = model.recommend(QUERIES, top=200)[0], model.recommend(QUERIES, 205, seen=LOG[:300])
    for user, ranked, found in zip(QUERIES["user"], everything, items, strict=True):
        seen = set(LOG["item"][:300][LOG["user"] == user].astype(str))
        assert list(found) == [x for x in ranked if x not in seen] + [None] * (5 + len(seen))
    np.testing.assert_array_equal(np.isnan(scores), pd.isna(items))
    assert model.recommend(QUERIES[:0])[0].shape == (0, 10)


def test_the_commands(model, folder, tmp_path):
    def run(*words):
        return subprocess.check_output([sys.executable, "-m", "embedrock", *words], cwd=tmp_path, text=True)

    QUERIES.to_csv(tmp_path / "queries.csv", index=False)
    LOG.to_parquet(tmp_path / "log.parquet")
    lines = pd.read_csv(io.StringIO(run("recommend", folder, "queries.csv", "--top", "3", "--seen", "log.parquet")))
    items, scores = model.recommend(QUERIES, top=3, seen=LOG)
    assert list(lines) == ["row", "rank", "item", "score"]
    assert lines[["row", "rank"]].to_numpy().tolist() == [[row, rank] for row in range(500) for rank in (1, 2, 3)]
    np.testing.assert_equal(
        (lines["item"].astype(str).tolist(), np.float32(lines["score"])), (list(items.flat), scores.ravel())
    )
    run("vectors", folder, "item", "items.parquet")
    found = pd.read_parquet(tmp_path / "items.parquet")
    np.testing.assert_equal((found["value"].to_numpy(object), np.stack(found["vector"])), model.vectors("item"))
    flags = "--model", "two-tower", "--item", "item", "--sequence", "history=item", "--ignore", "shelf,tags,look"
    assert "recall@10" in run("train", "log.parquet", *flags, "--epochs", "1")
    assert "recall@10" in (folder / "report.html").read_text()


def test_resuming_and_continuing(model, folder, tmp_path):
    with interrupted(after=30):
        er.train(LOG, out=tmp_path, checkpoint_every=0, **OPTIONS)
    np.testing.assert_equal(er.train(LOG, out=tmp_path, resume=True).vectors("item"), model.vectors("item"))
    later = TEST.assign(item=TEST["item"] + 100)
    new = er.train(later, init_model=folder, refit=True, epochs=2)
    assert set(new.vectors("item")[0]) == set(map(str, [*range(200), *later["item"]]))
    assert new.evaluate(LOG)["recall"] > 0.7


def test_items_keep_their_own_ids_and_a_query_needs_no_history():
    names = ["007", "ｶﾅ", "True", "1.50"]
    log = [{"user": f"u{i % 4}", "item": names[i % 4]} for i in range(400)]
    assert er.train(log, model="two-tower", item="item").recommend(log[:4], top=1)[0].ravel().tolist() == names


def test_the_vectors_of_any_model(tmp_path):
    log = LOG[["user", "shelf"]].assign(label=LOG.index % 2, day=pd.to_datetime(LOG.index % 3, unit="D"))
    model = er.train(log, keep_values=True, epochs=1, out=tmp_path)
    values, vectors = model.vectors("shelf")
    np.testing.assert_array_equal(vectors, er.Embedding.restore(tmp_path).retrieve("vectors/shelf")["parameters"][2:])
    assert sorted(values) == [f"s{i}" for i in range(10)]
    assert sorted(model.vectors("day")[0]) == ["1970-01-01", "1970-01-02", "1970-01-03"]
    for call, cause in [
        (lambda: model.vectors("label"), "no category 'label'"),
        (lambda: model.recommend(log), "Only a two-tower"),
        (lambda: er.train(log, epochs=1).vectors("shelf"), "keep_values=True"),
        (lambda: er.train(log, epochs=1, model="lr", keep_values=True).vectors("shelf"), "no vectors"),
    ]:
        with pytest.raises(er.InvalidArgumentError, match=cause):
            call()


def test_what_would_go_wrong_silently_gets_a_warning(model):
    with pytest.warns(UserWarning, match="ends with each row's own item"):
        er.train(LOG.assign(history=LOG["history"] + LOG["item"].map(lambda x: [x])), epochs=1, **OPTIONS)
    with pytest.warns(UserWarning, match="items of 300 held-out rows are in no other"):
        er.train(LOG.assign(item=LOG.index + 1000), epochs=1, **OPTIONS)
    with pytest.warns(UserWarning, match="none of the queries' values of 'user'"):
        model.recommend(QUERIES, seen=LOG.assign(user=LOG["user"].str[1:]))
    np.testing.assert_equal(model.recommend(QUERIES, seen=[]), model.recommend(QUERIES))


def test_a_column_of_the_item_in_the_query_gets_a_warning():
    with pytest.warns(UserWarning, match=r"'shelf' follows from the item.*item_features=\['shelf'\]"):
        model = er.train(LOG[["user", "shelf", "item"]], model="two-tower", item="item", epochs=1)
    with pytest.raises(er.InvalidArgumentError, match="trained with group="):
        model.recommend(TEST, seen=LOG)


@pytest.mark.parametrize(
    ("log", "options", "cause"),
    [
        (LOG, {"item": None, "item_features": None}, "go together"),
        (LOG, {"model": "deepfm"}, "go together"),
        (LOG, {"label": "shelf"}, "every row is a positive"),
        (LOG, {"item_features": ["history"]}, "describes an event"),
        (LOG, {"item_features": ["colour"]}, "no column 'colour'"),
        (LOG, {"negative_rate": 0.5}, "binary"),
        (LOG, {"ignore": ["user", "history"], "sequence": None}, "other than the item"),
        (LOG.assign(item=LOG["item"].mask(LOG.index == 5)), {}, "row 6: .* needs an item"),
    ],
)
def test_refusals(log, options, cause):
    with pytest.raises(er.InvalidArgumentError, match=cause):
        er.train(log, **OPTIONS | options)
