"""The forms of a batch of ids, and the result of looking one up."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from embedrock.backends.protocol import Buffer

ArrayLike: TypeAlias = Any


class _Movable:
    """The methods by which torch's `DataLoader`, Lightning and their like move a batch."""

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move each torch tensor, as `Tensor.to` does. Other arrays stay as they are.

        Args:
            *args, **kwargs: The device, and options such as `non_blocking=True`.
        Returns:
            A new batch.
        Example:
            >>> import torch
            >>> er.Ragged(torch.tensor([4]), torch.tensor([0, 1])).to("meta").values.device
            device(type='meta')
        """
        return self._each("to", *args, **kwargs)

    def pin_memory(self) -> Self:
        """Copy each torch tensor to pinned memory. A `DataLoader` with `pin_memory=True` calls this.

        Returns:
            A new batch.
        Example:
            >>> er.Ragged([4], [0, 1]).pin_memory().values
            [4]
        """
        return self._each("pin_memory")

    def _each(self, method: str, *args: Any, **kwargs: Any) -> Self:
        moved = {name: getattr(x, method)(*args, **kwargs) for name, x in vars(self).items() if hasattr(x, method)}
        return dataclasses.replace(self, **moved)  # type: ignore[type-var]


@dataclass(frozen=True, eq=False)
class Ragged(_Movable):
    """Holds one feature's bags of ids. Bag `b` is `values[offsets[b]:offsets[b + 1]]`.

    The arrays are checked when the batch is used.

    Args:
        values: The ids of all bags, as int32 or int64.
        offsets: Where each bag starts, and then `len(values)`, as int32 or int64.
        weights: A float32 for each id. By default all are 1.
    Example:
        >>> ones = er.initializers.Constant(1)
        >>> table = er.TableConfig("t", vocabulary_size=10, dim=1, combiner="sum", initializer=ones)
        >>> bags = er.Ragged([4, 2, 7], [0, 2, 2, 3], [0.5, 1.0, 3.0])
        >>> er.Embedding({"x": er.FeatureConfig(table)}).lookup({"x": bags})["x"].tolist()
        [[1.5], [0.0], [3.0]]
    """

    values: ArrayLike
    offsets: ArrayLike
    weights: ArrayLike | None = None


@dataclass(frozen=True, eq=False)
class Batch(_Movable):
    """Holds the bags of several features in flat arrays, feature after feature. This is the fastest form of a batch.

    With B examples, bag `b` of `keys[f]` is `values[offsets[f*B + b]:offsets[f*B + b + 1]]`. The arrays are checked
    when the batch is used.

    Args:
        keys: The names of the features.
        values: The ids of all bags, as int32 or int64.
        offsets: Where each bag starts, and then `len(values)`. None says that every bag is one id.
        weights: A float32 for each id. By default all are 1.
    Example:
        >>> feature = er.FeatureConfig(er.TableConfig("items", vocabulary_size=1000, dim=16))
        >>> engine = er.Embedding({"clicked": feature, "shown": feature})
        >>> engine.lookup(er.Batch(["clicked", "shown"], [5, 6, 7, 8, 9], [0, 3, 3, 4, 5]))
        Activations({'clicked': [2, 16], 'shown': [2, 16]})
    """

    keys: Sequence[str]
    values: ArrayLike
    offsets: ArrayLike | None
    weights: ArrayLike | None = None


AnyBatch: TypeAlias = Batch | Mapping[str, Ragged | ArrayLike]


def arrays_of(x: Any) -> tuple[Any, Any, Any]:
    """Return the ids, offsets and weights of a Batch, or of a dict's feature."""
    return (x.values, x.offsets, x.weights) if isinstance(x, (Batch, Ragged)) else (x, None, None)


@dataclass(frozen=True)
class Span:
    """A feature's columns in the matrix of all activations, and the shape of one example's activation."""

    columns: slice
    shape: tuple[int, ...]


class Activations(Mapping[str, Buffer]):
    """The result of a lookup. It maps each feature to its `[batch, dim]` activations, which are views of `array`.

    Example:
        >>> feature = er.FeatureConfig(er.TableConfig("items", vocabulary_size=1000, dim=16))
        >>> activations = er.Embedding({"a": feature, "b": feature}).lookup({"a": [1, 2, 3], "b": [4, 5, 6]})
        >>> activations["b"].shape
        (3, 16)
    """

    __slots__ = ("_array", "_spans")

    def __init__(self, array: Buffer, spans: Mapping[str, Span]) -> None:
        self._array, self._spans = array, spans

    @property
    def array(self) -> Buffer:
        """All features side by side, as one `[batch, sum of dims]` matrix, in the order given to `Embedding`.

        Example:
            >>> activations.array.shape
            (3, 32)
        """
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
