"""A few rows in memory take a short path, and get the very predictions that the general reader gives."""

import datetime
import decimal
import json
import pickle
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from all_kinds import as_json, make_rows, train
from hypothesis import given, settings
from hypothesis import strategies as st

import embedrock as er
from embedrock.backends.cpu.dense import CpuExecutable
from embedrock.backends.cpu.llvm import kernel
from embedrock.data.dataset import encoding

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = make_rows(300, seed=1, users=50)
OLD = Path(__file__).parents[1] / "models" / "format-1"


@pytest.fixture(scope="module")
def model():
    return train(dim=80, layers=[128], rows=2000)  # wide enough for a product to be cut into tiles


def outcome(model, data, **options):
    """The predictions or the error, and the warnings. `decimal=` sends any data to the general reader."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = model.predict(data, **options).tolist()
        except er.InvalidArgumentError as error:
            return str(error)
    return result, {"unseen" if "unseen or rare in training" in (x := str(each.message)) else x for each in caught}


CELLS = st.one_of(
    st.sampled_from(
        [None, True, False, "", "NA", "null", "7", "7.0", " 7", "007", "-5", "1.", ".5", "-", "1.2.3", "1,5"]
    ),
    st.sampled_from(["i3", "ｉ3", "Zürich", "TRUE", "1e+1", "t1|t2", "\ud800", "a\0b", "9" * 400, "x" * 9000, b"i3"]),  # noqa: RUF001
    st.sampled_from(
        [2**63, -(2**63), 10**400, decimal.Decimal(7), np.int64(7), np.float32(20.5), pd.NA, {"a": 1}, ["t1"]]
    ),
    st.sampled_from([datetime.date(2024, 3, 2), "2024-03-02T00:00:00Z"]),
    st.integers(-5, 90),
    st.floats(),
)


@settings(max_examples=300)
@given(st.data())
def test_any_cell_is_read_as_the_general_reader_reads_it(model, data):
    rows = [dict(row) for row in ROWS[: data.draw(st.integers(1, 3))]]
    for _ in range(3):
        data.draw(st.sampled_from(rows))[data.draw(st.sampled_from(list(rows[0])))] = data.draw(CELLS)
    for form in rows, {name: [row[name] for row in rows] for name in rows[0]}:
        assert outcome(model, form) == outcome(model, form, decimal=".")


@given(st.data())
def test_a_model_of_the_first_release_keeps_its_own_rules(data):
    old = er.Model.load(OLD)
    names = [column["name"] for column in old.results["columns"]]
    rows = data.draw(st.lists(st.fixed_dictionaries(dict.fromkeys(names, CELLS)), min_size=1, max_size=2))
    assert outcome(old, rows) == outcome(old, rows, decimal=".")


FORMS = {
    "rows": lambda rows: rows,
    "tuple": tuple,
    "sparse": lambda rows: [{name: x for name, x in row.items() if x is not None} for row in rows],
    "columns": lambda rows: pa.Table.from_pylist(rows).to_pydict(),
    "arrays": lambda rows: {name: x.to_numpy() for name, x in pd.DataFrame(rows).items()},
    "pandas": pd.DataFrame,
    "nullable": lambda rows: pd.DataFrame(rows).convert_dtypes().astype({"item_id": "category", "user_id": "category"}),
    "polars": pl.DataFrame,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_takes_the_short_path_to_the_same_bits(model, form, monkeypatch):
    expected, data = model.predict(pa.Table.from_pylist(ROWS)), FORMS[form](ROWS)
    monkeypatch.setattr(encoding, "map_ahead", None)
    np.testing.assert_array_equal(model.predict(data), expected)


def test_a_prediction_does_not_depend_on_the_other_rows_and_a_new_size_compiles_nothing(model, monkeypatch):
    expected = model.predict(ROWS * 8)
    monkeypatch.setattr(kernel, "compile", None)
    monkeypatch.setattr(CpuExecutable, "__init__", None)
    for size in (1, 2, 6, 7, 13, 43, 190, 200, 2047, 2049):
        np.testing.assert_array_equal(model.predict((ROWS * 8)[:size]), expected[:size])


def test_threads_score_while_another_holds_the_engines_lock(model):
    expected, copy = model.predict(ROWS), pickle.loads(pickle.dumps(model))
    with ThreadPoolExecutor(4) as pool, copy._parts.engine.state.lock:
        futures = [pool.submit(copy.predict, ROWS[:size]) for size in range(1, 300, 7)]
        for future in futures:
            np.testing.assert_array_equal(found := future.result(timeout=60), expected[: len(found)])


def test_no_thread_is_started(model, monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", None)
    assert len(model.predict(ROWS)) == len(model.predict(pa.Table.from_pylist(ROWS))) == len(ROWS)


def test_unseen_values_are_counted_at_first_and_then_get_one_fixed_warning(model):
    copy = pickle.loads(pickle.dumps(model))
    with pytest.warns(UserWarning, match="unseen or rare") as caught:  # noqa: PT031
        for count in range(1, 30):
            copy.predict([ROWS[0] | {"item_id": "new"}] * count + make_rows(200))
    texts = list(dict.fromkeys(str(each.message) for each in caught if "would be usual" not in str(each.message)))
    assert texts[1] == "2 values unseen or rare in training: 2 in 'item_id'."
    assert len(texts) == 11


def test_columns_of_unequal_length_are_refused(model):
    with pytest.raises(er.InvalidArgumentError, match="has 1 values, but the first has 300"):
        model.predict(FORMS["columns"](ROWS) | {"unused": [1]})


@pytest.mark.parametrize("name", ["deepfm", "dlrm"])
def test_the_command_gives_the_same_bits_for_a_file_too_small_to_optimise_for(name, tmp_path):
    model = train(model=name, out=tmp_path / "run", layers=[64, 10], batch_norm=True)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, as_json(ROWS[:20]))))
    lines = subprocess.check_output([sys.executable, "-m", "embedrock", "predict", "run", "rows.jsonl"], cwd=tmp_path)
    assert [*map(float, lines.split()[1:])] == model.predict(ROWS[:20]).tolist()
