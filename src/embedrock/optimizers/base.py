"""The base class of optimizers, and the values that their rules work on."""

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
    """A learning rate whose value is passed with each update, as `learning_rates[tag]`.

    Args:
        tag: The rate's position in `learning_rates`. Tables may share a tag. An engine's tags run from 0 without gaps.
    Raises:
        InvalidArgumentError: `tag` is not an integer.
    Example:
        >>> sgd = er.optimizers.SGD(learning_rate=er.DynamicLearningRate(tag=0))
        >>> zeros = er.initializers.Constant(0.0)
        >>> table = er.TableConfig("items", vocabulary_size=1, dim=2, initializer=zeros, optimizer=sgd)
        >>> engine = er.Embedding({"item": er.FeatureConfig(table)})
        >>> engine.apply_gradients({"item": [0]}, np.float32([[1, -2]]), learning_rates=[0.5])
        True
        >>> engine.retrieve("items")["parameters"]
        array([[-0.5,  1. ]], dtype=float32)
    """

    tag: int

    def __post_init__(self) -> None:
        arguments.check_field(self, "tag", arguments.integer)


LearningRate: TypeAlias = float | DynamicLearningRate
LAST_STEP = "last_step"  # the slot of `prior_factor`


@dataclass(frozen=True, kw_only=True)
class Slot:
    """Declares float32 state that an optimizer keeps beside each row.

    Args:
        fill: The slot's first value.
        width: None for one number a column, or 1 for one number a row.
    Raises:
        InvalidArgumentError: `fill` is not finite, or `width` is neither None nor 1.
    Example:
        >>> er.optimizers.RowWiseAdagrad().slots()
        {'accumulators': Slot(fill=0.0, width=1)}
    """

    fill: float = 0.0
    width: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "fill", arguments.number("A slot's fill", self.fill))
        if self.width is not None:
            width = arguments.integer("A slot's width, unless it is None,", self.width, at_least=1, at_most=1)
            object.__setattr__(self, "width", width)


class Row:
    """One row of a table, as an optimizer's `update` sees it. It cannot be changed in place.

    Args:
        **values: The row's attributes: `parameters`, of shape `[dim]`, and each slot under its name.
    Example:
        >>> row = er.optimizers.Row(parameters=np.ones(2), momenta=np.zeros(2))
        >>> row.momenta
        array([0., 0.])
    """

    def __init__(self, **values: Tensor) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> Tensor:
        raise AttributeError(f"The row has no slot {name!r}, only {', '.join(vars(self))}. Declare it in slots().")

    def __setattr__(self, name: str, value: Tensor) -> None:
        raise AttributeError(f"A row cannot be changed in place: return row.replace({name}=...).")

    def replace(self, **changes: Tensor) -> Row:
        """Make a row with some values changed and the others kept.

        Args:
            **changes: The new `parameters` or slots, by name.
        Returns:
            The new row.
        Raises:
            AttributeError: The row has no slot of that name.
        Example:
            >>> row.replace(parameters=row.parameters - 0.25).parameters
            array([0.75, 0.75])
        """
        for name in changes:
            getattr(self, name)
        return Row(**vars(self) | changes)


@dataclass(frozen=True)
class Step:
    """Holds the learning rate and the step count, two float32 scalars that `update` receives at run time.

    Args:
        learning_rate: The table's rate for this update, whether constant or dynamic.
        count: The steps that this table has taken, counting from 1.
    Example:
        >>> step = er.optimizers.Step(learning_rate=0.5, count=1.0)
        >>> er.optimizers.SGD().update(er.optimizers.Row(parameters=np.ones(2)), np.array([1, -2]), step).parameters
        array([0.5, 2. ])
    """

    learning_rate: Tensor
    count: Tensor


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """The base class of optimizers. To write one, subclass it as a frozen dataclass, and define `slots` and `update`.

    Each row in a batch is updated once. Its summed gradient is clamped, the L2 term and the prior are added, the row
    decays, `update` runs, and the result is clamped, in that order.

    Args:
        learning_rate: A constant, or an `er.DynamicLearningRate`.
        clip_weight_min, clip_weight_max: Bounds on the updated parameters. None leaves that side open.
        clipvalue: Bounds on the gradient: a number c for [-c, c], or a pair in which None is an open side.
        l2_factor: Adds this multiple of the row to its gradient.
        prior_factor: Adds this multiple of the row to its gradient for each step since the row's last update, so that
            rare rows pay as much as frequent ones. It adds the slot `last_step`, of one number a row.
        weight_decay_factor: Subtracts this fraction of the row from it.
        multiply_weight_decay_factor_by_learning_rate: Whether that fraction is scaled by the learning rate.
        use_gradient_accumulation: Accepted for TensorFlow's sake. A row's gradients are summed either way.
    Raises:
        InvalidArgumentError: A value is out of range or of the wrong type, or `use_gradient_accumulation=False` is
            combined with `clipvalue` or `lazy_adam=False`.
    Example:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True, kw_only=True)
        ... class SignSGD(er.optimizers.Optimizer):
        ...     def update(self, row, gradient, step):
        ...         return row.replace(parameters=row.parameters - step.learning_rate * er.risc.sign(gradient))
        >>> ones = er.initializers.Constant(1.0)
        >>> table = er.TableConfig("items", vocabulary_size=1, dim=2, initializer=ones, optimizer=SignSGD())
        >>> engine = er.Embedding({"item": er.FeatureConfig(table)})
        >>> engine.apply_gradients({"item": [0]}, np.float32([[1, -2]]))
        True
        >>> engine.retrieve("items")["parameters"]
        array([[0.99, 1.01]], dtype=float32)
    """

    learning_rate: LearningRate = 0.01
    clip_weight_min: float | None = None
    clip_weight_max: float | None = None
    clipvalue: float | tuple[float | None, float | None] | None = None
    l2_factor: float | None = None
    prior_factor: float | None = None
    weight_decay_factor: float | None = None
    multiply_weight_decay_factor_by_learning_rate: bool = False
    use_gradient_accumulation: bool = True

    def slots(self) -> dict[str, Slot]:
        """Declare the state that is kept for each row. By default there is none.

        Returns:
            A `Slot` under each name that `update` reads from the row and that `Embedding.retrieve` returns.
        Example:
            >>> er.optimizers.Momentum().slots()
            {'momenta': Slot(fill=0.0, width=None)}
        """
        return {}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        """Compute a row's new parameters and slots.

        It is traced into the update kernel, so use operators and `er.risc` on values. A Python `if` on a field costs
        nothing.

        Args:
            row: The row's parameters and slots.
            gradient: The row's gradient, summed over the batch: float32, `[dim]`.
            step: The learning rate and the step count.
        Returns:
            The new row, from `row.replace`.
        Raises:
            InvalidArgumentError: The subclass does not define it.
        Example:
            >>> row, step = er.optimizers.Row(parameters=np.ones(2)), er.optimizers.Step(learning_rate=0.5, count=1.0)
            >>> SignSGD().update(row, np.array([1.0, -2.0]), step).parameters
            array([0.5, 1.5])
        """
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
        """The parameters' first value if the table has no initializer, or None for the default distribution."""
        return None

    def _steps_shown(self, slots: Mapping[str, np.ndarray]) -> int:
        """Return the latest step that these slots record. Some of the slots may be absent."""
        return 0

    def _prior(self, step: Step) -> Tensor:
        return self.prior_factor

    def _check_dim(self, dim: int) -> None:
        """Raise if the rule makes no sense for rows of this width."""

    def _start(self, row: Row) -> Row:
        """Return the first state of a new row, given its parameters and slots that hold their fill."""
        return row

    def _resume(self, row: Row, step: Step) -> Row:
        """Set the slots so that the next update continues from loaded parameters. `step` is the latest step."""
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
        """Run `update` with the clipping and weight decay that every optimizer has."""
        if isinstance(self.clipvalue, tuple):
            gradient = risc.clip(gradient, *self.clipvalue)
        elif self.clipvalue is not None:
            gradient = risc.clip(gradient, -self.clipvalue, self.clipvalue)
        if self.l2_factor:
            gradient = gradient + self.l2_factor * row.parameters
        if self.prior_factor:  # a row's first update counts as one step, since the row may not have existed before
            steps = risc.where(row.last_step > 0, step.count - row.last_step, 1.0)
            gradient = gradient + self._prior(step) * steps * row.parameters
        if decay := self.weight_decay_factor:
            decay = decay * step.learning_rate if self.multiply_weight_decay_factor_by_learning_rate else decay
            row = row.replace(parameters=row.parameters - decay * row.parameters)
        row = self.update(row, gradient, step)
        if not isinstance(row, Row):
            raise InvalidArgumentError(f"update returned {row!r}. Return row.replace(parameters=..., ...).")
        row = Row(**vars(row) | {LAST_STEP: step.count}) if self.prior_factor else row
        return row.replace(parameters=risc.clip(row.parameters, self.clip_weight_min, self.clip_weight_max))
