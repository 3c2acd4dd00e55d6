"""The forms that ids arrive in, and the form that activations leave in."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from embedrock.backends.protocol import Buffer

ArrayLike: TypeAlias = Any


@dataclass(frozen=True, eq=False)
class Ragged:
    """One feature's bags: bag `b` is `values[offsets[b]:offsets[b + 1]]`.

    `values` and `offsets` are int32 or int64. `weights`, one float32 for each value, default to 1.
    """

    values: ArrayLike
    offsets: ArrayLike
    weights: ArrayLike | None = None


@dataclass(frozen=True, eq=False)
class Batch:
    """The bags of several features in three flat arrays, feature after feature. This is the fastest form.

    With B examples, bag `b` of `keys[f]` is `values[offsets[f*B + b]:offsets[f*B + b + 1]]`.
    `offsets=None` says that every bag is one id.
    """

    keys: Sequence[str]
    values: ArrayLike
    offsets: ArrayLike | None
    weights: ArrayLike | None = None


AnyBatch: TypeAlias = Batch | Mapping[str, Ragged | ArrayLike]


@dataclass(frozen=True)
class Span:
    """Where a feature's activations lie in a row of all of them."""

    columns: slice
    shape: tuple[int, ...]


class Activations(Mapping[str, Buffer]):
    """The result of a lookup: each feature's `[batch, dim]`, as views of one `[batch, sum of dims]` `array`."""

    __slots__ = ("_array", "_spans")

    def __init__(self, array: Buffer, spans: Mapping[str, Span]) -> None:
        self._array, self._spans = array, spans

    @property
    def array(self) -> Buffer:
        """All features side by side, in the order given to `Embedding`."""
        return self._array

    def __getitem__(self, feature: str) -> Buffer:
        span = self._spans[feature]
        columns = self._array[:, span.columns]
        return columns if len(span.shape) == 1 else columns.reshape(len(columns), *span.shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._spans)

    def __len__(self) -> int:
        return len(self._spans)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name!r}: {[len(self._array), *span.shape]}" for name, span in self._spans.items())
        return f"Activations({{{shapes}}})"
