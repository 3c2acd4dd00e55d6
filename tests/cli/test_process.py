"""The command as a process of its own: signals, redirections, encodings and imports."""

import os
import signal
import subprocess
import sys

import pytest
from click_logs import make_rows, write

TRAIN = ["train", "train.csv", "--model", "lr", "--epochs", "1"]
ENDLESS = [*TRAIN[:-1], "1000000", "--patience", "1000000"]


def command(*words, before=""):
    """Run `before` and then the command, with the signals that a terminal gives, whatever the tests were given."""
    script = f"""
import atexit, os, runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
{before}
runpy.run_module("embedrock", run_name="__main__")
"""
    return [sys.executable, "-c", script, *words]


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    write(tmp_path / "train.csv", [row | {"都市": row["city"]} for row in make_rows()])
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("before", "signals"),
    [
        ("", [signal.SIGTERM]),
        ("", [signal.SIGHUP]),
        ("signal.signal(signal.SIGHUP, signal.SIG_IGN)", [signal.SIGHUP, signal.SIGTERM]),  # as nohup does
    ],
)
def test_a_signal_ends_a_run_as_ctrl_c_does(before, signals):
    with subprocess.Popen(command(*ENDLESS, before=before), stderr=subprocess.PIPE) as process:
        try:
            for number in signals:
                for _ in range(3):
                    next(line for line in process.stderr if line.startswith(b"epoch"))
                process.send_signal(number)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert errors.endswith(b"Interrupted.\n")
    assert process.returncode == 128 + signals[-1]
    assert os.listdir("temporary") == []


@pytest.mark.parametrize("module", ["numpy", "datetime", "typer", "pyarrow", "llvmlite"])
def test_ctrl_c_during_an_import_prints_no_traceback(module):
    before = f"sys.addaudithook(lambda e, x: e == 'import' and x[0] == {module!r} and signal.raise_signal(2))"
    result = subprocess.run(command(*TRAIN, before=before), capture_output=True)
    assert b"Traceback" not in result.stderr
    assert result.returncode == 130


@pytest.mark.parametrize(("name", "status"), [("progress.txt", 0), ("report.html", 2)])
def test_the_output_may_go_into_the_models_folder(name, status):
    os.mkdir("out")
    with open(f"out/{name}", "w") as file:
        assert subprocess.run(command(*TRAIN, "--out", "out"), stdout=file).returncode == status


def test_a_latin_1_terminal_gets_escapes(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    for words in ([*TRAIN, "--out", "out"], ["inspect", "out"]):
        result = subprocess.run(command(*words), capture_output=True, check=True)
        assert rb"\u90fd\u5e02" in result.stdout + result.stderr


def test_a_linear_model_imports_nothing_that_it_does_not_need():
    before = "atexit.register(lambda: print(*sys.modules))"
    for words in ([*TRAIN, "--out", "out"], ["predict", "out", "train.csv"]):
        modules = subprocess.check_output(command(*words, before=before), text=True).split()
        assert "pyarrow" in modules
        assert not {"pandas", "matplotlib", "scipy", "google.protobuf", "torch"} & set(modules)
