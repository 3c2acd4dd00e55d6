"""`EngineState`, the one owner of everything that training changes."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from embedrock import arguments
from embedrock.backends import get_backend
from embedrock.backends.devices import Device, Ledger
from embedrock.backends.keys import COUNTERS, KeyedBackend, KeyedPlan
from embedrock.backends.protocol import Backend, Bags, Buffer, NotFinite, Plan, RejectedBags, Route
from embedrock.dtypes import as_dtype, float32
from embedrock.embedding.config import TableConfig, tables_of
from embedrock.embedding.keys import KEYS, write_keys
from embedrock.embedding.state.rates import Rates
from embedrock.embedding.state.snapshot import EngineSpec, Snapshot, TableSnapshot
from embedrock.embedding.state.storage import Allocation, Storage
from embedrock.embedding.state.table import Held, TableState, key_policy
from embedrock.errors import InvalidArgumentError
from embedrock.locks import Lock
from embedrock.optimizers.rules import Rules

_BLOCK_BYTES = 4 << 20  # how much of an array a load reads at a time


class EngineState:
    """Holds an engine's rows, slots, keys, step counts, latest learning rates and counts of dropped ids.

    A new state is all zeros: call `initialize` or `load`. `held` gives the rows of each table that this process has,
    by default all. The methods take `lock` themselves; a caller holds it to run a plan, or for several calls at once.
    """

    def __init__(self, spec: EngineSpec, device: str, storage: Storage, held: Mapping[str, Held] | None = None) -> None:
        configs, seed = tables_of(spec.features), arguments.integer("seed", spec.seed)
        self.spec = EngineSpec(dict(spec.features), seed, spec.tpu_config)
        self.device, self.backend, self.storage, self.lock = device, get_backend(device), storage, Lock()
        held = held or {name: Held(range(config.vocabulary_size)) for name, config in configs.items()}
        rules = {name: Rules(config.optimizer, config.dim) for name, config in configs.items()}
        self.rates = Rates(list(configs.values()), list(rules.values()))

        allocations = [_allocation(configs[name], rules[name], held[name].rows) for name in configs]
        sizes = {each.table: storage.memory(self.backend, each) for each in allocations}
        for name, config in configs.items():
            if (option := storage.option or (config.keys and "DynamicKeys")) and not self.backend.on_host:
                raise InvalidArgumentError(f"Table {name!r}: {option} does not work on a GPU yet. Use device='cpu'.")
            if policy := key_policy(config, held[name], seed):
                sizes[name] += cast(KeyedBackend, self.backend).key_map_footprint(policy)
        _check_memory(configs, sizes, self.backend)
        buffers = storage.allocate(self.backend, allocations)
        traced: dict[object, object] = {}
        self.tables = {
            name: TableState(config, rules[name], number, seed, self.backend, held[name], buffers[number], traced)
            for number, (name, config) in enumerate(configs.items())
        }
        """By name, in the order of their numbers."""
        self._keyed = {view: keyed for table in self.tables.values() for view, keyed in table.keyed.items()}
        self._counts, self._latest_rates = np.zeros(len(configs), np.int64), self.rates.constants
        self._dropped = {name: 0 for name, feature in spec.features.items() if feature.invalid_ids != "raise"}
        self.ledger: Ledger | None = None
        """If calls never wait for the device, it counts the steps and faults here."""
        self.faults: list[tuple[str, bool]] = []
        """What the ledger has told and no call has raised: a feature, and whether its offsets or its ids were bad."""

    def initialize(self) -> None:
        """Give every row its first values."""
        for table in self.tables.values():
            table.initialize()

    def table(self, name: str) -> TableState:
        """Return the table that a user names, or raise an error that lists the names."""
        return self.tables[arguments.choice("The table's name", name, self.tables)]

    @property
    def dropped_ids(self) -> dict[str, int]:
        with self.lock:
            self.read_ledger(wait=True)
            return dict(self._dropped)

    @property
    def key_counts(self) -> dict[str, dict[str, int]]:
        with self.lock:
            counters = {name: t.keys.counters.tolist() for name, t in self.tables.items() if t.keys is not None}
        return {name: dict(zip(COUNTERS[1:], counts[1:], strict=True)) for name, counts in counters.items()}

    def open_ledger(self) -> None:
        """Have the device count the steps and faults of all plans that are made from now on."""
        with self.lock:
            self.ledger = cast(Device, self.backend).ledger(self._counts, len(self.spec.features))
            self._counts = self.ledger.counts

    def read_ledger(self, *, wait: bool) -> None:
        """Take the ledger's news, if there is one, into the counts of dropped ids and the `faults`."""
        with self.lock:
            if self.ledger is None or (news := self.ledger.news(wait=wait)) is None:
                return
            for name, (invalid, bad_offsets) in zip(self.spec.features, news.tolist(), strict=True):
                if name in self._dropped:
                    self._dropped[name] += invalid
                if bad_offsets or (invalid and name not in self._dropped):
                    self.faults.append((name, bool(bad_offsets)))

    def step_count(self, table: str) -> int:
        return int(self._counts[self.tables[table].number])

    def memory_of(self, name: str) -> tuple[dict[str, Buffer], np.ndarray]:
        """Return a table's own arrays and step count, for a framework that expects to read and write them in place."""
        table = self.tables[name]
        return table.arrays, self._counts[table.number, ...]

    def plan(self, routes: Sequence[Route], *, update: bool) -> Plan:
        """Compile routes to these tables, with a stage that translates keys if any table has them."""
        if any(route.table in self._keyed for route in routes):
            return KeyedPlan(cast(KeyedBackend, self.backend), routes, self._keyed, update=update)
        if self.ledger is not None:
            return cast(Device, self.backend).plan(routes, float32, update=update, ledger=self.ledger)
        return self.backend.plan(routes, float32, update=update)

    def steps(self, trained: Collection[str], paused: Collection[str]) -> np.ndarray:
        """Return, for each table, 1 if an update of the `trained` tables advances its step count, or else 0."""
        counting = [name for name, table in self.tables.items() if table.rules.counts_every_call and name not in paused]
        return np.array([name in trained or name in counting for name in self.tables], np.int64)

    def step(
        self, plan: Plan | None, parts: list[Bags], gradients: list[Buffer], rates: np.ndarray, steps: np.ndarray
    ) -> None:
        """Run an update and count it. A rank that holds none of its tables has no plan, but counts it too."""
        with self.lock:
            if self.ledger is not None:
                cast(Plan, plan).update(parts, gradients, rates, steps)
                self._latest_rates = rates
                return
            counts, latest_rates, updates = self._counts.copy(), self._latest_rates, plan and plan.updates
            try:  # count first, because a Ctrl-C during the update is raised as soon as it returns
                self._counts += steps
                self._latest_rates = rates
                if plan is not None:
                    plan.update(parts, gradients, rates, self._counts)
            except BaseException as error:
                if isinstance(error, RejectedBags | NotFinite) or updates == (plan and plan.updates):
                    self._counts[:], self._latest_rates = counts, latest_rates
                raise

    def change(self, method: str, learning_rate: float) -> None:
        """Pass every row through a `method(row, step)` of its table's optimizer. This does not count as a step."""
        with self.lock:
            for name, table in self.tables.items():
                table.change(method, learning_rate, self.step_count(name))

    def restart(self, name: str) -> None:
        """Give a table fresh slots for its rows as they are, and a step count of 0."""
        table = self.tables[name]
        with self.lock:
            table.reset_slots(table.all_rows, self._latest_rates[table.number], 0)
            self._counts[table.number] = 0

    def count_dropped(self, features: Iterable[str], counts: np.ndarray) -> None:
        with self.lock:
            for name, count in zip(features, counts.tolist(), strict=True):
                if count:
                    self._dropped[name] += count

    def catch_up(self, table: str, step_count: int) -> None:
        """Raise a table's step count to `step_count`, if it is lower."""
        with self.lock:
            self._counts[self.tables[table].number] = max(self.step_count(table), step_count)

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[Snapshot]:
        """Describe the whole state of one step. Read its arrays inside the block, while other threads wait."""
        self.storage.check_steady()
        with self.lock:
            tables = [t.snapshot(t.held, self.step_count(name), history=True) for name, t in self.tables.items()]
            yield Snapshot(tables, self._latest_rates, self.dropped_ids)

    def copy(self, table: TableSnapshot) -> dict[str, np.ndarray]:
        """Read all of a table's snapshot into new arrays, with the rows in float32."""
        size = len(table.rows) * sum(self.tables[table.name].widths.values()) * float32.itemsize
        if self.storage.option and size > (available := self.backend.available_memory()):  # files may exceed memory
            raise InvalidArgumentError(
                f"A copy of {len(table.rows):,} rows of table {table.name!r} needs {size:,} bytes of memory, but "
                f"{available:,} are available. save() and export() make no copy."
            )
        arrays = {name: read(slice(None)).astype(float32, copy=False) for name, read in table.arrays.items()}
        return {name: array.copy() for name, array in table.keys.items()} | arrays

    def retrieve(self, name: str, rows: range | None = None) -> dict[str, np.ndarray]:
        """Copy `rows` of a table and of its slots, by default all that are held."""
        table = self.table(name)
        if table.keys is not None:
            self.storage.check_keys_readable()
        with self.lock:
            return self.copy(table.snapshot(table.held if rows is None else rows, history=False))

    def checked(self, name: str, arrays: Mapping[str, Any], rows: range | None = None) -> TableSnapshot:
        """Check a caller's arrays for a table, and return them in the form that `load` takes. Nothing changes yet."""
        table = self.table(name)
        self.storage.check_writable()
        return table.checked(arrays, rows)

    def load(self, snapshot: Snapshot) -> None:
        """Overwrite whatever the snapshot has, which must be checked already.

        Parameters that come without their slots get fresh slots, and if they replace every row, the step count
        restarts at 0. Slots that come without a step count raise it to the latest step that they record.
        """
        with self.lock:
            if snapshot.latest_rates is not None:
                self._latest_rates = snapshot.latest_rates
            self._dropped.update({name: n for name, n in snapshot.dropped_ids.items() if name in self._dropped})
            for given in snapshot.tables:
                self._load(self.tables[given.name], given)

    def _load(self, table: TableState, given: TableSnapshot) -> None:
        count = self.step_count(given.name) if given.step_count is None else given.step_count
        if table.keys is not None and given.keys:
            write_keys(table.keys, given.keys)
        for array, read in given.arrays.items():
            size = max(_BLOCK_BYTES // (table.widths[array] * float32.itemsize), 1)
            for block in (slice(start, start + size) for start in range(0, len(given.rows), size)):
                table.write(array, given.rows[block], values := read(block))
                if given.step_count is None:
                    count = max(count, table.rules.steps_shown({array: values}))
        if 0 < len(given.arrays) < len(table.widths):
            count = 0 if table.keys is not None or len(given.rows) == len(table.held) else count
            table.reset_slots(given.rows, self._latest_rates[table.number], count)
        self._counts[table.number] = count


def _allocation(config: TableConfig, rules: Rules, held: range) -> Allocation:
    if config.keys is not None and KEYS in rules.widths:
        raise InvalidArgumentError(f"Table {config.name!r} has DynamicKeys, so no slot can be named {KEYS!r}.")
    parameters, *slots = rules.widths.values()
    arrays = [(parameters, as_dtype(config.dtype)), *((width, float32) for width in slots)]
    # Unknown keys take two more rows: updates send their gradients to the first, and lookups read the second.
    return Allocation(config.name, held.stop - held.start + 2 * (config.keys is not None), arrays)


def _check_memory(configs: Mapping[str, TableConfig], sizes: Mapping[str, int], backend: Backend) -> None:
    """Refuse tables that do not fit. Pages are granted when first written, so later the process would be killed."""
    if (total := sum(sizes.values())) > (available := backend.available_memory()):
        largest = configs[max(sizes, key=sizes.__getitem__)]
        advice = f' To split its keys over ranks, pass placement={{{largest.name!r}: "rows"}}.' if largest.keys else ""
        raise InvalidArgumentError(
            f"The tables and their slots need {total:,} bytes of memory, but {available:,} are available. The largest "
            f"is {largest.name!r}, with vocabulary_size {largest.vocabulary_size} and dim {largest.dim}: "
            f"{sizes[largest.name]:,} bytes.{advice}"
        )
