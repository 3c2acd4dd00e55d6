"""ONNX Runtime predicts from raw values as the model does."""

import copy
import shutil
import subprocess
import sys

import event_logs
import numpy as np
import onnx
import onnxruntime
import pytest
import timed_logs
from all_kinds import make_rows, train

import embedrock as er
from embedrock import risc
from embedrock.models.architectures import ARCHITECTURES, Architecture
from embedrock.models.onnx import file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = make_rows(200, seed=1, users=50)


def text(value):
    return (
        "|".join(map(text, value))
        if isinstance(value, list)
        else ""
        if value is None
        else str(value).replace("True", "true")
    )


def run(path, rows):
    onnx.checker.check_model(path, full_check=True)
    session, feeds = onnxruntime.InferenceSession(path), {}
    for each in session.get_inputs():
        cells = [row[each.name] for row in rows]
        if each.type == "tensor(string)":
            feeds[each.name] = np.array([*map(text, cells)], object)
        else:
            feeds[each.name] = np.array([x.timestamp() if hasattr(x, "year") else x for x in cells], float)
    (predictions,) = session.run(None, feeds)
    return predictions


def check(model, path, rows=ROWS, **options):
    model.export(path := path / "model.onnx", format="onnx", **options)
    for some in rows, rows[:1], [dict.fromkeys(rows[0])]:
        np.testing.assert_allclose(run(path, some), model.predict(some), atol=1e-5, rtol=1e-7)
    assert np.std(model.predict(rows)) > 1e-3
    assert run(path, []).shape == (0,)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    train(keep_values=True, dim=21, out=(path := tmp_path_factory.mktemp("run")))
    return path


@pytest.mark.parametrize("name", [name for name, each in ARCHITECTURES.items() if not each.is_ordered])
def test_every_architecture(name, tmp_path):
    check(train(model=name, keep_values=True, learning_rate=0.03, epochs=4), tmp_path)


@pytest.mark.parametrize(
    "options", [{"label": "spend"}, {"batch_norm": True, "dropout": 0.1}, {"table_dtype": "bfloat16"}], ids=str
)
def test_other_settings(options, tmp_path):
    check(train(keep_values=True, **options), tmp_path)


def test_label_counts(tmp_path):
    model = train(rows=20_000, keep_values=True)
    assert ["user_id", "item_id"] in model.results["label_counts"]
    check(model, tmp_path)


def test_a_time_and_several_labels_in_a_model_that_was_continued(tmp_path):
    timed_logs.train(
        timed_logs.make_log(900),
        labels=["click", "spend"],
        ignore=["share"],
        time="when",
        weight="w",
        keep_values=True,
        out=tmp_path / "run",
    )
    model = er.train(timed_logs.make_log(900, day=7, items=range(30, 50)), init_model=tmp_path / "run", refit=True)
    model.export(tmp_path / "model.onnx", format="onnx")
    rows = timed_logs.make_log(300, seed=1, day=-9000, items=range(60))[["when", "price", "user", "item"]]
    rows.loc[::9, "when"] = np.nan
    feeds = {name: x.to_numpy(float if name in ("when", "price") else object) for name, x in rows.items()}
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["click", "spend"], feeds)
    np.testing.assert_allclose(np.transpose(found), model.predict(rows), atol=1e-5)


@pytest.mark.parametrize("name", ["din", "deepfm", "two-tower"])
def test_sequences_and_float_vectors(name, tmp_path):
    log = event_logs.events(60).assign(mood=lambda x: x["look"].sample(frac=1, random_state=0).to_numpy())
    options = (
        {"item": "item", "item_features": ["shelf", "tags", "look"]} if name == "two-tower" else {"label": "click"}
    )
    log = log if "item" in options else log.assign(click=log["item"] % 3 == 0)
    model = er.train(log, model=name, sequence={"history": "item"}, max_length=4, keep_values=True, epochs=3, **options)
    model.export(tmp_path / "model.onnx", format="onnx")
    session, rows = onnxruntime.InferenceSession(tmp_path / "model.onnx"), log[:50].to_dict("records")
    rows += [rows[9] | {"history": x, "mood": [np.nan] * 3} for x in ([], ["new", None, rows[9]["item"], None])]
    for some in rows, rows[-2:-1]:
        feeds = {each.name: [row[each.name] for row in some] for each in session.get_inputs()}
        feeds = {
            x: np.float32(cells) if x in ("mood", "look") else np.array([*map(text, cells)], object)
            for x, cells in feeds.items()
        }
        np.testing.assert_allclose(session.run(None, feeds)[0], model.predict(some), atol=1e-5)


def test_a_later_architecture_needs_no_code_of_its_own(tmp_path, monkeypatch):
    def attention(network, inputs):
        x = risc.flip(inputs.vectors, 1)[:, 1:] * 50
        scores = risc.where((x @ x.mT > 0) & (x[:, :, :1] != 0), risc.tanh(x @ x.mT), -risc.softplus(x[:, :, :1]))
        weights = risc.expm1(scores - risc.stop_gradient(scores.max(axis=2, keepdims=True)))
        flat = risc.tile(risc.log1p(abs(weights @ x)).reshape(-1, x.shape[1] * x.shape[2]), (1, 2))
        return network.head(flat) + x.mean(axis=(1, 2))

    monkeypatch.setitem(ARCHITECTURES, "fm", Architecture(attention, {"dim", "l2"}))
    check(train(model="fm", keep_values=True), tmp_path)
    monkeypatch.setitem(ARCHITECTURES, "fm", Architecture(lambda n, x: n.head(risc.sort(x.flat)), {"dim", "l2"}))
    with pytest.raises(er.InvalidArgumentError, match=r"uses the op \w*sort"):
        train(model="fm", keep_values=True).export(tmp_path / "model.onnx", format="onnx")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8", "int4"])
def test_a_dtype_rounds_as_in_an_export_which_keeps_the_values(folder, dtype, tmp_path):
    er.Model.load(folder).export(tmp_path / "small", dtype=dtype)
    check(small := er.Model.load(tmp_path / "small"), tmp_path)
    er.Model.load(folder).export(tmp_path / "model.onnx", format="onnx", dtype=dtype)
    np.testing.assert_allclose(run(tmp_path / "model.onnx", ROWS), small.predict(ROWS), atol=1e-5)


def test_values_are_stored_only_on_request_and_resuming_adds_them(tmp_path):
    def holds_text():
        return any(b"i17" in x.read_bytes() and b"i18" in x.read_bytes() for x in tmp_path.glob("run/*.safetensors"))

    model = train(out=tmp_path / "run")
    with pytest.raises(er.InvalidArgumentError, match="keep_values=True"):
        model.export(tmp_path / "model.onnx", format="onnx")
    assert not holds_text()
    assert not (tmp_path / "model.onnx").exists()
    train(out=tmp_path / "run", resume=True, keep_values=True)
    assert holds_text()
    np.testing.assert_array_equal(er.Model.load(tmp_path / "run").predict(ROWS), model.predict(ROWS))
    check(er.Model.load(tmp_path / "run"), tmp_path)


def test_values_are_read_only_when_needed_even_if_the_folder_has_gone(folder, tmp_path):
    model = er.Model.load(own := shutil.copytree(folder, tmp_path / "run"))
    shutil.rmtree(own)
    check(copy.deepcopy(model), tmp_path)

    (values,) = (x for x in shutil.copytree(folder, own).glob("*.safetensors") if b"values/" in x.read_bytes())
    values.write_bytes(bytes(values.stat().st_size))
    np.testing.assert_array_equal((damaged := er.Model.load(own)).predict(ROWS), model.predict(ROWS))
    with pytest.raises(er.InvalidArgumentError, match="checksum"):
        damaged.export(tmp_path / "model.onnx", format="onnx")


def test_numbers_alone_need_no_values_and_a_column_may_have_any_name(tmp_path):
    rows = [{"t0": row["price"], "t7": row["age"], "größe": 1.5, "label": row["label"]} for row in make_rows(600)]
    check(er.train(rows, epochs=1, model="lr"), tmp_path, rows)


def test_missing_values_as_training_wrote_them(tmp_path):
    cells = [(" ", "N/A", 0), ("x", "N/B", 1), ("y", "A/B", 1), ("x", "A", 0)]
    rows = [dict(zip(("kind", "path", "label"), row, strict=True)) for row in cells]
    check(er.train(rows * 50, multi={"path": "/"}, model="lr", keep_values=True), tmp_path, rows)


def test_refusals_leave_the_old_file(folder, tmp_path, monkeypatch):
    model = er.Model.load(folder)
    for name in "old.onnx", "clicks.csv":
        (tmp_path / name).write_text("old")
    monkeypatch.setattr(file, "MOST_BYTES", 1000)
    for name, options, cause in [
        ("old.onnx", {}, "2 GiB"),
        ("old.onnx", {"dtype": "int3"}, "int3"),
        ("old.onnx", {"format": "pmml"}, "pmml"),
        ("clicks.csv", {}, "only a file named"),
    ]:
        with pytest.raises(er.InvalidArgumentError, match=cause):
            model.export(tmp_path / name, **{"format": "onnx", **options})
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {"old.onnx": "old", "clicks.csv": "old"}


def test_the_command(folder, tmp_path):
    command = [sys.executable, "-m", "embedrock", "export", folder, tmp_path / "model.onnx", "--format", "onnx"]
    assert "float32 tables" in subprocess.check_output(command, text=True)
    np.testing.assert_allclose(run(tmp_path / "model.onnx", ROWS), er.Model.load(folder).predict(ROWS), atol=1e-5)
