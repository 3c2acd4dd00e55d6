"""How an op has several results: its value is a bundle, which only `Part` may take as an operand."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from embedrock.risc.graph import Op, TensorType, Value


@dataclass(frozen=True)
class BundleType(TensorType):
    """At run time a bundle is a list of arrays. Its cotangent is a dict from the number of a part to that part's."""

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
