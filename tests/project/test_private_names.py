"""Part of `make lint`: ruff refuses `other._name`, but not `from other import _name`."""

import ast
from pathlib import Path

import embedrock


def test_no_module_imports_a_private_name_of_another():
    found = [
        f"{path}:{node.lineno}: {alias.name}"
        for path in Path(embedrock.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("embedrock"))
        for alias in node.names
        if alias.name.startswith("_") and not alias.name.endswith("__")
    ]
    assert not found
