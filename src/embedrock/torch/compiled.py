"""A forward under `torch.compile`. Dynamo traces all of this file, down to the custom ops."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from embedrock.embedding.batch import Activations, Batch, arrays_of
from embedrock.torch import batches, ops
from embedrock.torch.steps import Steps


def look_up(steps: Steps, batch: Any) -> Activations | None:
    """Look up through the custom ops. Return None, for an eager lookup, if they cannot do it or the batch is bad."""
    given, known, handle = batches.recognize(batch), steps.recorder.shapes, steps.handle
    # Ranks must make their calls in one order, and each rank's compiler is free to choose its own.
    if steps.recorder.is_sharded or not isinstance(given, (Batch, Mapping)):
        return None
    keys = tuple(given.keys if isinstance(given, Batch) else given)
    is_jagged = isinstance(given, batches.KeyedJagged)
    sources: Any = [(None, given)] if isinstance(given, Batch) else given.items()
    parts = [(name, arrays_of(x)) for name, x in sources]
    tensors = [x for _, arrays in parts for x in arrays if x is not None]
    shapes = {name: shape for name, shape in known.items() if name in keys}
    if not shapes or not all(isinstance(x, torch.Tensor) and x.dim() == 1 for x in tensors):
        return None
    trains = torch.is_grad_enabled() and steps.trains
    learns = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if (len(shapes) < len(keys) and (learns or not is_jagged)) or (trains and not handle.requires_grad):
        return None

    forms = tuple((name, tuple(x is not None for x in arrays)) for name, arrays in parts)
    layout = str((keys, is_jagged, forms))
    ids, offsets, _ = parts[0][1]
    size = (ids.shape[0] if offsets is None else offsets.shape[0] - 1) // (len(keys) // len(parts))
    width = sum(math.prod(shape) for shape in shapes.values())
    detached = [x.detach() for x in tensors]
    array, *copies = ops.lookup(steps.key, layout, detached, size, width, handle.device, trains or learns)
    weights = [arrays[2] for _, arrays in parts if learns and arrays[2] is not None]
    taps = (handle if trains else handle.detach(), weights, steps.key, layout, copies) if trains or learns else None
    return Compiled(array, shapes, handle.dtype, taps)


class Compiled(Activations):
    """Ties `array`, or the features, to autograd when they are first asked for."""

    def __init__(
        self, found: torch.Tensor, shapes: dict[str, tuple[int, ...]], dtype: torch.dtype, taps: tuple[Any, ...] | None
    ) -> None:
        self._found, self._shapes, self._dtype, self._taps = found, shapes, dtype, taps
        self._whole: torch.Tensor | None = None
        self._features: dict[str, torch.Tensor] | None = None

    @property
    def array(self) -> torch.Tensor:
        if self._whole is None:
            (self._whole,) = self._tapped((None,), [self._found])
        return self._whole

    def __getitem__(self, feature: str) -> torch.Tensor:
        if self._features is None:
            widths = [math.prod(shape) for shape in self._shapes.values()]
            with torch.set_grad_enabled(self._taps is not None):
                if self._whole is None:
                    columns = self._tapped(tuple(self._shapes), self._found.split_with_sizes(widths, 1))
                else:  # `array` may have been changed in place
                    columns = self._whole.split_with_sizes(widths, 1)
                pairs = zip(self._shapes.items(), columns, strict=True)
                self._features = {name: torch.unflatten(x, 1, shape) for (name, shape), x in pairs}
        return self._features[feature]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)

    def __repr__(self) -> str:
        shapes = {name: [len(self._found), *shape] for name, shape in self._shapes.items()}
        return f"Activations({shapes})"

    def _tapped(self, features: tuple[str | None, ...], columns: Any) -> Any:
        if self._taps is None:
            return [x.to(self._dtype) for x in columns]
        with torch.enable_grad():
            zeros = ops.tap(*self._taps, str(features), self._found.shape[0], [x.shape[1] for x in columns])
            return [(x + zero).to(self._dtype) for x, zero in zip(columns, zeros, strict=True)]
