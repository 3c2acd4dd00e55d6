"""Stores a model in a checkpoint: its tables, a section that describes it, and arrays for columns and dense layers."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from embedrock import checkpoint
from embedrock.backends import get_backend
from embedrock.checkpoint.folder import AnyPath
from embedrock.data.columns.encoder import Encoder
from embedrock.data.columns.rules import Rules
from embedrock.embedding.formats import checkpoints
from embedrock.embedding.site import Site
from embedrock.models import tasks
from embedrock.models.catalogue import Catalogue
from embedrock.models.counts import LabelCounts
from embedrock.models.dense import DenseVariables
from embedrock.models.layout import towers
from embedrock.models.parts import ModelParts
from embedrock.models.settings import Settings
from embedrock.models.tasks import Task

SECTION, RUN_SECTION = "model", "training"
EXPORTED = "exported_as"  # the dtype, which is all that an export has in `RUN_SECTION`
_VERSION = 2  # which adds the rules of reading. 0.1.0 must refuse such a model, since it would misread its data
VALUES, RARE = "values/", "rare/"
AllButTables = tuple[Encoder, Settings, Task, list[LabelCounts], DenseVariables, Catalogue | None]


def save(path: AnyPath, parts: ModelParts, run: Mapping[str, Any], rare: Mapping[str, np.ndarray] = {}) -> None:
    """Save a model with the section about its run, or export it if that section says so. All ranks call this.

    `rare` counts, by table, the values that have no row yet.
    """
    with checkpoints.writing(parts.engine, path, export=EXPORTED in run, dtype=run.get(EXPORTED)) as writer:
        if writer:
            section, arrays = describe(parts, slots=EXPORTED not in run)
            writer.add_arrays(arrays | {RARE + table: counts for table, counts in rare.items()})
            if parts.values:  # in a file of their own
                writer.add_arrays({VALUES + name: array for name, array in parts.values().items()})
            writer.add_section(SECTION, section)
            writer.add_section(RUN_SECTION, run)


def load(path: AnyPath, site: Site, *, mapped: bool = False) -> tuple[ModelParts, dict[str, Any]]:
    """Invert `save`. All ranks call this.

    An export, or a model that is `mapped`, cannot be trained, and on the host its tables stay in its files.
    """
    with checkpoints.reading(path, site.exchange) as reader:
        run = reader.sections.get(RUN_SECTION, {})
        rest, mapped = read(reader, site.device, slots=not mapped), mapped or EXPORTED in run
        state = checkpoints.read(reader, site, read_only=mapped and get_backend(site.device).on_host)
        values = reader.read_later(VALUES) if any(name.startswith(VALUES) for name in reader.arrays) else None
    return ModelParts(*rest, site.engine(state), values), run


def predicts(array: str, section: Mapping[str, Any]) -> bool:
    """Tell whether a `mapped` model needs the array of this name to answer, and not only to train or for ONNX."""
    group, *path = array.split("/")
    needed = {"tables": path[-1:] == ["parameters"], "dense": path[:1] in (["parameters"], ["statistics"])}
    names_items = section["label"]["task"] == "retrieval" and array.startswith(f"{VALUES}{section['label']['name']}/")
    return needed.get(group, names_items or not array.startswith((VALUES, RARE)))


def read(reader: checkpoint.Reader, device: str, *, slots: bool = True) -> AllButTables:
    """Read all of a model but its tables."""
    section, slots = read_section(reader), slots and EXPORTED not in reader.sections.get(RUN_SECTION, {})
    with _refusing_malformed(reader):
        return rebuild(section, reader.read, device, slots=slots)


def read_encoder(reader: checkpoint.Reader) -> Encoder:
    with _refusing_malformed(reader):
        return Encoder.restore(read_section(reader), lambda name: reader.read(f"columns/{name}"))


@contextlib.contextmanager
def _refusing_malformed(reader: checkpoint.Reader) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError) as error:
        raise reader.error(f"its section {SECTION!r} is malformed ({type(error).__name__}: {error})") from None


def describe(parts: ModelParts, *, slots: bool) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return all of a model but its tables, as a section and arrays by name. `slots` are the dense optimizer's."""
    description, lookups = parts.encoder.to_stored()
    output = parts.task.to_stored()
    section = {"version": _VERSION, **description, "settings": dataclasses.asdict(parts.settings), "output": output}
    arrays = {f"columns/{name}": array for name, array in lookups.items()}
    arrays |= {f"dense/{name}": np.asarray(buffer) for name, buffer in parts.dense.arrays(slots).items()}
    if parts.catalogue:
        arrays |= {f"catalogue/{name}": array for name, array in parts.catalogue.to_stored().items()}
    for number, counts in enumerate(parts.counts):
        arrays |= {f"counts/{number}/keys": counts.keys, f"counts/{number}/totals": counts.totals}
    return section | {"counts": parts.counted_columns}, arrays


def rebuild(section: Mapping[str, Any], read: Callable[[str], np.ndarray], device: str, *, slots: bool) -> AllButTables:
    """Invert `describe`. `read` returns an array by name."""
    encoder = Encoder.restore(section, lambda name: read(f"columns/{name}"))
    settings, task = Settings(**section["settings"]), tasks.from_stored(**section["output"])
    places = {column.name: place for place, column in enumerate(encoder.used)}
    counts = [
        LabelCounts([places[name] for name in names], read(f"counts/{number}/keys"), read(f"counts/{number}/totals"))
        for number, names in enumerate(section.get("counts", ()))
    ]
    dense = DenseVariables(settings, task, [x.signature for x in towers(encoder, settings, len(counts))], device)
    for name, buffer in dense.arrays(slots).items():
        if (values := read(f"dense/{name}")).shape != buffer.shape:
            raise TypeError(f"array 'dense/{name}' has shape {list(values.shape)}, not {list(buffer.shape)}")
        dense.backend.upload(values, buffer)
    catalogue = Catalogue.restore(lambda name: read(f"catalogue/{name}")) if encoder.item else None
    return encoder, settings, task, counts, dense, catalogue


def read_section(reader: checkpoint.Reader) -> Any:
    if SECTION not in reader.sections:
        raise reader.error("it holds tables alone, and not a model that `embedrock train` made")
    section = reader.section(SECTION)
    if section.get("version") not in range(1, _VERSION + 1) or section.get("rules", Rules.FIRST) not in list(Rules):
        raise reader.error(
            f"its model, of version {section.get('version')}, is from a later release. Upgrade Embedrock"
        )
    return section
