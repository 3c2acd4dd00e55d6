"""Support for ops with several results. Such an op returns a *bundle*, and only `Part` may take one as an operand."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from embedrock.risc.graph import Op, TensorType, Value


@dataclass(frozen=True)
class BundleType(TensorType):
    """The type of a bundle, which is a list of arrays at run time.

    Its cotangent is a dict from part number to cotangent.
    """

    parts: tuple[TensorType, ...]

    @staticmethod
    def holding(parts: Iterable[TensorType]) -> "BundleType":
        return BundleType(np.dtype(object), (), tuple(parts))

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.parts))})"


@dataclass(frozen=True)
class Part(Op):
    number: int

    def infer(self, bundle: BundleType) -> TensorType:
        return bundle.parts[self.number]

    def evaluate(self, bundle: list[np.ndarray]) -> np.ndarray:
        return bundle[self.number]

    def vjp(self, cotangent: Value, result: Value, bundle: Value) -> list[Any]:
        return [{self.number: cotangent}]
