"""The torch optimizer of a module's tables."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from embedrock import arguments
from embedrock.embedding.step.exchange import Call
from embedrock.errors import InvalidArgumentError
from embedrock.torch.distributed import IdleRankHook
from embedrock.torch.steps import Steps


class TableOptimizer(torch.optim.Optimizer, Joinable):
    """Applies a module's recorded gradients. Each table has a parameter group, with its "name" and "lr".

    The optimizers' slots are in the module's `state_dict`, not in this one.
    """

    _tables: Any
    """The module."""
    _latest: tuple[list[Any], np.ndarray]
    """The groups' rates when they were last checked, and the same as an array."""

    def __init__(self, tables: Any, learning_rates: Sequence[float] | None) -> None:
        state = _steps_of(tables).recorder.engine.state
        resolved, groups = state.rates.resolve(learning_rates), []
        for name, table in state.tables.items():
            given = table.config.optimizer and table.config.optimizer.learning_rate
            rate = given if isinstance(given, float) else float(resolved[table.number])
            groups.append({"params": [] if table.number else [tables.handle], "name": name, "lr": rate})
        torch.optim.Optimizer.__init__(self, groups, {"lr": 0.0})
        self.__setstate__({"_tables": tables})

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
        self._steps.apply(self._tables.handle, self._rates())
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._tables.zero_grad()

    def _rates(self) -> np.ndarray:
        try:
            given = [rate if type(rate := group["lr"]) is float else _plain(rate) for group in self.param_groups]
            if given != self._latest[0]:
                self._latest = given, self._by_table(given)
        except Exception as error:
            self._steps.recorder.abort(Call.UPDATE, error)
        return self._latest[1]

    def _by_table(self, rates: list[Any]) -> np.ndarray:
        """Check the groups' rates and order them by name, because a loaded state may list the tables otherwise."""
        names, tables = [group.get("name") for group in self.param_groups], self._steps.recorder.engine.state.tables
        if len(names) != len(tables) or set(names) != set(tables):
            raise InvalidArgumentError(
                f"param_groups must have one group for each of the tables {list(tables)}, but has {names}. "
                "To leave a table out, use freeze()."
            )
        by_name = dict(zip(names, rates, strict=True))
        return np.array([arguments.number(f"The lr of table {name!r}", by_name[name]) for name in tables], np.float32)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_tables"):
            raise InvalidArgumentError("This optimizer has the tables alone. Use another for other weights.")
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_tables": self._tables}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        Joinable.__init__(self)
        self._steps = _steps_of(self._tables)
        self._steps.has_optimizer = True
        self._latest = [], np.empty(0)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        recorder = self._steps.recorder
        return IdleRankHook(recorder.round, Call.UPDATE, lambda: recorder.step([], self._rates()))

    @property
    def join_device(self) -> torch.device:
        return self._tables.join_device  # type: ignore[no-any-return]

    @property
    def join_process_group(self) -> Any:
        return self._tables.join_process_group


def _plain(rate: Any) -> Any:
    """Copy the value out of a tensor, which a scheduler sets in place."""
    return rate.squeeze().tolist() if isinstance(rate, torch.Tensor | np.ndarray) else rate


def _steps_of(tables: Any) -> Steps:
    return tables._steps  # type: ignore[no-any-return]  # noqa: SLF001
