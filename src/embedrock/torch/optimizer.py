"""The torch optimizer of a module's tables."""

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from embedrock import arguments
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import Call
from embedrock.torch.distributed import IdleRankHook
from embedrock.torch.recorder import TorchRecorder
from embedrock.torch.steps import Steps

_RATE = operator.itemgetter("lr")
_NOT_BY_PARAMETER = (
    "torch.distributed.checkpoint's get_state_dict matches optimizers' groups by their parameters, and would mix up "
    "the tables' and the dense one's. Leave the tables' optimizer out of it, and save its own state_dict()."
)


class TableOptimizer(torch.optim.Optimizer, Joinable):
    """Applies the recorded gradients of some modules. Each table has a parameter group, with its "name" and "lr".

    The optimizers' slots are in the modules' `state_dict`, not in this one.
    """

    _names: dict[Steps, list[str]]
    """The name of each table's group."""
    _latest: tuple[list[Any], list[np.ndarray]]
    """The groups' rates when they were last checked, and the same as an array for each module."""

    def __init__(self, names: dict[Steps, list[str]], learning_rates: Sequence[float] | None) -> None:
        groups = [
            {"params": steps.parameters_of(table), "name": name, "lr": rate}
            for steps, own in names.items()
            for name, (table, rate) in zip(own, steps.first_rates(learning_rates).items(), strict=True)
        ]
        torch.optim.Optimizer.__init__(self, groups or [{"params": []}], {"lr": 0.0})
        self.__setstate__({"_names": names})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply all that was recorded since `zero_grad`, in one update."""
        hooks = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
        own_hooks = self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks
        if any(hooks) or any(own_hooks) or torch._C._autograd._profiler_enabled():
            return self.profile_hook_step(type(self)._step)(self, closure)  # noqa: SLF001
        return self._step(closure)

    # Torch would wrap every step for hooks and the profiler, which costs a tenth of a step on a small batch.
    step.hooked = True

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure and torch.enable_grad()(closure)()
        for steps, rates in zip(self._names, self._rates(), strict=True):
            steps.apply(rates)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for steps in self._names:
            steps.discard()

    def _rates(self) -> list[np.ndarray]:
        try:
            given = list(map(_RATE, self.param_groups))
            if set(map(type, given)) != {float}:
                given = list(map(_plain, given))
            if self._names and given != self._latest[0]:
                self._latest = given, self._by_table(given)
                # `get_state_dict` creates an optimizer's state by a step with rates of 0 and plain gradients.
                if not any(given) and type(self.param_groups[0]["params"][0].grad) is torch.Tensor:
                    warnings.warn(_NOT_BY_PARAMETER, stacklevel=1)
        except Exception as error:
            self._first().abort(Call.UPDATE, error)
        return self._latest[1]

    def _by_table(self, rates: list[Any]) -> list[np.ndarray]:
        """Check the groups' rates and order them by name, because a loaded state may list the tables otherwise."""
        names = [group.get("name") for group in self.param_groups]
        tables = [name for own in self._names.values() for name in own]
        if len(names) != len(tables) or set(names) != set(tables):
            raise InvalidArgumentError(
                f"param_groups must have one group for each of the tables {tables}, but has {names}. "
                "To leave a table out, freeze it."
            )
        pairs = zip(names, rates, strict=True)
        by_name = {name: arguments.number(f"The lr of table {name!r}", rate) for name, rate in pairs}
        return [np.array([by_name[name] for name in own], np.float32) for own in self._names.values()]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_names"):
            raise InvalidArgumentError("This optimizer has the tables alone. Use another for other weights.")
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_names": self._names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (module := state.pop("_tables", None)) is not None:  # as release 0.1.0 pickled it
            steps = vars(module)["_steps"]
            state["_names"] = {steps: list(steps.recorder.engine.state.tables)}
        super().__setstate__(state)
        Joinable.__init__(self)
        for steps in self._names:
            steps.has_optimizer = True
            steps.optimizers.add(self)
        self._latest = [], []

    def _first(self) -> TorchRecorder:
        """Return the first module's recorder. An optimizer of sharded tables has only one module."""
        return next(iter(self._names)).recorder

    def join_hook(self, **kwargs: Any) -> JoinHook:
        recorder = self._first()
        recorder.sharded_engine()
        return IdleRankHook(recorder.round, Call.UPDATE, lambda: recorder.step([], self._rates()[0]))

    @property
    def join_device(self) -> torch.device:
        return self._first().join_device if self._names else torch.device("cpu")

    @property
    def join_process_group(self) -> Any:
        return self._first().join_process_group if self._names else None


def _plain(rate: Any) -> Any:
    """Copy the value out of a tensor, which a scheduler sets in place."""
    return rate.squeeze().tolist() if isinstance(rate, torch.Tensor | np.ndarray) else rate
