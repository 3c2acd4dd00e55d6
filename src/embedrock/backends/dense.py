"""The half of a back end that runs programs."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from embedrock.backends.protocol import Buffer
from embedrock.risc.graph import Graph


class Executable(Protocol):
    """A graph made ready to run. Several threads may call it at once."""

    def __call__(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        """Update the variables, and return the other outputs as new arrays. If it raises, no variable has changed.

        The arguments have the graph's input types and any strides. A variable shares memory with no other argument.
        """

    def describe(self) -> list[str]:
        """The steps, as lines for a person to read."""


class Dense(Protocol):
    def compile(self, graph: Graph, updates: Mapping[int, int]) -> Executable:
        """`updates` maps the number of an output to that of the input, its variable, which it is to overwrite."""
