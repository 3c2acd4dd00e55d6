"""Control-flow ops: branches, loops and run-time checks. They may have several results."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from embedrock import dtypes
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Graph, Op, TensorType, Value
from embedrock.risc.ops.backprop import backpropagate
from embedrock.risc.ops.bundles import BundleType, Part
from embedrock.risc.tracing import trace

Runner: TypeAlias = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


class Control(Op):
    """An op that runs in Python on every back end, and may hold graphs. Its result is a bundle."""

    @abc.abstractmethod
    def infer(self, *_: TensorType) -> BundleType: ...

    @abc.abstractmethod
    def runner(self, prepare: Callable[[Graph], Runner]) -> Runner:
        """Return the op as a function of arrays.

        `prepare` turns each inner graph into a function, and may compile it.
        """

    def evaluate(self, *operands: np.ndarray) -> list[np.ndarray]:
        return self.runner(lambda graph: lambda arrays: graph.evaluate(*arrays))(operands)

    def record(self, *operands: Value) -> list[Value]:
        """Add the op to the trace, and return its results.

        It does not run now, even on constants: a loop may not end.
        """
        bundle = Value(type := self.infer(), self, operands)
        return [Value(part, Part(number), (bundle,)) for number, part in enumerate(type.parts)]


@dataclass(frozen=True, eq=False)
class Condition(Control):
    """Runs one of two graphs. The operands are a bool scalar that chooses, and then the inputs of both graphs."""

    if_true: Graph
    if_false: Graph

    def infer(self, *_: TensorType) -> BundleType:
        return BundleType.holding(value.type for value in self.if_true.outputs)

    def runner(self, prepare: Callable[[Graph], Runner]) -> Runner:
        if_true, if_false = prepare(self.if_true), prepare(self.if_false)
        return lambda operands: (if_true if operands[0] else if_false)(operands[1:])

    def vjp(
        self, cotangents: dict[int, Value], result: Value, pred: Value, *operands: Value, wanted: Container[Value]
    ) -> list[Value | None]:
        """Build a second `Condition`, whose branches recompute the original ones and backpropagate through them."""
        floats = [i for i, x in enumerate(operands) if x in wanted and x.dtype in dtypes.INEXACT]

        def backward(branch: Graph, *values: Value) -> list[Value]:
            outputs = branch.inline(*values[: len(operands)])
            return backpropagate([outputs[i] for i in cotangents], values[len(operands) :], [values[i] for i in floats])

        inputs = (*operands, *cotangents.values())
        branches = (
            trace(functools.partial(backward, branch), *(value.type for value in inputs))
            for branch in (self.if_true, self.if_false)
        )
        gradients = dict(zip(floats, Condition(*branches).record(pred, *inputs), strict=True))
        return [None, *map(gradients.get, range(len(operands)))]


@dataclass(frozen=True, eq=False)
class While(Control):
    """Repeats `body` while `test` is true.

    Both take all the operands, and `body`'s outputs replace the leading ones.
    """

    test: Graph
    body: Graph

    def infer(self, *_: TensorType) -> BundleType:
        return BundleType.holding(value.type for value in self.body.outputs)

    def runner(self, prepare: Callable[[Graph], Runner]) -> Runner:
        test, body, count = prepare(self.test), prepare(self.body), len(self.body.outputs)

        def run(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
            arrays = list(operands)
            while test(arrays)[0]:
                arrays[:count] = body(arrays)
            return arrays[:count]

        return run


@dataclass(frozen=True)
class CheckFits(Control):
    """Passes an integer scalar through, and raises at run time if `dtype` cannot hold it."""

    dtype: dtypes.DType
    operand: TensorType

    def infer(self, *_: TensorType) -> BundleType:
        return BundleType.holding([self.operand])

    def runner(self, prepare: Callable[[Graph], Runner]) -> Runner:
        limits = np.iinfo(self.dtype)

        def run(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
            if not limits.min <= (number := operands[0].item()) <= limits.max:
                raise InvalidArgumentError(f"{number} does not fit in {self.dtype.name}.")
            return list(operands)

        return run
