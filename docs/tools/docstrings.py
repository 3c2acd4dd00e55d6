"""A Griffe extension that prepares the docstrings for mkdocstrings.

Griffe reads the source without running it, so the site builds without any framework. But factories make many ops and
scikit-learn's keywords, so the modules that need no framework are also imported for their signatures and docstrings.
"""

import inspect
import re
from typing import Any

import griffe

import embedrock as er
import embedrock.sklearn

IMPORTED = {"": er, "sklearn": embedrock.sklearn}
IMPORTED |= {name: getattr(er, name) for name in ("initializers", "optimizers", "risc", "raw_ops")}
ONLY_READ = "torch", "tensorflow", "keras", "jax"
ONLY_RETURNED = er.Activations, er.Model, er.Program, er.risc.Value  # their constructors are internal
SECTION = re.compile(r"\n+(?=(?:Args|Attributes|Returns|Yields|Raises|Example):\n)")


class PublicInterface(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, loader: griffe.GriffeLoader, **_: Any) -> None:
        modules = {path: final(pkg[path]) if path else pkg for path in (*IMPORTED, *ONLY_READ)}
        for path, live in IMPORTED.items():
            describe_module(modules[path], live)
        for module in modules.values():
            module.docstring = None  # the page introduces it
            for name in module.exports:
                tidy(final(module[str(name)]), loader)


def final(member: Any) -> Any:
    return member.final_target if member.is_alias else member


def describe_module(module: griffe.Module, live: Any) -> None:
    module.exports = list(live.__all__)
    for name in live.__all__:
        if inspect.isclass(value := getattr(live, name)):
            describe_class(final(module[name]), value)
        elif callable(value):
            replace(module, describe_function(name, value))


def describe_class(cls: griffe.Class, live: type) -> None:
    for name, value in vars(live).items():
        if inspect.isfunction(value) and not name.startswith("_"):
            replace(cls, describe_function(name, value))
    cls.members.pop("__init__", None)
    if live not in ONLY_RETURNED and not issubclass(live, Exception):
        replace(cls, griffe.Function("__init__", parameters=parameters_of(live), lineno=0))


def describe_function(name: str, function: Any) -> griffe.Function:
    described = griffe.Function(name, parameters=parameters_of(function), lineno=function.__code__.co_firstlineno)
    described.docstring = griffe.Docstring(function.__doc__, parent=described) if function.__doc__ else None
    return described


def parameters_of(function: Any) -> griffe.Parameters:
    parameters = griffe.Parameters()
    for x in inspect.signature(function).parameters.values():
        default = None if x.default is x.empty else getattr(x.default, "__name__", repr(x.default))
        parameters.add(griffe.Parameter(x.name, kind=griffe.ParameterKind[x.kind.name.lower()], default=default))
    return parameters


def replace(owner: griffe.Object, member: griffe.Function) -> None:
    owner.members.pop(member.name, None)
    owner.set_member(member.name, member)


def tidy(item: Any, loader: griffe.GriffeLoader) -> None:
    """Drop annotations, which name internal types, and put docstrings in the form that Griffe parses."""
    if docstring := item.docstring:
        text = re.sub(r"(?m)^Example:$", "Examples:", SECTION.sub("\n\n", docstring.value))
        docstring.value = re.sub(r"(?m)^(Returns|Yields):\n +", r"**\1:** ", text)  # as prose, which may have a colon
        docstring.parser, docstring.parser_options = loader.docstring_parser, loader.docstring_options
    if item.is_function:
        item.returns = None
        for parameter in item.parameters:
            parameter.annotation = None
    elif item.is_attribute:
        item.annotation = item.value = None
    elif item.is_class:
        for member in item.all_members.values():
            tidy(final(member), loader)
