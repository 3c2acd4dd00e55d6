"""The configuration of tables and features, and how a table is cut into shards."""

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from embedrock import arguments
from embedrock.backends.keys import MAX_CAPACITY
from embedrock.backends.protocol import Combiner, InvalidIds
from embedrock.embedding.initializers import Initializer
from embedrock.embedding.keys import DynamicKeys
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers import Optimizer
from embedrock.optimizers.rules import check_dim

StoredDType: TypeAlias = Literal["float32", "bfloat16", "float16"]
STORED_DTYPES = get_args(StoredDType)
Strategy: TypeAlias = Literal["div", "mod"]


@dataclass(frozen=True, kw_only=True)
class QuantizationConfig:
    """Simulates quantization: a lookup rounds each value to the nearest of some evenly spaced levels.

    The stored rows and their gradients are not affected.

    Args:
        num_buckets: The number of levels, at least 2.
        lower, upper: The lowest and the highest level. Values beyond them are clipped.
    Raises:
        InvalidArgumentError: There are fewer than 2 levels, or `upper` is not above `lower`.
    Example:
        >>> levels = er.QuantizationConfig(num_buckets=5, lower=-1, upper=1)
        >>> start = er.initializers.Constant(0.4)
        >>> table = er.TableConfig("t", vocabulary_size=10, dim=2, initializer=start, quantization_config=levels)
        >>> er.Embedding({"x": er.FeatureConfig(table)}).lookup({"x": [3]})["x"].tolist()
        [[0.5, 0.5]]
    """

    num_buckets: int
    lower: float
    upper: float

    def __post_init__(self) -> None:
        arguments.check_field(self, "num_buckets", arguments.integer, at_least=2)
        arguments.check_field(self, "lower", arguments.number)
        arguments.check_field(self, "upper", arguments.number, above=self.lower)


@dataclass(frozen=True)
class TableConfig:
    """Describes an embedding table: its size, how its rows are combined, and how they are trained.

    Args:
        name: The table's name in checkpoints and messages. With the engine's seed, it decides the first values.
        vocabulary_size: The number of rows. With `keys`, it is how many keys the table can hold.
        dim: The number of weights in a row.
        combiner: How a bag's rows become one vector: "sum" adds them, each times its weight, "mean" divides that sum
            by the total weight, and "sqrtn" by the root of the sum of the squared weights. An empty bag gives zeros.
        optimizer: One of `er.optimizers`, or your own. Without one, the table is frozen.
        initializer: One of `er.initializers`. The default is `TruncatedNormal()`, unless the optimizer has its own.
        quantization_config: An `er.QuantizationConfig`, to round the rows at each lookup.
        keys: An `er.DynamicKeys`, to accept any int64 or string as an id.
        dtype: How the weights are stored: "float32", "bfloat16" or "float16". Updates to 16-bit weights are rounded
            stochastically. Arithmetic and the optimizer's slots stay float32.
    Raises:
        InvalidArgumentError: An argument has the wrong type or is out of range.
    Example:
        >>> items = er.TableConfig("items", vocabulary_size=1000, dim=16, optimizer=er.optimizers.Adagrad())
        >>> items.combiner
        'mean'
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
        check_dim(self.optimizer, self.dim)


@dataclass(frozen=True)
class FeatureConfig:
    """Describes one input of a model, which gives each example a bag of ids in a table.

    Args:
        table: The table that it reads. Several features may share one.
        max_sequence_length: If positive, a bag is not combined. The activations are then `[batch, length, dim]`: the
            bag's first rows in order, followed by zeros.
        invalid_ids: What an id outside the table does: "raise" an error, or "drop" out of its bag. "zero" is like
            "drop", but in a sequence the id keeps its place, as a row of zeros.
        padding_id: An id of the table that stands for nothing. It is left out of its bag and gets no gradient. In a
            sequence it keeps its place, as a row of zeros.
    Raises:
        InvalidArgumentError: An argument has the wrong type or is out of range, or would leave ids out of a table
            with `DynamicKeys`.
    Example:
        >>> items = er.TableConfig("items", vocabulary_size=1000, dim=16)
        >>> engine = er.Embedding({"history": er.FeatureConfig(items, max_sequence_length=5, invalid_ids="drop")})
        >>> engine.lookup({"history": er.Ragged([7, -1, 9], [0, 3])})["history"].shape
        (1, 5, 16)
    """

    table: TableConfig
    _: KW_ONLY
    max_sequence_length: int = 0
    invalid_ids: InvalidIds = "raise"
    padding_id: int | None = None

    def __post_init__(self) -> None:
        arguments.instance("A feature's table", self.table, TableConfig, "an er.TableConfig")
        arguments.check_field(self, "max_sequence_length", arguments.integer, at_least=0, below=2**31)
        arguments.choice("invalid_ids", self.invalid_ids, get_args(InvalidIds))
        if self.padding_id is not None:
            arguments.check_field(self, "padding_id", arguments.integer, at_least=0, below=self.table.vocabulary_size)
        if self.table.keys is not None and (self.invalid_ids != "raise" or self.padding_id is not None):
            raise InvalidArgumentError(
                f"Table {self.table.name!r} has DynamicKeys, so every id is a key, -1 too, and neither "
                "invalid_ids nor padding_id can leave one out. Leave padding out of the bags instead."
            )


def activation_shape(feature: FeatureConfig) -> tuple[int, ...]:
    """Return the shape of one example's activation."""
    return (feature.max_sequence_length, feature.table.dim) if feature.max_sequence_length else (feature.table.dim,)


def shard_rows(rows: int, num_shards: int, shard_id: int, strategy: Strategy) -> range:
    """Return a shard's rows: consecutive ones for "div", every `num_shards`-th for "mod". Early shards get extras."""
    num_shards = arguments.integer("num_shards", num_shards, at_least=1, below=2**31)
    shard_id = arguments.integer("shard_id", shard_id, at_least=0, below=num_shards)
    if arguments.choice("sharding_strategy", strategy, ("div", "mod")) == "mod":
        return range(shard_id, rows, num_shards)
    size, odd = divmod(rows, num_shards)
    start = shard_id * size + min(shard_id, odd)
    return range(start, start + size + (shard_id < odd))


def tables_of(features: Mapping[str, FeatureConfig]) -> dict[str, TableConfig]:
    """Check `features`, and return the tables that they read, by name, in the order of first use."""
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
    """Return the name of `dtype`, which is one of `options`, given as a string or as NumPy's dtype or scalar type."""
    is_numpy = isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic))
    return arguments.choice("dtype", np.dtype(dtype).name if is_numpy else dtype, options)


def _check_name(owner: str, name: str) -> None:
    if not isinstance(name, str) or not name:
        raise InvalidArgumentError(f"{owner}'s name must be a string that is not empty, but is {name!r}.")
