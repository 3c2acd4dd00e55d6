"""The result of a forward outside a compiled graph, and the nodes of autograd's graph that record its gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.autograd.function import once_differentiable

from embedrock.embedding import batch
from embedrock.embedding.batch import Span
from embedrock.embedding.step.interface import Prepared
from embedrock.torch.steps import Steps
from embedrock.torch.weights import Weighing

Features: TypeAlias = dict[str, torch.Tensor]
Gradients: TypeAlias = dict[str | None, torch.Tensor]


class Forward(NamedTuple):
    """What a backward pass needs to know of a lookup."""

    steps: Steps
    prepared: Prepared
    trains: bool
    weighing: Weighing | None
    learned: tuple[str | None, ...]
    """Names the weights that need a gradient."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(self, gradients: Gradients) -> tuple[torch.Tensor | None, ...]:
        """Record the gradients, and return those of a node's inputs."""
        if gradients and self.trains and self.steps.is_asked_for():
            self.steps.record(self.prepared, gradients)
        if not gradients or self.weighing is None:
            return (None,) * (3 + len(self.learned))
        self.steps.weighings.discard(self.weighing)
        return None, None, None, *once_differentiable(self._weigh)(tuple(gradients), *gradients.values())

    def _weigh(self, names: tuple[str | None, ...], *gradients: torch.Tensor) -> tuple[torch.Tensor, ...]:
        assert self.weighing is not None
        return tuple(self.weighing.gradients(dict(zip(names, gradients, strict=True)), self.learned))


class Activations(batch.Activations):
    """Tensors that autograd follows back to the tables, by way of `array` or of single features.

    The features have their own autograd node, made when one is first asked for. If they were slices of `array`, each
    would send back a gradient as large as all of it.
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
    def recorded(array: torch.Tensor, forward: Forward, *weights: torch.Tensor) -> Activations:
        spans, handle = forward.prepared.arrangement.spans, forward.steps.handle if forward.trains else None

        def make_features() -> Features:
            views = _ByFeature.apply(forward, array.detach(), handle, *weights)  # type: ignore[no-untyped-call]
            return dict(zip(spans, views, strict=True))

        return Activations(_Whole.apply(forward, lambda: array, handle, *weights), spans, make_features)  # type: ignore[no-untyped-call]

    def __getitem__(self, feature: str) -> torch.Tensor:
        return (self._features or self.split())[feature]

    def split(self) -> Features:
        """Make each feature's tensor. They are cached, so they need a gradient even if made under `no_grad`."""
        array = self._array
        with torch.inference_mode(array.is_inference()), torch.set_grad_enabled(array.requires_grad):
            if self._make_features and array._version == self._version:
                self._features = self._make_features()
            else:  # what was done to the array in place belongs to the features too
                self._features = dict(zip(self._spans, views_of(array, self._spans), strict=True))
        return self._features

    def cast(self, dtype: torch.dtype) -> Activations:
        return Activations(self._array.to(dtype), self._spans, lambda: {name: self[name].to(dtype) for name in self})


def views_of(array: torch.Tensor, spans: Mapping[str, Span]) -> list[torch.Tensor]:
    columns = array.split_with_sizes([span.columns.stop - span.columns.start for span in spans.values()], 1)
    pairs = zip(columns, spans.values(), strict=True)
    return [view if len(span.shape) == 1 else torch.unflatten(view, 1, span.shape) for view, span in pairs]


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Forward, array: Callable[[], torch.Tensor], *_: torch.Tensor) -> torch.Tensor:
        ctx.lookup = forward
        ctx.set_materialize_grads(False)
        return array()  # had it been an argument, autograd would forbid changing the result in place

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        return ctx.lookup.backward({} if gradient is None else {None: gradient})


class _ByFeature(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Forward, array: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.lookup = forward
        ctx.set_materialize_grads(False)
        return tuple(views_of(array, forward.prepared.arrangement.spans))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        pairs = zip(ctx.lookup.prepared.arrangement.spans, gradients, strict=True)
        return ctx.lookup.backward({name: gradient for name, gradient in pairs if gradient is not None})
