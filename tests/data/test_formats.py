import bz2
import codecs
import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet
import pytest
from click_logs import changed, make_rows, to_csv, write

import embedrock as er
from embedrock.data.sources import lines
from embedrock.data.sources.chunks import Selection
from embedrock.data.sources.source import open_source
from embedrock.data.synthetic import write_click_log

ROWS = make_rows()
CLEAN = to_csv(ROWS)
HEADER, BODY = CLEAN.split("\n", 1)
TYPED = changed(
    ROWS,
    label=lambda label: label == "1",
    user_id=int,
    price=lambda price: float(price) if price else None,
    city=lambda city: city or None,
    tags=lambda tags: tags.split("|"),
)


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), file, row_group_size=250)
    return file.getvalue()


def labelled(no, yes):
    return to_csv(changed(ROWS, label={"0": no, "1": yes}.get))


def with_line(number, line):
    rows = CLEAN.split("\n")
    return "\n".join([*rows[: number - 1], line, *rows[number - 1 :]])


DECIMAL_COMMAS = changed(ROWS, price=lambda price: price.replace(".", ","))
JSON_LINES = "".join(
    json.dumps({key: value for key, value in row.items() if value is not None}) + "\n" for row in TYPED
)
SAME_TABLE = {
    "tabs": to_csv(ROWS, delimiter="\t"),
    "semicolons": to_csv(ROWS, delimiter=";"),
    "bars": to_csv(ROWS, delimiter="|"),
    "spaces": to_csv(changed(ROWS, city=lambda city: city or "NA", price=lambda price: price or "NA"), delimiter=" "),
    "declared separator": "sep=;\n" + to_csv(ROWS, delimiter=";"),
    "all quoted": to_csv(ROWS, quoting=csv.QUOTE_ALL),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "CR CR LF": CLEAN.replace("\n", "\r\r\n"),
    "no final newline": CLEAN.rstrip(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "Windows-1252 after the mark of UTF-8": codecs.BOM_UTF8 + CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "title": "Clicks, by day\nExported on Monday\n\n" + CLEAN,
    "padded title": "Clicks,,,,\n,,,,\n" + CLEAN,
    "comment": "# one, two, three, four, five\n" + CLEAN,
    "blank rows": "\n\n" + with_line(100, "\n,,,,\n   ") + "\n\n",
    "stray spaces": to_csv(ROWS, delimiter="\t").replace("\t", "  \t  ").replace("\n", " \n"),
    "spaces before quotes": to_csv(ROWS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "repeated header": with_line(300, HEADER),
    "decimal commas": to_csv(DECIMAL_COMMAS, delimiter=";"),
    "quoted decimal commas": to_csv(DECIMAL_COMMAS),
    "currency": to_csv(changed(ROWS, price=lambda price: price and f"${price}")),
    "NA": to_csv(changed(ROWS, price=lambda price: price or "NA", city=lambda city: city or "null")),
    "ids that met a float": to_csv(changed(ROWS, user_id=lambda user: user + ".0")),
    "lists as Python prints them": to_csv(changed(ROWS, tags=lambda tags: str(tags.split("|")))),
    "-1/1": labelled("-1", "+1"),
    "0.0/1.0": labelled("0.0", "1.0"),
    "yes/no": labelled("no", "YES"),
    "True/False": labelled("False", "tRuE"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "bzip2 at its fastest": bz2.compress(CLEAN.encode(), 1),
    "lists as NumPy prints them": to_csv(changed(ROWS, tags=lambda tags: str(tags.split("|")).replace(",", ""))),
    "Parquet": parquet(TYPED),
    "gzipped Parquet": gzip.compress(parquet(TYPED)),
    "JSON Lines": JSON_LINES,
    "gzipped JSON Lines in UTF-16": gzip.compress(JSON_LINES.encode("utf-16")),
}


@pytest.fixture(params=[4 << 20, 5001], ids=["one block", "many blocks"])
def any_block_size(request, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", request.param)


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("form", SAME_TABLE)
def test_every_way_to_save_a_table_gives_the_same_examples(load, form):
    clean, other = load(CLEAN), load(SAME_TABLE[form])
    assert other.encoder.columns == clean.encoder.columns
    assert other.fingerprint == clean.fingerprint


@pytest.mark.parametrize("order", ["le", "be"])
@pytest.mark.parametrize(("mark", "encoding"), [("", "utf-16"), ("\ufeff", "utf-16"), ("\ufeff", "utf-32")])
@pytest.mark.parametrize("city", ["Łódź", "Москва", "Ελλάδα", "القاهرة", "दिल्ली", "ภูเก็ต", "東京", "😀😀😀", "™™™"])
def test_wide_encodings_may_hold_any_script(load, city, mark, encoding, order):
    rows = [{"city": city + row["city"][:1], "label": row["label"]} for row in ROWS]
    for text in to_csv(rows), "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows):
        clean, wide = load(text), load((mark + text).encode(f"{encoding}-{order}"))
        assert wide.encoder.columns == clean.encoder.columns
        assert wide.fingerprint == clean.fingerprint


def test_files_of_mixed_formats_and_column_orders_are_one_table(load):
    shouted = [{name.upper(): row[name] for name in reversed(row)} for row in ROWS[200:400]]
    assert load(ROWS[:200], shouted, parquet(TYPED[400:])).fingerprint == load(ROWS).fingerprint


@pytest.mark.usefixtures("any_block_size")
def test_a_value_may_span_lines_and_later_lines_keep_their_numbers(load):
    rows = changed(ROWS, city=lambda city: city + "\nsecond line\nthird")
    assert len(load(rows, min_count=1).encoder.lookups["city"]) == 6
    with pytest.raises(er.InvalidArgumentError, match="line 1802: 2 field"):
        load(to_csv(rows) + "1,2\n")


@pytest.mark.parametrize("trailer", [b"", b"\t"])
def test_criteos_layout_needs_no_header_and_loses_no_row(load, trailer):
    file = io.BytesIO()
    write_click_log(file, 300, seed=0, sizes=[10] * 26)
    dataset = load(file.getvalue().replace(b"\n", trailer + b"\n"))
    assert dataset.encoder.labels[0].name == "label"
    assert [column.to_stored()["kind"] for column in dataset.encoder.columns] == ["number"] * 13 + ["category"] * 26
    assert len(dataset.train) + sum(map(len, dataset.valid)) == 300


def test_other_files_without_a_header_get_numbered_columns(load):
    assert load(BODY, label="column1", categorical=["column2"]).fingerprint == load(CLEAN).fingerprint


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_line(400, "1,2,3"), "part0, line 400: 3 fields where 5 were expected"),
        (with_line(2, "1,2,3"), "line 2: 3 field"),
        (with_line(400, "1,2,3,a,b,c"), "line 400: 6 field.*needs quotes"),
        (with_line(400, '1,2,3,Paris,"a'), "line 400: a quote opens"),
        (CLEAN + '1,2,3,Paris,"a\n0,2,3,Paris,b\n', "line 602: a quote opens and never closes"),
        ('"label,x\n0,a\n1,b\n', "line 1: a quote opens and never closes"),
        (with_line(400, ",2,3,Paris,a"), "line 400: column 'label' has no value"),
        (with_line(400, "maybe,2,3,Paris,a"), "line 400: column 'label' has 'maybe'"),
        (with_line(400, "2,2,3,Paris,a"), "line 400: column 'label' has '2'"),
        (with_line(400, "1,2,3,Pa\0ris,a"), "line 400: a zero byte"),
        (CLEAN.encode() + b"1,2,3,Z\xfcrich,a\n", "line 602: byte 0xfc is not valid utf-8"),
        (CLEAN.replace("city", "price", 1), "line 1: 2 columns are named 'price'"),
        (JSON_LINES + '{"label": 1,\n', "line 601: Expecting"),
        (JSON_LINES + "[1]\n", "line 601: not an object"),
        (JSON_LINES + '{"label": 1, "city": "\\ud800"}\n', "line 601: half of a surrogate pair"),
        (gzip.compress(CLEAN.encode())[:-20], "part0 cannot be read"),
        (parquet(TYPED)[:-20], "part0 cannot be read"),
        (CLEAN.encode("utf-16")[:-1], "cut short"),
        (b"PK\x03\x04", "Excel workbook"),
        ("\n \n", "is empty"),
        (HEADER, "has 0 row"),
        (labelled("0", "0"), "is 0 in every training row"),
        (labelled("ham", "spam"), "--positive"),
        (CLEAN.replace("label", "bought", 1), "--label.*'bought', 'user_id'"),
    ],
    ids=lambda value: "" if len(value) > 70 else None,
)
def test_a_broken_file_is_refused_with_its_line_and_cause(load, content, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        load(content)


@pytest.mark.parametrize("title", ["Label\n", "Label,,,,\n", "target,label\nsource,shop\n\n"])
def test_a_title_that_names_the_label_is_not_the_header(load, title):
    assert load(title + CLEAN, label="label").fingerprint == load(CLEAN).fingerprint


def test_windows_1252_is_recognised_whatever_its_first_accent(load):
    assert load(CLEAN.replace("tags", "naïve", 1).encode("cp1252")).encoder.columns[-1].name == "naïve"


@pytest.mark.parametrize("padding", range(4))
@pytest.mark.parametrize("separator", [",", "\x01"])
@pytest.mark.parametrize("accent", ["é", "Ã", "ÿ", "€"])
def test_one_accent_at_the_very_end_shows_windows_1252(load, accent, separator, padding):
    text = ("ID3,label,city\n" + "7,1,a\n8,0,b\n" * 20 + "7,1," + "x" * padding + accent).replace(",", separator)
    assert load(text.encode("cp1252"), min_count=1).fingerprint == load(text, min_count=1).fingerprint


def test_a_header_with_a_nameless_column_may_repeat(load):
    numbered = f",{HEADER}\n" + "".join(f"{index},{line}\n" for index, line in enumerate(BODY.splitlines()))
    assert len(load(numbered * 2).train) == 1080


def as_r_writes(rows, separator, quote='"', names=None):
    """The output of R's `write.table`, which quotes text and row names, and has no heading for the latter."""

    def cell(text):
        is_bare = not text or text.replace(".", "").isdigit()
        return text or "NA" if is_bare else quote + text.replace('"', quote + '"') + quote

    names = names or range(1, len(rows) + 1)
    body = [[f"{quote}{name}{quote}", *map(cell, row.values())] for name, row in zip(names, rows, strict=True)]
    return "".join(separator.join(fields) + "\n" for fields in [map(cell, rows[0]), *body])


WITH_ROW_NAMES = {
    "R's default": as_r_writes(ROWS, " "),
    "commas": as_r_writes(ROWS, ","),
    "decimal commas": as_r_writes(DECIMAL_COMMAS, ";"),
    "no quotes": as_r_writes(ROWS, "\t", quote=""),
    "shuffled": as_r_writes(ROWS, "\t", quote="", names=[7 * index % 601 for index in range(600)]),
    "words": as_r_writes(ROWS, "\t", names=[f"visit {index}" for index in range(600)]),
    "under a title": "Clicks\n" + as_r_writes(ROWS, ","),
    "joined end to end": as_r_writes(ROWS[:300], " ") + as_r_writes(ROWS[300:], " "),
}


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("label", [None, "label"])
@pytest.mark.parametrize("form", WITH_ROW_NAMES)
def test_a_header_may_leave_out_the_row_names(load, warned, form, label):
    assert load(WITH_ROW_NAMES[form], label=label).fingerprint == load(CLEAN).fingerprint
    assert any("one field fewer than the rows" in warning for warning in warned)


@pytest.mark.parametrize("names", [["city"], ["city", "price"]])
def test_one_row_from_r_is_enough_to_predict_on(tmp_path, names):
    path = write(tmp_path / "new", as_r_writes([{name: {"city": "Paris", "price": "5"}[name] for name in names}], " "))
    (chunk,) = open_source(path, warn=print).chunks(Selection(names=names, label="label"))
    assert chunk.text("city").texts().to_pylist() == ["Paris"]


@pytest.mark.parametrize("rows", [["5,New York, NY"], [f"{index % 9},New York, NY" for index in range(50)]])
def test_a_stray_separator_in_every_row_is_not_taken_for_row_names(load, rows):
    with pytest.raises(er.InvalidArgumentError, match=r"line 2: 3 fields where 2 were expected.*needs quotes"):
        load("\n".join(["user,city", *rows]), label="user")


@pytest.mark.parametrize(("name", "save"), [("", to_csv), ("Unnamed: 0", to_csv), ("__index_level_0__", parquet)])
def test_an_index_that_starts_again_in_each_file_is_not_learned_from(load, name, save):
    parts = [save([{name: index} | row for index, row in enumerate(rows)]) for rows in (ROWS[:300], ROWS[300:])]
    assert load(*parts).fingerprint == load(CLEAN).fingerprint
    assert load(*parts, categorical=[name or "row names"]).encoder.columns[0].to_stored()["kind"] == "integer id"


def test_parquet_columns_of_one_name_are_refused(load):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pa.table([[0], ["a"], ["b"]], names=["label", "x", "x"]), file)
    with pytest.raises(er.InvalidArgumentError, match="2 columns are named 'x'"):
        load(file.getvalue())


def test_what_a_folder_holds_besides_data_is_skipped_aloud(tmp_path, warned):
    (tmp_path / "day=2").mkdir()
    for name, content in {"a": CLEAN, "b": "", "_SUCCESS": ""}.items():
        (tmp_path / name).write_text(content, encoding="utf-8")
    assert open_source(tmp_path, warn=warned.append).paths == [str(tmp_path / "a")]
    assert warned[0].endswith("'b', 'day=2'.")


@pytest.mark.parametrize("path", ["", "~$data.csv", "x" * 300, "a\0b"], ids=["empty", "tilde", "long", "zero"])
def test_a_path_that_cannot_be_is_bad_input(path):
    with pytest.raises(er.InvalidArgumentError, match=r"does not exist|cannot be read"):
        open_source(path, warn=print)


def test_the_limits_on_lines_and_columns_are_enforced(load):
    with pytest.raises(er.InvalidArgumentError, match="line 602: longer than the limit of 16 MiB"):
        load(CLEAN + "x" * (17 << 20))
    with pytest.raises(er.InvalidArgumentError, match="10,001 columns, and the limit is 10,000"):
        load(",".join(f"c{index}" for index in range(10_001)) + "\n")
    long_value = with_line(2, f"1,2,3,{'x' * (5 << 20)},a\n")
    assert len(load(long_value, min_count=1).encoder.lookups["city"]) == 6


@pytest.mark.parametrize(
    ("form", "warning"),
    [
        ("title", "skipped 2 line"),
        ("blank rows", "line 103: skipped a row with no values"),
        ("repeated header", "line 300: skipped a repeat"),
        ("Windows-1252", "read as Windows-1252"),
    ],
)
def test_whatever_is_skipped_or_assumed_is_said(load, warned, form, warning):
    load(CLEAN)
    assert warned == []
    load(SAME_TABLE[form])
    assert len(warned) == 1
    assert warning in warned[0]
