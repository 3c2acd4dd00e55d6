"""What a back end provides: whole operations over buffers that it owns. Sorting and threads stay inside it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from embedrock.backends.quantized import Quantized
from embedrock.backends.rule import Rule
from embedrock.dtypes import DType
from embedrock.risc.graph import Graph

Buffer: TypeAlias = Any
"""An array in a back end's memory. A matrix's rows may lie any distance apart, but each is contiguous."""

Scalar: TypeAlias = Any
"""A float, or a device's tensor of one number, which stays there because reading it would wait for the device."""

Combiner: TypeAlias = Literal["sum", "mean", "sqrtn"]
InvalidIds: TypeAlias = Literal["raise", "drop", "zero"]
NO_PADDING = -1


class Format(NamedTuple):
    """The dtypes of some `Bags`, and whether they have weights. Kernels are compiled for one format."""

    ids: DType
    offsets: DType | None
    weighted: bool


_format = functools.cache(Format)  # every call asks for one, and finding it is quicker than making it


class Bags(NamedTuple):
    """`size` bags for each of one or more features, feature after feature, in contiguous vectors.

    Without `offsets` a bag is one id. With them, the first is 0 and the last is `len(ids)`; the back end checks
    those between, and the ids. `weights` are float32.
    """

    size: int
    ids: Buffer
    offsets: Buffer | None
    weights: Buffer | None

    @property
    def format(self) -> Format:
        return _format(self.ids.dtype, None if self.offsets is None else self.offsets.dtype, self.weights is not None)


@dataclass(frozen=True, eq=False)
class TableBuffers:
    """A table as a back end sees it: its parameters and then its slots, each `[rows, width]`, and its row functions."""

    arrays: tuple[Buffer, ...]
    rule: Rule | None = None
    """The optimizer's update of a row. Without one the table is frozen, and an update only checks its ids."""
    transform: Rule | None = None
    """An elementwise function that a lookup applies to each row before combining."""
    number: int = 0
    """The table's index in the learning rates and step counts of an update."""
    key: int = 0
    """The 63-bit seed of the random numbers that its rules draw."""
    quantized: Quantized | None = None
    """If set, the one array holds rows of bytes in this format, which only a back end on the host looks up."""

    @property
    def rows(self) -> int:
        return int(self.arrays[0].shape[0])

    @property
    def dim(self) -> int:
        return self.quantized.dim if self.quantized else int(self.arrays[0].shape[1])


@dataclass(frozen=True)
class Route:
    """Ties a feature's bags to its table, and to the columns that hold its activations or their gradients."""

    table: TableBuffers
    format: Format
    combiner: Combiner
    sequence_length: int = 0
    """If positive, nothing is combined: a bag's first rows stand side by side, followed by zeros."""
    invalid_ids: InvalidIds = "raise"
    """Both "drop" and "zero" leave such ids out. With "zero" they keep their places in a sequence."""
    padding: int = NO_PADDING
    """A valid id that is left out as by "zero", without being counted."""
    part: int = 0
    """Which of a call's `Bags` holds the feature, and which of their features it is."""
    position: int = 0
    matrix: int = 0
    """Which of a call's matrices has a row for each bag, and the first of the feature's columns there."""
    column: int = 0
    feature: int = 0
    """The number under which a device counts its invalid ids. Each of an engine's features has its own."""

    @property
    def columns(self) -> slice:
        return slice(self.column, self.column + max(self.sequence_length, 1) * self.table.dim)


class RejectedBags(Exception):
    """Offsets are out of order, or a route that does not drop invalid ids has one. No table has changed."""


class NotFinite(Exception):
    """An update that takes only finite gradients and weights met a NaN or an infinity. No table has changed."""


class Plan(Protocol):
    """A set of routes made ready to run. Each method raises `RejectedBags` rather than use a bad id."""

    @property
    def updates(self) -> int:
        """How many updates have begun to change the tables. It tells whether one that was interrupted had."""

    def check(self, parts: Sequence[Bags]) -> None: ...

    def lookup(self, parts: Sequence[Bags], outs: Sequence[Buffer]) -> np.ndarray | None:
        """Fill `outs`. If ids were dropped, return how many on each route."""

    def update(self, parts: Sequence[Bags], gradients: Sequence[Buffer], rates: np.ndarray, counts: np.ndarray) -> None:
        """Sum each touched row's gradient and apply its table's rule once. `rates` is float32, `counts` int64."""

    def gradient_norm(self, parts: Sequence[Bags], gradients: Sequence[Buffer], order: float) -> Scalar:
        """Compute the norm of all the row gradients that `update` would apply. The ids must be checked already."""

    def weight_gradients(self, parts: Sequence[Bags], gradient: Buffer) -> list[Buffer | None]:
        """Compute the gradient of each part's weights from that of a lookup's one matrix. Only for the host."""


class Executable(Protocol):
    """A compiled graph. Several threads may call it at once."""

    def __call__(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        """Update the variables, and return the other outputs as new arrays. If it raises, no variable has changed.

        The arguments have the graph's input types and any strides. A variable shares memory with no other argument.
        """

    def describe(self) -> list[str]:
        """List the steps, as lines for a person to read."""


class Dense(Protocol):
    """The half of a back end that runs programs."""

    def compile(self, graph: Graph, updates: Mapping[int, int]) -> Executable:
        """Compile `graph`. `updates` maps the number of an output to that of the input which it overwrites."""


class Backend(Protocol):
    on_host: bool
    """Whether buffers are NumPy arrays. If so the back end is a `Host`, and if not a `devices.Device`."""

    @property
    def dense(self) -> Dense: ...

    def available_memory(self) -> int: ...

    def footprint(self, rows: int, width: int, dtype: DType) -> int:
        """Return the number of bytes that `allocate` would take."""

    def allocate(self, rows: int, width: int, dtype: DType) -> Buffer:
        """Return a matrix of zeros, laid out for access to random rows."""

    def empty(self, rows: int, width: int, dtype: DType) -> Buffer:
        """Return an uninitialised contiguous matrix, for a result."""

    def zeros(self, rows: int, width: int, dtype: DType) -> Buffer:
        """Return a contiguous matrix of zeros, for a result that is mostly zeros."""

    def scaled(self, gradient: Buffer, factor: Scalar) -> Buffer:
        """Multiply a gradient by a factor. The result may be good only for this back end's update plans."""

    def upload(self, values: np.ndarray, destination: Buffer) -> None: ...

    def download(self, source: Buffer) -> np.ndarray:
        """Return a contiguous copy on the host."""

    def rewrite(self, table: TableBuffers, rule: Rule, rows: range, learning_rate: float = 0.0, count: int = 0) -> None:
        """Apply `rule` to each of `rows`, with a gradient of zero. That is how tables are initialised."""

    def plan(self, routes: Sequence[Route], dtype: DType, *, update: bool) -> Plan:
        """Compile these routes for lookups or for updates, whose matrices have `dtype`."""

    def all_finite(self, matrices: Sequence[Buffer]) -> bool:
        """Return whether these float32 matrices are free of NaN and infinity. It waits for a device."""

    def without_verdicts(self) -> AbstractContextManager[None]:
        """Inside this block, a device's plans do not wait for their check of the ids, and so raise and count nothing.

        It is for batches that are checked elsewhere. A bad one still changes no table, but leaves a result unwritten.
        """


class Host(Backend, Protocol):
    """A back end that is `on_host`, where it costs nothing to wait for an answer."""

    def offsets_of(self, segment_ids: Buffer, count: int) -> Buffer:
        """Compute the offsets of `count` bags from each id's bag. Raise `RejectedBags` unless they ascend in range."""

    def counts_up(self, offsets: Buffer) -> bool:
        """Return whether the offsets are 0, 1, 2 and so on."""


def split(vector: Buffer, lengths: Sequence[int]) -> list[Buffer]:
    """Cut a vector into consecutive views of these lengths, in a fifth of the time of `np.split`."""
    end = 0
    return [vector[end : (end := end + length)] for length in lengths]
