"""Everything public says what it takes and returns, and has an example that runs.

An example runs in an empty working directory, with `np` and `er` defined, and for a binding also its framework and
`embedrock`. A method's or property's example continues from the names that its class's example defined.
"""

import dataclasses
import doctest
import functools
import importlib.util
import inspect
import re
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

import embedrock as er
import embedrock.torch
from embedrock.raw_ops import tpu_embedding
from embedrock.runtime import keys

MODULES = {
    "er": er,
    "er.initializers": er.initializers,
    "er.optimizers": er.optimizers,
    "er.risc": er.risc,
    "er.raw_ops": er.raw_ops,
    "embedrock.torch": embedrock.torch,
}
FRAMEWORKS = {"tensorflow": "tf", "keras": "keras", "jax": "jax"}
INSTALLED = list(filter(importlib.util.find_spec, FRAMEWORKS))
MODULES |= {f"embedrock.{name}": importlib.import_module(f"embedrock.{name}") for name in INSTALLED}
ONLY_RETURNED = (er.Activations, er.Model, er.Program, er.risc.Value)  # their constructors are internal
SHARED_OPTIONS = {field.name for field in dataclasses.fields(er.optimizers.Optimizer)}
TORCH_HOOKS = {"join_hook", "join_device", "join_process_group", "extra_repr"}
KERAS_HOOKS = {"compute_output_spec", "weights", "get_config", "from_config"}
KERAS_HOOKS |= {"save_own_variables", "load_own_variables"}
PROPERTIES = property | functools.cached_property
DOCTEST_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


class Public(NamedTuple):
    path: str
    value: Any
    owner: type | None = None


def members(cls):
    """Return the public methods and properties that `cls` defines, or inherits from an internal class of ours."""
    public = [getattr(module, name) for module in MODULES.values() for name in module.__all__]
    public_classes = set(filter(inspect.isclass, public))
    found = {}
    for base in reversed(cls.__mro__):
        if base is cls or (base.__module__.startswith("embedrock.") and base not in public_classes):
            found |= vars(base)
    kinds = PROPERTIES | staticmethod | classmethod
    return {
        name: getattr(cls, name)
        for name, value in found.items()
        if not name.startswith("_") and (isinstance(value, kinds) or inspect.isfunction(value))
    }


def everything_public():
    for prefix, module in MODULES.items():
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield Public(f"{prefix}.{name}", value)
            if inspect.isclass(value):
                yield from (Public(f"{prefix}.{name}.{key}", member, value) for key, member in members(value).items())


def is_built_in_optimizer(cls):
    return inspect.isclass(cls) and er.optimizers.Optimizer in cls.__mro__[1:]


def section(docstring, title):
    """Return the indented lines under `title:`, or "" if there are none."""
    found = re.search(rf"^{title}:\n((?:(?: +.*)?(?:\n|$))*)", docstring, re.MULTILINE)
    return found[1].rstrip() if found else ""


def described_arguments(docstring):
    entries = re.findall(r"^ {4}([*\w]+(?:, [*\w]+)*): ", section(docstring, "Args"), re.MULTILINE)
    return {name.lstrip("*") for entry in entries for name in entry.split(", ")}


def check_arguments(value, docstring):
    parameters = inspect.signature(value).parameters
    names, described = set(parameters) - {"self"}, described_arguments(docstring)
    optional = SHARED_OPTIONS if is_built_in_optimizer(value) else set()
    assert not names - optional - described, "Args: must name every parameter"
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        assert not described - names, "Args: names a parameter that does not exist"


def run_example(path, docstring, names):
    """Run the example of a docstring, starting from `names`, and return the names that it leaves defined."""
    example = doctest.DocTestParser().get_doctest(docstring, names, path, None, 0)
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=DOCTEST_FLAGS), []
    if runner.run(example, out=report.append, clear_globs=False).failed:
        pytest.fail("".join(report), pytrace=False)
    return example.globs


@pytest.fixture(autouse=True)
def _isolate(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tpu_embedding, "_configured", None)
    monkeypatch.setattr(keys, "_programs", dict(keys._programs))
    with torch.random.fork_rng(devices=[]):  # conftest.py restores the thread count
        yield


@pytest.mark.parametrize("public", list(everything_public()), ids=lambda public: public.path)
def test_a_public_name_is_explained_and_its_example_runs(public):
    path, value, owner = public
    name = path.rpartition(".")[2]
    if path.startswith("embedrock.keras.") and name in KERAS_HOOKS:
        assert hasattr(importlib.import_module("keras").Layer, name), "Keras has no such hook"
        return
    if owner and (name in TORCH_HOOKS or (is_built_in_optimizer(owner) and name in ("slots", "update"))):
        assert any(getattr(base, name).__doc__ for base in owner.__mro__ if name in vars(base)), "It has no docstring"
        return

    docstring = inspect.cleandoc(value.__doc__ or "")
    assert docstring, "It has no docstring"
    if inspect.isclass(value):
        if value not in ONLY_RETURNED and not issubclass(value, Exception):
            check_arguments(value, docstring)
    elif not isinstance(value, PROPERTIES):
        check_arguments(value, docstring)
        # The Load ops return nothing, but their released signatures have no annotations.
        if inspect.signature(value).return_annotation not in (None, "None") and not name.startswith("LoadTPUEmbedding"):
            assert section(docstring, "Returns") or section(docstring, "Yields"), "It has no Returns: or Yields:"
    assert ">>> " in section(docstring, "Example"), "It has no Example:"
    if "import tensorflow" in docstring:
        pytest.importorskip("tensorflow")

    names = {"__name__": "__main__", "np": np, "er": er}
    if path.startswith("embedrock.torch."):
        names |= {"torch": torch, "embedrock": embedrock}
    if (framework := path.split(".")[1]) in INSTALLED:
        names |= {FRAMEWORKS[framework]: importlib.import_module(framework), "embedrock": embedrock}
    if owner:
        names = run_example(f"the class of {path}", inspect.cleandoc(owner.__doc__ or ""), names)
    run_example(path, docstring, names)
