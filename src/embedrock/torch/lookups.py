"""A forward of any module with tables. It runs directly, as custom ops to compile, or as plain ops to export."""

from typing import Any

import torch
from torch import nn

from embedrock.embedding import batch as public
from embedrock.errors import InvalidArgumentError
from embedrock.torch import compiled, exported
from embedrock.torch.activations import Activations, Forward
from embedrock.torch.distributed import check_not_replicated
from embedrock.torch.steps import Steps
from embedrock.torch.weights import Weighing


def look_up(steps: Steps, handle: nn.Parameter, batch: Any) -> public.Activations:
    # The custom ops cost more than a small lookup, so they run only where something records them.
    if (compiling := torch.compiler.is_compiling()) or is_watched():
        if is_exporting():
            return exported.look_up(steps, batch)
        if steps.handle is handle and (found := compiled.look_up(steps, batch)) is not None:
            return found
    return _directly(steps, handle, batch, compiling)  # type: ignore[no-any-return]


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag  # in torch 2.10, `is_exporting()` is true under `torch.compile` too


def is_watched() -> bool:
    """Return whether a dispatch mode sees each op, as that of `make_fx` does."""
    return torch._C._len_torch_dispatch_stack() > 0


@torch.compiler.disable(reason="The tables are sharded or were just unfrozen, or the batch is not one of tensors.")  # type: ignore[untyped-decorator, no-untyped-call]
def _directly(steps: Steps, handle: nn.Parameter, batch: Any, compiling: bool) -> Activations:
    if torch._C._is_tracing():
        raise InvalidArgumentError(
            "torch.jit.trace cannot follow a lookup, and would keep this one's result for all ids. "
            "Use torch.export.export, or torch.onnx.export with dynamo=True."
        )
    steps.handle = handle
    steps.refresh()
    recorder, trains = steps.recorder, torch.is_grad_enabled() and steps.trains
    if trains and not recorder.is_sharded:
        check_not_replicated()
    prepared, learned = recorder.read(batch, record=trains)
    weighing = Weighing(recorder, prepared) if learned else None
    array = recorder.tensor(prepared)
    if weighing and weighing.has_kernel:
        steps.weighings.add(weighing)
    elif weighing:
        weighing.keep_rows()
    if trains or learned:
        forward = Forward(steps, prepared, trains, weighing, tuple(learned))
        result = Activations.recorded(array, forward, *[weights.to(array.device) for weights in learned.values()])
    else:
        result = Activations(array, prepared.arrangement.spans)
    if handle.dtype != torch.float32:  # the model was cast; the tables stay as they are
        result = result.cast(handle.dtype)
    if compiling:
        result.split()  # here, so that asking for a feature does not break the graph again
    return result
