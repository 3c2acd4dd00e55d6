"""The torch optimizer of a module's tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from embedrock import arguments
from embedrock.embedding.sharded.exchange import Call
from embedrock.errors import InvalidArgumentError
from embedrock.torch.distributed import Shadow

if TYPE_CHECKING:
    from embedrock.torch.module import Embedding


class TableOptimizer(torch.optim.Optimizer, Joinable):
    """Has a parameter group for each table, with its "name" and "lr". Slots are in the module's `state_dict`."""

    _tables: Embedding
    _latest: tuple[list[Any], np.ndarray]
    """The groups' rates when they were last checked, and the same as an array."""

    def __init__(self, tables: Embedding, learning_rates: Sequence[float] | None) -> None:
        state = tables._driver.local._tables
        resolved, groups = state.rates.resolve(learning_rates), []
        for name, table in state.items():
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
            return self.profile_hook_step(TableOptimizer._step)(self, closure)
        return self._step(closure)

    # Torch would wrap every step for hooks and the profiler, which costs a tenth of a step on a small batch.
    step.hooked = True

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure and torch.enable_grad()(closure)()
        self._tables._step(self._rates())
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._tables.zero_grad()

    def _rates(self) -> np.ndarray:
        given = [group["lr"] for group in self.param_groups]
        if given != self._latest[0]:
            given = [rate.item() if isinstance(rate, torch.Tensor) else rate for rate in given]  # set in place later
            # By name, because a loaded state may list the tables in another order.
            names, tables = [group.get("name") for group in self.param_groups], [*self._tables._driver.local._tables]
            if len(names) != len(tables) or set(names) != set(tables):
                raise InvalidArgumentError(
                    f"param_groups must have one group for each of the tables {tables}, but has {names}. "
                    "To leave a table out, use freeze()."
                )
            by_name = dict(zip(names, given, strict=True))
            rates = [arguments.number(f"The lr of table {name!r}", by_name[name]) for name in tables]
            self._latest = given, np.array(rates, np.float32)
        return self._latest[1]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_tables"):
            raise InvalidArgumentError("This optimizer has the tables alone. Use another for other weights.")
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_tables": self._tables}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        Joinable.__init__(self)
        self._tables._steps.has_optimizer = True
        self._latest = [], np.empty(0)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        driver = self._tables._sharded()
        return Shadow(driver.round, Call.UPDATE, lambda: driver.update([], self._rates()))

    @property
    def join_device(self) -> torch.device:
        return self._tables.join_device

    @property
    def join_process_group(self) -> Any:
        return self._tables.join_process_group
