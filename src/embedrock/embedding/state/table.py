"""One table's rows, slots and keys in a back end's memory."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import ml_dtypes
import numpy as np

from embedrock import arguments, lazy, risc
from embedrock.backends.keys import Keyed, KeyedBackend, KeyMap, KeyPolicy
from embedrock.backends.protocol import Backend, Buffer, TableBuffers
from embedrock.backends.rule import Rule, RuleInputs
from embedrock.dtypes import HALVES, DType, as_dtype, float32
from embedrock.embedding import initializers
from embedrock.embedding.config import TableConfig
from embedrock.embedding.inputs import as_array, read_floats
from embedrock.embedding.keys import HISTORY, KEYS, checked_keys, own_part, read_keys
from embedrock.embedding.state.snapshot import TableSnapshot
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers.base import Row, Step
from embedrock.optimizers.rules import Rules
from embedrock.risc import Value
from embedrock.risc.graph import Tensor
from embedrock.risc.random import random_bits, unit_interval

T = TypeVar("T")


class Held(NamedTuple):
    """The part of a table that one process has."""

    rows: range
    """For raw keys, only their number matters."""
    holder: int = 0
    holders: int = 1
    """Among how many ranks its raw keys are split."""


class TableState:
    """The rows of one table that this process holds. They start as zeros, and only `EngineState` writes them.

    Methods take a row's number in the whole table, whichever part of it is `held`.
    """

    def __init__(
        self,
        config: TableConfig,
        rules: Rules,
        number: int,
        seed: int,
        backend: Backend,
        held: Held,
        buffers: TableBuffers,
        traced: dict[object, Any],
    ) -> None:
        self._traced = traced  # the rules of all the engine's tables, most of which are usually alike
        self.config, self.rules, self.number, self.held, self._backend = config, rules, number, held.rows, backend
        self.part = held
        self.is_split = held.holders > 1
        """Whether it has raw keys, and other ranks have some of them."""
        self.all_rows = range(len(held.rows)) if config.keys else held.rows
        """The rows that are `held`, as the methods number them. Those of raw keys start at 0 on every rank."""
        self.widths = rules.widths
        self.arrays = dict(zip(self.widths, buffers.arrays, strict=True))
        key = random_key(seed, config.name)
        self.for_lookup = dataclasses.replace(buffers, transform=_transform(config), number=number, key=key)
        update = self._shared("update", lambda: rules.update(as_dtype(config.dtype), held.rows.start))
        self.for_update = dataclasses.replace(self.for_lookup, rule=update)
        self.keys: KeyMap | None = None
        self.keyed: dict[TableBuffers, Keyed] = {}
        if (policy := key_policy(config, held, seed)) is not None:
            self.keys = cast(KeyedBackend, backend).key_map(policy)
            self.for_update = dataclasses.replace(self.for_update, arrays=tuple(x[:-1] for x in buffers.arrays))
            self.keyed = {self.for_lookup: Keyed(self.keys, None), self.for_update: Keyed(self.keys, self._start)}

    def initialize(self) -> None:
        if self.keys is None:  # a key's row is initialised when the key is admitted
            self._backend.rewrite(self.for_update, self._start, self._local(self.held))

    def write(self, array: str, rows: range, values: np.ndarray) -> None:
        self._backend.upload(values, self._view(array, rows))

    def reset_slots(self, rows: range, learning_rate: float, count: int) -> None:
        self._backend.rewrite(self.for_update, self._resume, self._local(rows), learning_rate, count)

    def change(self, method: str, learning_rate: float, count: int) -> None:
        function: Callable[[Row, Step], Row] = getattr(self.config.optimizer, method)
        rule = self._shared(method, lambda: self.rules.change(function))
        self._backend.rewrite(self.for_update, rule, self._local(self.all_rows), learning_rate, count)

    def snapshot(self, rows: range, step_count: int | None = None, *, history: bool) -> TableSnapshot:
        """Describe `rows` without copying them. With keys, it has all rows in use, and with `history` their usage."""
        keys = {}
        if self.keys is not None:
            rows = range(len(self.keys))
            keys = read_keys(self.keys, history=history and self.config.optimizer is not None)
        arrays = {array: functools.partial(self._read, array, rows) for array in self.widths}
        return TableSnapshot(self.config.name, rows, arrays, keys, step_count)

    def checked(self, state: Mapping[str, Any], rows: range | None) -> TableSnapshot:
        """Check a caller's arrays for `rows`. By default each is either the held rows or the whole table."""
        name, keys, arrays = self.config.name, {}, {}
        arguments.instance(f"The state of table {name!r}", state, Mapping, 'a dict such as {"parameters": array}')
        first = [] if self.keys is None else [KEYS]
        if state.keys() - (HISTORY if first else ()) not in ({*first, "parameters"}, {*first, *self.widths}):
            alone = " and ".join(map(repr, [*first, "parameters"]))
            raise InvalidArgumentError(
                f"Table {name!r} takes {[*first, *self.widths]}, or {alone} alone, but was given {list(state)}."
            )
        may_be_whole, rows = rows is None, self.held if rows is None else rows
        if self.keys is not None:
            if self.is_split:
                state = own_part(self.keys, state)
            elif not self.held:  # another rank has the whole table
                state = {key: state[key][:0] for key in state if key not in HISTORY}
            keys = checked_keys(self.keys, state)
            may_be_whole, rows = False, range(len(keys[KEYS]))
        for array in filter(state.__contains__, self.widths):
            what, values = f"{array!r} of table {name!r}", state[array]
            dtype = as_dtype(self.config.dtype) if array == "parameters" else float32
            is_stored_form = isinstance(values, np.ndarray) and values.dtype == dtype
            values = as_array(what, values.astype(float32, copy=False) if is_stored_form else values)
            if may_be_whole and values.shape[:1] == (self.config.vocabulary_size,):
                values = values[rows.start : rows.stop]
            check_range(what, read_floats(what, values, (len(rows), self.widths[array])), dtype)
            arrays[array] = values.__getitem__
        return TableSnapshot(name, rows, arrays, keys)

    def _read(self, array: str, rows: range, part: slice) -> np.ndarray:
        values, quantized = self._backend.download(self._view(array, rows[part])), self.for_lookup.quantized
        return quantized.decode(values) if quantized else values

    @lazy.attribute
    def _start(self) -> Rule:
        return self._shared("start", lambda: self.rules.start(self._first_values))

    @lazy.attribute
    def _resume(self) -> Rule:
        return self._shared("resume", self.rules.resume)

    def _shared(self, name: str, trace: Callable[[], T]) -> T:
        """Trace a rule once for all tables that agree in what it reads. A user's object agrees only with itself."""
        parts = self.config.optimizer, self.config.initializer
        likeness = (repr(x) if type(x).__module__.startswith("embedrock.") else id(x) for x in parts)
        if (key := (name, *likeness, self.config.dim, self.config.dtype, self.held.start)) not in self._traced:
            self._traced[key] = trace()
        return cast(T, self._traced[key])

    def _view(self, array: str, rows: range) -> Buffer:
        rows = self._local(rows)
        return self.arrays[array][rows.start : rows.stop : rows.step]

    def _local(self, rows: range) -> range:
        return range(rows.start - self.all_rows.start, rows.stop - self.all_rows.start, rows.step)

    def _first_values(self, inputs: RuleInputs[Value]) -> Tensor:
        value = self.rules.initial_value
        usual = initializers.TruncatedNormal() if value is None else initializers.Constant(value)
        uniform = unit_interval(random_bits(random_bits(inputs.key, inputs.row + self.all_rows.start), inputs.column))
        return initializers.sample(self.config.initializer or usual, uniform, self.config.dim)


def key_policy(config: TableConfig, held: Held, seed: int) -> KeyPolicy | None:
    if (keys := config.keys) is None:
        return None
    return KeyPolicy(config.name, len(held.rows), keys.min_count, keys.evict, random_key(seed, config.name), *held[1:])


def check_range(what: str, values: np.ndarray, dtype: DType) -> None:
    """Refuse finite values that a 16-bit `dtype` would turn into infinities."""
    if dtype in HALVES and values.size:
        limit = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        may_exceed = not -limit <= values.min() <= values.max() <= limit
        if may_exceed and len(beyond := values[np.isfinite(values) & (np.abs(values) > limit)]):
            raise InvalidArgumentError(f"{what} has the value {beyond[0]}, but {dtype} ends at {limit:g}.")


def _transform(config: TableConfig) -> Rule | None:
    """Trace the simulated quantization that a lookup applies to each row, if the table has one."""
    if (levels := config.quantization_config) is None:
        return None

    def quantized(inputs: RuleInputs[Value]) -> list[Tensor]:
        row, quantum = inputs.arrays[0], (levels.upper - levels.lower) / (levels.num_buckets - 1)
        level = risc.floor((risc.clip(row, levels.lower, levels.upper) - levels.lower) / quantum + 0.5)
        rounded = levels.lower + quantum * level
        # Unknown keys read a row of zeros, which must stay zeros even if 0 is not a level.
        return [rounded if config.keys is None else risc.where(risc.equal(row, 0), row, rounded)]

    return Rule.trace(quantized, [config.dim])


def random_key(seed: int, name: str) -> int:
    digest = hashlib.blake2b(f"{seed}:{name}".encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
