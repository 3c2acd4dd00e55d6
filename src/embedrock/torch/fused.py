"""The classes that `convert` gives torch's embedding modules. Pickles name them."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from embedrock.embedding.batch import Ragged
from embedrock.errors import InvalidArgumentError
from embedrock.torch.borrowed import BorrowedTables
from embedrock.torch.holder import TableHolder
from embedrock.torch.lookups import is_exporting, look_up


class Fused(TableHolder):
    weight: nn.Parameter
    _steps: BorrowedTables
    _feature: str
    _table: str

    @staticmethod
    def fuse(module: Any, tables: BorrowedTables, feature: str) -> None:
        module.__class__ = FusedEmbedding if isinstance(module, nn.Embedding) else FusedEmbeddingBag
        module.handle = tables.handle
        vars(module).update(_steps=tables, _feature=feature, _table=tables.uses[feature].table)

    def unfuse(self) -> None:
        if self.handle.dtype == torch.float64:
            self.weight.data = self.weight.data.double()
        del self.handle, self._steps, self._feature, self._table
        self.__class__ = nn.Embedding if isinstance(self, nn.Embedding) else nn.EmbeddingBag  # type: ignore[assignment]

    @property
    def fused_tables(self) -> BorrowedTables:
        return self._steps

    def is_bypassed(self) -> bool:
        """Return whether torch's own forward must run: to be traced, or on a stand-in for the weight."""
        if is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return True
        if (weight := self.weight) is self._steps.weights[self._table]:
            return False
        if isinstance(weight, nn.Parameter):
            raise InvalidArgumentError(
                f"The weight of {self._feature!r} was replaced after convert(), and its optimizer has the old one. "
                "Call convert() again, or copy the values into the old one."
            )
        return True

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("mode", "padding_idx", "max_norm", "scale_grad_by_freq") and value != getattr(self, name):
            raise InvalidArgumentError(f"{name} cannot change after convert(). Set it before, or on revert(model).")
        super().__setattr__(name, value)

    def _look_up(self, bags: Any) -> torch.Tensor:
        return look_up(self._steps, self.handle, {self._feature: bags}).array  # type: ignore[no-any-return]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self.weight.dtype == torch.float64:  # no table holds that, so only the activations are cast
            self.weight.data = self.weight.data.float()
        return self

    def _table_entries(self, prefix: str) -> dict[str, torch.Tensor]:
        return {f"{prefix}{name}": tensor for name, tensor in self._steps.slots(self._table).items()}

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: dict[str, Any], *rest: Any) -> None:
        in_place = local_metadata | {"assign_to_params_buffers": False}  # the weight must stay the table's
        super()._load_from_state_dict(state_dict, prefix, in_place, *rest)

    def _load_tables(self, state_dict: dict[str, Any], prefix: str) -> tuple[list[str], list[str]]:
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        taken = self._steps.load(self._table, given) if "weight" in given else ()
        return [], [f"{prefix}{name}" for name in given if name not in taken]


class FusedEmbedding(Fused, nn.Embedding):  # type: ignore[misc]
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.is_bypassed() or input.is_nested:
            return super().forward(input).to(self.handle.dtype)
        found = self._look_up(input.reshape(-1)).view(*input.shape, self.weight.shape[1])
        if self.padding_idx is not None:  # torch returns that row, which need not be zeros
            row = self.weight.detach()[self.padding_idx]
            if torch.compiler.is_compiling() or row.is_cuda or row.any():
                return torch.where((input == self.padding_idx)[..., None], row, found)
        return found


class FusedEmbeddingBag(Fused, nn.EmbeddingBag):  # type: ignore[misc]
    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        weights = per_sample_weights
        if (
            self.is_bypassed()
            or input.is_nested
            or not (input.dim() == 2 if offsets is None else input.dim() == offsets.dim() == 1)  # torch's own error
            or not (weights is None or (self.mode == "sum" and weights.shape == input.shape))
        ):
            return super().forward(input, offsets, weights).to(self.handle.dtype)
        if offsets is None:
            offsets = torch.arange(input.shape[0] + 1, device=input.device) * input.shape[1]
        elif not self.include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full((1,), input.shape[0])])
        return self._look_up(Ragged(input.reshape(-1), offsets, None if weights is None else weights.reshape(-1)))
