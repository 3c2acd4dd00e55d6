"""What a TPU embedding configuration says, in Embedrock's words."""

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
    """`optimizer` names a class of `er.optimizers`. `keywords` are its arguments, less a dynamic learning rate."""

    name: str
    vocabulary_size: int
    dim: int
    optimizer: str
    keywords: dict[str, Any]
    learning_rate_tag: int | None
    quantization: Quantization | None


@dataclass(frozen=True, kw_only=True)
class Feature:
    """`input_shape` is the shape of its activations without the last axis, or None if nothing fixes it."""

    name: str
    table_id: int
    input_shape: tuple[int, ...] | None


@dataclass(frozen=True, kw_only=True)
class Configuration:
    """A table's id is its position in `tables`. `text` is the whole message in one canonical spelling."""

    tables: tuple[Table, ...]
    features: tuple[Feature, ...]
    mode: str
    num_hosts: int
    sharding_strategy: Literal["div", "mod"]
    text: str
