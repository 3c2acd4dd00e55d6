"""Writes api.md from the public interface: `python docs/generate_api.py`.

A test holds the page to the code, so no public name, argument, default or flag can change unnoticed.
"""

import dataclasses
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main
from generate_ops import signature

import embedrock as er
import embedrock.torch
from embedrock.cli.commands import app

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
<!-- Made by generate_api.py. Edit that or the docstrings, and run it. -->

# API reference

The public interface is this page, [`er.risc` and `er.raw_ops`](ops.md), the commands' `--json` output, and the
[stored format](checkpoint-format.md). Programs written against it keep working in later releases. Every other name is
internal, and may change. Arguments after a `*` are keyword-only."""
ONLY_RETURNED = (er.Activations, er.Model, er.Program)  # their constructors are internal
SHARED_OPTIONS = {field.name for field in dataclasses.fields(er.optimizers.Optimizer)} - {"learning_rate"}


def call_of(name: str, function: Any, hidden: set[str]) -> str:
    parameters = signature(function).parameters
    return f"{name}{inspect.Signature([value for key, value in parameters.items() if key not in hidden])}"


def member(name: str, value: Any) -> str:
    shown = name if isinstance(value, property) else call_of(name, getattr(value, "__func__", value), {"self", "cls"})
    return f"- `{shown}`" + (f": {' '.join(value.__doc__.split())}" if value.__doc__ else "")


def entry(name: str, value: Any) -> Iterator[str]:
    is_class = inspect.isclass(value)
    yield f"### `{name}`"
    is_built_in = is_class and issubclass(value, er.optimizers.Optimizer) and value is not er.optimizers.Optimizer
    if not (is_class and (issubclass(value, Exception) or inspect.isabstract(value) or value in ONLY_RETURNED)):
        yield f"`{call_of(name, value, SHARED_OPTIONS if is_built_in else set())}`"
    yield inspect.getdoc(value) or ""
    if is_class and not is_built_in:
        kinds = property | staticmethod | classmethod
        members = {key: x for key, x in vars(value).items() if isinstance(x, kinds) or inspect.isfunction(x)}
        yield "\n".join(member(key, x) for key, x in members.items() if not key.startswith("_"))


def commands() -> Iterator[str]:
    for name, command in typer.main.get_command(app).commands.items():
        words = [each.opts[0] if each.opts[0].startswith("-") else each.metavar for each in command.params]
        yield f"- `embedrock {name}`: {' '.join(f'`{word}`' for word in words)}"


def page() -> str:
    modules = {"er": er, "er.initializers": er.initializers, "er.optimizers": er.optimizers}
    blocks = [INTRODUCTION]
    for title, module in (modules | {"embedrock.torch": embedrock.torch}).items():
        blocks.append(f"## `{title}`")
        if module is er.optimizers:
            blocks.append("Each optimizer also takes the keywords of `Optimizer`.")
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                blocks += entry(name, value)
    blocks += ["## Commands", "[The command line](command-line.md) explains them.", "\n".join(commands())]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
