"""No row of a file is lost or added in silence, and what a file leaves open can be settled by an option."""

import gzip
import io
import json
import tarfile
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
from click_logs import make_rows, to_csv, write
from one_column import column, quietly, table, train, warned_of

import embedrock as er
from embedrock.data.sources import lines

ROWS = make_rows()
CLEAN = to_csv(ROWS)
WORDS = [f"w{index}" for index in range(40)]


def rows_in(dataset):
    return len(dataset.train) + sum(map(len, dataset.valid))


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("columns", [("label", "query", "n"), ("n", "label", "query")])
def test_a_stray_quote_cannot_swallow_rows(load, separator, columns):
    queries = {102: '"best tv', 903: 'samsung 55"'}
    rows = [{"label": str(line % 2), "query": queries.get(line, "tv"), "n": "1"} for line in range(2, 2000)]
    text = [separator.join(columns), *(separator.join(map(row.get, columns)) for row in rows)]
    text[500] = ""
    text[7::7] = [line and line + separator for line in text[7::7]]
    with pytest.raises(er.InvalidArgumentError, match="line 102: a quote opens and runs to line 903"):
        load("\n".join(text))


@pytest.mark.parametrize("name", ['"{}"', '"r{}"', "{}"])
def test_row_names_are_found_though_the_last_column_starts_empty(load, name):
    rows = [{"label": str(i % 2), "city": f'"c{i % 5}"', "note": f'"n{i % 3}"' * (i > 300)} for i in range(600)]
    body = [",".join(row.values()) for row in rows]
    from_r = '"label","city","note"\n' + "".join(f"{name.format(i)},{line}\n" for i, line in enumerate(body, 1))
    assert load(from_r).fingerprint == load("label,city,note\n" + "\n".join(body)).fingerprint


@pytest.mark.parametrize("size", [4 << 20, 501])
def test_a_quote_may_be_escaped_as_spark_does(load, monkeypatch, size):
    monkeypatch.setattr(lines, "BLOCK_BYTES", size)
    values = ['55"', '"a", "b"', "C:\\dir,\\", 'say "hi" twice', "plain"]
    rows = [{"label": str(index % 2), "x": values[index % 5], "y": "a"} for index in range(200)]
    escaped = [value.replace("\\", "\\\\").replace('"', '\\"') for value in values]
    spark = "label,x,y\n" + "".join(f'{index % 2},"{escaped[index % 5]}",a\n' for index in range(200))
    assert load(spark).encoder.lookups["x"].tolist() == load(rows).encoder.lookups["x"].tolist()
    assert load(spark).fingerprint == load(rows).fingerprint


def test_a_backslash_before_a_closing_quote_is_a_backslash(load):
    quoted, bare = ("label,x\n" + f"0,{quote}C:\\{quote}\n1,{quote}D:\\{quote}\n" * 10 for quote in ('"', ""))
    assert load(quoted).encoder.lookups["x"].tolist() == load(bare).encoder.lookups["x"].tolist()


def test_a_model_knows_that_its_file_had_no_header(tmp_path):
    body = "".join(f"{i % 2},u{i % 10},a{i % 7}\n" for i in range(200))
    model = train(write(tmp_path / "train", body), label="column1")
    assert len(quietly(model.predict, write(tmp_path / "new", ",u3,a3\n,u4,a4\n,u5,a5\n"))[0]) == 3
    assert len(quietly(model.predict, write(tmp_path / "new", "x,,\n,u4,a4\n"))[0]) == 2
    assert warned_of(quietly(model.predict, write(tmp_path / "new", "y,user,item\n,u4,a4\n"))[1], "line 1", "as a row")


def test_options_overrule_what_a_file_suggests(tmp_path):
    model = train(write(tmp_path / "clean", CLEAN))
    expected, body = model.predict(tmp_path / "clean"), CLEAN.split("\n", 1)[1]
    for content, options in [
        (CLEAN.encode("mac_roman"), {"encoding": "mac_roman"}),
        (CLEAN.encode("utf-8-sig"), {"encoding": "utf-8"}),
        (to_csv(ROWS, delimiter=":"), {"separator": ":"}),
        (to_csv(ROWS, delimiter="\t"), {"separator": "\\t"}),
        (body, {"header": False}),
        ("".join(line[2:] for line in body.splitlines(keepends=True)), {"header": False}),
    ]:
        np.testing.assert_array_equal(model.predict(write(tmp_path / "other", content), **options), expected)
    years = write(tmp_path / "years", "2023,2024\n" + "0,5\n1,6\n" * 20)
    assert train(years, label="2023", header=True).results["rows"] == {"train": 36, "valid": 4, "test": 0}
    assert column(train(years, header=True, label="2023"), "2024")["kind"] == "number"
    with pytest.raises(er.InvalidArgumentError, match=r"line \d+: byte 0xc3 is not valid ascii"):
        model.predict(tmp_path / "clean", encoding="ascii")
    with pytest.raises(er.InvalidArgumentError, match="encoding= takes a name"):
        model.predict(tmp_path / "clean", encoding="rot13")


def test_a_resumed_run_reads_its_files_with_the_same_options(tmp_path):
    path = write(tmp_path / "data", to_csv(ROWS, delimiter=":"))
    train(path, separator=":", epochs=1, out=tmp_path / "run")
    assert train(path, epochs=2, out=tmp_path / "run", resume=True).results["epochs"] == 2


def test_a_partition_is_a_column(tmp_path):
    data = pa.table(table([*WORDS[:37], "São Paulo/SP", "007", None]))
    pyarrow.dataset.write_dataset(
        data, tmp_path, format="parquet", partitioning=["x", "noise"], partitioning_flavor="hive"
    )
    model = train(data)
    assert sorted(model.predict(tmp_path)) == sorted(model.predict(data))
    assert column(train(tmp_path))["table_rows"] == 2 + 39
    assert set(model.predict(tmp_path / "x=w0" / "noise=a")) == set(model.predict({"x": ["w0"], "noise": ["a"]}))


def test_a_delta_table_is_read_only_if_nothing_was_deleted(tmp_path):
    (tmp_path / "_delta_log").mkdir()
    for version, actions in enumerate([[{"add": {"path": "0"}}], [{"remove": {"path": "0"}}, {"add": {"path": "1"}}]]):
        pyarrow.parquet.write_table(pa.table(table(WORDS)), tmp_path / str(version))
        (tmp_path / "_delta_log" / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))
        if version == 0:
            assert train(tmp_path).results["rows"]["train"] == 1800
    for files in tmp_path, [tmp_path / "0", tmp_path / "1"]:
        with pytest.raises(er.InvalidArgumentError, match=r"is a Delta table.*live rows"):
            train(files)
    assert train(tmp_path / "1").results["rows"]["train"] == 1800


def tar(content):
    file, member = io.BytesIO(), tarfile.TarInfo("data.csv")
    member.size = len(content)
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (tar(CLEAN.encode()), "a tar archive"),
        (gzip.compress(tar(CLEAN.encode())), "a tar archive"),
        (json.dumps(ROWS, indent=1), "a JSON array"),
        ("1::1193::5::978300760\n" * 20, "with '::'"),
        ("label~|~x\n" + "1~|~a\n" * 20, "with '~|~'"),
        ("# made by hand\n" + "1 1:0.63 2:0.97\n0 1:0.1 2:0.2\n0\n" * 20, "LibSVM"),
        ("2 qid:1 1:0.63 7:1e-3 # doc\n0 qid:1 3:0.1\n" * 20, "LibSVM"),
        ("1 |user u1 |item a2 price:0.5\n-1 2.0 'tag|user u2\n" * 20, "Vowpal Wabbit"),
        ("1 | price:.23 sqft:.25\n0 | price:.18 sqft:.15\n" * 20, "Vowpal Wabbit"),
    ],
    ids=lambda value: "" if len(value) > 30 else None,
)
def test_other_formats_are_refused_by_name(load, content, name):
    with pytest.raises(er.InvalidArgumentError) as refusal:
        load(content, label="column1")
    assert name in str(refusal.value)


@pytest.mark.parametrize("start", ["ORC", "PAR1", "ARROW1", "a::b"])
def test_a_table_may_start_like_another_format(load, start):
    assert rows_in(load(f"{start},label\n" + "a::b,0\nc::d,1\n" * 10)) == 20


def test_an_unread_column_still_tells_a_row_from_padding(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 100)
    model = train(table(["x", *WORDS[1:]]), ignore=["noise"])
    path = write(tmp_path / "new", "label,x,noise\n" + "1,w1,a\n" * 50 + ",,a\n,,\nlabel,x,a\nlabel,x,noise\n1,w1,a\n")
    assert len(quietly(model.predict, path)[0]) == 53


@pytest.mark.parametrize("start", [["5"] * 300, [""] * 300, ["a|b", "b"] * 150, ["1,234"] * 300], ids=str)
def test_first_rows_that_mislead_change_nothing(load, monkeypatch, warned, start):
    values = start + [f"v{index % 50}" if start[0] else str(index / 7) for index in range(9000)]
    rows = [{"label": str(index % 3 * (index > 400)), "x": value} for index, value in enumerate(values)]
    whole, warnings = load(rows), warned.copy()
    monkeypatch.setattr(lines, "BLOCK_BYTES", 1000)
    assert (load(rows).fingerprint, warned) == (whole.fingerprint, 2 * warnings)


def peak_bytes(function):
    """The most that Python, NumPy and Arrow have held during a call."""
    before = pa.default_memory_pool()
    pa.set_memory_pool(pool := pa.proxy_memory_pool(before))
    _pools.append(pool)  # whatever it has allocated needs it until the end
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] + pool.max_memory()
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(before)


_pools = []


@pytest.mark.parametrize("options", [{"ignore": ["text"]}, {}])
def test_long_values_in_a_parquet_dictionary_are_never_expanded(tmp_path, options):
    text = pa.DictionaryArray.from_arrays(np.arange(20_000, dtype=np.int32) % 3, [letter * 40_000 for letter in "abc"])
    data = pa.table({"label": np.arange(20_000) % 2, "x": np.arange(20_000) % 4, "text": text})
    pyarrow.parquet.write_table(data, tmp_path / "data", store_schema=False)
    assert peak_bytes(lambda: train(tmp_path / "data", epochs=1, **options)) < 100e6  # expanded, they are 800 MB


def test_keys_that_hardly_any_line_has_are_no_columns(tmp_path):
    rows = [{"label": index % 2, "x": index % 4, f"key{index % 9000}": 1} for index in range(20_000)]
    path = write(tmp_path / "data", "\n".join(map(json.dumps, rows)))
    for data in path, rows:
        model = train(data, epochs=1)
        assert [each["name"] for each in model.results["columns"]] == ["x"]
        assert warned_of(model.results["warnings"], "'key0' to 'key8999' (9,000 in all)")
        assert len(model.predict(data)) == 20_000


@pytest.mark.parametrize("line", [0, 1, 300])
def test_millions_of_empty_lines_are_skipped_and_counted(load, line):
    text = (CLEAN + "1,2\n").splitlines(keepends=True)
    text.insert(line, "\n" * 6_000_000)
    with pytest.raises(er.InvalidArgumentError, match="line 6000602: 2 fields"):
        load("".join(text))


@pytest.mark.parametrize(
    "text",
    ["label | city | z\n" + "1 | New York | a\n0 | Old York | b\n" * 20, "label a\n" + "1 12:15\n0 13:45\n" * 20],
)
def test_a_header_shows_that_a_file_is_a_table(load, text):
    assert rows_in(load(text)) == 40


def test_prose_of_several_lines_is_one_value(load, warned):
    assert rows_in(load("label,text\n" + '1,"Dear Ann\nfirst, this\nthen, that\nat last, bye"\n0,no\n' * 10)) == 20
    assert warned == []
