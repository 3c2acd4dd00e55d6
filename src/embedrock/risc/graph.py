"""Ops, the values they make while a function is traced, and graphs of them."""

from __future__ import annotations

import abc
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np

from embedrock import dtypes, lazy, machine
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError
from embedrock.risc.templates import named

Tensor: TypeAlias = Any
"""A `Value` while a function is traced, and an array otherwise."""

MAX_RANK = 64  # NumPy's limit
_OPERATORS = {np.add, np.subtract, np.multiply, np.divide, np.power, np.floor_divide, np.remainder, np.matmul}
_OPERATORS |= {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}
_OPERATORS |= {np.bitwise_and, np.bitwise_or, np.bitwise_xor}


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: tuple[int, ...]

    @staticmethod
    def of(x: Tensor) -> TensorType:
        return x.type if isinstance(x, Value) else TensorType(x.dtype, x.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"

    def check_fits(self, cause: str) -> None:
        """Refuse a type that no array on this machine can have. `cause` names what decided the shape."""
        if self.rank > MAX_RANK:
            raise InvalidArgumentError(f"{cause} asks for a result with {self.rank} axes; the limit is {MAX_RANK}.")
        machine.check_fits(self.shape, self.dtype.itemsize, cause)


@functools.cache
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()


class Op(abc.ABC):
    """A primitive operation. Subclasses are frozen dataclasses whose fields are the op's attributes."""

    @property
    def name(self) -> str:
        return _snake_case(type(self).__name__)

    @abc.abstractmethod
    def infer(self, *operands: Any, **_: Any) -> TensorType:
        """Return the result's type, given the operands' types. Raise if the op does not accept them."""

    @abc.abstractmethod
    def evaluate(self, *operands: Any, **_: Any) -> Any:
        """Compute the result with NumPy, from arrays that `infer` accepts. It may be a view of one of them."""

    def vjp(self, *arguments: Any, **_: Any) -> Sequence[Value | None]:
        """Return each operand's cotangent, or None where it is zero.

        The arguments are `cotangent, result, *operands`.
        """
        raise InvalidArgumentError(f"{self.name} has no gradient. Wrap its inputs in er.risc.stop_gradient.")

    def __call__(self, *operands: Tensor) -> Tensor:
        """Record the op if an operand is traced, and otherwise run it at once, giving a new array."""
        operands = tuple(map(as_tensor, operands))
        type = self.infer(*map(TensorType.of, operands))
        type.check_fits(self.name)
        if any(isinstance(operand, Value) for operand in operands):
            return Value(type, self, tuple(map(as_value, operands)))
        with np.errstate(all="ignore"):
            return unshared(self.evaluate(*operands), operands)


def unshared(result: Any, others: Sequence[np.ndarray]) -> np.ndarray:
    """Return `result` as a writable array that shares no memory with `others`, copying it if need be."""
    array = np.asarray(result)
    if array.flags.writeable and not any(array is other or np.may_share_memory(array, other) for other in others):
        return array
    return array.copy()


@dataclass(frozen=True, eq=False)
class Constant(Op):
    array: np.ndarray

    def infer(self) -> TensorType:
        return TensorType.of(self.array)

    def evaluate(self) -> np.ndarray:
        return self.array


def _function(name: str, *, reflected: bool = False) -> Callable[..., Value]:
    """Make a method that calls `risc.<name>`. The lookup is deferred, because `risc` imports this module."""

    def method(self: Value, *others: Any, **options: Any) -> Value:
        """Call `er.risc.{name}` on this value.

        Args:
            *others, **options: The arguments of `er.risc.{name}` after the first.
        Returns:
            A traced value.
        Example:
            >>> show(lambda x: {example})
            Value({gives})
        """
        from embedrock import risc

        if "out" in options:  # `np.sum(value)` passes it
            self.__array__()
        result: Value = getattr(risc, name)(*((*others, self) if reflected else (self, *others)), **options)
        return result

    return method


class Value:
    """A placeholder for an array while a function is traced: its dtype and shape are known, but not its elements.

    `er.compile`, `er.grad` and an optimizer's `update` pass values to your function. They have NumPy's operators and
    subscripts, and work with `er.risc`, but not with NumPy's functions or Python's `if`.

    Example:
        >>> def show(expression):
        ...     er.compile(lambda x: print(expression(x)), np.zeros((2, 3), np.float32))
        >>> show(lambda x: 2 * x[0] + 1)
        Value(float32[3])
    """

    __slots__ = ("op", "operands", "serial", "type")
    _serials = itertools.count()

    def __init__(self, type: TensorType, op: Op | None = None, operands: tuple[Value, ...] = ()) -> None:
        self.type = type
        self.op = op  # None for an input of the traced function
        self.operands = operands
        self.serial = next(self._serials)  # operands are older than their result, so this is a topological order

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the elements.

        Example:
            >>> show(lambda x: x.dtype)
            float32
        """
        return self.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis, as Python integers.

        Example:
            >>> show(lambda x: x.shape)
            (2, 3)
        """
        return self.type.shape

    @property
    def ndim(self) -> int:
        """The number of axes.

        Example:
            >>> show(lambda x: x.ndim)
            2
        """
        return self.type.rank

    @property
    def size(self) -> int:
        """The number of elements.

        Example:
            >>> show(lambda x: x.size)
            6
        """
        return self.type.size

    def __repr__(self) -> str:
        return f"Value({self.type})"

    def __bool__(self) -> NoReturn:
        raise InvalidArgumentError(
            f"Python's `if`, `and`, `or`, `min` and `max` need a number, but this {self.type} is being traced and has "
            "none yet. Choose with er.risc.where(condition, a, b), er.risc.minimum or er.risc.maximum."
        )

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgumentError(
            f"This {self.type} is being traced and has no elements yet, so NumPy and `math` cannot work on it and it "
            "cannot decide a shape. Use the function of the same name in er.risc, not NumPy, or pass a constant."
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Value:
        """Handle `array + value` and the like, which NumPy turns into calls of `np.add` and other ufuncs."""
        if ufunc not in _OPERATORS or method != "__call__" or options:
            self.__array__()
        return _function(ufunc.__name__)(*operands)

    __float__ = __int__ = __index__ = __array__
    __hash__ = object.__hash__

    __add__, __radd__ = _function("add"), _function("add", reflected=True)
    __sub__, __rsub__ = _function("subtract"), _function("subtract", reflected=True)
    __mul__, __rmul__ = _function("multiply"), _function("multiply", reflected=True)
    __truediv__, __rtruediv__ = _function("divide"), _function("divide", reflected=True)
    __pow__, __rpow__ = _function("power"), _function("power", reflected=True)
    __floordiv__, __rfloordiv__ = _function("floor_divide"), _function("floor_divide", reflected=True)
    __mod__, __rmod__ = _function("remainder"), _function("remainder", reflected=True)
    __matmul__, __rmatmul__ = _function("matmul"), _function("matmul", reflected=True)
    __and__, __rand__ = _function("bitwise_and"), _function("bitwise_and", reflected=True)
    __or__, __ror__ = _function("bitwise_or"), _function("bitwise_or", reflected=True)
    __xor__, __rxor__ = _function("bitwise_xor"), _function("bitwise_xor", reflected=True)
    __lt__, __le__ = _function("less"), _function("less_equal")
    __gt__, __ge__ = _function("greater"), _function("greater_equal")
    __eq__, __ne__ = _function("equal"), _function("not_equal")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _function("negative"), _function("abs"), _function("invert")
    astype = named(_function("astype"), "astype", example='x.astype("int32")', gives="int32[2, 3]")
    sum = named(_function("sum"), "sum", example="x.sum(axis=0)", gives="float32[3]")
    mean = named(_function("mean"), "mean", example="x.mean()", gives="float32[]")
    max = named(_function("max"), "max", example="x.max(axis=1)", gives="float32[2]")
    min = named(_function("min"), "min", example="x.min(axis=1, keepdims=True)", gives="float32[2, 1]")
    squeeze = named(_function("squeeze"), "squeeze", example="x[:1].squeeze()", gives="float32[3]")

    @property
    def T(self) -> Value:
        """This value with its axes reversed.

        Example:
            >>> show(lambda x: x[None].T)
            Value(float32[3, 2, 1])
        """
        return self.transpose()

    @property
    def mT(self) -> Value:
        """This value with its last two axes exchanged.

        Example:
            >>> show(lambda x: x[None].mT)
            Value(float32[1, 3, 2])
        """
        return _function("matrix_transpose")(self)

    def __pos__(self) -> Value:
        return self

    def __getitem__(self, index: Any) -> Value:
        from embedrock.risc.indexing import subscript

        return subscript(self, index)

    def reshape(self, *shape: Any) -> Value:
        """Call `er.risc.reshape` on this value.

        Args:
            *shape: The new sizes, one by one or as a tuple. One may be -1.
        Returns:
            A traced value of that shape.
        Example:
            >>> show(lambda x: x.reshape(-1, 2))
            Value(float32[3, 2])
        """
        return _function("reshape")(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Value:
        """Call `er.risc.transpose` on this value.

        Args:
            *axes: The new order of the axes, one by one or as a tuple. By default, they are reversed.
        Returns:
            A traced value with its axes in that order.
        Example:
            >>> show(lambda x: x[None].transpose(1, 0, 2))
            Value(float32[2, 1, 3])
        """
        return _function("transpose")(self, axes[0] if len(axes) == 1 else axes or None)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"A {self.type} has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Value]:
        return map(self.__getitem__, range(len(self)))


def as_tensor(x: Any) -> Tensor:
    """Return `x` itself if it is traced, and otherwise convert it to an array of a supported dtype."""
    if isinstance(x, Value):
        return x
    try:
        array = np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"Expected an array, but this {type(x).__name__} is not one: {error}") from None
    if array is not x and isinstance(x, np.ndarray) and np.ma.isMaskedArray(x):  # np.ma is slow to import
        raise InvalidArgumentError("Expected a plain array, but this one has a mask, which would be ignored.")
    if array.dtype not in dtypes.ANY:
        raise InvalidArgumentError(f"Expected an array of numbers, but got a {type(x).__name__} of {array.dtype}.")
    return array


def as_value(x: Any) -> Value:
    """Return `x` itself if it is traced, and otherwise a constant that holds a copy of it."""
    if isinstance(x, Value):
        return x
    TensorType.of(x := as_tensor(x)).check_fits("Copying a constant")
    array = np.array(x, order="C")
    array.flags.writeable = False
    return Value(TensorType.of(array), Constant(array))


@dataclass(frozen=True, eq=False)
class Graph:
    """A traced function: the ops that compute `outputs` from `inputs`."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @lazy.attribute
    def nodes(self) -> tuple[tuple[Value, Op], ...]:
        """Each value that the outputs need, other than the inputs, with its op, in topological order."""
        seen, pending, nodes = set(self.inputs), list(self.outputs), []
        while pending:
            value = pending.pop()
            if value in seen:
                continue
            if value.op is None:
                raise InvalidArgumentError(f"A traced {value.type} was used outside the function that it belongs to.")
            seen.add(value)
            nodes.append((value, value.op))
            pending += value.operands
        return tuple(sorted(nodes, key=lambda node: node[0].serial))

    @lazy.attribute
    def structure(self) -> tuple[Any, ...]:
        """A hashable description that two graphs share only if they compute the same thing in the same way."""
        numbers = {value: number for number, value in enumerate(self.inputs)}
        nodes = []
        for value, op in self.nodes:
            numbers[value] = len(numbers)
            what = op.array.tobytes() if isinstance(op, Constant) else op
            nodes.append((value.type, what, *(numbers[operand] for operand in value.operands)))
        return tuple(value.type for value in self.inputs), tuple(nodes), tuple(map(numbers.get, self.outputs))

    def inline(self, *arguments: Value) -> list[Value]:
        """Replay the graph on `arguments` and return its outputs. Even ops on constants alone are copied."""
        copies = dict(zip(self.inputs, arguments, strict=True))
        for value, op in self.nodes:
            copies[value] = Value(value.type, op, tuple(copies[operand] for operand in value.operands))
        return [copies[value] for value in self.outputs]

    def evaluate(self, *arguments: np.ndarray) -> list[np.ndarray]:
        """Run the graph with NumPy on arrays of the input types, and return the outputs as new arrays."""
        last_use = {operand: value for value, _ in self.nodes for operand in value.operands}
        kept = set(self.outputs)
        arrays: dict[Value, Any] = dict(zip(self.inputs, arguments, strict=True))
        with np.errstate(all="ignore"):
            for value, op in self.nodes:
                result = op.evaluate(*(arrays[operand] for operand in value.operands))
                arrays[value] = np.asarray(result) if isinstance(result, np.generic) else result
                for operand in set(value.operands) - kept:
                    if last_use[operand] is value:
                        del arrays[operand]
        results, taken = [], {id(_owner(array)) for array in arguments}  # comparing each pair would be quadratic
        for array in map(arrays.__getitem__, self.outputs):
            owner = _owner(array)
            is_ours = array.flags.writeable and owner.flags.owndata and id(owner) not in taken
            results.append(array if is_ours else array.copy())
            taken.add(id(owner))
        return results


def _owner(array: np.ndarray) -> np.ndarray:
    """Follow `base` to the array that `array` is a view of, which may be itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
