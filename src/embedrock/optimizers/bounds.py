"""The values that an optimizer's fields may take. A range is the keywords of `arguments.number`."""

from typing import Any

from embedrock import arguments
from embedrock.errors import InvalidArgumentError

POSITIVE: dict[str, float] = {"above": 0}
NOT_NEGATIVE: dict[str, float] = {"at_least": 0}
DECAY_RATE: dict[str, float] = {"at_least": 0, "below": 1}
FRACTION: dict[str, float] = {"at_least": 0, "at_most": 1}
STRENGTHS = {"l1_regularization_strength": NOT_NEGATIVE, "l2_regularization_strength": NOT_NEGATIVE}


def check_clipvalue(name: str, value: Any) -> Any:
    if not isinstance(value, tuple | list):
        return None if value is None else arguments.number(name, value, at_least=0)
    if len(value) != 2:
        raise InvalidArgumentError(f"{name} must be a number or a pair (lower, upper), but is {value!r}.")
    lower, upper = (None if bound is None else arguments.number(name, bound) for bound in value)
    check_order(name, lower, upper)
    return lower, upper


def check_order(name: str, lower: float | None, upper: float | None) -> None:
    if lower is not None and upper is not None and lower > upper:
        raise InvalidArgumentError(f"{name}: the lower bound {lower} is above the upper bound {upper}.")
