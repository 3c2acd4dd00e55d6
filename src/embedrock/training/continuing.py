"""Starts a run from a finished model, for `--init-model`."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from embedrock import checkpoint
from embedrock.data.columns.encoder import Schema
from embedrock.data.columns.kinds.base import Past
from embedrock.data.columns.vocabulary import RARE
from embedrock.data.dataset.examples import Examples
from embedrock.data.dataset.fitting import Earlier
from embedrock.embedding.formats import checkpoints
from embedrock.embedding.site import Site
from embedrock.embedding.state.snapshot import EngineSpec
from embedrock.embedding.step.interface import Engine
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import all_or_none
from embedrock.models import stored
from embedrock.models.metrics import Metrics
from embedrock.models.parts import ModelParts
from embedrock.models.retrieval import scorer_of
from embedrock.training.recipe import Lineage


class Predecessor:
    """The model that is continued. Its checkpoint stays open, so it may be replaced meanwhile."""

    def __init__(self, reader: checkpoint.Reader) -> None:
        self._reader, section, run = reader, stored.read_section(reader), reader.section(stored.RUN_SECTION)
        if stored.EXPORTED in run:
            raise InvalidArgumentError(f"--init-model: {reader.path} is an export, which has no optimizer's slots.")
        if "results" not in run:
            raise InvalidArgumentError(f"--init-model: the run in {reader.path} has not finished.")
        self.path, self.identity, self.run, self.section = reader.path, reader.identity, run, section
        steps = max(table["step_count"] for table in reader.section(checkpoints.SECTION)["tables"])
        self.lineage = Lineage(run.get("rows", run["results"]["rows"]["train"]), steps)

    def all_but_tables(self, device: str) -> stored.AllButTables:
        return stored.read(self._reader, device)

    def earlier(self) -> Earlier:
        """Return what the new rows must be read by."""
        encoder, rare = stored.read_encoder(self._reader), self._reader.read_later(stored.RARE)()
        past = {table: Past(lookup, rare.get(table)) for table, lookup in encoder.lookups.items()}
        return Earlier(encoder, past, self._reader.read_later(stored.VALUES)() or None, self.run.get("moments"))

    def grown(self, spec: EngineSpec, site: Site) -> Engine:
        """Build an engine whose tables start with this model's rows and slots. All ranks call this."""
        engine = site.create(spec)
        with all_or_none(site.exchange):
            checkpoints.read_into_first_rows(self._reader, engine.state)
        return engine

    def measure(self, examples: Iterable[Examples], schema: Schema, negative_weight: float, site: Site) -> Metrics:
        """Measure it on examples of the new model, whose new values this one has not seen. All ranks call this."""
        with all_or_none(site.exchange):
            rest, state = self.all_but_tables(site.device), checkpoints.read(self._reader, site)
        parts = ModelParts(*rest, site.engine(state))
        sizes = np.array([codec.table_size for codec in parts.encoder.features])

        def as_before(part: Examples) -> Examples:
            singles, lists = np.split(sizes, [part.ids.shape[1]])
            limits = np.repeat(np.tile(lists, len(part)), part.lengths.ravel())
            ids, items = np.where(part.ids < singles, part.ids, RARE), np.where(part.items < limits, part.items, RARE)
            return dataclasses.replace(part, ids=ids, items=items)

        scored = scorer_of(parts).score(map(as_before, examples), schema)
        return parts.task.measure(scored.with_negatives_times(negative_weight))
