import csv
import io
import json
import signal
import subprocess
import sys

import pytest
import sklearn.metrics
from click_logs import make_rows, to_csv, write

import embedrock as er
from embedrock.cli import main

COMMAND = [sys.executable, "-m", "embedrock"]
# A job in the background ignores SIGINT, and so would its children.
AT_A_TERMINAL = [
    sys.executable,
    "-c",
    "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    "runpy.run_module('embedrock', run_name='__main__')",
]


@pytest.fixture
def run(capsys, monkeypatch):
    """Run the command in this process, check its status, and return its standard output and error."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["embedrock", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        captured = capsys.readouterr()
        assert exit.value.code == status, captured.err
        return captured

    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    write(folder / "test.csv", make_rows(200, seed=1))
    er.train(write(folder / "train.csv", make_rows()), out=folder / "model", model="lr", epochs=2)
    write(folder / "broken.csv", (folder / "test.csv").read_text(encoding="utf-8") + "1,2\n")
    return folder


@pytest.fixture(autouse=True)
def _in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def test_train_evaluate_and_predict_agree(run, tmp_path):
    trained = run("train", "train.csv", "--test", "test.csv", "--out", tmp_path, "--epochs", 2, "--json")
    results = json.loads(trained.out)
    assert results["examples_per_second"] > 0
    assert "integer id" in trained.err
    assert "epoch  2" in trained.err
    assert json.loads(run("evaluate", tmp_path, "test.csv", "--json").out)["auc"] == results["test"]["auc"]
    assert f"AUC {results['test']['auc']:.4f}" in run("evaluate", tmp_path, "test.csv").out

    header, *lines = run("predict", tmp_path, "test.csv").out.splitlines()
    labels = [int(row["label"]) for row in make_rows(200, seed=1)]
    assert header == "probability"
    assert sklearn.metrics.roc_auc_score(labels, list(map(float, lines))) == pytest.approx(results["test"]["auc"])


def test_every_flag_reaches_the_run(run):
    flags = (
        "--label user_id --categorical price,label --ignore city --multi tags=| --min-count 1 --model dcnv2 --dim 3 "
        "--layers 5,4 --cross-layers 1 --dropout 0.1 --batch-norm --l2 0.5 --optimizer row-wise-adagrad "
        "--learning-rate 0.01 --table-rate 0.02 --linear-rate 0.03 --table-dtype float16 "
        "--batch-size 600 --patience 7 --epochs 1 --seed 9"
    )
    results = json.loads(run("train", "train.csv", "train.csv", "--valid", "test.csv", *flags.split(), "--json").out)
    assert list(results["settings"].values()) == [
        *("dcnv2", 3, "float16", [5, 4], 1, 0.1, True, 0.5),
        *("RowWiseAdagrad", 0.01, 0.02, 0.03, 600, 7, 1, 9, "classic", False, None, False),
    ]
    assert [column["kind"] for column in results["columns"]] == ["integer id", "category", "ignored", "list"]
    assert results["rows"] == {"train": 1200, "valid": 200, "test": 0}
    assert list(results["valid"]) == ["rmse"]


def test_the_recipe_follows_the_flags(run):
    train = "train", "train.csv", "--epochs", 1, "--layers", 2, "--json"
    plain, classic = run(*train, "--no-label-counts"), run(*train, "--l2", 0, "--optimizer", "SGD")
    assert [*json.loads(plain.out)["settings"].values()][-4:-2] == ["averaged", False]
    assert (plain.err.count("classic recipe"), classic.err.count("classic recipe")) == (0, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train absent.csv", "absent.csv does not exist"),
        ("train train.csv --test broken.csv", "broken.csv, line 202"),
        ("train train.csv --test test.csv broken.csv", "broken.csv would be trained on"),
        ("train --test test.csv broken.csv train.csv", "broken.csv would be trained on"),
        ("train --valid=test.csv broken.csv train.csv", "broken.csv would be trained on"),
        ("train train.csv --ignore city tags", "If it belongs to --ignore, join"),
        ("train train.csv --label=", "has no column ''"),
        ("train train.csv --positive \udcff", "UTF-8"),
        ("train train.csv --layers wide", "--layers"),
        ("train train.csv --epochs many", "--epochs"),
        ("train train.csv --device tpu", "device"),
        ("train train.csv --out test.csv", "is a file"),
        ("train train.csv --out .", "not a model's folder"),
        ("export model .", "not an export's folder: it holds broken.csv"),
        ("predict model broken.csv", "line 202"),
        ("predict train.csv model", "it is a file"),
        ("evaluate absent test.csv", "no such folder"),
        ("inspect .", "manifest.json is missing"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(run, arguments, message):
    out, err = run(*arguments.split(), status=2)
    assert out == ""
    assert message in err


def test_names_may_come_one_on_each_line(run):
    out, _ = run("train", "train.csv", "--ignore", "city\ntags", "--model", "lr", "--epochs", 1, "--json")
    assert [column["kind"] for column in json.loads(out)["columns"][2:]] == ["ignored", "ignored"]


def test_a_run_says_which_files_play_which_part(run):
    out, err = run("train", "--test", "test.csv", "train.csv", "--model", "lr", "--epochs", 1, "--json")
    assert "train  540 rows of train.csv\nvalid  60 rows held out from training\ntest   200 rows of test.csv\n" in err
    assert json.loads(out)["files"] == {"train": ["train.csv"], "valid": [], "test": ["test.csv"]}
    assert "not saved" in err
    assert "warning" not in err


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ("test.csv --test ./test.csv", "test.csv is also a training file"),
        ("./train.csv", "train.csv is given twice"),
        ("--dim 4", "--dim has no effect on --model lr"),
    ],
)
def test_what_would_mislead_is_warned_of(run, arguments, warning):
    assert f"warning: {warning}" in run("train", "train.csv", *arguments.split(), "--model", "lr", "--epochs", 1).err


def test_the_keys_of_json_output_stay(run):
    results = json.loads(run("inspect", "model", "--json").out)["model"]["results"]
    assert " ".join(results) == (
        "model files label rows valid test epochs best_epoch parameters examples_per_second seconds settings columns "
        "history warnings label_counts diagnostics"
    )
    assert " ".join(results["columns"][0]) == "name kind reason separator missing rare commonest table_rows"
    assert " ".join([*results["label"], *results["history"][0]]) == "name task positive epoch train valid"


def test_text_from_a_file_stays_text_in_the_terminal(run, tmp_path):
    name = "[red]:smile:\x1b[2J"
    path = write(tmp_path / "data.csv", [row | {name: "x"} for row in make_rows()])
    shown = [run("train", path, "--model", "lr", "--epochs", 1, "--out", tmp_path / "model").err]
    shown += [run("inspect", tmp_path / "model").out, run("train", path, "--label", "y", status=2).err]
    for text in shown:
        assert "[red]:smile:\\x1b[2J" in text
        assert "\x1b" not in text


def test_inspect_shows_a_model_and_an_engine_and_finds_damage(run, tmp_path):
    assert json.loads(run("inspect", "model", "--json").out)["model"]["settings"]["model"] == "lr"
    table = er.TableConfig("items", vocabulary_size=1000, dim=8, optimizer=er.optimizers.Adagrad())
    er.Embedding({"item": er.FeatureConfig(table)}).save(tmp_path)
    assert run("inspect", tmp_path).out.splitlines()[2].split()[:3] == ["items", "1,000", "8"]

    file = max(tmp_path.glob("*.safetensors"), key=lambda file: file.stat().st_size)
    file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    assert "checksum" in run("inspect", tmp_path, status=2).err


def test_the_demo_says_it_is_generated_and_shows_the_best_possible(run):
    out, err = run("demo", "--rows", 5000, "--json")
    results = json.loads(out)
    assert "made up" in err
    assert 0.6 < results["test"]["auc"] < results["best_possible_auc"] < 1


@pytest.mark.parametrize(("how", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_a_run_that_is_stopped_resumes(run, tmp_path, how, status):
    arguments = ["train", "train.csv", "--model", "lr", "--patience", "1000000", "--out", str(tmp_path)]
    with subprocess.Popen([*AT_A_TERMINAL, *arguments, "--epochs", "1000000"], stderr=subprocess.PIPE) as process:
        try:
            next(line for line in process.stderr if line.startswith(b"epoch  3"))
            process.send_signal(how)
            assert b"Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == status
    out, err = run(*arguments, "--resume", "--epochs", 3, "--json")
    assert json.loads(out)["epochs"] >= 3
    assert "epoch  1" not in err


def test_predict_reads_a_pipe(folder):
    arguments = [*COMMAND, "predict", "model", "/dev/stdin"]
    result = subprocess.run(arguments, input=(folder / "test.csv").read_bytes(), capture_output=True, check=True)
    assert list(map(float, result.stdout.split()[1:])) == er.Model.load("model").predict("test.csv").tolist()


def test_kept_columns_come_before_the_prediction_as_they_were_written(run, tmp_path):
    notes = ["007", ' a, "b"\nc ', "NA", "", "-5", "-x7", "@ann", "東京", "=1+1", "@SUM(A1)", "-2+3"]
    rows = [row | {"note, long": note} for row, note in zip(make_rows(len(notes)), notes, strict=True)]
    plain = run("predict", "model", write(tmp_path / "new", rows)).out.split()
    kept = run("predict", "model", tmp_path / "new", "--keep", 'USER_ID,"note, long"')
    header, *found = csv.reader(io.StringIO(kept.out))
    assert header == ["USER_ID", "note, long", "probability"]
    expected = [*notes[:-3], *("'" + formula for formula in notes[-3:])]
    assert found == [list(cells) for cells in zip([row["user_id"] for row in rows], expected, plain[1:], strict=True)]
    assert "take for formulas" in kept.err
    assert "--keep: test.csv has no column 'id'" in run("predict", "model", "test.csv", "--keep", "id", status=2).err


def test_every_command_takes_the_flags_for_files(run, tmp_path):
    text = to_csv(make_rows(200, seed=1), delimiter=":").split("\n", 1)[1]
    path = write(tmp_path / "odd", text.encode("cp850"))
    flags = ["--encoding", "cp850", "--separator", ":", "--no-header"]
    for command in "predict", "evaluate":
        assert run(command, "model", path, *flags).out == run(command, "model", "test.csv", "--header").out
    results = json.loads(run("train", path, *flags, "--label", "column1", "--epochs", 1, "--json").out)
    assert results["rows"]["train"] == 180


def test_a_dash_is_standard_input(run, tmp_path):
    def piped(*arguments, file):
        with open(file, "rb") as source:
            return subprocess.run([*COMMAND, *arguments], input=source.read(), capture_output=True, check=True).stdout

    piped("train", "-", "--out", tmp_path, "--model", "lr", "--epochs", "2", file="train.csv")
    assert piped("predict", tmp_path, "-", file="test.csv").decode() == run("predict", "model", "test.csv").out
