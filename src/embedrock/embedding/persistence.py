"""An engine in a checkpoint: its configuration and counts as a section, its tables and slots as arrays."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from embedrock import arguments, checkpoint, tpu_config
from embedrock.checkpoint.folder import AnyPath
from embedrock.embedding import stored
from embedrock.embedding.config import FeatureConfig, TableConfig, dtype_name
from embedrock.embedding.engine import Embedding
from embedrock.embedding.storage import Mapped, Storage, storage_in
from embedrock.embedding.stored import Form
from embedrock.embedding.stored_values import custom_classes, decode_fields, encode_fields, is_built_in
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers import Optimizer

SECTION = "embedding"
ChooseRows: TypeAlias = Callable[[Mapping[str, FeatureConfig]], Mapping[str, range] | None]


def save(engine: Embedding, path: AnyPath) -> None:
    with checkpoint.writing(path) as writer:
        if isinstance(engine._tables.storage, Mapped):  # it has dropped the slots, as an export does
            check_replaceable_by_export(path)
        write(engine, writer)


def export(engine: Embedding, path: AnyPath, dtype: str | None) -> None:
    forms = exported_forms(engine, dtype)
    with checkpoint.writing(path) as writer:
        check_replaceable_by_export(path)
        write(engine, writer, forms)


def exported_forms(engine: Embedding, dtype: str | None) -> dict[str, Form]:
    name = None if dtype is None else dtype_name(dtype, stored.EXPORT_DTYPES)
    return {table: Form.exported(found.config, name) for table, found in engine._tables.items()}


def check_replaceable_by_export(path: AnyPath) -> None:
    if checkpoint.exists(path):
        with checkpoint.reading(path) as reader:
            if any(entry["config"].get("optimizer") for entry in reader.sections.get(SECTION, {}).get("tables", ())):
                raise InvalidArgumentError(
                    f"{reader.path} holds a checkpoint that training can continue from, which tables without slots "
                    "would replace. Choose another folder."
                )


def restore(
    path: AnyPath,
    *,
    optimizers: Sequence[type[Optimizer]],
    device: str,
    read_only: bool,
    directory: AnyPath | None,
) -> Embedding:
    if arguments.flag("read_only", read_only) and directory is not None:
        raise InvalidArgumentError("With read_only=True the rows stay in the checkpoint's files, so give no directory.")
    storage = storage_in(directory)
    with checkpoint.reading(path) as reader:
        if read_only:
            return read_mapped(reader, device)
        return read(reader, optimizers=optimizers, device=device, storage=storage)


def write(engine: Embedding, writer: checkpoint.Writer, forms: Mapping[str, Form] | None = None) -> None:
    """Add the engine to a save in progress. Other threads wait meanwhile, so that it is the state of one step."""
    with engine._tables.lock:
        writer.add_section(SECTION, describe(engine, engine.dropped_ids, forms))
        writer.add_arrays(streams(engine, forms))


def streams(engine: Embedding, forms: Mapping[str, Form] | None = None) -> dict[str, checkpoint.Stream]:
    """This process's rows of each table and of its slots, under their names in a checkpoint."""
    engine._tables.storage.check_steady()
    return {
        array: stream
        for name, form in (forms or _own_forms(engine)).items()
        for array, stream in stored.streams(engine._tables[name], form).items()
    }


def read(
    reader: checkpoint.Reader,
    *,
    optimizers: Sequence[type[Optimizer]] = (),
    device: str = "cpu",
    choose_rows: ChooseRows = lambda features: None,
    storage: Storage | None = None,
) -> Embedding:
    """The engine in an open checkpoint. Only the rows that `choose_rows` names are read, by default all."""
    custom, section = custom_classes(optimizers), reader.section(SECTION)
    with _refusing_malformed(reader):
        forms, features = _decode_configs(custom, **section)
        engine = _rebuild(features, device, choose_rows(features), storage, section)
    for name, table in engine._tables.items():
        stored.check_arrays(reader, table, forms[name])
    for name, table in engine._tables.items():
        stored.fill_keys(reader, table, forms[name])
        stored.fill_rows(reader, table, forms[name])
    return engine


def read_mapped(reader: checkpoint.Reader, device: str) -> Embedding:
    """As `read`, but the tables are frozen, and their parameters stay in the checkpoint's files."""
    section = reader.section(SECTION)
    with _refusing_malformed(reader):
        frozen = [entry | {"config": entry["config"] | {"optimizer": None}} for entry in section["tables"]]
        section = section | {"tables": frozen, "tpu_config_text": None}
        forms, features = _decode_configs({}, **section)
    storage = Mapped({name: stored.mapped(reader, form) for name, form in forms.items()})
    held = {name: range(max(form.rows_in(reader), 1)) for name, form in forms.items()}
    with _refusing_malformed(reader):
        engine = _rebuild(features, device, held, storage, section)
    for name, table in engine._tables.items():
        stored.fill_keys(reader, table, forms[name])
    return engine


@contextlib.contextmanager
def _refusing_malformed(reader: checkpoint.Reader) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise reader.error(str(error)) from None
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise reader.error(f"its section {SECTION!r} is malformed, or from a newer release ({error!r})") from error


def _own_forms(engine: Embedding) -> dict[str, Form]:
    return {name: Form(table.config) for name, table in engine._tables.items()}


def describe(engine: Embedding, dropped: Mapping[str, int], forms: Mapping[str, Form] | None = None) -> dict[str, Any]:
    """The section: all but the rows. `forms` are those of an export."""
    tables, tpu = engine._tables, None if forms else engine._tpu_config
    forms = forms or _own_forms(engine)
    used = (type(form.config.optimizer) for form in forms.values() if form.config.optimizer)
    custom_classes([optimizer for optimizer in used if not is_built_in(optimizer)])
    return {
        "seed": engine._seed,
        "tables": [
            {
                "config": encode_fields(forms[name].config, f"Table {name!r}: "),
                "step_count": int(tables.counts[table.number]),
                "latest_learning_rate": float(tables.latest_rates[table.number]),
                **({"quantization_bits": forms[name].bits} if forms[name].bits else {}),
            }
            for name, table in tables.items()
        ],
        "features": [
            {
                "name": name,
                "table": feature.table.name,
                "config": encode_fields(feature, f"Feature {name!r}: ", without="table"),
                "dropped_ids": dropped.get(name, 0),
            }
            for name, feature in engine.features.items()
        ],
        "tpu_config_text": tpu and tpu.text,
    }


def _decode_configs(
    custom: dict[str, type], /, *, seed: int, tables: Any, features: Any, tpu_config_text: str | None
) -> tuple[dict[str, Form], dict[str, FeatureConfig]]:
    """Entries become keywords, so an unknown one is an error."""

    def form(config: Any, step_count: int, latest_learning_rate: float, quantization_bits: int | None = None) -> Form:
        table = TableConfig(**decode_fields(config, custom))
        if quantization_bits is not None and (table.optimizer or quantization_bits not in stored.BITS.values()):
            raise ValueError(f"quantization_bits {quantization_bits}")
        return Form(table, quantization_bits)

    def feature_config(name: str, table: str, config: Any, dropped_ids: int) -> FeatureConfig:
        return FeatureConfig(forms[table].config, **decode_fields(config, custom))

    forms = {entry["config"]["name"]: form(**entry) for entry in tables}
    return forms, {entry["name"]: feature_config(**entry) for entry in features}


def _rebuild(
    features: Mapping[str, FeatureConfig],
    device: str,
    held: Mapping[str, range] | None,
    storage: Storage | None,
    section: Any,
) -> Embedding:
    """The inverse of `describe`, with the rows still to be filled."""
    engine, text = object.__new__(Embedding), section["tpu_config_text"]
    engine._build(features, section["seed"], device, held, storage)
    engine._tpu_config = None if text is None else tpu_config.read(str.encode(text))
    dropped = {entry["name"]: entry["dropped_ids"] for entry in section["features"]}
    engine._dropped.update({name: dropped[name] for name in engine._dropped})
    by_name = {entry["config"]["name"]: entry for entry in section["tables"]}
    engine._tables.counts[:] = [by_name[name]["step_count"] for name in engine._tables]
    rates = [by_name[name]["latest_learning_rate"] for name in engine._tables]
    engine._tables.latest_rates = np.array(rates, np.float32)
    return engine
