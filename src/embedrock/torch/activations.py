"""The result of a forward, and the nodes of autograd's graph that record its gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from embedrock.embedding import batch
from embedrock.embedding.batch import Span
from embedrock.errors import InvalidArgumentError

Features: TypeAlias = dict[str, torch.Tensor]
RecordGradients: TypeAlias = Callable[[dict[str | None, torch.Tensor]], None]


class Activations(batch.Activations):
    """Tensors that autograd follows back to the tables, by way of `array` or of single features.

    Features have a node of their own, made when one is first asked for. As slices of `array`, each would send back
    a gradient as large as all of it.
    """

    __slots__ = ("_features", "_make_features", "_version")

    def __init__(
        self, array: torch.Tensor, spans: Mapping[str, Span], make_features: Callable[[], Features] | None = None
    ) -> None:
        super().__init__(array, spans)
        self._make_features = make_features if array.requires_grad else None
        self._version = array._version if array.requires_grad else 0
        self._features: Features | None = None

    @staticmethod
    def recorded(
        array: torch.Tensor, spans: Mapping[str, Span], handle: torch.Tensor, record: RecordGradients
    ) -> Activations:
        def make_features() -> Features:
            views = _ByFeature.apply(handle, record, array.detach(), spans)  # type: ignore[no-untyped-call]
            return dict(zip(spans, views, strict=True))

        return Activations(_Whole.apply(handle, record, lambda: array), spans, make_features)  # type: ignore[no-untyped-call]

    def __getitem__(self, feature: str) -> torch.Tensor:
        return (self._features or self.split())[feature]

    def split(self) -> Features:
        """Make each feature's tensor. They are cached, so they need a gradient even if made under `no_grad`."""
        array = self._array
        with torch.inference_mode(array.is_inference()), torch.set_grad_enabled(array.requires_grad):
            if self._make_features and array._version == self._version:
                self._features = self._make_features()
            else:  # what was done to the array in place belongs to the features too
                self._features = dict(zip(self._spans, _views(array, self._spans), strict=True))
        return self._features

    def plus(self, terms: Mapping[str, torch.Tensor]) -> Activations:
        """Return new activations, with a term added to some features."""
        features = {name: self[name] + terms[name] if name in terms else self[name] for name in self}
        return Activations(torch.cat([x.flatten(1) for x in features.values()], 1), self._spans, lambda: features)

    def cast(self, dtype: torch.dtype) -> Activations:
        return Activations(self._array.to(dtype), self._spans, lambda: {name: self[name].to(dtype) for name in self})


def _views(array: torch.Tensor, spans: Mapping[str, Span]) -> tuple[torch.Tensor, ...]:
    columns = array.split_with_sizes([span.columns.stop - span.columns.start for span in spans.values()], 1)
    pairs = zip(columns, spans.values(), strict=True)
    return tuple(view if len(span.shape) == 1 else torch.unflatten(view, 1, span.shape) for view, span in pairs)


def _record(ctx: Any, gradients: dict[str | None, torch.Tensor]) -> None:
    """Record gradients. Under `torch.autograd.grad`, which must leave none, refuse a request for the handle's."""
    if not torch.autograd._is_checkpoint_valid():  # type: ignore[no-untyped-call]  # so it is no plain backward()
        try:
            torch._C._will_engine_execute_node(ctx.next_functions[0][0])
        except RuntimeError:
            raise InvalidArgumentError(
                "torch.autograd.grad cannot return the tables' gradient. Leave their parameter, `handle`, out of its "
                "inputs: ask for the gradient of the activations, or call backward()."
            ) from None
    ctx.record(gradients)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, handle: torch.Tensor, record: RecordGradients, array: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        ctx.record = record
        ctx.set_materialize_grads(False)
        return array()  # had it been an argument, autograd would forbid changing the result in place

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[None, ...]:
        if gradient is not None:
            _record(ctx, {None: gradient})
        return None, None, None


class _ByFeature(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, handle: torch.Tensor, record: RecordGradients, array: torch.Tensor, spans: Mapping[str, Span]
    ) -> tuple[torch.Tensor, ...]:
        ctx.record, ctx.features = record, spans
        ctx.set_materialize_grads(False)
        return _views(array, spans)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, ...]:
        _record(ctx, {name: g for name, g in zip(ctx.features, gradients, strict=True) if g is not None})
        return None, None, None, None
