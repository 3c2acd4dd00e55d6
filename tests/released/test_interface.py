"""Programs written against a release keep working: the code offers all that `interface.txt` lists."""

import contextlib
import inspect
import io
import json
import re
import sys
from pathlib import Path

import pytest
import typer.main

import embedrock as er
import embedrock.torch
from embedrock.cli import main
from embedrock.cli.commands import app

HERE = Path(__file__).parent
MODULES = {
    "er": er,
    **{f"er.{name}": getattr(er, name) for name in ("initializers", "optimizers", "risc", "raw_ops")},
    "embedrock.torch": embedrock.torch,
}
ONLY_RETURNED = (er.Activations, er.Model, er.Program, er.risc.Value)  # their constructors are internal


def released():
    lines = (line.split() for line in (HERE / "interface.txt").read_text().splitlines() if not line.startswith("#"))
    return {name: set(facts) for name, *facts in filter(None, lines)}


def arguments_of(function):
    """Each argument as `name`, `name=default` if it has one, and `3:name` if it can be passed third."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    for position, parameter in enumerate(parameters, 1):
        place = f"{position}:" if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else ""
        yield place + str(parameter.replace(annotation=parameter.empty)).replace(" ", "")


def members_of(name, value):
    yield from ((f"{name}.{key}", ()) for key in inspect.get_annotations(value))
    for key, member in inspect.getmembers(value):
        is_ours = str(getattr(getattr(member, "fget", member), "__module__", "")).startswith("embedrock")
        if is_ours and not key.startswith("_"):
            yield f"{name}.{key}", arguments_of(member) if inspect.isroutine(member) else ()


def python_names():
    for title, module in MODULES.items():
        for key in module.__all__:
            name, value = f"{title}.{key}", getattr(module, key)
            is_opaque = inspect.isclass(value) and (issubclass(value, Exception) or value in ONLY_RETURNED)
            yield name, arguments_of(value) if callable(value) and not is_opaque else ()
            yield from members_of(name, value) if inspect.isclass(value) else ()


def flags():
    group = typer.main.get_command(app)
    for name, command in ({"": group} | group.commands).items():
        positions = [each.metavar for each in command.params if each.param_type_name == "argument"]
        words = [word for each in command.params if each.param_type_name == "option" for word in each.opts]
        yield f"flags:{name}", [*(f"{place}:{word}" for place, word in enumerate(positions, 1)), *words]


def train_options(rows):
    """`er.train` takes them as `**options`, and lists them when it meets one that it does not know."""
    with pytest.raises(er.InvalidArgumentError, match="There is no option") as refusal:
        er.train(rows, unheard_of=1)
    yield "options:er.train", re.findall(r"\w+", str(refusal.value).partition("There are")[2])


def keys_of(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, path)}
    if not isinstance(value, dict) or path.endswith("unseen."):  # whose keys are the user's columns
        return {path.rstrip(".")}
    return {key for name, item in value.items() for key in keys_of(item, f"{path}{name}.")}


def json_keys(rows, folder):
    binary, numeric, small = folder / "binary", folder / "numeric", ["--model", "lr", "--epochs", "1"]
    commands = {
        "train": ["train", rows, "--test", rows, "--out", binary, *small],
        "train-regression": ["train", rows, "--test", rows, "--out", numeric, "--label", "spend", *small],
        "evaluate": ["evaluate", binary, rows],
        "evaluate-regression": ["evaluate", numeric, rows],
        "inspect": ["inspect", binary],
        "demo": ["demo", "--rows", "1000"],
    }
    for name, words in commands.items():
        with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
            patch.setattr(sys, "argv", ["embedrock", *map(str, words), "--json"])
            with pytest.raises(SystemExit, match="0"):
                main()
        yield f"json:{name}", sorted(keys_of(json.loads(output.getvalue())))


def interface(folder):
    rows = HERE / "0.1.0" / "files" / "rows.csv"
    entries = *python_names(), *flags(), *train_options(rows), *json_keys(rows, folder)
    return {name: list(facts) for name, facts in entries}


def breaks(old, new):
    """What went missing, and any argument that a released call would now lack."""
    for name, facts in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        for fact in facts:
            if not any(re.fullmatch(rf"(\d+:)?{re.escape(fact)}(=.*)?", other) for other in new[name]):
                yield f"{name} has lost {fact}"
        for fact in set(new[name]) - facts:
            if ":" not in name and re.fullmatch(r"(\d+:)?\w+", fact) and fact.rpartition(":")[2] not in facts:
                yield f"{name} now needs {fact}"


def test_all_that_was_released_is_still_offered(tmp_path):
    assert list(breaks(released(), interface(tmp_path))) == []


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ({"f": ["1:x=0", "2:y=1", "z=2"], "g": []}, []),
        ({}, ["f is gone"]),
        ({"f": ["1:x", "y=10"]}, ["f has lost y=1"]),
        ({"f": ["x", "y=1"]}, ["f has lost 1:x", "f now needs x"]),
        ({"f": ["1:x", "y=1", "z"]}, ["f now needs z"]),
    ],
)
def test_a_loss_is_noticed_and_a_gain_is_not(new, expected):
    assert list(breaks({"f": {"1:x", "y=1"}}, new)) == expected
