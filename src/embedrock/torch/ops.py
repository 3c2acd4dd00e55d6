"""The custom ops through which a compiled graph looks up rows and records gradients.

`key` names the tables. A batch is a list of tensors and a *layout*, which is the text of a Python literal. `features`
is such a text too: the names of the features that some gradients belong to, or `(None,)` for one of all features.
"""

import ast
import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from embedrock.embedding.batch import Batch, Ragged
from embedrock.embedding.step.interface import Prepared
from embedrock.errors import InvalidArgumentError
from embedrock.torch.batches import KeyedJagged
from embedrock.torch.distributed import check_not_replicated
from embedrock.torch.steps import BY_NUMBER, Steps
from embedrock.torch.weights import Weighing

_parse = functools.lru_cache(1024)(ast.literal_eval)
_serials = itertools.count()
_ON_HOST = (torch.Tag.cudagraph_unsafe,)


@custom_op("embedrock::lookup", mutates_args=(), tags=_ON_HOST)
def lookup(
    key: Tensor, layout: str, batch: list[Tensor], size: int, width: int, device: torch.device, keep: bool
) -> list[Tensor]:
    """Return the matrix of activations. With `keep`, copies of the batch follow: the compiler drops a `clone`."""
    steps, prepared = _prepare(key, layout, batch, record=False)
    if keep and steps.trains:
        check_not_replicated()
    return [steps.recorder.tensor(prepared), *(x.clone(memory_format=torch.contiguous_format) for x in batch if keep)]


@lookup.register_fake
def _(key: Tensor, layout: str, batch: list[Tensor], size: int, width: int, device: torch.device, keep: bool) -> Any:
    return [
        torch.empty(size, width, dtype=torch.float32, device=device),
        *(x.new_empty(x.shape) for x in batch if keep),
    ]


@custom_op("embedrock::tap", mutates_args=())
def tap(
    handle: Tensor,
    weights: list[Tensor],
    key: Tensor,
    layout: str,
    batch: list[Tensor],
    features: str,
    size: int,
    widths: list[int],
) -> list[Tensor]:
    """Return zeros to add to a lookup's activations, through which autograd reaches the tables and per-id weights.

    This is a separate op from the lookup so that only the features which a loss uses get a gradient.
    """
    return _zeros(handle, size, widths)


@tap.register_fake
def _(handle: Tensor, *others: Any) -> list[Tensor]:
    return _zeros(handle, *others[-2:])


def _zeros(handle: Tensor, size: int, widths: list[int]) -> list[Tensor]:
    return [handle.new_zeros((), dtype=torch.float32).expand(size, width) for width in widths]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    handle, weights, key, ctx.layout, batch, ctx.features, _, _ = inputs
    ctx.trains, ctx.handle_dtype, ctx.weights = handle.requires_grad, handle.dtype, len(weights)
    ctx.save_for_backward(key, *batch)
    ctx.set_materialize_grads(False)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _backward(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    key, *batch = ctx.saved_tensors
    given = {name: x for name, x in zip(_parse(ctx.features), gradients, strict=True) if x is not None}
    arguments = key, ctx.layout, batch, repr(tuple(given)), list(given.values())
    # The compiler drops an op whose result is unused, and merges two whose arguments are the same.
    of_handle = record(*arguments, next(_serials)).to(ctx.handle_dtype) if given and ctx.trains else None
    of_weights = weight_gradients(*arguments) if given and ctx.weights else [None] * ctx.weights
    return of_handle, of_weights, None, None, [None] * len(batch), None, None, None


tap.register_autograd(_backward, setup_context=_save)


@custom_op("embedrock::record", mutates_args=(), tags=_ON_HOST)
def record(
    key: Tensor, layout: str, batch: list[Tensor], features: str, gradients: list[Tensor], serial: int
) -> Tensor:
    """Keep a batch and its gradients for the next step. Return the handle's gradient, which is zero."""
    steps, prepared = _prepare(key, layout, batch, record=True)
    try:
        is_asked_for = steps.is_asked_for()
    except InvalidArgumentError as error:  # torch's own checks of an op ask for its gradients in that way
        warnings.warn(str(error), stacklevel=1)
        is_asked_for = False
    if is_asked_for:
        copies = [x.clone() for x in gradients]  # the graph reuses their memory
        steps.record(prepared, _by_feature(prepared, features, copies))
    return gradients[0].new_zeros(1)


@record.register_fake
def _(key: Tensor, layout: str, batch: list[Tensor], features: str, gradients: list[Tensor], serial: int) -> Tensor:
    return gradients[0].new_empty(1)


@custom_op("embedrock::weight_gradients", mutates_args=(), tags=_ON_HOST)
def weight_gradients(
    key: Tensor, layout: str, batch: list[Tensor], features: str, gradients: list[Tensor]
) -> list[Tensor]:
    """Compute the gradient of each of a batch's vectors of weights."""
    steps, prepared = _prepare(key, layout, batch, record=False)
    weighing, weights = Weighing(steps.recorder, prepared), _weights_of(layout, batch)
    if not weighing.has_kernel:
        weighing.keep_rows()
    found = weighing.gradients(_by_feature(prepared, features, gradients), weights)
    return [gradient.to(own, copy=True) for gradient, own in zip(found, weights.values(), strict=True)]


@weight_gradients.register_fake
def _(key: Tensor, layout: str, batch: list[Tensor], features: str, gradients: list[Tensor]) -> list[Tensor]:
    return [weights.new_empty(weights.shape) for weights in _weights_of(layout, batch).values()]


def _parts(layout: str, tensors: Sequence[Tensor]) -> dict[str | None, list[Any]]:
    """Return the ids, offsets and weights of each feature, or of all under None."""
    rest = iter(tensors)
    return {name: [next(rest) if is_there else None for is_there in form] for name, form in _parse(layout)[2]}


def _weights_of(layout: str, tensors: Sequence[Tensor]) -> dict[str | None, Tensor]:
    return {name: weights for name, (_, _, weights) in _parts(layout, tensors).items() if weights is not None}


def _prepare(key: Tensor, layout: str, tensors: Sequence[Tensor], *, record: bool) -> tuple[Steps, Prepared]:
    steps, parts = BY_NUMBER[int(key)], _parts(layout, tensors)
    keys, is_jagged, _ = _parse(layout)
    steps.refresh()
    if None in parts:
        batch: Any = (KeyedJagged if is_jagged else Batch)(keys, *parts[None])
    else:
        batch = {name: Ragged(*arrays) for name, arrays in parts.items()}
    return steps, steps.recorder.read(batch, record=record)[0]


def _by_feature(prepared: Prepared, features: str, gradients: Sequence[Tensor]) -> dict[str | None, Tensor]:
    spans, pairs = prepared.arrangement.spans, zip(_parse(features), gradients, strict=True)
    return {name: x if name is None else x.unflatten(1, spans[name].shape) for name, x in pairs}  # type: ignore[no-untyped-call]
