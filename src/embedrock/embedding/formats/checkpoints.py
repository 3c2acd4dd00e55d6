"""An engine in a checkpoint: its configuration and counters as a section, and its tables and slots as arrays.

Any number of ranks share one checkpoint. Each writes and reads its own rows, and rank 0 alone commits the manifest.
"""

import contextlib
import errno
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from embedrock import checkpoint, tpu_config
from embedrock.checkpoint.folder import AnyPath
from embedrock.embedding.config import FeatureConfig, TableConfig, dtype_name
from embedrock.embedding.formats.stored_table import BITS, EXPORT_DTYPES, KeyPart, StoredTable
from embedrock.embedding.formats.values import custom_classes, decode_fields, encode_fields, is_built_in
from embedrock.embedding.site import Site
from embedrock.embedding.state.engine_state import EngineState
from embedrock.embedding.state.snapshot import EngineSpec, Snapshot
from embedrock.embedding.state.storage import Mapped
from embedrock.embedding.state.table import Held, random_key
from embedrock.embedding.step.interface import Engine
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import ALONE, Exchange, all_or_none, from_first, gather
from embedrock.optimizers import Optimizer

SECTION = "embedding"


@contextlib.contextmanager
def writing(
    engine: Engine, path: AnyPath, *, export: bool = False, dtype: str | None = None
) -> Iterator[checkpoint.Writer | None]:
    """Save the tables, or `export` them as `dtype`. Rank 0 gets the writer, and may add more in the block.

    All ranks call this. If any fails, nothing is saved.
    """
    state, exchange = engine.state, engine.exchange
    with contextlib.ExitStack() as open_save:
        with all_or_none(exchange):
            dtype = None if dtype is None else dtype_name(dtype, EXPORT_DTYPES)
            forms = {
                name: StoredTable.exported(table.config, dtype) if export else StoredTable(table.config)
                for name, table in state.tables.items()
            }
            writer = open_save.enter_context(checkpoint.writing(path)) if exchange.rank == 0 else None
            if writer and (export or isinstance(state.storage, Mapped)):  # which has dropped the slots too
                _check_replaceable_by_export(path)
        files = from_first(exchange, writer and [writer.reserve_file() for _ in range(exchange.size)])
        with state.snapshot() as snapshot:
            maps = {
                name: table.keys for name, table in state.tables.items() if table.keys is not None and table.is_split
            }
            own = {name: KeyPart(len(keys), len(keys.waiting)) for name, keys in maps.items()}
            counts, parts = zip(*gather(exchange, (snapshot.dropped_ids, own)), strict=True)
            total = snapshot._replace(dropped_ids={name: sum(each[name] for each in counts) for name in counts[0]})
            with all_or_none(exchange), _needing_one_folder(exchange):
                if writer:
                    spec = state.spec._replace(tpu_config=None) if export else state.spec
                    writer.add_section(SECTION, _describe(spec, total, forms))
                streams: dict[str, Any] = {}
                for table in snapshot.tables:
                    split = [each[table.name] for each in parts if table.name in each]
                    streams |= forms[table.name].streams(state.tables[table.name], table, split)
                stored = checkpoint.write_file(path, files[exchange.rank], streams)
        reports = gather(exchange, (stored, {name: (stream.array, stream.held) for name, stream in streams.items()}))
        with all_or_none(exchange):
            if writer:
                with _needing_one_folder(exchange):
                    for file, report in zip(files, reports, strict=True):
                        writer.adopt_file(file, *report)
            yield writer
        with all_or_none(exchange):
            open_save.close()


@contextlib.contextmanager
def reading(path: AnyPath, exchange: Exchange) -> Iterator[checkpoint.Reader]:
    """Open a checkpoint on all ranks. If the block raises on one, or they opened different saves, all raise."""
    with all_or_none(exchange), checkpoint.reading(path) as reader:
        yield reader
    if len(set(gather(exchange, reader.identity))) > 1:
        raise InvalidArgumentError(f"The ranks found different checkpoints in {path}. They must share that folder.")


def restore(path: AnyPath, site: Site, optimizers: Sequence[type[Optimizer]] = (), read_only: bool = False) -> Engine:
    if read_only and site.directory is not None:
        raise InvalidArgumentError("With read_only=True the rows stay in the checkpoint's files, so give no directory.")
    with reading(path, site.exchange) as reader:
        state = read(reader, site, optimizers, read_only)
    engine = site.engine(state)
    if read_only:
        engine.stop_training()
    return engine


def read(
    reader: checkpoint.Reader, site: Site, optimizers: Sequence[type[Optimizer]] = (), read_only: bool = False
) -> EngineState:
    """Read this rank's part of the state. With `read_only`, the tables are frozen, and one process maps their files."""
    custom, section = custom_classes(optimizers), reader.section(SECTION)
    with _refusing_malformed(reader):
        if read_only:
            frozen = [entry | {"config": entry["config"] | {"optimizer": None}} for entry in section["tables"]]
            section = section | {"tables": frozen, "tpu_config_text": None}
        spec, forms = _decode(custom, **section)
    if maps := read_only and site.exchange is ALONE:
        storage = Mapped({name: form.mapped(reader) for name, form in forms.items()})
        held = {name: Held(range(max(form.rows_in(reader), 1))) for name, form in forms.items()}
    with _refusing_malformed(reader):
        state = EngineState(spec, site.device, storage, held) if maps else _allocate(reader, site, spec, forms)
        entries = {entry["config"]["name"]: entry for entry in section["tables"]}
        counts = np.array([entries[name]["step_count"] for name in state.tables], np.int64)
        rates = np.array([entries[name]["latest_learning_rate"] for name in state.tables], np.float32)
        # Each rank counts the ids that it drops, and a save adds the counts up.
        dropped = {entry["name"]: entry["dropped_ids"] for entry in section["features"] if site.exchange.rank == 0}
    tables = [
        forms[name].read(reader, table, frozen=read_only, keys_only=maps)._replace(step_count=counts[table.number])
        for name, table in state.tables.items()
    ]
    state.load(Snapshot(tables, rates, dropped))
    return state


def read_into_first_rows(reader: checkpoint.Reader, state: EngineState) -> None:
    """Load a checkpoint's rows, slots and step counts into tables of the same names, which may have more rows."""
    with _refusing_malformed(reader):
        section, tables = reader.section(SECTION), []
        forms, entries = _decode({}, **section)[1], {entry["config"]["name"]: entry for entry in section["tables"]}
        for name, table in state.tables.items():
            tables.append(forms[name].read(reader, table)._replace(step_count=entries[name]["step_count"]))
        rates = np.array([entries[name]["latest_learning_rate"] for name in state.tables], np.float32)
    state.load(Snapshot(tables, rates))


def _allocate(reader: checkpoint.Reader, site: Site, spec: EngineSpec, forms: Mapping[str, StoredTable]) -> EngineState:
    """Allocate tables that the stored keys fit in. Keys that were split are split again, unless they have a place."""
    if site.exchange is ALONE:
        return site.allocate(spec)
    size, rank = site.exchange.size, site.exchange.rank
    stored = {name: form.keys_in(reader) for name, form in forms.items() if form.config.keys}
    placement = site.placement(spec, [name for name, keys in stored.items() if keys.capacities])
    held = placement.held_by(rank)
    for name in (name for name in stored if placement[name] == "rows"):
        usual = [len(placement.rows(name, other)) for other in range(size)]
        capacities = stored[name].capacities_for(usual, random_key(spec.seed, name))
        held[name] = held[name]._replace(rows=range(sum(capacities[:rank]), sum(capacities[: rank + 1])))
    return site.allocate(spec, held)


def _describe(spec: EngineSpec, snapshot: Snapshot, forms: Mapping[str, StoredTable]) -> dict[str, Any]:
    """Build the checkpoint's section, which holds everything but the rows."""
    used = (type(form.config.optimizer) for form in forms.values() if form.config.optimizer)
    custom_classes([optimizer for optimizer in used if not is_built_in(optimizer)])  # refuses two of one name
    assert snapshot.latest_rates is not None
    return {
        "seed": spec.seed,
        "tables": [
            {
                "config": encode_fields(form.config, f"Table {table.name!r}: "),
                "step_count": table.step_count,
                "latest_learning_rate": float(rate),
                **({"quantization_bits": form.bits} if form.bits else {}),
            }
            for form, table, rate in zip(forms.values(), snapshot.tables, snapshot.latest_rates, strict=True)
        ],
        "features": [
            {
                "name": name,
                "table": feature.table.name,
                "config": _without_none(encode_fields(feature, f"Feature {name!r}: ", without="table")),
                "dropped_ids": snapshot.dropped_ids.get(name, 0),
            }
            for name, feature in spec.features.items()
        ],
        "tpu_config_text": spec.tpu_config and spec.tpu_config.text,
    }


def _decode(
    custom: dict[str, type], /, *, seed: int, tables: Any, features: Any, tpu_config_text: str | None
) -> tuple[EngineSpec, dict[str, StoredTable]]:
    """Read the configuration from a section. Its entries arrive as keywords, so that an unknown one is an error."""

    def form(config: Any, step_count: int, latest_learning_rate: float, quantization_bits: Any = None) -> StoredTable:
        table = TableConfig(**decode_fields(config, custom))
        if quantization_bits is not None and (table.optimizer or quantization_bits not in BITS.values()):
            raise ValueError(f"quantization_bits {quantization_bits}")
        return StoredTable(table, quantization_bits)

    def feature(name: str, table: str, config: Any, dropped_ids: int) -> FeatureConfig:
        return FeatureConfig(forms[table].config, **decode_fields(config, custom))

    forms = {entry["config"]["name"]: form(**entry) for entry in tables}
    tpu = None if tpu_config_text is None else tpu_config.read(str.encode(tpu_config_text))
    return EngineSpec({entry["name"]: feature(**entry) for entry in features}, seed, tpu), forms


def _check_replaceable_by_export(path: AnyPath) -> None:
    if checkpoint.exists(path):
        with checkpoint.reading(path) as reader:
            if any(entry["config"].get("optimizer") for entry in reader.sections.get(SECTION, {}).get("tables", ())):
                raise InvalidArgumentError(
                    f"{reader.path} holds a checkpoint that training can continue from, which tables without slots "
                    "would replace. Choose another folder."
                )


@contextlib.contextmanager
def _needing_one_folder(exchange: Exchange) -> Iterator[None]:
    """Add advice to the error for a missing file, which on several ranks means that they do not share the folder."""
    try:
        yield
    except checkpoint.StorageError as error:
        if error.errno != errno.ENOENT or exchange.size == 1:
            raise
        advice = "All ranks must save to one folder, on a file system that they share"
        raise checkpoint.StorageError(error.errno, f"{error.strerror}. {advice}", error.filename) from error


@contextlib.contextmanager
def _refusing_malformed(reader: checkpoint.Reader) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise reader.error(str(error)) from None
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise reader.error(f"its section {SECTION!r} is malformed, or from a newer release ({error!r})") from error


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    """Leave out options that are not in use, so that releases which lack them can read the checkpoint."""
    return {name: value for name, value in fields.items() if value is not None}
