"""Nested lists, tuples and dicts of arrays, taken apart and put together again."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tree:
    """The structure of nested containers, without their leaves. `kind` is the container's class, or None at a leaf."""

    kind: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple["Tree", ...] = ()

    def fill(self, leaves: Iterable[Any]) -> Any:
        """Rebuild the containers, with `leaves` in the places that `flatten` took them from."""
        leaves = iter(leaves)  # the children share this iterator
        if self.kind is None:
            return next(leaves)
        if self.kind is type(None):
            return None
        items = [child.fill(leaves) for child in self.children]
        if self.kind is dict:
            return dict(zip(self.keys, items, strict=True))
        return self.kind(*items) if hasattr(self.kind, "_fields") else self.kind(items)


_LEAF = Tree()


def flatten(nested: Any) -> tuple[list[Any], Tree]:
    """Return the leaves, depth first and in a dict's own order, and the structure. None holds no leaf."""
    leaves: list[Any] = []
    return leaves, _visit(leaves, nested)


def _visit(leaves: list[Any], node: Any) -> Tree:
    # This is not nested in `flatten`: a recursive closure is a reference cycle, which would keep the leaves alive.
    if isinstance(node, dict):
        return Tree(dict, tuple(node), tuple([_visit(leaves, child) for child in node.values()]))
    if isinstance(node, list | tuple):
        return Tree(type(node), (), tuple([_visit(leaves, child) for child in node]))
    if node is None:
        return Tree(type(None))
    leaves.append(node)
    return _LEAF
