"""What a user says about tables and features."""

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from embedrock import arguments, risc
from embedrock.backends.keys import MAX_CAPACITY
from embedrock.backends.protocol import Combiner
from embedrock.embedding.initializers import Initializer
from embedrock.embedding.keys import DynamicKeys
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers import Optimizer
from embedrock.risc.graph import Tensor

StoredDType: TypeAlias = Literal["float32", "bfloat16", "float16"]
STORED_DTYPES = get_args(StoredDType)


@dataclass(frozen=True, kw_only=True)
class QuantizationConfig:
    """Simulated quantization: a lookup rounds each value to one of `num_buckets` levels from `lower` to `upper`.

    The stored rows and their gradients are not affected.
    """

    num_buckets: int
    lower: float
    upper: float

    def __post_init__(self) -> None:
        arguments.check_field(self, "num_buckets", arguments.integer, at_least=2)
        arguments.check_field(self, "lower", arguments.number)
        arguments.check_field(self, "upper", arguments.number, above=self.lower)

    def _round(self, x: Tensor) -> Tensor:
        quantum = (self.upper - self.lower) / (self.num_buckets - 1)
        return self.lower + quantum * risc.floor((risc.clip(x, self.lower, self.upper) - self.lower) / quantum + 0.5)


@dataclass(frozen=True)
class TableConfig:
    """A table of `vocabulary_size` rows of `dim` weights. Without an `optimizer` it is frozen.

    With `keys`, ids are any int64 or strings, and `vocabulary_size` is how many of them the table can hold. `dtype` is
    how the weights are stored: 16-bit ones are rounded stochastically, while arithmetic and slots stay float32.
    """

    name: str
    _: KW_ONLY
    vocabulary_size: int
    dim: int
    combiner: Combiner = "mean"
    optimizer: Optimizer | None = None
    initializer: Initializer | None = None
    quantization_config: QuantizationConfig | None = None
    keys: DynamicKeys | None = None
    dtype: StoredDType = "float32"

    def __post_init__(self) -> None:
        _check_name("A table", self.name)
        try:
            self._check_fields()
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"Table {self.name!r}: {error}") from None

    def _check_fields(self) -> None:
        for size in ("vocabulary_size", "dim"):
            arguments.check_field(self, size, arguments.integer, at_least=1)
        arguments.choice("combiner", self.combiner, get_args(Combiner))
        for name, kind, described in (
            ("optimizer", Optimizer, "such as er.optimizers.SGD()"),
            ("initializer", Initializer, "from er.initializers"),
            ("quantization_config", QuantizationConfig, "an er.QuantizationConfig"),
            ("keys", DynamicKeys, "an er.DynamicKeys()"),
        ):
            arguments.instance(name, getattr(self, name), kind | None, f"{described}, or None")
        if self.keys is not None:
            arguments.integer("With DynamicKeys, vocabulary_size", self.vocabulary_size, at_most=MAX_CAPACITY)
        object.__setattr__(self, "dtype", dtype_name(self.dtype, STORED_DTYPES))
        if self.optimizer is not None:
            self.optimizer._check_dim(self.dim)


@dataclass(frozen=True)
class FeatureConfig:
    """An input that reads `table`.

    With `max_sequence_length=L` its bags are not combined: it gives `[batch, L, dim]`, a bag's first L rows and then
    zeros. With `invalid_ids="drop"`, ids outside the table are left out of their bag instead of raising.
    """

    table: TableConfig
    _: KW_ONLY
    max_sequence_length: int = 0
    invalid_ids: Literal["raise", "drop"] = "raise"

    def __post_init__(self) -> None:
        arguments.instance("A feature's table", self.table, TableConfig, "an er.TableConfig")
        arguments.check_field(self, "max_sequence_length", arguments.integer, at_least=0, below=2**31)
        arguments.choice("invalid_ids", self.invalid_ids, ("raise", "drop"))
        if self.invalid_ids == "drop" and self.table.keys is not None:
            raise InvalidArgumentError(
                f"Table {self.table.name!r} has DynamicKeys, so every id is a key, -1 too, and "
                'invalid_ids="drop" would drop none. Leave padding out of the bags instead.'
            )

    @property
    def _shape(self) -> tuple[int, ...]:
        """Of one example's activation."""
        return (self.max_sequence_length, self.table.dim) if self.max_sequence_length else (self.table.dim,)


def tables_of(features: Mapping[str, FeatureConfig]) -> dict[str, TableConfig]:
    """The tables that these features read, by name, in the order of their first use."""
    if not isinstance(features, Mapping) or not features:
        raise InvalidArgumentError("features must be a dict with at least one name and its er.FeatureConfig.")
    tables: dict[str, TableConfig] = {}
    for name, feature in features.items():
        _check_name("A feature", name)
        arguments.instance(f"Feature {name!r}", feature, FeatureConfig, "an er.FeatureConfig(table)")
        known = tables.setdefault(feature.table.name, feature.table)
        if known is not feature.table and known != feature.table:
            raise InvalidArgumentError(
                f"Feature {name!r} reads a table named {known.name!r}, and so does an earlier feature, but their "
                "configurations differ. Give both the same TableConfig, or rename one."
            )
    return tables


def dtype_name(dtype: Any, options: Collection[str]) -> str:
    """NumPy's dtypes and scalar types stand for their names."""
    is_numpy = isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic))
    return arguments.choice("dtype", np.dtype(dtype).name if is_numpy else dtype, options)


def _check_name(owner: str, name: str) -> None:
    if not isinstance(name, str) or not name:
        raise InvalidArgumentError(f"{owner}'s name must be a string that is not empty, but is {name!r}.")
