"""The traced update of one row, which back ends inline into their kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from embedrock.dtypes import COMPLEX, DType, float32, int64
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Constant, Graph, Tensor, TensorType, Value
from embedrock.risc.ops.elementwise import Cast, Elementwise, Select
from embedrock.risc.ops.structure import Broadcast, Reduce, Reshape
from embedrock.risc.tracing import trace

T = TypeVar("T")
_ROW_OPS = (Elementwise, Select, Cast, Constant, Broadcast, Reshape, Reduce)


class RuleInputs(NamedTuple, Generic[T]):
    """The values that a rule may read. Those that it ignores cost nothing."""

    learning_rate: T
    count: T  # type: ignore[assignment]
    """The table's steps so far, this one included, as a float32."""
    key: T
    row: T
    column: T
    """The column numbers: 0, 1, 2 and so on along the row."""
    gradient: T
    arrays: tuple[T, ...]
    """The row's parameters, then its slots."""

    def flatten(self) -> tuple[T, ...]:
        return (*self[:-1], *self.arrays)


@dataclass(frozen=True)
class Rule:
    """A graph that computes a row's new parameters and slots.

    Each value in it is either *wide* (one number a column) or a single number.

    Rules that compute the same thing are equal, so that they share a kernel.
    """

    graph: Graph = field(compare=False)
    every_row: bool
    """Whether an update also visits the rows that are not in the batch, with a gradient of zero."""
    structure: tuple[Any, ...] = field(repr=False)

    @property
    def inputs(self) -> RuleInputs[Value]:
        return _name(self.graph.inputs)

    @property
    def dim(self) -> int:
        return self.inputs.gradient.size

    @staticmethod
    def trace(
        function: Callable[[RuleInputs[Value]], Sequence[Tensor]],
        widths: Sequence[int],
        dtype: DType = float32,
        *,
        every_row: bool = False,
    ) -> Rule:
        """Trace `function` into a rule, or raise if it cannot run on a row.

        `widths` are those of the parameters and of each slot.
        """
        dim = widths[0]
        number, index = TensorType(float32, ()), TensorType(int64, ())
        arrays = tuple(TensorType(dtype, (width,)) for width in widths)
        types = RuleInputs(number, number, index, index, TensorType(int64, (dim,)), arrays[0], arrays)
        graph = trace(lambda *values: function(_name(values)), *types.flatten())
        for value, op in graph.nodes:
            if not isinstance(op, _ROW_OPS):
                raise InvalidArgumentError(
                    f"{op.name} cannot run inside a row update. Use elementwise functions, er.risc.where, "
                    "and sum, mean, max or min over the row."
                )
            if value.dtype in COMPLEX:
                raise InvalidArgumentError("It makes a complex value, which a row update cannot hold.")
            if value.shape not in ((), (1,), (dim,)):
                raise InvalidArgumentError(
                    f"It makes a value of shape {list(value.shape)}, but in a row update each is a row, [{dim}], "
                    "or one number."
                )
        return Rule(graph, every_row, graph.structure)


def _name(values: Sequence[Value]) -> RuleInputs[Value]:
    learning_rate, count, key, row, column, gradient, *arrays = values
    return RuleInputs(learning_rate, count, key, row, column, gradient, tuple(arrays))
