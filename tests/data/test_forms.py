"""One table gives the same model and the same predictions, in every format and in every form in memory."""

import copy
import datetime
import decimal
import gzip
import pickle
import subprocess
import sys
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from one_column import NOISE, PICKS, column, quietly, table, train, warned_of

import embedrock as er

WORDS = [f"w{index}" for index in range(40)]


def saved(write):
    def save(data, folder):
        write(data, folder / "data")
        return folder / "data"

    return save


def joined(data):
    lists = [name for name in data.column_names if pa.types.is_list(data[name].type)]
    return pl.from_arrow(data).with_columns(pl.col(lists).cast(pl.List(pl.String)).list.join("|"))


def zstandard(data, path):
    with pa.CompressedOutputStream(str(path), "zstd") as file:
        file.write(joined(data).write_csv().encode())


def arrow_stream(data, path):
    with pa.ipc.new_stream(str(path), data.schema) as writer:
        writer.write_table(data, max_chunksize=7)


def with_lists(data):
    """A pandas frame whose lists are Python's, as in a notebook."""
    return pd.DataFrame(data.to_pylist())


FORMS = {
    "pandas": lambda data, _: data.to_pandas(),
    "pandas from rows": lambda data, _: with_lists(data),
    "pandas with nullable types": lambda data, _: data.to_pandas().convert_dtypes(),
    "pandas with Arrow types": lambda data, _: data.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas with categories": lambda data, _: data.to_pandas(strings_to_categorical=True),
    "pandas with objects": lambda data, _: data.to_pandas().astype(object),
    "Polars": lambda data, _: pl.from_arrow(data),
    "Polars with categories": lambda data, _: pl.from_arrow(data).cast({pl.String: pl.Categorical}),
    "stream": lambda data, _: data.to_reader(max_chunksize=11),
    "record batch": lambda data, _: data.combine_chunks().to_batches()[0],
    "dict of lists": lambda data, _: data.to_pydict(),
    "dict of arrays": lambda data, _: {name: data[name].to_numpy() for name in data.column_names},
    "dict of Polars series": lambda data, _: pl.from_arrow(data).to_dict(),
    "list of dicts": lambda data, _: data.to_pylist(),
    "pandas records": lambda data, _: data.to_pandas().to_dict("records"),
    "Parquet": saved(lambda data, path: pyarrow.parquet.write_table(data, path, row_group_size=50)),
    "Parquet from Polars": saved(lambda data, path: pl.from_arrow(data).write_parquet(path)),
    "Feather": saved(pyarrow.feather.write_feather),
    "Arrow's stream format": saved(arrow_stream),
    "ORC": saved(lambda data, path: pyarrow.orc.write_table(data, str(path))),
    "CSV from pandas": saved(lambda data, path: data.to_pandas().to_csv(path, index=False)),
    "TSV from pandas rows": saved(lambda data, path: with_lists(data).to_csv(path, sep="\t", index=False)),
    "CSV from Polars": saved(lambda data, path: path.write_bytes(gzip.compress(joined(data).write_csv().encode()))),
    "Zstandard": saved(zstandard),
    "JSON Lines from Polars": saved(lambda data, path: pl.from_arrow(data).write_ndjson(path)),
    "JSON Lines from pandas": saved(
        lambda data, path: data.to_pandas().to_json(path, orient="records", lines=True, date_format="iso")
    ),
}

TEXTS = st.text(st.sampled_from("abXY_-09 é東,\"'/\\"), min_size=1, max_size=20).map("v{}.".format)
IDS = st.integers(-(10**12), 10**12)
VALUES = {
    "city": TEXTS,
    "user_id": IDS,
    "price": st.integers(-(10**6), 10**6).map(lambda cents: cents / 100),
    "amount": st.integers(0, 10**10),
    "mobile": st.booleans(),
    "day": st.dates(datetime.date(1980, 1, 1), datetime.date(2040, 1, 1)),
    "seen": st.integers(0, 10**9).map(lambda second: datetime.datetime(2000, 1, 1) + datetime.timedelta(0, second)),
    "items": st.lists(st.integers(0, 30), min_size=2, max_size=5),
    "tags": st.lists(st.sampled_from(["red", "New York", "é"]), min_size=2, max_size=3),
}


@st.composite
def tables(draw):
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    columns = {"label": np.arange(120) % 2}
    for name, values in VALUES.items():
        pool = draw(st.lists(values, min_size=2, max_size=6, unique_by=str)) + [None] * draw(st.booleans())
        columns[name] = [pool[pick] for pick in random.integers(len(pool), size=120)]
    return pa.table(columns)


@settings(max_examples=6)
@given(data=tables())
def test_one_table_gives_the_same_model_and_predictions_in_every_form(data, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("forms"), train(data, epochs=1)
    assert all(each["kind"] != "ignored" for each in model.results["columns"])
    expected = quietly(model.predict, data)[0]
    for name, form in FORMS.items():
        np.testing.assert_array_equal(quietly(model.predict, form(data, folder))[0], expected, f"predicting {name}")
        other = train(form(data, folder), epochs=1)
        np.testing.assert_array_equal(quietly(other.predict, data)[0], expected, f"training on {name}")


@pytest.fixture(scope="module")
def model():
    return train(table(range(40), "item_id"))


def test_a_value_is_the_same_in_every_python_type(model):
    ids = [7, 7.0, "7", decimal.Decimal(7), decimal.Decimal("7.00"), np.int8(7), np.float32(7), b"7", " 7.0 "]
    absent = [None, np.nan, pd.NaT, pd.NA, "", "NA"]
    rows = [{"item_id": value, "noise": "a"} for value in ids + absent]
    expected = [quietly(model.predict, [row])[0][0] for row in (rows[0], rows[-6])]
    assert expected[0] != expected[1]
    expected = np.repeat(expected, [len(ids), len(absent)])
    np.testing.assert_array_equal(quietly(model.predict, rows)[0], expected)
    np.testing.assert_array_equal([quietly(model.predict, [row])[0][0] for row in rows], expected)


def test_long_ids_beside_floats_and_gaps_stay_exact():
    model = train(table([2**62 + index for index in range(40)]))
    found = quietly(model.predict, {"x": [2**62, 2**62 + 1, 0.5, None], "noise": ["a"] * 4})[0]
    assert found[0] < 0.3 < 0.7 < found[1]


def test_every_row_in_memory_gets_a_prediction(model):
    frame = pd.DataFrame({"label": [1, None, 0], "item_id": [1, None, 2], "noise": ["a", None, "b"]})
    assert len(quietly(model.predict, frame)[0]) == 3
    assert model.predict(frame[:0]).shape == (0,)


def test_a_named_index_is_a_column_and_another_is_not(model):
    frame = pd.DataFrame(table(range(40), "item_id"))
    np.testing.assert_array_equal(model.predict(frame.set_index("item_id")), model.predict(frame))
    assert [each["name"] for each in train(frame.sample(frac=1)).results["columns"]] == ["item_id", "noise"]


def test_nested_dicts_become_columns():
    rows = [{"label": index % 2, "user": {"city": WORDS[index % 4]}} for index in range(200)]
    model = train(rows)
    np.testing.assert_array_equal(model.predict(rows), model.predict(pa.Table.from_pylist(rows)))
    np.testing.assert_array_equal(model.predict(rows[:1]), model.predict({"user.city": ["w0"]}))


def test_validation_and_test_rows_may_be_in_memory_too():
    data = table(WORDS)
    results = train(pd.DataFrame(data), valid=pl.DataFrame(data), test=pa.table(data).to_reader()).results
    assert results["rows"] == {"train": 2000, "valid": 2000, "test": 2000}
    assert results["test"] == results["valid"]
    assert warned_of(train(data, valid=data).results["warnings"], "too good")


def test_a_stream_is_read_once_even_if_its_first_rows_mislead(monkeypatch):
    monkeypatch.setattr("embedrock.data.sources.tables.CHUNK_CELLS", 1600)
    data = table(WORDS)
    data["x"][:150] = [str(index) for index in range(150)]
    streamed, whole = train(pa.table(data).to_reader(100)), train(data)
    assert column(streamed)["kind"] == "category"
    assert streamed.results["valid"] == whole.results["valid"]


def test_a_stream_that_breaks_is_an_error_and_not_its_end():
    def batches():
        yield from pa.table(table(WORDS)).to_batches()
        raise pa.ArrowInvalid("lost the connection")

    with pytest.raises(er.InvalidArgumentError, match="lost the connection"):
        train(pa.RecordBatchReader.from_batches(pa.table(table(WORDS)).schema, batches()))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros((3, 2)), "this is a ndarray"),
        ([{"item_id": 1}, 5], "item 2 is a int"),
        ({"item_id": 1, "noise": "a"}, "Put a single row in a list"),
        ({"item_id": [1, 2], "noise": ["a"]}, "'noise' has 1 values, but the first has 2"),
        ({"item_id": [1]}, "has no column 'noise'"),
        ({"item_id": [[[1]]], "noise": ["a"]}, "cannot use column 'item_id', whose type is list"),
        ({"item_id": [1], "noise": ["\ud800"]}, "'noise' cannot be read"),
        (pd.DataFrame([[1, "a", "b"]], columns=["item_id", "noise", "noise"]), "2 columns are named 'noise'"),
        (pl.Series([1]), "cannot be read"),
        ({"item_id": pd.Series([1]), "noise": pd.Series(["a"], [5])}, "another index"),
        ({}, "has no columns"),
    ],
)
def test_data_that_is_no_table_is_refused(model, data, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        model.predict(data)


def test_a_column_of_an_unusable_type_is_named_and_left_out():
    data = pa.table(table(WORDS) | {"counts": pa.array([[("a", 1)]] * 2000, pa.map_(pa.string(), pa.int8()))})
    assert warned_of(train(data).results["warnings"], "ignored column 'counts'", "map<")


def test_python_is_told_of_keywords_and_not_of_flags(model, tmp_path):
    (tmp_path / "a.csv").write_text("label,x\n" + '0,"1,234"\n1,5\n' * 10)
    with pytest.raises(er.InvalidArgumentError, match=r"Pass decimal=',' or decimal='\.' to"):
        train(tmp_path / "a.csv")
    with pytest.raises(er.InvalidArgumentError, match="separator= takes one"):
        model.predict(tmp_path / "a.csv", separator="::")
    with pytest.raises(er.InvalidArgumentError, match="There is no option 'sep'"):
        model.evaluate(tmp_path / "a.csv", sep=",")


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_can_be_copied_and_pickled(model, duplicate):
    data = table(range(40), "item_id")
    np.testing.assert_array_equal(duplicate(model).predict(data), model.predict(data))
    assert duplicate(model).results == model.results


def test_data_in_memory_needs_neither_pandas_nor_polars():
    program = """
import sys
import uuid

class Absent:
    def find_spec(self, name, *_):
        if name in ("pandas", "polars"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent())
import embedrock as er

print(er.train({"label": [0, 1] * 50, "x": ["a", "b", "c", "d"] * 25}, model="lr").predict([{"x": "b"}])[0] > 0.5)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "True\n"


@pytest.mark.parametrize("odd", [{}, {"a": 1}, [], ["w1", "w2"], pd.NaT, np.nan, decimal.Decimal("inf")])
@pytest.mark.parametrize(
    "values",
    [WORDS, range(40), [datetime.time(0, minute) for minute in range(40)], [f"w{i}|w{i % 3}" for i in range(40)]],
    ids=["words", "integers", "times", "lists"],
)
def test_an_odd_cell_changes_no_other_row(values, odd):
    model, rows = train(table(values)), [{"x": value, "noise": "a"} for value in values]
    np.testing.assert_array_equal(quietly(model.predict, [*rows, {"x": odd}])[0][:-1], model.predict(rows))


@pytest.mark.parametrize(
    "values",
    [
        pd.cut(PICKS, [-1, 3, 7, 50]),
        pd.Categorical(pd.period_range("2020-01", periods=40, freq="M")[PICKS]),
        [uuid.UUID(int=7919 * int(pick) << 64) for pick in PICKS],
    ],
)
def test_the_objects_of_a_frame_are_the_text_in_its_file(values, tmp_path):
    frame = pd.DataFrame(table(WORDS) | {"x": values})
    frame.to_csv(tmp_path / "data", index=False)
    model = train(frame)
    assert column(model)["kind"] == "category"
    np.testing.assert_array_equal(model.predict(frame), model.predict(tmp_path / "data"))
    if isinstance(values, list):
        typed = pa.array([value.bytes for value in values], pa.uuid())
        np.testing.assert_array_equal(model.predict(frame), model.predict({"x": typed, "noise": NOISE}))


def test_what_is_not_used_may_be_anything(model):
    frame = pl.DataFrame(table(range(40), "item_id"))
    wide = frame.with_columns(other=pl.col("item_id").cast(pl.Int128))
    np.testing.assert_array_equal(model.predict(wide), model.predict(frame))
    np.testing.assert_array_equal(model.predict(wide.with_columns(item_id="other")), model.predict(frame))
    row = {"item_id": 1, "noise": "a"}
    assert model.predict([dict.fromkeys(map(str, range(12_000))) | row]) == model.predict([row])


def test_nested_keys_may_be_rare_or_absent():
    model = train([{"label": i % 2, "user": {"city": WORDS[i % 4], f"key{i % 1000}": 1}} for i in range(2000)])
    assert [each["name"] for each in model.results["columns"]] == ["user.city"]
    assert quietly(model.predict, pd.DataFrame({"user": [None]}))[0] == quietly(model.predict, {"user.city": [""]})[0]


@pytest.mark.parametrize("padding", ["", "x" * 100])
def test_each_batch_may_have_a_dictionary_of_its_own(padding):
    values = [[f"{word}{part}{padding}" for word in WORDS] + [None] for part in range(5)]
    parts = [pa.DictionaryArray.from_arrays((PICKS[:400] + 1).astype(np.int8), words) for words in values]
    data = pa.table(table(WORDS) | {"x": pa.chunked_array(parts)})
    model = train(data)
    np.testing.assert_array_equal(model.predict(data), model.predict(data.to_pydict()))
