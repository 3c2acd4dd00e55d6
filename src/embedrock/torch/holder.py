"""`TableHolder`, what all modules with tables do differently from `nn.Module`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from embedrock.torch.steps import Steps


class TableHolder(nn.Module):
    """A module whose `state_dict` has entries for its tables, and none for their parameter, `handle`."""

    handle: nn.Parameter
    _steps: Steps

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the recorded ids and gradients.

        Args:
            set_to_none: Has no effect on the tables, since there is no gradient tensor to keep.
        Example:
            >>> tables.zero_grad()
        """
        self._steps.discard()
        super().zero_grad(set_to_none)

    def _table_entries(self, prefix: str) -> dict[str, torch.Tensor]:
        raise NotImplementedError

    def _load_tables(self, state_dict: dict[str, Any], prefix: str) -> tuple[list[str], list[str]]:
        """Return the keys that are missing, and those that are not the tables'."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        with torch._C.DisableTorchFunctionSubclass():  # a cast sets the gradient's .data
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.handle.data.zero_()  # `to_empty` leaves it uninitialized, and a penalty on all parameters would read it
        self._steps.handle = self.handle
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}handle"]
        destination.update(self._table_entries(prefix))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        missing: list[str] = []
        unexpected: list[str] = []
        errors = len(error_msgs)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing, unexpected, error_msgs)
        if len(error_msgs) == errors:
            missing_tables, others = self._load_tables(state_dict, prefix)
            unexpected_keys += [key for key in unexpected if key in others]
            if local_metadata.get("version", self._version) == self._version:  # see `Embedding._version`
                missing_keys += [key for key in missing if key != f"{prefix}handle"]
            missing_keys += missing_tables

    def _fqn_modifiers(self) -> Any:
        """Let `torch.distributed.checkpoint` resolve the tables' keys.

        It follows each key of a `state_dict` as a path of attributes, and the tables' keys are not attributes. This
        hook redirects them to `_anywhere`, an object that has every attribute.
        """
        return _Detours({*self._modules, *self._parameters, *self._buffers})

    @property
    def _anywhere(self) -> Any:
        return _Anywhere()


class _Detours(dict[str, str]):
    def __init__(self, real: set[str]) -> None:
        self._real = real

    def get(self, name: str, default: Any = None) -> Any:
        return default if name in self._real else "_anywhere"


class _Anywhere:
    def __getattr__(self, name: str) -> Self:
        if name.startswith("__") or name == "_fqn_modifiers":
            raise AttributeError(name)
        return self
