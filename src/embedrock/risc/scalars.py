"""Python numbers that are arguments of a program."""

from collections.abc import Callable
from typing import Any

from embedrock.risc.graph import Value
from embedrock.risc.ops.layout import Identity


def _operator(name: str) -> Callable[..., Any]:
    def method(self: "TracedNumber", *others: Any) -> Any:
        result = getattr(Value, name)(self, *others)
        return TracedNumber(result) if all(map(is_number, others)) else result

    return method


class TracedNumber(Value):
    """A traced Python number. It takes the dtype of the other operand, so a learning rate does not widen float32."""

    __slots__ = ()

    def __init__(self, value: Value) -> None:
        super().__init__(value.type, Identity(), (value,))

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("__add__", "__sub__", "__mul__", "__truediv__"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = map(_operator, ("__radd__", "__rsub__", "__rmul__", "__rtruediv__"))
    __pow__, __floordiv__, __mod__, __neg__ = map(_operator, ("__pow__", "__floordiv__", "__mod__", "__neg__"))
    __rpow__, __rfloordiv__, __rmod__, __abs__ = map(_operator, ("__rpow__", "__rfloordiv__", "__rmod__", "__abs__"))


def is_python_scalar(x: Any) -> bool:
    return type(x) in (bool, int, float)


def is_number(x: Any) -> bool:
    """Return whether `x` is a Python number, traced or not."""
    return is_python_scalar(x) or isinstance(x, TracedNumber)
