"""Builds an engine in a given place."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import NamedTuple

from embedrock.embedding.sharded.placement import Place, Placement
from embedrock.embedding.state.engine_state import EngineState
from embedrock.embedding.state.snapshot import EngineSpec
from embedrock.embedding.state.storage import Storage
from embedrock.embedding.state.table import Held
from embedrock.embedding.step.interface import Engine
from embedrock.embedding.step.local import LocalEngine
from embedrock.exchange import ALONE, Exchange, all_or_none


class Site(NamedTuple):
    """Says where an engine's tables live: on which device, in memory or in a file, and in one process or many."""

    device: str = "cpu"
    directory: str | os.PathLike[str] | None = None
    exchange: Exchange = ALONE
    places: Mapping[str, Place] | None = None
    """The user's choice of rank for some tables."""

    def create(self, spec: EngineSpec) -> Engine:
        """Build an engine with freshly initialised tables. All ranks call this."""
        with all_or_none(self.exchange):
            state = self.allocate(spec)
            state.initialize()
        return self.engine(state)

    def placement(self, spec: EngineSpec, split: Collection[str] = ()) -> Placement:
        """Place the tables. Those named in `split` are split, unless the user has chosen otherwise."""
        return Placement(spec.features, self.exchange.size, self.places, split)

    def allocate(self, spec: EngineSpec, held: Mapping[str, Held] | None = None) -> EngineState:
        """Allocate this rank's part of the tables, filled with zeros. By default, the placement says which that is."""
        storage = Storage()
        if self.directory is not None:
            from embedrock.embedding.state.file_storage import InFile  # which imports the checkpoint package

            storage = InFile(self.directory)
        if held is None and self.exchange is not ALONE:
            held = self.placement(spec).held_by(self.exchange.rank)
        return EngineState(spec, self.device, storage, held)

    def engine(self, state: EngineState) -> Engine:
        """Build the engine for a state that `allocate` made. All ranks call this."""
        if self.exchange is ALONE:
            return LocalEngine(state)
        from embedrock.embedding.sharded.engine import ShardedEngine

        split = [name for name, table in state.tables.items() if table.is_split]
        return ShardedEngine(state, self.exchange, self.placement(state.spec, split))


def moved_to(engine: Engine, device: str) -> Engine:
    """Copy an engine to another device. All ranks call this."""
    old, site = engine.state, Site(device, exchange=engine.exchange, places=getattr(engine, "placement", None))
    held = None if engine.exchange is ALONE else {name: table.part for name, table in old.tables.items()}
    with all_or_none(engine.exchange), old.snapshot() as snapshot:
        (state := site.allocate(old.spec, held)).load(snapshot)
    return site.engine(state)
