"""The contents of a TPU embedding configuration, as plain dataclasses with Embedrock's names."""

import os
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias


class Serializable(Protocol):
    def SerializeToString(self) -> bytes: ...


Source: TypeAlias = str | bytes | bytearray | memoryview | os.PathLike[str] | Serializable


@dataclass(frozen=True, kw_only=True)
class Quantization:
    num_buckets: int
    lower: float
    upper: float


@dataclass(frozen=True, kw_only=True)
class Table:
    """One table.

    `optimizer` names a class of `er.optimizers`, and `keywords` are its arguments but for a dynamic rate.
    """

    name: str
    vocabulary_size: int
    dim: int
    optimizer: str
    keywords: dict[str, Any]
    learning_rate_tag: int | None
    quantization: Quantization | None


@dataclass(frozen=True, kw_only=True)
class Feature:
    """One feature. `input_shape` is the shape of its activations without the last axis, or None if it is not fixed."""

    name: str
    table_id: int
    input_shape: tuple[int, ...] | None


@dataclass(frozen=True, kw_only=True)
class Configuration:
    """A whole configuration. A table's id is its position in `tables`. `text` is the message in canonical text form."""

    tables: tuple[Table, ...]
    features: tuple[Feature, ...]
    mode: str
    num_hosts: int
    sharding_strategy: Literal["div", "mod"]
    text: str
