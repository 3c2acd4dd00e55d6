"""What every optimizer is made of."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from embedrock import arguments, risc
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers.bounds import check_clipvalue, check_order
from embedrock.risc import Value
from embedrock.risc.graph import Tensor


@dataclass(frozen=True, kw_only=True)
class DynamicLearningRate:
    """A rate that arrives with each update, as `learning_rates[tag]`. An engine's tags run from 0 without gaps."""

    tag: int

    def __post_init__(self) -> None:
        arguments.check_field(self, "tag", arguments.integer)


LearningRate: TypeAlias = float | DynamicLearningRate


@dataclass(frozen=True, kw_only=True)
class Slot:
    """State that an optimizer keeps beside each row: one float32 a column, or one a row with `width=1`."""

    fill: float = 0.0
    width: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "fill", arguments.number("A slot's fill", self.fill))
        if self.width is not None:
            width = arguments.integer("A slot's width, unless it is None,", self.width, at_least=1, at_most=1)
            object.__setattr__(self, "width", width)


class Row:
    """One row of a table: `row.parameters`, of shape `[dim]`, and each slot under its name."""

    def __init__(self, **values: Tensor) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> Tensor:
        raise AttributeError(f"The row has no slot {name!r}, only {', '.join(vars(self))}. Declare it in slots().")

    def __setattr__(self, name: str, value: Tensor) -> None:
        raise AttributeError(f"A row cannot be changed in place: return row.replace({name}=...).")

    def replace(self, **changes: Tensor) -> Row:
        """A row with these values changed and the others kept."""
        for name in changes:
            getattr(self, name)
        return Row(**vars(self) | changes)


@dataclass(frozen=True)
class Step:
    """What is known only when an update runs. Both are float32 scalars."""

    learning_rate: Tensor
    count: Tensor
    """The steps this table has taken, counting from 1."""


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """Subclass this as a frozen dataclass, and write `slots` and `update`.

    Around `update`, a row's summed gradient is clamped to `clipvalue` (a number c for [-c, c], or a pair) and
    gains `l2_factor` times the row, the row decays by `weight_decay_factor`, and the result is clamped to
    [`clip_weight_min`, `clip_weight_max`].
    """

    learning_rate: LearningRate = 0.01
    clip_weight_min: float | None = None
    clip_weight_max: float | None = None
    clipvalue: float | tuple[float | None, float | None] | None = None
    l2_factor: float | None = None
    weight_decay_factor: float | None = None
    multiply_weight_decay_factor_by_learning_rate: bool = False
    use_gradient_accumulation: bool = True

    def slots(self) -> dict[str, Slot]:
        """The state kept for each row, under the names that `retrieve` returns."""
        return {}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        """The new row. This is traced once, so use `er.risc` on values; a Python `if` on a field costs nothing."""
        raise InvalidArgumentError("It has no rule: define update(self, row, gradient, step).")

    # What follows is internal: the hooks that a few built-in optimizers need.

    _bounds: ClassVar[dict[str, dict[str, float]]] = {}
    """The range of each field that has one."""
    _counts_every_call: ClassVar[bool] = False
    """Whether `step.count` also advances in updates that leave this table out."""

    @property
    def _updates_every_row(self) -> bool:
        return False

    @property
    def _divides_by_learning_rate(self) -> bool:
        return False

    @property
    def _initial_value(self) -> float | None:
        """What the parameters start as, unless the table has an initializer. None is the usual distribution."""
        return None

    def _steps_shown(self, slots: Mapping[str, np.ndarray]) -> int:
        """How many steps a table must have taken to have these slots, or some of them."""
        return 0

    def _check_dim(self, dim: int) -> None:
        """Raise if the rule makes no sense for rows of this width."""

    def _start(self, row: Row) -> Row:
        """A new table's row, given one whose slots hold their fill."""
        return row

    def _resume(self, row: Row, step: Step) -> Row:
        """As `_start`, for loaded parameters that the next update must continue from. `step` is the latest one."""
        return self._start(row)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = f"{type(self).__name__}'s {field.name}", getattr(self, field.name)
            value = value.item() if isinstance(value, np.generic) else value  # a float64 would widen the whole rule
            if field.name == "clipvalue":
                value = check_clipvalue(name, value)
            elif field.type in ("bool", bool):
                value = arguments.flag(name, value)
            elif self._is_number(field, value):
                value = arguments.number(name, value, **self._bounds.get(field.name, {}))
            object.__setattr__(self, field.name, value)

        check_order("clip_weight_min and clip_weight_max", self.clip_weight_min, self.clip_weight_max)
        if not self.use_gradient_accumulation and (self.clipvalue is not None or self._updates_every_row):
            raise InvalidArgumentError("clipvalue and lazy_adam=False both need use_gradient_accumulation=True.")

    def _is_number(self, field: dataclasses.Field[Any], value: Any) -> bool:
        if field.name == "learning_rate":
            return not isinstance(value, DynamicLearningRate) and not (value is None and field.default is None)
        return field.type in ("float", float) or (value is not None and field.type in ("float | None", float | None))

    def _apply(self, row: Row, gradient: Value, step: Step) -> Row:
        """`update`, with the options that every optimizer has."""
        if isinstance(self.clipvalue, tuple):
            gradient = risc.clip(gradient, *self.clipvalue)
        elif self.clipvalue is not None:
            gradient = risc.clip(gradient, -self.clipvalue, self.clipvalue)
        if self.l2_factor:
            gradient = gradient + self.l2_factor * row.parameters
        if decay := self.weight_decay_factor:
            decay = decay * step.learning_rate if self.multiply_weight_decay_factor_by_learning_rate else decay
            row = row.replace(parameters=row.parameters - decay * row.parameters)
        row = self.update(row, gradient, step)
        if not isinstance(row, Row):
            raise InvalidArgumentError(f"update returned {row!r}. Return row.replace(parameters=..., ...).")
        return row.replace(parameters=risc.clip(row.parameters, self.clip_weight_min, self.clip_weight_max))
