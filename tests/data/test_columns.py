import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from click_logs import changed, make_rows, to_csv, write

import embedrock as er
from embedrock.data.columns.hashing import NO_VALUE, hash_text
from embedrock.data.columns.kinds.lists import list_items
from embedrock.data.columns.numbers import read_numbers
from embedrock.data.columns.vocabulary import MISSING, RARE
from embedrock.data.dataset.encoding import read_examples
from embedrock.data.dataset.examples import Examples
from embedrock.data.dataset.findings import Findings
from embedrock.data.parallel import Tasks
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.source import open_source
from embedrock.data.synthetic import write_click_log

COUNT = 5000
random = np.random.default_rng(0)
WORDS = np.array([f"w{index}" for index in range(20)])


def table(**columns):
    cells = zip(*columns.values(), strict=True)
    return [
        {"label": str(index % 2), **dict(zip(columns, map(str, row), strict=True))} for index, row in enumerate(cells)
    ]


def encode(dataset, path, content):
    stats = Findings()
    files = open_source(write(path, content), warn=print)
    return Examples.join([x for _, x in read_examples(files, dataset.encoder, stats, labelled=False)]), stats.unseen(
        dataset.encoder
    )


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("x", random.choice(WORDS, COUNT), "category"),
        ("x", random.choice(["United States", "Spain", "Paris, France"], COUNT), "category"),
        ("x", random.normal(size=COUNT), "number"),
        ("x", random.lognormal(4, 1, COUNT).astype(int), "number"),
        ("x", random.normal(1000, 50, COUNT).astype(int), "number"),
        ("x", random.integers(18, 90, COUNT), "number"),
        ("x", 100 * random.poisson(200, COUNT), "number"),
        ("x", random.integers(500, size=COUNT), "integer id"),
        ("x", random.permutation(1000)[random.zipf(1.3, COUNT) % 1000], "integer id"),
        ("x", random.choice(random.integers(10**9, size=300), COUNT), "integer id"),
        ("x", [f"{code:05}" for code in random.integers(20, size=COUNT)], "integer id"),
        ("x", 10**18 + random.integers(5, size=COUNT), "integer id"),
        ("account_num", 10**18 + random.integers(5, size=COUNT), "integer id"),
        ("x", np.where(np.arange(COUNT) % 3, np.arange(COUNT) / 7, "?"), "number"),
        ("os_version", random.choice(["1.1", "1.10", "2"], COUNT), "category"),
        ("ip", [f"192.168.100.{100 + index % 60}" for index in range(COUNT)], "integer id"),
        ("clicks_per_user", random.random(COUNT), "number"),
        ("shopId", random.integers(5, size=COUNT), "integer id"),
        ("price", random.integers(500, size=COUNT), "number"),
        ("x", ["|".join(random.choice(WORDS, random.integers(1, 4))) for _ in range(COUNT)], "list"),
        ("x", [", ".join(random.choice(WORDS, random.integers(1, 4))) for _ in range(COUNT)], "list"),
        ("x", range(COUNT), "ignored"),
        ("x", [f"request-{index}" for index in range(COUNT)], "ignored"),
        ("x", random.random(COUNT) * 1e19 + 1e18, "ignored"),
        ("x", [""] * COUNT, "ignored"),
    ],
)
def test_a_column_is_typed_by_looking_at_it(load, name, values, kind):
    dataset = load(table(**{name: values}, other=random.choice(WORDS, COUNT)))
    assert dataset.encoder.columns[0].to_stored()["kind"] == kind


def test_types_come_from_the_whole_file_and_not_its_start(load, monkeypatch):
    monkeypatch.setattr("embedrock.data.columns.sampling._ROWS", 200)
    late = [""] * 4000 + list(random.normal(size=1000))
    assert load(table(x=late)).encoder.columns[0].to_stored()["kind"] == "number"


def test_flags_override_what_is_inferred(load):
    flags = {"numeric": ["USER_ID"], "categorical": ["price"], "ignore": ["tags"], "multi": {"city": " "}}
    kinds = [column.to_stored()["kind"] for column in load(make_rows(), **flags).encoder.columns]
    assert kinds == ["number", "category", "list", "ignored"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"ignore": ["colour"]}, "--ignore: .* has no column 'colour'"),
        ({"label": "sold"}, "--label: .* has no column 'sold'"),
        ({"numeric": ["price"], "ignore": ["price"]}, "another flag"),
        ({"numeric": ["city"]}, "holds words"),
        ({"multi": {"tags": ""}}, "give 'tags' a separator"),
        ({"positive": "yes"}, "no training row has --positive 'yes'"),
        ({"ignore": ["label"]}, "is the label"),
        ({"ignore": ["user_id", "price", "city", "tags"]}, "no column to learn from"),
    ],
)
def test_flags_that_cannot_hold_are_refused(load, flags, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        load(make_rows(), **flags)


def test_a_separator_that_splits_nothing_is_warned_of(load, warned):
    load(make_rows(), multi={"tags": "|"})
    assert warned == []
    load(make_rows(), multi={"tags": ";"})
    assert "';' does not split the values of 'tags'" in warned[0]


@pytest.mark.parametrize("as_json", [False, True])
def test_large_ids_stay_distinct(load, as_json):
    ids = [16777216, 16777217, 2**63 - 1, 2**63 - 2, 2**64 + 1, 2**64 + 2, "007", 7] * 10
    lines = "".join(json.dumps({"label": index % 2, "x": id}) + "\n" for index, id in enumerate(ids))
    assert len(load(lines if as_json else table(x=ids)).encoder.lookups["x"]) == 8


def test_stray_words_among_numbers_count_as_missing_with_a_warning(load, warned):
    rows, blanked = make_rows(), make_rows()
    for index in (7, 90):
        rows[index]["price"], blanked[index]["price"] = "ask", ""
    assert load(rows).fingerprint == load(blanked).fingerprint
    (warning,) = warned
    assert "line 9: column 'price' has 'ask'" in warning
    assert "2 such" in warning


def test_a_column_with_many_words_is_not_retyped_silently(load, warned):
    load(changed(make_rows(), price=lambda price: "ask" if price.endswith("1") else price))
    assert "--numeric 'price'" in warned[0]


@pytest.mark.parametrize(
    ("texts", "decimal", "numbers"),
    [
        (["1,234", "2,5"], None, [1.234, 2.5]),
        (["1,234", "2.5"], None, [1234, 2.5]),
        (["1.234", "2,5"], None, [1234, 2.5]),
        (["1.234", "2"], None, [1.234, 2]),
        (["1.234", "2"], ",", [1234, 2]),
        (["1,234"], ".", [1234]),
        (["1.234.567,5", "1 234 567,5", "1'234", "0,123"], None, [1234567.5, 1234567.5, 1234, 0.123]),
        (["(5)", "5-", "\u22125", "12 %", "€3", "1e3", "inf", "x"], None, [-5, -5, -5, 12, 3, 1000, np.inf, np.nan]),
    ],
)
def test_numbers_are_read_as_people_write_them(texts, decimal, numbers):
    chunk = Chunk("file", "line", np.arange(len(texts)), {"x": pa.array(texts)}, decimal)
    with Tasks() as tasks:
        found = read_numbers(chunk, "x", tasks)
    np.testing.assert_equal(found, numbers)


def test_a_comma_that_could_mean_either_needs_a_flag(load):
    rows = table(x=["5", "1,234", "700", "1,234"] * 10)
    with pytest.raises(er.InvalidArgumentError, match=r"line \d+: column 'x' has '1,234'.*--decimal"):
        load(rows)
    assert load(rows, decimal=".").encoder.lookups["x"].max() > 700
    assert load(rows, decimal=",").encoder.lookups["x"].max() < 700


def test_labels_are_binary_or_numeric(load):
    rows = make_rows()
    assert load(rows).encoder.labels[0].task == "binary"
    assert load(rows, numeric=["label"]).encoder.labels[0].task == "regression"
    assert load(rows, label="user_id").encoder.labels[0].task == "regression"
    named = changed(rows, label={"0": "ham", "1": "Spam"}.get)
    assert load(named, positive="spam").fingerprint == load(rows).fingerprint
    with pytest.raises(er.InvalidArgumentError, match="both -1 and 0"):
        load(rows + changed(rows, label=lambda _: "-1"))


def test_rare_unseen_and_missing_values_have_rows(load, tmp_path):
    dataset = load(table(x=["a", "b"] * 20 + ["once"], y=["p"] * 41))
    examples, unseen = encode(dataset, tmp_path / "new", "Y,X\np,a\np,b\np,c\np,\np,once\n,\n")
    assert sorted(examples.ids[:2, 0]) == [2, 3]
    assert examples.ids[2:, 0].tolist() == [RARE, MISSING, RARE, MISSING]
    assert unseen == {"x": 2}


def test_a_blank_line_is_an_example_in_a_file_of_one_column(load, tmp_path):
    examples, _ = encode(load(table(x=["a", "b"] * 20)), tmp_path / "new", "x\nc\n\nc\n\n")
    assert examples.ids.ravel().tolist() == [RARE, MISSING, RARE]


def test_a_column_that_the_model_needs_must_be_there(load, tmp_path):
    with pytest.raises(er.InvalidArgumentError, match="has no column 'city'"):
        encode(load(make_rows()), tmp_path / "new", to_csv(make_rows()).replace("city", "town", 1))


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(columns), file)
    return file.getvalue()


def test_an_id_that_met_a_float_keeps_its_row_or_is_warned_of(load, tmp_path, warned):
    dataset = load(table(user=[100000, 123456789012] * 20))
    exact = encode(dataset, tmp_path / "new", "user\n100000\n123456789012\n")[0].ids.tolist()
    for content in ("user\n1e+05\n123456789012.0\n", parquet(user=[1e5, 123456789012.0])):
        assert encode(dataset, tmp_path / "new", content)[0].ids.tolist() == exact
    assert warned == []
    load(table(user=["1.23457E+11", "7"] * 20))
    assert "'1.23457E+11', which were rounded" in warned[0]


def test_bytes_keep_their_row_whatever_rows_are_beside_them(load, tmp_path):
    dataset = load(parquet(label=[0, 1] * 10, x=[b"ab", b"\xff"] * 10))
    assert encode(dataset, tmp_path / "new", parquet(x=[b"ab"]))[1] == {}


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("""["New York, NY", "a|b", "it's", "]"]""", ["New York, NY", "a|b", "it's", "]"]),
        ("['a b' 'c'\n 'd']", ["a b", "c", "d"]),
        ("[ 1 20  3]", ["1", "20", "3"]),
        ("{red wine, beer}", ["red wine", "beer"]),
        ("('a',)", ["a"]),
        ("[a|b]", ["a", "b"]),
        ("(new)|sale|(last)", ["(new)", "sale", "(last)"]),
        ("[x]|[y]", ["[x]", "[y]"]),
        ("[]", []),
    ],
)
def test_a_list_is_split_at_its_items_alone(text, items):
    assert list_items(pa.array([text]), "|")[0].texts().to_pylist() == items


@pytest.mark.parametrize("trailer", ["", "\t"])
@pytest.mark.parametrize("first", ["\t" * 38, "\t" * 13 + "68fd1e64" + "\t" * 25], ids=["blank", "sparse"])
def test_criteos_layout_without_labels_keeps_every_row_and_column(load, tmp_path, first, trailer):
    file = io.BytesIO()
    write_click_log(file, 50, seed=0, sizes=[3] * 26)
    dataset = load(file.getvalue())
    lines = [first, *(line.split("\t", 1)[1] for line in file.getvalue().decode().splitlines())]
    examples, _ = encode(dataset, tmp_path / "new", "".join(f"{line}{trailer}\n" for line in lines))
    assert examples.ids[1:].tolist() == encode(dataset, tmp_path / "new", file.getvalue())[0].ids.tolist()


def test_columns_without_a_header_cannot_shift(load, tmp_path):
    dataset = load("1,5,7\n0,6,8\n" * 10, label="column1", ignore=["column3"])
    assert encode(dataset, tmp_path / "new", ",5,7\n,6,8\n")[0].ids.tolist() == [[2], [3]]
    with pytest.raises(er.InvalidArgumentError, match="no header and 2 columns, but the training file had 3"):
        encode(dataset, tmp_path / "new", "5,7\n6,8\n")
    label_last = load("5,7,1\n6,8,0\n" * 10, label="column3")
    assert encode(label_last, tmp_path / "new", "5,7\n6,8\n")[0].ids.tolist() == [[2, 2], [3, 3]]


def test_an_empty_label_column_costs_no_row_its_prediction(load, tmp_path):
    dataset = load(table(x=["a", "b"] * 20))
    assert encode(dataset, tmp_path / "new", "label,x\n,c\n,\n,NA\n")[0].ids.tolist() == [[RARE], [MISSING], [MISSING]]


def test_names_match_one_column_each_wherever_they_stand(load, tmp_path):
    dataset = load("# of x,a,A,label\n" + "p,q,r,0\ns,t,u,1\n" * 10)
    assert encode(dataset, tmp_path / "new", "A,a,# of x\nr,q,p\n")[1] == {}
    with pytest.raises(er.InvalidArgumentError, match="has no column 'A'"):
        encode(dataset, tmp_path / "new", "a,# of x\nq,p\n")


def test_a_model_remembers_its_decimal_mark(load, tmp_path):
    rows = table(x=["2,5", "1.234"] * 20)
    assert encode(load(rows, decimal=","), tmp_path / "new", "x\n1.234\n")[0].ids.tolist() == [[3]]
    assert encode(load(rows), tmp_path / "new", "x\n2.5\n1.234\n")[0].ids.tolist() == [[2], [2]]
    with pytest.raises(er.InvalidArgumentError, match=r"line 2: column 'x' has '1.234'.*--decimal"):
        encode(load(rows), tmp_path / "new", "x\n1.234\n")


def test_rows_to_measure_on_cannot_mix_minus_one_with_zero(load, tmp_path):
    files = open_source(write(tmp_path / "new", "label,x\n0,a\n-1,b\n"), warn=print)
    with pytest.raises(er.InvalidArgumentError, match="line 3: column 'label' has '-1', and other rows have 0"):
        list(read_examples(files, load(table(x=["a", "b"] * 20)).encoder, Findings(), labelled=True))


def test_the_hash_of_a_value_never_changes():
    hashes = hash_text(pa.array(["skipped", "", "a", "68fd1e64", "a value of several words, in UTF-8: é"])[1:])
    assert hashes.tolist() == [NO_VALUE, 596260461360497411, 4053209112150613901, 17117310203797748242]


def test_similar_values_have_different_hashes():
    texts = [f"{a:08}{b:08}" for a in range(300) for b in range(300)] + ["\0" * count for count in range(20)]
    assert len(set(hash_text(pa.array(texts)).tolist())) == len(texts)
