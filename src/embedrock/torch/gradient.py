"""The tables' gradient, as the rest of torch sees it.

The module has one parameter, its *handle*, whose value nothing reads. After a backward, `handle.grad` is a
`TableGradient`: a tensor of one zero that carries the recorded ids and gradients, and answers for them when torch asks
for a norm, rescales or clears it. That is why `zero_grad`, `clip_grad_norm_` and `GradScaler` work unchanged.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from embedrock.binding.recorder import Record
from embedrock.errors import InvalidArgumentError
from embedrock.torch.recorder import TorchRecorder


class TableGradient(torch.Tensor):
    recorder: TorchRecorder
    records: list[Record]
    unscaled: torch.Tensor | None
    """Whether a GradScaler has unscaled the records, if one has seen them."""
    overflowed: torch.Tensor | None
    """Whether a fused dense optimizer was told to skip its step, if one was run by a GradScaler."""

    @staticmethod
    def start(handle: torch.Tensor, recorder: TorchRecorder) -> TableGradient:
        gradient = torch.zeros_like(handle).as_subclass(TableGradient)
        gradient.recorder, gradient.records, gradient.unscaled, gradient.overflowed = recorder, [], None, None
        handle.grad = gradient
        return gradient

    def rescale(self, factor: float | torch.Tensor) -> None:
        number = self.recorder.scalar(factor)
        self.records[:] = [record._replace(factor=record.factor * number) for record in self.records]

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            name = _DATA.get(func) or getattr(func, "__name__", "")
            if name in _METHODS and args and isinstance(args[0], TableGradient):
                return _METHODS[name](*args, **(kwargs or {}))
            _refuse_other_changes(name, args, kwargs or {})
            result = func(*args, **(kwargs or {}))
            if name.startswith("_fused_"):  # the module tells by the handle's version that a dense optimizer has run
                torch.autograd.graph.increment_version(args[0])
                for gradient in (x for x in args[1] if isinstance(x, TableGradient)):
                    _follow_fused_step(gradient, **(kwargs or {}))
            elif name in _LIST_FUNCTIONS:
                for position, tensor in enumerate(args[0]):
                    if isinstance(tensor, TableGradient):
                        _LIST_FUNCTIONS[name](tensor, position, result, *args[1:], **(kwargs or {}))
            return result


def _refuse_other_changes(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Refuse in-place ops that would change only the placeholder zero, and not the recorded gradients."""
    in_place = name.endswith("_") and not name.endswith("__") and not name.startswith("_fused_")
    in_place = in_place and name not in _HARMLESS and name not in _LIST_FUNCTIONS
    written = args[0] if args and (in_place or name in _ALSO_IN_PLACE) else kwargs.get("out")
    if any(isinstance(x, TableGradient) for x in (written if isinstance(written, list | tuple) else [written])):
        raise InvalidArgumentError(
            f"{name} would not reach the tables' gradient, which only mul_(), div_() and zero_() can change in place. "
            "Leave out the tables' parameter, `handle`. Sharded tables average their own gradient over the ranks."
        )


def _norm(gradient: TableGradient, ord: Any = None, *_: Any, p: Any = None, **__: Any) -> torch.Tensor:
    order = next(order for order in (ord, p, 2) if order not in (None, "fro"))
    if not order > 0:
        raise InvalidArgumentError(f"The norm of the tables' gradient needs a positive order, but got {order}.")
    norm: float | torch.Tensor = gradient.recorder.gradient_norm(gradient.records, float(order))
    if isinstance(norm, float):
        return torch.full((), norm, dtype=gradient.dtype, device=gradient.device)
    return norm.to(gradient.dtype)


def _multiply(gradient: TableGradient, other: float | torch.Tensor) -> TableGradient:
    gradient.rescale(other)
    return gradient


def _divide(gradient: TableGradient, other: float | torch.Tensor) -> TableGradient:
    return _multiply(gradient, 1 / torch.as_tensor(other, dtype=torch.float64))


def _clear(gradient: TableGradient) -> TableGradient:
    gradient.records, gradient.unscaled, gradient.overflowed = [], None, None
    return gradient


def _refuse_clamp(*_: Any, **__: Any) -> None:
    raise InvalidArgumentError(
        "The tables' gradients are clipped by value in their update, once each row's terms are summed: give their "
        "optimizer clipvalue=..., and pass clip_grad_value_ the dense parameters alone."
    )


def _overflowed(gradient: TableGradient) -> torch.Tensor:
    """Compute whether any rank recorded a NaN or an infinity. A sum shows that in one pass."""
    sums = [tensor.sum() for record in gradient.records for tensor in record.gradients.values()]
    return gradient.recorder.on_any_rank(~torch.stack(sums or [gradient.new_zeros(())]).isfinite().all())


def _unscale(gradient: TableGradient, _: int, __: None, found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> None:
    """Undo a GradScaler's scale, at most once: the dense optimizer may hold the handle too, and ask again.

    A scale of 1 only checks for overflow. Nothing here reads a tensor, which on a GPU would be a wait.
    """
    found_inf.masked_fill_(_overflowed(gradient), 1)
    _unscale_once(gradient, inverse_scale)


def _follow_fused_step(gradient: TableGradient, grad_scale: Any = None, found_inf: Any = None, **_: Any) -> None:
    """Unscale, and note any overflow. A GradScaler leaves both to a fused optimizer, which cannot reach the records."""
    gradient.overflowed = found_inf
    if grad_scale is not None:
        _unscale_once(gradient, 1 / grad_scale)


def _unscale_once(gradient: TableGradient, inverse_scale: torch.Tensor) -> None:
    done = torch.zeros_like(inverse_scale, dtype=torch.bool) if gradient.unscaled is None else gradient.unscaled
    gradient.rescale(inverse_scale.masked_fill(done, 1))
    gradient.unscaled = done | (inverse_scale != 1)


def _each(method: Callable[[TableGradient, Any], object]) -> Callable[..., object]:
    return lambda gradient, i, _, other: method(gradient, other[i] if isinstance(other, list | tuple) else other)


def _under(names: str, method: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), method)


_DATA = {torch.Tensor.data.__get__: "data", torch.Tensor.data.__set__: "Setting .data"}  # type: ignore[attr-defined]
_ALSO_IN_PLACE = {"Setting .data", "__setitem__", "__ipow__", "all_reduce", "broadcast", "reduce"}
_HARMLESS = {"add_", "_foreach_add_", "requires_grad_"}  # dense optimizers add weight decay or momentum to the zero

_METHODS: dict[str, Callable[..., Any]] = {
    **_under("norm linalg_norm linalg_vector_norm", _norm),
    **_under("mul_ multiply_ __imul__", _multiply),
    **_under("div_ divide_ true_divide_ __itruediv__ __idiv__", _divide),
    **_under("clamp_ clip_ clamp_min_ clamp_max_", _refuse_clamp),
    **_under("data detach detach_", lambda gradient: gradient),
    "zero_": _clear,
    "isfinite": lambda gradient: ~_overflowed(gradient)[None],
    **_under("isnan isinf", lambda gradient: _overflowed(gradient)[None]),
}

# These run after the function has dealt with the ordinary tensors. They get the position in its list, and its result.
_LIST_FUNCTIONS: dict[str, Callable[..., object]] = {
    "_foreach_norm": lambda gradient, i, norms, *args, **kwargs: norms[i].copy_(_norm(gradient, *args, **kwargs)),
    "_foreach_mul_": _each(_multiply),
    "_foreach_div_": _each(_divide),
    "_foreach_zero_": lambda gradient, *_: _clear(gradient),
    "_foreach_clamp_min_": _refuse_clamp,
    "_foreach_clamp_max_": _refuse_clamp,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}
