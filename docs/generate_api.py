"""Writes api.md from the public interface, and api-frameworks.md if those are installed: `python docs/generate_api.py`.

Tests check that the pages match the code.
"""

import dataclasses
import functools
import importlib.util
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main
from generate_ops import SECTION, signature

import embedrock as er
import embedrock.sklearn
import embedrock.torch
from embedrock.cli.commands import app

PAGE, FRAMEWORKS_PAGE = Path(__file__).with_name("api.md"), Path(__file__).with_name("api-frameworks.md")
FRAMEWORKS = "tensorflow", "keras", "jax"
INTRODUCTION = """\
<!-- Made by generate_api.py. Edit that or the docstrings, and run it. -->

# API reference

The public interface is this page, [that of the other frameworks](api-frameworks.md), [`er.risc` and
`er.raw_ops`](ops.md), the commands' `--json` output, and the [stored format](checkpoint-format.md). Programs written
against it keep working in later releases. Every other name is internal, and may change. Arguments after a `*` are
keyword-only.

The tests run every example. Each starts from `import numpy as np` and `import embedrock as er`, and for the torch
module `import torch, embedrock.torch`. A method's example continues from its class's."""
FRAMEWORKS_INTRODUCTION = """\
<!-- Made by generate_api.py. Edit that or the docstrings, and run it. -->

# API reference for TensorFlow, Keras and JAX

This continues the [API reference](api.md). Examples also import the framework, TensorFlow as `tf`, and its binding."""
ONLY_RETURNED = (er.Activations, er.Model, er.Program)  # their constructors are internal
SHARED_OPTIONS = {field.name for field in dataclasses.fields(er.optimizers.Optimizer)} - {"learning_rate"}
KERAS_HOOKS = {
    "compute_output_spec",
    "weights",
    "save_own_variables",
    "load_own_variables",
    "get_config",
    "from_config",
}
PROPERTIES = property | functools.cached_property
WIDTH = 120


def call_of(name: str, function: Any, hidden: set[str]) -> str:
    """Format the signature that `inspect` reports, as a block if it is too long for one line."""
    parameters = signature(function).parameters
    call = f"{name}{inspect.Signature([value for key, value in parameters.items() if key not in hidden])}"
    if len(call) <= WIDTH:
        return f"`{call}`"
    return f"```text\n{textwrap.fill(call, WIDTH, subsequent_indent='    ', break_on_hyphens=False)}\n```"


def as_markdown(docstring: str | None) -> Iterator[str]:
    """Yield a docstring's blocks: its text, and then each section as a title with a list, a paragraph or code."""
    text, *sections = SECTION.split(inspect.cleandoc(docstring or ""))
    yield text.rstrip()
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        body, *after = re.split(r"\n(?=\S)", indented, maxsplit=1)  # unindented text ends a section
        body = textwrap.dedent(body).strip("\n")
        yield f"**{title}**"
        if title == "Example":
            yield f"```pycon\n{body}\n```"
        elif title in ("Returns", "Yields"):
            yield re.sub(r"\n +", "\n", body)
        else:
            yield "\n".join(map(list_item, re.split(r"\n(?=\S)", body)))
        yield from (rest.rstrip() for rest in after)


def list_item(entry: str) -> str:
    names, _, meaning = " ".join(entry.split()).partition(": ")
    return f"- {', '.join(f'`{name}`' for name in names.split(', '))}: {meaning}"


def members(cls: type) -> dict[str, Any]:
    """Return the public methods and properties that `cls` defines, or inherits from a class of ours."""
    kinds = PROPERTIES | staticmethod | classmethod
    return {
        name: getattr(cls, name)
        for base in cls.__mro__
        if base.__module__.startswith("embedrock.")
        for name, value in vars(base).items()
        if not name.startswith("_")
        and name not in KERAS_HOOKS
        and (isinstance(value, kinds) or inspect.isfunction(value))
    }


def entry(name: str, value: Any) -> Iterator[str]:
    is_class = inspect.isclass(value)
    yield f"### `{name}`"
    is_built_in = is_class and issubclass(value, er.optimizers.Optimizer) and value is not er.optimizers.Optimizer
    if not (is_class and (issubclass(value, Exception) or inspect.isabstract(value) or value in ONLY_RETURNED)):
        yield call_of(name, value, SHARED_OPTIONS if is_built_in else set())
    yield from as_markdown(value.__doc__)
    if is_class and not is_built_in:
        for key, member in members(value).items():
            yield f"#### `{name}.{key}`"
            if not isinstance(member, PROPERTIES):
                yield call_of(key, member, {"self"})
            yield from as_markdown(member.__doc__)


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
            blocks.append("In the formulas, `w` is a row's parameters and `g` is its gradient.")
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                blocks += entry(name, value)
    blocks.append("## `embedrock.sklearn`")
    for name in embedrock.sklearn.__all__:
        blocks += (
            f"### `{name}(**options)`",
            str(inspect.getdoc(getattr(embedrock.sklearn, name))).partition("\nAttributes:")[0].strip(),
        )
    blocks += ["## Commands", "[The command line](command-line.md) explains them.", "\n".join(commands())]
    return "\n\n".join(filter(None, blocks)) + "\n"


def frameworks_page() -> str:
    blocks = [FRAMEWORKS_INTRODUCTION]
    for module in (importlib.import_module(f"embedrock.{name}") for name in FRAMEWORKS):
        blocks.append(f"## `{module.__name__}`")
        blocks += (block for name in module.__all__ for block in entry(name, getattr(module, name)))
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    if all(map(importlib.util.find_spec, FRAMEWORKS)):
        FRAMEWORKS_PAGE.write_text(frameworks_page(), encoding="utf-8")
