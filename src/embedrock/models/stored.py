"""A model in a checkpoint: beside its tables, a section that describes it, and arrays for columns and dense layers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from embedrock import checkpoint
from embedrock.backends import get_backend
from embedrock.backends.protocol import Buffer
from embedrock.data.encoder import Encoder
from embedrock.embedding import persistence
from embedrock.embedding.engine import Embedding
from embedrock.embedding.stored import Form
from embedrock.models.dense import Dense
from embedrock.models.learner import Learner
from embedrock.models.output import Output
from embedrock.models.settings import Settings

SECTION = "model"
_VERSION = 1


def write(learner: Learner, writer: checkpoint.Writer, forms: Mapping[str, Form] | None = None) -> None:
    """With `forms`, it is an export."""
    persistence.write(learner.engine, writer, forms)
    write_beside_tables(learner, writer, exported=forms is not None)


def write_beside_tables(learner: Learner, writer: checkpoint.Writer, *, exported: bool = False) -> None:
    description, lookups = learner.encoder.to_stored()
    writer.add_arrays(
        {f"columns/{name}": array for name, array in lookups.items()}
        | {f"dense/{name}": np.asarray(buffer) for name, buffer in _kept(learner.dense, exported).items()}
    )
    parts = {"settings": dataclasses.asdict(learner.settings), "output": dataclasses.asdict(learner.output)}
    writer.add_section(SECTION, {"version": _VERSION, **description, **parts})


def read(reader: checkpoint.Reader, device: str, *, exported: bool = False, engine: Embedding | None = None) -> Learner:
    """An `engine` is the checkpoint's tables, read already. On the host, those of an export stay in its files."""
    section = read_section(reader)
    try:
        used = (column["name"] for column in section["columns"] if column["kind"] != "ignored")
        encoder = Encoder.from_stored(section, {name: reader.read(f"columns/{name}") for name in used})
        settings, output = Settings(**section["settings"]), Output(**section["output"])
    except (KeyError, TypeError) as error:
        raise reader.error(f"its section {SECTION!r} is malformed ({type(error).__name__}: {error})") from None
    if engine is None:
        mapped = exported and get_backend(device).on_host
        engine = persistence.read_mapped(reader, device) if mapped else persistence.read(reader, device=device)
    learner = Learner(encoder, settings, output, device, engine)
    for name, buffer in _kept(learner.dense, exported).items():
        if (values := reader.read(f"dense/{name}")).shape != buffer.shape:
            raise reader.error(f"array 'dense/{name}' has shape {list(values.shape)}, not {list(buffer.shape)}")
        learner.dense.load(name, values)
    return learner


def read_section(reader: checkpoint.Reader) -> Any:
    if SECTION not in reader.sections:
        raise reader.error("it holds tables alone, and not a model that `embedrock train` made")
    section = reader.section(SECTION)
    if section.get("version") != _VERSION:
        raise reader.error(f"its model has version {section.get('version')}, not {_VERSION}. Upgrade Embedrock")
    return section


def _kept(dense: Dense, exported: bool) -> dict[str, Buffer]:
    """An export has no optimizer's slots."""
    return {name: buffer for name, buffer in dense.arrays.items() if not (exported and name in dense.slots)}
