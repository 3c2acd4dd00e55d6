"""The state of an engine: each table's rows, slots and step count."""

import dataclasses
import functools
import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import ml_dtypes
import numpy as np

from embedrock import arguments, risc
from embedrock.backends import protocol
from embedrock.backends.keys import Keyed, KeyedBackend, KeyedPlan, KeyMap, KeyPolicy
from embedrock.backends.protocol import Backend, Bags, Buffer, Plan, Route
from embedrock.backends.rule import Rule, RuleInputs
from embedrock.dtypes import HALVES, DType, as_dtype, float32
from embedrock.embedding import initializers
from embedrock.embedding.config import TableConfig
from embedrock.embedding.inputs import read_floats
from embedrock.embedding.keys import HISTORY, KEYS, checked_keys, read_keys, write_keys
from embedrock.embedding.rates import Rates
from embedrock.embedding.storage import Need, Storage
from embedrock.errors import InvalidArgumentError
from embedrock.locks import Lock
from embedrock.optimizers.rules import Rules
from embedrock.risc import Value
from embedrock.risc.graph import Tensor
from embedrock.risc.random import random_bits, unit_interval


class Table:
    """The `held` rows of one table, in a back end's memory. They start as zeros.

    Methods take a row's number in the whole table, whichever part of it this process holds.
    """

    def __init__(
        self,
        config: TableConfig,
        rules: Rules,
        number: int,
        seed: int,
        backend: Backend,
        held: range,
        memory: protocol.Table,
    ) -> None:
        self.held = held
        self.config, self.number, self._rules, self._backend = config, number, rules, backend
        self.widths = rules.widths
        """Of "parameters" and then of each slot."""
        self.counts_every_call = config.optimizer is not None and config.optimizer._counts_every_call
        self._arrays = dict(zip(self.widths, memory.arrays, strict=True))
        self.frozen = dataclasses.replace(
            memory, transform=_transform(config), number=number, key=_key(seed, config.name)
        )
        """The table as lookups see it."""
        self.stored = dataclasses.replace(self.frozen, rule=rules.update(as_dtype(config.dtype), held.start))
        self.keys: KeyMap | None = None
        self.keyed: dict[protocol.Table, Keyed] = {}
        if (policy := _policy(config, held, seed)) is not None:
            self.keys = cast(KeyedBackend, backend).key_map(policy)
            self.stored = dataclasses.replace(self.stored, arrays=tuple(array[:-1] for array in memory.arrays))
            self.keyed = {self.frozen: Keyed(self.keys, None), self.stored: Keyed(self.keys, self._start)}

    @property
    def in_use(self) -> range:
        """The held rows, less those that no key has yet."""
        return self.held if self.keys is None else range(len(self.keys))

    def initialize(self) -> None:
        if self.keys is None:
            self._backend.rewrite(self.stored, self._start, self._local(self.held))

    def dtype_of(self, array: str) -> DType:
        return as_dtype(self.config.dtype) if array == "parameters" else float32

    def read(self, array: str, rows: range) -> np.ndarray:
        """A copy of some rows of "parameters" or of a slot, in their own dtype."""
        values, quantized = self._backend.download(self._view(array, rows)), self.stored.quantized
        return quantized.decode(values) if quantized else values

    def write(self, array: str, rows: range, values: np.ndarray) -> None:
        self._backend.upload(values, self._view(array, rows))

    def reset_slots(self, rows: range, learning_rate: float, count: int) -> None:
        self._backend.rewrite(self.stored, self._resume, self._local(rows), learning_rate, count)

    @functools.cached_property
    def _start(self) -> Rule:
        return self._rules.start(self._first_values)

    @functools.cached_property
    def _resume(self) -> Rule:
        return self._rules.resume()

    def _view(self, array: str, rows: range) -> Buffer:
        rows = self._local(rows)
        return self._arrays[array][rows.start : rows.stop : rows.step]

    def _local(self, rows: range) -> range:
        return range(rows.start - self.held.start, rows.stop - self.held.start, rows.step)

    def _first_values(self, inputs: RuleInputs[Value]) -> Tensor:
        value = None if self.config.optimizer is None else self.config.optimizer._initial_value
        usual = initializers.TruncatedNormal() if value is None else initializers.Constant(value)
        uniform = unit_interval(random_bits(random_bits(inputs.key, inputs.row + self.held.start), inputs.column))
        return (self.config.initializer or usual)._sample(uniform, self.config.dim)


def _transform(config: TableConfig) -> Rule | None:
    """Unknown keys read a row of zeros, which must stay zeros even if that is not among the levels."""
    if (quantization := config.quantization_config) is None:
        return None

    def rounded(inputs: RuleInputs[Value]) -> list[Tensor]:
        levels = quantization._round(stored := inputs.arrays[0])
        return [levels if config.keys is None else risc.where(risc.equal(stored, 0), stored, levels)]

    return Rule.trace(rounded, [config.dim])


def _key(seed: int, name: str) -> int:
    digest = hashlib.blake2b(f"{seed}:{name}".encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class Tables(Mapping[str, Table]):
    """All tables of an engine by name, in the order of their numbers. Hold `lock` to read or change any of it."""

    def __init__(
        self,
        configs: Sequence[TableConfig],
        seed: int,
        backend: Backend,
        held: Mapping[str, range] | None,
        storage: Storage,
    ) -> None:
        held = held or {config.name: range(config.vocabulary_size) for config in configs}
        self.backend, self.storage, self.lock, self.rates = backend, storage, Lock(), Rates(configs)
        rules = [Rules(config.optimizer, config.dim) for config in configs]
        needs = [_need(config, rule, held[config.name]) for config, rule in zip(configs, rules, strict=True)]
        sizes = {need.table: storage.memory(backend, need) for need in needs}
        for config in configs:
            _check_device(config, backend, storage)
            if policy := _policy(config, held[config.name], seed):
                sizes[config.name] += cast(KeyedBackend, backend).key_map_footprint(policy)
        _check_memory(configs, sizes, backend)
        self._tables = {
            config.name: Table(config, rules[i], i, seed, backend, held[config.name], memory)
            for i, (config, memory) in enumerate(zip(configs, storage.allocate(backend, needs), strict=True))
        }
        self._keyed = {view: keyed for table in self.values() for view, keyed in table.keyed.items()}
        self.counts = np.zeros(len(configs), np.int64)
        """The steps that each table has taken."""
        self.latest_rates = self.rates.constants

    def __getitem__(self, name: str) -> Table:
        return self._tables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def named(self, name: str) -> Table:
        """The table that a caller asks for."""
        return self._tables[arguments.choice("The table's name", name, self._tables)]

    def plan(self, routes: Sequence[Route], *, update: bool) -> Plan:
        """Lookups take the tables' `frozen` views. Hold `lock` to run it."""
        if any(route.table in self._keyed for route in routes):
            return KeyedPlan(cast(KeyedBackend, self.backend), routes, self._keyed, update=update)
        return self.backend.plan(routes, float32, update=update)

    def steps(self, trained: Collection[str], paused: Collection[str]) -> np.ndarray:
        """For each table, 1 if an update of the `trained` ones advances its step count."""
        advances = [name in trained or (table.counts_every_call and name not in paused) for name, table in self.items()]
        return np.array(advances, np.int64)

    def step(
        self, plan: Plan, parts: list[Bags], gradients: list[Buffer], rates: np.ndarray, steps: np.ndarray
    ) -> None:
        with self.lock:
            self.counts += steps  # beforehand, because a Ctrl-C during the update is raised as soon as it returns
            try:
                plan.update(parts, gradients, rates, self.counts)
            except Exception:
                self.counts -= steps
                raise
            self.latest_rates = rates

    def retrieve(self, table: Table, rows: range, *, history: bool = False) -> dict[str, np.ndarray]:
        """A table with keys gives all its rows, whatever `rows` are, and with `history` all else about its keys."""
        if history:
            self.storage.check_steady()
        with self.lock:
            arrays = {}
            if table.keys is not None:
                self.storage.check_keys_readable()
                views = read_keys(table.keys, history=history and table.config.optimizer is not None)
                arrays = {name: array.copy() for name, array in views.items()}
                rows = table.in_use
            if self.storage.option:
                _check_copy(table, rows, self.backend)
            return arrays | {name: table.read(name, rows).astype(float32, copy=False) for name in table.widths}

    def checked(self, table: Table, rows: range, state: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """`state` as arrays that `load` will take."""
        name, arrays, count = table.config.name, {}, len(rows)
        self.storage.check_writable()
        arguments.instance(f"The state of table {name!r}", state, Mapping, 'a dict such as {"parameters": array}')
        keys = [] if table.keys is None else [KEYS]
        if state.keys() - (HISTORY if keys else ()) not in ({*keys, "parameters"}, {*keys, *table.widths}):
            alone = " and ".join(map(repr, [*keys, "parameters"]))
            raise InvalidArgumentError(
                f"Table {name!r} takes {[*keys, *table.widths]}, or {alone} alone, but was given {list(state)}."
            )
        if table.keys is not None:
            arrays = checked_keys(table.keys, state)
            count = len(arrays[KEYS])
        for key in filter(state.__contains__, table.widths):
            what, values = f"{key!r} of table {name!r}", state[key]
            if isinstance(values, np.ndarray) and values.dtype == table.dtype_of(key):
                values = values.astype(float32, copy=False)
            arrays[key] = read_floats(what, values, (count, table.widths[key]))
            check_range(what, arrays[key], table.dtype_of(key))
        return arrays

    def load(self, table: Table, rows: range, state: Mapping[str, Any]) -> None:
        arrays, is_whole = self.checked(table, rows, state), len(rows) == table.config.vocabulary_size
        with self.lock:
            if table.keys is not None:
                write_keys(table.keys, arrays)
                rows = table.in_use
            for key in filter(arrays.__contains__, table.widths):
                table.write(key, rows, arrays[key])
            self.catch_up(table, arrays)
            if not arrays.keys() >= table.widths.keys():
                if is_whole:
                    self.counts[table.number] = 0  # no row remembers the earlier steps
                table.reset_slots(rows, self.latest_rates[table.number], self.counts[table.number])

    def catch_up(self, table: Table, loaded: Mapping[str, np.ndarray]) -> None:
        """Slots arrive without a step count, which must not lag behind the steps that they record."""
        if table.config.optimizer is not None:
            self.counts[table.number] = max(self.counts[table.number], table.config.optimizer._steps_shown(loaded))


def check_range(what: str, values: np.ndarray, dtype: DType) -> None:
    """Refuse finite values that a 16-bit `dtype` would turn into infinities."""
    if dtype in HALVES and values.size:
        limit = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        if not -limit <= values.min() <= values.max() <= limit:
            for value in values[np.isfinite(values) & (np.abs(values) > limit)][:1]:
                raise InvalidArgumentError(f"{what} has the value {value}, but {dtype} ends at {limit:g}.")


def _policy(config: TableConfig, held: range, seed: int) -> KeyPolicy | None:
    if (keys := config.keys) is None:
        return None
    return KeyPolicy(config.name, len(held), keys.min_count, keys.evict, _key(seed, config.name))


def _need(config: TableConfig, rules: Rules, held: range) -> Need:
    """Unknown keys take two more rows: updates send their gradients to the first, and lookups read the second."""
    if config.keys is not None and KEYS in rules.widths:
        raise InvalidArgumentError(f"Table {config.name!r} has DynamicKeys, so no slot can be named {KEYS!r}.")
    parameters, *slots = rules.widths.values()
    arrays = [(parameters, as_dtype(config.dtype)), *((width, float32) for width in slots)]
    return Need(config.name, held.stop - held.start + 2 * (config.keys is not None), arrays)


def _check_device(config: TableConfig, backend: Backend, storage: Storage) -> None:
    if (option := storage.option or (config.keys and "DynamicKeys")) and not backend.on_host:
        raise InvalidArgumentError(f"Table {config.name!r}: {option} does not work on a GPU yet. Use device='cpu'.")


def _check_copy(table: Table, rows: range, backend: Backend) -> None:
    """A table in a file may exceed the memory, and then copying it would kill the process."""
    size = len(rows) * sum(table.widths.values()) * float32.itemsize
    if size > (available := backend.available_memory()):
        raise InvalidArgumentError(
            f"A copy of {len(rows):,} rows of table {table.config.name!r} needs {size:,} bytes of memory, but "
            f"{available:,} are available. save() and export() make no copy."
        )


def _check_memory(configs: Sequence[TableConfig], sizes: Mapping[str, int], backend: Backend) -> None:
    """Pages are granted when first written, so without this a table that is too large would kill the process."""
    if (total := sum(sizes.values())) > (available := backend.available_memory()):
        largest = max(configs, key=lambda config: sizes[config.name])
        raise InvalidArgumentError(
            f"The tables and their slots need {total:,} bytes of memory, but {available:,} are available. The largest "
            f"is {largest.name!r}, with vocabulary_size {largest.vocabulary_size} and dim {largest.dim}: "
            f"{sizes[largest.name]:,} bytes."
        )
