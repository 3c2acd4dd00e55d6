"""Calls the host from Keras' torch back end."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from embedrock.torch.recorder import to_host
from embedrock.torch.threads import on_torchs_threads


def call(function: Callable[[list[np.ndarray], None], Any], shapes: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    device = next((x.device for x in tensors if isinstance(x, torch.Tensor) and not x.is_cpu), torch.device("cpu"))
    if device.type == "meta":  # Keras is finding the shapes of a model
        return [torch.empty(shape, device=device) for shape in shapes]
    results = on_torchs_threads(function, list(map(to_host, tensors)), None)
    return [torch.from_numpy(x).to(device) for x in results or ()]


def differentiable(forward: Callable[..., list[Any]], backward: Callable[..., list[Any]], *inputs: Any) -> list[Any]:
    return list(_Lookup.apply(forward, backward, *map(torch.as_tensor, inputs)))  # type: ignore[no-untyped-call]


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.differentiate, ctx.inputs = backward, [x.detach().clone() for x in inputs]  # the caller may refill them
        ctx.set_materialize_grads(False)
        return tuple(forward(ctx.inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        pairs = zip(ctx.differentiate(ctx.inputs, gradients), ctx.inputs, strict=True)
        return None, None, *(x if x is None else x.to(own) for x, own in pairs)
