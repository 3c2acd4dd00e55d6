"""What a back end provides: whole operations over buffers that it owns. Sorting and threads stay inside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from embedrock.backends.quantized import Quantized
from embedrock.backends.rule import Rule
from embedrock.dtypes import DType

if TYPE_CHECKING:
    from embedrock.backends.dense import Dense

Buffer: TypeAlias = Any
"""An array in a back end's memory. A matrix's rows may lie any distance apart, but each is contiguous."""

Combiner: TypeAlias = Literal["sum", "mean", "sqrtn"]


class Format(NamedTuple):
    """All that kernels are specialised on about some `Bags`."""

    ids: DType
    offsets: DType | None
    weighted: bool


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
        return Format(self.ids.dtype, None if self.offsets is None else self.offsets.dtype, self.weights is not None)


@dataclass(frozen=True, eq=False)
class Table:
    """The parameters and then the slots, each `[rows, width]`, and the functions applied to a row."""

    arrays: tuple[Buffer, ...]
    rule: Rule | None = None
    """Its update. Without one the table is frozen, and an update only checks its ids."""
    transform: Rule | None = None
    """An elementwise function that a lookup applies to each row before combining."""
    number: int = 0
    """Where an update finds this table's learning rate and step count."""
    key: int = 0
    """The 63 bits that a rule's random numbers come from."""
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

    table: Table
    format: Format
    combiner: Combiner
    sequence_length: int = 0
    """If positive, nothing is combined: a bag's first rows stand side by side, followed by zeros."""
    drop_invalid: bool = False
    part: int = 0
    """Which of a call's `Bags` holds the feature, and which of their features it is."""
    position: int = 0
    matrix: int = 0
    """Which of a call's matrices has a row for each bag, and the first of the feature's columns there."""
    column: int = 0


class RejectedBags(Exception):
    """Offsets are out of order, or a route that does not drop invalid ids has one. No table has changed."""


class NotFinite(Exception):
    """An update that takes only finite gradients and weights met a NaN or an infinity. No table has changed."""


class Plan(Protocol):
    """A set of routes made ready to run. Each method raises `RejectedBags` rather than use a bad id."""

    def check(self, parts: Sequence[Bags]) -> None: ...

    def lookup(self, parts: Sequence[Bags], outs: Sequence[Buffer]) -> np.ndarray | None:
        """Fill `outs`. If ids were dropped, return how many on each route."""

    def update(self, parts: Sequence[Bags], gradients: Sequence[Buffer], rates: np.ndarray, counts: np.ndarray) -> None:
        """Sum each touched row's gradient and apply its table's rule once. `rates` is float32, `counts` int64."""


class Backend(Protocol):
    on_host: bool
    """Whether buffers are NumPy arrays. If so the back end is a `Host`, and if not a `devices.Device`."""

    @property
    def dense(self) -> Dense:
        """The operations that programs run on."""

    def available_memory(self) -> int: ...

    def footprint(self, rows: int, width: int, dtype: DType) -> int:
        """The bytes that `allocate` takes."""

    def allocate(self, rows: int, width: int, dtype: DType) -> Buffer:
        """A matrix of zeros, laid out for access to random rows."""

    def empty(self, rows: int, width: int, dtype: DType) -> Buffer:
        """A new contiguous matrix, for a result."""

    def zeros(self, rows: int, width: int, dtype: DType) -> Buffer:
        """As `empty`, for a result that is mostly zeros."""

    def upload(self, values: np.ndarray, destination: Buffer) -> None: ...

    def download(self, source: Buffer) -> np.ndarray:
        """A contiguous copy."""

    def rewrite(self, table: Table, rule: Rule, rows: range, learning_rate: float = 0.0, count: int = 0) -> None:
        """Apply `rule` to each of `rows`, with a gradient of zero. That is how tables are initialised."""

    def plan(self, routes: Sequence[Route], dtype: DType, *, update: bool) -> Plan:
        """Get ready for lookups or for updates, whose matrices have `dtype`."""


class Host(Backend, Protocol):
    """A back end that is `on_host`, where it costs nothing to wait for an answer."""

    def offsets_of(self, segment_ids: Buffer, count: int) -> Buffer:
        """The offsets of `count` bags, given each id's bag. It raises `RejectedBags` unless those ascend in range."""

    def counts_up(self, offsets: Buffer) -> bool:
        """Whether they are 0, 1, 2 and so on."""

    def all_finite(self, matrices: Sequence[Buffer]) -> bool:
        """Whether these float32 matrices are free of NaN and infinity."""
