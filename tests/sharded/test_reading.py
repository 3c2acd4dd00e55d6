"""Ranks that share the reading find what one process finds."""

import gzip
import time

import event_logs
import numpy as np
import pandas as pd
import pytest
import timed_logs
from ranks import InProcess, on_ranks, outcomes

import embedrock as er
from embedrock import exchange as exchanges
from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.dataset import storage
from embedrock.data.dataset.examples import Examples, share_of
from embedrock.data.dataset.preparation import prepare
from embedrock.data.sources import lines
from embedrock.data.sources.chunks import Selection
from embedrock.data.sources.source import open_source
from embedrock.exchange import ALONE, all_or_none
from embedrock.models.listener import Silent
from embedrock.models.predictor import Predictor


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(storage, "PILE_BYTES", 20_000)
    monkeypatch.setattr("embedrock.data.columns.sampling._ROWS", 300)


def make_log(rows=2003):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "click": rng.integers(2, size=rows),
            "user": [f"ü{number}" for number in rng.zipf(1.3, rows) % 500],
            "price": rng.gamma(2, 10, rows).round(2),
            "tags": ["|".join(rng.choice(list("abcdefg"), count)) for count in rng.integers(4, size=rows)],
            "note": rng.choice(["plain", 'a "quoted"\nvalue\nof\nmany\nlines'], rows),
        }
    )


def in_parts(folder, log, suffix, count):
    folder.mkdir()
    for number, rows in enumerate(np.array_split(np.arange(len(log)), count)):
        log.iloc[rows].to_csv(folder / f"{number}{suffix}", index=False)
    return folder


WRITERS = {
    "one CSV file": lambda path, log: log.to_csv(path, index=False),
    "as Excel saves it": lambda path, log: log.to_csv(
        path, index=False, sep=";", decimal=",", lineterminator="\r\n", encoding="cp1252"
    ),
    "JSON Lines": lambda path, log: log.to_json(path, orient="records", lines=True),
    "Parquet": lambda path, log: log.to_parquet(path, row_group_size=130),
    "two files": lambda path, log: in_parts(path, log, ".csv", 2),
    "compressed files": lambda path, log: in_parts(path, log, ".csv.gz", 7),
}


def found_by(exchange, path, **choices):
    warnings = []
    source = open_source(path, warn=warnings.append, exchange=exchange)
    dataset = prepare(source, None, ColumnChoices(**choices), seed=0)
    found = {
        "stored": dataset.encoder.to_stored(),
        "epoch": Examples.join([*dataset.train.epoch(1)]).arrays,
        "valid": Examples.join([*dataset.valid]).arrays,
        "warnings": sorted(x for x in warnings if "Windows-1252" not in x and "share it evenly" not in x),
        **{name: getattr(dataset, name) for name in ("summaries", "fingerprint", "values", "waiting")},
    }
    return found, dataset.moments, [*dataset.train.batches(2, 100)], int(dataset.train._sizes[exchange.rank].sum())


def check_against_one_process(path, size, **choices):
    """Returns how many training rows each rank keeps."""
    expected, moments, batches, _ = found_by(ALONE, path, **choices)
    results = on_ranks(size, lambda exchange: found_by(exchange, path, **choices))
    for exchange, (found, own_moments, own_batches, _) in zip(InProcess.group(size, 1), results, strict=True):
        np.testing.assert_equal(found, expected)
        np.testing.assert_allclose(own_moments, moments, rtol=1e-12)
        for (own, whole_size), (whole, _) in zip(own_batches, batches, strict=True):
            assert whole_size == len(whole)
            np.testing.assert_equal(own.arrays, whole.take(np.array(share_of(whole_size, exchange), int)).arrays)
    return [kept for *_, kept in results]


@pytest.mark.parametrize("form", WRITERS)
def test_each_rank_keeps_a_share_and_all_learn_the_vocabulary_of_one_process(form, tmp_path):
    WRITERS[form](tmp_path / "log", make_log())
    kept = check_against_one_process(tmp_path / "log", 3, keep_values=True)
    assert sum(kept) == 1803
    assert max(kept) < 800


@pytest.mark.parametrize(
    "write",
    [
        lambda path, text: path.write_bytes(gzip.compress(text.encode())),
        lambda path, text: path.write_text(text, "utf-16"),
        lambda path, text: path.write_bytes(text.replace("\n", "\r").encode()),
        lambda path, text: path.write_text(text[: text.index("\n", 3000)]),
    ],
    ids=["compressed", "UTF-16", "carriage returns", "small"],
)
def test_a_file_that_cannot_be_cut_is_read_by_one_rank(write, tmp_path):
    write(tmp_path / "log", make_log().drop(columns="note").to_csv(index=False))
    assert sorted(check_against_one_process(tmp_path / "log", 3))[:2] == [0, 0]


@pytest.mark.parametrize(
    ("log", "choices"),
    [
        (lambda: timed_logs.make_log(1500), {"labels": ["click", "spend"], "time": "when", "weight": "w"}),
        (lambda: pd.concat([make_log(700).drop(columns="note")] * 3).sample(frac=1, random_state=0), {}),
        (lambda: event_logs.events()[["history", "item"]][:3000], {"item": "item", "sequence": {"history": "item"}}),
    ],
    ids=["the latest rows validate", "copies stay together", "a sequence"],
)
def test_ranks_hold_out_the_rows_that_one_process_does(log, choices, tmp_path):
    log().to_json(tmp_path / "log", orient="records", lines=True, date_format="iso")
    assert min(check_against_one_process(tmp_path / "log", 4, **choices)) > 0


@pytest.mark.parametrize(
    ("bad", "message"),
    [("1,a", "line 1802: 2 fields"), ("maybe,a,1,b", "line 1802: column 'click' has 'maybe'")],
)
def test_a_fault_in_a_later_share_is_named_by_its_line_on_all_ranks(bad, message, tmp_path):
    rows = make_log().drop(columns="note").to_csv(index=False).splitlines()
    (tmp_path / "log").write_text("\n".join([*rows[:1801], bad, *rows[1801:]]))

    def work(exchange):
        with all_or_none(exchange):
            found_by(exchange, tmp_path / "log")

    for error in outcomes(3, work):
        assert isinstance(error, er.InvalidArgumentError)
        assert message in str(error)


def test_every_rank_hears_of_what_one_has_skipped_and_no_blank_line_is_lost_at_a_cut(tmp_path):
    (tmp_path / "pairs").write_text("a,b\n" + "1,2\n" * 5000 + "a,b\n3,4\n")
    (tmp_path / "column").write_text("a\n" + "1\n\n\n\n" * 5000 + "2\n")

    def read(exchange, name):
        source = open_source(tmp_path / name, warn=(warnings := []).append, exchange=exchange)
        return [line for chunk in source.chunks(Selection(names=["a"])) for line in chunk.places], warnings

    for name in "pairs", "column":
        (expected, warned), results = read(ALONE, name), on_ranks(3, lambda x, name=name: read(x, name))
        assert [line for own, _ in results for line in own] == expected
        assert all(own and warnings == warned for own, warnings in results)


@pytest.mark.parametrize(
    "text",
    [
        "y,a\n" + "1,x\n" * 2000 + '1,"5\\" disk"\n' + '0,"C:\\\\dir"\n' * 3000,
        "y,a\n" + "1,x\n" * 2000 + "0,z\r" * 4000 + "1,w\n" * 4000,
        "y,a\n" + "1,x\n" * 200 + ",z\n,\n" * 5000,
        "y,a\n" + ",x\n,\n" * 2000 + "1,z\n,\n" * 5000,
    ],
    ids=["escapes that start late", "carriage returns in the middle", "labels at the top", "labels further down"],
)
def test_what_depends_on_earlier_rows_is_read_as_one_process_reads_it(text, tmp_path):
    (tmp_path / "log").write_bytes(text.encode())

    def read(exchange):
        source = open_source(tmp_path / "log", warn=warnings.append, exchange=exchange)
        chunks = source.chunks(Selection(names=["a"], label="y"))
        return [row for chunk in chunks for row in zip(chunk.places, chunk.columns["a"].to_pylist(), strict=True)]

    warnings = []
    assert [row for own in on_ranks(3, read) for row in own] == read(ALONE)
    assert any("cannot share it evenly" in warning for warning in warnings) == ("\\" in text or "\r" in text)


def test_a_rank_with_more_to_do_keeps_the_others_from_timing_out(monkeypatch):
    monkeypatch.setattr(exchanges, "_TOUCH_SECONDS", 0)

    def work(exchange):
        exchange._barrier._timeout = 1.5
        return [time.sleep(0.02) for _ in exchanges.keeping_touch(exchange, range(100 * exchange.rank))]

    assert [*map(len, on_ranks(2, work))] == [0, 100]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("exported", [False, True])
def test_ranks_predict_and_evaluate_with_a_part_of_the_rows_each_and_no_slots(exported, tmp_path):
    make_log().to_csv(path := tmp_path / "log", index=False)
    model = er.train(path, layers=[4], dim=4, epochs=1, out=None if exported else tmp_path / "model")
    if exported:
        model.export(tmp_path / "model")
    model = er.Model.load(tmp_path / "model")

    def work(exchange):
        own = er.Model(Predictor.open(tmp_path / "model", "cpu", Silent(), exchange).parts, {}, Silent())
        tables = own._parts.engine.state.tables.values()
        return own.predict(path), own.evaluate(path), sum(x.size for t in tables for x in t.arrays.values())

    predictions, metrics, sizes = zip(*on_ranks(3, work), strict=True)
    expected = model.evaluate(path)
    np.testing.assert_allclose(predictions[0], model.predict(path), atol=1e-6)
    assert metrics[0].pop("unseen") == expected.pop("unseen")
    assert metrics[0] == pytest.approx(expected, abs=1e-5)
    assert sum(sizes) == sum(t.config.vocabulary_size * t.config.dim for t in model._parts.engine.state.tables.values())
