"""A value is the same in any spelling, a column is read as what it is, and a result that would flatter is warned of."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click_logs import write
from hypothesis import given
from hypothesis import strategies as st
from one_column import LABELS, NOISE, PICKS, ROWS, column, quietly, table, train, warned_of

import embedrock as er
from embedrock.data.columns.hashing import hash_text, read_keys
from embedrock.data.columns.numbers import read_numbers
from embedrock.data.columns.rules import Rules
from embedrock.data.columns.spelling import spell
from embedrock.data.parallel import Tasks
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.text import MISSING_WORDS, TextColumn

random = np.random.default_rng(1)
IDS = range(100, 140)
DAYS = [datetime.datetime(2024, 3, 1) + datetime.timedelta(3 * index) for index in range(40)]
TIMES = [day + datetime.timedelta(hours=index % 24, minutes=index, seconds=7) for index, day in enumerate(DAYS)]
BIRTHDAYS = [datetime.datetime(1950 + index, 6, 2) for index in range(40)]
LISTS = [[2000 + index, 3000 + index % 3] for index in range(40)]
BERLIN = datetime.timezone(datetime.timedelta(hours=1))


def spelled(values, pattern):
    return [format(value, pattern) for value in values]


def unix(values, unit):
    return [int(value.replace(tzinfo=datetime.UTC).timestamp()) * unit for value in values]


SPELLINGS = {
    "booleans": [[bool(i % 2) for i in IDS], [i % 2 for i in IDS], ["FALSE", "true"] * 20, ["0.0", "1.0"] * 20],
    "ids": [IDS, spelled(IDS, ".3f"), spelled(IDS, ".2e"), [decimal.Decimal(f"{i}.00") for i in IDS]],
    "ids and guests": [[*IDS[:38], "guest", "bot"], [*spelled(IDS[:38], ".1f"), "guest", "bot"]],
    "days": [
        DAYS,
        [day.date() for day in DAYS],
        unix(DAYS, 1000),
        *(spelled(DAYS, x) for x in ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%B %d, %Y", "%a, %d-%b-%y")),
    ],
    "times": [
        TIMES,
        [np.datetime64(time, "ns") for time in TIMES],
        [time.replace(tzinfo=datetime.UTC).astimezone(BERLIN) for time in TIMES],
        [time.replace(tzinfo=datetime.UTC).astimezone(BERLIN).isoformat() for time in TIMES],
        unix(TIMES, 1000),
        *(spelled(TIMES, x) for x in ("%Y-%m-%dT%H:%M:%S.000Z", "%Y/%m/%d %H:%M:%S UTC", "%m/%d/%Y %I:%M:%S %p")),
    ],
    "lists": [
        LISTS,
        [str(list(np.array(items))) for items in LISTS],
        [repr(np.array(items, np.int32)) for items in LISTS],
        [str(np.array(items, float)) for items in LISTS],
        [[float(item) for item in items] + [None] for items in LISTS],
        [f"{first}.0|{second}" for first, second in LISTS],
    ],
    "lists of times": [[[time, DAYS[0]] for time in TIMES], [f"{time.isoformat()}Z|2024-03-01" for time in TIMES]],
    "amounts": [
        [(-1) ** i * (i + 0.5) for i in IDS],
        [f"{'-' * (i % 2)}${i}.50" for i in IDS],
        [f"(₹{i}.50)" if i % 2 else f"{i}.50 EUR" for i in IDS],
        [np.float32((-1) ** i * (i + 0.5)) for i in IDS],
    ],
    "times of day": [
        [time.time() for time in TIMES],
        spelled(TIMES, "%H:%M:%S"),
        spelled(TIMES, "%H:%M:%S.000"),
    ],
    "birthdays": [BIRTHDAYS, unix(BIRTHDAYS, 1000)],
    "durations": [
        [str(pd.Timedelta(seconds=i + i % 2 * 50)) for i in IDS],
        [pd.Timedelta(seconds=i + i % 2 * 50).isoformat() for i in IDS],
        [datetime.timedelta(seconds=i + i % 2 * 50) for i in IDS],
        [np.timedelta64(10**9 * (i + i % 2 * 50), "ns") for i in IDS],
    ],
}


@pytest.mark.parametrize("kind", SPELLINGS)
def test_a_model_trained_on_one_spelling_reads_all_the_others(kind):
    name = "user" if kind.startswith("ids") else "x"
    forms = [table(values, name) for values in SPELLINGS[kind]]
    for form in forms:
        model = train(form)
        assert model.results["valid"]["auc"] > 0.88
        for other in forms:
            np.testing.assert_array_equal(quietly(model.predict, other)[0], model.predict(form), str(other[name][0]))


@pytest.mark.filterwarnings("ignore:.*epoch.*deprecated")
@pytest.mark.parametrize("values", [DAYS, TIMES], ids=["days", "times"])
def test_a_pandas_column_of_dates_is_the_same_in_every_file(values, tmp_path):
    frame = pd.DataFrame(table(values, "signup"))
    for unit in "us", "ns":
        frame.astype({"signup": f"datetime64[{unit}]"}).to_parquet(tmp_path / unit)
    frame.to_csv(tmp_path / "csv", index=False)
    for form in "iso", "epoch":
        frame.to_json(tmp_path / form, orient="records", lines=True, date_format=form)
    expected = train(frame).predict(frame)
    for model in map(train, tmp_path.iterdir()):
        for path in tmp_path.iterdir():
            np.testing.assert_array_equal(model.predict(path), expected)


def test_a_date_may_come_back_as_a_number():
    model, day = train(table(DAYS)), {"x": ["2024-03-04"], "noise": ["a"]}
    for number in 20240304, "20240304", 45355, "45355.0", 1709510400, 1709510400 * 10**9:
        beside_others = {"x": [number, 0, 99991231, 253402300799], "noise": ["a"] * 4}
        assert quietly(model.predict, beside_others)[0][0] == model.predict(day)


def test_a_date_that_could_be_read_either_way_is_asked_about():
    model, row = train(table(DAYS)), {"x": ["03/04/2024"], "noise": ["a"]}
    with pytest.raises(er.InvalidArgumentError, match=r"row 1: column 'x' has '03/04/2024'.*date_order='dmy'"):
        model.predict(row)
    assert model.predict(row, date_order="mdy") == model.predict(row | {"x": ["2024-03-04"]})
    assert model.predict(row, date_order="dmy") == model.predict(row | {"x": ["2024-04-03"]})
    assert train(table(spelled(DAYS, "%d/%m/%Y"))).predict(row) == model.predict(row, date_order="dmy")
    doubtful = train(table([f"0{1 + i % 8}/0{1 + i // 8}/2024" for i in range(40)]))
    assert column(doubtful)["kind"] == "category"
    assert warned_of(doubtful.results["warnings"], "'x'", "day or the month first")


@pytest.mark.parametrize(
    "pair", [("1.10", "1.1"), ("007", "7"), ("1e5", "100000"), ("Paris", "paris"), ("1.2.10", "1.02.10")]
)
def test_values_that_only_look_alike_stay_apart(pair):
    assert column(train(table([*pair, *map("v{}".format, IDS)])))["table_rows"] == 2 + 40


CELLS = st.sampled_from(
    [*MISSING_WORDS, "True", "false", "1e+05", "2024-03-04T00:00", "12345678", "123456789"]
) | st.text(st.sampled_from("0019.,+-e: \tTZa\0é\u00a0\uff11"), max_size=20)


@given(cells=st.lists(st.none() | CELLS, max_size=40), rules=st.sampled_from(Rules), start=st.integers(0, 3))
def test_the_kernels_read_a_cell_as_the_general_rules_do(cells, rules, start):
    array = pa.array(cells, pa.string())[start:]
    text, chunk = TextColumn.of(array), Chunk("file", "line", np.arange(len(array)), {"x": array}, ".")
    with Tasks() as tasks:
        keys = read_keys(array, lambda texts: spell(texts, rules, is_id=True), tasks)
        numbers = read_numbers(chunk, "x", tasks, rules)
    np.testing.assert_array_equal(keys, hash_text(spell(text.texts(), rules, is_id=True)))
    digits = [index for index, cell in enumerate(array.to_pylist()) if cell and cell.isascii() and cell.isdigit()]
    assert numbers[digits].tolist() == [float(array[index].as_py()) for index in digits]
    assert np.isnan(numbers[text.missing[text.codes]]).all()


def scale(values, name="x"):
    """A table in which the larger half of the values have the label 1."""
    return {"label": (np.argsort(np.argsort(values)) >= ROWS // 2) ^ (random.random(ROWS) < 0.05), name: values}


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        np.r_[random.integers(100_000, size=ROWS - 2), 2**63 - 1, 2**63 - 1],
        np.r_[-(2**63), random.integers(100_000, size=ROWS - 1)],
        np.where(np.arange(ROWS) % 12, random.normal(size=ROWS), np.inf),
        np.where(np.arange(ROWS) % 12, random.integers(9, size=ROWS) / 2, -np.inf),
    ],
)
def test_extremes_leave_a_number_a_number(values, as_text):
    model = train(scale(values) | {"x": values.astype(str) if as_text else values})
    assert (column(model)["kind"], column(model)["missing"]) == ("number", 0)
    low, high = model.predict({"x": ["-inf", "Infinity"]})
    assert low < 0.3 < 0.7 < high


def test_a_float32_between_two_values_keeps_its_bucket():
    model = train(table([index / 10 + 0.1 for index in range(0, 40, 2)] * 2))
    between = np.round(np.arange(0.2, 3.9, 0.2), 1)
    predictions = [model.predict({"x": x, "noise": ["a"] * len(x)}) for x in (between, between.astype(np.float32))]
    np.testing.assert_array_equal(*predictions)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("timestamp", unix(TIMES, 1)),
        ("item_created_at", unix(TIMES, 1)),
        ("EventTimestamp", TIMES),
        ("ts", [x + 7 for x in unix(TIMES, 1000)]),
    ],
)
def test_the_time_of_each_event_is_left_out(name, values):
    model = train(table(values, name))
    assert (column(model, name)["kind"], column(model, name)["reason"]) == ("ignored", "a time")
    assert warned_of(model.results["warnings"], repr(name), "is a time")
    assert train(table(values, name), categorical=[name]).results["valid"]["auc"] > 0.88


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((x, "integer id") for x in ("PRODUCTID", "jobid", "postcode", "account_no")),
        *((x, "number") for x in ("amountpaid", "openbid", "votes_no")),
        ("WIDGETID", "integer id"),
        ("bid", "number"),
    ],
)
def test_a_name_that_is_run_together_still_shows_an_id(name, kind):
    assert column(train(table([7919 * index for index in range(40)], name)), name)["kind"] == kind


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("user_id", [np.float32(2**24 + index) for index in range(40)], ["rounded", "float32"]),
        ("x", [list(random.normal(size=4 + i % 3)) for i in range(40)], ["lists of floats"]),
        ("x", [str(random.normal(size=30 + i % 3)) for i in range(40)], ["lists of floats"]),
        ("x", [str(np.arange(index, index + 1100)) for index in range(40)], ["cut short"]),
    ],
)
def test_a_column_that_has_lost_something_is_warned_of(name, values, words):
    assert warned_of(train(table(values, name)).results["warnings"], repr(name), *words)


def test_a_label_far_from_zero_keeps_its_precision():
    data = {"y": 1_700_000_000 + 30 * (np.arange(ROWS) % 7), "x": [f"v{i % 7}" for i in range(ROWS)], "noise": NOISE}
    model = train(data, test=dict(data), epochs=10)
    true = np.sqrt(np.mean((model.predict(data) - data["y"]) ** 2))
    assert model.results["test"]["rmse"] == pytest.approx(true) == model.evaluate(data)["rmse"]
    assert true < 5


def test_a_clean_table_gives_no_warning():
    model = train(table(IDS, "item_id"), test=table(IDS, "item_id"))
    assert model.results["warnings"] == quietly(model.predict, table(IDS, "item_id"))[1] == []


@pytest.mark.parametrize(
    "billed",
    [
        LABELS.astype(int),
        np.where(LABELS, "no", "yes"),
        LABELS * random.random(ROWS),
        np.where(PICKS, 3 * LABELS + PICKS % 3, np.nan),
        np.where(PICKS > 1, LABELS, np.nan),
        np.where(LABELS, PICKS, None),
    ],
)
def test_a_column_that_gives_the_label_away_is_named(billed):
    assert warned_of(train(table(IDS) | {"billed": billed}).results["warnings"], "'billed' alone gives away the label")


def test_a_column_that_is_a_numeric_label_in_other_units_is_named():
    spend = random.lognormal(size=ROWS)
    assert warned_of(train({"y": spend, "cents": np.rint(100 * spend)}).results["warnings"], "'cents'", "gives away")


def test_copies_of_a_row_stay_on_one_side_of_the_split():
    rows = pd.DataFrame({name: random.integers(300, size=500).astype(str) for name in ("user", "item", "sku")})
    rows["label"] = random.integers(2, size=500)
    copies = pd.concat([rows] * 6).sample(frac=1, random_state=0)
    results = train(copies.assign(request=[f"r{row}" for row in range(3000)])).results
    assert results["valid"]["auc"] < 0.65
    assert results["rows"]["valid"] == 300
    assert warned_of(results["warnings"], "83% of the rows are duplicates")


def test_copies_that_one_column_explains_are_only_warned_of():
    users = np.arange(ROWS) % 200
    results = train({"label": users % 2, "user": users, "country": [f"c{user % 29}" for user in users]}).results
    assert results["rows"]["valid"] == ROWS // 10
    assert warned_of(results["warnings"], "duplicates", "may flatter")


def test_later_values_that_are_written_differently_are_named():
    zips = [f"{2000 + 2500 * index:05}" for index in range(40)]
    model = train(table(zips, "zip"), test=table(list(map(int, zips)), "zip"))
    assert warned_of(model.results["warnings"], f"{np.mean(PICKS < 4):.0%} of the values of column 'zip' are unseen")
    assert warned_of(quietly(model.evaluate, table(list(map(int, zips)), "zip"))[1], "'zip' are unseen")


@pytest.mark.parametrize("values", [IDS, [f"v{i}" for i in IDS], LISTS])
def test_a_column_that_has_gone_empty_is_named(values):
    warnings = quietly(train(table(values)).predict, table([None] * 40))[1]
    assert warned_of(warnings, "column 'x' is empty in every row")


def test_a_new_value_of_the_label_is_named(tmp_path):
    def rows(high):
        return [{"grade": [high, "low"][index % 2], "x": f"v{index % 4}"} for index in range(100)]

    first, second = write(tmp_path / "a", rows("high")), write(tmp_path / "b", rows("top"))
    for files, value in ([first, second], "'top'"), (rows("high") + rows("high."), "'high.'"):
        assert warned_of(train(files, label="grade", positive="high").results["warnings"], "new values", value)
    model = train(first, label="grade", positive="high")
    assert warned_of(quietly(model.evaluate, second)[1], "new values 'top'")
    assert quietly(model.evaluate, first)[1] == []


@pytest.mark.parametrize("options", [{"ignore": ["email"]}, {}])
def test_nothing_of_an_ignored_column_is_stored(options, tmp_path):
    model = train(table(IDS) | {"email": [f"someone{row}@example.org" for row in range(ROWS)]}, out=tmp_path, **options)
    assert column(model, "email")["kind"] == "ignored"
    assert not any(b"example.org" in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("cases_covid", random.lognormal(4, 1, ROWS).astype(int)),
        ("lifetime_revenue", random.integers(10**9, 2 * 10**9, ROWS)),
        ("market_cap", 10**9 * random.normal(2000, 300, ROWS).astype(int)),
        ("wait", np.r_[random.integers(20, size=ROWS - 2), 2**63 - 1, 2**63 - 1]),
    ],
)
def test_a_measurement_that_resembles_an_id_or_a_time_is_a_number(name, values):
    assert column(train(scale(values, name)), name)["kind"] == "number"
