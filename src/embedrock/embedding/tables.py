"""The state of an engine: each table's rows, slots and step count."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from embedrock import arguments
from embedrock.backends import protocol
from embedrock.backends.protocol import Backend, Bags, Buffer, Plan
from embedrock.backends.rule import Rule, RuleInputs
from embedrock.dtypes import float32
from embedrock.embedding import initializers
from embedrock.embedding.config import TableConfig
from embedrock.embedding.inputs import read_floats
from embedrock.embedding.rates import Rates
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
        self, config: TableConfig, rules: Rules, number: int, seed: int, backend: Backend, held: range
    ) -> None:
        self.held = held
        self.config, self.number, self._rules, self._backend = config, number, rules, backend
        self.widths = rules.widths
        """Of "parameters" and then of each slot."""
        self.counts_every_call = config.optimizer is not None and config.optimizer._counts_every_call
        update, quantization = rules.update(), config.quantization_config
        self._arrays = {name: backend.allocate(len(held), width, float32) for name, width in self.widths.items()}
        self.stored = protocol.Table(
            arrays=tuple(self._arrays.values()),
            rule=update,
            transform=quantization and Rule.trace(lambda row: [quantization._round(row.arrays[0])], [config.dim]),
            number=number,
            key=_key(seed, config.name),
        )
        self.frozen = dataclasses.replace(self.stored, rule=None)

    def initialize(self) -> None:
        self._backend.rewrite(self.stored, self._rules.start(self._first_values), self._local(self.held))

    def read(self, array: str, rows: range) -> np.ndarray:
        """A copy of some rows of "parameters" or of a slot."""
        return self._backend.download(self._view(array, rows))

    def write(self, array: str, rows: range, values: np.ndarray) -> None:
        self._backend.upload(values, self._view(array, rows))

    def reset_slots(self, rows: range, learning_rate: float, count: int) -> None:
        self._backend.rewrite(self.stored, self._resume, self._local(rows), learning_rate, count)

    @functools.cached_property
    def _resume(self) -> Rule:
        return self._rules.resume()

    def _view(self, array: str, rows: range) -> Buffer:
        rows = self._local(rows)
        return self._arrays[array][rows.start : rows.stop : rows.step]

    def _local(self, rows: range) -> range:
        return range(rows.start - self.held.start, rows.stop - self.held.start, rows.step)

    def _first_values(self, inputs: RuleInputs[Value]) -> Tensor:
        value = self.config.optimizer and self.config.optimizer._initial_value
        usual = initializers.TruncatedNormal() if value is None else initializers.Constant(value)
        uniform = unit_interval(random_bits(random_bits(inputs.key, inputs.row + self.held.start), inputs.column))
        return (self.config.initializer or usual)._sample(uniform, self.config.dim)


def _key(seed: int, name: str) -> int:
    digest = hashlib.blake2b(f"{seed}:{name}".encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class Tables(Mapping[str, Table]):
    """All tables of an engine by name, in the order of their numbers. Hold `lock` to read or change any of it."""

    def __init__(
        self, configs: Sequence[TableConfig], seed: int, backend: Backend, held: Mapping[str, range] | None = None
    ) -> None:
        held = held or {config.name: range(config.vocabulary_size) for config in configs}
        self.backend, self.lock, self.rates = backend, Lock(), Rates(configs)
        rules = [Rules(config.optimizer, config.dim) for config in configs]
        _check_memory(configs, rules, backend, held)
        self._tables = {
            config.name: Table(config, rules[i], i, seed, backend, held[config.name])
            for i, config in enumerate(configs)
        }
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

    def retrieve(self, table: Table, rows: range) -> dict[str, np.ndarray]:
        with self.lock:
            return {array: table.read(array, rows) for array in table.widths}

    def load(self, table: Table, rows: range, state: Mapping[str, Any]) -> None:
        name = table.config.name
        arguments.instance(f"The state of table {name!r}", state, Mapping, 'a dict such as {"parameters": array}')
        if set(state) not in ({"parameters"}, set(table.widths)):
            raise InvalidArgumentError(
                f"Table {name!r} takes {list(table.widths)}, or 'parameters' alone, but was given {list(state)}."
            )
        arrays = {
            key: read_floats(f"{key!r} of table {name!r}", state[key], (len(rows), table.widths[key])) for key in state
        }
        with self.lock:
            for key, values in arrays.items():
                table.write(key, rows, values)
            if len(arrays) < len(table.widths):
                if len(rows) == table.config.vocabulary_size:
                    self.counts[table.number] = 0  # no row remembers the earlier steps
                table.reset_slots(rows, self.latest_rates[table.number], self.counts[table.number])


def _check_memory(
    configs: Sequence[TableConfig], rules: Sequence[Rules], backend: Backend, held: Mapping[str, range]
) -> None:
    """Pages are granted when first written, so without this a table that is too large would kill the process."""
    sizes = {
        config.name: sum(
            backend.footprint(held[config.name].stop - held[config.name].start, width, float32)
            for width in rule.widths.values()
        )
        for config, rule in zip(configs, rules, strict=True)
    }
    if (total := sum(sizes.values())) > (available := backend.available_memory()):
        largest = max(configs, key=lambda config: sizes[config.name])
        raise InvalidArgumentError(
            f"The tables and their slots need {total:,} bytes of memory, but {available:,} are available. The largest "
            f"is {largest.name!r}, with vocabulary_size {largest.vocabulary_size} and dim {largest.dim}: "
            f"{sizes[largest.name]:,} bytes."
        )
